"""Prefill in plain JAX, for any device, dtype and shape.

One loop takes a request's queries a block at a time, and walks only the keys that they see. So
temporary memory is one block of scores, whatever the lengths.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention import masks
from pallas_attn.attention.call import Operands, Options
from pallas_attn.attention.masks import Mask
from pallas_attn.cache.slots import find_slots
from pallas_attn.core.integers import cdiv, ceil_div
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch, Requests
from pallas_attn.parts import xla

_MAX_TOKENS = 256
_MAX_ELEMENTS = 2**22  # In a block of keys or of scores: 16 MiB of float32.


def prefill(
    static: tuple[Options, PrefillBatch], operands: Operands, lengths: Lengths
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp."""
    options, batch = static
    q = operands.q
    num_tokens, num_q_heads, _ = q.shape
    spec = options.spec
    requests, in_order = batch.describe(lengths, jnp.arange(batch.size))
    # A request wastes part of a block, so blocks are no longer than the average request.
    block_q = min(ceil_div(num_tokens, batch.size), _MAX_TOKENS)
    block_kv = min(
        xla.block_size(spec, block_q * num_q_heads, _MAX_ELEMENTS),
        masks.max_live_keys(max(batch.max_kv_len, 1), block_q, batch.width),
    )
    first_blocks = jnp.cumulative_sum(cdiv(requests.q_len, block_q), include_initial=True)

    def attend(block: jax.Array, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        index = (first_blocks[1:] <= block).sum()
        request = Requests(*(field[index] for field in requests))
        tokens = (block - first_blocks[index]) * block_q + jnp.arange(block_q)
        rows = jnp.where(tokens < request.q_len, request.q_start + tokens, num_tokens)
        tokens = jnp.minimum(tokens, request.q_len - 1)[None]
        if operands.mask is None:
            mask = Mask(*batch.visible(request, tokens))
        else:
            mask = jax.tree.map(lambda x: x[request.q_start + tokens], operands.mask)
            mask = mask.clip(request.kv_start, request.kv_len)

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
    out = jnp.full((num_tokens, num_q_heads, spec.value_dim), fill, q.dtype)
    lse = jnp.full((num_tokens, num_q_heads), fill - jnp.inf)
    return lax.fori_loop(0, first_blocks[-1], attend, (out, lse))
