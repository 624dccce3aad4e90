"""Streaming selected keys and values, each of which may lie anywhere in a paged cache.

Hopper's TMA cannot gather rows into a swizzled tile. So the loader's threads read their own rows
into registers, widen them if they are FP8, and store the tile themselves.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn import checks
from pallas_attn.cache import PagedKVCache, pool_of, scale_of
from pallas_attn.hopper import registers
from pallas_attn.hopper.pages import SIDES, Buffers, PageStream, Tile, TokenScales
from pallas_attn.hopper.registers import WIDE
from pallas_attn.hopper.ring import Ring, swizzled
from pallas_attn.hopper.rows import gather_rows
from pallas_attn.hopper.versions import store_small
from pallas_attn.layouts import CacheSpec, Side
from pallas_attn.masks import within

_KEYS = WIDE.reduce(1)  # One number for each key.


def declare(
    spec: CacheSpec, cache: PagedKVCache, block_kv: int, dtype: DTypeLike, *, depth: int
) -> Buffers:
    """Declares a stream's buffers, with room for `depth` tiles each of K and V in `dtype`."""
    ring = Ring.declare(swizzled((depth, block_kv, spec.head_dim), dtype))
    row = plgpu.SMEM((depth + 1, block_kv), jnp.float32)
    sides: tuple[Side, ...] = ("k", "v", "v")
    scales = TokenScales(*(row if spec.per_token(scale_of(cache, s)) else None for s in sides))
    return Buffers(dict.fromkeys(SIDES, ring), None, {}, scales, lost=None, live=row)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelectedStream(PageStream):
    """One KV head of a cache. A request is a row of the selection, and a key is a column."""

    selection_gmem: Any
    interpret: bool

    def load(self, request: jax.Array, tile: Tile) -> None:
        """Loader: gathers a tile, with zeros for the keys that do not count."""
        spec, to = self.spec, self._scale_slot(tile.step)
        page, token, live = self._find_keys(request, tile)
        layer = sum(self._layer_index)
        # Every load is on its way before the first is needed.
        stored = {side: self._rows(side, layer, page, token) for side in SIDES}
        index = ((layer * spec.num_pages + page) * spec.num_kv_heads + self.head) * spec.page_size
        scales = {
            side: self._gather(scale, index + token)
            for side in SIDES
            if spec.per_token(scale := scale_of(self.cache_gmem, side))
        }
        counts = live.astype(jnp.float32)
        for side, ring in self.buffers.loaded.items():
            tile_smem, filled = ring.reserve(tile.step)
            rows = stored[side].astype(tile_smem.dtype)
            tile_smem[...] = jnp.where(registers.spread(WIDE, counts, rows) > 0, rows, 0)
            if side == "k":
                store_small(self.buffers.live.at[to], counts)
                for owner, raw in scales.items():
                    self._store_scales(owner, to, raw, live)
            plgpu.commit_smem()
            plgpu.barrier_arrive(filled)

    def _gather(self, ref: Any, index: jax.Array, layout: Any = _KEYS) -> jax.Array:
        return gather_rows(ref, index, layout, interpret=self.interpret)

    def _find_keys(self, row: jax.Array, tile: Tile) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each key's page and token, which are safe to read, and whether it counts."""
        (indices_gmem, ids_gmem), spec = self.selection_gmem, self.spec
        size, width = self.table_gmem.shape
        asked = row if ids_gmem is None else ids_gmem[row]
        request = jnp.clip(asked, 0, size - 1)
        keys = tile.origin + registers.iota((self.block_kv,), 0, _KEYS)
        index = self._gather(indices_gmem.at[row], jnp.minimum(keys, tile.stop - 1))
        position = jnp.clip(index, 0, min(width * spec.page_size - 1, checks.INT32_MAX))
        entry = self._gather(self.table_gmem.at[request], lax.div(position, spec.page_size))
        page = jnp.clip(entry, 0, spec.num_pages - 1)
        stop = jnp.where(request == asked, tile.stop, 0)
        tests = within(keys, tile.start, stop), position == index, page == entry
        return page, lax.rem(position, spec.page_size), functools.reduce(jnp.logical_and, tests)

    def _rows(self, side: Side, layer: Any, page: jax.Array, token: jax.Array) -> jax.Array:
        s, size = self.spec.strides(side), self.spec.head_dim
        steps = (1, s.first), (layer, s.layer), (self.head, s.head), (page, s.page)
        rows = sum(i * (step // size) for i, step in (*steps, (token, s.token.outer)))
        return self._gather(pool_of(self.cache_gmem, side), rows, WIDE)

    def take_values(self, tile: Tile) -> Any:
        """Attender: waits for a tile's values."""
        return self.operands["v"].take(tile.step)

    def was_lost(self, first: jax.Array, last: jax.Array) -> jax.Array:
        """Attender: says whether the layer was bad. A bad page is only skipped."""
        return self._or_bad_layer(jnp.bool_(False))
