"""Reading and writing a hybrid layer's pools in plain JAX, and passing drafts through them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.cache.states import StateSlots, filler, find_starts, is_slot

# Takes every request's float32 state and token, and returns the next states and the outputs.
Step = Callable[[jax.Array, Any], tuple[jax.Array, jax.Array]]


def take(array: jax.Array, *index: jax.Array) -> jax.Array:
    """Indexes an array, with zeros for an index that is out of range or negative."""
    return array.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def read(pool: jax.Array, layer: tuple[jax.Array, ...], slots: jax.Array) -> jax.Array:
    """Returns states in float32, and zeros for padding."""
    return take(pool, *layer, slots).astype(jnp.float32)


def write(
    pool: jax.Array, layer: tuple[jax.Array, ...], slots: jax.Array, states: jax.Array
) -> jax.Array:
    """Stores states, but for padding."""
    states = states.astype(pool.dtype)
    return pool.at[*layer, slots].set(states, mode="drop", wrap_negative_indices=False)


def scan_tokens(
    step: Step, tokens: Any, slots: StateSlots, pool: jax.Array, dtype: Any
) -> tuple[jax.Array, jax.Array]:
    """Takes a pytree of `[B, T, ...]` tokens in turn. Returns outputs in `dtype`, and the pool."""
    start = find_starts(slots, pool)
    choose = jax.vmap(jnp.where)

    def advance(
        carry: tuple[jax.Array, jax.Array], now: tuple[Any, jax.Array]
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        states, pool = carry
        token, indices = now
        live = start.runs & is_slot(indices, slots, pool)
        new, out = step(states, token)
        if slots.keeps_each:
            pool = write(pool, start.layer, jnp.where(live, indices, -1), new)
        if slots.has_columns:
            new = choose(live, new, states)
        return (new, pool), choose(live, out, filler(start, indices, slots, pool)).astype(dtype)

    shape = jax.tree.leaves(tokens)[0].shape[:2]
    indices = jnp.broadcast_to(slots.indices[:, : shape[1]], shape)
    by_token = jax.tree.map(lambda x: x.swapaxes(0, 1), (tokens, indices))
    states = read(pool, start.layer, jnp.where(start.runs & ~start.fresh, start.slot, -1))
    (states, pool), out = lax.scan(advance, (states, pool), by_token)
    if not slots.keeps_each:
        pool = write(pool, start.layer, jnp.where(start.runs, start.destination, -1), states)
    return out.swapaxes(0, 1), pool
