"""Arithmetic that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def load_product(partials, at, mask):
    """A linear layer's output in float32. Its terms are the sums of its splits, and the adapters'
    part.
    """
    x = tl.load(partials[0] + at, mask, 0.0).to(tl.float32)
    for index in tl.static_range(1, len(partials)):
        x += tl.load(partials[index] + at, mask, 0.0).to(tl.float32)
    return x


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activation(x, KIND: tl.constexpr):
    if KIND == "silu":
        return x * tl.sigmoid(x)
    elif KIND == "gelu":
        # A fit to the logarithm of the normal distribution's tail: within 1e-6, and quicker than
        # memory, unlike erf.
        a = tl.minimum(tl.abs(x), 6.0)
        tail = -1 + a * (
            -1.1510402
            + a * (-0.45946753 + a * (-0.052284049 + a * (0.0072577469 - a * 0.00049681871)))
        )
        return tl.where(x < 0, 0.0, x) - a * tl.exp2(tail)
    elif KIND == "gelu_tanh":
        return 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif KIND == "quick_gelu":
        return x * tl.sigmoid(1.702 * x)
    elif KIND == "relu2":
        return tl.where(x < 0, 0.0, x * x)
    else:
        return tl.where(x < 0, 0.0, x)
