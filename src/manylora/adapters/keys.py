"""Which site each stored tensor belongs to, and what it is there."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from manylora.adapters.diagnostics import Diagnostics
from manylora.weights.sites import Base, Site
from manylora.weights.tower_names import as_module_weight, spellings

PEFT_PREFIX = "base_model.model."

_WRAPPERS = "(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)"
WRAPPER = re.compile(rf"(?<![^.]){_WRAPPERS}\.")
_WRAPPER_IN_PATTERN = re.compile(rf"\b{_WRAPPERS}\\?\.(?![*+?{{])")
_OUTER_NAMES = frozenset(
    {
        "backbone",
        "base_model",
        "model",
        "language_model",
        "text_model",
        "module",
        "pretrained_model",
        "auto_model",
    }
)
# A raw state dict has the adapter's name between the layer's attribute and its parameter.
_ADAPTER_ENDING = re.compile(
    r"\.(?P<attribute>lora_(?:embedding_)?[AB]|lora_magnitude_vector|token_adapter\.trainable_tokens_delta)"
    r"(?:\.(?!(?:weight|bias)$)(?P<adapter>[^.]+))?(?P<parameter>\.weight|\.bias)?$"
)
_MODULE_ENDING = re.compile(
    r"(?P<wrapped>(?:\.token_adapter)?\.base_layer)?\.(?P<parameter>weight|bias)$"
)
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)(\.[^.]+)?(?=\.|$)")
_WRAPPED_TWICE = re.compile(r"\.(original_module|modules_to_save)\.(default\.)?lora_[AB]\.")
_TOWER = re.compile(
    r"((vision|audio)_(tower|model|encoder|embedder|adapter)|visual|embed_(vision|audio)|(multi_modal|mm)_projector|connector)\."
)
_SOUND = re.compile(r"audio_|embed_audio\.")
_WITHOUT_EFFECT = re.compile(
    r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_original)(\.|$)"
    r"|\.(rotary_emb\.inv_freq|embeddings\.(position|token_type)_ids|attn\.(masked_)?bias)$"
    r"|vision_tower\.(.*\.(input|output)_(min|max)|std_bias|std_scale)$"
)


class Stored(NamedTuple):
    key: str
    tensor: Tensor

    def __str__(self) -> str:
        return f"{self.key} {list(self.tensor.shape)}"


Roles = Mapping[str, Stored]
"""One site's tensors by their usual ending, such as lora_A.weight, base_layer.bias or
original_module.weight.
"""


@dataclass(frozen=True)
class Placed:
    roles: Mapping[str, Roles]
    """By site."""
    trained_names: Mapping[str, str]
    """Each site's path in the class that the keys were written for.

    Omits sites which that class lacks.
    """
    doubled: bool
    """The keys have PEFT's prefix twice.

    If PEFT wrapped the model twice, the config's paths have it once.
    """


class SiteFinder:
    """Finds a site by a path that may have more or fewer outer modules than the served class."""

    def __init__(self, base: Base) -> None:
        self._base = base
        self._outer = _OUTER_NAMES | {base.backbone}
        self._unused = tuple(f"{self.inner(name)}." for name in base.unused)
        self._by_inner: defaultdict[str, list[str]] = defaultdict(list)
        self._prefixes = set[str]()
        for name in base.sites:
            inner = self.inner(name)
            self._by_inner[inner].append(name)
            self._prefixes.add(name.removesuffix(inner))

    def inner(self, path: str) -> str:
        parts = path.split(".")
        for index, part in enumerate(parts):
            if part not in self._outer:
                return ".".join(parts[index:])
        return path

    def find(self, path: str) -> str | None:
        if path in self._base.sites:
            return path
        for spelling in spellings(self.inner(path)):
            names = self._by_inner.get(spelling, ())
            if len(names) == 1:
                return names[0]
        return None

    def find_fixed(self, path: str) -> Tensor | None:
        """Return a tensor of the base that belongs to no site, such as a convolution's weight."""
        inner = self.inner(_SPARE_COPY.sub("", path))
        for prefix in self._prefixes:
            tensor = self._base.stored(prefix + inner)
            if tensor is not None:
                return tensor
        return None

    def is_of_tower(self, path: str) -> bool:
        """Whether a path lies in a tower or a projector, served or not."""
        return bool(_TOWER.match(self.inner(path)))

    def is_unused(self, path: str) -> bool:
        return any(f"{name}.".startswith(self._unused) for name in spellings(self.inner(path)))


def place(tensors: Mapping[str, Tensor], base: Base, diagnostics: Diagnostics) -> Placed:
    twice = [key for key in tensors if _WRAPPED_TWICE.search(key)]
    if twice:
        diagnostics.refuse(
            twice[0],
            "PEFT before 0.13 wrapped this head twice, with LoRA and as a module to save, "
            'because target_modules (or "all-linear") took it in. Train with a later PEFT, or '
            "leave the head out of target_modules.",
        )
        raise diagnostics.error()  # whatever else is wrong with the head follows from this
    sites = SiteFinder(base)
    roles: defaultdict[str, dict[str, Stored]] = defaultdict(dict)
    prefixes: Counter[str] = Counter()
    tower_paths: dict[str, str] = {}
    serves_images = any(site.stage != "text" for site in base.sites.values())
    adapters = set()
    for key, tensor in tensors.items():
        if _WITHOUT_EFFECT.search(key):
            continue
        unwrapped = WRAPPER.sub("", key)
        path = unwrapped.removeprefix(PEFT_PREFIX)
        readings = list(_readings(as_module_weight(path)))
        found = next(
            ((site, *reading) for reading in readings if (site := sites.find(reading[0]))), None
        )
        if found is None:
            is_of_tower = sites.is_of_tower(path)
            if is_of_tower and not serves_images:
                diagnostics.warn(
                    key,
                    "left out: it belongs to a tower for images or sound, and only text is served.",
                )
            elif is_of_tower and _SOUND.match(sites.inner(path)):
                diagnostics.warn(
                    key, "left out: it belongs to a tower for sound, which is not served."
                )
            elif sites.is_unused(path):
                diagnostics.warn(
                    key, f"left out: that module has no part in the task {base.task!r}."
                )
            elif not _is_copy(tensor, sites.find_fixed(path)):
                diagnostics.refuse(key, _why_unplaced(path, readings, sites, base))
            continue
        site, module, role, adapter = found
        if not tensor.is_floating_point():
            diagnostics.refuse(
                f"{key} ({tensor.dtype})", "not floating point. Save the adapter unquantized."
            )
            tensor = tensor.float()
        other = roles[site].get(role)
        if other:
            diagnostics.refuse(
                f"{other.key} and {key}",
                "two tensors for one place. Save one adapter in each folder.",
            )
        roles[site][role] = Stored(key, _as_matrix(tensor, base.sites[site], role))

        if unwrapped != key:
            diagnostics.warn(
                key, "repaired: removed the name of a torch.compile, FSDP or checkpointing wrapper."
            )
        if adapter:
            adapters.add(adapter)
            diagnostics.warn(
                key, "repaired: removed the adapter's name, which a raw state dict has."
            )
        # An embedder is trained as the bare backbone, so that prefix is no repair.
        if path == unwrapped or not (
            module == site or (base.task == "embed" and module == sites.inner(site))
        ):
            diagnostics.warn(f"{key} as {site}", "repaired: read under the served model's prefix.")
        if base.sites[site].stage != "text":
            tower_paths[site] = module.replace(PEFT_PREFIX, "")
        elif site.startswith(f"{base.backbone}.") or base.task == "embed":
            prefixes[module.removesuffix(sites.inner(site)).replace(PEFT_PREFIX, "")] += 1
    if len(adapters) > 1:
        diagnostics.refuse(
            ", ".join(sorted(adapters)),
            "several adapters in one file. Save each with save_pretrained.",
        )
    return Placed(
        dict(roles),
        _trained_names(base, sites, prefixes) | _trained_tower_names(base, sites, tower_paths),
        any(PEFT_PREFIX * 2 in key for key in tensors),
    )


def without_wrappers(field: str, value: Any, diagnostics: Diagnostics) -> Any:
    """A field of the config. Its paths have the wrappers' names too if the model was wrapped before
    PEFT saw it.
    """
    if isinstance(value, list):
        return [without_wrappers(field, item, diagnostics) for item in value]
    if isinstance(value, dict):
        return {without_wrappers(field, key, diagnostics): item for key, item in value.items()}
    if isinstance(value, str) and _WRAPPER_IN_PATTERN.search(value):
        diagnostics.warn(
            field,
            "repaired: removed a torch.compile, FSDP or checkpointing wrapper from its paths.",
        )
        return _WRAPPER_IN_PATTERN.sub("", value)
    return value


def _readings(path: str) -> Iterator[tuple[str, str, str | None]]:
    """The module, the role and the adapter's name that a key may stand for."""
    match = _ADAPTER_ENDING.search(path)
    if match:
        attribute = match["attribute"]
        parameter = (match["parameter"] or "") if attribute in ("lora_A", "lora_B") else ""
        if match["parameter"] != ".bias" or parameter:
            yield path[: match.start()], attribute + parameter, match["adapter"]
    elif match := _MODULE_ENDING.search(path):
        module = path[: match.start()]
        parameter = match["parameter"]
        copy = _SPARE_COPY.search(module)
        if copy:
            before = module[: copy.start()]
            after = module[copy.end() :]
            role = f"{copy[1]}.{parameter}"
            yield before + (copy[2] or "") + after, role, None
            if copy[2] and copy[1] == "modules_to_save":
                yield before + after, role, None
        else:
            yield module, f"base_layer.{parameter}" if match["wrapped"] else parameter, None


def _as_matrix(tensor: Tensor, site: Site, role: str) -> Tensor:
    """A convolution over whole patches is a linear layer, and a stack of tables is one table."""
    if site.stored_shape is None or tensor.ndim <= 2:
        return tensor
    if role == "lora_magnitude_vector":
        return tensor.flatten()
    if site.kind == "embedding":
        return tensor.flatten(0, -2)
    return tensor.flatten(1)


def _trained_tower_names(base: Base, sites: SiteFinder, paths: dict[str, str]) -> dict[str, str]:
    """`paths` has the tower's sites that have keys. The others are named after them if possible."""
    prefixes = {path.removesuffix(sites.inner(site)) for site, path in paths.items()}
    if len(prefixes) != 1 or prefixes & set(paths.values()):  # no keys, or a former spelling
        return paths
    [prefix] = prefixes
    tower = [name for name, site in base.sites.items() if site.stage != "text"]
    return {name: prefix + sites.inner(name) for name in tower}


def _trained_names(base: Base, sites: SiteFinder, prefixes: Counter[str]) -> dict[str, str]:
    text = [name for name, site in base.sites.items() if site.stage == "text"]
    if not prefixes:
        return {name: name for name in text}
    [(prefix, _)] = prefixes.most_common(1)
    names = {}
    for name in text:
        if name.startswith(f"{base.backbone}.") or base.task == "embed":
            names[name] = prefix + sites.inner(name)
        elif prefix:
            names[name] = name
    return names


def _is_copy(tensor: Tensor, original: Tensor | None) -> bool:
    """A saved module brings its buffers too, which training leaves as they were."""
    return original is not None and torch.equal(tensor, original.to(tensor.dtype))


def _why_unplaced(path: str, readings: list[tuple], sites: SiteFinder, base: Base) -> str:
    parts = set(path.split("."))
    if parts & {"lora_a", "lora_b"}:
        return "named as torchtune or mlx-lm name tensors. Use the files that they export for PEFT."
    if parts & {"score", "classifier"} and base.task != "classify":
        return (
            f"a classification head, but the base is served to {base.task}. Start it with "
            "--convert classify."
        )
    if "score" in parts and "lm_head" in base.sites:
        return (
            "a classification head, but the base scores by its logits for yes and no. Serve a "
            "plain base to classify."
        )
    names = [path, *(f"{module}.weight" for module, _, _ in readings)]
    if any(sites.find_fixed(name) is not None for name in names):
        return (
            "it changes a convolution, or another of the base's tensors that all adapters share. "
            "Leave it out of training, or merge the adapter and serve that as a base."
        )
    if not readings:
        return (
            "not a tensor of a PEFT LoRA adapter. Was it saved by another method? Save with "
            "PEFT's save_pretrained."
        )
    return (
        f"the served {base.architecture} has no such module, so the adapter was trained on a "
        "different base model. Serve it on that one."
    )
