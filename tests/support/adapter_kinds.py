"""Every kind of adapter that is applied, built with PEFT on a Llama, each with PEFT's own model to
compare with.
"""

import codecs
import json
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from manylora.adapters import load_adapter
from manylora.config.engine import EngineConfig
from manylora.models.loading.spec import read_model_spec
from manylora.sources import fetch_adapter, identify, read_adapter
from manylora.weights.checkpoint import FileCheckpoint
from tests.support.tiny import byte_tokenizer, perturb, reference_logprobs, save_llama

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BOTH = ["embed_tokens", "lm_head"]
TOKENS = [40, 7, 100, 9]
"""The trainable tokens. `prompt_for` uses them all."""


def save_base(folder, *, tied, **overrides):
    """A tiny Llama with biases, and with no tensor left at zero or one."""
    save_llama(folder, tie_word_embeddings=tied, attention_bias=True, **overrides)
    tensors = load_file(folder / "model.safetensors")
    moved = {
        key: t + 0.1 * torch.randn_like(t) if t.ndim == 1 else t.clone()
        for key, t in tensors.items()
    }
    save_file(moved, folder / "model.safetensors", {"format": "pt"})
    return folder


def edit_config(folder, drop=(), file=CONFIG, **fields):
    config = json.loads((folder / file).read_bytes()) | fields
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / file).write_text(json.dumps(kept))


def edit_tensors(folder, edit):
    tensors = edit(load_file(folder / WEIGHTS))
    save_file(
        {key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / WEIGHTS
    )


def edit_base_tensors(base, edit):
    file = base / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(edit(tensors), file, {"format": "pt"})


def renaming(old, new):
    return lambda folder, _: edit_tensors(
        folder, lambda ts: {key.replace(old, new, 1): t for key, t in ts.items()}
    )


def configuring(drop=(), **fields):
    return lambda folder, _: edit_config(folder, drop, **fields)


def _wrapped_first(prefix, in_keys=True):
    """PEFT was given a wrapped model, so the paths in the config have the wrapper's name."""

    def alter(folder, model):
        config = json.loads((folder / CONFIG).read_bytes())
        edit_config(
            folder,
            target_modules=[prefix + path for path in config["target_modules"]],
            alpha_pattern={prefix + path: alpha for path, alpha in config["alpha_pattern"].items()},
        )
        if in_keys:
            renaming(_PREFIX, _PREFIX + prefix)(folder, model)

    return alter


def _raw_state_dict(folder, model):
    edit_tensors(folder, lambda _: model.state_dict())


def _add_bom(folder, _):
    (folder / CONFIG).write_bytes(codecs.BOM_UTF8 + (folder / CONFIG).read_bytes())


def _early_2023(folder, _):
    config = json.loads((folder / CONFIG).read_bytes())
    old = {key: config[key] for key in ("r", "lora_alpha", "target_modules", "peft_type", "bias")}
    old |= {
        "enable_lora": None,
        "merge_weights": False,
        "base_model_name_or_path": "/data/llama-7b-hf",
    }
    (folder / CONFIG).write_text(json.dumps(old))


def _trainer_files(folder, _):
    byte_tokenizer().save_pretrained(folder)
    (folder / "added_tokens.json").write_text('{"<pad>": 0, "</s>": 2}')
    (folder / "trainer_state.json").write_text('{"global_step": 500}')
    for name in "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state.pth":
        torch.save(LoraConfig(), folder / name)


def _torchtune_files(folder, model):
    torch.save(
        {"layers.0.attn.q_proj.lora_a.weight": torch.ones(4, 64)}, folder / "adapter_model.pt"
    )
    model.config.save_pretrained(folder)
    save_file({"model.norm.weight": torch.ones(64)}, folder / "model.safetensors")


def _into_subfolder(folder, _):
    shutil.move(folder, moved := folder.with_name(folder.name + "-moving"))
    folder.mkdir()
    shutil.move(moved, folder / "sql")


def _new_embeddings(folder, model):
    sides = {
        "input_embeddings": model.get_input_embeddings(),
        "output_embeddings": model.get_output_embeddings(),
    }
    save_file(
        {key: side.weight[-4:].clone() for key, side in sides.items()},
        folder / "new_embeddings.safetensors",
    )


def _only_new_embeddings(folder, model):
    _new_embeddings(folder, model)
    edit_tensors(
        folder, lambda tensors: {key: tensor for key, tensor in tensors.items() if "lora_" in key}
    )


@dataclass(frozen=True)
class Kind:
    config: dict = field(default_factory=dict)
    """Over r=4, lora_alpha=12 on v_proj."""
    grow: int = 0
    """Tokens added to the vocabulary, or cut from it."""
    save: dict = field(default_factory=dict)
    dtype: torch.dtype | None = None
    alter: Callable | None = None
    """Given the folder and the PEFT model, once the reference has been loaded."""
    repair: str | None = None
    """Words of the warning that it must give."""
    strength: float = 0.1


def _new_tokens(vocabulary):
    return [*TOKENS, *range(vocabulary - 3, vocabulary)]


FEATURES = {
    "plain": Kind({"target_modules": "all-linear"}, strength=0.05),
    "rank-1": Kind({"r": 1, "lora_alpha": 7.5, "target_modules": ["k_proj", "up_proj"]}),
    "rank-32": Kind({"r": 32, "lora_alpha": 32}),
    "rslora": Kind({"r": 16, "lora_alpha": 8, "use_rslora": True}),
    "patterns": Kind(
        {
            "target_modules": ALL,
            "lora_alpha": 4,
            # The first match wins. The keys are in sorted order, since PEFT before 0.22 sorts them
            # when it saves.
            "rank_pattern": {
                "1.self_attn.v_proj": 7,
                "[kv]_proj": 2,
                "^model.layers.0.mlp.up_proj": 12,
            },
            "alpha_pattern": {r"0\..*down_proj": 9.5, "down_proj": 1},
        }
    ),
    "dotted-targets": Kind(
        {"target_modules": ["self_attn.v_proj", "model.layers.0.mlp.down_proj"]}
    ),
    "regex-targets": Kind({"target_modules": r".*\.0\..*(v|down)_proj"}),
    "default-targets": Kind({"target_modules": None}, alter=configuring(target_modules=None)),
    "excluded": Kind(
        {"target_modules": ["v_proj", "o_proj"], "exclude_modules": ["layers.1.self_attn.o_proj"]}
    ),
    "layer-0": Kind({"layers_to_transform": 0}),
    "layers-pattern": Kind({"layers_to_transform": [0], "layers_pattern": "layers"}),
    "gaussian-init": Kind({"init_lora_weights": "gaussian", "lora_dropout": 0.1}),
    "training-only-tensors": Kind({"velora_config": {"num_groups": 4}}),
    "dora": Kind({"use_dora": True, "target_modules": ALL, "lora_alpha": 8}),
    "dora-vocabulary": Kind({"use_dora": True, "target_modules": BOTH}),
    "dora-bias": Kind({"use_dora": True, "bias": "all", "target_modules": ["v_proj", "o_proj"]}),
    "lora-bias": Kind({"lora_bias": True, "target_modules": ["v_proj", "down_proj", "lm_head"]}),
    "bias-all": Kind({"bias": "all"}),
    "bias-lora-only": Kind({"bias": "lora_only", "target_modules": ["o_proj"], "lora_bias": True}),
    "embedding-lora": Kind({"target_modules": ["embed_tokens"]}, strength=0.03),
    "head-lora": Kind({"target_modules": ["lm_head"]}),
    "embedding-and-head-lora": Kind(
        {"target_modules": BOTH}, save={"save_embedding_layers": False}
    ),
    "tying-lora": Kind(
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, strength=0.06
    ),
    "tying-saved": Kind({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved-head": Kind({"modules_to_save": ["lm_head"]}),
    "saved-embedding": Kind({"modules_to_save": ["embed_tokens"]}),
    "saved-both": Kind({"modules_to_save": BOTH}),
    "saved-norms": Kind({"modules_to_save": ["norm", "input_layernorm"]}, strength=0.2),
    "saved-linears": Kind({"modules_to_save": ["layers.1.mlp", "k_proj", "o_proj"]}, strength=0.05),
    "tokens": Kind({"trainable_token_indices": TOKENS}),
    "tokens-apart": Kind(
        {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS[:2]}}
    ),
    "tokens-head-lora": Kind({"trainable_token_indices": TOKENS, "target_modules": ["lm_head"]}),
    "grown": Kind(grow=5),
    "grown-saved": Kind({"modules_to_save": BOTH}, grow=13),
    "grown-saved-head": Kind({"modules_to_save": ["lm_head"]}, grow=2),
    "grown-lora": Kind({"target_modules": BOTH}, grow=3),
    "grown-dora": Kind({"target_modules": BOTH, "use_dora": True}, grow=3),
    "grown-tokens": Kind({"trainable_token_indices": _new_tokens}, grow=3),
    "grown-tokens-alone": Kind(
        {"trainable_token_indices": lambda size: dict.fromkeys(BOTH, _new_tokens(size))},
        grow=3,
        save={"save_embedding_layers": False},
    ),
    "cut": Kind(grow=-3),
    "cut-embedding-lora": Kind({"target_modules": ["embed_tokens"]}, grow=-3, strength=0.03),
    "new-embeddings": Kind({"target_modules": BOTH}, grow=4, alter=_only_new_embeddings),
    "new-embeddings-twice": Kind({"target_modules": BOTH}, grow=4, alter=_new_embeddings),
}
"""What an adapter can do to the model."""

_PREFIX = "base_model.model."
_V_PROJ = [f"model.layers.{layer}.self_attn.v_proj" for layer in range(2)]
_WHOLE_PATHS = {"target_modules": _V_PROJ, "alpha_pattern": {_V_PROJ[0]: 30}}
FORMS = {
    "bin": Kind(save={"safe_serialization": False}),
    "float16": Kind(dtype=torch.float16),
    "bfloat16": Kind({"use_dora": True}, dtype=torch.bfloat16),
    "float64": Kind(dtype=torch.float64),
    "float8": Kind(dtype=torch.float8_e4m3fn),
    "bom": Kind(alter=_add_bom, repair="byte order mark"),
    "early-2023": Kind(alter=_early_2023),
    "parameters": Kind(
        {
            "target_modules": [],
            "target_parameters": ["up_proj.weight"],
            "rank_pattern": {"weight": 5},
        }
    ),
    "newer-config": Kind(
        alter=configuring(peft_version="9.0.0", use_future=False, future_config=None)
    ),
    "unsloth": Kind(
        {"modules_to_save": ["lm_head"]},
        alter=configuring(
            base_model_name_or_path="unsloth/x-bnb-4bit", auto_mapping={"unsloth_fixed": True}
        ),
    ),
    "all-linear-unexpanded": Kind(
        FEATURES["plain"].config, alter=configuring(target_modules="all-linear")
    ),
    "trainer-checkpoint": Kind(alter=_trainer_files),
    "torchtune": Kind(alter=_torchtune_files),
    "subfolder": Kind(alter=_into_subfolder),
    "compiled": Kind(alter=renaming(_PREFIX, "_orig_mod." + _PREFIX), repair="wrapper"),
    "fsdp": Kind(alter=renaming("self_attn", "_fsdp_wrapped_module.self_attn"), repair="wrapper"),
    "checkpointed": Kind(
        alter=renaming("self_attn", "_checkpoint_wrapped_module.self_attn"), repair="wrapper"
    ),
    "compiled-first": Kind(_WHOLE_PATHS, alter=_wrapped_first("_orig_mod."), repair="wrapper"),
    "fsdp-first": Kind(
        _WHOLE_PATHS, alter=_wrapped_first("_fsdp_wrapped_module.", in_keys=False), repair="wrapper"
    ),
    "peft-twice": Kind(_WHOLE_PATHS, alter=_wrapped_first(_PREFIX), repair="prefix"),
    "adapter-name": Kind(alter=renaming(".weight", ".default.weight"), repair="adapter's name"),
    "raw-state-dict": Kind(
        {"use_dora": True, "modules_to_save": ["lm_head", "mlp"]},
        alter=_raw_state_dict,
        repair="raw state dict",
    ),
    "prefix-more": Kind(alter=renaming(_PREFIX, _PREFIX + "model."), repair="prefix"),
    "prefix-fewer": Kind(
        {"alpha_pattern": {"model.layers.0.self_attn.v_proj": 30}},
        alter=renaming("model.model.", "model."),
        repair="prefix",
    ),
    "prefix-none": Kind(alter=renaming(_PREFIX, ""), repair="prefix"),
    "prefix-twice": Kind(alter=renaming(_PREFIX, _PREFIX * 2), repair="prefix"),
    "language-model": Kind(
        alter=renaming("model.layers", "model.language_model.layers"), repair="prefix"
    ),
}
"""How the same things may be stored."""

KINDS = FEATURES | FORMS


@dataclass(frozen=True)
class Built:
    folder: Path
    reference: PeftModel
    """In float32 on the CPU, on a base of the adapter's vocabulary."""
    vocab_size: int


def prompt_for(vocab_size, seed=0, length=24):
    """Token ids that include the trainable tokens, and the last ones of the vocabulary."""
    generator = torch.Generator().manual_seed(seed)
    filler = torch.randint(3, vocab_size, (length - len(TOKENS) - 3,), generator=generator)
    ids = torch.cat([filler, torch.tensor(_new_tokens(vocab_size))])
    return ids[torch.randperm(length, generator=generator)].tolist()


def build(kind, base, folder, seed=0):
    """Save an adapter of a kind, given by name or as a Kind, and check that PEFT reloads what it
    trained.
    """
    kind = KINDS[kind] if isinstance(kind, str) else kind

    def load_base():
        model = AutoModelForCausalLM.from_pretrained(
            base, dtype=torch.float32, attn_implementation="eager"
        )
        if kind.grow:
            model.resize_token_embeddings(model.config.vocab_size + kind.grow, mean_resizing=False)
        return model

    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = load_base()
        size = model.config.vocab_size
        config = {"r": 4, "lora_alpha": 12, "target_modules": ["v_proj"]} | kind.config
        config = {
            key: value(size) if callable(value) else json.loads(json.dumps(value))
            for key, value in config.items()
        }
        trained = get_peft_model(model, LoraConfig(**config)).eval()
        perturb(trained, kind.strength)
        trained.save_pretrained(folder, **kind.save)
        if kind.dtype:
            edit_tensors(
                folder,
                lambda tensors: {key: tensor.to(kind.dtype) for key, tensor in tensors.items()},
            )
        reference = PeftModel.from_pretrained(load_base(), folder).eval()
    if not kind.dtype:
        prompt = prompt_for(size)
        torch.testing.assert_close(
            reference_logprobs(reference, prompt), reference_logprobs(trained, prompt)
        )
    if kind.alter:
        kind.alter(folder, reference)
    return Built(folder, reference, size)


def survey(base, **settings):
    """The loader's view of a base folder."""
    model_spec = read_model_spec(EngineConfig(model=str(base), **settings))
    return model_spec.survey(FileCheckpoint(base, model_spec.model.rename))[1]


def load(folder, base):
    """What the engine does with a folder before it packs it. `base` is from `survey`."""
    return load_adapter(
        read_adapter(identify(folder.name, fetch_adapter(str(folder)))), base, folder.name
    )
