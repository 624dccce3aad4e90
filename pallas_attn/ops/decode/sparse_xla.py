"""Sparse decode in plain JAX: a group of rows at a time, and a block of their selections."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.call import Operands, Options
from pallas_attn.attention.masks import Mask
from pallas_attn.cache.slots import find_slots
from pallas_attn.core.integers import ceil_div
from pallas_attn.parts import xla

_GROUP = 16


def decode(static: tuple[Options, int | None], operands: Operands) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp."""
    options, split_size = static
    spec = options.spec
    indices, request_ids = operands.selection
    size, _, num_q_heads, _ = operands.q.shape
    width = indices.shape[-1]
    indices = indices.reshape(size, -1, width)
    group, block = xla.grouping(spec, size, num_q_heads, _GROUP, split_size)
    if split_size is None:
        block = ceil_div(width, ceil_div(width, block))

    def attend(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        requests = rows if request_ids is None else request_ids[rows]

        def slots_of(keys: jax.Array) -> jax.Array:
            index = rows[:, None, None], jnp.arange(indices.shape[1]), keys[..., None]
            positions = indices.at[index].get(mode="clip")
            table = operands.page_table
            return find_slots(spec.page_size, table, requests[:, None, None], positions)

        mask = Mask(jnp.zeros((group, 1), jnp.int32), jnp.full((group, 1), width))
        return xla.attend(options, operands, operands.q[rows], mask, slots_of, block)

    groups = jnp.arange(ceil_div(size, group) * group).clip(max=size - 1).reshape(-1, group)
    out, lse = (x.reshape(-1, *x.shape[2:])[:size] for x in lax.map(attend, groups))
    return out, lse
