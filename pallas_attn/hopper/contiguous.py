"""Streaming contiguous keys and values, which may start at any row of their arrays.

A copy into a buffer that is tiled for WGMMA needs a start and an array length that are multiples
of 8, and silently gives zeros otherwise. So copies go to a second view of the same memory, which
is swizzled but not tiled. The interpreter has neither the rule nor such views.
"""

import dataclasses
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.cache import pool_of
from pallas_attn.hopper.pages import Buffers, Copy, PageStream, Tile
from pallas_attn.hopper.ring import swizzle_of
from pallas_attn.layouts import CacheSpec, Side


def _span(spec: CacheSpec) -> int:
    """Returns the channels that lie together in shared memory."""
    return swizzle_of(spec.head_dim, spec.dtype) // spec.dtype.itemsize


def copy_size(spec: CacheSpec, block_kv: int, *, aligned: bool) -> int:
    """Returns the keys in a copy. A tiled buffer interleaves a row's spans every 8 rows."""
    return block_kv if aligned or _span(spec) == spec.head_dim else 8


def in_spans(spec: CacheSpec, pool: jax.Array) -> jax.Array:
    """Returns a one-page pool as `[N, Hkv, spans, channels]`, the form that unaligned copies read."""
    return pool.reshape(*pool.shape[1:3], -1, _span(spec))


def add_views(spec: CacheSpec, buffers: Buffers, size: int) -> Buffers:
    """Declares the second view of each tile that is loaded."""
    depth, block_kv, _ = (tiles := buffers.loaded["k"].tiles_smem).shape
    shape = (depth, block_kv // size, spec.head_dim // _span(spec), size, _span(spec))
    swizzle = plgpu.SwizzleTransform(swizzle_of(spec.head_dim, spec.dtype))  # type: ignore[abstract]
    both = plgpu.RefUnion(tiles, plgpu.SMEM(shape, spec.dtype, transforms=(swizzle,)))
    return buffers._replace(loaded={s: r._replace(tiles_smem=both) for s, r in buffers.loaded.items()})


def split_views(buffers: Buffers) -> tuple[Buffers, dict[Side, Any]]:
    """Undoes `add_views` inside the kernel. Returns the buffers and the second views."""
    pairs = {side: tuple(ring.tiles_smem) for side, ring in buffers.loaded.items()}
    loaded = {s: ring._replace(tiles_smem=pairs[s][0]) for s, ring in buffers.loaded.items()}
    return buffers._replace(loaded=loaded), {side: pair[1] for side, pair in pairs.items()}


@dataclasses.dataclass(frozen=True)
class ContiguousStream(PageStream):
    """One KV head of a one-page cache. A request is named by the index of its key 0.

    `spec.page_size` is the keys in a copy, and `views` is None if all copies are aligned.
    """

    views: dict[Side, Any] | None

    def _find(self, request: jax.Array, tile: Tile, index: Any) -> Copy:
        return Copy(index, 0, request + tile.origin + index * self._copy_size, bad=False)

    def _start(self, side: Side, copy: Copy, slot: jax.Array, barrier: Any) -> None:
        if self.views is None:
            return super()._start(side, copy, slot, barrier)
        pool: Any = pool_of(self.cache_gmem, side)
        to = self.views[side].at[slot, copy.index].transpose((1, 0, 2))
        plgpu.copy_gmem_to_smem(pool.at[pl.ds(copy.offset, self._copy_size), self.head], to, barrier)
