"""adapter_config.json. Every field is applied, known to be harmless, or refused when set."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from manylora.adapters.diagnostics import Diagnostics
from manylora.adapters.documents import read_document
from manylora.adapters.keys import without_wrappers

CONFIG_FILE = "adapter_config.json"
B_LAYOUTS = ("rank_major", "grouped_by_expert")
"""The orders of the experts' columns in a packed B, by Unsloth's names. The first is PEFT's."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The fields of PEFT's LoraConfig that we apply, with its defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    bias: str = "none"
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    target_modules: str | list[str] | None = None
    target_parameters: list[str] = field(default_factory=list)
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None
    modules_to_save: list[str] = field(default_factory=list)
    trainable_token_indices: list[int] | Mapping[str, list[int]] | None = None
    ensure_weight_tying: bool = False
    task_type: str | None = None
    peft_version: str | None = None
    b_layouts: Mapping[str, str | None] = field(default_factory=dict)
    """By the experts' parameter. Absent means PEFT's order, and None that it is unknown."""
    alora_invocation_tokens: list[int] | None = None


_Test = Callable[[Any], bool]


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_rank(value: Any) -> bool:
    return _is_index(value) and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(test: _Test) -> _Test:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _map_of(test: _Test) -> _Test:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _either(first: _Test, second: _Test) -> _Test:
    return lambda value: first(value) or second(value)


_FLAG = (lambda value: value in (True, False), "true or false")
_NAMES = (_either(_is_text, _list_of(_is_text)), "a string or a list of strings")
APPLIED: Mapping[str, tuple[_Test, str]] = MappingProxyType(
    {
        "r": (_is_rank, "a whole number of 1 or more"),
        "lora_alpha": (_is_number, "a finite number"),
        "use_rslora": _FLAG,
        "use_dora": _FLAG,
        "lora_bias": _FLAG,
        "bias": (
            lambda value: value in ("none", "all", "lora_only"),
            '"none", "all" or "lora_only"',
        ),
        "rank_pattern": (_map_of(_is_rank), "an object of whole numbers of 1 or more"),
        "alpha_pattern": (_map_of(_is_number), "an object of finite numbers"),
        "target_modules": _NAMES,
        "target_parameters": (_list_of(_is_text), "a list of parameter names"),
        "exclude_modules": _NAMES,
        "layers_to_transform": (
            _either(_is_index, _list_of(_is_index)),
            "a layer number or a list of them",
        ),
        "layers_pattern": _NAMES,
        "modules_to_save": (_list_of(_is_text), "a list of module names"),
        "trainable_token_indices": (
            _either(_list_of(_is_index), _map_of(_list_of(_is_index))),
            "a list of token ids, or such lists by module name",
        ),
        "ensure_weight_tying": _FLAG,
        "task_type": (_is_text, "a string"),
        "alora_invocation_tokens": (_list_of(_is_index), "a list of token ids"),
    }
)

HARMLESS = frozenset(
    {
        # Compared with the base, in `check_trained_class`.
        "auto_mapping",
        # Hints.
        "base_model_name_or_path",
        "peft_version",
        "revision",
        "transformers_version",
        # Used in training only, or only through init_lora_weights.
        "astra_config",
        "corda_config",
        "eva_config",
        "inference_mode",
        "loftq_config",
        "lora_dropout",
        "lora_ga_config",
        "megatron_config",
        "megatron_core",
        "merge_weights",
        "monteclora_config",
        "runtime_config",
        "velora_config",
        # Follow from the base, or from other fields.
        "fan_in_fan_out",
        "modules_to_tie",
        "target_modules_to_tie",
        # Without effect but on a GPTQ base, where `check_quantization` refuses them.
        "qalora_group_size",
        "use_qalora",
    }
)

MERGE = "Merge it with PEFT's merge_and_unload() and serve the result as a base model."
REFUSED: Mapping[str, str] = MappingProxyType(
    {
        "arrow_config": "Arrow routes each token among several adapters, which is not implemented. "
        "Serve its adapters one by one.",
        "enable_lora": (
            f"PEFT before 0.3 stored fused layers in a form that is not implemented. {MERGE}"
        ),
        "kasa_config": f"KaSA changes the base model's weights, which all adapters share. {MERGE}",
        "layer_replication": (
            f"this adds layers to the base model, which all adapters share. {MERGE}"
        ),
        "use_bdlora": f"block-diagonal LoRA is not implemented. {MERGE}",
    }
)

_HARMLESS_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_CONVERTIBLE_INITS = (
    ("pissa", "PiSSA"),
    ("olora", "OLoRA"),
    ("corda", "CorDA"),
    ("astra", "Astra"),
    ("lora_ga", "LoRA-GA"),
)


def read_settings(files: Mapping[str, bytes], diagnostics: Diagnostics) -> Settings | None:
    """None if the config is refused, and so cannot be compared with the tensors."""
    if CONFIG_FILE not in files:
        diagnostics.refuse(
            CONFIG_FILE, "missing. Give the folder that PEFT's save_pretrained wrote."
        )
    config = read_document(files, CONFIG_FILE, diagnostics)
    if config is None or not _is_lora(config, diagnostics):
        return None
    values = {}
    usable = True
    for name, value in config.items():
        subject = f"{name} = {json.dumps(value)}"
        if name in APPLIED:
            test, expected = APPLIED[name]
            if test(value):
                values[name] = without_wrappers(name, value, diagnostics)
            elif value is not None or name in ("r", "lora_alpha"):
                diagnostics.refuse(subject, f"must be {expected}. Mend {CONFIG_FILE}.")
                usable = False
        elif name == "init_lora_weights":
            _check_init(subject, value, diagnostics)
        elif name == "lora_B_layout":
            if value not in (None, *B_LAYOUTS):
                diagnostics.refuse(
                    subject, f'must be "{B_LAYOUTS[0]}" or "{B_LAYOUTS[1]}". Mend {CONFIG_FILE}.'
                )
        elif name in HARMLESS or name == "peft_type" or name.startswith("unsloth_") or not value:
            continue
        elif name in REFUSED:
            diagnostics.refuse(subject, REFUSED[name])
            usable = False
        else:
            diagnostics.refuse(
                subject,
                "an unknown field that is set, and so may change the output. Upgrade manylora, "
                f"or remove the field from {CONFIG_FILE} if it has no effect on inference.",
            )
    version = _inside(config, "peft_version")
    if values.get("lora_alpha") == 0:
        diagnostics.refuse(
            "lora_alpha = 0",
            "this erases the update, so the base would answer. verl's merger writes it when it "
            f"lacks the value. Put the alpha of training into {CONFIG_FILE}.",
        )
        usable = False
    return (
        Settings(**values, peft_version=version and str(version), b_layouts=_b_layouts(config))
        if usable
        else None
    )


def _b_layouts(config: Mapping[str, Any]) -> dict[str, str | None]:
    """Unsloth states one order or one for each parameter, and repeats them in auto_mapping, which
    PEFT keeps.
    """
    layouts = {}
    for parameter in "gate_up_proj", "up_proj", "down_proj":
        places = [
            ("lora_B_layout",),
            ("unsloth_fused_expert_lora", "parameters", parameter, "lora_B_layout"),
        ]
        stated = [
            _inside(config, *outer, *place) for outer in ((), ("auto_mapping",)) for place in places
        ]
        if any(stated) or _inside(config, "auto_mapping", "unsloth_fixed"):
            layouts[parameter] = next(filter(None, stated), None)
    return layouts


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _is_lora(config: Mapping[str, Any], diagnostics: Diagnostics) -> bool:
    method = config.get("peft_type")
    if isinstance(method, str) and method.upper() == "LORA":
        return True
    if method is not None:
        diagnostics.refuse(
            f"peft_type = {json.dumps(method)}", f"only LORA adapters can be served. {MERGE}"
        )
    elif "lora_parameters" in config:
        diagnostics.refuse(
            "lora_parameters", "this is mlx-lm's format. Convert the adapter to PEFT's, or fuse it."
        )
    elif "r" in config and "lora_alpha" in config:
        diagnostics.warn("peft_type", "repaired: missing, and taken to be LORA.")
        return True
    else:
        diagnostics.refuse(
            "peft_type",
            f"missing, so {CONFIG_FILE} is not PEFT's. Save with PEFT's save_pretrained.",
        )
    return False


def _check_init(subject: str, value: Any, diagnostics: Diagnostics) -> None:
    init = value.lower() if isinstance(value, str) else value
    if init in _HARMLESS_INITS:
        return
    method = next(
        (method for prefix, method in _CONVERTIBLE_INITS if str(init).startswith(prefix)), None
    )
    if method:
        diagnostics.refuse(
            subject,
            f"an unconverted {method} adapter was trained on changed base weights. Convert it to "
            "plain LoRA with save_pretrained(..., path_initial_model_for_weight_conversion=...); "
            "LLaMA-Factory writes that to pissa_converted/. If the served base is already the "
            "changed one, set the field to true.",
        )
    elif init == "loftq":
        diagnostics.refuse(
            subject,
            "LoftQ replaces the base weights with quantized ones. Serve those as the base and "
            "set the field to true.",
        )
    else:
        diagnostics.refuse(
            subject,
            "an unknown initialisation, which may have changed the base weights. If not, set it "
            "to true.",
        )
