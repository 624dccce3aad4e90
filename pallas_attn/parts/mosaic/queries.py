"""Bringing a block of query rows into shared memory, where WGMMA reads them.

They must not stay in registers: ptxas 12.9 and 13.0 can overwrite a WGMMA's register operand while
a later turn of the loop still needs it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.checks import FLOAT32_TINY
from pallas_attn.parts.mosaic.packed import power_of_two
from pallas_attn.parts.mosaic.registers import spread
from pallas_attn.parts.mosaic.rows import gather_rows

_MOST_ELEMENTS = 64 * 256  # Of those that a warpgroup holds at once: 64 registers for each thread.


def stage_queries(
    q_gmem: Any,
    rows: jax.Array,
    layout: Any,
    q_smem: Any,
    scale: Any,
    *,
    positive: bool,
    meanwhile: Callable[[], None] = lambda: None,
    interpret: bool,
) -> Any:
    """Copies rows of q, or row 0 for negative ones. Returns what their scores need for `scale`.

    With `positive`, the queries take the scale's sign, and the result is above 0. `meanwhile` runs
    while the loads are on their way.

    bfloat16 queries meet a quantised cache in float16. Multiplying each row by a power of two makes
    that exact, whatever its range, for every channel within 2^-28 of the row's largest.
    """
    num_rows, width = q_smem.shape
    step = _MOST_ELEMENTS // num_rows
    parts = [slice(first, min(first + step, width)) for first in range(0, width, step)]
    rows = jnp.maximum(rows, 0)

    def gather(part: int) -> jax.Array:
        return gather_rows(q_gmem, rows, layout, channels=parts[part], interpret=interpret)

    read: Callable[[int], jax.Array] = functools.cache(gather) if len(parts) == 1 else gather
    sign = None
    if positive and not (isinstance(scale, float) and scale > 0):
        sign = jnp.sign(scale).astype(q_gmem.dtype)
    inverse = None
    if q_gmem.dtype != q_smem.dtype:
        maxima = (jnp.abs(read(part)).max(axis=1) for part in range(len(parts)))
        unit, inverse = power_of_two(functools.reduce(jnp.maximum, maxima))
        scale *= unit

    for part, channels in enumerate(parts):
        q = read(part)
        if part == 0:
            meanwhile()
        if sign is not None:
            q *= sign
        if inverse is not None:
            q *= spread(layout, inverse.astype(q.dtype), q)
        if part == 0:
            plgpu.commit_smem()  # Every warp has finished with the last queries.
        q_smem[:, channels] = q.astype(q_smem.dtype)
    plgpu.commit_smem()
    return above_zero(scale) if positive else scale


def above_zero(scale: Any) -> Any:
    """Returns the scale of queries that were staged with `positive`, and not converted."""
    if isinstance(scale, float):
        return max(abs(scale), FLOAT32_TINY)
    return jnp.maximum(jnp.abs(scale), FLOAT32_TINY)
