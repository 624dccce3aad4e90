"""The source that copies contiguous keys and values, which may start at any row of their arrays.

Unless 8 divides both its first row and the array's length, a copy into a buffer that is tiled for
WGMMA silently gives zeros. Such copies go to a second view of the same memory,
which is swizzled but not tiled. The interpreter has neither the rule nor such views.
"""

import dataclasses
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.pools import Pools, pool_of
from pallas_attn.parts.mosaic.pages import Copy, PageSource
from pallas_attn.parts.mosaic.ring import Ring, swizzle_of
from pallas_attn.parts.mosaic.stream import Slab, StreamBuffers, Tile
from pallas_attn.parts.mosaic.versions import RefUnion


def _span(spec: CacheSpec, side: Side) -> int:
    """Returns the channels of a row that lie together in shared memory."""
    return swizzle_of(spec.channels(side), spec.dtype) // spec.dtype.itemsize


def cut_into_copies(spec: CacheSpec, block_kv: int, *, aligned: bool) -> CacheSpec:
    """Returns a spec whose page is one copy. A tiled buffer turns to the next span after 8 rows."""
    one_span = _span(spec, "k") == spec.head_dim and _span(spec, "v") == spec.value_dim
    return dataclasses.replace(spec, page_size=block_kv if aligned or one_span else 8)


def add_views(
    spec: CacheSpec, pools: Pools, slabs: tuple[Slab, ...], buffers: StreamBuffers
) -> tuple[Pools, StreamBuffers]:
    """Returns the pools as `[N, Hkv, spans, channels]`, and buffers with both views of a tile."""

    def with_view(slab: Slab, ring: Ring) -> Ring:
        num_stages, block_kv, _ = ring.tiles_smem.shape
        span = _span(spec, slab.side)
        rows = spec.page_size
        shape = (num_stages, block_kv // rows, slab.width // span, rows, span)
        swizzle = plgpu.SwizzleTransform(span * spec.dtype.itemsize)  # type: ignore[abstract]
        view = plgpu.SMEM(shape, spec.dtype, transforms=(swizzle,))
        return ring._replace(tiles_smem=RefUnion(ring.tiles_smem, view))

    def in_spans(side: Side) -> jax.Array:
        pool = pool_of(pools, side)
        return pool.reshape(*pool.shape[1:3], -1, _span(spec, side))

    loaded = tuple(map(with_view, slabs, buffers.loaded))
    return Pools(in_spans("k"), in_spans("v")), buffers._replace(loaded=loaded)


def take_views(buffers: StreamBuffers) -> tuple[StreamBuffers, tuple[Any, ...]]:
    """Inside a kernel, takes apart the buffers that `add_views` declared."""
    tiles, views = zip(*(tuple(ring.tiles_smem) for ring in buffers.loaded), strict=True)
    loaded = (ring._replace(tiles_smem=x) for ring, x in zip(buffers.loaded, tiles, strict=True))
    return buffers._replace(loaded=tuple(loaded)), views


@dataclasses.dataclass(frozen=True)
class ContiguousSource(PageSource):
    """One KV head of a one-page cache. A request is named by the index of its key 0."""

    views: tuple[Any, ...] | None = None

    def _find(self, request: jax.Array, tile: Tile, index: Any) -> Copy:
        return Copy(index, 0, request + tile.origin + index * self._copy_size, bad=False)

    def _start(self, number: int, copy: Copy, stage: jax.Array, barrier: Any) -> None:
        if self.views is None:
            return super()._start(number, copy, stage, barrier)
        slab = self.stream.slabs[number]
        span = _span(self.spec, slab.side)
        spans = pl.ds(slab.first // span, slab.width // span)
        tokens = pl.ds(copy.offset, self._copy_size)
        source = pool_of(self.pools_gmem, slab.side).at[tokens, self.head, spans]
        to = self.views[number].at[stage, copy.index].transpose((1, 0, 2))
        plgpu.copy_gmem_to_smem(source, to, barrier)
