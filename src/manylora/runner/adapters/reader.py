"""From an adapter's files to its packed form."""

import contextlib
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
from manylora.errors import AdapterError, ConfigError
from manylora.kernels.table import Layout, Packing, blank_memory
from manylora.models.loading.sitemap import SiteMap
from manylora.protocol import Adapter, AdapterRef
from manylora.sources.identity import changed_while_read, digest_of, reading
from manylora.weights.sites import AdapterWeights, Base

BYTES_PER_THREAD = 8 * 2**20

Prepare = Callable[[AdapterWeights], tuple[dict[str, Tensor], Any]]


class Packed(NamedTuple):
    adapter: Adapter
    buffer: Tensor
    layout: Layout
    hashes: Mapping[str, str]
    """Of its files, by relative path. A mix has none."""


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
    ) -> None:
        self._base, self._sites, self._max_bytes, self._prepare = base, sites, max_bytes, prepare
        self.dtype = dtype

    @torch.inference_mode()
    def read(
        self, ref: AdapterRef, threads: int = 1, write: Callable[[Packing], Tensor] = Packing.write
    ) -> Packed:
        """`write` runs while the files are still being hashed: what it wrote counts only if this
        returns.

        A `ref` with no digest gets that of the bytes that were read.
        """
        with contextlib.ExitStack() as verifying:

            def load(own: AdapterRef) -> tuple[AdapterWeights, Future[dict[str, str]]]:
                read_file = partial(_read_file, threads=threads)
                files, hashing = verifying.enter_context(reading(own, self._max_bytes, read_file))
                try:
                    return load_adapter(
                        files, self._base, own.name, threads, join=bool(ref.parts)
                    ), hashing
                except ConfigError as error:
                    raise AdapterError(
                        f"Adapter {own.name!r} needs the base model's own files. {error}"
                    ) from None

            if ref.parts:
                parts = [Part(part.name, load(part)[0], weight) for part, weight in ref.parts]
                adapter, packing, layout = self._pack(ref, mix_adapters(ref.name, parts))
                return Packed(adapter, write(packing), layout, {})
            weights, hashing = load(ref)
            adapter, packing, layout = self._pack(ref, weights)
            buffer, hashes = write(packing), hashing.result()
            return Packed(
                replace(adapter, ref=replace(ref, digest=digest_of(hashes))), buffer, layout, hashes
            )

    def _pack(self, ref: AdapterRef, weights: AdapterWeights) -> tuple[Adapter, Packing, Layout]:
        attachments, settings = self._prepare(weights) if self._prepare else ({}, None)
        self._check_range(ref, weights)
        packing, layout = self._sites.pack(weights.changes, attachments, settings, self.dtype)
        if layout.rank > MAX_RANK:
            raise AdapterError(
                f"Adapter {ref.name!r} has a layer of rank {layout.rank:,}, and a step has room "
                f"for {MAX_RANK:,}. Merge it into the base with PEFT's merge_and_unload, and "
                "serve that."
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
        if self.dtype != torch.float16:
            return
        too_large = [
            name
            for name, stored in weights.changes.items()
            for change in [stored.joined()]
            for tensor in (change.a, change.b, change.weight, change.rows)
            if tensor is not None
            and tensor.numel()
            and tensor.abs().max() > torch.finfo(torch.float16).max
        ]
        if too_large:
            raise AdapterError(
                f"Adapter {ref.name!r} has values beyond float16 in {too_large[0]}. Serve it with "
                "--dtype bfloat16."
            )


def _read_file(path: Path, threads: int) -> bytes:
    if path.name != "adapter_model.safetensors" or not (size := path.stat().st_size):
        return path.read_bytes()
    copy, shares = blank_memory(size), max(1, min(threads, size // BYTES_PER_THREAD))

    def read(share: int) -> None:
        start, stop = size * share // shares, size * (share + 1) // shares
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(memoryview(copy)[start:stop]) < stop - start:
                raise changed_while_read(path.parent)

    side_by_side(read, shares)
    return cast(bytes, copy)


def side_by_side(work: Callable[[int], object], count: int) -> None:
    """Do `work` for each number below `count`, all at once."""
    with ThreadPoolExecutor(count, "adapter-copy") as pool:
        others = pool.map(work, range(1, count))
        work(0)
        list(others)
