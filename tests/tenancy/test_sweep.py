"""One tenant calls every route in every state, and reads every header, error and metric.

Whatever is not its own has MARK in it: other tenants, their adapters, and the server's folders.
"""

import contextlib
import json
import re
import shutil

import httpx
import psutil
import pytest

from manylora.http.routes import ROUTES
from tests.support.rollouts import archive
from tests.support.server import healthy_router, serve

MARK = "hush"
TENANTS = """
acme: {keys: acme, adapters: [acme/*, shared/*], load: [acme/*]}
hush-inc: {keys: other, adapters: [hush/*, shared/*], load: true}
"""
SOURCE = "it's a hush source"
"""A relative path, with a space and an apostrophe."""
DAMAGE = {
    "no-weights": {"adapter_model.safetensors": None},
    "no-config": {"adapter_config.json": None},
    "cut": {"adapter_model.safetensors": "cut"},
    "bad-config": {"adapter_config.json": "{"},
    "bad-tokenizer": {"tokenizer.json": "{}", "tokenizer_config.json": "{}"},
    "bad-vocabulary": {"tokenizer.model": "text", "tokenizer_config.json": "{}"},
    "bad-sampling": {"generation_config.json": '{"num_beams": 4}'},
}
MODELS = [
    *("", "acme/twin", "acme/link", "acme/many", "acme/gone", "acme/twin@0123456789ab", "hus/twin"),
    *("shared/mix", "shared/alias", "shared/fixed", "shared/refused", "shared/unknown-part"),
    *(f"acme/{name}" for name in DAMAGE),
]


def copy(adapter, folder, files=None):
    shutil.copytree(adapter, folder)
    for name, text in (files or {}).items():
        if text is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def root(tiny_llama, tiny_adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp(MARK)
    shutil.copytree(tiny_llama, root / "llama")
    (root / "tenants.yaml").write_text(TENANTS)
    source = root / SOURCE
    config = json.loads((tiny_adapters["a"] / "adapter_config.json").read_text())
    warned = {
        "adapter_config.json": json.dumps(
            config | {"base_model_name_or_path": f"{root}/llama-bnb-4bit"}
        )
    }
    for name in ("hush/twin", "acme/twin", "acme/many/one"):
        copy(tiny_adapters["a"], source / name, warned)
    copy(tiny_adapters["b"], source / "acme/many/two")
    for name, files in DAMAGE.items():
        copy(tiny_adapters["a"], source / "acme" / name, files)
    (source / "acme/link").symlink_to(source / "hush/twin")
    return root


@pytest.fixture(scope="module")
def servers(root):
    keyed = {"api_key": "operator", "cwd": root}
    flags = ["--adapter-source", SOURCE, "--allow-runtime-lora", "--tenants", "tenants.yaml"]
    with serve(root / "llama", *flags, "--registry", root / "registry", **keyed) as server:
        replicas = ["--replica", server.url, "--tenants", "tenants.yaml"]
        with healthy_router(*replicas, **keyed) as router:
            yield server, router


@pytest.fixture(scope="module")
def history(servers, root, tiny_adapters):
    """What the other tenant and the operator have done, with names that acme also sees."""
    server, router = servers
    other = {"authorization": "Bearer other"}
    used = router.http.post(
        "/v1/completions", json={"model": "hush/twin", "prompt": "Hi"}, headers=other
    )
    digest = used.headers["x-manylora-adapter"][-64:]
    gone = copy(tiny_adapters["b"], root / SOURCE / "hush/gone")
    changes = [
        (200, {"lora_name": "shared/mix", "mix": {"hush/twin": 0.5}}),
        (200, {"lora_name": "shared/alias", "alias": {f"hush/twin@{digest}": 1}}),
        (200, {"lora_name": "hush/loaded", "lora_path": str(gone)}),
        (200, {"lora_name": "shared/fixed", "alias": {"hush/loaded": 1}}),
        (404, {"lora_name": "shared/refused", "lora_path": f"{SOURCE}/hush/absent"}),
        (404, {"lora_name": "shared/unknown-part", "mix": {"hush/twim": 1}}),
        (404, {"lora_name": "shared/mix", "mix": {"hush/absent": 1}, "load_inplace": True}),
    ]
    for headers in (other, {}):
        for status, body in changes:
            body = body | {"load_inplace": True}
            answer = router.http.post("/v1/load_lora_adapter", json=body, headers=headers)
            assert answer.status_code == status, answer.text
    assert router.post(
        "/v1/load_lora_adapter", lora_name="acme/gone", lora_path=str(gone)
    ).is_success
    shutil.rmtree(gone)
    assert MARK in server.http.get("/v1/adapters/shared/mix").json()["warnings"][0]


def calls(root):
    """Yield the arguments of each request. Only the paths of loads have the mark."""
    chat = [{"role": "user", "content": "Hi"}]
    fields = {"prompt": "Hi", "messages": chat, "max_tokens": 1, "tokens": [1], "token_ids": [1]}
    for route in ROUTES:
        is_named = "{" in route.path or route.name in ("complete", "chat", "tokenizer_info")
        for model in MODELS if is_named else ["", "shared/alias", "acme/cut"]:
            path = re.sub("{.*}", model, route.path)
            body = {"model": model} | fields
            if route.name in ("respond", "embed", "classify"):
                body = {"model": model, "input": "Hi", "max_output_tokens": 1}
            elif "lora" in path or "adapter" in path:
                body = {"lora_name": "acme/new", "mix": {model: 1}, "load_inplace": True}
            if route.method == "GET":
                yield "GET", path, {"params": {"model": model} if "tokenizer" in path else {}}
            elif route.name not in ("delete", "clear_errors"):
                yield route.method, path, {"json": body}
        yield route.method, f"{route.path}/", {}
        yield "PATCH", route.path, {}
    for model in MODELS:
        yield "POST", "/v1/completions", {"json": {"model": model, "stream": True} | fields}
        yield "GET", f"/v1/adapters/{model}?download=true", {}
        yield "GET", f"/v1/console/adapter?name={model}", {}
        for source in ({"alias": {model: 1}}, {"lora_path": str(root / SOURCE / model)}):
            body = {"lora_name": "acme/new", "load_inplace": True} | source
            yield "POST", "/v1/load_lora_adapter", {"json": body}
    for name in (*DAMAGE, "many"):
        yield (
            "PUT",
            f"/v1/adapters/acme/{name}",
            {"content": archive(root / SOURCE / "acme" / name)},
        )
    for path in ("/v1/models", "/v1/adapters", "/v1/audit", "/v1/usage?format=csv", "/metrics"):
        yield "GET", path, {}
    yield "DELETE", "/v1/adapters/acme/new", {}


def sweep(url, replica, root, requests):
    """Return the statuses that were seen."""
    secrets = [MARK, replica.url.removeprefix("http://"), str(root.parent), "manylora-"]
    statuses = set()
    leaks = set()
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        for method, path, options in requests:
            for key in ("acme", "") if method == "GET" else ("acme",):
                answer = client.request(method, path, headers={"x-api-key": key}, **options)
                statuses.add(answer.status_code)
                text = "\n".join(answer.headers.values())
                if answer.headers.get("content-type") != "application/x-tar":  # the author's files
                    text += answer.text.replace("x-manylora-", "")
                if url == replica.url:  # the caller has typed this address
                    text = text.replace(url, "")
                for secret in filter(text.__contains__, secrets):
                    start = max(text.index(secret) - 100, 0)
                    leaks.add(f"{method} {path}: {text[start : start + 200]}")
    assert not leaks, "\n".join(sorted(leaks))
    return statuses


@pytest.mark.usefixtures("history")
@pytest.mark.parametrize("through_router", [False, True])
def test_a_tenant_finds_no_name_path_or_address_but_its_own(servers, root, through_router):
    server, router = servers
    url = router.url if through_router else server.url
    statuses = sweep(url, server, root, calls(root))
    assert statuses >= {200, 307, 400, 401, 403, 404}
    assert 500 not in statuses
    for path in ("/v1/models", "/v1/adapters", "/v1/audit", "/v1/usage"):
        assert (
            MARK in httpx.get(url + path, headers={"x-api-key": "operator"}, trust_env=False).text
        )


@pytest.mark.usefixtures("history")
def test_nor_when_the_replica_dies(servers, root):
    server, router = servers
    for process in server.descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    completion = ("POST", "/v1/completions", {"json": {"model": "acme/twin", "prompt": "Hi"}})
    assert sweep(server.url, server, root, [completion]) == {503}
    server.process.kill()
    assert 503 in sweep(router.url, server, root, calls(root))
