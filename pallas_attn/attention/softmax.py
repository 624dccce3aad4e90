"""The arithmetic of a softmax taken in parts. The same code runs in XLA and inside kernels."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

LOG2E = math.log2(math.e)

# The maximum of no logits. It is finite so that subtracting it from itself gives 0, not NaN.
NO_LOGIT = float(jnp.finfo(jnp.float32).min)

# float16 loses precision below 2^-14 and has room up to 2^15. So a kernel multiplies weights, which
# are at most 1, by 2^14 first, and queries too, once each row's largest is near 1.
FLOAT16_BOOST = 14

# With per-token V scales, weights count in a unit for each row. Its boosted inverse is a float32.
LEAST_UNIT = 2.0**-100

# A soft cap below the first changes no weight. One above the last changes no float32 logit. Above
# the second, its inverse or its double would leave float32, so logits are capped in a larger unit.
LEAST_CAP, LARGE_CAP, IDLE_CAP = 2.0**-100, 2.0**120, 2.0**140
LARGE_CAP_UNIT = 2.0**32

# Spreads one value per row over an array's columns. A kernel adds its register layout.
PerRow = Callable[[jax.Array, jax.Array], jax.Array]


class State(NamedTuple):
    """Attention over some keys, not yet normalised: the output is `acc / row_sum`.

    Keeping `row_max` apart from `row_sum` loses nothing when logits are huge, which one
    float32 log-sum-exp would.
    """

    acc: jax.Array  # [..., D]: the sum of exp(logit - row_max) * value.
    row_max: jax.Array  # [...]: at or near the largest logit.
    row_sum: jax.Array  # [...]: the sum of exp(logit - row_max).


def per_row(x: jax.Array, like: jax.Array) -> jax.Array:
    """Repeats `x` along the last axis of `like`."""
    return lax.broadcast_in_dim(x, like.shape, range(x.ndim))


def exp(x: jax.Array) -> jax.Array:
    """Returns e^x through exp2, which is one instruction on a GPU."""
    return jnp.exp2(x * LOG2E)


def kahan_add(
    total: jax.Array, compensation: jax.Array, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds `x` to a Kahan sum. Returns the new total, and what rounding has dropped from it."""
    addend = compensation + x
    new_total = total + addend
    return new_total, addend - (new_total - total)


def cap_logits(
    logits: jax.Array, soft_cap: float | None, formula: Callable[[jax.Array, float], jax.Array]
) -> jax.Array:
    """Returns `soft_cap * tanh(logits / soft_cap)`, by a back end's `formula(logits, cap)`."""
    if soft_cap is None:
        return logits
    if soft_cap <= LARGE_CAP:
        return formula(logits, soft_cap)
    # The barriers keep a compiler from folding the unit back into the cap.
    in_units = lax.optimization_barrier(logits * (1 / LARGE_CAP_UNIT))
    capped = lax.optimization_barrier(formula(in_units, soft_cap / LARGE_CAP_UNIT))
    return capped * LARGE_CAP_UNIT


def empty(shape: tuple[int, ...]) -> State:
    """Returns the state of no keys, for an output of the given shape."""
    zeros = jnp.zeros(shape[:-1], jnp.float32)
    return State(jnp.zeros(shape, jnp.float32), jnp.full_like(zeros, NO_LOGIT), zeros)


def from_result(out: jax.Array, lse: jax.Array, spread: PerRow = per_row) -> State:
    """Returns the state of a finished result. An empty one's `out` may hold anything."""
    acc = jnp.where(spread(lse, out) == -jnp.inf, 0.0, out.astype(jnp.float32))
    return State(acc, jnp.maximum(lse, NO_LOGIT), (lse != -jnp.inf).astype(jnp.float32))


def combine(
    states: Sequence[State], spread: PerRow = per_row, weigh: Callable[[jax.Array], jax.Array] = exp
) -> State:
    """Returns the state of all the keys of `states`, adding them in order.

    `weigh` turns a difference of two maxima into a weight.
    """
    row_max = reduce(jnp.maximum, (state.row_max for state in states))
    weighted = [(state, weigh(state.row_max - row_max)) for state in states]
    return State(
        reduce(jnp.add, (state.acc * spread(weight, state.acc) for state, weight in weighted)),
        row_max,
        reduce(jnp.add, (state.row_sum * weight for state, weight in weighted)),
    )


def fold(before: State, state: State, spread: PerRow = per_row) -> State:
    """`combine` of two states, with the same bits in any kernel. An empty one changes nothing.

    Each sum has one product. Of two, a compiler could fuse either into the addition.
    """
    row_max = jnp.maximum(before.row_max, state.row_max)
    weight = exp(jnp.minimum(before.row_max, state.row_max) - row_max)

    def add(old: jax.Array, new: jax.Array, like: Callable[[jax.Array], jax.Array]) -> jax.Array:
        rose = like(state.row_max) > like(before.row_max)
        return jnp.where(rose, old, new) * like(weight) + jnp.where(rose, new, old)

    acc = add(before.acc, state.acc, lambda x: spread(x, state.acc))
    return State(acc, row_max, add(before.row_sum, state.row_sum, lambda x: x))


def finish(
    state: State, sink: jax.Array | None, spread: PerRow = per_row
) -> tuple[jax.Array, jax.Array]:
    """Returns the float32 output and the log-sum-exp, with each row's sink counted once."""
    acc, row_max, row_sum = state
    weight: jax.Array | float = 1.0
    if sink is not None:
        sink = jnp.minimum(sink, -NO_LOGIT)
        new_max = jnp.maximum(row_max, sink)
        weight = exp(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * weight + exp(sink - new_max)
    factor = weight / jnp.where(row_sum == 0, 1.0, row_sum)
    return acc * spread(factor, acc), row_max + jnp.log(row_sum)
