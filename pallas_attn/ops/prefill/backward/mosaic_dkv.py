"""The CTA that holds keys, and adds up their gradients. `mosaic` has its timeline and budget.

Scores are taken transposed, with a row for each key. So P and dZ feed their matmuls from registers.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.cache.layouts import Side
from pallas_attn.core.integers import within
from pallas_attn.ops.prefill.backward.call import Saved
from pallas_attn.ops.prefill.backward.mosaic_config import MosaicBackwardConfig
from pallas_attn.ops.prefill.backward.mosaic_cta import BackwardCta, Turn
from pallas_attn.parts.mosaic import registers
from pallas_attn.parts.mosaic.config import WGMMA_M
from pallas_attn.parts.mosaic.launch import ROLE
from pallas_attn.parts.mosaic.matmul import add_products, matmul, overlapping
from pallas_attn.parts.mosaic.registers import PER_ROW, WGMMA, load_per_column
from pallas_attn.parts.mosaic.ring import Ring, afresh, swizzled
from pallas_attn.parts.mosaic.rows import gather_rows, scatter_rows

Sums = dict[Side, jax.Array]


class DkvBuffers(NamedTuple):
    """Two rings: a turn's keys, and the stream. The buffers after each share its barriers."""

    keys: Ring
    values: Any
    q: Ring
    d_out: Any
    offset: Any
    delta: Any
    start: Any
    stop: Any

    @classmethod
    def declare(cls, config: MosaicBackwardConfig, saved: Saved) -> "DkvBuffers":
        """Declares them."""
        own = config.dkv
        k, v = (swizzled((1, config.block_kv, x.shape[-1]), x.dtype) for x in (saved.k, saved.v))
        shape = own.num_stages, own.tile
        q, d_out = (swizzled((*shape, x.shape[-1]), x.dtype) for x in (saved.q, saved.d_out))
        return cls(
            Ring.declare(k, arrivals=2, consumers=own.num_consumers),
            v,
            Ring.declare(q, arrivals=6, consumers=own.num_consumers),
            d_out,
            *(plgpu.SMEM(shape, x) for x in (jnp.float32, jnp.float32, jnp.int32, jnp.int32)),
        )


@dataclasses.dataclass(frozen=True)
class DkvCta(BackwardCta):
    """It has a method for each role. Each result is `[splits, M * Hkv, D]`."""

    results_gmem: dict[Side, Any]
    buffers: DkvBuffers

    def producer(self) -> None:
        """Copies every turn's keys and values, and then its queries."""
        buffers, plan = self.buffers, self.plan_gmem

        def load(turn: Turn) -> None:
            keys = turn.head, pl.ds(turn.block * self.config.block_kv, self.config.block_kv)
            k_smem, filled = buffers.keys.reserve(turn.number)
            plgpu.copy_gmem_to_smem(plan.k.at[keys], k_smem, filled)
            plgpu.copy_gmem_to_smem(plan.v.at[keys], buffers.values.at[0], filled)
            pl.loop(0, turn.num_tiles)(functools.partial(self._load_tile, turn))

        turns, steps = self._for_each_turn(plan.dkv_items, self.config.num_splits, load)
        buffers.keys.close(turns)
        buffers.q.close(steps)

    def _load_tile(self, turn: Turn, i: jax.Array) -> None:
        buffers, line, ranges = self.buffers, self.line_gmem, self.plan_gmem.ranges
        size = self.config.dkv.tile
        first = self._tile_number(turn, i) * size
        places = pl.ds(first, size)
        of_head = pl.ds(turn.head * line.q.shape[1] + first, size)
        _, filled = buffers.q.reserve(turn.step + i)
        plgpu.commit_smem()  # The consumers' threads have read this stage's numbers.
        for source, stages in (
            (line.q.at[turn.head, places], buffers.q.tiles_smem),
            (line.d_out.at[turn.head, places], buffers.d_out),
            (line.offset.at[of_head], buffers.offset),
            (line.delta.at[of_head], buffers.delta),
            (ranges.start.at[places], buffers.start),
            (ranges.stop.at[places], buffers.stop),
        ):
            plgpu.copy_gmem_to_smem(source, stages.at[buffers.q.stage(turn.step + i)], filled)

    def _tile_number(self, turn: Turn, i: jax.Array) -> jax.Array:
        """The last comes first. Under a causal mask, CTAs then read the same tiles at once."""
        return turn.first_tile + turn.num_tiles - 1 - i

    def consumer(self) -> None:
        """Finds and stores the gradients of 64 keys in every turn."""

        def take_turns(sides: tuple[Side, ...], first_key: Any) -> None:
            take_turn = functools.partial(self._take_turn, sides, first_key)
            self._for_each_turn(self.plan_gmem.dkv_items, self.config.num_splits, take_turn)

        role = lax.axis_index(ROLE)
        if self.config.shares_keys:
            lax.cond(role == 0, lambda: take_turns(("k",), 0), lambda: take_turns(("v",), 0))
        else:
            take_turns(("k", "v"), role * WGMMA_M)

    def _take_turn(self, sides: tuple[Side, ...], first_key: Any, turn: Turn) -> None:
        own = pl.ds(first_key, WGMMA_M)
        held = self.buffers.keys.take(turn.number).at[own], self.buffers.values.at[0, own]
        origin = turn.block * self.config.block_kv + first_key
        scale = self._read_scale()

        add = functools.partial(self._add_tile, turn, held, origin, scale)
        widths = {side: self.results_gmem[side].shape[-1] for side in sides}
        zeros = {side: registers.zeros((WGMMA_M, x), WGMMA) for side, x in widths.items()}
        sums = lax.fori_loop(0, turn.num_tiles, add, zeros)
        self.buffers.keys.free(turn.number)

        places = origin + registers.iota((WGMMA_M,), 0, PER_ROW)
        rows = gather_rows(self.plan_gmem.keys, places, PER_ROW, interpret=self._interpret)
        rows = jnp.where(rows >= 0, rows + turn.head, -1)
        for side, total in sums.items():
            ref = self.results_gmem[side].at[turn.part]
            gradient = self._finished(total, scale if side == "k" else 1.0, turn)
            scatter_rows(ref, rows, gradient.astype(ref.dtype), WGMMA, interpret=self._interpret)

    def _add_tile(
        self, turn: Turn, held: Any, origin: jax.Array, scale: Any, i: jax.Array, sums: Sums
    ) -> Sums:
        buffers = self.buffers
        step = turn.step + i
        stage = buffers.q.stage(step)
        k_smem, v_smem = (afresh(ref, step) for ref in held)
        needs_mask = self._needs_mask(self._tile_number(turn, i), origin)
        q_smem = buffers.q.take(step)
        d_out_smem = buffers.d_out.at[stage]

        def per_query(stages: Any, like: jax.Array) -> jax.Array:
            return load_per_column(WGMMA, stages.at[stage], like)

        def hide(weights: jax.Array) -> jax.Array:
            def of_edge() -> jax.Array:
                keys = origin + registers.iota(weights.shape, 0, WGMMA)
                start, stop = (per_query(x, weights) for x in (buffers.start, buffers.stop))
                return jnp.where(within(keys, start, stop), weights, 0.0)

            return lax.cond(needs_mask, of_edge, lambda: weights)

        def weigh(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
            return self._weights(scores, scale, per_query(buffers.offset, scores), hide)

        scoring = k_smem, q_smem.transpose((1, 0))
        factors: dict[Side, Any] = {}
        if "k" in sums:
            pair, d_weights = overlapping(scoring, weigh, (v_smem, d_out_smem.transpose((1, 0))))
            weights, sloped = pair
            factors["k"] = sloped * (d_weights - per_query(buffers.delta, d_weights)), q_smem
        else:
            weights, _ = weigh(matmul(*scoring))
        factors["v"] = weights, d_out_smem
        terms = ((sums[x], factors[x][0].astype(q_smem.dtype), factors[x][1]) for x in sums)
        sums = dict(zip(sums, add_products(*terms), strict=True))
        buffers.q.free(step)
        return sums

    def _needs_mask(self, tile: jax.Array, origin: jax.Array) -> jax.Array:
        """Says whether any row of a tile sees only some of the 64 keys from `origin` on."""
        start_gmem, stop_gmem, _ = self.plan_gmem.unmasked
        count = self.config.dkv.tile // WGMMA_M
        blocks = (tile * count + i for i in range(count))
        cut = ((start_gmem[x] > origin) | (stop_gmem[x] < origin + WGMMA_M) for x in blocks)
        return functools.reduce(jnp.logical_or, cut)
