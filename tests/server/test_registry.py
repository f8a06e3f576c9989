"""Versions, aliases, downloads and the audit trail over HTTP."""

import io
import shutil
import subprocess
import sys
import tarfile

import pytest

from manylora.http.identity import ADAPTER_HEADER, parse_identity
from manylora.sources import identify
from tests.server.test_adapters import ASK, gap

LOAD = "/v1/load_lora_adapter"


def push(server, name, folder):
    archive = subprocess.check_output(["tar", "-ch", "-C", folder, "."])
    response = server.http.put(f"/v1/adapters/{name}", content=archive)
    assert response.status_code == 200, response.text
    return parse_identity(response.headers[ADAPTER_HEADER])[1]


def ask(server, model, headers=None, **fields):
    body = ASK | {"model": model, "max_tokens": 2} | fields
    return server.http.post("/v1/completions", json=body, headers=headers)


def digest_of(response):
    return parse_identity(response.headers[ADAPTER_HEADER])[1]


def test_a_canary_is_split_by_session_and_rolled_back(server, tiny_adapters, references):
    old, new = (push(server, "team/sql", tiny_adapters[name]) for name in "ab")
    shares = {f"team/sql@{old}": 1.0, f"team/sql@{new}": 1.0}
    assert server.post(LOAD, lora_name="prod", alias=shares).is_success
    assert server.http.get("/v1/adapters/prod").json()["alias"] == shares
    served = set()
    for user in map(str, range(8)):
        answer = ask(server, "prod", user=user)
        served.add(digest := digest_of(answer))
        assert digest == digest_of(ask(server, "prod", {"X-Session-ID": user}))
        right, wrong = "ab" if digest == old else "ba"
        choices = answer.json()["choices"]
        assert gap(choices, references[right]) < 1e-4 < gap(choices, references[wrong])
    assert served == {old, new}

    assert server.post(LOAD, lora_name="team/sql", alias={f"team/sql@{old[:12]}": 1}).is_success
    record = server.http.get("/v1/adapters/team/sql").json()
    versions = [(each["digest"], each["current"], each["stored"]) for each in record["versions"]]
    assert versions == [(old, True, True), (new, False, True)]
    assert [digest_of(ask(server, each)) for each in ("team/sql", f"team/sql@{new}")] == [old, new]

    for name in "prod", "team/sql":
        assert server.http.delete(f"/v1/adapters/{name}").is_success
        assert server.http.get(f"/v1/adapters/{name}").status_code == 404
    assert ask(server, f"team/sql@{new}").status_code == 404
    changes = server.http.get("/v1/audit", params={"name": "team/sql"}).json()["data"]
    assert [(each["action"], each["before"], each["after"]) for each in changes] == [
        ("unload", old, None),
        ("rollback", new, old),
        ("upload", old, new),
        ("upload", None, old),
    ]
    page = {"name": "team/sql", "before": changes[1]["id"], "limit": 1}
    assert server.http.get("/v1/audit", params=page).json()["data"] == changes[2:3]


def test_a_version_is_downloaded_as_it_was_pushed_or_is_a_410(server, source, tiny_adapters):
    folder = shutil.copytree(tiny_adapters["c"], source / "short-lived")
    (folder / "chat_template.jinja").write_text("no other name has these files")
    lost = digest_of(server.post(LOAD, lora_name="pulled", lora_path=str(folder)))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    pushed = push(server, "pulled", folder)
    shutil.rmtree(folder)

    response = server.http.get(f"/v1/adapters/pulled@{pushed[:12]}?download=true")
    with tarfile.open(fileobj=io.BytesIO(response.content)) as archive:
        archive.extractall(folder, filter="data")
    assert identify("", folder).digest == digest_of(response) == pushed
    for response in (
        ask(server, f"pulled@{lost}"),
        server.http.get(f"/v1/adapters/pulled@{lost}?download=true"),
    ):
        assert response.status_code == 410 and "nowhere" in response.text
    shutil.rmtree(folder)
    assert server.http.delete("/v1/adapters/pulled").is_success


@pytest.mark.parametrize("extra", ["latest", "Screenshot at 9.41\u202fAM.png", "Icon\r", "\udcff"])
def test_the_manuals_tar_takes_a_folder_as_users_have_it(server, tiny_adapters, tmp_path, extra):
    folder = shutil.copytree(tiny_adapters["b"], tmp_path / "checkpoint-40")
    if extra == "latest":
        (tmp_path / extra).symlink_to(folder.name)
    else:
        (tmp_path / extra).touch()
    assert push(server, "as-it-is", tmp_path) == identify("", folder).digest
    assert server.http.delete("/v1/adapters/as-it-is").is_success


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"alias": {"missing": 1}}, 404, "missing"),
        ({"alias": {"a@0123456789ab": 1}}, 404, "no version"),
        ({"alias": {"base": 1}}, 400, "base model"),
        ({"alias": {"a": "9"}}, 400, "share of 'a'"),
        ({"alias": {}}, 400, "1 to 16"),
        ({"alias": {"a": 1}, "mix": {"a": 1}}, 400, "one of lora_path"),
    ],
)
def test_a_bad_alias_is_refused_with_its_cause(server, fields, status, cause):
    response = server.post(LOAD, lora_name="refused", **fields)
    assert response.status_code == status and cause in response.text
    server.post("/v1/clear_adapter_errors", lora_name="refused")


def test_the_python_api_and_run_batch_do_not_import_sqlalchemy():
    modules = "manylora.api.async_llm, manylora.cli.run_batch, manylora.server.app"
    check = f"import sys, {modules}; assert 'sqlalchemy' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
