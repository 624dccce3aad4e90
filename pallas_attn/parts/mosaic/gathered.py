"""The sources whose producer gathers a tile row by row: for a selection, and for "fp8_ds_mla".

    16-bit rows:  pool --cp.async-----------------> stream
    other rows:   pool --> registers --> convert --> stream

So they need no converter, and shared memory holds only tiles that are ready to multiply. Keys that
do not count become zeros. With a selection, a request is a row of it, and a key is a column.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.cache import ds_mla
from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.pools import Pools
from pallas_attn.parts.mosaic import dequantize
from pallas_attn.parts.mosaic.exchange import meet_all
from pallas_attn.parts.mosaic.lookup import Ahead, Lookup, Places
from pallas_attn.parts.mosaic.registers import WIDEST, spread
from pallas_attn.parts.mosaic.ring import Ring, swizzled
from pallas_attn.parts.mosaic.row_copies import (
    COPYING,
    CopiedRing,
    StoredRing,
    copy_rows,
    store_rows,
)
from pallas_attn.parts.mosaic.rows import gather_rows, prefetch_by_lanes
from pallas_attn.parts.mosaic.source import TileSource
from pallas_attn.parts.mosaic.stream import Slab, StreamBuffers, Tile, scaled_sides
from pallas_attn.parts.mosaic.versions import store_small

_PART = ds_mla.GROUP  # The channels that are converted at once.
_PARTS_BEHIND_L2 = 2  # Those that load meanwhile. One or three lose over 10%.


def declare(
    spec: CacheSpec,
    pools: Pools,
    slabs: tuple[Slab, ...],
    block_kv: int,
    dtype: DTypeLike,
    *,
    num_stages: int,
    interpret: bool,
) -> StreamBuffers:
    """Declares a stream's buffers, with room for `num_stages` tiles in `dtype`."""
    kind = Ring if interpret else StoredRing if spec.dtype.itemsize == 1 else CopiedRing

    def ring(slab: Slab) -> Ring:
        stages = 1 if slab.single_stage else num_stages
        return kind.declare(swizzled((stages, block_kv, slab.width), dtype))

    row = plgpu.SMEM((num_stages + 1, block_kv), jnp.float32)
    scales = dict.fromkeys(scaled_sides(spec, pools), row)
    return StreamBuffers(tuple(map(ring, slabs)), None, {}, scales, bad_page=None, live=row)


def open_rings(buffers: Any, *, interpret: bool) -> None:
    """Every warpgroup starts with this."""
    if not interpret:
        for ring in buffers.loaded:
            ring.open()
        meet_all(None, interpret=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatheredSource(TileSource):
    """One KV head of a 16-bit cache."""

    selection_gmem: Any
    interpret: bool

    layout: ClassVar[Any] = COPYING

    def start(self, request: jax.Array, tile: Tile) -> Any:
        """Producer: returns what `gather` needs for a split's first tile."""
        return self._lookup(request).start(tile, depth=1)

    def gather(self, request: jax.Array, tile: Tile, ahead: Any) -> Any:
        """Producer: fills a tile, and returns the same for the next."""
        stream = self.stream
        lookup = self._lookup(request)
        places = lookup.place(tile, ahead.found[0])
        ahead = lookup.advance(tile, ahead)
        for slab, ring in zip(stream.slabs, stream.operands, strict=True):
            source = *self.rows(places, slab.side), places.live, slab.channels
            copy_rows(*source, ring.await_room(tile.step), interpret=self.interpret)
            if slab == stream.slabs[0]:
                store_small(stream.live_keys(tile), places.live.astype(jnp.float32))
            ring.publish(tile.step)
        return ahead

    def _lookup(self, row: jax.Array) -> Lookup:
        request = row
        indices_gmem = None
        if self.selection_gmem is not None:
            selection_gmem, ids_gmem = self.selection_gmem
            request = row if ids_gmem is None else ids_gmem[row]
            indices_gmem = selection_gmem.at[(row, self.head) if selection_gmem.ndim == 3 else row]
        return self.lookup(request, self.layout.reduce(1), indices_gmem, interpret=self.interpret)


class _Part(NamedTuple):
    """Some channels of a tile, as they are stored."""

    values: jax.Array
    scales: jax.Array | None = None  # Those that "fp8_ds_mla" has for them.


class _Loaded(NamedTuple):
    """What the producer holds of a tile before its step."""

    parts: list[_Part]
    scales: dict[Side, jax.Array]
    ahead: Ahead


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertingSource(GatheredSource):
    """One KV head of a cache of bytes, whose tiles pass through registers a part at a time.

    Attributes:
      prefetches: Whether the next tile waits in L2, since registers have no room for it.
    """

    prefetches: bool

    layout: ClassVar[Any] = WIDEST

    @property
    def _parts(self) -> list[tuple[Slab, int]]:
        """Each part's slab, and its first channel there."""
        return [(slab, first) for slab in self.stream.slabs for first in _firsts(slab)]

    @property
    def _parts_ahead(self) -> int:
        return _PARTS_BEHIND_L2 if self.prefetches else 2 * len(self._parts)

    def start(self, request: jax.Array, tile: Tile) -> _Loaded:
        """See `GatheredSource`."""
        lookup = self._lookup(request)
        ahead = lookup.start(tile, depth=2)
        places = lookup.place(tile, ahead.found[0])
        parts = [self._load(places, *part) for part in self._parts[: self._parts_ahead]]
        self._prefetch(places)
        return _Loaded(parts, self._load_scales(places), ahead)

    def gather(self, request: jax.Array, tile: Tile, loaded: _Loaded) -> _Loaded:
        """See `GatheredSource`."""
        stream = self.stream
        lookup = self._lookup(request)
        places, following = (lookup.place(tile, found) for found in loaded.ahead.found)
        self._prefetch(following)
        ahead = lookup.advance(tile, loaded.ahead)
        scales = self._load_scales(following)
        in_flight = list(loaded.parts)
        both_tiles = [(where, *part) for where in (places, following) for part in self._parts]
        waiting = both_tiles[len(in_flight) :]

        for slab, ring in zip(stream.slabs, stream.operands, strict=True):
            for first in _firsts(slab):
                while waiting and len(in_flight) <= self._parts_ahead:
                    in_flight.append(self._load(*waiting.pop(0)))
                if first == 0:
                    tile_smem = ring.await_room(tile.step)
                values = self._convert(in_flight.pop(0), places.lost, tile_smem.dtype)
                store_rows(values, places.live, first, tile_smem, interpret=self.interpret)
            if slab == stream.slabs[0]:
                store_small(stream.live_keys(tile), places.live.astype(jnp.float32))
                for side, raw in loaded.scales.items():
                    store_small(stream.token_scales(side, tile), jnp.where(places.live, raw, 0.0))
            ring.publish(tile.step)
        return _Loaded(in_flight, scales, ahead)

    def _prefetch(self, places: Places) -> None:
        for side in self.spec.sides if self.prefetches else ():
            prefetch_by_lanes(*self.rows(places, side), WIDEST, interpret=self.interpret)

    def _load_scales(self, places: Places) -> dict[Side, jax.Array]:
        read = functools.partial(gather_rows, layout=WIDEST.reduce(1), interpret=self.interpret)
        return {side: read(*self.token_scales(places, side)) for side in self.stream.buffers.scales}

    def _load(self, places: Places, slab: Slab, first: int) -> _Part:
        """Starts to load the part of a slab that begins with its channel `first`."""
        channels = slice(slab.first + first, slab.first + min(first + _PART, slab.width))
        rows = self.rows(places, slab.side)
        read = functools.partial(gather_rows, *rows, interpret=self.interpret)
        if not self.spec.is_ds_mla:
            return _Part(read(WIDEST, channels=channels))
        if channels.start == ds_mla.LATENT:
            rotary = slice(ds_mla.ROTARY_BYTE // 2, None)
            return _Part(read(WIDEST, channels=rotary, view=jnp.bfloat16))
        scale = ds_mla.SCALES_BYTE // 4 + channels.start // ds_mla.GROUP
        return _Part(
            read(WIDEST, channels=channels, view=jnp.float8_e4m3fn),
            read(WIDEST.reduce(1), channels=scale, view=jnp.float32),
        )

    def _convert(self, part: _Part, lost: jax.Array, dtype: DTypeLike) -> jax.Array:
        """In dense decode a key with no page is live. It becomes NaN, and so does its request."""
        values = part.values
        if values.dtype.itemsize == 1:
            values = dequantize.convert(values, jnp.float16, WIDEST, interpret=self.interpret)
        if part.scales is not None:
            scales = jnp.where(lost, jnp.nan, part.scales)
            values = values.astype(jnp.float32) * spread(WIDEST, scales, values)
        return dequantize.recast(values, dtype)


def _firsts(slab: Slab) -> range:
    return range(0, slab.width, _PART)
