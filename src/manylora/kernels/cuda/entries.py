"""Reading an adapter's table entry (see `kernels.table`) and the host's lists (see `work`) inside a
kernel.
"""

import triton
import triton.language as tl

from manylora.kernels import table
from manylora.kernels.cuda import lists
from manylora.kernels.cuda.lora_items import LoraCounts, LoraItem

BLOCK = tl.constexpr(table.BLOCK)
ENTRY = tl.constexpr(table.ENTRY)
ITEM = tl.constexpr(lists.ITEM)
RANK, A, B, SCALE, BIAS, ROWS, INDEX, COUNT, SIZE = (
    tl.constexpr(int(field)) for field in table.Field
)
LORA = tl.constexpr(LoraItem)
COUNTS = tl.constexpr(LoraCounts)


@triton.jit
def load_item(items, index, KIND: tl.constexpr):
    # Unused ones compile away.
    values = [tl.load(items + index * ITEM + field) for field in (0, 1, 2, 3, 4, 5, 6, 7)]
    return KIND(*values[: _length(KIND)])


@triton.constexpr_function
def _length(kind):
    return len(kind._fields)


@triton.jit
def find_entry(arena, adapter, site):
    return (arena + adapter.to(tl.int64) * BLOCK).to(tl.pointer_type(tl.int32)) + site * ENTRY


@triton.jit
def find_tensor(arena, adapter, offset):
    return arena + (adapter + offset).to(tl.int64) * BLOCK


@triton.jit
def find_floats(arena, adapter, offset):
    return find_tensor(arena, adapter, offset).to(tl.pointer_type(tl.float32))
