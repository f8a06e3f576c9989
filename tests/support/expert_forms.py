"""Adapters on routed experts, in every form that trainers store, each with the model that it was
trained to be.
"""

import json
import warnings
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support.adapter_kinds import CONFIG, WEIGHTS, edit_config, edit_tensors
from tests.support.families import open_base
from tests.support.tiny import perturb

PREFIX = "base_model.model."
RANK, ALPHA = 3, 5
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
_TINKERS_DENSE = ("self_attn.o_proj", ".gate_proj", ".up_proj", ".down_proj")


@dataclass(frozen=True)
class Trained:
    folder: Path
    reference: torch.nn.Module
    wrong: dict
    """Models that a mistaken reading would give, by the mistake."""


def stacks(model):
    return {name: module for name, module in model.named_modules() if name.endswith(".experts")}


def is_gated(model):
    return next(iter(stacks(model).values())).has_gate


def sizes(module):
    """Experts, hidden size and each expert's width."""
    count, *sides = module.down_proj.shape
    return count, *(sides[::-1] if module.is_transposed else sides)


def _regrouped(b, count):
    """PEFT's columns, moved so that each expert's are neighbours."""
    return b.unflatten(1, (-1, count)).mT.flatten(1)


def _with_experts_b(model, change):
    model = deepcopy(model)
    for name, parameter in model.named_parameters():
        if ".experts." in name and ".lora_B." in name:
            parameter.data = change(parameter.data)
    return model


def packed(base, folder, seed=0, alter=None, **settings):
    """Made by PEFT itself. `alter` rewrites the folder as another trainer would have saved the same
    adapter.
    """
    torch.manual_seed(seed)
    plain = open_base(base)
    count = sizes(next(iter(stacks(plain).values())))[0]
    defaults = {
        "r": RANK,
        "lora_alpha": ALPHA,
        "target_modules": ["q_proj"],
        "target_parameters": BOTH,
    }
    settings = defaults | settings
    if not is_gated(plain):
        settings = json.loads(json.dumps(settings).replace("gate_up_proj", "up_proj"))
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(plain, LoraConfig(**settings))
        perturb(model, 0.2)
        model.save_pretrained(folder)
        model = PeftModel.from_pretrained(open_base(base), folder).eval()
    if alter:
        alter(folder, count)
    wrong = {
        "no experts": _with_experts_b(model, torch.zeros_like),
        "other order": _with_experts_b(model, lambda b: _regrouped(b, count)),
    }
    return Trained(folder, model, wrong)


def _edit_pairs(folder, change):
    def edit(tensors):
        for key in [key for key in tensors if ".experts." in key and ".lora_A." in key]:
            other = key.replace("lora_A", "lora_B")
            tensors[key], tensors[other] = change(tensors[key], tensors[other])
        return tensors

    edit_tensors(folder, edit)


def swap(folder, count, version="0.19.0"):
    """A is [E * rank, outputs] and B is [inputs, rank * E], and their product is the update's
    transpose.
    """
    _edit_pairs(
        folder,
        lambda a, b: (
            _regrouped(b, count).T,
            a.unflatten(0, (count, -1)).permute(2, 1, 0).flatten(1),
        ),
    )
    edit_config(folder, peft_version=version)


def group(folder, count, **fields):
    _edit_pairs(folder, lambda a, b: (a, _regrouped(b, count)))
    edit_config(folder, **fields or {"lora_B_layout": "grouped_by_expert"})


def _swap_and_group(folder, count):
    swap(folder, count)
    detail = {
        "parameters": {
            name: {"lora_B_layout": "grouped_by_expert"}
            for name in ("gate_up_proj", "up_proj", "down_proj")
        }
    }
    group(folder, count, auto_mapping={"unsloth_fixed": True, "unsloth_fused_expert_lora": detail})


def _unflatten(folder, count):
    _edit_pairs(folder, lambda a, b: (a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count))))


def _name_the_block(folder, count):
    """prime-rl's config."""
    edit_config(folder, target_modules=["q_proj", "experts"], target_parameters=None)


def _merge_as_verl(folder, count):
    """It writes a new config, whose targets are the last names in the keys."""
    targets = sorted({key.split(".")[-3] for key in load_file(folder / WEIGHTS)})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    (folder / CONFIG).write_text(json.dumps(config))


def nest_in_reverse(folder, count):
    """axolotl wrapped quantized parameters in the order of their names."""

    def moved(key):
        if ".experts.base_layer." in key:
            return key.replace(".experts.base_layer.", ".experts.")
        return key.replace(".experts.", ".experts.base_layer.")

    edit_tensors(folder, lambda tensors: {moved(key): tensor for key, tensor in tensors.items()})


def _name_the_halves(folder, count):
    edit_config(
        folder, target_parameters=[f"experts.{part}_proj" for part in ("gate", "up", "down")]
    )


def single_by_block(base, folder, seed=0):
    """prime-rl's default: a pair for each expert, and a config that names only their block."""
    trained = single(base, folder, seed)
    keys = [key for key in load_file(folder / WEIGHTS) if ".experts." not in key]
    edit_config(
        folder,
        target_modules=["experts", *{key.removeprefix(PREFIX).split(".lora_")[0] for key in keys}],
    )
    return trained


class Writer:
    """Draws factors, merges each into a transformers model by LoRA's definition, and keeps them to
    be saved.
    """

    def __init__(self, base, seed):
        torch.manual_seed(seed)
        self.model, self.no_experts, self.tensors = (open_base(base), open_base(base), {})

    def keep(self, path, a, b):
        self.tensors |= {f"{PREFIX}{path}.lora_A.weight": a, f"{PREFIX}{path}.lora_B.weight": b}

    def dense(self, path, stored_as, rows=slice(None)):
        outputs, inputs = self.model.get_submodule(path).weight[rows].shape
        a, b = torch.randn(RANK, inputs) * 0.1, torch.randn(outputs, RANK) * 0.1
        for model in self.model, self.no_experts:
            module = model.get_submodule(path)
            module.weight = torch.nn.Parameter(module.weight.data.clone())  # a head may be tied
            module.weight.data[rows] += ALPHA / RANK * b @ a
        self.keep(stored_as, a, b)

    def matrices(self, module, part):
        """A view of each expert's weight as [experts, outputs, inputs]."""
        if not module.has_gate:
            return getattr(module, f"{part}_proj").data
        weight = (module.down_proj if part == "down" else module.gate_up_proj).data
        weight = weight.mT if module.is_transposed else weight
        halves = weight.chunk(2, 1) if module.is_concatenated else (weight[:, ::2], weight[:, 1::2])
        return {"gate": halves[0], "up": halves[1]}.get(part, weight)

    def save(self, folder, **config):
        folder.mkdir(parents=True)
        save_file(self.tensors, folder / WEIGHTS)
        (folder / CONFIG).write_text(
            json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA} | config)
        )
        return Trained(folder, self.model, {"no experts": self.no_experts})


def _routers(model):
    return [
        name
        for name, _ in model.named_modules()
        if name.endswith(("mlp.gate", "mixer.gate", "mlp.router", "router.proj"))
    ]


def single(base, folder, seed=0, uneven=False):
    """As transformers 4 had the modules.

    With `uneven`, one expert has a rank of its own and one is left alone.
    """
    writer = Writer(base, seed)
    mixtral = writer.model.config.model_type == "mixtral"
    names = {part: f"{part}_proj" for part in ("gate", "up", "down")}
    names = dict(zip(names, ("w1", "w3", "w2"), strict=True)) if mixtral else names
    if not is_gated(writer.model):
        del names["gate"]
    spell = lambda path: path.replace(".mlp.", ".block_sparse_moe.") if mixtral else path  # noqa: E731
    for path, module in stacks(writer.model).items():
        for part, name in names.items():
            for expert, weight in enumerate(writer.matrices(module, part)):
                if not (uneven and expert == 2):
                    rank = 19 if uneven and expert == 1 else RANK
                    a, b = (
                        torch.randn(rank, weight.shape[1]) * 0.2,
                        torch.randn(weight.shape[0], rank) * 0.2,
                    )
                    weight += ALPHA / rank * b @ a
                    writer.keep(f"{spell(path)}.{expert}.{name}", a, b)
    for path in _routers(writer.model):
        writer.dense(path, spell(path))
    routers = sorted({path.rpartition(".")[2] for path in _routers(writer.model)})
    count = sizes(module)[0]
    targets = (
        [f"experts.{n}.{name}" for n in range(count) for name in names.values()]
        if uneven
        else names.values()
    )
    dense = [
        name
        for name, _ in writer.model.named_modules()
        if name.endswith(tuple(f".{n}" for n in targets))
    ]
    for path in dense:
        writer.dense(path, path)
    config = (
        {"exclude_modules": r".*experts\.2\..*", "rank_pattern": {r"experts\.1\.\w+": 19}}
        if uneven
        else {}
    )
    return writer.save(folder, target_modules=[*targets, *routers], **config)


def numbered_last(base, folder, seed=0):
    """Unsloth's 4-bit gpt-oss, whose experts are lists of linear modules."""
    writer = Writer(base, seed)
    for path, module in stacks(writer.model).items():
        for part in "gate_up", "down":
            for expert, weight in enumerate(writer.matrices(module, part)):
                a, b = (
                    torch.randn(RANK, weight.shape[1]) * 0.2,
                    torch.randn(weight.shape[0], RANK) * 0.2,
                )
                weight += ALPHA / RANK * b @ a
                writer.keep(f"{path}.{part}_projs.{expert}", a, b)
    return writer.save(folder, target_modules=r".*\.(gate_up|down)_projs\.\d+")


def tinker(base, folder, seed=0):
    """The factor on the hidden side is stored once."""
    writer = Writer(base, seed)
    spell = lambda path: path.replace("language_model.", "")  # noqa: E731
    for path, module in stacks(writer.model).items():
        names = {"gate": "w1", "up": "w3", "down": "w2"}
        if not module.has_gate:
            names = {"up": "w1", "down": "w2"}
            writer.keep(f"{spell(path)}.w3", torch.empty(0), torch.empty(0))
        for part, name in names.items():
            count, outputs, inputs = (weights := writer.matrices(module, part)).shape
            a = torch.randn(count if part == "down" else 1, RANK, inputs) * 0.2
            b = torch.randn(1 if part == "down" else count, outputs, RANK) * 0.2
            weights += ALPHA / RANK * b @ a
            writer.keep(f"{spell(path)}.{name}", a, b)
    attention = "attn" if writer.model.config.model_type == "gpt_oss" else "self_attn"
    for path in [name for name, _ in writer.model.named_modules() if name.endswith(_TINKERS_DENSE)]:
        writer.dense(path, spell(path).replace("self_attn", attention))
    for path, module in writer.model.named_modules():
        if hasattr(module, "in_proj_qkv"):
            widths, first = {"q": module.key_dim, "k": module.key_dim, "v": module.value_dim}, 0
            for part, width in widths.items():
                writer.dense(
                    f"{path}.in_proj_qkv",
                    f"{spell(path)}.in_proj_{part}",
                    slice(first, first + width),
                )
                first += width
        if path.endswith(".mixer") and hasattr(module, "in_proj"):
            inner = module.intermediate_size
            writer.dense(f"{path}.in_proj", f"{path}.gate_proj", slice(0, inner))
            writer.dense(f"{path}.in_proj", f"{path}.x_proj", slice(inner, 2 * inner))
    writer.dense("lm_head", "model.unembed_tokens")
    return writer.save(folder, target_modules="all-linear")


def _packed(**settings):
    return lambda base, folder, seed=0: packed(base, folder, seed, **settings)


FORMS = {
    "packed": _packed(),
    "packed-patterns": _packed(
        use_rslora=True, rank_pattern={"gate_up_proj": 70}, alpha_pattern={"down_proj": 2}
    ),
    "gate-up-alone": _packed(target_modules=[], target_parameters=BOTH[:1]),
    "down-alone": _packed(
        target_modules=[], target_parameters=[f"1.mlp.{BOTH[1]}", f"1.{BOTH[1]}"]
    ),
    "swapped": _packed(alter=swap),
    "grouped": _packed(alter=group),
    "swapped-and-grouped": _packed(alter=_swap_and_group),
    "unflattened": _packed(alter=_unflatten),
    "single": single,
    "single-uneven": lambda base, folder, seed=0: single(base, folder, seed, uneven=True),
    "numbered-last": numbered_last,
    "tinker": tinker,
    "block": _packed(alter=_name_the_block),
    "block-of-one-matrix": _packed(target_parameters=BOTH[:1], alter=_name_the_block),
    "block-of-singles": single_by_block,
    "verl": _packed(
        rank_pattern={"gate_up_proj": 2 * RANK},
        alpha_pattern={"gate_up_proj": 2 * ALPHA},
        alter=_merge_as_verl,
    ),
    "reversed": _packed(alter=nest_in_reverse),
    "halves": _packed(alter=_name_the_halves),
}


def stored_bytes(folder):
    return sum(tensor.nbytes for tensor in load_file(folder / WEIGHTS).values())
