import asyncio
import contextlib
import json

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from manylora.errors import ConfigError
from manylora.http.settings import HttpSettings
from manylora.registry.registry import Registry
from manylora.router.envoy import ext_proc
from manylora.router.envoy.gateway import self_signed, serve_picker
from manylora.router.fleet import open_fleet
from manylora.router.settings import FleetSettings, PickerSettings
from manylora.signals.endpoint import open_tracer
from manylora.sources.cache import DiskCache
from tests.support.envoy import DESTINATION, EnvoyConfig, run_envoy
from tests.support.otlp import receiving
from tests.support.replicas import Client, FakeReplica, eventually, fleet_of, running
from tests.support.rollouts import archive

PLAIN = [("grpc.enable_http_proxy", 0)]


@pytest.fixture
async def pair():
    async with running(FakeReplica("a", "left"), FakeReplica("a", "right", vllm=True)) as replicas:
        yield replicas


def picking(fleet, keys=(), tenants=None, tracer=None, **settings):
    http = HttpSettings(
        api_keys=keys, tenants=tenants, shutdown_timeout=0, max_body_bytes=6 * 2**20
    )
    picker = PickerSettings(grpc_port=0, grpc_health_port=0, **settings)
    return serve_picker(fleet, http, picker, tracer)


@contextlib.asynccontextmanager
async def gateway(
    replicas,
    folder,
    adapt=EnvoyConfig.route_by_header,
    *,
    keys=(),
    tenants=None,
    fallbacks=0,
    tracer=None,
    **settings,
):
    async with (
        fleet_of(replicas, **settings) as fleet,
        picking(fleet, keys, tenants, tracer, fallback_endpoints=fallbacks) as port,
    ):
        adapt(config := EnvoyConfig(port, [replica.port for replica in replicas]))
        with contextlib.ExitStack() as stack:
            url = await asyncio.to_thread(stack.enter_context, run_envoy(config, folder))
            async with aiohttp.ClientSession(
                url, headers={"content-type": "application/json"}
            ) as session:
                yield Client(session, fleet)


def endpoint(replica):
    return replica.url.removeprefix("http://")


@pytest.mark.parametrize(
    ("request_mode", "response_mode"),
    [
        ("FULL_DUPLEX_STREAMED", "FULL_DUPLEX_STREAMED"),
        ("FULL_DUPLEX_STREAMED", "NONE"),
        ("BUFFERED", "STREAMED"),
    ],
)
async def test_bodies_and_streams_pass_whole_in_each_mode(
    pair, tmp_path, request_mode, response_mode
):
    def adapt(config):
        config.route_by_header().modes.update(
            request_body_mode=request_mode, response_body_mode=response_mode
        )

    async with gateway(pair, tmp_path, adapt) as envoy:
        prompt = "".join(map(str, range(150_000)))
        forged = {DESTINATION: endpoint(pair[0])}
        response = await envoy.complete("right", forged, prompt=prompt)
        assert await response.json() == {
            "model": "right",
            "port": pair[1].port,
            "path": "/adapters/right",
            "prompt": prompt,
        }
        assert response.headers["x-manylora-route"].startswith(
            f"replica={pair[1].url}; reason=home"
        )
        assert (await envoy.get("/version"))["version"] == "fake"
        assert (await envoy.answer("alias", headers={"x-llm-d-model-name-rewrite": "left"}))[
            "path"
        ] == "/adapters/left"
        assert (await (await envoy.complete("a", stream=True)).text()).endswith("[DONE]\n\n")

        pair[0].proceed.clear()
        response = await envoy.http.post("/v1/completions", json={"model": "left", "stream": True})
        assert b"/adapters/left" in await response.content.readline()
        assert envoy.knows(pair[0]).in_flight == 1
        response.close()
        await eventually(lambda: pair[0].disconnects == 1 and envoy.knows(pair[0]).in_flight == 0)


async def test_the_pickers_span_is_the_parent_of_the_replicas(pair, tmp_path):
    with receiving() as receiver:
        tracer = open_tracer(receiver.grpc_url, "manylora-router")
        async with gateway(pair, tmp_path, tracer=tracer) as envoy:
            await envoy.answer("left", headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
            await eventually(lambda: envoy.knows(pair[0]).in_flight == 0)
        tracer.close()
        span = receiver.trace("a" * 32, "router")["router"]
    assert span.parent == "b" * 16
    assert pair[0].headers.getall("traceparent") == [f"00-{span.trace}-{span.id}-01"]
    assert span.attributes["manylora.replica"] == pair[0].url
    assert span.attributes["http.response.status_code"] == 200


async def test_subset_hints_refusals_and_fleet_wide_calls(pair, tmp_path):
    def adapt(config):
        config.route_by_header().hint_from_header()

    async with gateway(pair, tmp_path, adapt, keys=("key",), max_replica_queue=5) as envoy:
        assert (await envoy.complete("a")).status == 401
        envoy.http.headers["authorization"] = "Bearer key"
        for replica in pair:
            hint = {"x-subset": f"192.0.2.1:1, {endpoint(replica)}"}
            assert (await envoy.answer("a", headers=hint))["port"] == replica.port
        assert (await envoy.complete("a", {"x-subset": "127.0.0.1"})).status == 200
        assert (await envoy.complete("a", {"x-subset": "192.0.2.1:1"})).status == 503
        assert (await envoy.complete("left", {"x-subset": endpoint(pair[1])})).status == 503
        assert (await envoy.complete("nowhere")).status == 404
        assert (await envoy.http.post("/v1/completions", data=b"{")).status == 400

        assert (await envoy.load("sql", "/sql")).status == 200
        assert all("sql" in replica.adapters for replica in pair)
        assert {card["id"] for card in (await envoy.get("/v1/models"))["data"]} == {
            "base",
            "a",
            "left",
            "right",
            "sql",
        }

        pair[0].waiting = 5
        await eventually(lambda: envoy.knows(pair[0]).gauges.waiting)
        response = await envoy.complete("left")
        assert (response.status, response.headers["retry-after"]) == (429, "1")


async def test_envoy_falls_back_before_the_picker_knows_of_a_death(pair, tmp_path):
    async with gateway(
        pair, tmp_path, lambda config: None, fallbacks=1, scrape_interval=600
    ) as envoy:
        home, other = envoy.home("a", pair)
        await home.stop()
        response = await envoy.complete("a")
        assert (await response.json())["port"] == other.port
        assert other.url in response.headers["x-manylora-route"]
        await eventually(lambda: not envoy.knows(home).up)


async def test_envoys_own_choice_cannot_answer_with_an_old_version(pair, tmp_path):
    def adapt(config):  # Envoy has not yet heard of the first replica.
        del config.replicas["load_assignment"]["endpoints"][0]["lb_endpoints"][0]

    async with gateway(pair, tmp_path, adapt) as envoy:
        pair[1].refuses_loads = True
        assert (await envoy.load("a", "/v2", load_inplace=True)).status == 502
        response = await envoy.complete("a")
        assert response.status == 503 and "not up to date on 'a'" in await response.text()


async def test_a_mode_in_which_the_model_comes_too_late_is_refused_with_the_cure(pair, tmp_path):
    async with gateway(
        pair, tmp_path, lambda config: config.modes.update(request_body_mode="STREAMED")
    ) as envoy:
        response = await envoy.complete("a")
        assert response.status == 500 and "FULL_DUPLEX_STREAMED" in await response.text()


async def exchange(port, *messages):
    """What Envoy's HTTP/1 listener and its filters cannot be made to send."""
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", PLAIN) as channel:
        request, response = ext_proc.ProcessingRequest, ext_proc.ProcessingResponse
        process = channel.stream_stream(
            f"/{ext_proc.SERVICE}/Process", request.SerializeToString, response.FromString
        )
        return [
            reply async for reply in process(iter([request(**message) for message in messages]))
        ]


def head(subset=None):
    message = {"request_headers": {"headers": {"headers": [{"key": ":method", "value": b"POST"}]}}}
    if subset is not None:
        hint = {"key": "envoy.lb.subset_hint", "value": {f"{DESTINATION}-subset": subset}}
        message["metadata_context"] = {"filter_metadata": [hint]}
    return message


async def test_trailers_list_hints_and_the_body_limit(pair):
    body = json.dumps({"model": "a", "prompt": "x" * 100_000}).encode()
    async with fleet_of(pair) as fleet, picking(fleet, secure_serving=False) as port:
        rest = {"request_body": {"body": body}}, {"request_trailers": {}}
        headers, *pieces, trailers = await exchange(port, head([endpoint(pair[1])]), *rest)
        assert headers.dynamic_metadata["envoy.lb"][DESTINATION] == endpoint(pair[1])
        pieces = [piece.request_body.response.body_mutation.streamed_response for piece in pieces]
        assert [(len(piece.body), piece.end_of_stream) for piece in pieces] == [
            (62_000, False),
            (38_028, False),
        ]
        assert trailers.HasField("request_trailers")

        (refusal,) = await exchange(port, head([]), *rest)
        assert refusal.immediate_response.status.code == 503
        (refusal,) = await exchange(port, head(), {"request_body": {"body": bytes(7 * 2**20)}})
        assert refusal.immediate_response.status.code == 413


async def test_health_over_a_certificate_that_is_renewed(pair, tmp_path):
    def renew():
        key, certificate = self_signed()
        (tmp_path / "tls.key").write_bytes(key)
        (tmp_path / "tls.crt").write_bytes(certificate)

    async def serving(service):
        trust = grpc.ssl_channel_credentials((tmp_path / "tls.crt").read_bytes())
        options = [*PLAIN, ("grpc.ssl_target_name_override", "manylora-picker")]
        async with grpc.aio.secure_channel(f"127.0.0.1:{port}", trust, options) as channel:
            reply = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
        return reply.status == health_pb2.HealthCheckResponse.SERVING

    async with open_fleet(FleetSettings(), Registry.transient(DiskCache())) as fleet:
        with pytest.raises(ConfigError, match=r"tls\.crt"):
            await picking(fleet, cert_path=str(tmp_path)).__aenter__()
        renew()
        async with picking(fleet, cert_path=str(tmp_path)) as port:
            assert await serving("liveness") and not await serving("readiness")
            fleet.set_members([replica.url for replica in pair])
            await eventually(lambda: serving("readiness"))
            renew()
            assert await serving(ext_proc.SERVICE) and await serving("")


async def test_a_tenant_reaches_only_its_own_adapters(pair, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("one: {keys: key, adapters: left}")
    async with gateway(pair, tmp_path, tenants=str(file)) as envoy:
        assert (await envoy.complete("left")).status == 401
        envoy.http.headers["x-api-key"] = "key"
        assert [(await envoy.complete(name)).status for name in ("left", "right")] == [200, 404]
        assert (await envoy.complete("left", {"x-llm-d-model-name-rewrite": "right"})).status == 404
        assert (await envoy.load("right", "/anywhere", load_inplace=True)).status == 403
        assert [(card["id"], card["root"]) for card in (await envoy.get("/v1/models"))["data"]] == [
            ("base",) * 2,
            ("left",) * 2,
        ]


async def test_an_alias_lends_nothing_through_a_replica_that_would_name_it(pair, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("one: {keys: key, adapters: prod}")
    keys = {"keys": ("operator",), "tenants": str(file)}
    async with gateway(pair, tmp_path, **keys) as envoy:
        envoy.http.headers["x-api-key"] = "operator"
        await envoy.post("/v1/load_lora_adapter", lora_name="prod", alias={"a": 1})
        assert (await envoy.complete("prod")).status == 200
        assert (await envoy.complete("prod", {"x-api-key": "key"})).status == 403


async def test_a_tenant_gets_its_own_prefix_cache_on_vllm(pair, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text("one: {keys: key, adapters: a}")
    keys = {"keys": ("operator",), "tenants": str(file)}
    async with gateway(pair, tmp_path, **keys) as envoy:
        assert (await envoy.complete("a", {"x-api-key": "key"})).status == 200
    [served] = [replica for replica in pair if replica.served]
    assert len(served.body["cache_salt"]) == 64


async def test_a_web_page_cannot_change_the_fleet_without_asking_first(pair, tmp_path):
    async with gateway(pair, tmp_path) as envoy:
        body = json.dumps({"lora_name": "sql", "lora_path": "/sql"})
        headers = {"origin": "https://page.example", "content-type": "text/plain"}
        response = await envoy.http.post("/v1/load_lora_adapter", data=body, headers=headers)
        assert response.status == 400
        assert not any("sql" in replica.adapters for replica in pair)


async def test_the_name_of_an_upload_is_decoded_once(pair, tmp_path, tiny_adapters):
    async with gateway(pair, tmp_path) as envoy:
        await envoy.http.put("/v1/adapters/100%2541", data=archive(tiny_adapters["a"]))
    assert all("100%41" in replica.adapters for replica in pair)


async def test_an_alias_is_resolved_for_a_replica_that_has_none(pair, tmp_path):
    async with gateway(pair, tmp_path) as envoy:
        await envoy.load("sql", "/v1")
        await envoy.post("/v1/load_lora_adapter", lora_name="prod", alias={"sql": 1})
        assert (await envoy.answer("prod"))["path"] == "/v1"
