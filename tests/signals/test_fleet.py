"""What a router and its replica tell of their requests."""

import json
import re
import uuid
from pathlib import Path

import httpx
import pytest

from manylora.sources.identity import identify
from tests.support.browser import expect, open_page
from tests.support.otlp import receiving
from tests.support.rollouts import archive
from tests.support.server import serve, wait_until
from tests.support.tenant_fleet import PROMPT, ask, tenant_fleet

MONITORING = Path(__file__).parents[2] / "deploy/monitoring"
PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def receiver():
    with receiving() as running:
        yield running


@pytest.fixture(scope="module")
def fleet(tiny_llama, tiny_adapters, receiver, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    flags = "--log-format=json", "--uvicorn-log-level=info"
    traces = receiver.grpc_url, receiver.http_url
    with tenant_fleet(tiny_llama, tiny_adapters, folder, *flags, traces=traces) as servers:
        yield servers


def call(server, model, key="acme", **fields):
    """Return the answer, and the id of the trace that the client began."""
    trace = uuid.uuid4().hex
    return ask(server, key, model, {"traceparent": f"00-{trace}-{PARENT}-01"}, **fields), trace


def lines(server, **wanted):
    """The log's lines that have these members. Every line must be JSON."""
    parsed = map(json.loads, server.log().split("\n")[:-1])
    return [line for line in parsed if wanted.items() <= line.items()]


def line_of(server, **wanted):
    [line] = wait_until(lambda: lines(server, **wanted))
    return line


def test_one_trace_goes_from_the_client_through_the_router_to_the_phases(
    fleet, receiver, tiny_adapters
):
    router, replica = fleet
    answer, trace = call(router, "acme/one", temperature=0.5)
    spans = receiver.trace(trace, "router", "replica", "llm_request")
    names = {span.id: name for name, span in spans.items()} | {PARENT: "client"}
    parents = {name: names[span.parent] for name, span in spans.items()}
    parents.pop("place_adapter", None)  # if the copy ended after the request was submitted
    assert parents == {
        "router": "client",
        "replica": "router",
        "load_adapter": "replica",
        "llm_request": "replica",
        **dict.fromkeys(("queue", "prefill", "decode"), "llm_request"),
    }
    phases = [spans[name] for name in ("load_adapter", "queue", "prefill", "decode")]
    times = [time for span in phases for time in (span.start, span.end)]
    times = [spans["replica"].start, *times, spans["replica"].end]
    assert times == sorted(times)

    digest = identify("", tiny_adapters["a"]).digest
    who = {"manylora.tenant": "acme", "manylora.adapter": "acme/one", "manylora.digest": digest}
    for name in "router", "replica", "llm_request":
        assert who.items() <= spans[name].attributes.items()
    assert spans["router"].attributes["manylora.replica"] == replica.url
    engine = spans["llm_request"].attributes
    assert engine["gen_ai.request.id"] == answer.json()["id"]
    assert engine["gen_ai.request.temperature"] == 0.5
    assert engine["gen_ai.usage.completion_tokens"] == 2
    parts = ("time_in_queue", "time_in_model_prefill", "time_in_model_decode")
    total = sum(engine[f"gen_ai.latency.{part}"] for part in parts)
    assert total == pytest.approx(engine["gen_ai.latency.e2e"], abs=1e-5)

    _, trace = call(router, "acme/one")
    assert "load_adapter" not in receiver.trace(trace, "replica", "llm_request")


@pytest.mark.parametrize("stream", [False, True])
def test_each_request_has_a_line_at_both(fleet, tiny_adapters, stream):
    _, trace = call(fleet[0], "shared", stream=stream, n=2)
    expected = {"status": 200, "error": None, "tenant": "acme", "adapter": "shared"}
    expected["digest"] = identify("", tiny_adapters["c"]).digest
    at_router, at_replica = (line_of(server, trace_id=trace, **expected) for server in fleet)
    assert at_router["replica"] == fleet[1].url
    assert at_replica["completion_tokens"] == 4
    assert at_replica["prompt_tokens"] >= len(PROMPT)


def test_refusals_name_their_tenant_and_nothing_quotes_a_prompt(fleet, receiver):
    router, replica = fleet
    answer, trace = call(router, "acme/broken")
    assert answer.status_code == 400
    assert receiver.trace(trace, "load_adapter")["load_adapter"].failed
    assert lines(replica, event="not_loaded", adapter="acme/broken")

    answer, trace = call(router, "base", guided_regex=f"({PROMPT}")
    assert PROMPT in answer.text
    receiver.trace(trace, "router", "replica")
    line_of(replica, trace_id=trace, status=400, tenant="acme")

    call(router, "base", "slow")
    line_of(router, trace_id=call(router, "base", "slow")[1], status=429, tenant="slow")
    line_of(router, trace_id=call(router, "base", "wrong-key")[1], status=401, tenant=None)
    odd = 'x"\n\u2028\x1b' + "y" * 999
    assert line_of(router, trace_id=call(router, odd)[1])["model"] == odd[:256]

    everything = router.log() + replica.log() + receiver.raw.decode("latin-1")
    assert PROMPT not in everything and "wrong-key" not in everything
    assert not lines(replica, path="/metrics")


def test_a_request_that_its_client_leaves_is_told_as_such(fleet):
    replica = fleet[1]
    replica.http.post("/pause?mode=keep")
    headers = {"x-request-id": "leaver"}
    with pytest.raises(httpx.ReadTimeout):
        timeout = httpx.Timeout(300, read=0.1)
        replica.http.post("/v1/completions", json={"prompt": "x"}, headers=headers, timeout=timeout)
    line_of(replica, request_id="leaver", status=499, error="CutShort")
    replica.http.post("/resume")


def test_each_change_has_a_line_and_a_trace(fleet, receiver, tiny_adapters):
    digest = identify("", tiny_adapters["c"]).digest
    router = fleet[0]
    trace = uuid.uuid4().hex
    headers = {"authorization": "Bearer acme", "traceparent": f"00-{trace}-{PARENT}-01"}
    assert router.http.put("/v1/adapters/acme/own", content=archive(tiny_adapters["c"])).is_success
    body = {"lora_name": "acme/prod", "alias": {"acme/own": 1}}
    router.http.post("/v1/load_lora_adapter", json=body, headers=headers)
    spans = receiver.trace(trace, "router", "replica")
    assert spans["replica"].parent == spans["router"].id
    for server in fleet:
        assert lines(
            server, event="change", tenant="acme", adapter="acme/prod", alias=body["alias"]
        )
        assert lines(server, action="upload", tenant="(operator)", digest=digest)
    line_of(router, trace_id=call(router, "acme/prod")[1], model="acme/prod", adapter="acme/own")


def test_the_start_names_its_stages(fleet):
    tasks = {line["task"] for line in lines(fleet[1], event="progress")}
    assert tasks >= {"Loading weights", "Warming up kernels"}


def test_the_dashboard_and_the_alerts_name_metrics_that_exist(fleet):
    call(fleet[0], "shared")
    served = "".join(server.http.get("/metrics").text for server in fleet)
    for file in "dashboard.json", "alerts.yaml":
        names = set(re.findall(r"\b(?:vllm|manylora):\w+", (MONITORING / file).read_text()))
        assert len(names) > 10
        assert {name for name in names if not re.search(rf"^{name}\W", served, re.M)} == set()


def test_the_error_that_stops_a_start_is_json_too():
    with serve("--log-format", "json", wait=False, command=("-m", "manylora", "route")) as router:
        assert router.process.wait() == 1
        [line] = lines(router, level="critical")
    assert "There are no replicas" in line["message"]


@pytest.mark.slow
def test_the_docs_ask_for_the_key_and_send_a_request(fleet):
    with open_page(fleet[0].url) as page:
        page.goto(f"{fleet[0].url}/llm/docs/")
        for key, message in ("wrong", "needs an API key"), ("acme", "not accepted"):
            expect(page.get_by_role("alert")).to_contain_text(message)
            page.get_by_label("API key").fill(key)
            page.get_by_label("API key").press("Enter")
        page.locator(".opblock-summary-path", has_text="/tokenize").first.click()
        page.get_by_role("button", name="Try it out").click()
        page.locator("textarea").fill(json.dumps({"model": "shared", "prompt": "Hi"}))
        page.get_by_role("button", name="Execute").click()
        expect(page.locator(".live-responses-table")).to_contain_text('"count"')
