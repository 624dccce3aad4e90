"""The source that copies tiles from a paged cache.

The producer looks up pages and issues TMA copies. Where a tile has four or more, its warps take a
quarter each, which leaves more issue slots to the consumers. That gains 7% on prefill with a window
of 4096 and pages of 16. In a wide CTA they take a slab each instead, so that no slab waits for
another's stage. That gains 10% on prefill at head size 512.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.cache.pools import Pools, pool_of, scale_of
from pallas_attn.parts.mosaic import converter, vectorized
from pallas_attn.parts.mosaic.config import needs_converter
from pallas_attn.parts.mosaic.ring import Ring, swizzle_of, swizzled
from pallas_attn.parts.mosaic.source import TileSource
from pallas_attn.parts.mosaic.stream import (
    Slab,
    StreamBuffers,
    Tile,
    clear_dead_values,
    is_wide,
    scaled_sides,
)

_WARPS = 4  # They share a tile's copies, if it has so many.
_MIN_COPY = 32  # Scales per TMA copy: Pallas needs a multiple of 128 bytes.
_MOST_PREFETCHED = 256  # Channels at once. TMA takes no more.


class Copy(NamedTuple):
    """Where one of a tile's equal runs of keys lies."""

    index: Any
    page: Any
    offset: Any
    bad: Any  # Whether the table named a page outside the pool.


def as_copied(spec: CacheSpec, pools: Pools) -> Pools:
    """Returns the pools in the shapes that a `PageSource` takes. Nothing moves."""
    return vectorized.in_lines(spec, pools) if spec.layout == "vectorized" else pools


def _keys_per_copy(spec: CacheSpec, alignment: int) -> int:
    """A copy never crosses a page."""
    size = math.gcd(spec.page_size, alignment)
    if spec.axes("v")[-1] == "token":  # Then they make a row, which is swizzled.
        return min(size, vectorized.LINE_BYTES // spec.dtype.itemsize)
    return size


def declare(
    spec: CacheSpec,
    pools: Pools,
    slabs: tuple[Slab, ...],
    block_kv: int,
    *,
    num_stages: int,
    converted_stages: int,
    consumers: int = 1,
    alignment: int | None = None,
) -> StreamBuffers:
    """Declares a stream's buffers: `num_stages` tiles, and any converted copies of them."""
    converts = needs_converter(spec)
    copy_size = _keys_per_copy(spec, alignment or block_kv)
    copies = block_kv // copy_size
    scaled = scaled_sides(spec, pools)

    def loaded(slab: Slab) -> Ring:
        swizzle = swizzle_of(spec.stored_channels(slab.side), spec.dtype)
        stages = 1 if slab.single_stage else num_stages
        tiles = swizzled((stages, block_kv, slab.width), spec.dtype, swizzle)
        if spec.layout == "vectorized":
            tiles = vectorized.declare_tiles(spec, slab.side, stages, copies, copy_size)
        return Ring.declare(
            tiles,
            arrivals=copies * (1 + len(scaled)) if slab == slabs[0] else copies,
            consumers=1 if converts else consumers,
        )

    dtype = jnp.float16 if spec.is_quantized else spec.dtype
    converted = converter.declare(slabs, block_kv, dtype, converted_stages, consumers)
    raw_scales = plgpu.SMEM((num_stages, copies, max(copy_size, _MIN_COPY)), jnp.float32)
    scales = plgpu.SMEM((converted_stages + 1, block_kv), jnp.float32)
    # Step s writes record `s % records`. While a consumer reads that of a step that it has just
    # freed, the rings let the producer get at most `num_stages + converted_stages` steps further.
    # So any larger number of records is safe, and this one is for up to four converted stages.
    records = 2 * num_stages + 4
    shares_copies = copies >= _WARPS and not is_wide(slabs)
    return StreamBuffers(
        loaded=tuple(map(loaded, slabs)),
        converted=converted if converts else None,
        raw_scales=dict.fromkeys(scaled, raw_scales),
        scales=dict.fromkeys(scaled, scales),
        bad_page=plgpu.SMEM((records, _WARPS if shares_copies else 1), jnp.int32),
    )


@dataclasses.dataclass(frozen=True)
class PageSource(TileSource):
    """One KV head of a paged cache.

    Attributes:
      prefetches: Whether a tile is called into L2 while it waits for room in shared memory.
        It may be traced.
    """

    prefetches: Any = False

    @property
    def _copy_size(self) -> int:
        return _keys_per_copy(self.spec, self.stream.alignment or self.stream.block_kv)

    def _record(self, step: jax.Array) -> jax.Array:
        return lax.rem(step, self.stream.buffers.bad_page.shape[0])

    def load(self, request: jax.Array, tile: Tile) -> None:
        """Producer: starts a tile's copies."""
        self._share_out(functools.partial(self._load_share, request, tile))
        if self._clears:
            pl.when(tile.has_dead_keys())(lambda: self._clear_and_hand_on(tile))

    def close(self, steps: jax.Array) -> None:
        """Producer: ends the kernel."""
        if not is_wide(self.stream.slabs):
            return super().close(steps)
        rings = self.stream.buffers.loaded
        self._share_out(lambda _, numbers: rings[numbers[0]].close(steps))

    @property
    def _clears(self) -> bool:
        """Whether the producer clears dead values, since no one consumer could."""
        return self.stream.shares_tiles and self.stream.arrives_unwritten

    def _share_out(self, run: Callable[[Any, Sequence[int]], None]) -> None:
        """Has each warp call `run` with its share of the copies, and the numbers of its slabs."""
        numbers = range(len(self.stream.slabs))

        def one_slab(warp: Any) -> None:
            for number in numbers:
                pl.when(warp == number)(functools.partial(run, 0, [number]))

        if is_wide(self.stream.slabs):
            plgpu.warp_map(one_slab)
        elif self.stream.buffers.bad_page.shape[1] > 1:
            plgpu.warp_map(lambda warp: run(warp, numbers))
        else:
            run(0, numbers)  # Every warp stores the same `bad_page`, so their race is harmless.

    def _load_share(
        self, request: jax.Array, tile: Tile, share: Any, numbers: Sequence[int]
    ) -> None:
        slabs = self.stream.slabs
        rings = self.stream.buffers.loaded
        bad_page = self.stream.buffers.bad_page
        each = tile.size // self._copy_size // bad_page.shape[1]
        copies = [self._find(request, tile, share * each + i) for i in range(each)]
        if 0 in numbers:
            bad = functools.reduce(jnp.logical_or, (copy.bad for copy in copies))
            previous = bad_page.at[self._record(tile.step - 1)]
            before = lax.cond(tile.step > 0, lambda: previous[share], lambda: jnp.int32(-1))
        if self.prefetches is not False:
            must_wait = tile.step >= rings[0].num_stages
            prefetch = functools.partial(self._prefetch, [slabs[n] for n in numbers], copies)
            pl.when(must_wait & self.prefetches)(prefetch)

        for number in numbers:
            ring = rings[number]
            _, filled = ring.reserve(tile.step)
            stage = ring.stage(tile.step)
            if number == 0:
                bad_page[self._record(tile.step), share] = jnp.where(bad, tile.step, before)
            if self._clears and slabs[number].is_value:
                filled = ring.filled.at[jnp.where(tile.has_dead_keys(), ring.num_stages, stage)]
            for copy in copies:
                self._start(number, copy, stage, filled)

    def _clear_and_hand_on(self, tile: Tile) -> None:
        for _, ring in self.stream.values:
            plgpu.barrier_wait(ring.filled.at[ring.num_stages])
            clear_dead_values(tile, ring.tile(tile.step))
            plgpu.commit_smem()
            for _ in range(tile.size // self._copy_size):
                plgpu.barrier_arrive(ring.filled.at[ring.stage(tile.step)])

    def _find(self, request: jax.Array, tile: Tile, index: Any) -> Copy:
        spec = self.spec
        size = self._copy_size
        # A copy with no live key repeats the nearest live one, which L2 then serves. So no
        # table entry or page outside [start, stop) is ever read.
        first, last = (lax.div(key, size) * size for key in (tile.start, tile.stop - 1))
        key = jnp.clip(tile.origin + index * size, first, last)
        entry = self.table_gmem[request, lax.div(key, spec.page_size)]
        page = jnp.clip(entry, 0, spec.num_pages - 1)
        return Copy(index, page, lax.rem(key, spec.page_size), page != entry)

    def _in_pool(self, slab: Slab, copy: Copy) -> Any:
        pool = pool_of(self.pools_gmem, slab.side)
        if self.spec.layout == "vectorized":
            tokens = vectorized.in_page(self.spec, slab.side, copy.offset, self._copy_size)
            return pool.at[(*self._layer_index, copy.page, self.head, *tokens)]
        run = pl.ds(copy.offset, self._copy_size)
        *rows, _ = self.spec.row_index(slab.side, copy.page, run, self.head)
        return pool.at[(*self._layer_index, *rows, slab.channels)]

    def _prefetch(self, slabs: list[Slab], copies: list[Copy]) -> None:
        for slab, copy in itertools.product(slabs, copies):
            width = min(slab.width, _MOST_PREFETCHED)
            for first in range(slab.first, slab.first + slab.width, width):
                plgpu.async_prefetch(self._in_pool(slab._replace(first=first, width=width), copy))

    def _start(self, number: int, copy: Copy, stage: jax.Array, barrier: Any) -> None:
        size = self._copy_size
        source = self._in_pool(self.stream.slabs[number], copy)
        place = copy.index if self.spec.layout == "vectorized" else pl.ds(copy.index * size, size)
        to = self.stream.buffers.loaded[number].tiles_smem.at[stage, place]
        plgpu.copy_gmem_to_smem(source, to, barrier)
        if number == 0:
            self._load_scales(copy.page, copy.offset, (stage, copy.index), barrier)

    def _load_scales(self, page: jax.Array, offset: jax.Array, to: Any, filled: Any) -> None:
        for side, scales_smem in self.stream.buffers.raw_scales.items():
            scales = scale_of(self.pools_gmem, side)
            tokens = pl.ds(offset, scales_smem.shape[-1])  # TMA fills in zeros past the page.
            index = self.spec.scale_index(scales, self._layer_index, self.head, page, tokens)
            plgpu.copy_gmem_to_smem(scales.at[index], scales_smem.at[to], filled)

    def _missed_a_page(self, first: jax.Array, last: jax.Array) -> jax.Array:
        recent = self.stream.buffers.bad_page.at[self._record(last)]
        return functools.reduce(jnp.maximum, (recent[i] for i in range(recent.shape[0]))) >= first
