"""Merging in plain JAX."""

import jax
import jax.numpy as jnp

from pallas_attn.attention import softmax


def merge(_: None, outs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the merged output and log-sum-exp."""
    parts = softmax.from_result(outs, lses)
    row_max = parts.row_max.max(axis=0)
    weights = softmax.exp(parts.row_max - row_max)
    acc = (parts.acc * weights[..., None]).sum(axis=0)
    row_sum = jnp.sum(parts.row_sum * weights, axis=0)
    out, lse = softmax.finish(softmax.State(acc, row_max, row_sum), sink=None)
    return out.astype(outs.dtype), lse


def gradients(
    _: None, primals: tuple[jax.Array, jax.Array], cotangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Returns those of the parts' outputs and log-sum-exps, whichever back end merged them."""
    outs, lses = primals
    d_out, d_lse = cotangents
    counts = lses != -jnp.inf
    weights = jax.nn.softmax(lses, axis=0, where=counts)
    d_weights = (softmax.from_result(outs, lses).acc * d_out).sum(axis=-1)
    d_lses = weights * (d_weights - (weights * d_weights).sum(axis=0) + d_lse)
    d_outs = jnp.where(counts[..., None], weights[..., None] * d_out, 0.0)
    return d_outs.astype(outs.dtype), jnp.where(counts, d_lses, 0.0)
