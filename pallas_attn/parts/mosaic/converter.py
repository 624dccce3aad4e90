"""The converter: the warpgroup that turns a stream's tiles into what WGMMA takes.

Hopper cannot multiply FP8 or int8 by a 16-bit number, so quantised tiles become float16. Scales
stay off the tiles, and are applied to the scores and to P.
Tiles of the vectorized layout are regrouped, whatever their dtype.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.parts.mosaic import dequantize, registers, vectorized
from pallas_attn.parts.mosaic.ring import Ring, swizzle_of, swizzled
from pallas_attn.parts.mosaic.stream import (
    PART_ROWS,
    Slab,
    Stream,
    Tile,
    clear_dead_values,
    for_each_part,
    is_wide,
)
from pallas_attn.parts.mosaic.versions import store_small

_REGROUPED_BYTES = 2**13  # At once: 16 registers for each thread.


def declare(
    slabs: tuple[Slab, ...], block_kv: int, dtype: DTypeLike, num_stages: int, consumers: int
) -> tuple[Ring, ...]:
    """Declares the rings of converted tiles."""

    def ring(slab: Slab) -> Ring:
        # A WGMMA's operands share a swizzle, and P has only `block_kv` columns.
        swizzle = swizzle_of(block_kv if slab.is_value else slab.width, dtype)
        shape = (slab.width, block_kv) if slab.is_turned else (block_kv, slab.width)
        return Ring.declare(swizzled((num_stages, *shape), dtype, swizzle), consumers=consumers)

    return tuple(map(ring, slabs))


def convert(stream: Stream, tile: Tile, *, interpret: bool) -> None:
    """Converts a tile, and prepares its scales."""
    most_elements = 2**12 if is_wide(stream.slabs) else 2**14  # What its registers hold.
    regroups = stream.slabs[-1].is_turned
    rings = zip(stream.slabs, stream.buffers.loaded, stream.operands, strict=True)
    for slab, loaded, converted in rings:
        raw_smem = loaded.take(tile.step)
        if regroups:
            tile_smem, filled = _regroup(raw_smem, converted, tile.step, interpret=interpret)
        elif tile.size * slab.width <= most_elements:
            raw = plgpu.load(raw_smem, layout=registers.CONVERTING)
            tile_smem, filled = converted.reserve(tile.step)
            tile_smem[...] = _for(tile_smem, raw, interpret=interpret)
        else:
            tile_smem, filled = converted.reserve(tile.step)
            _convert_in_parts(raw_smem, tile_smem, most_elements, interpret=interpret)
        if slab == stream.slabs[0]:
            _prepare_scales(stream, tile, loaded.stage(tile.step))
        if slab.is_value:
            clear = functools.partial(clear_dead_values, tile, tile_smem, is_turned=slab.is_turned)
            pl.when(tile.has_dead_keys())(clear)
        plgpu.commit_smem()
        plgpu.barrier_arrive(filled)
        loaded.free(tile.step)


def _regroup(
    raw_smem: Any, converted: Ring, step: jax.Array, *, interpret: bool
) -> tuple[Any, Any]:
    """Fills a stage from a vectorized tile. Returns it, and its barrier."""
    _, num_rows, num_columns = converted.tiles_smem.shape
    fitting = _REGROUPED_BYTES // (num_columns * raw_smem.dtype.itemsize)
    at_once = max(fitting // PART_ROWS, 1) * PART_ROWS
    for first in range(0, num_rows, at_once):
        rows = range(num_rows)[first : first + at_once]
        part = vectorized.load_rows(raw_smem, rows, num_columns, interpret=interpret)
        if first == 0:
            tile_smem, filled = converted.reserve(step)
        tile_smem[rows.start : rows.stop] = _for(tile_smem, part, interpret=interpret)
    return tile_smem, filled


def _convert_in_parts(raw_smem: Any, tile_smem: Any, elements: int, *, interpret: bool) -> None:
    def convert_part(_: Any, part: Any) -> None:
        raw = plgpu.load(raw_smem.at[part], layout=registers.CONVERTING)
        tile_smem[part] = _for(tile_smem, raw, interpret=interpret)

    width = min(elements // PART_ROWS, raw_smem.shape[1])
    for_each_part(raw_smem, width, convert_part)


def _for(tile_smem: Any, raw: jax.Array, *, interpret: bool) -> jax.Array:
    return dequantize.convert(raw, tile_smem.dtype, registers.CONVERTING, interpret=interpret)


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
        store_small(to, jnp.where(tile.is_live(keys), scales, 0.0))
