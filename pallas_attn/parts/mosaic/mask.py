"""Hiding the keys of a tile that a query row does not see."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.parts.mosaic.registers import iota, load_per_column, spread
from pallas_attn.parts.mosaic.stream import Stream, Tile

# In a WGMMA's result, these bits of a column's index come from the thread. The rest are constants.
_THREAD_BITS = 0b110


@dataclasses.dataclass(frozen=True)
class RangeMask:
    """Each row sees one range of keys.

    Attributes:
      visible: Each row's range. Its start is None if it is always 0.
      unmasked: A range of keys that all rows see. Tiles within it need no mask.
    """

    visible: tuple[jax.Array | None, jax.Array]
    unmasked: tuple[jax.Array, jax.Array]

    def apply(self, tile: Tile, logits: jax.Array, layout: Any) -> jax.Array:
        """Returns the logits, with -inf for hidden keys."""
        crosses_an_edge = tile.reaches_outside(*self.unmasked)
        return lax.cond(crosses_an_edge, lambda: self._hide(tile, logits, layout), lambda: logits)

    def _hide(self, tile: Tile, logits: jax.Array, layout: Any) -> jax.Array:
        """Hides the keys outside each row's range.

        A key is `origin + constant + thread_offset`. So `key < stop` is tested as
        `constant < stop - origin - thread_offset`, whose left side needs no register.
        """
        start, stop = self.visible
        columns = iota(logits.shape, 1, layout)

        def constant() -> jax.Array:
            return columns & ~_THREAD_BITS

        def limit(edge: jax.Array) -> jax.Array:
            in_tile = spread(layout, edge - tile.origin, logits)
            thread_offset = columns & _THREAD_BITS
            return in_tile - thread_offset

        seen = constant() < limit(stop)
        if start is not None:
            seen &= constant() >= limit(start)
        return jnp.where(seen, logits, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class SelectionMask:
    """All rows see the keys that the stream marks as live."""

    stream: Stream

    def apply(self, tile: Tile, logits: jax.Array, layout: Any) -> jax.Array:
        """Returns the logits, with -inf for hidden keys."""
        live = load_per_column(layout, self.stream.live_keys(tile), logits)
        return jnp.where(live > 0, logits, -jnp.inf)


Mask = RangeMask | SelectionMask
