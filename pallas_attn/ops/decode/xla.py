"""Paged decode in plain JAX, for any device, dtype and shape.

Requests are sorted by length and taken a group at a time. Each group walks its keys a block at
a time and stops at its own longest request. So temporary memory is one group's block, and a
long request costs only its own group any time.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention import masks
from pallas_attn.attention.call import Operands, Options
from pallas_attn.attention.masks import Mask
from pallas_attn.cache.slots import find_slots
from pallas_attn.core.integers import MAX_TOKENS, ceil_div
from pallas_attn.ops.decode import masking
from pallas_attn.parts import xla

_GROUP = 8


def decode(
    static: tuple[Options, int | None], operands: Operands, kv_lens: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp."""
    options, split_size = static
    size, q_len, num_q_heads, _ = operands.q.shape
    spec = options.spec
    capacity = min(operands.page_table.shape[1] * spec.page_size, MAX_TOKENS)
    group, block = xla.grouping(spec, size, q_len * num_q_heads, _GROUP, split_size)
    if split_size is None:
        block = min(block, masks.max_live_keys(capacity, q_len, options.window))
    if options.invariant:
        group, block = 1, xla.INVARIANT_KEYS

    lens = jnp.clip(kv_lens, 0, MAX_TOKENS)[:, None]
    implied = Mask(*masks.visible_keys(lens, q_len, jnp.arange(q_len), options.window))
    mask = (operands.mask or implied).clip(0, lens)
    starts, stops = masking.spans(mask)
    mask = mask.clip(0, capacity)
    order = jnp.argsort(stops - starts) if size > group else jnp.arange(size)
    # Padding goes with the shortest requests. It repeats the first, and is dropped again.
    padding = -size % group
    groups = jnp.pad(order, (padding, 0), mode="edge").reshape(-1, group)

    def attend(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        own = jax.tree.map(lambda x: x[ids].reshape(group, -1), mask)
        slots_of = functools.partial(find_slots, spec.page_size, operands.page_table, ids[:, None])
        some = functools.partial(xla.attend, options, operands, slots_of=slots_of, block=block)
        q = operands.q[ids]
        out, lse = _in_blocks_of_tokens(some, q, own) if options.invariant else some(q, own)
        too_long = stops[ids, None, None] > capacity
        return jnp.where(too_long[..., None], jnp.nan, out), jnp.where(too_long, jnp.nan, lse)

    rank = jnp.argsort(order) if size > group else order
    out, lse = (x.reshape(-1, *x.shape[2:])[padding + rank] for x in lax.map(attend, groups))
    return out, lse


def _in_blocks_of_tokens(attend: Callable[..., Any], q: jax.Array, mask: Mask) -> Any:
    """Attends one request's tokens in the blocks of invariant prefill, with the last repeated."""
    q_len = q.shape[1]
    size = ceil_div(q_len, xla.INVARIANT_TOKENS) * xla.INVARIANT_TOKENS
    blocks = jnp.minimum(jnp.arange(size), q_len - 1).reshape(-1, xla.INVARIANT_TOKENS)
    found = lax.map(lambda tokens: attend(*jax.tree.map(lambda x: x[:, tokens], (q, mask))), blocks)
    return (x.reshape(1, size, *x.shape[3:])[:, :q_len] for x in found)
