"""Which keys a query sees, and which indices are real. Shared by every back end.

These functions take arrays in XLA, and scalars or register arrays in a kernel.
"""

import jax
import jax.numpy as jnp
from jax import lax


def ceil_div(a: int, b: int) -> int:
    """Divides static integers, rounding up."""
    return -(-a // b)


def cdiv(a: jax.Array, b: jax.Array | int) -> jax.Array:
    """Divides a non-negative integer, rounding up, without `//`'s sign corrections."""
    return lax.div(a + (b - 1), b)


def divide(a: jax.Array, b: jax.Array | int) -> tuple[jax.Array, jax.Array]:
    """Returns `divmod` of a non-negative integer, likewise."""
    quotient = lax.div(a, b)
    return quotient, a - quotient * b


def within(x: jax.Array, start: jax.Array | int, stop: jax.Array | int) -> jax.Array:
    """Says where `start <= x < stop`."""
    return (x >= start) & (x < stop)


def in_order(starts: jax.Array, stops: jax.Array, index: jax.Array, end: int) -> jax.Array:
    """Says whether ranges number `index` of packed offsets start at 0, rise, and stop by `end`."""
    wrong = (stops < starts) | (stops > end) | ((index == 0) & (starts != 0))
    return wrong.astype(jnp.int32).max() == 0


def visible_keys(
    kv_len: jax.Array, q_len: jax.Array | int, token: jax.Array | int, window: int | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the range of keys that new token number `token` sees, aligned bottom-right."""
    stop = jnp.maximum(kv_len - (q_len - 1) + token, 0)
    return stop * 0 if window is None else jnp.maximum(stop - window, 0), stop


def first_key(kv_len: jax.Array, q_len: jax.Array | int, window: int | None) -> jax.Array:
    """Returns the first key that any of a request's new tokens sees."""
    return visible_keys(kv_len, q_len, 0, window)[0]


def max_live_keys(max_kv_len: int, q_len: int, window: int | None) -> int:
    """Bounds the number of keys that a request's new tokens see between them."""
    return max_kv_len if window is None else min(max_kv_len, window + q_len - 1)
