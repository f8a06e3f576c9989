"""What a base's own files say of how it was quantized, and from which model."""

import json
import re
from pathlib import Path

import yaml

from manylora.errors import ConfigError
from manylora.sources.layout import MODEL_CARD, quantization_config
from manylora.sources.tree import LocalTree, Tree

_RECIPE = "recipe.yaml"
_RESCALING_MODIFIER = re.compile(rb"(AWQ|SmoothQuant|LogarithmicEqualization|SpinQuant)Modifier")
_MODELOPT_ALGORITHM = re.compile(r'"quant_algo": "(\w*(?:AWQ|_SQ|SMOOTHQUANT)\w*)"', re.IGNORECASE)
_FRONT_MATTER = re.compile(r"\s*---[ \t\r]*\n(.*?)^---\s*$", re.DOTALL | re.MULTILINE)


def rescaling_evidence(folder: Path) -> str | None:
    """The words in the base's files which say that its channels were rescaled, if there are any."""
    tree = LocalTree(folder)
    config = quantization_config(tree)
    if _method(config) == "awq":
        return "its quant_method is awq"
    algorithm = _MODELOPT_ALGORITHM.search(json.dumps(config))
    if algorithm:
        return f"its quant_algo is {algorithm[1]}"
    modifier = _RESCALING_MODIFIER.search(tree.read(_RECIPE))
    if modifier:
        return f"its {_RECIPE} has {modifier[0].decode()}"
    return None


def may_hide_rescaling(folder: Path) -> bool:
    """Whether it is in the format that llm-compressor writes after any method, with no recipe to
    say which.
    """
    method = _method(quantization_config(LocalTree(folder)))
    return method == "compressed-tensors" and not (folder / _RECIPE).is_file()


def _method(config: dict[str, object]) -> str:
    return str(config.get("quant_method")).lower()


def card_original(tree: Tree) -> str | None:
    """The one model that the card says this one was quantized from.

    Raises ConfigError if it cannot be read.
    """
    if MODEL_CARD not in tree.list("").files:
        return None
    try:
        front_matter = _FRONT_MATTER.match(tree.read(MODEL_CARD).decode("utf-8-sig"))
        fields = yaml.safe_load(front_matter[1]) if front_matter else None
    except UnicodeError:
        raise ConfigError(f"Its model card, {MODEL_CARD}, is not UTF-8. Save it as that.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"The header of its model card, {MODEL_CARD}, is not valid YAML: {cause:.200}"
        ) from None
    if not isinstance(fields, dict) or fields.get("base_model_relation") not in (None, "quantized"):
        return None
    original = fields.get("base_model")
    if isinstance(original, list) and len(original) == 1:
        original = original[0]
    if not isinstance(original, str):
        return None
    original = original.strip().removeprefix("https://huggingface.co/")
    return original if original and "://" not in original else None
