"""The backward pass in plain JAX, for any device, dtype and shape.

It walks the blocks of the forward pass, and finds their weights again. So temporary memory is one
block of scores, and the gradients of K and V in float32. Axes are named as in `parts.xla`.
"""

import functools

import jax
import jax.numpy as jnp

from pallas_attn.attention import softmax
from pallas_attn.attention.call import Options
from pallas_attn.ops.prefill.backward.call import Saved, cap_slope, delta
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch
from pallas_attn.ops.prefill.xla import QueryBlock, block_sizes, for_each_block
from pallas_attn.parts import xla
from pallas_attn.parts.xla import einsum

Gradients = tuple[jax.Array, jax.Array, jax.Array]


def backward(static: tuple[Options, PrefillBatch], saved: Saved, lengths: Lengths) -> Gradients:
    """Returns the gradients of q, k and v."""
    options, batch = static
    requests, in_order = batch.describe(lengths, jnp.arange(batch.size))
    block_q, block_kv = block_sizes(options, batch, saved.q)
    fill = jnp.where(in_order, jnp.float32(0), jnp.nan)
    dq = jnp.full(saved.q.shape, fill, saved.q.dtype)
    dk, dv = (jnp.full(x.shape, fill) for x in (saved.k, saved.v))
    add = functools.partial(_add_queries, options, saved, block_kv)
    dq, dk, dv = for_each_block(batch, requests, saved.mask, block_q, add, (dq, dk, dv))
    return dq, dk.astype(saved.k.dtype), dv.astype(saved.v.dtype)


def _add_queries(
    options: Options, saved: Saved, block_kv: int, block: QueryBlock, gradients: Gradients
) -> Gradients:
    request, rows, mask = block
    scale = options.scale * (1.0 if saved.scale is None else saved.scale)
    is_live = (rows < len(saved.q)) & (mask.start < mask.stop)[0]

    def own_rows(x: jax.Array) -> jax.Array:
        by_group = _read(x, rows, is_live)
        return by_group.reshape(len(rows), options.spec.num_kv_heads, -1, *x.shape[2:])

    q, out, lse, d_out, d_lse = jax.tree.map(
        own_rows, (saved.q, saved.out, saved.lse, saved.d_out, saved.d_lse)
    )
    deltas = delta(out, d_out, d_lse)

    def add_keys(origin: jax.Array, sums: Gradients) -> Gradients:
        dq, dk, dv = sums
        keys = origin[0] + jnp.arange(block_kv)
        seen = jax.tree.map(jnp.transpose, mask).sees(keys) & is_live[:, None]
        is_seen = seen.any(axis=0)
        places = request.source + keys
        k, v = (_read(x, places, is_seen) for x in (saved.k, saved.v))

        logits = xla.cap_logits(einsum("thgd,shd->thgs", q, k) * scale, options.soft_cap)
        weights = jnp.where(seen[:, None, None], softmax.exp(logits - lse[..., None]), 0.0)
        d_scores = weights * (einsum("thgd,shd->thgs", d_out, v) - deltas[..., None]) * scale
        if options.soft_cap is not None:
            d_scores *= cap_slope(logits, options.soft_cap)

        def add(total: jax.Array, part: jax.Array) -> jax.Array:
            part = jnp.where(is_seen[:, None, None], part, 0.0)
            return total.at[places].add(part, mode="drop", unique_indices=True)

        dq += einsum("thgs,shd->thgd", d_scores, k)
        dk = add(dk, einsum("thgs,thgd->shd", d_scores, q))
        dv = add(dv, einsum("thgs,thgd->shd", weights, d_out))
        return dq, dk, dv

    dq, dk, dv = gradients
    own, dk, dv = xla.seen_blocks(mask, block_kv, add_keys, (jnp.zeros_like(q), dk, dv))
    own = jnp.where(is_live[:, None, None], own.reshape(len(rows), *dq.shape[1:]), 0.0)
    own = jnp.where(request.kv_len < 0, jnp.nan, own)
    return dq.at[rows].set(own.astype(dq.dtype), mode="drop"), dk, dv


def _read(x: jax.Array, index: jax.Array, is_live: jax.Array) -> jax.Array:
    """Gathers tokens in float32, with zeros for dead ones."""
    tokens = x.at[index].get(mode="clip").astype(jnp.float32)
    return jnp.where(jnp.expand_dims(is_live, range(1, x.ndim)), tokens, 0.0)
