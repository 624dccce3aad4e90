"""Prefill in plain JAX, for any device, dtype and shape.

One loop takes a request's queries a block at a time, and walks only the keys that they see. So
temporary memory is one block of scores, whatever the lengths.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention import masks
from pallas_attn.attention.call import Operands, Options
from pallas_attn.attention.masks import Mask
from pallas_attn.cache.slots import find_slots
from pallas_attn.core.checks import INT32_MAX
from pallas_attn.core.integers import cdiv, ceil_div
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch, Requests
from pallas_attn.parts import xla
from pallas_attn.parts.xla import Carry

_MAX_TOKENS = 256
_MAX_ELEMENTS = 2**22  # In a block of keys or of scores: 16 MiB of float32.


class QueryBlock(NamedTuple):
    """Some tokens of one request. Those past its last repeat that one's mask."""

    request: Requests
    rows: jax.Array  # [t]: their places in q, or one past any array.
    mask: Mask  # [1, t]


def prefill(
    static: tuple[Options, PrefillBatch], operands: Operands, lengths: Lengths
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp."""
    options, batch = static
    q = operands.q
    spec = options.spec
    requests, in_order = batch.describe(lengths, jnp.arange(batch.size))
    block_q, block_kv = block_sizes(options, batch, q)
    if options.invariant:
        block_q, block_kv = xla.INVARIANT_TOKENS, xla.INVARIANT_KEYS

    def attend(block: QueryBlock, results: Any) -> Any:
        request, rows, mask = block

        def slots_of(keys: jax.Array) -> jax.Array:
            if operands.page_table is None:
                return request.source + keys
            return find_slots(spec.page_size, operands.page_table, request.source, keys)

        queries = q.at[rows].get(mode="clip")[None]
        found = xla.attend(options, operands, queries, mask, slots_of, block_kv)
        return tuple(
            result.at[rows].set(jnp.where(request.kv_len < 0, jnp.nan, x[0]), mode="drop")
            for result, x in zip(results, found, strict=True)
        )

    fill = jnp.where(in_order, jnp.float32(0), jnp.nan)
    out = jnp.full((*q.shape[:2], spec.value_dim), fill, q.dtype)
    lse = jnp.full(q.shape[:2], fill - jnp.inf)
    return for_each_block(batch, requests, operands.mask, block_q, attend, (out, lse))


def block_sizes(options: Options, batch: PrefillBatch, q: jax.Array) -> tuple[int, int]:
    """Returns a block's tokens and keys. A request wastes part of one, so it is no longer."""
    num_tokens, num_q_heads, _ = q.shape
    block_q = min(ceil_div(num_tokens, batch.size), _MAX_TOKENS)
    block_kv = min(
        xla.block_size(options.spec, block_q * num_q_heads, _MAX_ELEMENTS),
        masks.max_live_keys(max(batch.max_kv_len, 1), block_q, batch.width),
    )
    return block_q, block_kv


def for_each_block(
    batch: PrefillBatch,
    requests: Requests,
    key_ranges: Mask | None,
    block_q: int,
    visit: Callable[[QueryBlock, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Folds `visit` over every request's blocks of queries."""
    first_blocks = jnp.cumulative_sum(cdiv(requests.q_len, block_q), include_initial=True)

    def step(block: jax.Array, carry: Carry) -> Carry:
        index = (first_blocks[1:] <= block).sum()
        request = requests.take(index)
        tokens = (block - first_blocks[index]) * block_q + jnp.arange(block_q)
        rows = jnp.where(tokens < request.q_len, request.q_start + tokens, INT32_MAX)
        tokens = jnp.minimum(tokens, request.q_len - 1)[None]
        return visit(QueryBlock(request, rows, batch.mask(request, tokens, key_ranges)), carry)

    return lax.fori_loop(0, first_blocks[-1], step, carry)
