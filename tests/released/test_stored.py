"""What users stored with a release opens unchanged.

The files in `stored/` were written by the releases' own code, or checked with it. lm-eval's cache
is opened in `tests/e2e/isolated/evaluation.py`.
"""

import contextlib
import json
import lzma
import shutil
import sqlite3
from pathlib import Path

import pytest
from huggingface_hub import constants

from manylora import LLM, LoRARequest, SamplingParams, SourceError, cli
from manylora.catalog.catalog import Catalog
from manylora.protocol import AdapterRef
from manylora.registry.location import open_registry
from manylora.registry.settings import RegistrySettings
from manylora.registry.usage import UsageLog
from manylora.registry.usage_records import UsageFilter
from manylora.sources import DiskCache, fetch_adapter
from manylora.sources.fingerprint import fingerprint_files
from manylora.sources.mix import identify_mix
from manylora.tenancy.caller import OPERATOR
from manylora.tenancy.tenants import TenantFile
from tests.catalog.test_registered import MixingEngine, Replica
from tests.support.folders import files_in
from tests.support.s3 import s3_server  # noqa: F401

STORED = Path(__file__).with_name("stored")
EXAMPLES = Path(__file__).parents[2] / "examples/adapters"
RELEASED_EXAMPLES = {
    "current": "0bc09a2192efb2e1eecac6cf47307b4ffd1e8b13e582e45d9b339d22e3a5b90c",
    "json": "394cbea040ca89db6768810f7e795b9b3ed13d305fdc7c910897870d1ffa6bc1",
    "sql": "dcb0b71994ddc7591c26572cd94aafbf8021954d464234b0bf4a46a4948018d6",
}
"""Their digests in 0.1.0. Only `current` has the same weights today."""
DIGEST = "9506855b8cc305b2a32877d9f249d4a9848a29c3422a6fe96d72ee1a83cb7bf8"
"""Of the adapter in both caches, which has tokenizer files and a template."""


def pull(capsys, *arguments):
    """The folder and the digest."""
    assert cli.main(["pull", *map(str, arguments)]) == 0
    _, folder, digest = capsys.readouterr().out.strip().split("\t")
    return Path(folder), digest


def test_a_download_in_the_disk_cache_is_reused(s3_server, tmp_path, capsys):
    cache = shutil.copytree(STORED / "disk-cache", tmp_path / "cache")
    [entry] = (cache / "v1/entries").iterdir()
    inode = entry.stat().st_ino
    s3_server.create_bucket(Bucket="released")
    for name in files_in(entry):
        s3_server.put_object(
            Bucket="released", Key=f"team/a/{name}", Body=(entry / name).read_bytes()
        )
    assert pull(capsys, "s3://released/team/a", "--download-dir", cache) == (entry, DIGEST)
    assert entry.stat().st_ino == inode


def test_the_listing_in_the_hubs_cache_shows_offline_whether_an_adapter_is_whole(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(
        constants, "HF_HUB_CACHE", str(shutil.copytree(STORED / "hub-cache", tmp_path / "hub"))
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder, digest = pull(capsys, "org/a")
    assert digest == DIGEST
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(SourceError, match=r"chat_template\.jinja"):
        fetch_adapter("org/a")


def test_a_partial_batch_resumes(tiny_llama, tmp_path, monkeypatch):
    """It holds the first two of three results, and the second and the third are of one adapter."""
    monkeypatch.chdir(shutil.copytree(STORED / "run-batch", tmp_path / "run"))
    shutil.copytree(tiny_llama, "base")
    kept = [
        entry.partition(b"\t")[2]
        for entry in Path("out.jsonl.partial").read_bytes().splitlines()[1:]
    ]
    flags = ["-i", "in.jsonl", "-o", "out.jsonl", "--lora-modules", "sql=sql", "--device", "cpu"]
    assert cli.main(["run-batch", "base", *flags]) == 0
    *resumed, last = Path("out.jsonl").read_bytes().splitlines()
    assert resumed == kept
    assert json.loads(last)["adapter_digest"] == json.loads(kept[1])["adapter_digest"]


def test_mixes_keep_their_digests():
    refs = {name: AdapterRef(name, digest, "") for name, digest in RELEASED_EXAMPLES.items()}
    for mix in json.loads((STORED / "mixes.json").read_text()):
        parts = [(refs[name], float(weight)) for name, weight in mix["weights"].items()]
        refs[mix["name"]] = identify_mix(mix["name"], parts)
        assert refs[mix["name"]].digest == mix["digest"]
    assert "nested" in refs


def test_a_tenants_file_gives_the_same_rights():
    tenants = TenantFile(str(STORED / "tenants.yaml"))
    acme = tenants.find("sk-acme-2")
    assert (acme.tenant, acme.weight, acme.rights.max_requests) == ("acme", 2, 200)
    assert acme.rights.pin and acme.rights.load_from == ("s3://acme/adapters",)
    assert acme.sees("shared/a") and "shared/a" not in acme.rights.load
    beta = tenants.find("0123")
    assert beta.tenant == "beta" and "beta/a" in beta.rights.load
    assert not beta.sees("acme/a") and not beta.rights.pin


def test_a_bases_fingerprint_stays_the_same():
    """Partial batches, lm-eval's caches and kept scales hold it."""
    names = ["adapter_config.json", "adapter_model.safetensors"]
    recorded = "8a3476925f6689e1219b38ceb42ea9b3101a0663e312f85b63a44c426be53aee"
    assert fingerprint_files(STORED / "run-batch/sql", names) == recorded


@pytest.mark.parametrize("name", ["bench-offline.json", "bench-online.json"])
def test_a_benchmark_result_is_drawn(name, tmp_path):
    result = tmp_path / name
    result.write_bytes(lzma.decompress((STORED / f"{name}.xz").read_bytes()))
    assert cli.main(["bench", "chart", str(result), "--output", str(tmp_path / "chart.svg")]) == 0
    assert "manylora" in (tmp_path / "chart.svg").read_text()


def test_an_example_adapter_keeps_its_digest(capsys):
    assert pull(capsys, EXAMPLES / "current")[1] == RELEASED_EXAMPLES["current"]


@pytest.mark.slow
def test_the_example_adapters_keep_their_answers():
    question = [{"role": "user", "content": "How many refunds in Lisbon are there?"}]
    loras = [
        LoRARequest(name, index, str(EXAMPLES / name))
        for index, name in enumerate(["json", "sql"], 1)
    ]
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32") as llm:
        outputs = llm.chat(
            [question] * 2, SamplingParams(temperature=0, max_tokens=48), lora_request=loras
        )
    assert [output.outputs[0].text for output in outputs] == [
        '{"action": "count", "table": "refunds", "city": "Lisbon"}',
        "SELECT COUNT(*) FROM refunds WHERE city = 'Lisbon';",
    ]


async def test_a_registry_opens_with_its_names_versions_audit_and_usage(state_home, tmp_path):
    """The folder's name is a part of the format. Its rows are kept as SQLite's own dump."""
    shutil.copytree(STORED / "registry", state_home / "manylora")
    [dump] = state_home.glob("*/*/registry.sql.xz")
    with contextlib.closing(sqlite3.connect(dump.with_name("registry.sqlite"))) as connection:
        connection.executescript(lzma.decompress(dump.read_bytes()).decode())
    engine, cache = MixingEngine(), DiskCache(tmp_path)
    registry = open_registry(RegistrySettings(), "127.0.0.1:8000", "org/base", cache)
    catalog = Catalog(engine, lambda *_: None, base_names=["base"], cache=cache)
    await catalog.start(registry, {"sql": ("/adapters/sql", False)})
    replica = Replica(catalog, engine)

    assert [engine.pinned, await replica.weights("half")] == [{"two"}, {"one": 0.5}]
    assert await replica.weights("sql@465e7f19c56f") == "one"
    on_canary = [
        user for user in range(30) if registry.resolve("prod", str(user)).version.digest[0] == "f"
    ]
    assert on_canary == [9, 19, 22, 24, 29]  # an upgrade moves no session
    await replica.push("sql", "three")
    actions = [entry.action for entry in await registry.audit(OPERATOR, limit=9)]
    assert actions == ["upload", "alias", "upload", "mix", "upload", "load"]
    usage = UsageLog()
    async with usage.writing_to(registry):
        [row] = await usage.read(UsageFilter())
    assert (row.tenant, row.requests, row.prompt_tokens, row.completion_tokens) == (
        "acme",
        1,
        30,
        5,
    )
    await replica.kill()
