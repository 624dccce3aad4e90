"""Selecting in plain JAX, for any device, dtype and shape.

Rows are sorted by their counts and taken a group at a time. Each group scores a block of keys at a
time, keeps the best so far, and stops at its own largest count.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.cache.access import in_pool, read_tokens, scale_index
from pallas_attn.cache.pools import Pools
from pallas_attn.cache.slots import find_slots
from pallas_attn.core.integers import cdiv
from pallas_attn.ops.select import call
from pallas_attn.ops.select.call import NO_RANK, SelectOperands, SelectOptions
from pallas_attn.parts.xla import einsum

_GROUP = 8
_GROUP_ELEMENTS = 2**24  # In a group's block of keys or of products: 64 MiB of float32.
_MAX_BLOCK = 8192


def select(options: SelectOptions, operands: SelectOperands) -> jax.Array:
    """Returns the positions."""
    indexer = operands.indexer
    size, num_heads, width = indexer.q.shape
    requests = jnp.arange(size) if operands.request_ids is None else operands.request_ids
    counts = call.candidates(
        options, operands.counts, requests, len(indexer.page_table), indexer.layer
    )
    group = min(_GROUP, size)
    fitting = max(_GROUP_ELEMENTS // (group * max(num_heads, width)), 1)
    block = min(_MAX_BLOCK, fitting, options.capacity)

    def select_group(rows: jax.Array) -> jax.Array:
        def add_block(i: jax.Array, best: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            positions = jnp.broadcast_to(i * block + jnp.arange(block), (group, block))
            scores = _scores(options, operands, rows, requests[rows], positions)
            ranks = jnp.where(positions < counts[rows, None], call.ranks(scores), NO_RANK)
            both = [jnp.hstack(pair) for pair in zip(best, (ranks, positions), strict=True)]
            return tuple(x[:, : options.top_k] for x in lax.sort(both, num_keys=2))

        nothing = jnp.full((group, options.top_k), NO_RANK)
        steps = cdiv(counts[rows].max(), block)
        ranks, positions = lax.fori_loop(0, steps, add_block, (nothing, nothing))
        positions = jnp.sort(jnp.where(ranks < NO_RANK, positions, NO_RANK))
        return jnp.where(positions < NO_RANK, positions, -1)

    # Padding goes with the shortest rows. It repeats the first, and is dropped again.
    groups = jnp.pad(jnp.argsort(counts), (-size % group, 0), mode="edge").reshape(-1, group)

    def add_group(selected: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
        return selected.at[rows].set(select_group(rows)), None

    return lax.scan(add_group, lax.empty((size, options.top_k), jnp.int32), groups)[0]


def _scores(
    options: SelectOptions,
    operands: SelectOperands,
    rows: jax.Array,
    requests: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    spec = options.spec
    indexer = operands.indexer
    slots = find_slots(spec.page_size, indexer.page_table, requests[:, None], positions)
    found = in_pool(spec, slots)
    has_token_scales = spec.per_token(indexer.cache.k_scale)
    pools = Pools(indexer.cache.k, None) if has_token_scales else indexer.cache
    keys, _ = read_tokens(spec, pools, indexer.layer, slots[..., None], found[..., None])
    q = indexer.q[rows].astype(jnp.float32)
    products = einsum("rsw,rhw->rsh", keys[:, :, 0], q)
    products = jnp.maximum(products, 0.0)
    if operands.weights is not None:
        products *= operands.weights[rows, None].astype(jnp.float32)
    scores = products.sum(axis=2)
    if has_token_scales:  # They multiply the finished sum, as in the kernels.
        scales = indexer.cache.k_scale
        index = scale_index(spec, scales, indexer.layer, slots.ravel())
        scores *= scales.at[index].get(mode="clip").reshape(scores.shape)
    return jnp.where(found, scores, -jnp.inf)
