"""What a tenant can see and do, at the server and through the router."""

import pickle
import re

import pytest

from manylora.errors import AdapterError, Detail, ErrorText, Name, OverloadedError, Place
from manylora.http.admission import RESERVED_REQUESTS, Gate
from manylora.http.errors import word
from manylora.http.routes import Access, access_of
from manylora.http.settings import HttpSettings
from manylora.tenancy.caller import OPERATOR, Caller, Names, Rights
from tests.support.server import healthy_router, run_router, wait_until
from tests.tenancy.conftest import TENANTS


@pytest.fixture(scope="module")
def router(site):
    with healthy_router(
        "--replica", site.server.url, "--tenants", site.file, api_key="operator"
    ) as running:
        yield running


@pytest.fixture(params=["server", "router"])
def keys(request, site):
    url = request.getfixturevalue("router").url if request.param == "router" else None
    with site.client("acme-key", url) as acme, site.client("beta-key", url) as beta:
        assert complete(beta, "beta/secret").status_code == 200
        yield acme, beta


def complete(client, model, **fields):
    return client.post(
        "/v1/completions", json={"model": model, "prompt": "Hi", "max_tokens": 2} | fields
    )


def load(client, name, path, **fields):
    return client.post(
        "/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)} | fields
    )


def test_another_tenants_adapter_is_like_one_that_does_not_exist(keys, site):
    acme, _ = keys
    assert [complete(acme, name).status_code for name in ("acme/one", "shared", "base")] == [
        200
    ] * 3
    hidden, absent = complete(acme, "beta/secret"), complete(acme, "beta/secrez")
    assert hidden.status_code == 404
    assert hidden.text == absent.text.replace("secrez", "secret")
    assert complete(acme, "acme/../beta/secret").status_code == 404
    assert acme.get("/v1/models/beta/secret").status_code == 404
    assert acme.get("/tokenizer_info", params={"model": "beta/secret"}).status_code == 404
    assert load(acme, "acme/mix", "mix:beta/secret=1,shared=1").status_code == 404
    refused = complete(acme, "acme/broken")
    assert (refused.status_code, "adapter_config.json" in refused.text) == (400, True)
    wait_until(lambda: "acme/one" in acme.get("/v1/models").text)
    assert "acme/broken" in acme.get("/v1/adapters").text
    assert acme.post("/v1/clear_adapter_errors", json={"lora_name": "acme/mix"}).status_code == 200


def test_only_its_own_names_and_files_can_be_loaded_and_unloaded(keys, site, tiny_adapters):
    acme, beta = keys
    own = site.root / "acme/one"
    for client, name, path in [
        (beta, "beta/new", site.root / "beta/secret"),
        (acme, "beta/secret", own),
        (acme, "shared", own),
        (acme, "acme/new", site.root / "beta/secret"),
        (acme, "acme/new", site.root / "acme/../beta/secret"),
        (acme, "acme/new", site.root),
        (acme, "acme/new", tiny_adapters["a"]),
    ]:
        assert load(client, name, path, load_inplace=True).status_code == 403, (name, path)
    assert load(acme, "acme/new", own, pinned=True).status_code == 403
    assert load(acme, "acme/new", own).status_code == 200
    for client, name, status in (
        (beta, "acme/new", 403),
        (acme, "beta/secret", 403),
        (acme, "acme/new", 200),
    ):
        assert (
            client.post("/v1/unload_lora_adapter", json={"lora_name": name}).status_code == status
        )


def test_a_tenant_has_a_cap_on_unfinished_requests(tmp_path):
    (file := tmp_path / "tenants.yaml").write_text(TENANTS)
    gate = Gate(HttpSettings(tenants=str(file), max_pending_requests=20))

    def admit(key, method="POST", path="/v1/completions"):
        (admission := gate.admit(method, path, {"x-api-key": key})).__enter__()
        return admission

    held = [admit("acme-key") for _ in range(max(20, RESERVED_REQUESTS))]
    with pytest.raises(OverloadedError, match="--max-pending-requests"):
        admit("0123")
    held += [admit("beta-key", "GET", "/v1/models"), admit("beta-key")]
    with pytest.raises(OverloadedError, match="may have 1 requests"):
        admit("beta-key")
    held.pop().__exit__(None, None, None)
    admit("beta-key")


def test_prefixes_are_cached_and_usage_is_counted_by_tenant(site):
    def used(client):
        text = client.get("/metrics").text
        found = re.findall(
            r'^manylora:tenant_(\w+)_total{tenant="(\w+)"} (\S+)', text, re.MULTILINE
        )
        return {(tenant, name): float(value) for name, tenant, value in found}

    acme, beta, operator = map(site.client, ("acme-key", "beta-key", "operator"))
    before, prompt = used(operator), list(range(50, 90))
    answers = [
        complete(client, "shared", prompt=prompt, ignore_eos=True) for client in (acme, acme, beta)
    ]
    assert [each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in answers] == [
        0,
        32,
        0,
    ]
    gained = {key: value - before.get(key, 0) for key, value in used(operator).items()}
    assert (gained["acme", "prompt_tokens"], gained["beta", "prompt_tokens"]) == (80, 40)
    assert (gained["acme", "generation_tokens"], gained["acme", "prompt_tokens_cached"]) == (4, 32)
    assert {tenant for tenant, _ in used(beta)} == {"beta"}
    without_key = site.client(None).get("/metrics").text
    assert "vllm:num_requests_waiting" in without_key
    assert not re.search("acme|beta|shared", without_key)


def test_every_route_is_the_operators_or_checks_the_name(site):
    """A new route fails here until it is given to tenants, and hides others' adapters, or listed as
    the operator's.
    """
    acme, operator = site.client("acme-key"), site.client("operator")
    assert complete(operator, "beta/secret").status_code == 200
    messages = [{"role": "user", "content": "Hi"}]
    body = {
        "model": "beta/secret",
        "prompt": "Hi",
        "input": "Hi",
        "messages": messages,
        "max_tokens": 1,
    }
    body |= {"tokens": [1], "token_ids": [1], "sampling_params": {}}
    pair = {"model": "beta/secret", "query": "q", "documents": ["d"], "text_1": "q"}
    change = {"lora_name": "beta/secret", "lora_path": str(site.root / "acme/one")}
    statuses = {}
    for route, methods in operator.get("/openapi.json").json()["paths"].items():
        path = re.sub("{.*}", "beta/secret", route)
        for method in map(str.upper, methods):
            given = change if "adapter" in path else pair if re.search("rank|score", path) else body
            given = {"model": "beta/secret", "input": "Hi"} if "responses" in path else given
            params = {"adapter" if path == "/v1/usage" else "model": "beta/secret"}
            answer = acme.request(method, path, params=params, json=given)
            statuses[method, route] = answer.status_code
            if answer.status_code == 200:
                assert "beta" not in answer.text + str(answer.headers), route
            elif access_of(method, path) is Access.OPERATOR:
                assert answer.status_code == 403, route
            else:
                assert answer.status_code in (403, 404), (route, answer.text)
    answered = {route for (_, route), status in statuses.items() if status == 200}
    lists = {"/v1/models", "/v1/adapters", "/metrics", "/v1/clear_adapter_errors"}
    lists |= {"/v1/audit", "/v1/usage"}
    assert answered - {"/health", "/ping", "/version", "/liveness", "/server_info"} == lists
    assert complete(operator, "beta/secret").status_code == 200


def test_the_file_is_read_again_and_a_mistake_changes_nothing(site, router):
    late = [site.client("late-key", url) for url in (None, router.url)]
    try:
        assert [complete(each, "shared").status_code for each in late] == [401, 401]
        site.file.write_text(TENANTS + "late: {keys: late-key, adapters: shared}\n")
        assert [complete(each, "shared").status_code for each in late] == [200, 200]
        site.file.write_text(TENANTS + "late: {kyes: late-key}\n")
        assert [complete(each, "shared").status_code for each in late] == [200, 200]
        assert "unknown field `kyes`" in site.server.log()
    finally:
        site.file.write_text(TENANTS)
    assert [complete(each, "shared").status_code for each in late] == [401, 401]
    assert site.client("acme-key", router.url).get("/v1/placement").status_code == 403


def test_a_router_holds_a_tenant_to_the_tokens_that_replicas_report(site, router):
    site.file.write_text(TENANTS + "slow: {keys: slow, tokens_per_minute: 9}\n")
    slow = site.client("slow", router.url)
    assert complete(slow, "base", prompt=[1] * 90).status_code == 200
    wait_until(lambda: slow.post("/tokenize", content="{").status_code == 429)  # never relayed
    site.file.write_text(TENANTS)


def test_a_router_without_the_file_does_not_list_the_tenants_adapters(site):
    with run_router("--replica", site.server.url, "--replica-api-key", "operator") as router:
        wait_until(lambda: "give the router the same file" in router.log())
        assert router.http.get("/v1/models").json()["data"] == []


def test_messages_lose_paths_and_others_names_but_keep_their_sense():
    tenant = Caller(tenant="a", rights=Rights(adapters=Names(["mine"])))
    names = ErrorText.joined(", ", [Name("it's a twin"), Name("mine"), Name("typed", given_by="a")])
    problem = ErrorText("not in ", Place("my runs/x y"), Detail(": 10.0.0.1"), ". See /v1/models.")
    error = pickle.loads(pickle.dumps(AdapterError(names, [problem])))
    expected = "(hidden), 'mine', 'typed'\n  - not in (path). See /v1/models."
    assert word(error.message, tenant) == expected
    assert word(error.message, OPERATOR) == str(error)
    assert "twin" in str(error)
    assert "my runs/x y: 10.0.0.1" in str(error)
