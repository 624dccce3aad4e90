"""The warpgroups of a CTA of Mosaic prefill. `mosaic` has their timeline and budget."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.call import Operands, Options, Results
from pallas_attn.attention.masks import NO_KEY, Mask, Run, find_run, narrow_run
from pallas_attn.attention.softmax import State
from pallas_attn.ops.prefill.mosaic_config import MosaicPrefillConfig
from pallas_attn.ops.prefill.mosaic_rows import locate, prefetch_queries, write_padding
from pallas_attn.ops.prefill.mosaic_schedule import Plan, PrefillSchedule, PrefillSplit
from pallas_attn.ops.prefill.requests import Lengths, Requests
from pallas_attn.parts.mosaic import epilogue, loops, registers, runs, wide
from pallas_attn.parts.mosaic.config import WGMMA_M
from pallas_attn.parts.mosaic.consumer import Consumer
from pallas_attn.parts.mosaic.converter import convert
from pallas_attn.parts.mosaic.mask import RangeMask
from pallas_attn.parts.mosaic.pages import PageSource
from pallas_attn.parts.mosaic.registers import PER_ROW
from pallas_attn.parts.mosaic.ring import Ring
from pallas_attn.parts.mosaic.stream import Stream, Tile
from pallas_attn.parts.mosaic.tile_scheduler import draw_ticket

# What follows a CTA's last split. Only this one has a negative number of tiles.
_END = PrefillSplit(
    request=Requests(q_start=0, q_len=0, source=0, kv_start=0, kv_len=0),
    head=0,
    first_row=0,
    first_key=0,
    num_tiles=-1,
    part=0,
    parts=1,
    partial=0,
)


def end_marker(operands: Operands) -> PrefillSplit:
    """Returns `_END`, with the fields that every split of this call has."""
    return _END if operands.mask is None else _END._replace(run=Run(0, 0, 0, 0, 0), live=(0, 0))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefillCta:
    """One CTA of the attention kernel, with a method for each role."""

    options: Options
    config: MosaicPrefillConfig
    schedule: PrefillSchedule
    refs: Operands
    lengths_gmem: Lengths
    plan_gmem: Plan
    results: Results
    source: PageSource  # Of any head.
    q_smem: Any
    splits: Ring
    mail: Any  # A wide CTA's, or None.
    block: Any  # Which 64 rows of an item this warpgroup works on.

    def producer(self) -> None:
        """Draws splits, announces each to the other roles, and copies its tiles."""
        schedule = self.schedule
        splits = self.splits
        table_gmem = self.plan_gmem.table
        totals = schedule.totals(table_gmem)

        def load_split(state: Any) -> Any:
            ticket, number, step = state
            split = schedule.split(table_gmem, totals, ticket)
            number = self._hand_on(number, split, step)
            return self._next_ticket(ticket), number, step + split.num_tiles

        def load_run(state: Any) -> Any:
            """Each run of an item is announced as a split of its own."""
            ticket, number, step, first_key = state
            split = schedule.split(table_gmem, schedule.totals(table_gmem), ticket)
            self._prefetch_queries(split)
            run = find_run(self._least(split.request, split.first_row, schedule.block_q), first_key)
            split = schedule.in_run(split, run)
            split = split._replace(live=self._live_keys(split))
            number = self._hand_on(number, split, step)
            ticket, first_key = lax.cond(
                run.following > NO_KEY,
                lambda: (self._next_ticket(ticket), jnp.int32(0)),
                lambda: (ticket, run.following),
            )
            return ticket, number, step + split.num_tiles, first_key

        first: Any = (lax.axis_index("worker"), jnp.int32(0), jnp.int32(0))
        loop = (load_split, first) if self.refs.mask is None else (load_run, (*first, jnp.int32(0)))
        _, number, steps, *_ = lax.while_loop(lambda s: s[0] < totals.num_tickets, *loop)
        self._announce(number, end_marker(self.refs))
        splits.close(number + 1)
        self.source.close(steps)

    def _hand_on(self, number: jax.Array, split: PrefillSplit, step: jax.Array) -> jax.Array:
        """Announces a split and copies its tiles. Returns the number of the next."""
        self._announce(number, split)
        if split.run is None:  # Otherwise they were called before the run was looked for.
            self._prefetch_queries(split)
        source = self._source(split)
        tiles = self._tiles(split, step)
        pl.loop(0, split.num_tiles)(lambda i: source.load(split.request.source, tiles(i)))
        return number + 1

    def _announce(self, number: jax.Array, split: PrefillSplit) -> None:
        split_smem, filled = self.splits.reserve(number)
        for i, field in enumerate(jax.tree.leaves(split)):
            split_smem[i] = jnp.int32(field)
        plgpu.barrier_arrive(filled)

    def _prefetch_queries(self, split: PrefillSplit) -> None:
        if self.config.looks_ahead:
            prefetch_queries(self.schedule, split, self.refs.q, interpret=self._interpret)

    def _live_keys(self, split: PrefillSplit) -> tuple[jax.Array, jax.Array]:
        """Widens a run to its tiles' edges, where a query of another block sees that far.

        Under a causal mask or a window, that query lies as many tokens away as the edge does keys.
        Then the producer need not wait for the tile and clear it.
        """
        request, run = split.request, split.run
        first, last = self.schedule.tokens(request, split.first_row, self.schedule.block_q)
        end = split.first_key + (split.num_tiles - 1) * self.config.block_kv
        end += self.config.stored_keys

        def seen_by(token: jax.Array) -> Mask:
            token = request.q_start + jnp.clip(token, 0, request.q_len - 1)
            mask = jax.tree.map(lambda ref: ref[token], self.refs.mask)
            return mask.clip(request.kv_start, request.kv_len)

        left = seen_by(first - (run.start - split.first_key))
        right = seen_by(last + (end - run.stop))
        start = jnp.where(left.stop >= run.start, jnp.minimum(left.start, run.start), run.start)
        stop = jnp.where(right.start <= run.stop, jnp.maximum(right.stop, run.stop), run.stop)
        return start, stop

    def _key_ranges(self, request: Requests, tokens: jax.Array, layout: Any) -> Mask:
        tokens = jnp.maximum(jnp.minimum(tokens, request.q_len - 1) + request.q_start, 0)
        mask = runs.read_mask(self.refs.mask, tokens, layout, interpret=self._interpret)
        return mask.clip(request.kv_start, request.kv_len)

    def _least(self, request: Requests, first_row: jax.Array, rows: int) -> Callable[..., Any]:
        ranges = functools.partial(self._key_ranges, request)
        group = self.schedule.group
        return runs.least_over_rows(ranges, first_row, rows, group, interpret=self._interpret)

    def _next_ticket(self, ticket: jax.Array) -> jax.Array:
        table_gmem, successors_gmem = self.plan_gmem
        if successors_gmem is not None:
            return successors_gmem[ticket]
        places = table_gmem.at[-1:], self.splits.tiles_smem.at[0, -1:]
        return draw_ticket(*places, ticket, self.schedule.num_workers, interpret=self._interpret)

    def converter(self) -> None:
        """Converts every split's tiles."""
        take = functools.partial(convert, self._stream, interpret=self._interpret)

        def visit(number: jax.Array, step: jax.Array) -> None:
            split = self._split(number)
            tiles = self._tiles(split, step)
            pl.loop(0, split.num_tiles)(lambda i: take(tiles(i)))

        steps = self._for_each_split(visit)
        for ring in self._stream.operands:
            ring.close(steps)

    def consumer(self) -> None:
        """Writes the batch's padding, and attends to every split in which it has rows."""
        schedule = self.schedule
        lengths = self.lengths_gmem
        if lengths.cu_q_lens is not None or lengths.q_lens is not None:
            rank = self.block * schedule.num_workers + lax.axis_index("worker")
            in_order = schedule.totals(self.plan_gmem.table).in_order != 0
            write_padding(
                schedule, lengths, in_order, self.results, rank, interpret=self._interpret
            )

        looks_ahead = self.config.looks_ahead
        attend_to = self._attend_own_tiles if self.config.skips_tiles else self._attend

        def visit(number: jax.Array, step: jax.Array) -> None:
            split = self._split(number)

            def end_with(last_work: Callable[[], None]) -> None:
                if not looks_ahead:
                    return last_work()
                self.splits.take(number + 1)
                self._open(self._split(number + 1), meanwhile=last_work)

            def attend() -> None:
                state = attend_to(split, step)
                end_with(lambda: self._store(self._split(number), state))

            def skip() -> None:
                loops.skip(self._stream, self._tiles(split, step), split.num_tiles)
                end_with(lambda: None)

            if self.config.wide:  # Its one block of an item always has a row.
                return attend()
            first_row = split.first_row + self.block * WGMMA_M
            lax.cond(first_row < split.request.q_len * schedule.group, attend, skip)

        self._for_each_split(visit, looks_ahead=looks_ahead)
        if self.config.wide:
            self.mail.close()

    def follower(self) -> None:
        """Adds the second half of every split's values."""

        def visit(number: jax.Array, step: jax.Array) -> None:
            split = self._split(number)
            state = wide.follow(self._stream, self.mail, self._tiles(split, step), split.num_tiles)
            self._store(self._split(number), state, wide.FOLLOWER_CHANNEL)

        self.mail.open()
        self._for_each_split(visit)

    def _open(self, split: PrefillSplit, **staging: Any) -> Consumer:
        """Returns the consumer of a split. `staging` says how its queries are to be loaded."""
        tokens, rows = locate(self.schedule, split, self._index)
        kind: type[Consumer] = Consumer
        fields: Any = {"source": self._source(split), "q_smem": self.q_smem.at[self.block]}
        if self.config.wide:
            kind = wide.Leader
            fields |= {"mail": self.mail}
        mask = self._mask(split, tokens)
        return kind.open(self.options, self.refs, rows, mask=mask, fused=True, **fields, **staging)

    def _attend(self, split: PrefillSplit, step: jax.Array) -> State:
        return self._take_tiles(self._open(split, is_staged=self.config.looks_ahead), split, step)

    def _take_tiles(self, consumer: Consumer, split: PrefillSplit, step: jax.Array) -> State:
        count = split.num_tiles
        take_tiles: Any = loops.overlapped if self.config.overlap else loops.in_turn
        if self.config.wide:
            take_tiles = wide.lead

        def some_keys() -> State:
            so_far = take_tiles(consumer, self._tiles(split, step), count)
            return consumer.finalize(so_far, self.source.had_bad_page(step, step + count - 1))

        def no_keys() -> State:
            return consumer.finalize(consumer.start(), split.request.kv_len < 0)

        return lax.cond(count > 0, some_keys, no_keys)

    def _attend_own_tiles(self, split: PrefillSplit, step: jax.Array) -> State:
        """Attends to the tiles that this consumer's rows see, and hands the others back."""
        least = self._least(split.request, split.first_row + self.block * WGMMA_M, WGMMA_M)
        own, before = self.schedule.narrow(split, narrow_run(least, split.run))
        loops.skip(self._stream, self._tiles(split, step), before)
        state = self._attend(own, step + before)
        done = before + own.num_tiles
        loops.skip(self._stream, self._tiles(split, step + done), split.num_tiles - done)
        return state

    def _mask(self, split: PrefillSplit, tokens: jax.Array) -> RangeMask:
        request = split.request
        by_parts = bool(self.config.alignment) and not self.config.overlap
        if split.run is not None:
            unmasked = split.run.unmasked_start, split.run.unmasked_stop
            return RangeMask(self._key_ranges(request, tokens, PER_ROW), unmasked, by_parts)
        batch = self.schedule.batch
        first, last = self.schedule.tokens(request, split.first_row + self.block * WGMMA_M, WGMMA_M)
        unmasked = batch.visible(request, last)[0], batch.visible(request, first)[1]
        return RangeMask(self._visible(request, tokens), unmasked, by_parts)

    def _visible(self, request: Requests, tokens: jax.Array) -> Mask:
        """Returns the keys that each row sees, as `RangeMask` takes them."""
        batch = self.schedule.batch
        start, stop = batch.visible(request, tokens)
        if self.lengths_gmem.kv_starts is not None or (batch.window and not batch.causal):
            return Mask(start, stop)
        # No key is negative, so the start needs no clamp. One would spill at head size 128.
        return Mask(None if batch.window is None else stop - batch.window, stop)

    def _store(self, split: PrefillSplit, state: State, first_channel: int = 0) -> None:
        out, lse, partials = self.results
        where: Any = {"first_channel": first_channel, "interpret": self._interpret}
        tokens, rows = locate(self.schedule, split, self._index)
        if split.run is not None:
            in_run = split.run.holds(self._key_ranges(split.request, tokens, PER_ROW))
            rows = jnp.where(in_run, rows, -1)

        def whole() -> None:
            epilogue.store_result(out, lse, rows, state, self.refs.sinks, **where)

        if not self.schedule.may_split:
            return whole()
        in_partial = jnp.where(rows >= 0, self._index, -1)
        lax.cond(
            split.parts == 1,
            whole,
            lambda: epilogue.store_partial(partials, split.partial, in_partial, state, **where),
        )

    @property
    def _interpret(self) -> bool:
        return self.options.target.interpret

    @property
    def _index(self) -> jax.Array:
        """A consumer's rows of an item."""
        return self.block * WGMMA_M + registers.iota((WGMMA_M,), 0, PER_ROW)

    def _split(self, number: jax.Array) -> PrefillSplit:
        """Reads a split that has been taken. Reading it again saves holding it in registers."""
        fields, tree = jax.tree.flatten(end_marker(self.refs))
        return jax.tree.unflatten(tree, [self.splits.tile(number)[i] for i in range(len(fields))])

    def _for_each_split(
        self, run: Callable[[jax.Array, jax.Array], None], *, looks_ahead: bool = False
    ) -> jax.Array:
        """Calls `run` with each split's number and first step. Returns the number of steps.

        With `looks_ahead`, `run` finds its queries loaded. It takes and opens the next split.
        """
        splits = self.splits

        def visit(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            number, step = state
            run(number, step)
            step += self._split(number).num_tiles
            splits.free(number)
            if not looks_ahead:
                splits.take(number + 1)
            return number + 1, step

        zero = jnp.int32(0)
        splits.take(zero)
        if looks_ahead:
            self._open(self._split(zero))
        number, steps = lax.while_loop(
            lambda s: self._split(s[0]).num_tiles >= 0, visit, (zero, zero)
        )
        splits.free(number)
        return steps

    @property
    def _stream(self) -> Stream:
        return self.source.stream

    def _source(self, split: PrefillSplit) -> PageSource:
        return dataclasses.replace(self.source, head=split.head)

    def _tiles(self, split: PrefillSplit, step: jax.Array) -> loops.Tiles:
        """Returns a split's tiles by number. A key is live if a query of its request sees it."""
        request = split.request
        start, stop = split.live or (self.schedule.batch.visible(request, 0)[0], request.kv_len)
        stride = self.config.block_kv
        size = self.config.stored_keys
        return lambda i: Tile(step + i, split.first_key + i * stride, size, start, stop)
