"""The warpgroups of a CTA of Mosaic decode. `mosaic` has their timeline and budget."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention import masks
from pallas_attn.attention.call import Operands, Options, Results, has_key_ranges
from pallas_attn.attention.masks import NO_KEY, Mask, Run
from pallas_attn.attention.softmax import State
from pallas_attn.core.integers import cdiv
from pallas_attn.ops.decode import splitting
from pallas_attn.ops.decode.mosaic_config import MosaicDecodeConfig
from pallas_attn.ops.decode.schedule import DecodeSchedule, DecodeSplit
from pallas_attn.ops.decode.split_list import SplitList
from pallas_attn.parts.mosaic import epilogue, loops, registers, runs, swap_ab, wide
from pallas_attn.parts.mosaic.config import WGMMA_M
from pallas_attn.parts.mosaic.consumer import Consumer, SoFar
from pallas_attn.parts.mosaic.converter import convert
from pallas_attn.parts.mosaic.gathered import GatheredSource
from pallas_attn.parts.mosaic.launch import ROLE
from pallas_attn.parts.mosaic.mask import RangeMask, SelectionMask, TileMask
from pallas_attn.parts.mosaic.pages import PageSource
from pallas_attn.parts.mosaic.row_copies import COPYING, copy_rows
from pallas_attn.parts.mosaic.rows import prefetch_rows, read_in_each_warp
from pallas_attn.parts.mosaic.source import TileSource
from pallas_attn.parts.mosaic.stream import Stream, Tile

Carry = TypeVar("Carry")
Visit = Callable[[Any, jax.Array], None]  # Takes a split, and its first step.


class Queries(NamedTuple):
    """The query rows that a consumer takes, and where it keeps them."""

    gmem: Any
    rows: jax.Array
    smem: Any


class _SplitRun(NamedTuple):
    """With `key_ranges`, a split is taken one run at a time. It starts like a `DecodeSplit`."""

    request: jax.Array
    kv_len: jax.Array
    start: jax.Array
    stop: jax.Array
    partial: jax.Array
    whole: DecodeSplit
    run: Run


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeCta:
    """One CTA of the attention kernel, with a method for each warpgroup."""

    options: Options
    config: MosaicDecodeConfig
    schedule: DecodeSchedule | SplitList
    num_q_heads: int
    refs: Operands
    tables: Any  # The schedule's.
    results: Results
    source: TileSource
    q_smem: Any
    swaps: swap_ab.SwapBuffers | None
    mail: Any  # A wide CTA's, or None.

    def producer(self) -> None:
        """Starts the copies of every tile."""

        source = cast(PageSource | GatheredSource, self.source)

        def load(split: DecodeSplit, step: jax.Array) -> None:
            if self.config.wide:
                pl.when(step > 0)(lambda: self._prefetch_queries(split))
            if self._copies_queries:
                self._copy_queries(split, step)
            if isinstance(source, GatheredSource):
                ahead = source.start(split.request, self._tile(split, step, 0))
                gather = functools.partial(source.gather, split.request)
                self._for_each_tile(split, step, gather, ahead)
            else:
                start = functools.partial(source.load, split.request)
                self._for_each_tile(split, step, lambda tile, _: start(tile), None)

        steps = self._for_each_split(load)
        source.close(steps)
        if self._copies_queries:
            self._await_queries_read(steps)

    def converter(self) -> None:
        """Converts every tile."""
        take = functools.partial(convert, self._stream, interpret=self.options.target.interpret)

        def visit(split: DecodeSplit, step: jax.Array) -> None:
            self._for_each_tile(split, step, lambda tile, _: take(tile), None)

        steps = self._for_each_split(visit)
        for ring in self._stream.operands:
            ring.close(steps)

    def consumer(self) -> None:
        """Attends to every split."""
        self._for_each_split(self._attender())
        if self.mail is not None:
            self.mail.close()

    def follower(self) -> None:
        """Adds the second half of every split's values."""
        self.mail.open()
        self._for_each_split(self._follow_request)

    def _attender(self) -> Visit:
        """Returns what a consumer does with a split of one request."""
        layout = (swap_ab.SwapABConsumer if self.config.swap_ab else Consumer).layout
        tokens, rows = self._rows(layout.reduce(1))

        def attend(split: DecodeSplit, step: jax.Array) -> None:
            queries = Queries(self.refs.q.at[split.request], rows, self._own_q_smem)
            mask = self._mask(split, tokens, layout.reduce(1))
            state = self._attend(self.config, queries, mask, split, step)
            self._store(split, state, tokens, rows, layout)

        return attend

    def _attend(
        self,
        config: MosaicDecodeConfig,
        queries: Queries,
        mask: TileMask,
        split: DecodeSplit,
        step: jax.Array,
    ) -> State:
        kind: type[Consumer] = Consumer
        take_tiles: Any = loops.overlapped if config.overlap else loops.in_turn
        fields: Any = {"source": self.source, "q_smem": queries.smem, "fused": config.overlap}
        if config.swap_ab:
            kind = swap_ab.SwapABConsumer
            fields |= {"buffers": self.swaps}
        elif config.wide:
            kind = wide.Leader
            take_tiles = wide.lead
            fields |= {"mail": self.mail, "fused": True, "is_staged": self._copies_queries}
        elif config.num_consumers > 1 or self.options.invariant:
            fields |= {"fused": True}
        refs = self.refs._replace(q=queries.gmem)
        consumer = kind.open(self.options, refs, queries.rows, mask=mask, **fields)
        count = self._tiles(split)[1]

        def some_keys() -> tuple[SoFar, Any]:
            so_far = take_tiles(consumer, functools.partial(self._tile, split, step), count)
            return so_far, self.source.had_bad_page(step, step + count - 1)

        so_far, bad_page = lax.cond(count > 0, some_keys, lambda: (consumer.start(), False))
        bad_page |= split.kv_len > self._capacity
        return consumer.finalize(so_far, bad_page)

    def _follow(self, split: DecodeSplit, step: jax.Array) -> State:
        tiles = functools.partial(self._tile, split, step)
        return wide.follow(self._stream, self.mail, tiles, self._tiles(split)[1])

    def _follow_request(self, split: DecodeSplit, step: jax.Array) -> None:
        state = self._follow(split, step)
        tokens, rows = self._rows(registers.PER_ROW)
        self._store(split, state, tokens, rows, registers.WGMMA, wide.FOLLOWER_CHANNEL)

    @property
    def _stream(self) -> Stream:
        return self.source.stream

    @property
    def _group(self) -> int:
        return self.num_q_heads // self.options.spec.num_kv_heads

    def _rows(self, layout: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the token of each of this consumer's rows, and its row in a request, or -1."""
        block_q = self.config.block_q
        index = registers.iota((min(block_q, WGMMA_M),), 0, layout)
        index += lax.axis_index("rows") * block_q
        if self.config.num_consumers > 1:
            index += lax.axis_index(ROLE) * WGMMA_M
        return self._locate(index)

    @property
    def _own_q_smem(self) -> Any:
        if self.config.num_consumers == 1:
            return self.q_smem
        return self.q_smem.at[pl.ds(lax.axis_index(ROLE) * WGMMA_M, WGMMA_M)]

    def _locate(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the same for any of the rows that a request has for this KV head."""
        group = self._group
        tokens = lax.div(index, group)
        heads = self.source.head * group + lax.rem(index, group)
        exists = tokens < self.schedule.batch.q_len
        return tokens, jnp.where(exists, tokens * self.num_q_heads + heads, -1)

    def _prefetch_queries(self, split: DecodeSplit) -> None:
        """Gains 4% where a CTA has many short requests, since its tensor cores wait for these."""
        layout = registers.vector_layout(self.config.block_q)
        _, rows = self._rows(layout)
        q_gmem = self.refs.q.at[split.request]
        prefetch_rows(q_gmem, rows, layout, interpret=self.options.target.interpret)

    @property
    def _copies_queries(self) -> bool:
        return self.mail is not None and self.mail.queries_read is not None

    def _copy_queries(self, split: DecodeSplit, step: jax.Array) -> None:
        """They land with the split's first slab, while the consumers store the last result."""
        _, rows = self._rows(COPYING.reduce(1))
        source = self.refs.q.at[split.request], jnp.maximum(rows, 0), rows >= 0, slice(0, None)
        self._await_queries_read(step)
        copy_rows(*source, self.q_smem, interpret=self.options.target.interpret)

    def _await_queries_read(self, step: jax.Array) -> None:
        pl.when(step > 0)(lambda: plgpu.barrier_wait(self.mail.queries_read))

    def _mask(self, split: Any, tokens: jax.Array, layout: Any) -> TileMask:
        if self.refs.selection:
            return SelectionMask(self._stream, self.options.target.interpret)
        if isinstance(split, _SplitRun):
            unmasked = split.run.unmasked_start, split.run.unmasked_stop
            return RangeMask(self._given_mask(split, tokens, layout), unmasked)
        q_len = self.schedule.batch.q_len

        def visible(token: jax.Array | int) -> Mask:
            keys = masks.visible_keys(split.kv_len, q_len, token, self.options.window)
            return Mask(*keys).clip(split.start, split.stop)

        if self.refs.mask is None:
            return RangeMask(visible(tokens), unmasked=(visible(q_len - 1).start, visible(0).stop))
        tree = self._given_mask(split, tokens, layout)
        drafts = tree.drafts._replace(first=split.kv_len - q_len)
        unmasked = visible(q_len - 1).start, jnp.minimum(drafts.first, split.stop)
        return RangeMask(tree._replace(drafts=drafts), unmasked)

    def _given_mask(self, split: Any, tokens: jax.Array, layout: Any) -> Mask:
        """Returns what some of a request's tokens see of a split, by the call's own mask."""
        q_len = self.schedule.batch.q_len
        tokens = jnp.minimum(tokens, q_len - 1) + split.request * q_len
        interpret = self.options.target.interpret
        mask = runs.read_mask(self.refs.mask, tokens, layout, interpret=interpret)
        return mask.clip(split.start, split.stop)

    def _store(
        self,
        split: Any,
        state: State,
        tokens: jax.Array,
        rows: jax.Array,
        layout: Any,
        first_channel: int = 0,
    ) -> None:
        *finished, partials = self.results
        where: Any = {"first_channel": first_channel, "interpret": self.options.target.interpret}
        if isinstance(split, _SplitRun):
            in_run = split.run.holds(self._given_mask(split.whole, tokens, layout.reduce(1)))
            rows = jnp.where(in_run, rows, -1)

        def whole() -> None:
            out, lse = (None if ref is None else ref.at[split.request] for ref in finished)
            epilogue.store_result(out, lse, rows, state, self.refs.sinks, layout, **where)

        def part(partials: State) -> None:
            epilogue.store_partial(partials, split.partial, rows, state, layout, **where)

        if partials is None:
            return whole()
        lax.cond(split.partial < 0, whole, functools.partial(part, partials))

    @property
    def _capacity(self) -> int:
        return splitting.max_keys(self.options, self.refs)

    def _tiles(self, split: DecodeSplit) -> tuple[jax.Array, jax.Array]:
        first = lax.div(split.start, self.config.block_kv)
        count = cdiv(split.stop, self.config.block_kv) - first
        return first, jnp.where(split.start < split.stop, count, 0)

    def _counting(self, run: Visit) -> Callable[[Any, jax.Array], jax.Array]:
        """Returns a function that calls `run` and returns the step after the split's last."""

        def count(split: Any, step: jax.Array) -> jax.Array:
            # If LLVM knew each split to be 32 steps, it would undo `afresh`.
            run(split, lax.optimization_barrier(step) if self.refs.selection else step)
            return step + self._tiles(split)[1]

        def visit(split: Any, step: jax.Array) -> jax.Array:
            if has_key_ranges(self.refs):
                return self._for_each_run(split, count, step)
            return count(split._replace(stop=jnp.minimum(split.stop, self._capacity)), step)

        return visit

    def _for_each_run(self, split: DecodeSplit, count: Any, step: jax.Array) -> jax.Array:
        origin = self.refs.origins[split.request]
        kv_len = origin + split.kv_len
        stop = jnp.minimum(origin + split.stop, self._capacity)
        whole = split._replace(kv_len=kv_len, start=origin + split.start, stop=stop)
        ranges = functools.partial(self._given_mask, whole)
        rows = lax.axis_index("rows") * self.config.block_q, self.config.block_q, self._group
        least = runs.least_over_rows(ranges, *rows, interpret=self.options.target.interpret)

        def visit(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            first_key, step = state
            run = masks.find_run(least, first_key)
            in_run = _SplitRun(
                split.request, kv_len, run.start, run.stop, split.partial, whole, run
            )
            return run.following, count(in_run, step)

        return lax.while_loop(lambda state: state[0] <= NO_KEY, visit, (jnp.int32(0), step))[1]

    def _for_each_split(self, run: Visit) -> jax.Array:
        """Calls `run` with each split and its first step. Returns the number of steps."""
        visit = self._counting(run)
        worker = lax.axis_index("worker")
        read_all = functools.partial(read_in_each_warp, interpret=self.options.target.interpret)
        return self.schedule.for_each_split(self.tables, worker, visit, jnp.int32(0), read_all)

    def _for_each_tile(
        self, split: DecodeSplit, step: jax.Array, run: Callable[[Tile, Carry], Carry], carry: Carry
    ) -> Carry:
        def visit(i: jax.Array, carry: Carry) -> Carry:
            return run(self._tile(split, step, i), carry)

        return lax.fori_loop(0, self._tiles(split)[1], visit, carry)

    def _tile(self, split: DecodeSplit, step: jax.Array, i: jax.Array | int) -> Tile:
        origin = (self._tiles(split)[0] + i) * self.config.block_kv
        drafts = self.refs.mask and self.refs.mask.drafts
        if drafts is not None:
            drafts = jax.tree.map(lambda ref: ref[split.request], drafts._replace(hidden=()))
        return Tile(step + i, origin, self.config.block_kv, split.start, split.stop, drafts)
