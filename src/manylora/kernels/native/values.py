"""The numbers and pointers of a kernel that is being written. Their operators emit instructions.

A number is a float32 or an integer, and a scalar or a vector. Scalars and Python's numbers are
spread over the lanes of a vector that they meet.
"""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from llvmlite import ir

from manylora.errors import ConfigError
from manylora.kernels.native.processor import Processor

Number: TypeAlias = "Value | int | float"

F32 = ir.FloatType()
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
_STORED = MappingProxyType(
    {
        torch.float32: F32,
        torch.bfloat16: I16,
        torch.float16: I16,
        torch.float8_e4m3fn: ir.IntType(8),
        torch.int8: ir.IntType(8),
        torch.uint8: ir.IntType(8),
        torch.int32: I32,
        torch.int64: I64,
    }
)


class Emitter(ir.IRBuilder):
    """llvmlite's builder, for one processor."""

    def __init__(self, block: ir.Block, processor: Processor) -> None:
        super().__init__(block)
        self.processor = processor

    def invoke_named(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        """Call an intrinsic or an outside function."""
        if name not in self.module.globals:
            signature = ir.FunctionType(result, [operand.type for operand in operands])
            ir.Function(self.module, signature, name)
        return self.call(self.module.globals[name], operands)

    def on_stack(self, kind: ir.Type) -> ir.Value:
        with self.goto_entry_block():
            slot = self.alloca(kind)
        slot.align = 64
        slot.type = ir.PointerType()
        return slot


def element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def shaped_as(kind: ir.Type, scalar: ir.Type) -> ir.Type:
    return ir.VectorType(scalar, kind.count) if isinstance(kind, ir.VectorType) else scalar


def suffix(kind: ir.Type) -> str:
    """Return the type as the name of an intrinsic spells it."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def _arithmetic(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: "Value", other: Number) -> "Value":
        operands = self.with_other(other)
        if reflected:
            operands.reverse()
        if element(operands[0].type) == F32:
            # "contract" lets a product and a sum become one instruction.
            return self.new(getattr(self.emitter, on_floats)(*operands, flags=["contract"]))
        return self.new(getattr(self.emitter, on_integers)(*operands))

    return apply


def _comparison(sign: str) -> Callable[..., Any]:
    def apply(self: "Value", other: Number) -> "Value":
        left, right = self.with_other(other)
        if element(left.type) == F32:
            return self.new(self.emitter.fcmp_ordered(sign, left, right))
        return self.new(self.emitter.icmp_signed(sign, left, right))

    return apply


class Value:
    def __init__(self, emitter: Emitter, result: ir.Value) -> None:
        self.emitter = emitter
        self._result = result
        self.type = result.type

    @property
    def ir(self) -> Any:
        return self._result

    def new(self, result: Any) -> "Value":
        return Value(self.emitter, result)

    def like(self, number: Number) -> "Value":
        """Return the number in this value's type."""
        kind = self.type
        if not isinstance(number, Value):
            return self.new(kind(number))
        if number.type == kind:
            return number
        scalar = number.ir
        if number.type == I64:
            scalar = self.emitter.trunc(scalar, element(kind))
        first = self.emitter.insert_element(kind(None), scalar, I32(0))
        return self.new(self.emitter.shuffle_vector(first, first, shaped_as(kind, I32)(None)))

    def with_other(self, other: Number) -> list[Any]:
        """Return both operands, in one type."""
        if isinstance(other, Value) and isinstance(other.type, ir.VectorType):
            return [other.like(self).ir, other.ir]
        return [self.ir, self.like(other).ir]

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", reflected=True)
    __truediv__ = _arithmetic("fdiv", "")
    __rtruediv__ = _arithmetic("fdiv", "", reflected=True)
    __floordiv__ = _arithmetic("", "udiv")  # of counts, which are never negative
    __mod__ = _arithmetic("", "urem")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("This value is known only when the kernel runs. Use `Builder.when`.")

    def choose(self, if_true: Number, if_false: Number) -> "Value":
        """Select by this condition, lane by lane. One of the two must be a `Value`."""
        if isinstance(if_true, Value):
            first, second = if_true.with_other(if_false)
        else:
            assert isinstance(if_false, Value)
            second, first = if_false.with_other(if_true)
        return self.new(self.emitter.select(self.ir, first, second))

    def at_most(self, limit: Number) -> "Value":
        """Return the smaller of the two. A NaN in this value stays."""
        return (self > limit).choose(limit, self)

    def at_least(self, limit: Number) -> "Value":
        return (self < limit).choose(limit, self)

    def ceil_div(self, divisor: Number) -> "Value":
        return (self + divisor - 1) // divisor

    def to_float(self) -> "Value":
        return self.new(self.emitter.sitofp(self.ir, shaped_as(self.type, F32)))

    def cast(self, instruction: str, scalar: Any) -> "Value":
        return self.new(getattr(self.emitter, instruction)(self.ir, shaped_as(self.type, scalar)))

    def bits(self) -> "Value":
        return self.cast("bitcast", I32)

    def from_bits(self) -> "Value":
        return self.cast("bitcast", F32)

    def sqrt(self) -> "Value":
        name = f"llvm.sqrt.{suffix(self.type)}"
        return self.new(self.emitter.invoke_named(name, self.type, self.ir))

    def sum(self) -> "Value":
        return self._across_lanes(Value.__add__)

    def max(self) -> "Value":
        return self._across_lanes(Value.at_least)

    def _across_lanes(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        value = self
        while value.type.count > 1:
            half = value.type.count // 2
            value = combine(value._part(0, half), value._part(half, half))
        return self.new(self.emitter.extract_element(value.ir, I32(0)))

    def _part(self, first: int, count: int) -> "Value":
        lanes = ir.VectorType(I32, count)(list(range(first, first + count)))
        return self.new(self.emitter.shuffle_vector(self.ir, self.ir, lanes))


class Variable(Value):
    """A value that a loop or a branch may change."""

    def __init__(self, initial: Value) -> None:
        super().__init__(initial.emitter, initial.ir)
        self._slot = self.emitter.on_stack(initial.type)
        self.set(initial)

    @property
    def ir(self) -> Any:
        return self.emitter.load(self._slot, typ=self.type)

    def set(self, number: Number) -> None:
        self.emitter.store(self.like(number).ir, self._slot)

    def __iadd__(self, number: Number) -> Self:  # type: ignore[misc]
        self.set(self + number)
        return self


class Lanes(NamedTuple):
    """An index for a whole vector. Lanes outside the `mask` read as zero, and are not written."""

    start: Number
    mask: Value | None = None


class Pointer:
    """An array of one dtype. Floats are read as float32, and rounded as they are written."""

    def __init__(self, emitter: Emitter, address: Any, dtype: torch.dtype) -> None:
        self.emitter = emitter
        self.address = address
        self.dtype = dtype

    def __add__(self, count: Number) -> "Pointer":
        offset = count.ir if isinstance(count, Value) else I64(count)
        address = self.emitter.gep(self.address, [offset], source_etype=_STORED[self.dtype])
        return Pointer(self.emitter, address, self.dtype)

    def view(self, dtype: torch.dtype) -> "Pointer":
        return Pointer(self.emitter, self.address, dtype)

    def __getitem__(self, index: "Number | Lanes") -> Value:
        emitter = self.emitter
        kind, address, mask = self._locate(index)
        if mask is None:
            stored = emitter.load(address, typ=kind, align=1)
        else:
            name = f"llvm.masked.load.{suffix(kind)}.p0"
            stored = emitter.invoke_named(name, kind, address, I32(1), mask.ir, kind(None))
        value = Value(emitter, stored)
        if self.dtype.is_floating_point:
            return _to_float32(value, self.dtype)
        widen = "sext" if self.dtype.is_signed else "zext"
        return value.cast(widen, I32 if isinstance(index, Lanes) else I64)

    def __setitem__(self, index: "Number | Lanes", number: Number) -> None:
        emitter = self.emitter
        kind, address, mask = self._locate(index)
        if self.dtype.is_floating_point:
            value = Value(emitter, shaped_as(kind, F32)(None)).like(number)
            stored = _from_float32(value, self.dtype).ir
        else:
            assert isinstance(number, Value)
            stored = number.cast("trunc", element(kind)).ir
        if mask is None:
            emitter.store(stored, address, align=1)
        else:
            name = f"llvm.masked.store.{suffix(kind)}.p0"
            emitter.invoke_named(name, ir.VoidType(), stored, address, I32(1), mask.ir)

    def prefetch(self) -> None:
        """Ask for this line in the second-level cache. Any address is harmless."""
        read, second_level, data = map(I32, (0, 2, 1))
        self.emitter.invoke_named(
            "llvm.prefetch.p0", ir.VoidType(), self.address, read, second_level, data
        )

    def _locate(self, index: "Number | Lanes") -> tuple[Any, Any, Value | None]:
        kind = _STORED[self.dtype]
        if not isinstance(index, Lanes):
            return kind, (self + index).address, None
        vector = ir.VectorType(kind, self.emitter.processor.lanes)
        return vector, (self + index.start).address, index.mask


def _to_float32(stored: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float32:
        return stored
    if dtype == torch.bfloat16:
        return (stored.cast("zext", I32) << 16).from_bits()
    if dtype == torch.float8_e4m3fn:
        # As float16, whose exponent has one more bit and so a bias that is larger by 8.
        half = (stored.cast("sext", I16) << 7) & ~0x4000
        half |= (half + 0x80) & 0x4000  # only NaN, whose bits are all set, carries this far
        return _to_float32(half, torch.float16) * 2.0**8
    if stored.emitter.processor.has_float16:
        return stored.cast("bitcast", ir.HalfType()).cast("fpext", F32)
    bits = (stored.cast("sext", I32) << 13) & ~0x70000000
    is_finite = (bits & 0x0F800000) < 0x0F800000
    return is_finite.choose(bits.from_bits() * 2.0**112, (bits | 0x70000000).from_bits())


def _from_float32(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float32:
        return value
    if dtype == torch.bfloat16:
        bits = value.bits()
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return value.equals(value).choose(nearest_even, 0x7FC0).cast("trunc", I16)
    if dtype == torch.float8_e4m3fn:
        return _to_e4m3(value)
    assert dtype == torch.float16
    if not value.emitter.processor.has_float16:
        raise ConfigError("This processor has no float16 instructions. Use --dtype float32.")
    return value.cast("fptrunc", ir.HalfType()).cast("bitcast", I16)


def _to_e4m3(value: Value) -> Value:
    """Round to the nearest code, and saturate."""
    size = (value.bits() & 0x7FFFFFFF).from_bits().at_most(448.0)
    bits = size.bits()
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 2.0**14).bits() & 0xF  # that sum counts in steps of the least code
    code = size.equals(size).choose((size < 2.0**-6).choose(subnormal, normal), 0x7F)
    return (code | ((value.bits() >> 24) & 0x80)).cast("trunc", ir.IntType(8))
