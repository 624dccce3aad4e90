"""The first launch of Mosaic's selection: it scores each token, and stores the score's rank.

Grid: a persistent CTA on each SM. Its warpgroups are workers that share nothing, and each hides the
others' waits. `mosaic_schedule` gives them their work.

Timeline: for each piece, bring its rows' queries into shared memory. Then for each tile of keys:

    convert it, start the next one's loads, and for each panel of queries:  K Q^T  relu  sum  store

The keys are the left operand, straight from registers, so a sum over heads runs along a row of the
result. Each thread loads 16 bytes at a time, and so has its channels in another order than WGMMA.
The queries are stored in that order too.

Budget: up to 64 KiB of queries. A tile takes 16 to 64 registers as loaded, and 32 to 64 converted.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.integers import cdiv, ceil_div, divide
from pallas_attn.ops.select import call, rounds
from pallas_attn.ops.select.call import SelectOperands, SelectOptions
from pallas_attn.ops.select.mosaic_config import PANEL, MosaicSelectConfig, padded_heads
from pallas_attn.ops.select.mosaic_schedule import Line, Piece
from pallas_attn.parts.mosaic import dequantize
from pallas_attn.parts.mosaic.launch import ROLE, launch
from pallas_attn.parts.mosaic.lookup import Ahead
from pallas_attn.parts.mosaic.matmul import matmul
from pallas_attn.parts.mosaic.packed import power_of_two
from pallas_attn.parts.mosaic.registers import (
    PER_ROW,
    WGMMA,
    WIDE,
    WIDEST,
    iota,
    load_per_column,
    spread,
)
from pallas_attn.parts.mosaic.relabel import relabel
from pallas_attn.parts.mosaic.ring import afresh, swizzled
from pallas_attn.parts.mosaic.rows import gather_rows, prefetch_by_lanes, scatter_rows
from pallas_attn.parts.mosaic.source import KeySource
from pallas_attn.parts.mosaic.stream import Tile
from pallas_attn.parts.mosaic.versions import store_small


class _Keys(NamedTuple):
    """A tile as it is stored."""

    keys: jax.Array
    scales: jax.Array | None
    lost: jax.Array  # 1 for each key that has no page.


def rank_tokens(
    options: SelectOptions, config: MosaicSelectConfig, operands: SelectOperands
) -> jax.Array:
    """Returns `[R, padded capacity]` ranks. Only those that a row has to compare are written."""
    q = operands.indexer.q
    size, num_heads, width = q.shape
    panels = ceil_div(config.block_rows, PANEL // padded_heads(num_heads))
    most_tiles = size * ceil_div(options.capacity, config.block_kv)
    num_ctas = min(options.target.num_sms, most_tiles)
    per_cta = min(config.num_workers, ceil_div(most_tiles, num_ctas))

    def score_tokens(refs: SelectOperands, ranks_gmem: Any, scratch: Any) -> None:
        indexer = refs.indexer
        layer = tuple(ref[()] for ref in indexer.layer)
        source = KeySource(options.spec, indexer.cache, indexer.page_table, layer, head=0)
        own_smem = (ref.at[lax.axis_index(ROLE)] for ref in scratch)
        worker = _Worker(options, config, refs, source, ranks_gmem, *own_smem)
        number = lax.axis_index(ROLE) * num_ctas + lax.axis_index("cta")
        Line(options, config, refs).for_each_piece(number, per_cta * num_ctas, worker.score)

    return launch(
        score_tokens,
        operands,
        outputs=jax.ShapeDtypeStruct((size, rounds.padded_capacity(options)), jnp.int32),
        scratch=(
            swizzled((per_cta, panels, PANEL, width), call.operand_dtype(options.spec, q.dtype)),
            plgpu.SMEM((per_cta, panels, PANEL), jnp.float32),
        ),
        grid={"cta": num_ctas},
        num_roles=per_cta,
        starts_early=True,
        target=options.target,
    )


@dataclasses.dataclass(frozen=True)
class _Worker:
    options: SelectOptions
    config: MosaicSelectConfig
    refs: SelectOperands
    source: KeySource
    ranks_gmem: Any
    q_smem: Any
    weights_smem: Any

    def score(self, piece: Piece) -> None:
        """Ranks a piece's tokens for each of its rows."""
        size = self.config.block_kv
        per_key = self._layout.reduce(1)
        lookup = self.source.lookup(piece.request, per_key, interpret=self._interpret)

        def tile(i: Any) -> Tile:
            return Tile(i, piece.start + i * size, size, piece.start, piece.stop)

        def load(tile: Tile, ahead: Ahead) -> tuple[_Keys, Ahead]:
            places = lookup.place(tile, ahead.found[0])
            pool_gmem, rows = self.source.rows(places, "k")
            keys = self._gather(pool_gmem, rows, self._layout)
            scales = None
            if self.options.spec.per_token(self.refs.indexer.cache.k_scale):
                scales = self._gather(*self.source.token_scales(places, "k"), per_key)
            if self.config.prefetch:
                _, rows = self.source.rows(lookup.place(tile, ahead.found[-1]), "k")
                prefetch_by_lanes(pool_gmem, rows, self._layout, interpret=self._interpret)
            return _Keys(keys, scales, places.lost.astype(jnp.int32)), lookup.advance(tile, ahead)

        def step(i: jax.Array, carry: tuple[_Keys, Ahead]) -> tuple[_Keys, Ahead]:
            loaded, ahead = carry
            keys = self._as_operand(loaded.keys)
            following = load(tile(i + 1), ahead)
            self._for_each_panel(piece, self._rank, tile(i), loaded._replace(keys=keys))
            return following

        ahead = lookup.start(tile(0), depth=1 + self.config.prefetch)
        plgpu.commit_smem()  # Every warp has finished with the last queries.
        first = load(tile(0), ahead)
        self._for_each_panel(piece, self._stage_queries)
        plgpu.commit_smem()
        lax.fori_loop(0, cdiv(piece.stop - piece.start, size), step, first)

    @property
    def _interpret(self) -> bool:
        return self.options.target.interpret

    @property
    def _layout(self) -> Any:
        """That in which keys and queries are loaded."""
        return WIDEST if self.options.spec.is_quantized else WIDE

    @property
    def _num_heads(self) -> int:
        return int(self.refs.indexer.q.shape[1])

    @property
    def _panel_rows(self) -> int:
        return min(PANEL // padded_heads(self._num_heads), self.config.block_rows)

    def _gather(self, ref: Any, rows: jax.Array, layout: Any) -> jax.Array:
        return gather_rows(ref, rows, layout, interpret=self._interpret)

    def _as_operand(self, x: jax.Array) -> jax.Array:
        if x.dtype.itemsize == 1:
            x = dequantize.convert(x, jnp.float16, self._layout, interpret=self._interpret)
        x = dequantize.recast(x, self.q_smem.dtype)
        return relabel(x, self._layout, WGMMA, interpret=self._interpret)

    def _for_each_panel(self, piece: Piece, visit: Any, *args: Any) -> None:
        """Calls `visit` with each panel that the piece has rows in, and with those rows."""
        for panel in range(self.q_smem.shape[0]):
            first_row = piece.first_row + panel * self._panel_rows
            run = functools.partial(visit, panel, first_row, piece.stop_row, *args)
            pl.when(panel == 0 or first_row < piece.stop_row)(run)

    def _stage_queries(self, panel: int, first_row: jax.Array, stop_row: jax.Array) -> None:
        """Spare columns repeat a query, with a weight of 0."""
        per_column = self._layout.reduce(1)
        rows, heads = divide(iota((PANEL,), 0, per_column), padded_heads(self._num_heads))
        rows = jnp.minimum(rows + first_row, stop_row - 1)
        index = rows * self._num_heads + jnp.minimum(heads, self._num_heads - 1)
        q = self._gather(self.refs.indexer.q, index, self._layout)
        weights = (heads < self._num_heads).astype(jnp.float32)
        if self.refs.weights is not None:
            weights *= self._gather(self.refs.weights, index, per_column).astype(jnp.float32)

        if q.dtype == jnp.bfloat16 and self.q_smem.dtype == jnp.float16:
            # As in attention, a power of two brings each query into float16's range.
            unit, inverse = power_of_two(jnp.abs(q).max(axis=1))
            q *= spread(self._layout, inverse.astype(q.dtype), q)
            weights *= unit
        q = self._as_operand(q)
        if not isinstance(scale := self.source.head_scale("k"), float):
            q *= jnp.sign(scale).astype(q.dtype)  # relu(q . key) needs the true key's sign.
            weights *= jnp.abs(scale)
        self.q_smem[panel] = q
        store_small(self.weights_smem.at[panel], weights)

    def _rank(
        self, panel: int, first_row: jax.Array, stop_row: jax.Array, tile: Tile, loaded: _Keys
    ) -> None:
        heads = padded_heads(self._num_heads)
        columns = pl.ds(0, self._panel_rows * heads)
        q_smem = afresh(self.q_smem.at[panel, columns], tile.step)
        products = matmul(loaded.keys, q_smem.transpose((1, 0)))
        weights = load_per_column(WGMMA, self.weights_smem.at[panel, columns], products)
        products = jnp.maximum(products, 0.0) * weights
        positions = tile.origin + iota((tile.size,), 0, PER_ROW)

        def store(slot: int) -> None:
            scores = products[:, slot * heads : (slot + 1) * heads].sum(axis=1)
            if loaded.scales is not None:
                scores *= loaded.scales
            ranks = call.ranks(jnp.where(loaded.lost == 0, scores, -jnp.inf))
            ranks_gmem = self.ranks_gmem.at[first_row + slot]
            if self._interpret:  # `scatter_rows` would take a token at a time.
                ranks_gmem[pl.ds(tile.origin, tile.size)] = ranks
            else:
                scatter_rows(ranks_gmem, positions, ranks, PER_ROW, interpret=False)

        for slot in range(self._panel_rows):
            pl.when(slot == 0 or first_row + slot < stop_row)(functools.partial(store, slot))
