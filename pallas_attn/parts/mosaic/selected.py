"""The source that gathers selected keys and values, which may lie anywhere in a paged cache.

Hopper's TMA cannot gather rows into a swizzled tile. So the producer's threads read their own rows
into registers, convert them if they are quantised, and store the tile themselves.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.cache.pools import Pools, pool_of, scale_of
from pallas_attn.core import checks
from pallas_attn.core.integers import within
from pallas_attn.parts.mosaic import dequantize, registers
from pallas_attn.parts.mosaic.registers import WIDE
from pallas_attn.parts.mosaic.ring import Ring, swizzled
from pallas_attn.parts.mosaic.rows import gather_rows
from pallas_attn.parts.mosaic.source import TileSource
from pallas_attn.parts.mosaic.stream import Slab, StreamBuffers, Tile, scaled_sides
from pallas_attn.parts.mosaic.versions import store_small

_KEYS = WIDE.reduce(1)  # One number for each key.
_MOST_CHANNELS = 576  # Of a tile that fits the producer's registers whole.


class Found(NamedTuple):
    """For each key of a tile, what the selection and the page table say. Either can be invalid."""

    position: jax.Array
    page: jax.Array


def declare(
    spec: CacheSpec,
    pools: Pools,
    slabs: tuple[Slab, ...],
    block_kv: int,
    dtype: DTypeLike,
    *,
    num_stages: int,
) -> StreamBuffers:
    """Declares a stream's buffers, with room for `num_stages` tiles in `dtype`."""
    rings = (Ring.declare(swizzled((num_stages, block_kv, slab.width), dtype)) for slab in slabs)
    row = plgpu.SMEM((num_stages + 1, block_kv), jnp.float32)
    scales = dict.fromkeys(scaled_sides(spec, pools), row)
    return StreamBuffers(tuple(rings), None, {}, scales, bad_page=None, live=row)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectedSource(TileSource):
    """One KV head of a cache. A request is a row of the selection, and a key is a column."""

    selection_gmem: Any
    interpret: bool

    def gather(self, row: jax.Array, tile: Tile, found: Found) -> Found:
        """Producer: gathers a tile, with zeros for the keys that do not count.

        It looks the next tile up meanwhile, since those two reads would take as long again.
        """
        spec = self.spec
        stream = self.stream
        following = self._read_indices(row, tile._replace(origin=tile.origin + tile.size))
        page, token, live = self._place(row, tile, found)
        layer = sum(self._layer_index)
        read = functools.partial(self._rows, layer, page, token)
        # If registers allow, every load is on its way before the first is needed.
        fits = sum(slab.width for slab in stream.slabs) <= _MOST_CHANNELS
        stored = {slab: read(slab) for slab in (stream.slabs if fits else stream.slabs[:1])}
        index = ((layer * spec.num_pages + page) * spec.num_kv_heads + self.head) * spec.page_size
        scales = {
            side: self._gather(scale_of(self.pools_gmem, side), index + token)
            for side in stream.buffers.scales
        }
        found = self._read_table(row, following)
        counts = live.astype(jnp.float32)
        for slab, ring in zip(stream.slabs, stream.buffers.loaded, strict=True):
            rows = stored[slab] if slab in stored else read(slab)
            tile_smem, filled = ring.reserve(tile.step)
            rows = dequantize.convert(rows, tile_smem.dtype, WIDE, interpret=self.interpret)
            tile_smem[...] = jnp.where(registers.spread(WIDE, counts, rows) > 0, rows, 0)
            if slab == stream.slabs[0]:
                store_small(stream.live_keys(tile), counts)
                for side, raw in scales.items():
                    store_small(stream.token_scales(side, tile), jnp.where(live, raw, 0.0))
            plgpu.commit_smem()
            plgpu.barrier_arrive(filled)
        return found

    def _gather(self, ref: Any, index: jax.Array) -> jax.Array:
        return gather_rows(ref, index, _KEYS, interpret=self.interpret)

    def look_up(self, row: jax.Array, tile: Tile) -> Found:
        """Producer: reads a tile's indices and their pages."""
        return self._read_table(row, self._read_indices(row, tile))

    def _keys(self, tile: Tile) -> jax.Array:
        return tile.origin + registers.iota((tile.size,), 0, _KEYS)

    def _read_indices(self, row: jax.Array, tile: Tile) -> jax.Array:
        columns = jnp.minimum(self._keys(tile), tile.stop - 1)
        return self._gather(self.selection_gmem.indices.at[row], columns)

    def _position(self, index: jax.Array) -> jax.Array:
        capacity = self.table_gmem.shape[1] * self.spec.page_size
        return jnp.clip(index, 0, min(capacity - 1, checks.INT32_MAX))

    def _request(self, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns a row of the table that is safe to read, and whether it is the one asked for."""
        ids_gmem = self.selection_gmem.request_ids
        asked = row if ids_gmem is None else ids_gmem[row]
        request = jnp.clip(asked, 0, self.table_gmem.shape[0] - 1)
        return request, request == asked

    def _read_table(self, row: jax.Array, index: jax.Array) -> Found:
        columns = lax.div(self._position(index), self.spec.page_size)
        return Found(index, self._gather(self.table_gmem.at[self._request(row)[0]], columns))

    def _place(self, row: jax.Array, tile: Tile, found: Found) -> tuple[jax.Array, ...]:
        """Returns each key's page and token, which are safe to read, and whether it counts."""
        position = self._position(found.position)
        page = found.page.clip(0, self.spec.num_pages - 1)
        live = within(self._keys(tile), tile.start, jnp.where(self._request(row)[1], tile.stop, 0))
        live &= (position == found.position) & (page == found.page)
        return page, lax.rem(position, self.spec.page_size), live

    def _rows(self, layer: Any, page: jax.Array, token: jax.Array, slab: Slab) -> jax.Array:
        s = self.spec.strides(slab.side)
        size = self.spec.stored_channels(slab.side)
        first = s.first // size + layer * (s.layer // size) + self.head * (s.head // size)
        rows = page * (s.page // size) + token * (s.token.outer // size) + first
        pool = pool_of(self.pools_gmem, slab.side)
        return gather_rows(pool, rows, WIDE, channels=slab.channels, interpret=self.interpret)
