"""The last step of pooling, which runs on the host: normalising, or a sigmoid or softmax."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import numpy as np

from manylora.models.pooling.recipe import Recipe
from manylora.protocol import Pooling

_SETTINGS = attrgetter("use_activation", "dimensions")


def finish_vectors(
    block: np.ndarray, recipe: Recipe, params: Sequence[Pooling]
) -> list[np.ndarray]:
    """Return one adapter's results. Each run of requests with equal settings is done at once."""
    rows = block.reshape(len(params), -1)
    vectors: list[np.ndarray] = []
    for (use_activation, dimensions), run in groupby(params, _SETTINGS):
        first = len(vectors)
        raw = rows[first : first + len(list(run))]
        width = dimensions or recipe.dimensions or None
        # sentence-transformers cuts to its truncate_dim after normalising. A request's own
        # settings cut first, and so give unit length.
        has_own_settings = use_activation is not None or dimensions is not None
        kept = raw[:, :width] if has_own_settings else raw
        activation = choose_activation(recipe, use_activation)
        with np.errstate(all="ignore"):
            out = _activate(kept, activation, recipe.multi_label)[:, :width]
        out[~np.isfinite(raw).all(1)] = np.nan  # a sigmoid or a cut must not hide an overflow
        vectors.extend(out)
    return vectors


def choose_activation(recipe: Recipe, use_activation: bool | None) -> str | None:
    """Return the name of the activation. None for `use_activation` leaves it to the recipe."""
    if use_activation is None:
        return recipe.activation
    if not use_activation:
        return None
    if recipe.activation:
        return recipe.activation
    return "normalize" if recipe.dimensions else "probabilities"


def _activate(x: np.ndarray, activation: str | None, multi_label: bool) -> np.ndarray:
    if activation is None:
        return x
    if activation == "normalize":
        norms = np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True)
        return (x / np.maximum(norms, 1e-12)).astype(np.float32)
    if activation == "Tanh":
        return np.tanh(x)
    if activation == "Sigmoid" or multi_label or x.shape[1] == 1:
        return 1 / (1 + np.exp(-x))
    odds = np.exp(x - x.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)
