"""The CTA that holds queries, and adds up their gradients. `mosaic` has its timeline and budget."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.softmax import LOG2E
from pallas_attn.ops.prefill.backward.call import Saved, delta
from pallas_attn.ops.prefill.backward.mosaic_config import MosaicBackwardConfig
from pallas_attn.ops.prefill.backward.mosaic_cta import BackwardCta, Turn
from pallas_attn.parts.mosaic import registers, runs
from pallas_attn.parts.mosaic.config import WGMMA_M
from pallas_attn.parts.mosaic.launch import ROLE
from pallas_attn.parts.mosaic.mask import RangeMask
from pallas_attn.parts.mosaic.matmul import add_products, overlapping
from pallas_attn.parts.mosaic.registers import PER_ROW, WGMMA, WIDE, spread
from pallas_attn.parts.mosaic.ring import Ring, afresh, swizzled
from pallas_attn.parts.mosaic.rows import gather_rows, prefetch_rows, scatter_rows
from pallas_attn.parts.mosaic.stream import Tile


class DqBuffers(NamedTuple):
    """Each consumer's rows, and the stream that they share."""

    q: Any
    d_out: Any
    keys: Ring
    values: Ring

    @classmethod
    def declare(cls, config: MosaicBackwardConfig, saved: Saved) -> "DqBuffers":
        """Declares them."""
        own = config.dq

        def rows(x: Any) -> Any:
            return swizzled((own.num_consumers, WGMMA_M, x.shape[-1]), x.dtype)

        def ring(x: Any, num_stages: int) -> Ring:
            tiles = swizzled((num_stages, own.tile, x.shape[-1]), x.dtype)
            return Ring.declare(tiles, consumers=own.num_consumers)

        values = ring(saved.v, 1 if config.one_stage_of_v else own.num_stages)
        return cls(rows(saved.q), rows(saved.d_out), ring(saved.k, own.num_stages), values)


@dataclasses.dataclass(frozen=True)
class DqCta(BackwardCta):
    """It has a method for each role. The arrays of `saved_gmem` have a row for each head."""

    saved_gmem: Saved
    dq_gmem: Any
    buffers: DqBuffers
    group: int

    def producer(self) -> None:
        """Copies every turn's keys and values."""
        size = self.config.dq.tile
        sources = (self.plan_gmem.k, self.buffers.keys), (self.plan_gmem.v, self.buffers.values)

        def load(turn: Turn) -> None:
            self._prefetch_rows(turn)

            @pl.loop(0, turn.num_tiles)
            def _(i: jax.Array) -> None:
                keys = pl.ds((turn.first_tile + i) * size, size)
                for gmem, ring in sources:
                    plgpu.copy_gmem_to_smem(gmem.at[turn.head, keys], *ring.reserve(turn.step + i))

        _, steps = self._for_each_turn(self.plan_gmem.dq_items, 1, load)
        for _, ring in sources:
            ring.close(steps)

    def _prefetch_rows(self, turn: Turn) -> None:
        """Calls a turn's rows into L2, while the consumers end the one before."""
        layout = registers.vector_layout(WGMMA_M)
        for first in range(0, self.config.block_q, WGMMA_M):
            places = (
                turn.block * self.config.block_q + first + registers.iota((WGMMA_M,), 0, layout)
            )
            rows = self._rows(turn, places, layout)
            for ref in (self.saved_gmem.q, self.saved_gmem.out, self.saved_gmem.d_out):
                prefetch_rows(ref, rows, layout, interpret=self._interpret)

    def consumer(self) -> None:
        """Finds and stores the gradients of its 64 rows in every turn."""
        self._for_each_turn(self.plan_gmem.dq_items, 1, self._take_turn)
        plgpu.wait_smem_to_gmem(0)

    def _take_turn(self, turn: Turn) -> None:
        block = turn.block * self.config.dq.num_consumers + lax.axis_index(ROLE)
        places = block * WGMMA_M + registers.iota((WGMMA_M,), 0, PER_ROW)
        ranges = runs.read_mask(self.plan_gmem.ranges, places, PER_ROW, interpret=self._interpret)
        start_gmem, stop_gmem, _ = self.plan_gmem.unmasked
        mask = RangeMask(ranges, (start_gmem[block], stop_gmem[block]), hidden=0.0)
        offset, deltas = self._stage_rows(turn, block, places, is_live=ranges.stop > 0)
        scale = self._read_scale()

        add = functools.partial(self._add_tile, turn, mask, scale, offset, deltas)
        zeros = registers.zeros(self.buffers.q.shape[1:], WGMMA)
        dq = self._finished(lax.fori_loop(0, turn.num_tiles, add, zeros), scale, turn)
        rows = self._rows(turn, places, PER_ROW)
        dq = dq.astype(self.dq_gmem.dtype)
        scatter_rows(self.dq_gmem, rows, dq, WGMMA, interpret=self._interpret)

    def _rows(self, turn: Turn, places: jax.Array, layout: Any) -> jax.Array:
        rows = gather_rows(self.plan_gmem.rows, places, layout, interpret=self._interpret)
        return jnp.where(rows >= 0, rows + turn.head * self.group, -1)

    def _stage_rows(
        self, turn: Turn, block: jax.Array, places: jax.Array, is_live: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Loads Q and dO, and returns each row's offset and delta. All four go into the line."""
        saved, line = self.saved_gmem, self.line_gmem
        rows = jnp.maximum(self._rows(turn, places, PER_ROW), 0)

        def read(ref: Any, layout: Any) -> Any:
            return (
                None if ref is None else gather_rows(ref, rows, layout, interpret=self._interpret)
            )

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        plgpu.commit_smem()  # Every warp has finished with the last rows.
        q, out, d_out = (read(ref, WIDE) for ref in (saved.q, saved.out, saved.d_out))
        lse, d_lse = (read(ref, PER_ROW) for ref in (saved.lse, saved.d_lse))
        offset = jnp.where(is_live, lse * -LOG2E, -jnp.inf)
        deltas = jnp.where(is_live, delta(out, d_out, d_lse), 0.0)

        for smem, x in zip(self._own_rows, (q, d_out), strict=True):
            smem[...] = jnp.where(spread(WIDE, is_live.astype(jnp.int32), x) != 0, x, 0)
        plgpu.commit_smem()
        for smem, gmem in zip(self._own_rows, (line.q, line.d_out), strict=True):
            plgpu.copy_smem_to_gmem(smem, gmem.at[turn.head, pl.ds(block * WGMMA_M, WGMMA_M)])
        in_line = places + turn.head * line.q.shape[1]
        for gmem, x in ((line.offset, offset), (line.delta, deltas)):
            scatter_rows(gmem, in_line, x, PER_ROW, interpret=self._interpret)
        return offset, deltas

    @property
    def _own_rows(self) -> tuple[Any, Any]:
        role = lax.axis_index(ROLE)
        return self.buffers.q.at[role], self.buffers.d_out.at[role]

    def _add_tile(
        self,
        turn: Turn,
        mask: RangeMask,
        scale: Any,
        offset: jax.Array,
        deltas: jax.Array,
        i: jax.Array,
        dq: jax.Array,
    ) -> jax.Array:
        _, _, keys, values = self.buffers
        size = self.config.dq.tile
        step = turn.step + i
        tile = Tile(step, (turn.first_tile + i) * size, size, *mask.unmasked)
        q_smem, d_out_smem = (afresh(ref, step) for ref in self._own_rows)
        k_smem = keys.take(step)
        v_smem = values.take(step)

        def weigh(scores: jax.Array) -> jax.Array:
            hide = functools.partial(mask.apply, tile, layout=WGMMA)
            return self._weights(scores, scale, spread(WGMMA, offset, scores), hide)[1]

        weights, d_weights = overlapping(
            (q_smem, k_smem.transpose((1, 0))), weigh, (d_out_smem, v_smem.transpose((1, 0)))
        )
        values.free(step)
        d_scores = weights * (d_weights - spread(WGMMA, deltas, weights))
        (dq,) = add_products((dq, d_scores.astype(k_smem.dtype), k_smem))
        keys.free(step)
        return dq
