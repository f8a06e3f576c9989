"""`manylora adapters` and the bill, against a real server with tenants."""

import csv
import io
import json
import shutil

import pytest

from manylora import cli
from manylora.http.usage import _as_text
from manylora.sources.identity import identify
from tests.support.server import serve

TENANTS = """
"=acme": {keys: acme, adapters: "*", load: true, max_adapters: 20}
small: {keys: small, adapters: small/*, load: true, max_adapters: 1, tokens_per_minute: 5}
"""


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    file = tmp_path_factory.mktemp("tenants") / "tenants.yaml"
    file.write_text(TENANTS)
    with serve(
        tiny_llama, "--allow-runtime-lora", "--tenants", file, api_key="operator"
    ) as running:
        yield running


@pytest.fixture
def run(server, capsys, monkeypatch):
    monkeypatch.setenv("MANYLORA_URL", f"{server.url}/v1/")
    monkeypatch.setenv("MANYLORA_API_KEY", "acme")

    def command(*words, fails=False):
        assert cli.main(["adapters", *map(str, words)]) == int(fails)
        printed = capsys.readouterr()
        if fails:
            return printed.err
        return json.loads(printed.out) if "--json" in words else printed.out

    return command


def complete(server, key, **body):
    body = {"prompt": "Hi", "max_tokens": 3} | body
    return server.http.post(
        "/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}
    )


def test_an_adapter_goes_from_push_to_canary_to_rollback_and_away(
    run, server, tiny_adapters, tmp_path
):
    name = "team/é 100%"
    old, new = (identify("", tiny_adapters[kind]).digest for kind in "ab")
    shutil.copytree(tiny_adapters["a"], tmp_path / "run/checkpoint-1")
    (tmp_path / "run/checkpoint-1/optimizer.pt").write_bytes(b"not sent")
    assert run("push", name, tmp_path / "run") == f"{name}@{old[:12]}\n"
    assert "no earlier version" in run("rollback", name, fails=True)
    assert run("--json", "push", name, tiny_adapters["b"])["digest"] == new
    assert [line.split()[:2] for line in run("versions", name).splitlines()[1:]] == [
        [new[:12], "yes"],
        [old[:12], "-"],
    ]

    run("alias", "prod", f"{name}@{old[:12]}")
    canary = f"{name}@{old[:12]} (90%), {name} (10%)"
    assert run("alias", "prod", f"{name}@{old[:12]}=90%", f"{name}=10") == f"prod -> {canary}\n"
    assert canary in run("list")
    assert run("rollback", "prod", "--json")["alias"] == {f"{name}@{old}": 1}
    assert run("rollback", name, "--json")["digest"] == old
    assert complete(server, "acme", model=name).headers["x-manylora-adapter"].endswith(old)
    assert run("rollback", name, new[:12], "--json")["digest"] == new

    run("pull", f"{name}@{old[:12]}", tmp_path / "pulled")
    assert identify("", tmp_path / "pulled").digest == old
    assert "not empty" in run("pull", name, tmp_path / "pulled", fails=True)
    assert "'pord'" in run("rm", name, "pord", fails=True)
    assert run("rm", "prod", name, "--json") == {"removed": ["prod", name]}
    assert run("list", "--json") == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["list", "--api-key", "wrong"], "Give it in --api-key"),
        (["list", "--url", "ftp://localhost"], "write it as http://"),
        (["push", "./folder", "sql"], "Give the name first"),
        (["alias", "prod", "sql=lots"], "Write it as sql=90"),
        (["alias", "prod", "absent"], "'absent' does not exist"),
        (["rollback", "sql", "abc"], "first 12 digits"),
        (["versions", ".."], "No adapter named '..'"),
    ],
)
def test_a_mistake_is_named(run, words, cause):
    assert cause in run(*words, fails=True)


def test_a_tenant_is_held_to_its_quotas(run, server, tiny_adapters):
    run("push", "small/one", tiny_adapters["a"], "--api-key", "small")
    refusal = run("push", "small/two", tiny_adapters["a"], "--api-key", "small", fails=True)
    assert "max_adapters" in refusal
    assert complete(server, "small", prompt=list(range(10, 30))).status_code == 200
    limited = complete(server, "small")
    assert limited.status_code == 429 and int(limited.headers["retry-after"]) > 60
    run("rm", "small/one", "--api-key", "small")


def test_the_bill_equals_what_the_answers_said(run, server, tiny_adapters):
    name = '=SUM(1;"2")'
    digest = run("push", name, tiny_adapters["c"], "--json")["digest"]
    long = list(range(50, 90))
    bodies = [
        {"prompt": long},
        {"prompt": long, "n": 3, "ignore_eos": True},
        {"prompt": ["one", "and two"], "stop": ["e", "a"], "max_tokens": 20},
        {"echo": True, "max_tokens": 0},
    ]
    said = [complete(server, "acme", model=name, **body).json()["usage"] for body in bodies]
    stream = complete(
        server, "acme", model=name, stream=True, stream_options={"include_usage": True}
    )
    said.append(json.loads(stream.text.split("data: ")[-2])["usage"])
    assert complete(server, "acme", model=name, prompt=[10**6]).status_code == 400
    complete(server, "operator", model=name)

    def bill(key, **query):
        return server.http.get(
            "/v1/usage", params=query, headers={"authorization": f"Bearer {key}"}
        )

    [row] = bill("acme", adapter=name).json()["data"]
    assert row == {
        "day": row["day"],
        "tenant": "=acme",
        "adapter": name,
        "digest": digest,
        "requests": len(said),
        "prompt_tokens": sum(each["prompt_tokens"] for each in said),
        "cached_tokens": 32,
        "completion_tokens": sum(each["completion_tokens"] for each in said),
    }
    assert (
        len(bill("operator", digest=digest[:12], since=row["day"], until=row["day"]).json()["data"])
        == 2
    )
    assert bill("operator", until="2020-01-01").json()["data"] == []
    [line] = csv.DictReader(io.StringIO(bill("acme", adapter=name, format="csv").text))
    assert (line["tenant"], line["adapter"], line["requests"]) == ("'=acme", f"'{name}", "5")
    assert bill("acme", tenant="small").status_code == 403
    for query in ({"tennant": "small"}, {"since": "01/02/2027"}, {"adapter": "a\0"}):
        assert bill("operator", **query).status_code == 400
    run("rm", name)


def test_no_formula_starts_after_a_semicolon_or_a_space():
    assert list(map(_as_text, ["a;=1+1;b-c", " @x", "a-b"])) == ["a;'=1+1;b-c", "' @x", "a-b"]


def test_the_base_still_answers_to_the_path_that_tenants_are_not_shown(server, tiny_llama):
    answer = complete(server, "acme", model=str(tiny_llama))
    assert answer.json()["model"] == tiny_llama.name
