"""The model under test, which is a built-in shape or a real one, and adapters that fit it."""

import hashlib
import json
import math
import shutil
import tempfile
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from manylora.bench.pictures import Vision, write_processor
from manylora.bench.shapes import SHAPES
from manylora.bench.workloads import AdapterId
from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.models.loading.spec import ModelSpec, read_model_spec
from manylora.models.loading.towers import with_tower
from manylora.scheduler.plan import Pool

_FOLDER_FORMAT = 1
_STORED_DTYPES = {"float32": ("F32", 4), "bfloat16": ("BF16", 2), "float16": ("F16", 2)}


class Routed(NamedTuple):
    """A model's routed experts, of which a token takes `top` in each layer.

    Sizes are summed over them all.
    """

    experts: int = 1
    top: int = 0
    parameters: int = 0
    sides: int = 0
    """Inputs plus outputs: an adapter's parameters for each unit of rank."""

    def touched(self, tokens: int) -> float:
        """The share of them that so many tokens use, if the routing is even."""
        return 1 - (1 - self.top / self.experts) ** tokens


class Mixers(NamedTuple):
    """Attention layers with one window, or the recurrent layers. Sizes are summed over them."""

    width: int
    """Of the queries; or the values in a state."""
    kept_bytes: int
    """For each token; or for each sequence."""


@dataclass(frozen=True, kw_only=True)
class Subject:
    name: str
    folder: Path
    random_weights: bool
    device: str
    dtype: str
    weight_itemsize: int
    """A CPU keeps a 16-bit base in 16 bits, whatever the dtype."""
    is_fp8: bool = False
    """The layers' matrices take a byte for each value, and a GPU multiplies them twice as fast."""
    task: str
    max_length: int
    vocab_size: int
    layer_parameters: int
    """In the matrices of the layers, which every token passes through."""
    routed: Routed
    head_parameters: int
    mixers: Mapping[Pool, Mixers]
    """By the kind of pool that they keep their state in."""
    targets: Mapping[str, tuple[int, int]]
    """The inputs and outputs of each module that the adapters target."""
    saved: Mapping[str, tuple[int, ...]]
    """The shapes of a classifier's tensors, of which each adapter brings its own."""
    transposed: bool
    adapter_root: Path
    vision: Vision | None = None
    """Set if images are sent to it. The adapters are then on its tower too."""

    @property
    def itemsize(self) -> int:
        return _STORED_DTYPES[self.dtype][1]

    @property
    def layer_itemsize(self) -> int:
        return 1 if self.is_fp8 else self.weight_itemsize

    @cached_property
    def _sides(self) -> int:
        return sum(map(sum, self.targets.values()))

    def adapter_parameters(self, rank: int) -> int:
        return rank * self._sides + sum(map(math.prod, self.saved.values()))

    def adapter_bytes(self, adapters: Collection[AdapterId]) -> int:
        parameters = 0
        for adapter in set(adapters):
            parameters += self.adapter_parameters(adapter.rank)
            if adapter.on_head:
                parameters += adapter.rank * sum(self._head_sides)
            if adapter.dora:  # its scales are in float32
                parameters += 2 * sum(outputs for _, outputs in self.targets.values())
        return parameters * self.itemsize

    def targets_of(self, adapter: AdapterId) -> Mapping[str, tuple[int, int]]:
        if adapter.on_head:
            return {**self.targets, "lm_head": self._head_sides}
        return self.targets

    @property
    def _head_sides(self) -> tuple[int, int]:
        return self.head_parameters // self.vocab_size, self.vocab_size

    def adapter_folder(self, adapter: AdapterId) -> Path:
        return self.adapter_root / adapter.name


def resolve_device(name: str) -> str:
    from manylora.runner.device import choose_device
    from manylora.weights.sharding import Ranks

    return str(choose_device(EngineConfig(model="", device=name), Ranks()))


def write_config(folder: Path, config: Mapping[str, Any]) -> Path:
    """Make the folder of a model that has no weights, for `load_format="dummy"`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def open_subject(
    name: str, scratch: Path, device: str, dtype: str, images: bool = False
) -> Subject:
    import torch

    from manylora.layers import Experts, Router
    from manylora.runner.device import choose_dtype
    from manylora.sources import fetch_model
    from manylora.weights.checkpoint import RandomCheckpoint

    if name in SHAPES:
        folder = write_config(scratch / name, SHAPES[name])
        if "vision_config" in SHAPES[name]:
            write_processor(folder, SHAPES[name])
    elif "/" not in name and not Path(name).exists():
        raise ConfigError(
            f"{name!r} is not a folder, a Hub id or a built-in shape ({', '.join(SHAPES)})."
        )
    else:
        folder = fetch_model(name)
    settings = EngineConfig(model=str(folder), dtype=dtype, load_format="dummy")
    model_spec = read_model_spec(settings)
    if images:
        model_spec = with_tower(model_spec, settings)
    config = model_spec.model.config
    task = model_spec.model.task
    dtype = str(choose_dtype(settings, torch.device(device), config)).removeprefix("torch.")
    sites = list(
        model_spec.survey(RandomCheckpoint(0, torch.device("cpu"), torch.float32))[1].sites.values()
    )

    layers = [site for site in sites if site.kind == "linear" and site.stage == "text"]
    modules = dict(model_spec.model.named_modules())
    short_names = {
        site.name.rpartition(".")[2]
        for site in layers
        if not isinstance(modules.get(site.name), Router)
    }
    classifiers = {site.name.partition(".")[0] for site in sites if site.resizes == "labels"}
    targets = dict[str, tuple[int, int]]()
    saved = dict[str, tuple[int, ...]]()
    for site in sites:
        if site.name.partition(".")[0] in classifiers:
            saved[f"{site.name}.weight"] = site.outputs, site.inputs
            saved |= {f"{site.name}.bias": (site.outputs,)} if site.bias else {}
        elif site.experts:  # one by one, the form that every engine reads
            path, _, part = site.name.rpartition(".")
            targets |= {
                f"{path}.{expert}.{part}": (site.inputs, site.outputs)
                for expert in range(site.experts)
            }
        elif site.stage != "text":
            if site.kind == "linear" and site.is_linear_module:
                targets[site.name] = site.inputs, site.outputs
        elif site.name.rpartition(".")[2] in short_names:
            targets[site.name] = site.inputs, site.outputs
    routed = Routed()
    stack = next((module for module in modules.values() if isinstance(module, Experts)), None)
    if stack:
        parameters = sum(site.experts * site.inputs * site.outputs for site in sites)
        sides = sum(site.experts * (site.inputs + site.outputs) for site in sites)
        routed = Routed(stack.count, stack.top, parameters, sides)
    weight_itemsize = _STORED_DTYPES[dtype][1]
    if device == "cpu" and model_spec.config.dtype in (torch.bfloat16, torch.float16):
        weight_itemsize = 2
    stored_form = getattr(model_spec.config, "quantization_config", None) or {}
    fingerprint = hashlib.sha256(
        repr((_FOLDER_FORMAT, targets, saved, dtype)).encode()
    ).hexdigest()[:12]
    return Subject(
        name=name,
        folder=folder,
        random_weights=name in SHAPES,
        device=device,
        dtype=dtype,
        weight_itemsize=weight_itemsize,
        is_fp8=stored_form.get("quant_method") == "fp8" and device != "cpu",
        task=task,
        max_length=model_spec.max_model_len,
        vocab_size=config.vocab_size,
        layer_parameters=sum(site.inputs * site.outputs for site in layers),
        routed=routed,
        head_parameters=sum(site.inputs * site.outputs for site in sites if site.kind == "head"),
        mixers=_mixers(model_spec.model, _STORED_DTYPES[dtype][1]),
        targets=targets,
        saved=saved,
        transposed=any(site.transposed for site in layers),
        adapter_root=scratch / f"adapters-{fingerprint}",
        vision=_vision(model_spec),
    )


def _vision(model_spec: ModelSpec) -> Vision | None:
    """Only a Qwen's prompts can be made without its tokenizer, so other towers count as none."""
    from manylora.layers import Attention

    tower = model_spec.tower
    if tower is None or not tower.grid_merge:
        return None
    parameters = {"tower": 0, "projector": 0}
    attention_width = 0
    for layer, sites in tower.layers_and_sites():
        if isinstance(layer, Attention):
            attention_width += layer.heads.query.whole
        for site in sites:
            if site.kind == "linear":
                parameters[site.stage] += site.inputs * site.outputs
    config = tower.config
    return Vision(
        cell=config.vision_config.patch_size * tower.grid_merge,
        placeholder=(
            config.vision_start_token_id,
            config.image_token_id,
            config.vision_end_token_id,
        ),
        patches_per_token=tower.patches_per_feature,
        patch_parameters=parameters["tower"],
        token_parameters=parameters["projector"],
        attention_width=attention_width,
    )


def _mixers(model: Any, itemsize: int) -> dict[Pool, Mixers]:
    from manylora.layers.mixer import Mixer

    sums: dict[Pool, Mixers] = {}
    for layer in model.modules():
        if not isinstance(layer, Mixer):
            continue
        size = layer.size(itemsize)
        kind = Pool(0, size.window, size.recurrent)
        kept_bytes = size.kept_bytes if model.task == "generate" else 0
        before = sums.get(kind, Mixers(0, 0))
        sums[kind] = Mixers(before.width + size.width, before.kept_bytes + kept_bytes)
    return sums


def write_adapters(subject: Subject, adapters: Collection[AdapterId]) -> int:
    """Write those that are not there yet as PEFT folders, each with its own random values.

    Returns how many.
    """
    missing = [adapter for adapter in set(adapters) if not subject.adapter_folder(adapter).exists()]
    subject.adapter_root.mkdir(parents=True, exist_ok=True)
    needed = subject.adapter_bytes(missing)
    free = shutil.disk_usage(subject.adapter_root).free
    if needed > free:
        raise ConfigError(
            f"The adapters need {needed / 2**30:.1f} GiB, and {subject.adapter_root} has "
            f"{free / 2**30:.1f} GiB free. Name another --scratch folder, or fewer workloads."
        )
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda adapter: _write_adapter(subject, adapter), missing))
    return len(missing)


def _target_name(path: str) -> str:
    """Its last name, unless that would also name the convolution of Qwen's tower."""
    return "attn.proj" if path.endswith(".attn.proj") else path.rpartition(".")[2]


def _write_adapter(subject: Subject, adapter: AdapterId) -> None:
    import torch

    shapes = dict(subject.saved)
    targets = subject.targets_of(adapter)
    for name, (inputs, outputs) in targets.items():
        shapes |= {
            f"{name}.lora_A.weight": (adapter.rank, inputs),
            f"{name}.lora_B.weight": (outputs, adapter.rank),
        }
        if adapter.dora:
            shapes[f"{name}.lora_magnitude_vector"] = (outputs,)
    # The file is laid out here, so that its contents are one draw and one write, and neither holds
    # the GIL.
    header = {}
    end = 0
    for name, shape in shapes.items():
        start = end
        end = end + math.prod(shape) * subject.itemsize
        entry = {
            "dtype": _STORED_DTYPES[subject.dtype][0],
            "shape": shape,
            "data_offsets": (start, end),
        }
        header[f"base_model.model.{name}"] = entry
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    generator = torch.Generator(subject.device).manual_seed(zlib.crc32(adapter.name.encode()))
    values = torch.empty(
        end // subject.itemsize, dtype=getattr(torch, subject.dtype), device=subject.device
    )
    values = values.normal_(0, 0.01, generator=generator).cpu()
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if subject.saved else "CAUSAL_LM",
        "r": adapter.rank,
        "lora_alpha": adapter.rank,
        "bias": "none",
        "use_dora": adapter.dora,
        "fan_in_fan_out": subject.transposed,
        "target_modules": sorted(set(map(_target_name, targets))),
        "modules_to_save": sorted({name.partition(".")[0] for name in subject.saved}) or None,
    }
    with tempfile.TemporaryDirectory(dir=subject.adapter_root, prefix=".") as holder:
        draft = Path(holder, adapter.name)
        draft.mkdir()
        (draft / "adapter_config.json").write_text(json.dumps(config, indent=2))
        with open(draft / "adapter_model.safetensors", "wb") as file:
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            file.write(values.view(torch.uint8).numpy().data)
        draft.rename(subject.adapter_folder(adapter))
