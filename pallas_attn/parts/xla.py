"""Attention in plain JAX, a block of keys at a time, for any device, dtype and shape.

Axes: b request, t token, h KV head, g its query head, s key, d channel.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_attn.attention import softmax
from pallas_attn.attention.call import Operands, Options
from pallas_attn.attention.masks import NO_KEY, Mask
from pallas_attn.cache.access import in_pool, read_tokens
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core.integers import cdiv, within

_MAX_BLOCK = 2048
_GROUP_ELEMENTS = 2**24  # In a group's block of keys or of scores: 64 MiB of float32.

# True float32 products and sums, where a GPU would otherwise take TF32.
einsum = functools.partial(
    jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32
)

# XLA picks its matmuls by shape. Under `invariant`, every block has so many tokens and keys.
INVARIANT_TOKENS = 16
INVARIANT_KEYS = 256

# The state so far, and the Kahan compensation of its `row_sum`.
_Sums = tuple[softmax.State, jax.Array]
Carry = TypeVar("Carry")
AddBlock = Callable[[jax.Array, Carry], Carry]  # It takes each request's first key of the block.


def block_size(spec: CacheSpec, rows: int, max_elements: int) -> int:
    """Returns how many keys, and their scores with `rows` queries, fit in so many elements."""
    per_key = max(spec.num_kv_heads * max(spec.head_dim, spec.value_dim), rows)
    return max(min(_MAX_BLOCK, max_elements // per_key), 1)


def grouping(
    spec: CacheSpec, size: int, rows: int, group: int, split_size: int | None
) -> tuple[int, int]:
    """Returns how many of `size` requests go together, at most `group`, and their block of keys."""
    block = block_size(spec, rows, _GROUP_ELEMENTS // group)
    if split_size is None:
        return min(group, size), block
    # XLA picks its matmuls by shape, so equal bits need shapes that ignore the batch.
    return group, min(block, split_size)


def attend(
    options: Options,
    operands: Operands,
    q: jax.Array,
    mask: Mask,
    slots_of: Callable[[jax.Array], jax.Array],
    block: int,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp of `q [b, t, Hq, D]`.

    The mask's fields broadcast to `[b, t]`. Unless the caller gave it, its ranges leave no gaps and
    neither end falls along t. `slots_of` says where the cache holds keys `[b, s]`, or with a
    selection for each head `[b, s, h]`. A key on no page makes its request's rows NaN, unless it
    comes from a selection, which skips it.
    """
    spec = options.spec
    shape = q.shape[:-1]
    rows = (*shape[:2], spec.num_kv_heads, shape[2] // spec.num_kv_heads)
    pin = functools.partial(_pinned, options)
    q = pin(q).reshape(*rows, -1).astype(jnp.float32)
    scale, gain = _split_scale(options, operands)
    by_key = jax.tree.map(lambda x: x[..., None], mask)
    has_gaps = operands.mask is not None or options.invariant
    last = mask.stop.max(axis=1, keepdims=True)

    def weigh(difference: jax.Array) -> jax.Array:
        return softmax.exp(difference * gain)

    def read_block(origin: jax.Array) -> softmax.State:
        keys = origin + jnp.arange(block)
        seen = by_key.sees(keys[:, None])
        live = (seen.any(axis=1) if has_gaps else keys < last)[..., None]
        slots = jnp.atleast_3d(slots_of(keys))
        found = in_pool(spec, slots)
        if operands.selection is not None:
            live &= found
        k, v = read_tokens(spec, operands.cache, operands.layer, slots, live)
        k, v, seen, live = pin((k, v, seen, live))
        scores = einsum("bthgd,bshd->bthgs", q, k)
        logits = cap_logits(scores * scale, options.soft_cap)
        logits = jnp.where(seen[:, :, None, None] & live.mT[:, None, :, None], logits, -jnp.inf)
        row_max = logits.max(axis=-1, initial=softmax.NO_LOGIT)
        weights = weigh(logits - row_max[..., None])
        acc = einsum("bthgs,bshd->bthgd", weights, v)
        bad_page = (live & ~found).any(axis=(1, 2))[:, None, None, None]
        for layer in operands.layer:
            bad_page |= ~within(layer, 0, spec.num_layers or 0) & (origin < last)[..., None, None]
        row_sum = jnp.where(bad_page, jnp.nan, weights.sum(axis=-1))
        return softmax.State(acc, row_max, row_sum)

    def add_block(origin: jax.Array, sums: _Sums) -> _Sums:
        state, compensation = sums
        part = read_block(origin)
        total = softmax.combine([state, part], weigh=weigh)
        kept, added = (weigh(x.row_max - total.row_max) for x in (state, part))
        gained = total.row_sum - state.row_sum * kept
        return total, compensation * kept + (part.row_sum * added - gained)

    start = softmax.empty((*rows, spec.value_dim)), jnp.zeros(rows, jnp.float32)
    if has_gaps:
        state, compensation = seen_blocks(mask, block, add_block, start, aligned=options.invariant)
    else:
        state, compensation = _every_block(mask, block, add_block, start)
    sinks = None if operands.sinks is None else operands.sinks.reshape(rows[2:])
    row_max = jnp.where(state.row_max == softmax.NO_LOGIT, state.row_max, state.row_max * gain)
    out, lse = softmax.finish(
        softmax.State(state.acc, row_max, state.row_sum + compensation), sinks
    )
    return pin((out.reshape(*shape, -1).astype(operands.q.dtype), lse.reshape(shape)))


def _pinned(options: Options, arrays: Any) -> Any:
    """Under `invariant`, keeps XLA from fusing across this place, or dropping a rounding at it."""
    return lax.optimization_barrier(arrays) if options.invariant else arrays


def _every_block(mask: Mask, block: int, add_block: AddBlock[Carry], start: Carry) -> Carry:
    """Walks keys with no gaps. If XLA can count the steps, a GPU need not wait for its host."""
    first = mask.start[:, :1]
    steps = cdiv(jnp.maximum(mask.stop[:, -1:] - first, 0).max(), block)
    return lax.fori_loop(0, steps, lambda i, carry: add_block(first + i * block, carry), start)


def seen_blocks(
    mask: Mask, block: int, add_block: AddBlock[Carry], start: Carry, *, aligned: bool = False
) -> Carry:
    """Jumps the gaps between ranges. If `aligned`, blocks start at the multiples of their size."""

    def first_seen(key: ArrayLike) -> jax.Array:
        starts = jnp.maximum(mask.start, key)
        return jnp.where(starts < mask.stop, starts, NO_KEY).min(axis=1, keepdims=True)

    def step(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        origin, carry = state
        if aligned:
            origin = jnp.where(origin < NO_KEY, origin - origin % block, origin)
        return first_seen(origin + block), add_block(origin, carry)

    return lax.while_loop(lambda x: (x[0] < NO_KEY).any(), step, (first_seen(0), start))[1]


def _split_scale(options: Options, operands: Operands) -> tuple[ArrayLike, ArrayLike]:
    """Returns the scale as a factor for the scores, and a gain for their distance from the maximum.

    So no scale makes a logit overflow. A cap needs whole logits, and bounds them by itself.
    """
    scale = options.scale * (1.0 if operands.scale is None else operands.scale)
    if options.soft_cap is not None:
        return scale, 1.0
    # Leaving a factor of 2 with the scores keeps the gain times log2(e) finite.
    return jnp.clip(scale, -2.0, 2.0), jnp.maximum(jnp.abs(scale) / 2, 1.0)


def cap_logits(logits: jax.Array, soft_cap: float | None) -> jax.Array:
    """Returns the logits under any cap."""
    return softmax.cap_logits(logits, soft_cap, _cap)


def _cap(logits: jax.Array, cap: float) -> jax.Array:
    """Where tanh changes nothing it is left out, since the ratio may have underflowed to 0."""
    ratio = jnp.where(logits == 0, 0.0, logits * (1 / cap))  # XLA may fold scale / cap to infinity.
    return jnp.where(jnp.abs(ratio) < 2.0**-12, logits, cap * jnp.tanh(ratio))
