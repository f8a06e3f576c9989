"""From an adapter's files to its packed form."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from manylora.adapters import load_adapter
from manylora.adapters.mix import Part, mix_adapters
from manylora.config.engine import MAX_RANK
from manylora.errors import AdapterError, ConfigError, Detail, ErrorText, Name
from manylora.kernels.table import Layout, Packing, blank_memory
from manylora.models.loading.sitemap import SiteMap
from manylora.protocol import Adapter, AdapterRef
from manylora.runner.adapters.norms import Measure, NormMeter, measure_in_batches
from manylora.sources.identity import changed_while_read, digest_of, reading
from manylora.weights.sites import AdapterWeights, Base

BYTES_PER_THREAD = 8 * 2**20
"""A read gets one more thread for each this many bytes."""

Prepare = Callable[[AdapterWeights], tuple[dict[str, Tensor], Any]]
"""Returns an adapter's tensors that belong to no site, and its settings for the task."""


class PackedAdapter(NamedTuple):
    """An adapter in host memory, laid out as it will be in the arena."""

    adapter: Adapter
    buffer: Tensor
    layout: Layout
    hashes: Mapping[str, str]
    """The hashes of its files, by relative path. A mix has none, nor has what was just hashed."""


class Reader:
    at_once = 2
    """How many reads to run on threads.

    Each takes a core, or competes with the step for the GIL.
    """

    def __init__(
        self,
        base: Base,
        sites: SiteMap,
        dtype: torch.dtype,
        max_bytes: int,
        prepare: Prepare | None,
        meter: NormMeter | None = None,
    ) -> None:
        self._base = base
        self._sites = sites
        self._max_bytes = max_bytes
        self._prepare = prepare
        self.dtype = dtype
        self.measure = meter.measure if meter else None
        self._measured_sites = meter.sites if meter else frozenset[str]()

    def without_device(self) -> "Reader":
        """A copy for another process, which must give `read` its own way to `measure`."""
        reader = copy.copy(self)
        reader.measure = None
        return reader

    @torch.inference_mode()
    def read(
        self,
        ref: AdapterRef,
        threads: int = 1,
        write: Callable[[Packing], Tensor] = Packing.write,
        measure: Measure | None = None,
    ) -> PackedAdapter:
        """Read, check and pack an adapter. A `ref` with no digest gets that of the bytes read.

        `write` runs while the files are still being hashed, so what it wrote counts only if this
        returns.
        """
        base = self._base
        measure = measure or self.measure
        if measure:
            norms = partial(measure_in_batches, measure, self._measured_sites, self.dtype)
            base = replace(base, device_norms=norms)
        with contextlib.ExitStack() as verifying:

            def load(own: AdapterRef) -> tuple[AdapterWeights, Future[dict[str, str]]]:
                read_file = partial(_read_file, threads=threads)
                files, hashing = verifying.enter_context(reading(own, self._max_bytes, read_file))
                try:
                    is_part = bool(ref.parts)
                    weights = load_adapter(files, base, own.name, threads, join=is_part)
                except ConfigError as error:
                    raise AdapterError(
                        ErrorText(
                            "Adapter ",
                            Name(own.name),
                            " needs the base model's own files. ",
                            Detail(str(error)),
                        )
                    ) from None
                return weights, hashing

            if ref.parts:
                parts = [Part(part.name, load(part)[0], weight) for part, weight in ref.parts]
                adapter, packing, layout = self._pack(ref, mix_adapters(ref.name, parts))
                return PackedAdapter(adapter, write(packing), layout, {})
            weights, hashing = load(ref)
            adapter, packing, layout = self._pack(ref, weights)
            buffer = write(packing)
            hashes = hashing.result()
            adapter = replace(adapter, ref=replace(ref, digest=ref.digest or digest_of(hashes)))
            return PackedAdapter(adapter, buffer, layout, hashes)

    def _pack(self, ref: AdapterRef, weights: AdapterWeights) -> tuple[Adapter, Packing, Layout]:
        attachments, settings = self._prepare(weights) if self._prepare else ({}, None)
        self._check_range(ref, weights)
        packing, layout = self._sites.pack(weights.changes, attachments, settings, self.dtype)
        rank = max([layout.rank, *(stage.rank for stage in layout.vision.values())])
        if rank > MAX_RANK:
            raise AdapterError(
                ErrorText(
                    "Adapter ",
                    Name(ref.name),
                    f" has a layer of rank {rank:,}, and a step has room for "
                    f"{MAX_RANK:,}. Merge it into the base with PEFT's merge_and_unload, and "
                    "serve that.",
                )
            )
        adapter = Adapter(
            ref=ref,
            nbytes=packing.nbytes,
            rank=weights.rank,
            targets=tuple(sorted({name.rpartition(".")[2] for name in weights.changes})),
            vocab_size=weights.vocab_size,
            labels=weights.labels,
            dimensions=settings.dimensions if settings else 0,
            invocation=weights.invocation,
            warnings=weights.warnings,
        )
        return adapter, packing, layout

    def _check_range(self, ref: AdapterRef, weights: AdapterWeights) -> None:
        """Refuse an adapter whose values would become infinite in float16."""
        if self.dtype != torch.float16:
            return
        for name, stored in weights.changes.items():
            change = stored.joined()
            if any(map(_exceeds_float16, (change.a, change.b, change.weight, change.rows))):
                raise AdapterError(
                    ErrorText(
                        "Adapter ",
                        Name(ref.name),
                        f" has values beyond float16 in {name}. Serve it with --dtype bfloat16.",
                    )
                )


def _exceeds_float16(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.numel() == 0:
        return False
    return bool(tensor.abs().max() > torch.finfo(torch.float16).max)


def _read_file(path: Path, threads: int) -> bytes:
    """Return a copy of a file. The weights are read by several threads, a share each."""
    if path.name != "adapter_model.safetensors":
        return path.read_bytes()
    size = path.stat().st_size
    if size == 0:
        return b""
    memory = blank_memory(size)
    shares = max(1, min(threads, size // BYTES_PER_THREAD))

    def read(share: int) -> None:
        start = size * share // shares
        stop = size * (share + 1) // shares
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(memoryview(memory)[start:stop]) < stop - start:
                raise changed_while_read(path.parent)

    side_by_side(read, shares)
    return cast(bytes, memory)


def side_by_side(work: Callable[[int], object], count: int) -> None:
    """Do `work` for each number below `count`, all at once."""
    with ThreadPoolExecutor(count, "adapter-copy") as pool:
        others = pool.map(work, range(1, count))
        work(0)
        list(others)
