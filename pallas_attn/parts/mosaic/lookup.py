"""Finding each key of a tile in a paged cache, some tiles before it is needed.

A selected key is three dependent reads away: its index, its page and its row. So each step reads
the indices of one tile, the pages of the tile before, and the rows of an earlier one.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core import checks
from pallas_attn.parts.mosaic.registers import iota
from pallas_attn.parts.mosaic.rows import gather_rows
from pallas_attn.parts.mosaic.stream import Tile


class Found(NamedTuple):
    """For each key of a tile, its position and what the page table says. Either can be invalid."""

    position: jax.Array
    page: jax.Array


class Ahead(NamedTuple):
    """What has been read for a tile and those after it."""

    found: tuple[Found, ...]
    positions: jax.Array  # Of the tile after those.


class Places(NamedTuple):
    """Where a tile's keys lie. All of them are safe to read."""

    page: jax.Array
    token: jax.Array
    live: jax.Array
    lost: jax.Array  # Whether the table has no page for it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lookup:
    """The keys of one request, or of one row of a selection.

    Attributes:
      pages_gmem: The request's row of the page table.
      indices_gmem: The selection, or None if key i is token i.
      exists: Whether that request is the one asked for.
      layout: That of an array with one number for each key.
    """

    spec: CacheSpec
    pages_gmem: Any
    indices_gmem: Any
    exists: jax.Array
    layout: Any
    interpret: bool

    def start(self, tile: Tile, depth: int) -> Ahead:
        """Reads the pages of `depth` tiles from this one on."""
        *positions, last = (self._read_positions(tile, ahead) for ahead in range(depth + 1))
        return Ahead(tuple(map(self._read_pages, positions)), last)

    def advance(self, tile: Tile, ahead: Ahead) -> Ahead:
        """Returns the same for the next tile. It awaits no read that it starts."""
        found = (*ahead.found[1:], self._read_pages(ahead.positions))
        return Ahead(found, self._read_positions(tile, len(found) + 1))

    def place(self, tile: Tile, found: Found) -> Places:
        """A selection skips a key that has no page."""
        position = self._in_table(found.position)
        page = found.page.clip(0, self.spec.num_pages - 1)
        lost = (position != found.position) | (page != found.page)
        live = tile._replace(stop=jnp.where(self.exists, tile.stop, 0)).is_live(self._keys(tile))
        if self.indices_gmem is not None:
            live &= ~lost
        return Places(page, lax.rem(position, self.spec.page_size), live, lost)

    def _keys(self, tile: Tile) -> jax.Array:
        return tile.origin + iota((tile.size,), 0, self.layout)

    def _read_positions(self, tile: Tile, ahead: int) -> jax.Array:
        keys = jnp.minimum(self._keys(tile) + ahead * tile.size, jnp.maximum(tile.stop - 1, 0))
        if self.indices_gmem is None:
            return keys
        return gather_rows(self.indices_gmem, keys, self.layout, interpret=self.interpret)

    def _read_pages(self, positions: jax.Array) -> Found:
        columns = lax.div(self._in_table(positions), self.spec.page_size)
        pages = gather_rows(self.pages_gmem, columns, self.layout, interpret=self.interpret)
        return Found(positions, pages)

    def _in_table(self, positions: jax.Array) -> jax.Array:
        capacity = self.pages_gmem.shape[0] * self.spec.page_size
        return jnp.clip(positions, 0, min(capacity - 1, checks.INT32_MAX))
