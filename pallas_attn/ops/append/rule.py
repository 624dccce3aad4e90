"""How a token is quantised. The same code runs in XLA and inside the Mosaic kernel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LEAST_SCALE = 2.0**-64  # Of a token, so that one of zeros can be divided by its scale.


def limits(dtype: np.dtype) -> tuple[float, float]:
    """Returns the least and the largest finite number of a quantised dtype."""
    info = jnp.iinfo(dtype) if dtype == jnp.int8 else jnp.finfo(dtype)
    return float(info.min), float(info.max)


def token_scales(rows: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns the scale that takes each float32 row's largest channel to the dtype's largest."""
    sizes = jnp.abs(rows)
    # An infinite channel saturates, and must not make the scale infinite too.
    largest = jnp.where(sizes == jnp.inf, 0.0, sizes).max(axis=-1)
    return jnp.maximum(largest * (1 / limits(dtype)[1]), LEAST_SCALE)


def unscale(
    rows: jax.Array, scales: jax.Array, divide: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """Divides float32 rows by their scales, any of which may be 0."""
    return jnp.where(rows == 0, rows, divide(rows, scales))


def quantize(rows: jax.Array, dtype: np.dtype) -> jax.Array:
    """Saturates and rounds. A plain cast to float8_e4m3fn turns 465 into NaN."""
    if dtype != jnp.int8:
        return jnp.clip(rows, *limits(dtype)).astype(dtype)
    rows = jnp.clip(jnp.where(rows == rows, rows, 0.0), *limits(dtype))  # int8 has no NaN.
    return lax.round(rows, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32).astype(dtype)
