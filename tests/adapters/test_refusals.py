"""Each refusal names what is at fault, its likely cause and the cure."""

import dataclasses
import io
import json
import pickle
import random
import shutil
import zipfile

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BertTokenizer, GPT2Tokenizer

from manylora import LLM, LoRARequest, SamplingParams
from manylora.adapters import load_adapter
from manylora.adapters.config import patterns, settings
from manylora.errors import AdapterError
from tests.support import families
from tests.support.adapter_kinds import (
    BOTH,
    CONFIG,
    WEIGHTS,
    Kind,
    build,
    edit_config,
    edit_tensors,
    load,
    save_base,
    survey,
)
from tests.support.engine import Driver, random_prompt
from tests.support.tiny import byte_tokenizer, perturb

V = "base_model.model.model.layers.0.self_attn.v_proj"
A, B = f"{V}.lora_A.weight", f"{V}.lora_B.weight"


@pytest.fixture(scope="module")
def base(untied):
    return survey(untied)


@pytest.fixture(scope="module")
def original(untied, tmp_path_factory):
    return build(Kind(), untied, tmp_path_factory.mktemp("original")).folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "mine")


def assert_refused(folder, base, *words):
    with pytest.raises(AdapterError) as caught:
        load(folder, base)
    for word in words:
        assert word in str(caught.value)
    return caught.value


def without(part):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if part not in key}


def adding(key, *shape):
    return lambda tensors: tensors | {key: torch.rand(shape)}


def changing(key, change):
    return lambda tensors: tensors | {key: change(tensors[key])}


def renaming(old, new):
    return lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()}


DAMAGE = {
    "no tensors": (lambda _: {}, "no tensors", "ZeRO-3"),
    "zero-length": (changing(B, lambda _: torch.empty(0)), B, "ZeRO-3"),
    "flattened": (changing(B, torch.flatten), B, "FSDP"),
    "nan": (
        changing(A, lambda t: t.index_fill(1, torch.tensor(3), torch.nan)),
        A,
        "non-finite",
        "diverged",
    ),
    "inf": (changing(B, lambda t: t.half() * 1e30), B, "non-finite"),
    "past float32": (changing(B, lambda t: t.double() * 1e300), B, "non-finite"),
    "integers": (changing(A, lambda t: t.to(torch.int8)), A, "floating"),
    "a without b": (without(B), "layers.0.self_attn.v_proj.lora_B", "missing"),
    "b without a": (without(A), "layers.0.self_attn.v_proj.lora_A", "missing"),
    "a layer missing": (without("layers.1."), "layers.1.self_attn.v_proj", "no tensors"),
    "a layer too many": (renaming("layers.1.", "layers.7."), "layers.7", "different base"),
    "unknown module": (adding(A.replace("v_proj", "w_pack"), 4, 64), "w_pack", "no such module"),
    "another family": (renaming("model.layers", "transformer.h"), "different base"),
    "another width": (changing(A, lambda t: t[:, :48]), A, "[4, 48]", "[4, 64]", "different base"),
    "transposed": (changing(B, torch.t), B, "transposed"),
    "untargeted": (adding(A.replace("v_proj", "q_proj"), 4, 64), "q_proj", "target_modules"),
    "stray magnitude": (
        adding(f"{V}.lora_magnitude_vector", 32),
        "lora_magnitude_vector",
        "use_dora",
    ),
    "stray lora bias": (adding(f"{V}.lora_B.bias", 32), "lora_B.bias", "lora_bias"),
    "stray norm": (
        adding("base_model.model.model.norm.weight", 64),
        "norm.weight",
        "modules_to_save",
    ),
    "stray base layer": (
        adding(f"{V}.base_layer.weight", 32, 64),
        "base_layer.weight",
        "differs from the base",
    ),
    "stray bias": (adding("base_model.model.lm_head.bias", 259), "lm_head.bias", "no bias"),
    "stray tokens": (
        adding("base_model.model.lm_head.token_adapter.trainable_tokens_delta", 2, 64),
        "trainable_token_indices",
    ),
    "unknown ending": (adding(f"{V}.lora_diag", 4), "lora_diag", "another method"),
    "classifier": (
        adding("base_model.model.score.weight", 2, 64),
        "score.weight",
        "--convert classify",
    ),
    "two readings": (
        adding(A.replace("model.model.", "model."), 4, 64),
        A,
        "two tensors for one place",
    ),
    "two adapters": (
        lambda ts: {
            key.replace(".weight", f".x{'layers.0' in key}.weight"): t for key, t in ts.items()
        },
        "xTrue",
        "several adapters",
    ),
    "torchtune native": (renaming("lora_A", "lora_a"), "torchtune"),
    "one side grown": (
        adding("base_model.model.lm_head.weight", 262, 64),
        "embed_tokens",
        "save_embedding_layers",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_tensors(folder, base, name):
    edit, *words = DAMAGE[name]
    edit_tensors(folder, edit)
    assert_refused(folder, base, *words)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("r", 8, ["rank disagrees", A]),
        ("rank_pattern", {"v_proj": 2}, ["rank disagrees"]),
        ("use_dora", True, ["lora_magnitude_vector", "missing"]),
        ("lora_bias", True, ["lora_B.bias", "missing"]),
        ("bias", "all", ["q_proj.bias", "missing"]),
        ("bias", "lora_only", ["v_proj.bias", "missing"]),
        ("modules_to_save", ["lm_head"], ["lm_head.weight", "missing"]),
        ("trainable_token_indices", [3], ["trainable_tokens_delta", "missing"]),
        ("target_modules", ["v_proj", "q_proj"], ["q_proj", "no tensors"]),
        ("exclude_modules", ["layers.0.self_attn.v_proj"], [A]),
        ("layers_to_transform", [1], [A]),
        ("init_lora_weights", "pissa", ["PiSSA", "path_initial_model_for_weight_conversion"]),
        ("init_lora_weights", "pissa_niter_4", ["PiSSA"]),
        ("init_lora_weights", "olora", ["OLoRA"]),
        ("init_lora_weights", "corda", ["CorDA"]),
        ("init_lora_weights", "astra", ["Astra"]),
        ("init_lora_weights", "lora_ga", ["LoRA-GA"]),
        ("init_lora_weights", "loftq", ["LoftQ"]),
        ("init_lora_weights", "novel", ["unknown"]),
        ("alora_invocation_tokens", [5, 6], ["aLoRA", "CAUSAL_LM"]),
        ("layer_replication", [[0, 2], [1, 2]], ["adds layers"]),
        ("use_bdlora", {"nblocks": 2}, ["block-diagonal"]),
        ("kasa_config", {"beta": 0.1}, ["KaSA"]),
        ("arrow_config", {"top_k": 2}, ["Arrow"]),
        ("enable_lora", [True, False, True], ["fused"]),
        ("use_future", True, ["unknown field", "remove"]),
        ("peft_type", "ADALORA", ["ADALORA", "merge_and_unload"]),
        ("r", 0, ["whole number"]),
        ("r", "4", ["whole number"]),
        ("r", None, ["whole number"]),
        ("lora_alpha", float("nan"), ["finite"]),
        ("use_rslora", "false", ["true or false"]),
        ("trainable_token_indices", [-1], ["token ids"]),
        ("target_modules", "v_proj(", ["regular expression"]),
        ("target_modules", "((a{999}){999}){999}", ["repeats"]),
        ("target_modules", "a" * 30_000, ["limit"]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_config_that_is_refused_or_disagrees(folder, base, field, value, words):
    edit_config(folder, **{field: value})
    assert_refused(folder, base, field, *words)


def test_every_field_of_lora_config_is_accounted_for_and_documented(request):
    known = {
        *settings.APPLIED,
        *settings.HARMLESS,
        *settings.REFUSED,
        "init_lora_weights",
        "peft_type",
    }
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= known
    page = (request.config.rootpath / "docs/reference/adapters.md").read_text()
    assert [name for name in known if f"`{name}`" not in page] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "word"),
    [
        (peft.LoraConfig(init_lora_weights="pissa"), "PiSSA"),
        (peft.LoraConfig(init_lora_weights="olora"), "OLoRA"),
        (
            peft.LoraConfig(
                alora_invocation_tokens=[5], task_type="CAUSAL_LM", trainable_token_indices=[7]
            ),
            "aLoRA",
        ),
        (peft.LoraConfig(layer_replication=[(0, 2), (1, 2)]), "layer_replication"),
        (peft.IA3Config(), "IA3"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PROMPT_TUNING"),
    ],
)
def test_methods_saved_by_peft(untied, base, tmp_path, config, word):
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(untied), config).save_pretrained(
        tmp_path
    )
    assert_refused(tmp_path, base, word)


@pytest.mark.filterwarnings("ignore")
def test_converted_pissa_is_plain_lora(untied, base, tmp_path):
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(untied), peft.LoraConfig(init_lora_weights="pissa")
    )
    model.save_pretrained(tmp_path / "initial")
    edit_config(tmp_path / "initial", init_lora_weights=True)
    model.save_pretrained(
        tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "initial")
    )
    assert load(tmp_path / "converted", base).rank == 16


@pytest.mark.parametrize(
    "sizes", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}], ids=str
)
def test_the_wrong_base(original, tmp_path, sizes):
    assert_refused(
        original, survey(save_base(tmp_path, tied=False, **sizes)), "different base model"
    )


def test_untied_training_on_a_tied_base(untied, tied, tmp_path):
    build("grown", untied, tmp_path)
    assert_refused(tmp_path, survey(tied), "lm_head.weight", "tie_word_embeddings")


@pytest.mark.parametrize(
    ("kind", "key"), [("tying-lora", "lm_head.lora_A.weight"), ("tying-saved", "lm_head.weight")]
)
def test_a_tie_that_broke_in_training(tied, tmp_path, kind, key):
    build(kind, tied, tmp_path)
    edit_tensors(tmp_path, changing(f"base_model.model.{key}", lambda tensor: tensor + 1))
    assert_refused(tmp_path, survey(tied), key, "ensure_weight_tying")


@pytest.mark.parametrize("config", [{"target_modules": BOTH}, {"trainable_token_indices": [261]}])
def test_grown_vocabulary_whose_rows_were_not_saved(untied, base, tmp_path, config):
    model = AutoModelForCausalLM.from_pretrained(untied)
    model.resize_token_embeddings(263, mean_resizing=False)
    peft.get_peft_model(model, peft.LoraConfig(**config)).save_pretrained(
        tmp_path, save_embedding_layers=False
    )
    assert_refused(tmp_path, base, "save_embedding_layers=True")


def test_tokenizer_with_more_tokens_than_embeddings(folder, base):
    (folder / "added_tokens.json").write_text('{"<old>": 259}')
    assert_refused(folder, base, "<old>", "259 embeddings")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(folder)
    assert_refused(folder, base, "<tool>", "tokenizer.json", "259 embeddings")
    letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(chr, range(0x4E00, 0x4F00))]
    vocabulary = {token: index for index, token in enumerate(letters)}
    for larger in (
        BertTokenizer(vocab=vocabulary),
        GPT2Tokenizer(vocabulary, [], "replace", *letters[1:4]),
    ):
        larger.save_pretrained(folder)
        assert_refused(folder, base, "last token (id 260", "259 embeddings")


def test_a_pad_token_without_an_embedding_is_only_a_warning(folder, base):
    (folder / "added_tokens.json").write_text('{"<pad>": 259}')
    [warning] = load(folder, base).warnings
    assert "<pad>" in warning


def test_new_embeddings_that_do_not_fit(untied, base, folder, tmp_path):
    name = "new_embeddings.safetensors"
    save_file({"input_embeddings": torch.rand(2, 48)}, folder / name)
    assert_refused(folder, base, name, "different base")
    grown = build("grown", untied, tmp_path / "grown").folder
    save_file({"input_embeddings": torch.rand(5, 64)}, grown / name)
    assert_refused(grown, base, name, "disagrees")


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_cut_off_file(folder, base, keep):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:keep])
    assert_refused(folder, base, WEIGHTS, "cut off")


def test_lfs_pointer(folder, base):
    (folder / WEIGHTS).write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    )
    assert_refused(folder, base, "git lfs pull")


@pytest.mark.parametrize(
    "text", ["", '{"r": 4', "[]", "[" * 100_000, "{}"], ids=lambda text: text[:9]
)
def test_unreadable_config(folder, base, text):
    (folder / CONFIG).write_text(text)
    assert_refused(folder, base, CONFIG)


def test_folders_that_hold_no_single_adapter(original, base, folder, tmp_path):
    for step in 500, 1000:
        shutil.copytree(original, tmp_path / "run" / f"checkpoint-{step}")
    assert_refused(tmp_path / "run", base, "checkpoint-500, checkpoint-1000")
    (folder / CONFIG).write_text(json.dumps({"lora_parameters": {"rank": 4, "scale": 20.0}}))
    assert_refused(folder, base, "mlx-lm")
    (folder / WEIGHTS).rename(folder / "adapters.safetensors")
    assert_refused(folder, base, "mlx-lm")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.filterwarnings("ignore")
def test_pickles_are_never_run_or_inflated(folder, base, tmp_path):
    tensors, file = load_file(folder / WEIGHTS), folder / "adapter_model.bin"
    (folder / WEIGHTS).unlink()
    for save in torch.save, lambda value, path: path.write_bytes(pickle.dumps(value)):
        save({A: Touch(tmp_path / "ran")}, file)
        assert_refused(folder, base, "adapter_model.bin", "never run")
    assert not (tmp_path / "ran").exists()
    for state in {"state": tensors}, tensors | {A: torch.zeros(1).expand(10**6, 10**6)}:
        torch.save(state, file)
        assert_refused(folder, base, "plain state dict")
    torch.save({A: torch.zeros(10**6)}, plain := io.BytesIO())
    with (
        zipfile.ZipFile(plain) as source,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    assert_refused(folder, base, "adapter_model.bin")


@pytest.mark.parametrize(
    "field", ["target_modules", "exclude_modules", "rank_pattern", "layers_pattern"]
)
def test_slow_expressions_are_stopped(folder, base, monkeypatch, field):
    monkeypatch.setattr(patterns, "MAX_PATTERN_SECONDS", 0.05)
    slow = r"(?P<x>(.|.|.)*)*(?P<y>.*)*(?P=x)(?P=y)[!?]"
    edit_config(
        folder, layers_to_transform=0, **{field: {slow: 4} if field == "rank_pattern" else slow}
    )
    assert_refused(folder, base, field, "limit of 0.05 seconds")


def test_one_error_lists_every_problem_and_summarises_runs(untied, base, tmp_path):
    build("plain", untied, tmp_path)
    edit_config(tmp_path, r=5, init_lora_weights="pissa")
    edit_tensors(
        tmp_path, lambda ts: without(B)(ts) | {A: ts[A] * torch.nan, "junk": torch.ones(1)}
    )
    error = assert_refused(
        tmp_path, base, "PiSSA", "non-finite", "junk", "lora_B.weight: missing", "and 24 more"
    )
    assert len(error.problems) == 5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "config", [{}, {"use_dora": True, "bias": "all"}, {"modules_to_save": BOTH}], ids=str
)
def test_untrained_adapter_loads_with_a_warning(untied, base, tmp_path, config):
    peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(untied), peft.LoraConfig(**config)
    ).save_pretrained(tmp_path)
    [warning] = load(tmp_path, base).warnings
    assert "changes nothing" in warning


def test_random_damage_loads_or_is_refused(untied, base, tmp_path):
    kind = Kind(
        {"use_dora": True, "modules_to_save": ["norm"], "trainable_token_indices": [3]}, grow=2
    )
    build(kind, untied, tmp_path)
    files = {name: (tmp_path / name).read_bytes() for name in (CONFIG, WEIGHTS)}
    config, chance, refused = json.loads(files[CONFIG]), random.Random(0), 0
    values = [
        None,
        True,
        0,
        -1,
        2.5,
        10**40,
        "",
        "x",
        ".*",
        [],
        [[]],
        [0],
        [""],
        ["norm"],
        {},
        {"": 1},
        {"norm": [1]},
    ]
    damaged = [
        files | {CONFIG: json.dumps(config | {name: value}).encode()}
        for name in config
        for value in values
    ]
    for _ in range(300):
        data = bytearray(files[WEIGHTS])
        data[chance.randrange(8 + int.from_bytes(data[:8], "little"))] = chance.choice(
            b'0129-.,"[]aB'
        )
        damaged.append(files | {WEIGHTS: bytes(data)})
    for folder in damaged:
        try:
            load_adapter(folder, base, "damaged")
        except AdapterError as error:
            refused += bool(error.problems)
    assert len(damaged) / 3 < refused < len(damaged)


def test_refusals_disturb_no_other_request(untied, original, folder, tmp_path):
    edit_tensors(folder, without(B))
    large = build("saved-both", untied, tmp_path / "large").folder
    with LLM(untied, device="cpu", max_adapter_bytes=100_000) as llm:

        def answer(path):
            lora = LoRARequest(path.name, 1, str(path))
            params = SamplingParams(temperature=0, logprobs=0)
            return (
                llm.generate("Hello", params, lora_request=lora, use_tqdm=False)[0]
                .outputs[0]
                .cumulative_logprob
            )

        before = answer(original)
        for path, words in (folder, "lora_B"), (large, "--max-adapter-bytes"):
            with pytest.raises(AdapterError, match=words):
                answer(path)
        assert answer(original) == pytest.approx(before)


def test_a_tie_that_peft_forgets_is_refused_with_a_cure_that_works(tmp_path):
    base, folder = families.save_base("gpt2", "generate", tmp_path / "base"), tmp_path / "adapter"
    config = peft.LoraConfig(target_modules=["lm_head"], ensure_weight_tying=True)
    trained = peft.get_peft_model(families.open_base(base), config).eval()
    perturb(trained)
    trained.save_pretrained(folder)
    assert_refused(folder, survey(base), 'Add "lm_head" to target_modules')
    edit_config(folder, target_modules=["transformer.wte", "lm_head"])
    with Driver(base, device="cpu") as driver:
        [answer] = driver.generate([(random_prompt(20, 0), driver.load(folder))], prompt_logprobs=0)
    assert answer.largest_gap(trained) < 1e-4 < 0.05 < answer.gap(families.open_base(base))
