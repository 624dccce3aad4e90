"""Appending in XLA: a scatter for each array."""

import jax
import jax.numpy as jnp

from pallas_attn.cache import ds_mla
from pallas_attn.cache.access import scale_index, token_index
from pallas_attn.ops.append import rule
from pallas_attn.ops.append.call import AppendOperands, AppendOptions, Written


def append(options: AppendOptions, operands: AppendOperands, cache: Written) -> Written:
    """Returns the arrays with the tokens written."""
    spec = options.spec
    pools, scales = map(dict, cache)
    place = operands.layer, operands.slots

    for side, rows in operands.tokens.items():
        rows = rows.reshape(len(rows), spec.num_kv_heads, rows.shape[-1])
        if side in scales:
            rows = rows.astype(jnp.float32)
            own = rule.token_scales(rows, spec.dtype)
            scales[side] = _scatter(scales[side], scale_index(spec, scales[side], *place), own)
            rows = rule.unscale(rows, own[..., None], jnp.divide)
        elif (divisors := operands.divisors.get(side)) is not None:
            shared = divisors[scale_index(spec, divisors, *place)]
            rows = rule.unscale(rows.astype(jnp.float32), shared[..., None], jnp.divide)
        if spec.is_quantized:
            rows = rule.quantize(rows.astype(jnp.float32), spec.dtype)
        rows = ds_mla.encode(rows) if spec.is_ds_mla else rows.astype(spec.dtype)
        index = token_index(spec, side, *place)
        pools[cache.home(side)] = _scatter(pools[cache.home(side)], index, rows)
    return Written(pools, scales)


def _scatter(array: jax.Array, index: tuple[jax.Array, ...], values: jax.Array) -> jax.Array:
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)
