"""Keeping float32 rows in float16, each in a unit of its own, so that no range is lost."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.softmax import FLOAT16_BOOST
from pallas_attn.parts.mosaic.lanes import row_maxima
from pallas_attn.parts.mosaic.registers import WGMMA, spread

UNIT_CHANNELS = 256  # So many channels of a row share a unit: those that one warpgroup holds.


class Packed(NamedTuple):
    """Rows whose real values are `values` times `units`."""

    values: Any  # float16 [..., rows, channels]
    units: Any  # float32 [channels / 256, ..., rows]

    @classmethod
    def declare(cls, like: Any) -> "Packed":
        """Returns the types that hold a float32 array of `[partials, rows, channels]`."""
        partials, rows, channels = like.shape
        units = jax.ShapeDtypeStruct((channels // UNIT_CHANNELS, partials, rows), jnp.float32)
        return cls(jax.ShapeDtypeStruct(like.shape, jnp.float16), units)


def power_of_two(largest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the unit in which each row's largest magnitude is near 2^14, and its inverse."""
    exponent = lax.bitcast_convert_type(largest.astype(jnp.float32), jnp.int32) >> 23
    exponent = jnp.maximum(exponent - FLOAT16_BOOST, 1)
    unit = lax.bitcast_convert_type(exponent << 23, jnp.float32)
    return unit, lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)


def pack(rows: jax.Array) -> Packed:
    """Packs a WGMMA's result. An element keeps 11 bits if within 2^-28 of its row's largest."""
    unit, inverse = power_of_two(row_maxima(jnp.abs(rows)))
    return Packed((rows * spread(WGMMA, inverse, rows)).astype(jnp.float16), unit)
