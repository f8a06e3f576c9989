"""A kernel's control flow.

Python runs the body of `for ... in b.range(...)` once, and the compiled kernel repeats it. Python's
own loops and conditions unroll and specialise the code.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from llvmlite import ir

from manylora.kernels.native.processor import Processor
from manylora.kernels.native.record import COUNTERS, Constant, Signature
from manylora.kernels.native.values import (
    F32,
    I32,
    I64,
    Emitter,
    Lanes,
    Number,
    Pointer,
    Value,
    Variable,
)

ENTRY_POINT = "kernel"
BARRIER = "manylora_barrier"


def write_module(body: Callable[..., None], signature: Signature, processor: Processor) -> str:
    """Return the LLVM IR of a function that takes the address of a call's record."""
    module = ir.Module()
    module.triple = processor.triple
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), ENTRY_POINT)
    function.attributes.add("nounwind")
    emitter = Emitter(function.append_basic_block(), processor)
    start = function.append_basic_block()
    emitter.branch(start)  # the entry block is kept for stack slots
    emitter.position_at_end(start)

    call = Pointer(emitter, function.args[0], torch.int64)
    builder = Builder(emitter, threads=call[COUNTERS], counters=call)
    body(builder, **_read_fields(call + (COUNTERS + 1), signature))
    emitter.ret_void()
    return str(module)


def _read_fields(record: Pointer, signature: Signature) -> dict[str, Any]:
    emitter = record.emitter
    fields: dict[str, Any] = {}
    for index, (name, kind) in enumerate(zip(signature.names, signature.kinds, strict=True)):
        word = record[index]
        address = emitter.inttoptr(word.ir, ir.PointerType())
        if kind is int:
            fields[name] = word
        elif kind is float:
            fields[name] = word.cast("bitcast", ir.DoubleType()).cast("fptrunc", F32)
        elif isinstance(kind, torch.dtype):
            fields[name] = Pointer(emitter, address, kind)
        elif isinstance(kind, Signature):
            inner = Pointer(emitter, address, torch.int64)
            fields[name] = SimpleNamespace(**_read_fields(inner, kind))
        elif kind is None or isinstance(kind, bool | str | Constant):
            fields[name] = kind
        else:
            raise TypeError(f"A kernel cannot take {name}, which is a {type(kind).__name__}.")
    return fields


class Builder:
    def __init__(self, emitter: Emitter, threads: Value, counters: Pointer) -> None:
        self._emitter = emitter
        self._threads = threads
        self._counters = [counters + index for index in range(COUNTERS)]
        self.processor = emitter.processor
        self.lanes = emitter.processor.lanes

    def integer(self, number: Number) -> Value:
        return self._threads.like(number)

    def vector(self, number: Number) -> Value:
        """Return a float32 in every lane."""
        return Value(self._emitter, ir.VectorType(F32, self.lanes)(None)).like(number)

    def lane_numbers(self) -> Value:
        return Value(self._emitter, ir.VectorType(I32, self.lanes)(list(range(self.lanes))))

    def variable(self, initial: Value) -> Variable:
        return Variable(initial)

    def accumulator(self) -> Variable:
        return Variable(self.vector(0.0))

    def scratch(self, count: int, dtype: torch.dtype = torch.float32) -> Pointer:
        """Return an array on the thread's stack."""
        slot = self._emitter.on_stack(ir.ArrayType(ir.IntType(8), count * dtype.itemsize))
        return Pointer(self._emitter, slot, dtype)

    def when(self, condition: Value) -> contextlib.AbstractContextManager[Any]:
        return self._emitter.if_then(condition.ir)

    def range(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        index = Variable(self.integer(start))
        with self._while(lambda: index < stop):
            yield index.new(index.ir)
            index += step

    def at(self, start: Number) -> Lanes:
        """Return the index of the whole vector that starts there."""
        return Lanes(start)

    def up_to(self, start: Number, stop: Number) -> Lanes:
        """Return the index of the vector that starts there, without the lanes from `stop` on."""
        return Lanes(start, self.lane_numbers() < self.integer(stop) - start)

    def vectors(self, count: Any) -> Iterator[Lanes]:
        """Loop over `count` elements. The body is written again for a last, partial vector."""
        whole = count - count % self.lanes
        for start in self.range(0, whole, self.lanes):
            yield Lanes(start)
        if isinstance(count, int) and whole == count:
            return
        with self.when(self.integer(whole) < count):
            yield self.up_to(whole, count)

    def strips(self, count: Number, width: int) -> Iterator[list[Lanes]]:
        """Loop over `count` elements, `width` vectors at a time, and then one at a time."""
        step = width * self.lanes
        whole = self.integer(count) // step * step
        for start in self.range(0, whole, step):
            yield [Lanes(start + offset) for offset in range(0, step, self.lanes)]
        for start in self.range(whole, count, self.lanes):
            yield [self.up_to(start, count)]

    def tiles(self, count: Number, heights: Sequence[int]) -> Iterator[list[Value]]:
        """Loop over `count` rows in tiles, each of the first of the heights that still fits."""
        done = Variable(self.integer(0))
        for height in heights:
            for first in self.range(done, self.integer(count) - (height - 1), height):
                yield [first + row for row in range(height)]
                done.set(first + height)

    def tasks(self, count: Number) -> Iterator[Value]:
        """Share a loop among the threads.

        Each takes a run of tasks, and shorter ones towards the end, so that all finish together.
        """
        emitter = self._emitter
        counter = self._counters.pop().address
        total = self.integer(count)
        taken = Variable(self.integer(0))
        with self._while(lambda: taken < total):
            seen = total.new(emitter.load_atomic(counter, "monotonic", 8, typ=I64))
            length = ((total - seen).at_least(0) // (2 * self._threads)).at_least(1)
            first = total.new(emitter.atomic_rmw("add", counter, length.ir, "monotonic"))
            taken.set(first + length)
            yield from self.range(first, taken.at_most(total))

    def barrier(self) -> None:
        """Wait until every thread has come this far."""
        with self.when(self._threads > 1):
            self._emitter.invoke_named(BARRIER, ir.VoidType())

    def look_up(self, table: Sequence[float], codes: Value) -> Value:
        """Return the entries of a table of 16, by the lowest four bits of each lane."""
        emitter = self._emitter
        floats = ir.VectorType(F32, self.lanes)

        def permute(name: str, entries: Sequence[float]) -> Value:
            return codes.new(emitter.invoke_named(name, floats, floats(list(entries)), codes.ir))

        if self.lanes == 16:
            return permute("llvm.x86.avx512.permvar.sf.512", table)
        if self.lanes == 8:
            low = permute("llvm.x86.avx2.permps", table[:8])
            high = permute("llvm.x86.avx2.permps", table[8:])
            return ((codes << 28) < 0).choose(high, low)
        kind = ir.ArrayType(F32, len(table))
        entries = ir.GlobalVariable(emitter.module, kind, emitter.module.get_unique_name("table"))
        entries.initializer = kind(list(table))
        entries.global_constant = True
        entries.linkage = "private"
        found = floats(None)
        for lane in map(I32, range(self.lanes)):
            code = emitter.extract_element((codes & 15).ir, lane)
            entry = emitter.load(emitter.gep(entries, [I32(0), code]), typ=F32)
            found = emitter.insert_element(found, entry, lane)
        return codes.new(found)

    @contextlib.contextmanager
    def _while(self, condition: Callable[[], Value]) -> Iterator[None]:
        emitter = self._emitter
        test, body, after = (emitter.append_basic_block() for _ in range(3))
        emitter.branch(test)
        emitter.position_at_end(test)
        emitter.cbranch(condition().ir, body, after)
        emitter.position_at_end(body)
        yield
        emitter.branch(test)
        emitter.position_at_end(after)
