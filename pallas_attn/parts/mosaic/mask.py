"""Hiding the keys of a tile that a query row does not see."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.masks import WORD_BITS, Mask
from pallas_attn.parts.mosaic.lanes import any_in_warp
from pallas_attn.parts.mosaic.registers import ACROSS_LANES, WGMMA, iota, load_per_column, spread
from pallas_attn.parts.mosaic.stream import Stream, Tile

# In a WGMMA's result, these bits of a column's index come from the thread. The rest are constants.
_THREAD_BITS = 0b110
_PART_KEYS = 64


@dataclasses.dataclass(frozen=True)
class RangeMask:
    """Each row sees one range of keys.

    Attributes:
      visible: Each row's mask. Its start is None if it is always 0.
      unmasked: A range of keys that all rows see. Tiles within it need no mask.
      by_parts: Whether each edge is masked only in those parts of a tile that it crosses. That
        pays where most tiles cross one.
      hidden: What a hidden key gets. Weights can be masked too, with 0.
    """

    visible: Mask
    unmasked: tuple[jax.Array, jax.Array]
    by_parts: bool = False
    hidden: float = -math.inf

    def apply(self, tile: Tile, logits: jax.Array, layout: Any) -> jax.Array:
        """Returns the logits, with those of hidden keys replaced."""
        if not self.by_parts:
            hide = functools.partial(_hide, self.hidden, tile.origin, layout, self.visible)
            return _only_if(tile.reaches_outside(*self.unmasked), hide, logits)

        left = self.visible._replace(stop=None)
        right = self.visible._replace(start=None)
        parts = []
        for first in range(0, logits.shape[1], _PART_KEYS):
            origin = tile.origin + first
            hide = functools.partial(_hide, self.hidden, origin, layout)
            part = logits[:, first : first + _PART_KEYS]
            part = _only_if(origin < self.unmasked[0], functools.partial(hide, left), part)
            is_cut = origin + part.shape[1] > self.unmasked[1]
            parts.append(_only_if(is_cut, functools.partial(hide, right), part))
        return jnp.concatenate(parts, axis=1)


def _only_if(needed: jax.Array, hide: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    return lax.cond(needed, lambda: hide(x), lambda: x)


def _hide(fill: float, origin: jax.Array, layout: Any, mask: Mask, logits: jax.Array) -> jax.Array:
    """Hides the keys that `mask.sees` does not. Either edge may be None.

    A key is `origin + constant + thread_offset`. So `key < stop` is tested as
    `constant < stop - origin - thread_offset`, whose left side needs no register.
    """
    columns = iota(logits.shape, 1, layout)

    def constant() -> jax.Array:
        return columns & ~_THREAD_BITS

    def limit(edge: jax.Array) -> jax.Array:
        in_tile = spread(layout, edge - origin, logits)
        thread_offset = columns & _THREAD_BITS
        return in_tile - thread_offset

    start, stop, drafts = mask
    tests = []
    if stop is not None:
        tests.append(constant() < limit(stop))
    if start is not None:
        tests.append(constant() >= limit(start))
    if drafts is not None:
        word = columns * 0
        for first in range(0, logits.shape[1], WORD_BITS):
            bits = spread(layout, _bits_from(drafts.hidden, origin + first - drafts.first), logits)
            word = jnp.where(constant() >= first, bits, word)
        tests.append((word >> (columns & _THREAD_BITS)) >> (constant() & (WORD_BITS - 1)) & 1 == 0)
    return jnp.where(functools.reduce(operator.and_, tests), logits, fill)


def _bits_from(words: tuple[jax.Array, ...], first: jax.Array) -> jax.Array:
    """Returns the word that starts at any bit of the given ones, with zeros beyond their ends."""
    parts = []
    for i, word in enumerate(words):
        down = first - i * WORD_BITS
        moved = lax.shift_right_logical(word, word * 0 + jnp.clip(down, 0, WORD_BITS - 1))
        moved <<= jnp.clip(-down, 0, WORD_BITS - 1)
        parts.append(moved * (jnp.abs(down) < WORD_BITS).astype(jnp.int32))
    return functools.reduce(operator.or_, parts)


@dataclasses.dataclass(frozen=True)
class SelectionMask:
    """All rows see the keys that the stream marks as live."""

    stream: Stream
    interpret: bool

    def apply(self, tile: Tile, logits: jax.Array, layout: Any) -> jax.Array:
        """Returns the logits, with -inf for hidden keys."""
        live_smem = self.stream.live_keys(tile)

        def hide(logits: jax.Array) -> jax.Array:
            return jnp.where(load_per_column(layout, live_smem, logits) > 0, logits, -jnp.inf)

        if layout is not WGMMA:  # Then a thread has only a few logits.
            return hide(logits)
        live = plgpu.load(live_smem, layout=ACROSS_LANES, optimized=False)
        has_dead_keys = any_in_warp(live == 0, ACROSS_LANES, interpret=self.interpret)
        return _only_if(has_dead_keys, hide, logits)


class NoMask:
    """All rows see every key."""

    def apply(self, tile: Tile, logits: jax.Array, layout: Any) -> jax.Array:
        """Returns the logits as they are."""
        return logits


TileMask = RangeMask | SelectionMask | NoMask
