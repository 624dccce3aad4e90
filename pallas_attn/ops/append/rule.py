"""How a token becomes FP8. The same code runs in XLA and inside the Mosaic kernel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallas_attn.core import checks

FP8_MAX = float(jnp.finfo(checks.FP8).max)
LEAST_SCALE = 2.0**-64  # Of a token, so that one of zeros can be divided by its scale.


def token_scales(rows: jax.Array) -> jax.Array:
    """Returns the scale that takes each float32 row's largest channel to 448."""
    sizes = jnp.abs(rows)
    # An infinite channel saturates, and must not make the scale infinite too.
    largest = jnp.where(sizes == jnp.inf, 0.0, sizes).max(axis=-1)
    return jnp.maximum(largest * (1 / FP8_MAX), LEAST_SCALE)


def unscale(
    rows: jax.Array, scales: jax.Array, divide: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """Divides float32 rows by their scales, any of which may be 0."""
    return jnp.where(rows == 0, rows, divide(rows, scales))


def to_fp8(rows: jax.Array) -> jax.Array:
    """Saturates and rounds. A plain cast turns 465 into NaN."""
    return jnp.clip(rows, -FP8_MAX, FP8_MAX).astype(checks.FP8)
