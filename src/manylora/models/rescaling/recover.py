"""Compares a base with its original, as `python -m manylora.models.rescaling.recover FD`.

It runs in a process of its own, since the front end does not import PyTorch.
"""

import contextlib
import os
import pickle
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from torch import Tensor

from manylora.concurrency.processes import portable
from manylora.config.engine import EngineConfig, Scales
from manylora.errors import SourceError
from manylora.kernels.formats import QuantizedMatrix
from manylora.models.loading.spec import read_model_spec
from manylora.models.rescaling import served
from manylora.models.rescaling.block import BlockScales
from manylora.models.rescaling.fit import fit_rows, is_cast_of, spread
from manylora.models.rescaling.original import MismatchError, Original
from manylora.sources.comparisons import Comparison
from manylora.sources.fetch import Fetcher
from manylora.sources.tree import Tree
from manylora.weights.checkpoint import Checkpoint, FileCheckpoint
from manylora.weights.sites import Base, Site

_BLOCK = re.compile(r".*?\.\d+\.")
_DEPTH_FIELDS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "layer_types")
_THREADS = 4
_PROBED_TOKENS = range(256, 320)
"""Common tokens, past the special ones, which any further training moves."""
_MAX_EMBEDDING_ERROR = 0.3
_BEYOND_TRAINING = 0.1
"""Fine-tuning does not spread the scales so far."""


def compare(config: EngineConfig, original: str, token: str | bool | None) -> Comparison:
    fetcher = Fetcher(token=token)
    try:
        return _compare(config, original, fetcher.open(original))
    except SourceError:
        # If the Hub's cache stood in for it, this raises the outage.
        fetcher.open(original, fresh=True)
        raise


def _compare(config: EngineConfig, name: str, tree: Tree) -> Comparison:
    overrides = _without_depth(config.hf_overrides)
    model_spec = read_model_spec(
        replace(config, hf_overrides=overrides, quantization=None, quantize_experts=False)
    )
    tensors = FileCheckpoint(Path(config.model), model_spec.model.rename)
    _, base = model_spec.survey(tensors)
    checkpoint = Checkpoint(tensors, model_spec.quant_config)
    original = Original(tree, model_spec.model.rename)

    blocks: defaultdict[str, list[Site]] = defaultdict(list)
    for site in base.sites.values():
        match = _BLOCK.match(site.name)
        if match:
            blocks[match[0]].append(site)
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    try:
        with checkpoint.many_reads(), ThreadPoolExecutor(_THREADS) as pool:
            for block in pool.map(
                partial(BlockScales, checkpoint=checkpoint, original=original), blocks.values()
            ):
                inputs |= block.inputs
                outputs |= block.outputs
        _check_untouched(base, checkpoint, original)
    except MismatchError as error:
        is_rescaled = any(spread(scales) > _BEYOND_TRAINING for scales in inputs.values())
        return Comparison(original=name, mismatch=str(error), is_rescaled=is_rescaled)
    scales = Scales(inputs=_as_bytes(inputs), outputs=_as_bytes(outputs))
    return Comparison(original=name, scales=scales, is_rescaled=bool(inputs))


def _without_depth(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The result is kept for later starts, so it must cover the layers that this one cuts off."""
    kept = {}
    for name, value in overrides.items():
        if name == "text_config" and isinstance(value, Mapping):
            kept[name] = _without_depth(value)
        elif name not in _DEPTH_FIELDS:
            kept[name] = value
    return kept


def _check_untouched(base: Base, checkpoint: Checkpoint, original: Original) -> None:
    """What rescaling leaves alone tells the original from its relatives, whose matrices are within
    rounding of it.
    """
    for site in base.sites.values():
        if _BLOCK.match(site.name) or site.untrained:
            continue
        name = f"{site.name}.weight"
        is_same = True
        if site.kind == "norm":
            is_same = is_cast_of(base.read(name).float(), original.vector(name, site.outputs))
        elif site.kind == "embedding" and site.resizes:
            is_same = _has_same_embeddings(site, checkpoint, original)
        if not is_same:
            raise MismatchError(f"{name} differs, which rescaling leaves alone")


def _has_same_embeddings(site: Site, checkpoint: Checkpoint, original: Original) -> bool:
    stop = min(_PROBED_TOKENS.stop, site.inputs)
    start = max(0, stop - len(_PROBED_TOKENS))
    matrix = next(served.matrices(checkpoint, site))
    ours = served.rows(matrix, start, stop)
    theirs = original.embeddings(site, start, stop)
    if isinstance(matrix, QuantizedMatrix):
        return fit_rows(ours, theirs, ours.new_ones(1)).error < _MAX_EMBEDDING_ERROR
    return is_cast_of(ours, theirs)


def _as_bytes(scales: Mapping[str, Tensor]) -> dict[str, bytes]:
    return {name: each.numpy().astype("<f4").tobytes() for name, each in scales.items()}


def _serve(connection: Connection) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        connection.send(compare(*pickle.loads(connection.recv_bytes())))
    except Exception as error:
        connection.send(portable(error))


if __name__ == "__main__":
    with contextlib.suppress(OSError):  # the front end has gone
        _serve(Connection(int(sys.argv[1])))
