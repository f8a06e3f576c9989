"""manylora's OpenAI-compatible API as a Ray Serve application, with requests routed to where their
adapter is.

    cd examples/ray
    serve run serve_app:build model=Qwen/Qwen3-0.6B num_replicas=2 adapter_source=s3://bucket/lora

`num_gpus` is for each replica; the other arguments are `manylora serve`'s engine settings. Each
replica reads the model and the adapters by itself. If MANYLORA_API_KEY is set, requests need that
key.
"""

import argparse
import asyncio
import contextlib
import json
import os

from ray import serve

from manylora import AsyncEngineArgs, AsyncLLM
from manylora.server.app import create_app
from manylora.server.guard import Guard
from manylora.server.metrics import Metrics
from manylora.server.service import Service
from manylora.server.settings import HttpSettings

REMEMBERED_ADAPTERS = 256
PLAIN_SCOPE = (
    "type",
    "http_version",
    "method",
    "scheme",
    "path",
    "root_path",
    "query_string",
    "headers",
)


# Serve's default of 5 would starve the engine's batches.
@serve.deployment(max_ongoing_requests=512)
class Engine:
    def __init__(self, args):
        metrics = Metrics()
        self.llm = AsyncLLM.from_engine_args(args, observer=metrics)
        self.app = create_app(Service(engine=self.llm, metrics=metrics))

    @serve.multiplexed(max_num_models_per_replica=REMEMBERED_ADAPTERS)
    async def advertise(self, name):
        """Serve prefers the replicas that this was called on. manylora loads and evicts the weights
        by itself.
        """
        return name

    async def answer(self, scope, body):
        """The response, as ASGI messages."""
        if name := serve.get_multiplexed_model_id():
            await self.advertise(name)
        incoming, outgoing = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self.app(scope, incoming.get, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while message := await outgoing.get():
                yield message
        finally:
            task.cancel()  # aborts the sequences of a client that has gone

    async def check_health(self):
        await self.llm.check_health()


@serve.deployment(
    max_ongoing_requests=HttpSettings.max_pending_requests, ray_actor_options={"num_cpus": 0}
)
@serve.ingress()
class Ingress:
    """Serve routes by a header of its own, but OpenAI's clients name the adapter in the body."""

    def __init__(self, engines):
        self.engines = engines

    def __serve_build_asgi_app__(self):
        key = os.environ.get("MANYLORA_API_KEY")
        return Guard(self.forward, HttpSettings(api_keys=(key,) if key else ()))

    async def forward(self, scope, receive, send):
        if scope["type"] == "lifespan":
            for _ in "startup", "shutdown":
                await send({"type": (await receive())["type"] + ".complete"})
            return
        body, name = (await receive())["body"], ""
        # The engine explains what is wrong.
        with contextlib.suppress(ValueError, LookupError, TypeError):
            name = str(json.loads(body)["model"])[:256]
        engines = self.engines.options(stream=True, multiplexed_model_id=name)
        async for message in engines.answer.remote({key: scope[key] for key in PLAIN_SCOPE}, body):
            await send(message)


def build(given):
    settings = dict(given)
    replicas, gpus = int(settings.pop("num_replicas", 1)), settings.pop("num_gpus", None)
    parser = AsyncEngineArgs.add_cli_args(
        argparse.ArgumentParser(prog="serve_app", usage="NAME=VALUE ...")
    )
    args = AsyncEngineArgs.from_cli_args(
        parser.parse_args([as_flag(*setting) for setting in settings.items()])
    )
    if gpus is None:
        gpus = 0 if args.device == "cpu" else args.tensor_parallel_size
    engines = Engine.options(
        num_replicas=replicas, ray_actor_options={"num_gpus": float(gpus)}
    ).bind(args.resolved())
    return Ingress.bind(engines)


def as_flag(name, value):
    """`serve run` gives every value as text, and a Serve config gives them typed."""
    text = value if isinstance(value, str) else json.dumps(value)
    return {"true": f"--{name}", "false": f"--no-{name}"}.get(text.lower(), f"--{name}={text}")
