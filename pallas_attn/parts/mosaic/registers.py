"""Layouts that say which of a warpgroup's 128 threads holds which element of an array."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention import softmax

WGMMA = plgpu.Layout.WGMMA
PER_ROW = WGMMA.reduce(1)  # One number for each row of a WGMMA array.

# WGMMA's rows, with eight neighbouring columns per thread: 16 bytes of a 16-bit array.
WIDE = plgpu.Layout.WGMMA_UPCAST_4X


def _with_columns(count: int) -> Any:
    tiles = ((64, 4 * count), (16, 4 * count), (8, 4 * count), (count,))
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), (-7,), (-3, -2), vector_dim=-1)


# The same for 16 bytes of a float32 array, and of a quantised one.
BY_FOUR = _with_columns(4)
WIDEST = _with_columns(16)

SCALAR = plgpu.Layout.WG_SPLAT(())

# Eight bytes per thread, with consecutive lanes on consecutive rows. Under a swizzle both
# the 8-byte loads and the 16-byte stores of the converted numbers are free of bank conflicts.
CONVERTING = plgpu.Layout.TILED(
    plgpu.Tiling(((32, 32), (8, 32), (8,))), warp_dims=(-5,), lane_dims=(-2, -3), vector_dim=-1
)


def _tiled(tiles: Any, warp_dims: Any, lane_dims: Any) -> Any:
    """Returns a layout in the canonical form that Mosaic requires: without axes of size 1."""
    canonical = mgpu.TiledLayout(
        plgpu.Tiling(tiles), warp_dims, lane_dims, vector_dim=-1, _check_canonical=False
    ).canonicalize()
    return plgpu.Layout.TILED(
        canonical.tiling, canonical.warp_dims, canonical.lane_dims, canonical.vector_dim
    )


def vector_layout(size: int) -> Any:
    """Deals a power of two of elements out to the threads. Spare threads hold copies."""

    def with_copies(dim: int, copies: int) -> tuple[Any, ...]:
        return (dim,) if copies == 1 else (plgpu.Replicated(copies), dim)

    threads = min(size, 128)
    lanes = min(size, 32)
    vector = size // threads
    tiles = ((size,), (lanes * vector,), (vector,))
    return _tiled(tiles, with_copies(-3, 4 * lanes // threads), with_copies(-2, 32 // lanes))


ACROSS_LANES = vector_layout(32)  # Each warp has a copy.


def matrix_layout(
    columns: int, lanes: int = 32, *, most_vector: int = 4, copied: bool = False
) -> Any:
    """Deals each row's columns to `lanes` threads. Warps take rows in turn, or each has a copy."""
    rows = 32 // lanes
    vector = min(columns // lanes, most_vector)
    tiles = (rows, lanes * vector), (vector,)
    if copied:
        return _tiled(tiles, (plgpu.Replicated(4),), (-3, -2))
    return _tiled(((4 * rows, lanes * vector), *tiles), (-5,), (-3, -2))


def iota(shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    """Returns each element's index along `axis`."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout)


def spread(layout: Any, x: jax.Array, like: jax.Array) -> jax.Array:
    """`softmax.per_row` in the given layout."""
    return plgpu.layout_cast(softmax.per_row(x, like), layout)


def load_per_column(layout: Any, ref: Any, like: jax.Array) -> jax.Array:
    """Loads one number for each column of `like`, and repeats it down the rows."""
    row = plgpu.load(ref, layout=layout.reduce(0), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(row, like.shape, [1]), layout)


def full(shape: tuple[int, ...], value: Any, layout: Any) -> jax.Array:
    """Returns one float32 throughout an array of the given layout."""
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def zeros(shape: tuple[int, ...], layout: Any) -> jax.Array:
    """Returns float32 zeros in the given layout."""
    return full(shape, 0.0, layout)


def per_row_of(layout: Any, rows: int, value: float) -> jax.Array:
    """Returns the same float32 for each row of an array in the given layout."""
    return full((rows,), value, layout.reduce(1))


def empty_state(shape: tuple[int, ...], layout: Any) -> softmax.State:
    """`softmax.empty` in the given layout."""
    acc, *rows = softmax.empty(shape)
    row_max, row_sum = (plgpu.layout_cast(x, layout.reduce(1)) if x.ndim else x for x in rows)
    return softmax.State(plgpu.layout_cast(acc, layout), row_max, row_sum)
