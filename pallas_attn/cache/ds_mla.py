"""The format "fp8_ds_mla": DeepSeek V3.2's rows of 656 bytes, as vLLM and FlashMLA hold them.

    bytes    0 to 511      the latent, in float8_e4m3fn
    bytes  512 to 527      a float32 scale for each group of 128 of its channels
    bytes  528 to 655      the rotary key, in bfloat16

`group_scales` and `quantize` run in XLA and inside the Mosaic kernel.
"""

import jax
import jax.numpy as jnp
from jax import lax

LATENT = 512
ROTARY = 64
WIDTH = LATENT + ROTARY
GROUP = 128
NUM_GROUPS = LATENT // GROUP

SCALES_BYTE = LATENT
ROTARY_BYTE = SCALES_BYTE + 4 * NUM_GROUPS
ROW_BYTES = ROTARY_BYTE + 2 * ROTARY

LARGEST = 448.0  # Of float8_e4m3fn. It is 1.75 * 2^8.
LEAST_EXPONENT = 127 - 13  # Of a scale: 2^-13 is the first power of two above 1e-4.
CARRY_ABOVE_LARGEST = 2**21 - 1  # Added to a float32, it raises the exponent from above 1.75 on.


def decode(rows: jax.Array) -> jax.Array:
    """Returns the float32 `[..., 576]` channels of `[..., 656]` bytes."""
    latent, scales, rotary = jnp.split(rows, [SCALES_BYTE, ROTARY_BYTE], axis=-1)
    latent = latent.view(jnp.float8_e4m3fn).astype(jnp.float32)
    latent *= jnp.repeat(scales.view(jnp.float32), GROUP, axis=-1)
    return jnp.concatenate([latent, rotary.view(jnp.bfloat16).astype(jnp.float32)], axis=-1)


def encode(rows: jax.Array) -> jax.Array:
    """The inverse of `decode`, but for rounding."""
    latent, rotary = jnp.split(rows, [LATENT], axis=-1)
    groups = latent.astype(jnp.float32).reshape(*rows.shape[:-1], NUM_GROUPS, GROUP)
    scales, inverses = group_scales(groups)
    stored = quantize(groups, inverses[..., None]).reshape(latent.shape)
    fields = stored, scales, rotary.astype(jnp.bfloat16)
    return jnp.concatenate([field.view(jnp.uint8) for field in fields], axis=-1)


def group_scales(groups: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the least power of two that brings each group's finite channels within 448.

    Its inverse comes with it, so that no back end's division or logarithm decides a bit.
    """
    sizes = jnp.abs(groups)
    largest = jnp.where(sizes < jnp.inf, sizes, 0.0).max(axis=-1)
    bits = lax.bitcast_convert_type(largest, jnp.int32)
    exponent = jnp.maximum(((bits + CARRY_ABOVE_LARGEST) >> 23) - 8, LEAST_EXPONENT)
    scales = lax.bitcast_convert_type(exponent << 23, jnp.float32)
    return scales, lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)


def quantize(groups: jax.Array, inverses: jax.Array) -> jax.Array:
    """Returns float32 channels as they are stored. An infinite one saturates."""
    return jnp.clip(groups * inverses, -LARGEST, LARGEST).astype(jnp.float8_e4m3fn)
