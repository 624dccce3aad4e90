"""The converter: the warpgroup that turns a stream's FP8 tiles into float16.

Hopper cannot multiply FP8 by a 16-bit number. Converting to float16 is exact, and the one
conversion that the hardware has. Scales stay off the tiles, and are applied to the scores and to P.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.integers import within
from pallas_attn.parts.mosaic import registers
from pallas_attn.parts.mosaic.ring import Ring, swizzle_of, swizzled
from pallas_attn.parts.mosaic.stream import (
    PART_KEYS,
    Slab,
    Stream,
    Tile,
    clear_dead_values,
    for_each_part,
    is_wide,
)
from pallas_attn.parts.mosaic.versions import store_small


def declare(
    slabs: tuple[Slab, ...], block_kv: int, num_stages: int, consumers: int
) -> tuple[Ring, ...]:
    """Declares the rings of float16 tiles."""

    def ring(slab: Slab) -> Ring:
        # A WGMMA's operands share a swizzle, and P has only `block_kv` columns.
        swizzle = swizzle_of(block_kv if slab.is_value else slab.width, jnp.float16)
        tiles = swizzled((num_stages, block_kv, slab.width), jnp.float16, swizzle)
        return Ring.declare(tiles, consumers=consumers)

    return tuple(map(ring, slabs))


def convert(stream: Stream, tile: Tile) -> None:
    """Converts a tile, and prepares its scales."""
    most_elements = 2**12 if is_wide(stream.slabs) else 2**14  # What its registers hold.
    rings = zip(stream.slabs, stream.buffers.loaded, stream.operands, strict=True)
    for slab, loaded, converted in rings:
        fp8_smem = loaded.take(tile.step)
        if tile.size * slab.width <= most_elements:
            fp8 = plgpu.load(fp8_smem, layout=registers.CONVERTING)
            fp16_smem, filled = converted.reserve(tile.step)
            fp16_smem[...] = fp8.astype(jnp.float16)
        else:
            fp16_smem, filled = converted.reserve(tile.step)
            _convert_in_parts(fp8_smem, fp16_smem, most_elements)
        if slab == stream.slabs[0]:
            _prepare_scales(stream, tile, loaded.stage(tile.step))
        if slab.is_value:
            pl.when(tile.has_dead_keys())(functools.partial(clear_dead_values, tile, fp16_smem))
        plgpu.commit_smem()
        plgpu.barrier_arrive(filled)
        loaded.free(tile.step)


def _convert_in_parts(fp8_smem: Any, fp16_smem: Any, elements: int) -> None:
    def convert_part(_: jax.Array, part: Any) -> None:
        fp8 = plgpu.load(fp8_smem.at[part], layout=registers.CONVERTING)
        fp16_smem[part] = fp8.astype(jnp.float16)

    width = min(elements // PART_KEYS, fp8_smem.shape[1])
    for_each_part(fp8_smem, width, convert_part)


def _prepare_scales(stream: Stream, tile: Tile, stage: jax.Array) -> None:
    """Joins the scales of a tile's copies, and makes those of dead keys 0."""
    raw = {}  # Every load is on its way before the first store.
    for side, raw_smem in stream.buffers.raw_scales.items():
        size = tile.size // raw_smem.shape[1]
        layout = registers.vector_layout(size)
        for i in range(raw_smem.shape[1]):
            raw[side, i] = plgpu.load(raw_smem.at[stage, i, :size], layout=layout, optimized=False)
    for (side, i), scales in raw.items():
        keys = tile.origin + i * size + registers.iota((size,), 0, layout)
        to = stream.token_scales(side, tile).at[pl.ds(i * size, size)]
        store_small(to, jnp.where(within(keys, tile.start, tile.stop), scales, 0.0))
