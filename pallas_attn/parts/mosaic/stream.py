"""A stream of tiles in shared memory, and a consumer's view of it.

    16-bit cache:  source ----------------------> consumers
    quantised, or  source --> converter --------> consumers
    vectorized

A tile travels as a few slabs, each a run of its channels with a ring of its own. A slab is part of
the keys, part of the values, or both, so a latent is loaded once:

    ordinary cache   | K | V |                     wide   | K0 | K1 | V0 | V1 |
    latent cache     | latent K, V | rotary K |    wide   | K0, V0 | rotary K | K1, V1 |

Whoever reads a slab last frees it. Scales, and what the source found wrong, travel with the first.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.masks import Drafts, Mask
from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.pools import Pools, scale_of
from pallas_attn.parts.mosaic import registers
from pallas_attn.parts.mosaic.ring import Ring, afresh

PART_ROWS = 32  # The fewest that the converting layout takes.


class Tile(NamedTuple):
    """The `size` keys from `origin` on, of which those in `[start, stop)` are live."""

    step: jax.Array  # The number of tiles that this CTA has taken before.
    origin: jax.Array
    size: int
    start: jax.Array
    stop: jax.Array
    drafts: Drafts | None = None  # Those of them that are `unseen` are not live.

    def reaches_outside(self, start: jax.Array, stop: jax.Array) -> jax.Array:
        """Says whether a key lies outside `[start, stop)`."""
        return (self.origin < start) | (self.origin + self.size > stop)

    def has_dead_keys(self) -> jax.Array:
        """Says whether a key is not live."""
        if self.drafts is None:
            return self.reaches_outside(self.start, self.stop)
        all_seen = functools.reduce(operator.or_, self.drafts.unseen) == 0
        stop = jnp.where(all_seen, self.stop, jnp.minimum(self.stop, self.drafts.first))
        return self.reaches_outside(self.start, stop)

    def is_live(self, keys: jax.Array) -> jax.Array:
        """Says which keys are."""
        drafts = self.drafts and self.drafts._replace(hidden=self.drafts.unseen)
        return Mask(self.start, self.stop, drafts).sees(keys)


class Slab(NamedTuple):
    """Channels `[first, first + width)` of a tile."""

    first: int
    width: int
    is_key: bool
    is_value: bool
    single_stage: bool = False
    is_turned: bool = False  # Whether its tiles are `[channels, keys]`.

    @property
    def side(self) -> Side:
        """The pool that it comes from."""
        return "k" if self.is_key else "v"

    @property
    def channels(self) -> slice:
        """Its place in a row of that pool."""
        return slice(self.first, self.first + self.width)


def cut_into_slabs(spec: CacheSpec, *, wide: bool) -> tuple[Slab, ...]:
    """Returns a tile's slabs, in the order of their use. A `wide` CTA has the values in halves."""

    def parts(channels: int, *, is_key: bool, is_value: bool) -> list[Slab]:
        width = channels // 2 if wide else channels
        turned = is_value and spec.layout == "vectorized"
        return [
            Slab(first, width, is_key, is_value, is_turned=turned)
            for first in range(0, channels, width)
        ]

    if not spec.is_latent:
        keys = parts(spec.head_dim, is_key=True, is_value=False)
        return (*keys, *parts(spec.value_dim, is_key=False, is_value=True))
    slabs = parts(spec.value_dim, is_key=True, is_value=True)
    if rotary := spec.head_dim - spec.value_dim:
        # It goes before a second half, which arrives last. A wide CTA has no room for two stages of
        # it, and needs none, since it is free once the scores are done.
        slabs.insert(
            1, Slab(spec.value_dim, rotary, is_key=True, is_value=False, single_stage=wide)
        )
    return tuple(slabs)


def is_wide(slabs: tuple[Slab, ...]) -> bool:
    """Says whether the values come in halves."""
    return sum(slab.is_value for slab in slabs) > 1


def scaled_sides(spec: CacheSpec, pools: Pools) -> list[Side]:
    """Returns the sides whose per-token scales are loaded. A latent's serve both."""
    return [side for side in spec.sides if spec.per_token(scale_of(pools, side))]


class StreamBuffers(NamedTuple):
    """The shared memory of a `Stream`."""

    loaded: tuple[Ring, ...]  # One for each slab.
    converted: tuple[Ring, ...] | None
    raw_scales: dict[Side, Any]  # [num_stages, copies, tokens]
    scales: dict[Side, Any]  # They have one stage more than the first slab, which is freed sooner.
    bad_page: Any  # [records, producer warps]: the last step so far at which a page was bad.
    live: Any = None  # Like a scale: 1 for each key that counts, if no range says so.


@dataclasses.dataclass(frozen=True)
class Stream:
    """The tiles of one KV head, seen from inside a kernel.

    Attributes:
      slabs: The parts of a tile.
      buffers: Their rings.
      shares_tiles: Whether several consumers read the same values.
      alignment: What a tile's origin is a multiple of, if not its size.
      spare_keys: The keys at a tile's end that get no score. They only fill P V's last WGMMA up.
    """

    slabs: tuple[Slab, ...]
    buffers: StreamBuffers
    shares_tiles: bool = False
    alignment: int | None = None
    spare_keys: int = 0

    @property
    def block_kv(self) -> int:
        """The keys in a tile."""
        return int(self.operands[0].tiles_smem.shape[1])

    @property
    def operands(self) -> tuple[Ring, ...]:
        """The rings that consumers take their tiles from."""
        return self.buffers.converted or self.buffers.loaded

    @property
    def keys(self) -> list[tuple[Slab, Ring]]:
        """The slabs that make up K."""
        return [(slab, ring) for slab, ring in self._slabs_and_rings if slab.is_key]

    @property
    def values(self) -> list[tuple[Slab, Ring]]:
        """The slabs that make up V."""
        return [(slab, ring) for slab, ring in self._slabs_and_rings if slab.is_value]

    @property
    def _slabs_and_rings(self) -> list[tuple[Slab, Ring]]:
        return list(zip(self.slabs, self.operands, strict=True))

    @property
    def arrives_unwritten(self) -> bool:
        """Whether no thread stores the tiles. One that does also clears their dead values."""
        return self.buffers.converted is None and self.buffers.live is None

    def take_values(self, tile: Tile, part: int = 0) -> Any:
        """Returns a part of a tile's values, with dead ones cleared. Its scores must be done."""
        slab, ring = self.values[part]
        v_smem = ring.tile(tile.step) if slab.is_key else ring.take(tile.step)
        if self.arrives_unwritten and not self.shares_tiles:

            @pl.when(tile.has_dead_keys())
            def _() -> None:
                clear_dead_values(tile, v_smem)
                plgpu.commit_smem()

        return self.for_wgmma(v_smem, tile)

    def by_key(self, v_smem: Any, keys: slice = slice(None)) -> Any:
        """Returns some of the values that `take_values` gave, as `[keys, channels]`."""
        slab, _ = self.values[0]
        return v_smem.at[:, keys].transpose((1, 0)) if slab.is_turned else v_smem.at[keys]

    def by_channel(self, v_smem: Any) -> Any:
        """Returns them all as `[channels, keys]`."""
        slab, _ = self.values[0]
        return v_smem if slab.is_turned else v_smem.transpose((1, 0))

    def for_wgmma(self, ref: Any, tile: Tile) -> Any:
        """Returns an operand of a tile's matmuls, in the form that takes the fewest registers."""
        many_descriptors = sum(slab.width for slab, _ in self.keys) > 256
        return afresh(ref, tile.step) if many_descriptors else ref

    def free_values(self, step: jax.Array, part: int = 0) -> None:
        """Hands a part of a tile's values back."""
        _, ring = self.values[part]
        ring.free(step)

    def has_token_scales(self, side: Side) -> bool:
        """Says whether each key, or each value, has a scale of its own."""
        return self._scales(side) is not None

    def token_scales(self, side: Side, tile: Tile) -> Any:
        """Returns a reference to a tile's scales, or None if it has none."""
        scales_smem = self._scales(side)
        return None if scales_smem is None else scales_smem.at[self._scale_stage(tile)]

    def live_keys(self, tile: Tile) -> Any:
        """Returns a reference to the mask that a tile of selected keys brings."""
        return self.buffers.live.at[self._scale_stage(tile)]

    def _scales(self, side: Side) -> Any:
        slab, _ = self.keys[0] if side == "k" else self.values[0]
        return self.buffers.scales.get(slab.side)

    def _scale_stage(self, tile: Tile) -> jax.Array:
        return lax.rem(tile.step, self.operands[0].num_stages + 1)


def for_each_part(
    tile_smem: Any, width: int, visit: Callable[[tuple[jax.Array, jax.Array], Any], None]
) -> None:
    """Calls `visit` with the corner and the index of each part of `PART_ROWS` x `width`."""
    rows, columns = tile_smem.shape
    across = columns // width

    @pl.loop(0, rows // PART_ROWS * across)
    def _(i: jax.Array) -> None:
        top = lax.div(i, across) * PART_ROWS
        left = lax.rem(i, across) * width
        visit((top, left), (pl.ds(top, PART_ROWS), pl.ds(left, width)))


def clear_dead_values(tile: Tile, v_smem: Any, *, is_turned: bool = False) -> None:
    """A zero weight does not cancel a NaN, so the values of dead keys become 0."""
    axis = int(is_turned)
    layout = registers.CONVERTING  # As a converter stores, so no thread reads another's stores.
    if is_turned:  # In that layout, a thread would hold the indices of 16 keys, and spill.
        layout = registers.matrix_layout(64, 8, most_vector=8)
        plgpu.commit_smem()  # The other threads' stores come first.

    def clear(corner: tuple[jax.Array, jax.Array], part: Any) -> None:
        values = plgpu.load(v_smem.at[part], layout=layout)
        keys = tile.origin + corner[axis] + registers.iota(values.shape, axis, layout)
        v_smem[part] = jnp.where(tile.is_live(keys), values, 0)

    for_each_part(v_smem, 64, clear)  # Small parts, since whoever clears has few registers.
