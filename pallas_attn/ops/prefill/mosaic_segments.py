"""Invariant prefill's CTA, which restarts its softmax wherever invariant decode splits.

A running softmax does not round as a merge of parts does. So a consumer takes an item's keys one
segment at a time, and folds each into those before it. No registers are left for that sum: it waits
in the worker's own partial result, which stays in L2.
"""

import dataclasses
import functools
from typing import cast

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
from pallas_attn.parts.mosaic.registers import PER_ROW, WGMMA
from pallas_attn.parts.mosaic.rows import gather_rows, scatter_rows

_LAYOUTS = WGMMA, PER_ROW, PER_ROW  # Of a `State`.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentedCta(PrefillCta):
    """Each thread reads back only what it wrote itself, so nothing has to order the two."""

    def _attend(self, split: PrefillSplit, step: jax.Array) -> State:
        consumer = self._open(split)
        each = cast(int, self.config.segment_keys) // self.config.block_kv
        skipped = lax.rem(lax.div(split.first_key, self.config.block_kv), each)

        def add_segment(segment: jax.Array, before: State) -> State:
            pl.when(segment > 0)(lambda: self._put_aside(before))
            first = jnp.maximum(segment * each - skipped, 0)
            stop = jnp.minimum((segment + 1) * each - skipped, split.num_tiles)
            first_key = split.first_key + first * self.config.block_kv
            tiles = split._replace(first_key=first_key, num_tiles=stop - first)
            state = self._take_tiles(consumer, tiles, step + first)
            return lax.cond(segment > 0, lambda: self._fold_in(state), lambda: state)

        segments = jnp.maximum(cdiv(skipped + split.num_tiles, each), 1)
        nothing = registers.empty_state((WGMMA_M, self.options.spec.value_dim), WGMMA)
        return lax.fori_loop(0, segments, add_segment, nothing)

    @property
    def _aside_gmem(self) -> State:
        own = lax.axis_index("worker"), pl.ds(self.block * WGMMA_M, WGMMA_M)
        return State(*(ref.at[own] for ref in cast(State, self.results.partials)))

    def _put_aside(self, state: State) -> None:
        rows = registers.iota((WGMMA_M,), 0, PER_ROW)
        for ref, x, layout in zip(self._aside_gmem, state, _LAYOUTS, strict=True):
            scatter_rows(ref, rows, x, layout, interpret=self._interpret)

    def _fold_in(self, state: State) -> State:
        rows = registers.iota((WGMMA_M,), 0, PER_ROW)
        places = zip(self._aside_gmem, _LAYOUTS, strict=True)
        before = State(*(gather_rows(ref, rows, x, interpret=self._interpret) for ref, x in places))
        return softmax.fold(before, state, functools.partial(registers.spread, WGMMA))
