"""From an adapter's files to its packed form."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from manylora.adapters import load_adapter
from manylora.adapters.mix import Part, mix_adapters
from manylora.adapters.sites import AdapterWeights, Base
from manylora.config import MAX_RANK
from manylora.errors import AdapterError, ConfigError
from manylora.kernels.table import Layout, blank_memory, in_shares
from manylora.layers.sitemap import SiteMap
from manylora.protocol import Adapter, AdapterRef
from manylora.sources.identity import reading

Prepare = Callable[[AdapterWeights], tuple[dict[str, Tensor], Any]]


class Packed(NamedTuple):
    adapter: Adapter
    buffer: Tensor
    layout: Layout


class Reader:
    threads = 1
    """For copying one large adapter. Beside a CPU's steps, no core is spare."""

    def __init__(self, base: Base, sites: SiteMap, dtype: torch.dtype, max_bytes: int, prepare: Prepare | None) -> None:
        self._base, self._sites, self._dtype, self._max_bytes, self._prepare = base, sites, dtype, max_bytes, prepare

    @torch.inference_mode()
    def read(self, ref: AdapterRef) -> Packed:
        with contextlib.ExitStack() as verifying:
            if not ref.parts:
                return self._pack(ref, self._load(ref, verifying))
            parts = [Part(part.name, self._load(part, verifying), weight) for part, weight in ref.parts]
            return self._pack(ref, mix_adapters(ref.name, parts))

    def _load(self, ref: AdapterRef, verifying: contextlib.ExitStack) -> AdapterWeights:
        files = verifying.enter_context(reading(ref, self._max_bytes, self._read_file))
        try:
            return load_adapter(files, self._base, ref.name, self.threads)
        except ConfigError as error:
            raise AdapterError(f"Adapter {ref.name!r} needs the base model's own files. {error}") from None

    def _read_file(self, path: Path) -> bytes:
        if path.name != "adapter_model.safetensors" or not (size := path.stat().st_size):
            return path.read_bytes()
        copy = blank_memory(size)

        def read(share: slice) -> None:
            with path.open("rb") as file:
                file.seek(share.start)
                file.readinto(memoryview(copy)[share])

        in_shares(read, size, size, self.threads)
        return cast(bytes, copy)

    def _pack(self, ref: AdapterRef, weights: AdapterWeights) -> Packed:
        attachments, settings = self._prepare(weights) if self._prepare else ({}, None)
        self._check_range(ref, weights)
        buffer, layout = self._sites.pack(weights.changes, attachments, settings, self._dtype, self.threads)
        if layout.rank > MAX_RANK:
            raise AdapterError(
                f"Adapter {ref.name!r} has a layer of rank {layout.rank:,}, and a step has room for {MAX_RANK:,}. "
                "Merge it into the base with PEFT's merge_and_unload, and serve that."
            )
        adapter = Adapter(
            ref=ref,
            nbytes=buffer.nbytes,
            rank=weights.rank,
            targets=tuple(sorted({name.rpartition(".")[2] for name in weights.changes})),
            vocab_size=weights.vocab_size,
            labels=weights.labels,
            dimensions=settings.dimensions if settings else 0,
            invocation=weights.invocation,
            warnings=weights.warnings,
        )
        return Packed(adapter, buffer, layout)

    def _check_range(self, ref: AdapterRef, weights: AdapterWeights) -> None:
        if self._dtype != torch.float16:
            return
        too_large = [
            name
            for name, change in weights.changes.items()
            for tensor in (change.a, change.b, change.weight, change.rows)
            if tensor is not None and tensor.numel() and tensor.abs().max() > torch.finfo(torch.float16).max
        ]
        if too_large:
            raise AdapterError(
                f"Adapter {ref.name!r} has values beyond float16 in {too_large[0]}. Serve it with --dtype bfloat16."
            )
