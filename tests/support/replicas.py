"""Small stand-ins for manylora and vLLM replicas, and a router in front of them, all on the test's
own loop.
"""

import asyncio
import contextlib
import inspect
import json
import time

import aiohttp
from aiohttp import web

from manylora.http.listener import HttpListener
from manylora.http.settings import HttpSettings
from manylora.registry.location import open_registry
from manylora.registry.settings import RegistrySettings
from manylora.router.app import RouterApp
from manylora.router.fleet import open_fleet
from manylora.router.settings import FleetSettings
from manylora.sources.cache import DiskCache


async def eventually(condition, seconds=60):
    """The condition's first true value. It may be a coroutine function."""
    deadline = time.monotonic() + seconds
    while not (value := await result if inspect.isawaitable(result := condition()) else result):
        assert time.monotonic() < deadline, (
            f"still false after {seconds} s: {inspect.getsource(condition)}"
        )
        await asyncio.sleep(0.01)
    return value


class FakeReplica:
    """Answers with its own port and the adapter's path, which also serves as its digest."""

    def __init__(self, *names, vllm=False, on_demand=(), key=None, host="127.0.0.1", port=0):
        self.startup = {name: f"/adapters/{name}" for name in names}
        self.vllm, self.on_demand, self.key, self.host, self.port = vllm, on_demand, key, host, port
        self.waiting = 0
        self.usage = None
        self.uploads = []
        self.metrics = None
        """Replaces the text of /metrics."""
        self.fault = None
        """A status to answer with, "drop" (after the head), "cut" (after a chunk), "event" (an
        error in the stream) or "hang" (on every route).
        """
        self.fault_text = "fault"
        self.refuses_loads = False
        self.refused = []
        """More entries for /v1/adapters."""
        self.proceed = asyncio.Event()
        """A stream stops after its first chunk until this is set."""
        self.proceed.set()
        self.served, self.loads, self.disconnects = [], [], 0

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    async def start(self):
        self.adapters = {name: (path, "startup") for name, path in self.startup.items()}
        self.resident = {}
        self.started = time.time()
        self.is_paused = False
        app = web.Application(middlewares=[self._gate], client_max_size=2**25)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get("/v1/models", self._models)
        if not self.vllm:
            app.router.add_get("/v1/adapters", self._adapters)
        app.router.add_post("/v1/load_lora_adapter", self._load)
        app.router.add_post("/v1/unload_lora_adapter", self._unload)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_put("/v1/adapters/{name}", self._die_in_upload)
        app.router.add_post("/pause", self._pause)
        app.router.add_post("/resume", self._pause)
        app.router.add_get("/version", self._version)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        await self._runner.cleanup()

    @web.middleware
    async def _gate(self, request, handler):
        if self.fault == "hang":
            await asyncio.Event().wait()
        if (
            self.key
            and request.path.startswith("/v1")
            and request.headers.get("authorization") != f"Bearer {self.key}"
        ):
            return _error(401, "Unauthorized")
        return await handler(request)

    async def _health(self, request):
        return web.Response()

    async def _die_in_upload(self, request):
        self.uploads.append(await request.read())
        request.transport.close()
        return web.Response()

    async def _pause(self, request):
        self.is_paused = request.path == "/pause"
        return web.Response()

    async def _version(self, request):
        return web.json_response({"version": "fake", "query": request.query_string})

    async def _metrics(self, request):
        shown = "" if self.vllm else ",".join(self.resident)
        text = (
            f'vllm:num_requests_running{{engine="0"}} '
            f'0.0\nvllm:num_requests_waiting{{engine="0"}} {self.waiting}\n'
            f'vllm:lora_requests_info{{max_lora="4",running_lora_adapters="{shown}",'
            'waiting_lora_adapters=""} '
            "1.7e9\n"
            f"process_start_time_seconds {self.started}\n"
        )
        return web.Response(text=text if self.metrics is None else self.metrics)

    async def _models(self, request):
        cards = [
            {"id": name, "root": path, "parent": "base"}
            for name, (path, _) in self.adapters.items()
        ]
        return web.json_response(
            {"data": [{"id": "base", "root": "/base", "parent": None}, *cards]}
        )

    async def _adapters(self, request):
        data = [
            {"id": n, "source": path, "digest": path, "origin": how}
            for n, (path, how) in self.adapters.items()
        ]
        return web.json_response(
            {
                "base_models": ["base"],
                "on_demand": bool(self.on_demand),
                "data": data + self.refused,
            }
        )

    async def _load(self, request):
        body = await request.json()
        self.loads.append(body)
        if self.refuses_loads:
            return _error(404, "no such folder")
        if body["lora_name"] in self.adapters and not body.get("load_inplace"):
            return _error(400, "already loaded")
        self.adapters[body["lora_name"]] = (body["lora_path"], "runtime")
        return web.Response(text="Success")

    async def _unload(self, request):
        if self.adapters.pop((await request.json())["lora_name"], None) is None:
            return _error(404, "not loaded")
        return web.Response(text="Success")

    async def _complete(self, request):
        body = self.body = await request.json()
        model = body.get("model") or "base"
        if isinstance(self.fault, int):
            return _error(self.fault, self.fault_text)
        if model in self.on_demand:
            self.adapters.setdefault(model, (f"/source/{model}", "source"))
        if model != "base" and model not in self.adapters:
            return _error(404, f"no model {model}")
        self.served.append(model)
        self.headers = request.headers
        self.resident |= {} if model == "base" else {model: None}
        path = self.adapters.get(model, [None])[0]
        answer = {"model": model, "port": self.port, "path": path, "prompt": body.get("prompt")}
        if not body.get("stream"):
            return web.json_response(answer | {"usage": self.usage} if self.usage else answer)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        if body.get("stream_options", {}).get("continuous_usage_stats") and self.usage:
            answer |= {"choices": [{"index": 0}], "usage": self.usage}
        if self.fault == "event":
            answer = {"error": {"message": self.fault_text}}
        if self.fault != "drop":
            await response.write(f"data: {json.dumps(answer)}\n\n".encode())
        try:
            await self.proceed.wait()
        except asyncio.CancelledError:
            self.disconnects += 1
            raise
        if self.fault in ("drop", "cut"):
            request.transport.close()
        else:
            if body.get("stream_options", {}).get("include_usage"):
                counts = json.dumps({"choices": [], "usage": self.usage})
                await response.write(f"data: {counts}\n\n".encode())
            await response.write(b"data: [DONE]\n\n")
        return response


def _error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


class Client:
    def __init__(self, session, fleet):
        self.http, self.fleet = session, fleet

    async def complete(self, model, headers=None, **fields):
        """The response, with its body read."""
        return await self.post("/v1/completions", headers, model=model, **fields)

    async def post(self, path, headers=None, **body):
        response = await self.http.post(path, data=json.dumps(body), headers=headers)
        await response.read()
        return response

    async def answer(self, model, **fields):
        response = await self.complete(model, **fields)
        assert response.status == 200, await response.text()
        return await response.json()

    async def load(self, name, path, **fields):
        return await self.post("/v1/load_lora_adapter", lora_name=name, lora_path=path, **fields)

    async def get(self, path):
        return await (await self.http.get(path)).json()

    def home(self, adapter, replicas):
        """The replicas in the adapter's order."""
        order = self.fleet.placement.order(adapter)
        return sorted(replicas, key=lambda replica: order.index(replica.url))

    def knows(self, replica):
        return self.fleet.replicas[replica.url]


@contextlib.asynccontextmanager
async def running(*replicas):
    async with contextlib.AsyncExitStack() as stack:
        for replica in replicas:
            await replica.start()
            stack.push_async_callback(replica.stop)
        yield replicas


@contextlib.asynccontextmanager
async def fleet_of(replicas, registry=None, **settings):
    """`registry` is a folder. Without one, the router's ends with it."""
    settings = {"scrape_interval": 0.05, "listing_interval": 0.1, "probe_timeout": 30} | settings
    place = RegistrySettings(place=str(registry or "none"))
    opened = open_registry(place, None, "router", DiskCache())
    async with open_fleet(FleetSettings(**settings), opened) as fleet:
        fleet.set_members([replica.url for replica in replicas])
        await fleet.settled.wait()
        yield fleet


@contextlib.asynccontextmanager
async def router_for(replicas, keys=(), tenants=None, **settings):
    listener = HttpListener(
        HttpSettings(port=0, api_keys=keys, tenants=tenants, shutdown_timeout=1)
    )
    async with fleet_of(replicas, **settings) as fleet:
        serving = asyncio.create_task(
            listener.serve(RouterApp(fleet, guarded=bool(keys or tenants)))
        )
        await asyncio.sleep(0)
        try:
            async with aiohttp.ClientSession(
                listener.url, headers={"content-type": "application/json"}
            ) as session:
                client = Client(session, fleet)
                client.url = listener.url
                yield client
        finally:
            listener.stop()
            await serving
