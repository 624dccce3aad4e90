"""A consumer warpgroup's work on one tile: two WGMMAs, and the online softmax between them.

S  = Q K^T                   scores
P  = softmax(mask(S))        logits, and then weigh
O' = alpha O + P V           ready, and then add_values
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.call import Operands, Options
from pallas_attn.attention.softmax import State
from pallas_attn.parts.mosaic.capped_softmax import with_cap
from pallas_attn.parts.mosaic.config import WGMMA_KEYS
from pallas_attn.parts.mosaic.mask import TileMask
from pallas_attn.parts.mosaic.online_softmax import OnlineSoftmax, RowTotals, Running, Weighed
from pallas_attn.parts.mosaic.queries import above_zero, stage_queries
from pallas_attn.parts.mosaic.registers import WGMMA, WIDE, zeros
from pallas_attn.parts.mosaic.source import TileSource
from pallas_attn.parts.mosaic.stream import Stream, Tile


class SoFar(NamedTuple):
    """What a consumer holds between tiles."""

    acc: jax.Array  # O
    running: Running


@dataclasses.dataclass(frozen=True, kw_only=True)
class Consumer:
    """A block of queries, ready to take tiles from a source. It adds the first slab of values."""

    source: TileSource
    q_smem: Any
    softmax: OnlineSoftmax
    mask: TileMask

    layout: ClassVar[Any] = WGMMA  # That of S, P and the final state.
    q_layout: ClassVar[Any] = WIDE  # That in which to load queries.

    @classmethod
    def open(
        cls,
        options: Options,
        refs: Operands,
        rows: jax.Array,
        *,
        source: TileSource,
        q_smem: Any,
        fused: bool,
        is_staged: bool = False,
        meanwhile: Callable[[], None] = lambda: None,
        **fields: Any,
    ) -> Self:
        """Loads the given rows of `refs.q`. `fused` asks for that form of the softmax.

        With `is_staged`, an earlier call has loaded them. Otherwise `meanwhile` runs as they load.
        """
        interpret = options.target.interpret
        scale = source.score_scale(options.scale, refs.scale)
        fused = fused and options.soft_cap is None
        if not is_staged:
            how: Any = {"positive": fused, "meanwhile": meanwhile, "interpret": interpret}
            scale = stage_queries(refs.q, rows, cls.q_layout, q_smem, scale, **how)
        elif fused:
            scale = above_zero(scale)
        softmax = OnlineSoftmax(
            layout=cls.layout,
            scale=scale,
            p_dtype=q_smem.dtype,
            has_unit=source.stream.has_token_scales("v"),
            fused=fused,
            compensates=not options.invariant,  # Its segments are too short to drift.
            interpret=interpret,
        )
        if options.soft_cap is not None:
            softmax = with_cap(softmax, options.soft_cap, options.spec.head_dim)
        return cls(source=source, q_smem=q_smem, softmax=softmax, **fields)

    @property
    def stream(self) -> Stream:
        """Where keys and values come from."""
        return self.source.stream

    @property
    def _scores_shape(self) -> tuple[int, int]:
        return self.q_smem.shape[0], self.stream.block_kv - self.stream.spare_keys

    @property
    def _acc_shape(self) -> tuple[int, int]:
        slab, _ = self.stream.values[0]
        return self.q_smem.shape[0], slab.width

    def start(self) -> SoFar:
        """Returns what it holds before any key."""
        return SoFar(zeros(self._acc_shape, WGMMA), self.softmax.start(self.q_smem.shape[0]))

    def add_tile(self, tile: Tile, so_far: SoFar) -> SoFar:
        """Adds a tile's keys, one step after another."""
        acc, running = so_far
        logits = self.logits(tile, self.scores(tile))
        row_max = self.softmax.row_max(logits, running)
        if self.softmax.has_unit:  # It needs all of P before the second WGMMA can start.
            p, rescale, running = self._step(tile, logits, row_max, running)
            v_smem = self.stream.take_values(tile)
        else:  # With the wait for V behind them, the exponentials overlap that WGMMA.
            v_smem = self.stream.take_values(tile)
            p, rescale, running = self._step(tile, logits, row_max, running)
        p, acc = self.ready(p, rescale, acc)
        return SoFar(self.add_values(tile, v_smem, p, acc), running)

    def scores(self, tile: Tile, once_issued: Callable[[], Any] = lambda: None) -> jax.Array:
        """Returns a tile's S, and frees the slabs that are keys alone.

        Each slab is multiplied as it arrives, and freed once the next one's WGMMAs have started.
        """
        stream = self.stream
        (first, first_ring), *others = stream.keys
        q_smem = stream.for_wgmma(self.q_smem, tile)
        first_smem = first_ring.take(tile.step)

        def multiply(scores_ref: Any) -> jax.Array:
            def issue(channels: slice, k_smem: Any) -> None:
                k_smem = stream.for_wgmma(k_smem, tile)
                self._multiply_keys(scores_ref, q_smem.at[:, channels], k_smem)

            issue(first.channels, first_smem)
            for (before, ring_before), (slab, ring) in zip(stream.keys, others, strict=False):
                issue(slab.channels, ring.take(tile.step))
                if not before.is_value:
                    plgpu.wgmma_wait(1)
                    ring_before.free(tile.step)
            once_issued()
            return plgpu.wgmma_accumulator_load(scores_ref, wait_n=0)

        scores = pl.run_scoped(multiply, plgpu.ACC(self._scores_shape, jnp.float32))
        last, last_ring = stream.keys[-1]
        if not last.is_value:
            last_ring.free(tile.step)
        return scores

    def _multiply_keys(self, scores_ref: Any, q_smem: Any, k_smem: Any) -> None:
        plgpu.wgmma(scores_ref, q_smem, k_smem.at[: scores_ref.shape[1]].transpose((1, 0)))

    def logits(self, tile: Tile, scores: jax.Array) -> jax.Array:
        """Returns a tile's masked logits."""
        logits = self.softmax.logits(scores, self.stream.token_scales("k", tile))
        return self.mask.apply(tile, logits, self.layout)

    def weigh(self, tile: Tile, logits: jax.Array, running: Running) -> Weighed:
        """Takes one step of the online softmax."""
        return self._step(tile, logits, self.softmax.row_max(logits, running), running)

    def _step(self, tile: Tile, logits: jax.Array, row_max: jax.Array, running: Running) -> Weighed:
        return self.softmax.step(logits, row_max, running, self.stream.token_scales("v", tile))

    def ready(self, p: jax.Array, rescale: Any, acc: jax.Array) -> tuple[Any, jax.Array]:
        """Returns P as WGMMA takes it, and `acc` rescaled, if a factor is given."""
        if rescale is not None:
            acc *= self.softmax.per_row(rescale, acc)
        return p.astype(self.q_smem.dtype), acc

    def add_values(self, tile: Tile, v_smem: Any, p: Any, acc: jax.Array) -> jax.Array:
        """Returns `acc` plus P V, and frees the tile's values."""
        add = functools.partial(self._multiply_values, p=p, v_smem=v_smem)
        acc = pl.run_state(add)(plgpu.ACC.init(acc))
        self.stream.free_values(tile.step)
        return acc

    def _multiply_values(self, acc_ref: Any, p: Any, v_smem: Any) -> None:
        # With no wait between the exponentials and these WGMMAs, ptxas overlaps one chunk's
        # WGMMA with the next one's exponentials.
        chunks = []
        for first in range(0, self.stream.block_kv, WGMMA_KEYS):
            keys = slice(first, first + WGMMA_KEYS)
            chunks.append((p[:, keys], self.stream.by_key(v_smem, keys)))
        if spare := self.stream.spare_keys:  # Taken last, this chunk would spill.
            weights, values = chunks.pop()
            padding = zeros((len(p), spare), WGMMA).astype(p.dtype)
            chunks.insert(0, (jnp.concatenate([weights, padding], axis=1), values))
        for weights, values in chunks:
            plgpu.wgmma(acc_ref, weights, values)

    def finalize(self, so_far: SoFar, bad_page: jax.Array) -> State:
        """Returns the true state, or NaN after a `bad_page`."""
        factor, row_max, row_sum = self._totals(so_far.running, bad_page)
        return State(so_far.acc * self.softmax.per_row(factor, so_far.acc), row_max, row_sum)

    def _totals(self, running: Running, bad_page: jax.Array) -> RowTotals:
        return self.softmax.totals(running, self.source.head_scale("v"), bad_page)
