"""Small functions that Triton lacks."""

import triton
import triton.language as tl

from pallas_attn.attention import softmax

INF = tl.constexpr(float("inf"))
LOG2E = tl.constexpr(softmax.LOG2E)


@triton.jit
def nan_where(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Puts NaN into `x`. As a global, NaN would fail Triton's check that globals are unchanged."""
    return tl.where(condition, float("nan"), x)


@triton.jit
def within(x: tl.tensor, start: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """Says where `start <= x < stop`."""
    return (x >= start) & (x < stop)


@triton.jit
def clip(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Limits an integer to `[low, high]`."""
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Returns e^x through exp2."""
    return tl.exp2(x * LOG2E)


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    """Returns the sigmoid."""
    return 1 / (1 + exp(-x))


@triton.jit
def polynomial(x: tl.tensor, coefficients: tl.constexpr) -> tl.tensor:
    """Evaluates it by Horner's rule. The highest power comes first."""
    total = tl.full(x.shape, coefficients[0], tl.float32)
    for i in tl.static_range(1, len(coefficients.value)):
        total = tl.fma(total, x, tl.full(x.shape, coefficients[i], tl.float32))
    return total


@triton.jit
def find_layer(layer: tl.tuple, num_layers: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns an int64 layer that is safe to read, and whether it is the one asked for."""
    if len(layer) == 0:
        asked = 0
        used = 0
    else:
        asked = tl.load(layer[0])
        used = clip(asked, 0, num_layers - 1)
    return tl.cast(used, tl.int64), used == asked
