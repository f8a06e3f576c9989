"""A quantized matrix, unpacked.

Every checkpoint format is read into this form, cut for a rank, and packed anew.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["e4m3", "int8", "int4", "nf4", "fp4", "e2m1"]

_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
TABLES: Mapping[str, tuple[float, ...]] = MappingProxyType(
    {
        "nf4": _NF4,
        "fp4": tuple(
            sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)
        ),
        "e2m1": tuple(
            sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)
        ),
    }
)
"""What the codes of these kinds stand for. "fp4" is bitsandbytes', and "e2m1" that of MXFP4 and
NVFP4.
"""


@dataclass(frozen=True)
class QuantizedMatrix:
    """W[n, k] = (the value of codes[n, k] - zeros[n, g]) * scales[n, g], where g = groups[k]."""

    kind: Kind
    codes: Tensor
    """[outputs, inputs], one in each uint8. Integers are unsigned."""
    scales: Tensor
    """[outputs, groups], float32."""
    groups: Tensor
    """[inputs], on the CPU. In any order."""
    zeros: Tensor | None = None
    """[outputs, groups], uint8. Integers have them, and nothing else does."""
    rounds_inputs: bool = False
    """The checkpoint is meant for FP8 activations, too."""
    row_scales: Tensor | None = None
    """[outputs]: NVFP4's global scale. `scales` include it, and are e4m3 values without it."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def values(self) -> Tensor:
        """Float32."""
        groups = self.groups.to(self.codes.device)
        if self.zeros is not None:
            values = self.codes.float().sub_(self.zeros.index_select(1, groups))
        elif self.kind == "e4m3":
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = torch.tensor(TABLES[self.kind], device=self.codes.device)[self.codes.int()]
        return values.mul_(self.scales.index_select(1, groups))

    def rows(self, index: Tensor) -> "QuantizedMatrix":
        """Those outputs, with zeros where the index is -1."""
        real = (index >= 0).to(self.codes.device)
        index = index.clamp(min=0).to(self.codes.device)
        zeros = None if self.zeros is None else self.zeros[index]
        return replace(
            self,
            codes=self.codes[index],
            scales=self.scales[index] * real[:, None],
            zeros=zeros,
            row_scales=None if self.row_scales is None else self.row_scales[index],
        )

    def columns(self, index: Tensor) -> "QuantizedMatrix":
        """Those inputs, with zeros where the index is -1. Such a column joins the group of the one
        before it.
        """
        device = self.codes.device
        real = index >= 0
        source = index[(torch.arange(len(index)) * real).cummax(0).values].clamp(min=0)
        used, groups = (
            each.contiguous() for each in self.groups[source].unique(return_inverse=True)
        )
        codes = self.codes.index_select(1, source.to(device))
        used = used.to(device)
        zeros = None if self.zeros is None else self.zeros.index_select(1, used)
        blanks = (~real).to(device)
        if zeros is not None:
            codes[:, blanks] = zeros[:, groups[~real].to(device)]
        else:
            codes[:, blanks] = TABLES[self.kind].index(0) if self.kind in TABLES else 0
        return replace(
            self, codes=codes, scales=self.scales.index_select(1, used), groups=groups, zeros=zeros
        )

    def is_like(self, other: "QuantizedMatrix") -> bool:
        """The two can be one matrix."""
        same_kind = (self.kind, self.rounds_inputs) == (other.kind, other.rounds_inputs)
        return (
            same_kind
            and self.scales.shape[1] == other.scales.shape[1]
            and torch.equal(self.groups, other.groups)
        )

    @staticmethod
    def join(parts: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """Parts that are alike, one above the other."""
        zeros = [part.zeros for part in parts if part.zeros is not None]
        codes = torch.cat([part.codes for part in parts])
        scales = torch.cat([part.scales for part in parts])
        row_scales = [part.row_scales for part in parts if part.row_scales is not None]
        return replace(
            parts[0],
            codes=codes,
            scales=scales,
            zeros=torch.cat(zeros) if zeros else None,
            row_scales=torch.cat(row_scales) if len(row_scales) == len(parts) else None,
        )


Matrix = Tensor | QuantizedMatrix


def nibbles(packed: Tensor, high_first: bool = False) -> Tensor:
    """Two codes from each byte, along the last dimension."""
    halves = [packed & 15, packed >> 4]
    return torch.stack(halves[::-1] if high_first else halves, -1).flatten(-2)


def e2m1_blocks(packed: Tensor, exponents: Tensor) -> QuantizedMatrix:
    """MXFP4: uint8 [outputs, inputs / 2], and a power of two for every 32 inputs, biased by 127."""
    codes = nibbles(packed)
    return QuantizedMatrix(
        "e2m1", codes, torch.exp2(exponents.float() - 127), torch.arange(codes.shape[1]) // 32
    )
