"""The real huggingface_hub client against a small Hub on loopback."""

import json
import types
from pathlib import Path

import pytest
from huggingface_hub import constants, errors, hf_hub_download, scan_cache_dir

from manylora.catalog import rechecks
from manylora.catalog.catalog import Catalog
from manylora.config.args import EngineArgs
from manylora.errors import AdapterError, ConfigError, NotFoundError, SourceError, UnavailableError
from manylora.sources import fetch_adapter, fetch_model
from tests.catalog.test_catalog import Engine
from tests.support.catalogs import loaded, names
from tests.support.folders import adapter_contents, files_in, write
from tests.support.hub import go_offline, hub  # noqa: F401

MODEL = {"config.json": "{}", "tokenizer.json": "{}", "model.safetensors": "weights"}


def test_only_the_files_needed_are_fetched(hub):
    needed = MODEL | {"modules.json": '[{"path": "1_Pooling"}]', "1_Pooling/config.json": "{}"}
    spare = [
        "pytorch_model.bin",
        "consolidated.safetensors",
        "onnx/model.onnx",
        "onnx/config.json",
        "README.md",
    ]
    hub.push("org/base", needed | dict.fromkeys(spare, "x"))
    assert files_in(fetch_model("org/base", weights=False)) == set(needed) - {"model.safetensors"}
    assert files_in(fetch_model("org/base")) == set(needed)


def test_a_file_name_is_not_taken_for_a_pattern(hub):
    hub.push("org/many", adapter_contents("mine", "run[1]/") | adapter_contents("other", "run1/"))
    assert files_in(fetch_adapter("org/many/run[1]").parent) == set(
        adapter_contents(prefix="run[1]/")
    )


def test_shards_are_those_of_the_index(hub):
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
    files = {"config.json": "{}", "model.safetensors.index.json": index, "one.safetensors": "1"}
    hub.push("org/base", files)
    with pytest.raises(ConfigError, match=r"lacks shards.*two\.safetensors"):
        fetch_model("org/base")
    hub.push("org/base", files | {"two.safetensors": "2", "consolidated.safetensors": "12"})
    assert files_in(fetch_model("org/base")) == {*files, "two.safetensors"}


def test_revisions_and_subfolders(hub):
    def weights(spec):
        return (fetch_adapter(spec) / "adapter_model.safetensors").read_text()

    first = hub.push(
        "org/many", adapter_contents("sql 1", "sql/") | adapter_contents("json 1", "team/json/")
    )
    hub.push("org/many", adapter_contents("sql 2", "sql/"), "refs/pr/1")
    assert weights("org/many/team/json") == weights("org/many/team") == "json 1"
    assert weights("org/many/sql@refs/pr/1") == weights("hf://org/many@refs/pr/1") == "sql 2"
    with pytest.raises(AdapterError, match="sql, team/json"):
        weights("org/many")
    hub.push("org/many", adapter_contents("sql 3", "sql/"))
    assert [weights("org/many/sql"), weights(f"org/many/sql@{first}")] == ["sql 3", "sql 1"]


@pytest.mark.parametrize(
    ("spec", "revision", "kind", "cause"),
    [
        ("org/typo", None, NotFoundError, "no folder 'org/typo', and no Hub repository"),
        ("org/base@v9", None, NotFoundError, "no revision 'v9'"),
        ("org/base", "v9", NotFoundError, "no revision 'v9'"),
        ("org/base@main", "v9", ConfigError, "Give only one"),
        ("org/base/missing", None, NotFoundError, "Check the subfolder"),
        ("org/gated", None, SourceError, "HF_TOKEN"),
    ],
)
def test_failures_name_their_cause(hub, spec, revision, kind, cause):
    hub.push("org/base", MODEL)
    with pytest.raises(kind, match=cause):
        fetch_model(spec, revision)


def test_an_oversized_adapter_is_refused_before_it_is_downloaded(hub, tmp_path):
    hub.push("org/big", adapter_contents("x" * 100))
    with pytest.raises(AdapterError, match="over the limit"):
        fetch_adapter("org/big", max_bytes=50)
    assert not files_in(tmp_path)


def test_offline_from_a_cache_filled_file_by_file_as_transformers_does(hub, go_offline):
    hub.push("org/base", MODEL | {"README.md": "x", "vocab.json": "{}"})
    for name in MODEL:
        hf_hub_download("org/base", name)
    go_offline()
    hub.repos.clear()
    assert files_in(fetch_model("org/base")) == set(MODEL)
    with pytest.raises(NotFoundError, match=r"HF_HUB_OFFLINE.*manylora pull"):
        fetch_model("org/other")


def test_offline_refuses_an_adapter_that_peft_may_have_fetched_in_part(hub, go_offline):
    hub.push("org/sql", adapter_contents() | {"chat_template.jinja": "template"})
    for name in adapter_contents():
        folder = Path(hf_hub_download("org/sql", name)).parent
    hub.fault = 503
    with pytest.raises(SourceError, match=r"only the files that PEFT downloads.*manylora pull"):
        fetch_adapter("org/sql")
    go_offline()
    with pytest.raises(SourceError, match=str(folder)):
        fetch_adapter("org/sql")
    assert fetch_adapter(str(folder)) == folder


def test_offline_serves_an_adapter_that_transformers_found_to_have_no_tokenizer(hub, go_offline):
    hub.push("org/sql", adapter_contents())
    for name in adapter_contents():
        folder = Path(hf_hub_download("org/sql", name)).parent
    with pytest.raises(errors.EntryNotFoundError):
        hf_hub_download("org/sql", "tokenizer_config.json")
    go_offline()
    assert fetch_adapter("org/sql") == folder


def test_offline_serves_a_plain_adapter_that_was_fetched_whole(hub, go_offline, caplog):
    hub.push("org/pulled", adapter_contents(prefix="sql/") | {"README.md": "x"})
    pulled = fetch_adapter("org/pulled")
    hub.push("org/cloned", files := adapter_contents() | {".gitattributes": "x"})
    for name in files:
        cloned = Path(hf_hub_download("org/cloned", name)).parent
    go_offline()
    assert [fetch_adapter("org/pulled"), fetch_adapter("org/cloned")] == [pulled, cloned]
    assert "manylora pull" not in caplog.text
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


@pytest.mark.parametrize("listings", ["trees", "manylora-v1"])
def test_offline_misses_a_file_that_was_listed(hub, go_offline, tmp_path, listings):
    commit = hub.push(
        "org/sql",
        files := adapter_contents() | {"tokenizer.json": "{}", "chat_template.jinja": "x"},
    )
    for name in files.keys() - {"chat_template.jinja"}:
        hf_hub_download("org/sql", name)
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "0"} for name in files}}
    write(tmp_path / "models--org--sql", {f"{listings}/{commit}.json": json.dumps(listing)})
    go_offline()
    with pytest.raises(SourceError, match=r"lacks chat_template\.jinja"):
        fetch_adapter("org/sql")


def test_offline_a_cached_checkpoint_does_not_stand_in_for_its_repository(hub, go_offline):
    checkpoint = adapter_contents("early", "checkpoint-5/") | {"checkpoint-5/tokenizer.json": "{}"}
    for repo in "org/pulled", "org/peft":
        hub.push(repo, adapter_contents("final") | checkpoint)
    folder = fetch_adapter("org/pulled/checkpoint-5")
    for name in checkpoint:
        hf_hub_download("org/peft", name)
    go_offline()
    assert fetch_adapter("org/pulled/checkpoint-5") == folder
    assert fetch_adapter("org/peft/checkpoint-5").name == "checkpoint-5"
    for repo in "org/pulled", "org/peft":
        with pytest.raises(SourceError, match="manylora pull"):
            fetch_adapter(repo)


def test_offline_without_the_weights_says_so(hub, go_offline):
    hub.push("org/base", MODEL)
    folder = fetch_model("org/base", weights=False)
    go_offline()
    assert fetch_model("org/base", weights=False) == folder
    with pytest.raises(ConfigError, match=r"cached part.*no weights"):
        fetch_model("org/base")


def test_a_broken_download_is_never_served(hub, go_offline):
    hub.push("org/sql", adapter_contents("old"))
    whole = fetch_adapter("org/sql")
    commit = hub.push("org/sql", adapter_contents("new") | {"chat_template.jinja": "template"})
    hub.broken.add("chat_template.jinja")
    with pytest.raises(SourceError):
        fetch_adapter("org/sql")
    go_offline()
    assert fetch_adapter("org/sql") == whole
    with pytest.raises((AdapterError, SourceError), match=r"cut short|lacks chat_template\.jinja"):
        fetch_adapter(f"org/sql@{commit}")


def test_the_cache_stands_in_when_the_hub_is_down(hub, caplog):
    hub.push("org/base", MODEL)
    folder = fetch_model("org/base")
    hub.shutdown()
    hub.server_close()
    assert fetch_model("org/base") == folder
    assert "cached copy" in caplog.text


def test_a_repository_of_over_a_thousand_files_is_listed_in_full(hub):
    files = (
        adapter_contents()
        | {f"logs/{number}": "" for number in range(1100)}
        | {"chat_template.jinja": "last"}
    )
    hub.push("org/long", files)
    assert (fetch_adapter("org/long") / "chat_template.jinja").read_text() == "last"


@pytest.fixture
def catalog():
    made = Catalog(Engine(), lambda ref, files: None, base_names=["base"])
    yield made
    made.close()


@pytest.mark.parametrize(("status", "cause"), [(429, "rate limit"), (503, "just now")])
async def test_a_swap_fails_while_the_hub_cannot_say_what_is_new(hub, catalog, status, cause):
    hub.push("org/sql", adapter_contents("old"))
    old = await names(catalog).load("sql", "org/sql")
    (await catalog.paths.acquire("label", "org/sql")).release()
    hub.push("org/sql", adapter_contents("new"))
    hub.fault = status
    for attempt in (
        lambda: names(catalog).load("sql", "org/sql", inplace=True),
        lambda: catalog.paths.acquire("label", "org/sql", refresh=True),
        lambda: names(catalog).load("never-cached", "org/other"),
    ):
        with pytest.raises(UnavailableError, match=cause):
            await attempt()
    assert loaded(catalog, "sql") is old
    hub.fault = None
    assert (
        await names(catalog).load("sql", "org/sql", inplace=True)
    ).adapter.ref.digest != old.adapter.ref.digest


async def test_busy_adapters_are_rechecked_in_turn_within_the_hubs_quota(hub, catalog, monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(rechecks, "time", clock)
    commit = hub.push("org/sql", adapter_contents("old"))
    keys = [("fixed", f"org/sql@{commit}"), *((str(number), "org/sql") for number in range(50))]

    async def digests():
        return [(await catalog.paths.acquire(*key)).adapter.ref.digest for key in keys]

    [old] = set(await digests())
    hub.push("org/sql", adapter_contents("new"))
    fetch_adapter("org/sql")
    hub.calls = 0
    for _ in range(100):
        clock.now += 3
        latest = await digests()
    assert hub.calls <= 100 + 50  # and one for each reload
    assert latest[0] == old and old not in latest[1:]


@pytest.mark.parametrize(("token", "sent"), [(False, None), (True, "saved"), ("own", "own")])
def test_the_saved_login_is_sent_unless_hf_token_says_otherwise(hub, monkeypatch, token, sent):
    monkeypatch.setenv("HF_TOKEN", "saved")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    hub.push("org/sql", adapter_contents())
    fetch_adapter("org/sql", token=EngineArgs("base", hf_token=token).resolved().hf_token)
    assert hub.authorization == (sent and f"Bearer {sent}")


async def test_a_version_from_the_hub_is_found_again_after_its_branch_has_moved(hub, catalog):
    hub.push("org/sql", adapter_contents("old"))
    old = (await names(catalog).load("sql", "org/sql")).digest
    hub.push("org/sql", adapter_contents("new"))
    await names(catalog).load("sql", "org/sql", inplace=True)
    assert (await names(catalog).acquire(f"sql@{old}")).digest == old
