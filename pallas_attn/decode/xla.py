"""Paged decode in plain JAX, for any device, dtype and shape.

Requests are sorted by length and taken a group at a time. Each group walks its keys a block at
a time and stops at its own longest request. So temporary memory is one group's block, and a
long request costs only its own group any time.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn import masks, softmax
from pallas_attn.append import find_slots
from pallas_attn.cache import pool_of, scale_of
from pallas_attn.decode.call import Operands, Options
from pallas_attn.layouts import CacheSpec, Side
from pallas_attn.masks import within

_GROUP = 8
_MAX_BLOCK = 2048
_MAX_ELEMENTS = 2**24  # In a group's block of keys or of scores: 64 MiB of float32.


def decode(options: Options, operands: Operands, kv_lens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp."""
    spec, q = options.spec, operands.q
    size, q_len, num_q_heads, _ = q.shape
    capacity = min(operands.page_table.shape[1] * spec.page_size, 2**30)
    per_key = max(spec.num_kv_heads * max(spec.head_dim, spec.value_dim), q_len * num_q_heads)
    block = max(min(_MAX_BLOCK, _MAX_ELEMENTS // (_GROUP * per_key)), 1)
    if options.split_size is None:
        group, block = (
            min(_GROUP, size),
            min(block, masks.max_live_keys(capacity, q_len, options.window)),
        )
    else:
        # XLA picks its matmuls by shape, so equal bits need shapes that ignore the batch.
        group, block = _GROUP, min(block, options.split_size)

    lens = jnp.clip(kv_lens, 0, capacity + 1)  # One key past the table is enough to be noticed.
    order = jnp.argsort(lens) if size > group else jnp.arange(size)
    # Padding goes with the shortest requests. It repeats the first, and is dropped again.
    padding = -size % group
    groups = jnp.pad(order, (padding, 0), mode="edge").reshape(-1, group)
    results = lax.map(lambda ids: _attend(options, operands, ids, lens[ids], block), groups)
    rank = jnp.argsort(order) if size > group else order
    out, lse = (x.reshape(-1, *x.shape[2:])[padding + rank] for x in results)
    return out, lse


def _attend(
    options: Options, operands: Operands, requests: jax.Array, lens: jax.Array, block: int
) -> tuple[jax.Array, jax.Array]:
    """Decodes one group. Axes: b request, t token, h KV head, g its query head, s key."""
    spec, (_, q_len, num_q_heads, _) = options.spec, operands.q.shape
    rows = (len(requests), q_len, spec.num_kv_heads, num_q_heads // spec.num_kv_heads)
    q = operands.q[requests].reshape(*rows, -1).astype(jnp.float32)
    scale = options.scale * (1.0 if operands.scale is None else operands.scale)
    first = masks.first_key(lens, q_len, options.window)
    starts, stops = masks.visible_keys(lens[:, None], q_len, jnp.arange(q_len), options.window)

    def add_block(step: jax.Array, state: softmax.State) -> softmax.State:
        keys = first[:, None] + step * block + jnp.arange(block)
        live = keys < lens[:, None]
        slots = find_slots(spec.page_size, operands.page_table, requests[:, None], keys)
        k, v = (_read(spec, operands, side, slots, live) for side in ("k", "v"))
        scores = jnp.einsum("bthgd,bshd->bthgs", q, k, precision=lax.Precision.HIGHEST)
        logits = softmax.cap_logits(scores * scale, options.soft_cap)
        visible = within(keys[:, None], starts[..., None], stops[..., None])
        logits = jnp.where(visible[:, :, None, None], logits, -jnp.inf)
        row_max = logits.max(axis=-1, initial=softmax.NO_LOGIT)
        weights = softmax.exp(logits - row_max[..., None])
        acc = jnp.einsum("bthgs,bshd->bthgd", weights, v, precision=lax.Precision.HIGHEST)
        found = within(slots // spec.page_size, 0, spec.num_pages)
        for layer in operands.layer:
            found &= within(layer, 0, spec.num_layers or 0)
        lost = (live & ~found).any(axis=1)[:, None, None, None]
        row_sum = jnp.where(lost, jnp.nan, weights.sum(axis=-1))
        return softmax.combine([state, softmax.State(acc, row_max, row_sum)])

    steps = masks.cdiv((lens - first).max(), block)
    state = lax.fori_loop(0, steps, add_block, softmax.empty((*rows, spec.value_dim)))
    sinks = None if operands.sinks is None else operands.sinks.reshape(rows[2:])
    out, lse = softmax.finish(state, sinks)
    shape = (*rows[:2], num_q_heads)
    return out.reshape(*shape, -1).astype(operands.q.dtype), lse.reshape(shape)


def _read(
    spec: CacheSpec, operands: Operands, side: Side, slots: jax.Array, live: jax.Array
) -> jax.Array:
    """Gathers `[b, s, Hkv, D]` real values, with zeros where `live` is false."""
    pages, offsets = divmod(slots.ravel(), spec.page_size)
    index = (*operands.layer, *spec.token_index(side, pages, offsets))
    values = pool_of(operands.cache, side).at[index].get(mode="clip").astype(jnp.float32)
    if (scale := scale_of(operands.cache, side)) is not None:
        heads = jnp.arange(spec.num_kv_heads)
        index = spec.scale_index(scale, operands.layer, heads, pages[:, None], offsets[:, None])
        values *= scale.at[index].get(mode="clip")[..., None]
    return jnp.where(live[..., None, None], values.reshape(*slots.shape, *values.shape[1:]), 0)
