"""Invariant prefill's CTA, which restarts its softmax wherever invariant decode splits.

A running softmax does not round as a merge of parts does. So the producer announces each segment of
an item's keys as a split of its own, and a consumer folds each into those before it. No registers
are left for that sum: it waits in the worker's own partial result, which stays in L2.
"""

import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.attention import softmax
from pallas_attn.attention.softmax import State
from pallas_attn.core.integers import cdiv
from pallas_attn.ops.prefill.mosaic_cta import PrefillCta
from pallas_attn.ops.prefill.mosaic_schedule import PrefillSplit
from pallas_attn.parts.mosaic import registers
from pallas_attn.parts.mosaic.config import WGMMA_M
from pallas_attn.parts.mosaic.registers import BY_FOUR, PER_ROW, WGMMA
from pallas_attn.parts.mosaic.relabel import relabel
from pallas_attn.parts.mosaic.rows import gather_rows, scatter_rows

_LAYOUTS = BY_FOUR, PER_ROW, PER_ROW  # Of a state that is put aside.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentedCta(PrefillCta):
    """Each thread reads back only what it wrote itself, so nothing has to order the two."""

    def _hand_on(self, number: jax.Array, split: PrefillSplit, step: jax.Array) -> jax.Array:
        size = self.config.block_kv
        each = cast(int, self.config.segment_keys) // size
        skipped = lax.rem(lax.div(split.first_key, size), each)
        parts = jnp.maximum(cdiv(skipped + split.num_tiles, each), 1)
        hand_on = super()._hand_on

        def one(part: jax.Array, number: jax.Array) -> jax.Array:
            first = jnp.maximum(part * each - skipped, 0)
            stop = jnp.minimum((part + 1) * each - skipped, split.num_tiles)
            segment = split._replace(
                first_key=split.first_key + first * size, num_tiles=stop - first
            )
            return hand_on(number, segment._replace(part=part, parts=parts), step + first)

        return lax.fori_loop(0, parts, one, number)

    def _attend(self, split: PrefillSplit, step: jax.Array) -> State:
        @pl.when(split.part == 0)
        def _() -> None:
            self._open(split)

        return self._take_tiles(self._open(split, is_staged=True), split, step)

    def _store(self, split: PrefillSplit, state: State, first_channel: int = 0) -> None:
        total = lax.cond(split.part > 0, self._with_earlier, lambda x: x, state)
        finish = functools.partial(super()._store, split)
        lax.cond(split.part == split.parts - 1, finish, self._put_aside, total)

    @property
    def _aside_gmem(self) -> list[Any]:
        own = lax.axis_index("worker"), pl.ds(self.block * WGMMA_M, WGMMA_M)
        return [ref.at[own] for ref in cast(State, self.results.partials)]

    def _put_aside(self, state: State) -> None:
        rows = registers.iota((WGMMA_M,), 0, PER_ROW)
        state = state._replace(acc=relabel(state.acc, WGMMA, BY_FOUR, interpret=self._interpret))
        for ref, x, layout in zip(self._aside_gmem, state, _LAYOUTS, strict=True):
            scatter_rows(ref, rows, x, layout, interpret=self._interpret)

    def _with_earlier(self, state: State) -> State:
        rows = registers.iota((WGMMA_M,), 0, PER_ROW)
        places = zip(self._aside_gmem, _LAYOUTS, strict=True)
        acc, *totals = (gather_rows(ref, rows, x, interpret=self._interpret) for ref, x in places)
        earlier = State(relabel(acc, BY_FOUR, WGMMA, interpret=self._interpret), *totals)
        return softmax.fold(earlier, state, functools.partial(registers.spread, WGMMA))
