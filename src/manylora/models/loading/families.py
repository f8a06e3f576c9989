"""Which class serves a checkpoint, and for which task."""

import pkgutil
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from manylora import models
from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.models import Model
from manylora.models.transformers.decoder import TransformersDecoder
from manylora.protocol import Task

_EXPORTED = {name: getattr(models, name) for name in models.__all__}
_FAMILIES: Mapping[str, type[Model]] = MappingProxyType(
    {name: each for name, each in _EXPORTED.items() if getattr(each, "model_type", None)}
    | {"LLaMA": models.Llama}
    | dict.fromkeys(["Mistral3", "Ministral", "Ministral3"], models.Mistral)
    | dict.fromkeys(["Qwen2VL", "Qwen2_5_VL"], models.Qwen2)
    | {"Qwen3VL": models.Qwen3, "Qwen3VLMoe": models.Qwen3Moe}
    | {"Qwen3_5Text": models.Qwen3_5, "Qwen3_5MoeText": models.Qwen3_5Moe}
    | {"Qwen4Text": models.Qwen4, "Qwen4MoeText": models.Qwen4Moe, "Qwen4Exp": models.Qwen4Moe}
    | {"Lfm2Vl": models.Lfm2, "Lfm3Vl": models.Lfm3, "Gemma3Text": models.Gemma3}
    | dict.fromkeys(["Gemma4Text", "Gemma4Unified", "Gemma4UnifiedText"], models.Gemma4)
)
"""By how the names of their classes begin in transformers."""

_BY_MODEL_TYPE: Mapping[str | None, type[Model]] = MappingProxyType(
    {family.model_type: family for family in _FAMILIES.values()}
    | dict.fromkeys(["mistral3", "ministral", "ministral3"], models.Mistral)
    | dict.fromkeys(["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"], models.Qwen2)
    | dict.fromkeys(["qwen3_vl", "qwen3_vl_text"], models.Qwen3)
    | dict.fromkeys(["qwen3_vl_moe", "qwen3_vl_moe_text"], models.Qwen3Moe)
    | dict.fromkeys(["gemma4", "gemma4_unified", "gemma4_unified_text"], models.Gemma4)
    | dict.fromkeys(["qwen4_moe", "qwen4_exp", "qwen4_exp_text"], models.Qwen4Moe)
    | {"qwen4": models.Qwen4, "lfm2_vl": models.Lfm2, "lfm3_vl": models.Lfm3}
    | {"gemma3": models.Gemma3, "qwen3_5": models.Qwen3_5, "qwen3_5_moe": models.Qwen3_5Moe}
)

_WRAPPERS = frozenset(
    {
        "idefics2",
        "idefics3",
        "smolvlm",
        "internvl",
        "llava",
        "llava_next",
        "llava_onevision",
        "mistral3",
        "qwen2_audio",
        "vipllava",
        "voxtral",
    }
)
"""Model types that may have any decoder, and that leave it to compute text as it does alone."""

_ENDINGS: Mapping[str, Task | None] = MappingProxyType(
    {
        "ForCausalLM": "generate",
        "ForConditionalGeneration": "generate",
        "LMHeadModel": "generate",
        "ForSequenceClassification": "classify",
        "ForMaskedLM": "embed",
        "ForPreTraining": "embed",
        "Model": "embed",
        "ForTokenClassification": None,
        "ForQuestionAnswering": None,
    }
)
"""How those names end, and the task that this implies. None: only the backbone can be served."""


def _ending(architecture: str) -> str:
    return next((ending for ending in _ENDINGS if architecture.endswith(ending)), "")


def find_family(fields: Mapping[str, Any], settings: EngineConfig) -> tuple[str, type[Model]]:
    """The architecture's name and its class, from the fields of config.json."""
    names = fields.get("architectures") or []
    registered = settings.architectures
    if settings.model_impl != "transformers" and (found := _own_family(fields, registered)):
        return found
    if settings.model_impl != "vllm" and (name := _causal_class(fields.get("model_type"))):
        if (
            names
            and _ENDINGS.get(_ending(names[0]), "generate") != "generate"
            and settings.runner != "generate"
        ):
            raise ConfigError(
                f"{names[0]} does not generate, and only built-in families can embed or classify. "
                "Serve another model, or add this one with ModelRegistry.register_model."
            )
        if names and settings.model_impl == "auto" and not _is_in_transformers(names[0]):
            raise ConfigError(
                f"The architecture {names[0]} is unknown, and a checkpoint's own code is not run. "
                "Add it with ModelRegistry.register_model, or, if it computes just what "
                f"transformers' {name} does, pass --model-impl transformers."
            )
        return name, TransformersDecoder
    known = [*registered, *dict.fromkeys(map(_usual_name, _FAMILIES.values()))]
    cause = "--model-impl vllm rules out transformers' code"
    if settings.model_impl != "vllm":
        cause = f"the installed transformers has no decoder of type {fields.get('model_type')!r}"
    raise ConfigError(
        f"The architecture {', '.join(names) or fields.get('model_type')} is unknown. Known: "
        f"{', '.join(known)}, and their other heads; {cause}. Add one with "
        "ModelRegistry.register_model."
    )


def _own_family(
    fields: Mapping[str, Any], registered: Mapping[str, str | type]
) -> tuple[str, type[Model]] | None:
    names = fields.get("architectures") or []
    by_type = _BY_MODEL_TYPE.get(fields.get("model_type"))
    text = fields.get("text_config")
    text_type = str(text.get("model_type") or "") if isinstance(text, dict) else ""
    # A tower may sit on any decoder.
    fits = not by_type or not text_type or _BY_MODEL_TYPE.get(text_type) is by_type
    wrapped = _wrapped_family(fields)
    for name in names:
        if name in registered:
            return name, _import(name, registered[name])
        if wrapped and _is_in_transformers(name):
            return name, wrapped
        if (
            fits
            and (ending := _ending(name))
            and (family := _FAMILIES.get(name.removesuffix(ending)))
        ):
            # Where the two disagree, transformers follows model_type.
            return name, by_type or family
    if names or not by_type:
        return None
    family = by_type if fits else wrapped
    return (_usual_name(family), family) if family else None


def _wrapped_family(fields: Mapping[str, Any]) -> type[Model] | None:
    """The family of the decoder inside one of `_WRAPPERS`."""
    text = fields.get("text_config")
    if fields.get("model_type") not in _WRAPPERS or not isinstance(text, dict):
        return None
    family = _BY_MODEL_TYPE.get(str(text.get("model_type")))
    return family if family and issubclass(family, models.Llama) else None


def _is_in_transformers(architecture: str) -> bool:
    import transformers

    return architecture in dir(transformers)


def _causal_class(model_type: str | None) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type or "")


def _usual_name(family: type[Model]) -> str:
    if family is models.GPT2:
        return "GPT2LMHeadModel"
    return family.__name__ + ("ForCausalLM" if "generate" in family.tasks else "Model")


def _import(name: str, target: Any) -> type[Model]:
    if isinstance(target, str):
        try:
            target = pkgutil.resolve_name(target)
        except Exception as error:
            raise ConfigError(
                f"{name} is registered as {target!r}, which the engine's process cannot import "
                f"({error!r}). Install its package, or put it on PYTHONPATH."
            ) from error
    if not (isinstance(target, type) and issubclass(target, Model)):
        raise ConfigError(
            f"{name} is registered as {target!r}, which is not a subclass of "
            "manylora.models.Model. Derive it from that class or from a family such as "
            "manylora.models.Bert."
        )
    return target


def is_built_in(family: type[Model]) -> bool:
    return family in (*_BY_MODEL_TYPE.values(), TransformersDecoder)


def is_own_type(family: type[Model], fields: Mapping[str, Any]) -> bool:
    return family in (_BY_MODEL_TYPE.get(str(fields.get("model_type"))), _wrapped_family(fields))


def choose_task(
    settings: EngineConfig,
    family: type[Model],
    names: Sequence[str],
    *,
    pools: bool,
    labelled: bool,
) -> Task:
    """`names` has the chosen architecture first.

    The folder may also describe pooling, or name labels.
    """
    task: Task
    if settings.convert in ("embed", "classify"):
        if settings.runner == "generate":
            raise ConfigError(
                f"--convert {settings.convert} needs the pooling runner. Drop it or --runner "
                "generate."
            )
        task = "embed" if settings.convert == "embed" else "classify"
    elif settings.runner == "generate":
        task = "generate"
    else:
        ending = next(filter(None, map(_ending, names)), "")
        if ending and not _ENDINGS[ending] and is_built_in(family):
            raise ConfigError(
                f"{names[0]} has a head for each token, which cannot be served. --convert embed "
                "serves its backbone."
            )
        named = _ENDINGS.get(ending)
        wishes = [
            "embed" if pools else None,
            named,
            "classify" if labelled else None,
            *family.tasks,
        ]
        possible = [
            task for task in family.tasks if task != "generate" or settings.runner != "pooling"
        ]
        task = min(possible, key=wishes.index, default="embed")
    if task not in family.tasks:
        raise ConfigError(
            f"{names[0]} cannot {task}; it can {' or '.join(family.tasks)}. Leave --runner and "
            "--convert out."
        )
    return task
