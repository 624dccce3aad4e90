"""What KDA's Triton kernels share: `rule.Activations`, which they call `how`, and the pool."""

import triton
import triton.language as tl

from pallas_attn.core import series
from pallas_attn.ops.kda import rule
from pallas_attn.ops.kda.rule import Parameters
from pallas_attn.parts.triton.arithmetic import exp, logistic, polynomial

_NORM_EPSILON = tl.constexpr(rule.NORM_EPSILON)
_EXP_SERIES = tl.constexpr(series.EXP)
_ATANH_SERIES = tl.constexpr(series.ATANH)


@triton.jit
def head_in(pool: tl.tensor, slot: tl.tensor, head: tl.tensor, static: tl.constexpr) -> tl.tensor:
    """Returns where a head's state starts. `slot` is int64, and counts through all layers."""
    heads: tl.constexpr = static.heads
    return pool + (slot * heads.num_v_heads + head) * (heads.k_dim * heads.v_dim)


@triton.jit
def whole_scale(parameters: Parameters, how: tl.constexpr) -> tl.tensor:
    """Returns what multiplies q."""
    scale = how.scale
    if parameters.scale is not None:
        scale *= tl.load(parameters.scale)
    return scale


@triton.jit
def inverse_norm(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Returns what normalises an axis."""
    return tl.rsqrt(tl.sum(x * x, axis) + _NORM_EPSILON)


@triton.jit
def strength(b: tl.tensor, how: tl.constexpr) -> tl.tensor:
    """Returns beta."""
    return how.max_beta * logistic(b.to(tl.float32))


@triton.jit
def log_decay(x: tl.tensor, rate: tl.tensor, how: tl.constexpr) -> tl.tensor:
    """Returns g, given `a + dt_bias` and `exp(A_log)`."""
    if how.lower_bound is not None:
        g = how.lower_bound * logistic(rate * x)
    else:
        small = exp(-tl.abs(how.softplus_beta * x))
        z = small / (2 + small)
        bend = z * polynomial(z * z, _ATANH_SERIES)
        softplus = tl.maximum(x, 0) + bend * (1 / how.softplus_beta)
        g = -rate * tl.where(x > how.linear_from, x, softplus)
    return g


@triton.jit
def decay_of(g: tl.tensor) -> tl.tensor:
    """Returns e^g, with no bias near 1."""
    return tl.where(g > -1 / 8, polynomial(g, _EXP_SERIES), exp(g))
