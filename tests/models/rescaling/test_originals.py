"""How a rescaled base is recognised, and how its original is found, verified and read."""

import json
import shutil

import pytest
import torch

from manylora import AdapterError, ConfigError, cli
from manylora.config.args import EngineArgs
from manylora.config.engine import Rescaling, Scales
from manylora.frontend.rescaling import with_rescaling
from manylora.sources import DiskCache, fetch_model
from manylora.sources.provenance import card_original, rescaling_evidence
from manylora.sources.tree import LocalTree
from tests.support.adapter_kinds import edit_base_tensors, edit_config, load, survey
from tests.support.hub import go_offline, hub  # noqa: F401
from tests.support.quantized import CHECKPOINTS, make_base
from tests.support.rescaled import save_rescaled, save_rounded, write_card
from tests.support.s3 import Bucket, s3_server  # noqa: F401
from tests.support.tiny import save_llama

pytestmark = pytest.mark.usefixtures("in_process")


def find(base, **settings):
    args = EngineArgs(str(base), **settings).resolved()
    return with_rescaling(
        args.engine_config(str(fetch_model(args.model))), args, DiskCache()
    ).rescaling


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tiny_adapters, tmp_path):
    return shutil.copytree(tiny_adapters["b"], tmp_path / "mine")


@pytest.fixture
def declared(rescaled_llama, tmp_path):
    return save_rounded(rescaled_llama, tmp_path / "declared")


@pytest.fixture
def undeclared(rescaled_llama, tmp_path):
    folder = save_rounded(rescaled_llama, tmp_path / "undeclared")
    (folder / "recipe.yaml").unlink()
    return write_card(folder, "org/original")


def test_the_card_names_an_original_of_which_little_is_read_and_only_once(hub, tmp_path):
    original = save_llama(
        tmp_path / "original", hidden_size=256, intermediate_size=512, vocab_size=2000
    )
    base = write_card(
        save_rounded(save_rescaled(original, tmp_path / "smooth"), tmp_path / "int8"),
        "org/original",
    )
    hub.push("org/original", contents(original))
    found = find(base)
    assert found.original == "org/original"
    assert len(found.scales.inputs) == 14
    assert 0 < hub.sent < 0.25 * (original / "model.safetensors").stat().st_size
    assert not list(tmp_path.glob("models--*"))
    hub.calls = 0
    assert find(base) == found
    assert hub.calls == 0


def test_pull_brings_the_card_and_keeps_the_scales_for_a_start_offline(
    hub, go_offline, tiny_llama, declared
):
    hub.push("org/original", contents(tiny_llama))
    hub.push("org/small", contents(write_card(declared, "org/original")))
    assert cli.main(["pull", "org/small"]) == 0
    go_offline()
    assert find("org/small").scales


def test_a_mirror_that_sends_only_whole_files(hub, tiny_llama, declared):
    hub.push("org/original", contents(tiny_llama))
    hub.ranges = False
    assert find(declared, original_model="org/original").scales.inputs


@pytest.mark.slow
def test_a_sharded_original_in_s3(s3_server, tiny_llama, declared, tmp_path):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(tiny_llama).save_pretrained(
        tmp_path / "shards", max_shard_size="100KB"
    )
    s3_server.create_bucket(Bucket="originals")
    for name, data in contents(tmp_path / "shards").items():
        s3_server.put_object(Bucket="originals", Key=f"llama/{name}", Body=data)
    from_s3 = find(declared, original_model="s3://originals/llama")
    assert from_s3.scales == find(declared, original_model=tiny_llama).scales


def test_a_base_that_does_not_say_so_is_found_out_and_an_outage_changes_no_answer(
    hub, tiny_llama, tiny_adapters, undeclared
):
    hub.push("org/original", contents(tiny_llama))
    hub.fault = 503
    with pytest.raises(
        AdapterError, match=r"could not be reached.*--original-model.*--ignore-rescaling"
    ):
        load(tiny_adapters["a"], survey(undeclared, rescaling=find(undeclared)))
    hub.fault = None
    found = find(undeclared)
    assert load(tiny_adapters["a"], survey(undeclared, rescaling=found)).is_folded
    hub.fault = 503
    assert find(undeclared) == found


@pytest.mark.parametrize("bits", [8, 4])
def test_plain_rounding_is_served_as_it_is(hub, tiny_llama, tmp_path, bits):
    base = save_rounded(tiny_llama, tmp_path / "plain", bits)
    assert find(base) is None
    assert find(write_card(base, "org/gated")) is None
    hub.push("org/original", contents(tiny_llama))
    assert find(write_card(base, "org/original")) is None
    hub.fault = 503
    assert find(base) is None


def test_of_the_checkpoints_that_libraries_wrote_only_awq_is_rescaled(tmp_path):
    make_base().save_pretrained(tmp_path / "original")
    found = {
        folder.name: find(folder, original_model=tmp_path / "original")
        for folder in CHECKPOINTS.iterdir()
    }
    assert [name for name, rescaling in found.items() if rescaling] == ["awq"]


def test_a_base_whose_files_rule_rescaling_out_asks_nobody(hub, tiny_llama, tmp_path):
    base = write_card(save_rounded(tiny_llama, tmp_path / "plain"), "org/original")
    (base / "recipe.yaml").write_text("stage:\n  modifiers:\n    GPTQModifier: {}\n")
    assert find(base) is None
    assert find(write_card(shutil.copytree(tiny_llama, tmp_path / "tuned"), "org/original")) is None
    for name in "gptq-desc-act", "fp8-blocks", "nf4", "modelopt-fp8":
        assert (
            find(write_card(shutil.copytree(CHECKPOINTS / name, tmp_path / name), "org/original"))
            is None
        )
    assert hub.calls == 0


def test_without_an_original_both_cures_are_given(hub, tiny_adapters, declared, tmp_path):
    """The adapter names the original, which is there to be read."""
    with pytest.raises(
        AdapterError, match=r"rescaled.*AWQModifier.*--original-model.*--ignore-rescaling"
    ):
        load(tiny_adapters["a"], survey(declared, rescaling=find(declared)))
    assert find(declared, ignore_rescaling=True) is None
    assert "gated" in find(write_card(declared, "org/gated")).detail
    with pytest.raises(ConfigError, match="Give one of them"):
        find(declared, ignore_rescaling=True, original_model="org/original")


def _tuned(tiny_llama, folder):
    shutil.copytree(tiny_llama, folder)
    torch.manual_seed(0)
    edit_base_tensors(
        folder,
        lambda tensors: {
            name: each + 0.001 * torch.randn_like(each) for name, each in tensors.items()
        },
    )
    return folder


IMPOSTORS = {
    "another model": (
        lambda llama, folder: save_llama(folder, seed=1),
        "more than rescaling and rounding",
    ),
    "another size": (lambda llama, folder: save_llama(folder, hidden_size=32), "shape"),
    "a fine-tune": (_tuned, "which rescaling leaves alone"),
    "a quantized copy": (save_rounded, "quantized itself"),
}


@pytest.mark.parametrize("name", IMPOSTORS)
def test_another_model_is_not_taken_for_the_original(name, tiny_llama, declared, tmp_path):
    make, cause = IMPOSTORS[name]
    impostor = make(tiny_llama, tmp_path / "impostor")
    found = find(write_card(declared, impostor))
    assert found.scales is None
    assert cause in found.problem
    assert find(declared, original_model=tiny_llama).scales
    with pytest.raises(ConfigError, match=f"was not made from it.*{cause}"):
        find(declared, original_model=impostor)


def test_a_card_that_names_a_relative_still_shows_rescaling(tiny_llama, undeclared, tmp_path):
    relative = _tuned(tiny_llama, tmp_path / "relative")
    assert "was not made from" in find(write_card(undeclared, relative)).problem
    assert find(write_card(save_rounded(tiny_llama, tmp_path / "plain"), relative)) is None


@pytest.mark.parametrize(
    ("origin", "outcome"),
    [
        ("org/Tiny", "folded"),
        ("/home/user/.cache/huggingface/hub/models--org--Tiny/snapshots/0abc", "folded"),
        ("/models/tiny/", "folded"),
        ("unsloth/Tiny-bnb-4bit", "folded, with a warning"),
        (None, "folded, with a warning"),
        ("acme/Tiny-small", "as it is"),
        ("./Tiny-small", "as it is"),
        ("other/Tiny-AWQ", "as it is, with a warning"),
    ],
)
def test_the_name_in_an_adapter_decides_whether_it_is_folded(origin, outcome, folder, declared):
    edit_config(folder, base_model_name_or_path=origin)
    rescaling = Rescaling(names=("acme/Tiny-small@main",), original="org/Tiny", scales=Scales())
    weights = load(folder, survey(declared, rescaling=rescaling))
    assert weights.is_folded == outcome.startswith("folded")
    assert any("taken to be" in warning for warning in weights.warnings) == outcome.endswith(
        "warning"
    )


@pytest.mark.parametrize(
    ("base", "original", "origin", "is_folded"),
    [
        ("Tiny", "org/Tiny", "org/Tiny", True),
        ("/awq/org/Tiny", "org/Tiny", "org/Tiny", True),
        ("org/Tiny@awq", "org/Tiny", "org/Tiny", True),
        ("org/Tiny@awq", "org/Tiny", "org/Tiny@awq", False),
        ("Tiny", "/models/bf16", "org/Tiny", True),
        ("/awq/Tiny", "/models/bf16", "org/Tiny", True),
        ("/models/small", "/models/bf16", "small", False),
        ("/models/Tiny-AWQ", "/models/bf16", "org/Tiny-AWQ", False),
        ("acme/Tiny-W4A16", "org/Tiny", "org/Tiny-GPTQ-Int8", True),
    ],
)
def test_names_of_folders_and_branches(base, original, origin, is_folded, folder, declared):
    edit_config(folder, base_model_name_or_path=origin)
    names = [base]
    if "@" in base:
        names.append("/hub/models--org--Tiny/snapshots/0abc")
    rescaling = Rescaling(names=tuple(names), original=original, scales=Scales())
    assert load(folder, survey(declared, rescaling=rescaling)).is_folded == is_folded


@pytest.mark.parametrize(("base", "original"), [("Tiny", None), ("/awq/Tiny", "org/Tiny-Base")])
def test_a_folder_with_the_originals_name_does_not_hide_a_refusal(base, original, folder, declared):
    edit_config(folder, base_model_name_or_path="org/Tiny")
    rescaling = Rescaling(names=(base,), original=original)
    with pytest.raises(AdapterError, match="--original-model"):
        load(folder, survey(declared, rescaling=rescaling))


def test_an_adapters_owner_is_not_told_where_the_models_are(
    tiny_llama, folder, declared, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    edit_config(folder, base_model_name_or_path="tiny")

    def told(rescaling):
        try:
            return " ".join(load(folder, survey(declared, rescaling=rescaling)).warnings)
        except AdapterError as error:
            return str(error)

    save_llama(tmp_path / "secret/other", seed=1)
    (tmp_path / "secret/empty").mkdir()
    cases = [
        Rescaling(names=("secret/a",), original="secret/b", scales=Scales()),
        Rescaling(names=("secret/a/tiny",), original="secret/b/tiny", scales=Scales()),
        find(write_card(declared, "secret/other")),
        find(write_card(declared, "secret/empty")),
    ]
    for rescaling in cases:
        assert "rescaled" in told(rescaling)
        assert "secret" not in told(rescaling)


def test_a_revision_is_part_of_the_bases_name(tiny_llama, declared):
    assert find(declared, revision="awq", original_model=tiny_llama).names[0] == f"{declared}@awq"


def test_a_start_with_fewer_layers_leaves_no_partial_scales(tiny_llama, declared):
    write_card(declared, tiny_llama)
    find(declared, hf_overrides={"num_hidden_layers": 1})
    assert len(find(declared).scales.inputs) == 14


def test_pull_fails_if_an_outage_keeps_it_from_the_scales(hub, tiny_llama, undeclared):
    hub.push("org/original", contents(tiny_llama))
    hub.fault = 503
    assert cli.main(["pull", str(undeclared)]) == 1
    hub.fault = None
    assert cli.main(["pull", str(undeclared)]) == 0


def test_the_card_of_a_base_in_s3_is_no_part_of_its_download(s3_server, tiny_llama, declared):
    """So a copy that was cached without it is reused, and a new card costs no second download."""
    bucket = Bucket(s3_server)
    url = bucket.upload(declared, "small")
    cached = fetch_model(url)
    bucket.put("small/README.md", (write_card(declared, tiny_llama) / "README.md").read_bytes())
    assert fetch_model(url) == cached
    assert find(url).scales


def test_a_name_that_fits_both_is_refused(folder, declared):
    edit_config(folder, base_model_name_or_path="/data/tiny")
    rescaling = Rescaling(names=("/int4/tiny",), original="/bf16/tiny", scales=Scales())
    with pytest.raises(AdapterError, match="fits both"):
        load(folder, survey(declared, rescaling=rescaling))
    with pytest.raises(AdapterError, match="--original-model"):
        load(folder, survey(declared, rescaling=Rescaling(names=("/int4/tiny",), original=None)))


@pytest.mark.parametrize(
    ("files", "word"),
    [
        ({"config.json": {"quantization_config": {"quant_method": "awq"}}}, "awq"),
        (
            {"config.json": {"text_config": {"quantization_config": {"quant_algo": "NVFP4_AWQ"}}}},
            "NVFP4_AWQ",
        ),
        (
            {"hf_quant_config.json": {"quantization": {"quant_algo": "W8A8_SQ_PER_CHANNEL"}}},
            "W8A8_SQ_PER_CHANNEL",
        ),
        ({"recipe.yaml": {"SmoothQuantModifier": {}}}, "SmoothQuantModifier"),
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}, None),
    ],
)
def test_ways_of_saying_so(files, word, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    evidence = rescaling_evidence(tmp_path)
    assert word in evidence if word else evidence is None


@pytest.mark.parametrize(
    ("card", "original"),
    [
        (b"\xef\xbb\xbf\r\n---\r\nbase_model: 'org/a' \r\n--- \r\ntext", "org/a"),
        (b"---\nbase_model: [org/a]\nbase_model_relation: quantized\n---", "org/a"),
        (b"---\nbase_model: org/a\nbase_model_relation: finetune\n---\n", None),
        (b"---\nbase_model: [org/a, org/b]\n---\n", None),
        (b"---\nbase_model: s3://bucket/a\n---\n", None),
        (b"# Title\n\n---\nbase_model: org/a\n---\n", None),
    ],
)
def test_cards(card, original, tmp_path):
    (tmp_path / "README.md").write_bytes(card)
    assert card_original(LocalTree(tmp_path)) == original


@pytest.mark.parametrize(
    ("card", "cause"), [("---\n".encode("utf-16"), "not UTF-8"), (b"---\na: [\n---\n", "YAML")]
)
def test_a_card_that_cannot_be_read_is_named_as_the_cause(card, cause, declared):
    (declared / "README.md").write_bytes(card)
    assert cause in find(declared).detail
