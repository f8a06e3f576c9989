"""What follows the backbone in an embedder or a classifier, as a sentence-transformers folder
describes it.
"""

import io
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from manylora.errors import ConfigError

Files = Callable[[str], bytes | None]
"""A folder's files by relative path."""

MODES: Mapping[str, str] = MappingProxyType(
    {
        "cls": "pooling_mode_cls_token",
        "max": "pooling_mode_max_tokens",
        "mean": "pooling_mode_mean_tokens",
        "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
        "weightedmean": "pooling_mode_weightedmean_tokens",
        "lasttoken": "pooling_mode_lasttoken",
    }
)
"""Each with its switch in older folders, in the order in which those are joined."""

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = MappingProxyType(
    {
        "Identity": lambda x: x,
        "Tanh": torch.tanh,
        "Sigmoid": torch.sigmoid,
        "ReLU": F.relu,
        "GELU": F.gelu,
        "SiLU": F.silu,
    }
)


class RecipeError(ValueError):
    """The caller knows whose files these are, and so which error to raise."""


class RecipeStep(NamedTuple):
    kind: Literal["dense", "layer_norm", "normalize"]
    name: str = ""
    """Its tensors are NAME.weight, NAME.bias and NAME.residual."""
    activation: str = "Identity"
    bias: bool = False
    residual: Literal["none", "plain", "projected"] = "none"


class LabelTokens(NamedTuple):
    ids: tuple[int, ...]
    """One for each label."""
    against: int | None = None
    """Its logit is taken from theirs."""

    def read(self, logits: Tensor) -> Tensor:
        """Slices, since a list of indices would wait for the device."""
        chosen = torch.stack([logits[:, token] for token in self.ids], 1)
        return chosen if self.against is None else chosen - logits[:, self.against, None]

    def check(self, vocab_size: int) -> None:
        for token in (*self.ids, self.against or 0):
            if type(token) is not int or not 0 <= token < vocab_size:
                raise RecipeError(
                    f"The token to score by is {token!r}; it must be an id below {vocab_size}."
                )


@dataclass(frozen=True, kw_only=True)
class Recipe:
    modes: tuple[str, ...]
    """Their results are joined."""
    include_prompt: bool = True
    steps: tuple[RecipeStep, ...] = ()
    own_tensors: bool = False
    """The steps' tensors are the adapter's, not the base's."""
    dimensions: int = 0
    """Of the embedding that is returned; 0 for a classifier."""
    activation: str | None = None
    """Comes last, unless a request says otherwise: "normalize", "probabilities", "Sigmoid", "Tanh"
    or None.
    """
    multi_label: bool = False
    label_tokens: LabelTokens | None = None
    """The logits come from the vocabulary's head."""
    pad_token_id: int | None = None
    """A decoder's classifier reads the last token that is not this one."""


def folder_files(folder: Path) -> Files:
    return lambda name: (folder / name).read_bytes() if (folder / name).is_file() else None


def describes_embedder(folder: Path) -> bool:
    try:
        return any(kind == "Pooling" for kind, _ in list_modules(folder_files(folder)))
    except RecipeError as error:
        raise ConfigError(f"{folder} cannot be served: {error}") from None


def read_json(files: Files, name: str, kind: type = dict) -> Any:
    """Empty if there is no such file."""
    data = files(name)
    if data is None:
        return kind()
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RecipeError(f"{name} is not valid JSON ({error}). Copy or save it again.") from None
    if not isinstance(value, kind):
        raise RecipeError(
            f"{name} must hold a JSON {'object' if kind is dict else 'list'}. Copy or save it "
            "again."
        )
    return value


def list_modules(files: Files) -> list[tuple[str, str]]:
    """The class and folder of each module after the backbone.

    A class from another package keeps its whole name.
    """
    modules = []
    for module in read_json(files, "modules.json", list):
        kind, path = (
            (module.get("type"), module.get("path")) if isinstance(module, dict) else (None, None)
        )
        if (
            not isinstance(kind, str)
            or not isinstance(path, str)
            or path.startswith("/")
            or ".." in path.split("/")
        ):
            raise RecipeError(
                f"modules.json has {module!r}; each entry needs a type and a path inside the "
                "folder."
            )
        modules.append(
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
        )
    return modules[1:] if modules and modules[0][0] == "Transformer" else modules


def read_embedder(files: Files, width: int) -> tuple[Recipe, dict[str, Tensor]]:
    """For a backbone whose hidden states have that width."""
    modules = [(kind, path) for kind, path in list_modules(files) if kind != "Dropout"]
    if not modules or modules[0][0] != "Pooling":
        found = modules[0][0] if modules else "nothing"
        raise RecipeError(
            f"modules.json has {found} where Pooling must follow the Transformer, so it is no "
            "embedder."
        )
    recipe = _pooling(_module_config(files, modules[0][1]), modules[0][1], width)
    tensors: dict[str, Tensor] = {}
    steps = []
    width = recipe.dimensions
    for kind, path in modules[1:]:
        step, own = _step(files, kind, path, width)
        steps.append(step)
        tensors |= {f"{path}.{name}": tensor for name, tensor in own.items()}
        width = len(own["weight"]) if own else width
    normalized = bool(steps) and steps[-1].kind == "normalize"
    cut = read_json(files, "config_sentence_transformers.json").get("truncate_dim")
    if cut is not None and (not isinstance(cut, int) or cut < 1):
        raise RecipeError(
            f"config_sentence_transformers.json has truncate_dim {cut!r}; it must be 1 or more."
        )
    return replace(
        recipe,
        steps=tuple(steps[: len(steps) - normalized]),
        dimensions=min(width, cut or width),
        activation="normalize" if normalized else None,
    ), tensors


def _module_config(files: Files, path: str, required: bool = True) -> dict[str, Any]:
    if required and files(f"{path}/config.json") is None:
        raise RecipeError(
            f"modules.json lists {path}, but {path}/config.json is missing. Copy the whole folder."
        )
    config = read_json(files, f"{path}/config.json")
    for field in "module_input_name", "module_output_name":
        if config.get(field) not in (None, "sentence_embedding"):
            raise RecipeError(
                f"{path} works on {config[field]!r}; only sentence_embedding is implemented."
            )
    return config


def check_known(config: Mapping[str, Any], path: str, *known: str) -> None:
    for name in config.keys() - {*known, "module_input_name", "module_output_name"}:
        if config[name]:
            raise RecipeError(
                f"{path} sets {name!r:.100}, which is not implemented. Remove it if it has no "
                "effect."
            )


def _pooling(config: Mapping[str, Any], path: str, width: int) -> Recipe:
    widths = "embedding_dimension", "word_embedding_dimension"
    check_known(config, path, "pooling_mode", "include_prompt", *widths, *MODES.values())
    named = config.get(
        "pooling_mode", [mode for mode, switch in MODES.items() if config.get(switch)] or "mean"
    )
    modes = tuple(map(str, named if isinstance(named, list) and named else [named]))
    unknown = [mode for mode in modes if mode not in MODES]
    if unknown:
        raise RecipeError(f"{path} has the pooling mode {unknown[0]!r}. Known: {', '.join(MODES)}.")
    stated = config.get("embedding_dimension", config.get("word_embedding_dimension", width))
    if stated != width:
        raise RecipeError(
            f"{path} pools a width of {stated!r}, but the model's is {width}. Is it for another "
            "base?"
        )
    return Recipe(
        modes=modes,
        include_prompt=bool(config.get("include_prompt", True)),
        dimensions=width * len(modes),
    )


def _step(files: Files, kind: str, path: str, width: int) -> tuple[RecipeStep, dict[str, Tensor]]:
    if kind not in ("Dense", "LayerNorm", "Normalize"):
        raise RecipeError(
            f"modules.json has {kind} after Pooling; only Dense, LayerNorm and Normalize are "
            "implemented."
        )
    config = _module_config(files, path, required=kind != "Normalize")
    dense = "in_features", "out_features", "bias", "activation_function", "use_residual"
    check_known(config, path, *{"Dense": dense, "LayerNorm": ("dimension",)}.get(kind, ()))
    if kind == "Normalize":
        return RecipeStep("normalize"), {}
    if kind == "LayerNorm":
        shapes = {"weight": ("norm.weight", [width]), "bias": ("norm.bias", [width])}
        return RecipeStep("layer_norm", path), _tensors(files, path, shapes)
    outputs: Any = config.get("out_features")
    activation = _torch_class(
        config.get("activation_function", "torch.nn.Tanh"), tuple(ACTIVATIONS), path
    )
    step = RecipeStep("dense", path, activation, bool(config.get("bias", True)))
    shapes = {"weight": ("linear.weight", [outputs, width])}
    if step.bias:
        shapes["bias"] = "linear.bias", [outputs]
    if config.get("use_residual"):
        step = step._replace(residual="plain" if outputs == width else "projected")
    if step.residual == "projected":
        shapes["residual"] = "residual.weight", [outputs, width]
    return step, _tensors(files, path, shapes)


def _tensors(
    files: Files, path: str, shapes: Mapping[str, tuple[str, list[int]]]
) -> dict[str, Tensor]:
    """`shapes` gives each tensor's key in the file and its shape."""
    safe = files(f"{path}/model.safetensors")
    pickled = files(f"{path}/pytorch_model.bin")
    if safe is None and pickled is None:
        raise RecipeError(
            f"{path} has no model.safetensors or pytorch_model.bin. Copy the whole folder."
        )
    try:
        if safe is not None:
            stored = safetensors.torch.load(safe)
        else:
            stored = torch.load(io.BytesIO(pickled or b""), map_location="cpu", weights_only=True)
        found = {key: list(tensor.shape) for key, tensor in stored.items()}
    except Exception as error:  # a damaged pickle raises many kinds
        raise RecipeError(
            f"The weights in {path} cannot be read ({type(error).__name__}). Copy them again."
        ) from None
    if found != dict(shapes.values()):
        raise RecipeError(
            f"{path} holds {found}, but its config and its input imply {dict(shapes.values())}."
        )
    if not all(
        tensor.is_floating_point() and tensor.float().isfinite().all() for tensor in stored.values()
    ):
        raise RecipeError(
            f"The weights in {path} are not all finite floats. Did its training diverge?"
        )
    return {name: stored[key].detach().float() for name, (key, _) in shapes.items()}


def _torch_class(path: Any, known: tuple[str, ...], where: str) -> str:
    """Only ever a name to look up: nothing that a file names is imported."""
    if not (
        isinstance(path, str)
        and path.startswith("torch.")
        and (name := path.rpartition(".")[2]) in known
    ):
        raise RecipeError(
            f"{where} names the activation {path!r}. Implemented: torch.nn's {', '.join(known)}."
        )
    return name


def read_classifier(files: Files, config: Mapping[str, Any], fallback: Recipe) -> Recipe:
    """What becomes of the logits: as sentence-transformers' settings say, else as the problem type
    implies.
    """
    problem = config.get("problem_type")
    nested = config.get("sentence_transformers")
    recipe = fallback
    if problem:
        activation = None if problem == "regression" else "probabilities"
        recipe = replace(
            fallback, activation=activation, multi_label=problem == "multi_label_classification"
        )
    named = (
        read_json(files, "config_sentence_transformers.json").get("activation_fn")
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    if not named:
        return recipe
    name = _torch_class(
        named, ("Identity", "Sigmoid", "Tanh", "Softmax"), "The cross-encoder's config"
    )
    return replace(
        recipe, activation={"Identity": None, "Softmax": "probabilities"}.get(name, name)
    )
