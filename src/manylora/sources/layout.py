"""Which folder holds the adapter, and which of a folder's files affect the output."""

import json
import math
import re
from collections import deque
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from posixpath import join
from typing import Any

from manylora.errors import AdapterError, ConfigError, ErrorText, ManyloraError, Place
from manylora.sources.tree import Tree, is_plain

ADAPTER_CONFIG = "adapter_config.json"
MODEL_CARD = "README.md"
VOCABULARY_FILES = frozenset(
    {
        "sentencepiece.bpe.model",
        "spiece.model",
        "spm.model",
        "tekken.json",
        "tokenizer.json",
        "tokenizer.model",
        "vocab.json",
        "vocab.txt",
    }
)
TOKENIZER_FILES = tuple(
    sorted(
        {
            *VOCABULARY_FILES,
            "added_tokens.json",
            "merges.txt",
            "special_tokens_map.json",
            "tokenizer_config.json",
        }
    )
)
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta")
)
"""sentence-transformers' settings for the backbone.

Only bases are old enough to have any but the first.
"""
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
IMAGE_LIMIT = "image_limit.json"
IMAGE_FILES = (IMAGE_LIMIT, *PROCESSOR_FILES)
"""What decides how an adapter's images are prepared."""
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")
_SETTINGS = (
    *TOKENIZER_FILES,
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
)
_TEMPLATES = "additional_chat_templates"
_HEAD_SETTINGS = (
    "id2label",
    "problem_type",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)

# In each group the first that is present wins, as in PEFT and transformers.
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_EXTRA_WEIGHTS = (
    ("new_embeddings.safetensors", "new_embeddings.bin"),
    ("value_head.safetensors", "value_head.bin"),
)
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

_SEARCH_DEPTH = 3
_SEARCH_FOLDERS = 300
_SHOWN = 12


def find_adapter(tree: Tree) -> str:
    """The folder of the tree's only adapter. One at the top wins over the checkpoints below it."""
    top = tree.list("")
    if ADAPTER_CONFIG in top.files:
        return ""
    found, searched_all = search(tree, _SEARCH_FOLDERS)
    if len(found) > 1:
        count = len(found) if searched_all else f"at least {len(found)}"
        raise AdapterError(
            ErrorText(
                Place(tree),
                f" holds {count} adapters or checkpoints. Give the path of the one to serve: ",
                Place(_some(found)),
                ".",
            )
        )
    if not searched_all:
        raise AdapterError(
            ErrorText(
                Place(tree),
                f" has no {ADAPTER_CONFIG}, and too many folders to search. Give the adapter's "
                "own.",
            )
        )
    if not found:
        raise AdapterError(_why_no_adapter(tree))
    if found[0] in _module_folders(tree, "", AdapterError):
        raise AdapterError(
            ErrorText(
                Place(tree),
                " is a sentence-transformers model with its adapter in the module folder "
                f"{found[0]}, where it would lose its pooling. Save it again with "
                "sentence-transformers 3.3 or later, which puts it at the top.",
            )
        )
    return found[0]


def adapter_files(tree: Tree, folder: str) -> list[str]:
    """The files that make up an adapter, weights last. Its digest covers exactly these."""
    files = tree.list(folder).files
    place = join(str(tree), folder).rstrip("/")
    if ADAPTER_CONFIG not in files:
        raise AdapterError(
            ErrorText(
                Place(place),
                f" has no {ADAPTER_CONFIG}. Give the folder that PEFT's save_pretrained wrote.",
            )
        )
    weights = _first(_ADAPTER_WEIGHTS, files)
    if not weights:
        raise AdapterError(_why_no_weights(place, files))
    names = [ADAPTER_CONFIG, *_settings(tree, folder, AdapterError)]
    names += [name for name in IMAGE_FILES if name in files]
    # A config.json usually belongs to a whole model saved beside the adapter, unless it describes a
    # head.
    if "config.json" in files:
        config = _json(tree, join(folder, "config.json"))
        if isinstance(config, dict) and any(config.get(key) for key in _HEAD_SETTINGS):
            names.append("config.json")
    return names + [name for group in _EXTRA_WEIGHTS for name in _first(group, files)] + weights


def model_files(tree: Tree, weights: bool) -> list[str]:
    """The files needed to serve a base model's text, weights last, in one format only."""
    files = tree.list("").files
    names = [
        "config.json",
        *_settings(tree, "", ConfigError),
        *_matching(
            files,
            "*.py",
            "*.tiktoken",
            "hf_quant_config.json",
            "recipe.yaml",
            *TRANSFORMER_CONFIGS[1:],
        ),
    ]
    if MODEL_CARD in files and quantization_config(tree):  # it names the original
        names.append(MODEL_CARD)
    if not weights:
        return names
    chosen = _first(_MODEL_WEIGHTS, files) or _matching(files, "*.safetensors")
    if not chosen:
        raise ConfigError(
            ErrorText(
                Place(tree),
                " has no weights (*.safetensors or pytorch_model.bin). Add them, or fetch it "
                "again.",
            )
        )
    if chosen[0].endswith(".json"):
        chosen += _shards(tree, chosen[0])
    return names + chosen


def processor_files(tree: Tree) -> list[str]:
    """What a base needs for images.

    They are no part of `model_files`, by which stored results and cached downloads know a base.
    """
    return [name for name in PROCESSOR_FILES if name in tree.list("").files]


def quantization_config(tree: Tree) -> dict[str, Any]:
    """Empty for a base that is not quantized, or whose files cannot say."""
    config = _json(tree, "config.json")
    places = [config]
    if isinstance(config, dict):
        places.append(config.get("text_config"))
    for place in places:
        if isinstance(place, dict) and isinstance(place.get("quantization_config"), dict):
            return place["quantization_config"]
    if "hf_quant_config.json" in tree.list("").files:  # from older ModelOpt
        return {"quant_method": "modelopt", "quantization": _json(tree, "hf_quant_config.json")}
    return {}


def check_model(tree: Tree) -> None:
    files = tree.list("").files
    if "config.json" in files:
        return
    if ADAPTER_CONFIG in files:
        config = _json(tree, ADAPTER_CONFIG)
        base = config.get("base_model_name_or_path") if isinstance(config, dict) else None
        raise ConfigError(
            ErrorText(
                Place(tree),
                " is an adapter, not a base model. Serve its base and add it: manylora serve "
                f"{base or 'BASE'} --lora-modules NAME=",
                Place(tree),
            )
        )
    raise ConfigError(
        ErrorText(
            Place(tree),
            " has no config.json. Give the folder that transformers' save_pretrained wrote.",
        )
    )


def search(tree: Tree, max_folders: float = math.inf) -> tuple[list[str], bool]:
    """The folders that hold an adapter, and whether that is all of them."""
    found = []
    queue = deque([("", 0)])
    while queue and max_folders:
        max_folders -= 1
        folder, depth = queue.popleft()
        listing = tree.list(folder)
        if ADAPTER_CONFIG in listing.files:
            found.append(folder)
        elif depth < _SEARCH_DEPTH:
            queue.extend(
                (join(folder, name), depth + 1)
                for name in listing.folders
                if not name.startswith(".")
            )
    return found, not queue


def _settings(tree: Tree, folder: str, refusal: type[ManyloraError]) -> list[str]:
    """Tokenizer, templates, generation settings, and sentence-transformers' modules."""
    files = tree.list(folder).files
    names = [name for name in _SETTINGS if name in files]
    names += [
        join(_TEMPLATES, name)
        for name in _matching(tree.list(join(folder, _TEMPLATES)).files, "*.jinja")
    ]
    for module in _module_folders(tree, folder, refusal):
        inside = tree.list(join(folder, module)).files
        names += [
            join(module, name)
            for name in _matching(inside, "*.json") + _first(_MODULE_WEIGHTS, inside)
        ]
    return names


def _module_folders(tree: Tree, folder: str, refusal: type[ManyloraError]) -> list[str]:
    if "modules.json" not in tree.list(folder).files:
        return []
    modules = _json(tree, join(folder, "modules.json"))
    if not isinstance(modules, list):
        raise refusal(
            ErrorText(
                Place(join(str(tree), folder)),
                "/modules.json",
                " is not a valid JSON list. Mend it, or save it again.",
            )
        )
    paths = [module.get("path") for module in modules if isinstance(module, dict)]
    return sorted({path for path in paths if isinstance(path, str) and is_plain(path)})


def _shards(tree: Tree, index_name: str) -> list[str]:
    index = _json(tree, index_name)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise ConfigError(
            ErrorText(
                f"{index_name} in ",
                Place(tree),
                " is damaged: it has no weight_map. Save or copy the model again.",
            )
        )
    shards = sorted(set(map(str, weight_map.values())))
    missing = [shard for shard in shards if shard not in tree.list("").files]
    if missing:
        raise ConfigError(
            ErrorText(
                Place(tree),
                f" lacks shards that {index_name} names: {_some(missing)}. Copy or fetch it again.",
            )
        )
    return shards


def _why_no_adapter(tree: Tree) -> str:
    files, folders = tree.list("")
    weights = _first(_ADAPTER_WEIGHTS, files)
    if weights:
        return ErrorText(
            Place(tree),
            f" has {weights[0]} but no {ADAPTER_CONFIG}, which sets its scale. Copy that "
            "from the training run.",
        )
    if "config.json" in files or _first(_MODEL_WEIGHTS, files):
        return ErrorText(
            Place(tree),
            f" is a full model, not an adapter: it has no {ADAPTER_CONFIG}. Serve it as the "
            "base, or save the adapter alone by calling save_pretrained on the PEFT model "
            "before merging.",
        )
    if not files and not folders:
        return ErrorText(
            Place(tree),
            " is empty. Check that the training run saved its adapter there, and that any "
            "volume is mounted.",
        )
    archives = _matching(files, "*.zip", "*.tar", "*.tar.*", "*.tgz")
    if archives:
        return ErrorText(
            Place(tree),
            f" has no {ADAPTER_CONFIG}, but it holds ",
            Place(_some(archives)),
            ". Give that, unpacked, as a folder.",
        )
    others = _matching(files, "*.gguf", "*.safetensors")
    if others:
        return ErrorText(
            Place(tree),
            f" has no {ADAPTER_CONFIG}: ",
            Place(_some(others)),
            " is not in PEFT's format. Give PEFT's own save.",
        )
    return ErrorText(
        Place(tree),
        f" has no {ADAPTER_CONFIG}, nor has any folder below it. Give the one that PEFT's "
        "save_pretrained wrote.",
    )


def _why_no_weights(place: str, files: Collection[str]) -> str:
    if "adapters.safetensors" in files:
        return ErrorText(
            Place(place),
            " is an mlx-lm adapter (adapters.safetensors), whose keys, layout and scale "
            "differ from PEFT's. Convert it to PEFT's format, or fuse it with mlx_lm.fuse "
            "and serve the result as the base.",
        )
    return ErrorText(
        Place(place),
        f" has no adapter_model.safetensors or adapter_model.bin; it holds {_some(files)}. "
        "The save or the copy was probably cut short: repeat it.",
    )


def _json(tree: Tree, path: str) -> Any:
    try:
        return json.loads(tree.read(path))
    except (ValueError, RecursionError):
        return None


def _first(choices: Iterable[str], files: Collection[str]) -> list[str]:
    return [name for name in choices if name in files][:1]


def _matching(files: Iterable[str], *patterns: str) -> list[str]:
    visible = (name for name in files if not name.startswith("."))
    return sorted(
        name for name in visible if any(fnmatchcase(name, pattern) for pattern in patterns)
    )


def _some(names: Iterable[str]) -> str:
    """A short list in natural order, so that checkpoint-900 comes before checkpoint-1000."""
    ordered = sorted(
        names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
    )
    if len(ordered) > _SHOWN:
        ordered[_SHOWN // 2 : -_SHOWN // 2] = [f"({len(ordered) - _SHOWN} more)"]
    return ", ".join(ordered)
