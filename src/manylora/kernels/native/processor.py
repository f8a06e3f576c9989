"""The processor that kernels are compiled for."""

from typing import NamedTuple


class Processor(NamedTuple):
    triple: str
    name: str
    features: str
    """As LLVM lists them, such as "+avx2,-avx512f"."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def lanes(self) -> int:
        """The float32 values in a vector."""
        if self.has("avx512f"):
            return 16
        if self.has("avx2"):
            return 8
        return 4

    @property
    def accumulators(self) -> int:
        """The vector registers that may hold sums. A quarter are left for the operands."""
        if self.is_x86 and not self.has("avx512f"):
            return 12
        return 24

    @property
    def has_float16(self) -> bool:
        return self.has("f16c") or not self.is_x86
