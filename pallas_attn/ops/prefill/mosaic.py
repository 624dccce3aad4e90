"""Prefill in Mosaic GPU: one kernel plans, one attends, and a third merges any split items.

All are dependent launches. A batch with no lengths is planned while tracing: see `mosaic_static`.

Grid: one persistent CTA on each SM. Each draws its work from a dynamic tile scheduler.

Timeline: one to three consumers, of 64 query rows each, share every tile of keys.

    producer     announce a split, copy K0 V0 K1 V1 ..., draw a ticket, announce the next ...
    converter        quantised or vectorized: K0 V0, K1 V1 ...
    consumer 0   load Q   S0  softmax  P0 V0   S1  softmax  P1 V1  ...  store
    consumer 1   load Q       S0  softmax  P0 V0   S1  softmax  P1 V1  ...  store

They meet at rings, whose writer signals `filled` and awaits `freed`: those of the tiles, and one
for the splits. `parts.mosaic.loops` shows how a consumer also overlaps its own steps. Values of
512 channels take one consumer and its follower: see `parts.mosaic.wide`.

Shared memory, of 227 KiB: 128 KiB of K and V tiles, or 96 to 192 with a cap, a short window or a
converter, and 8 KiB of Q for each consumer and 64 channels. Keys of 192 take 160, and a latent 120
to 140.

Registers, of 512: 128 to 256 for each consumer and 32 to 80 for the producer. See `mosaic_config`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.call import Operands, Options, Results, operand_dtype
from pallas_attn.attention.masks import NO_KEY, Mask, Run, max_live_keys
from pallas_attn.attention.softmax import State
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.prefill.mosaic_config import MosaicPrefillConfig, most_items
from pallas_attn.ops.prefill.mosaic_merge import merge_partials
from pallas_attn.ops.prefill.mosaic_plan import tabulate
from pallas_attn.ops.prefill.mosaic_rows import locate, prefetch_queries, write_padding
from pallas_attn.ops.prefill.mosaic_schedule import (
    MIN_SPLIT_TILES,
    Plan,
    PrefillSchedule,
    PrefillSplit,
)
from pallas_attn.ops.prefill.mosaic_static import plan_beforehand
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch, Requests
from pallas_attn.parts.mosaic import contiguous, epilogue, loops, pages, registers, runs, wide
from pallas_attn.parts.mosaic.config import WGMMA_M
from pallas_attn.parts.mosaic.consumer import Consumer
from pallas_attn.parts.mosaic.contiguous import ContiguousSource
from pallas_attn.parts.mosaic.converter import convert
from pallas_attn.parts.mosaic.launch import ROLE, launch_in_place, run_roles
from pallas_attn.parts.mosaic.mask import RangeMask
from pallas_attn.parts.mosaic.pages import PageSource
from pallas_attn.parts.mosaic.registers import PER_ROW
from pallas_attn.parts.mosaic.ring import Ring, swizzled
from pallas_attn.parts.mosaic.rows import prefetch_all
from pallas_attn.parts.mosaic.stream import Stream, Tile, cut_into_slabs
from pallas_attn.parts.mosaic.tile_scheduler import draw_ticket

_MOST_PREFETCHED_TOKENS = 2**14  # A longer call is not bound by latency.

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


def _end(operands: Operands) -> PrefillSplit:
    return _END if operands.mask is None else _END._replace(run=Run(0, 0, 0, 0, 0), live=(0, 0))


def prefill(
    static: tuple[Options, MosaicPrefillConfig, PrefillBatch], operands: Operands, lengths: Lengths
) -> tuple[jax.Array, Any]:
    """Returns the output, and the log-sum-exp or None."""
    options, config, batch = static
    schedule = _schedule(options, config, batch, operands, lengths)
    if jax.tree.leaves(lengths):
        plan = Plan(tabulate(schedule, lengths, options.target))
    else:
        plan, splits_any = plan_beforehand(schedule, knows_tiles=operands.mask is None)
        plan = jax.tree.map(jnp.asarray, plan)
        schedule = dataclasses.replace(schedule, may_split=splits_any)
    results, table = _attend(options, config, schedule, operands, lengths, plan)
    if results.partials is None:
        return results.out, results.lse
    return merge_partials(options, schedule, table, results, operands.sinks)


def _schedule(
    options: Options,
    config: MosaicPrefillConfig,
    batch: PrefillBatch,
    operands: Operands,
    lengths: Lengths,
) -> PrefillSchedule:
    # Whole causal sequences have items of every length, which even the workers out unsplit.
    own_keys = lengths.kv_lens is None and lengths.cu_kv_lens is None
    triangles = batch.causal and own_keys and batch.max_q_len == batch.max_kv_len
    most_keys = max_live_keys(batch.max_kv_len, config.block_q, batch.width)
    may_split = not triangles and ceil_div(most_keys, config.block_kv) >= 2 * MIN_SPLIT_TILES
    num_workers = options.target.num_sms
    if not may_split:
        num_workers = min(num_workers, most_items(config, options, operands, batch))
    return PrefillSchedule(
        batch,
        num_kv_heads=options.spec.num_kv_heads,
        group=operands.q.shape[1] // options.spec.num_kv_heads,
        block_q=config.block_q,
        block_kv=config.block_kv,
        num_workers=num_workers,
        may_split=may_split,
        alignment=config.alignment or config.block_kv,
    )


def _attend(
    options: Options,
    config: MosaicPrefillConfig,
    schedule: PrefillSchedule,
    operands: Operands,
    lengths: Lengths,
    plan: Plan,
) -> tuple[Results, jax.Array]:
    spec = options.spec
    cache = pages.as_copied(spec, operands.cache)
    paged = operands.page_table is not None
    aligned = lengths.cu_q_lens is None and max(schedule.batch.max_kv_len, 1) % 8 == 0
    needs_views = not (paged or aligned or options.target.interpret)
    if not paged:
        spec = contiguous.cut_into_copies(spec, config.stored_keys, aligned=aligned)
    alignment = config.alignment if paged else None  # Contiguous keys need only one copy.
    slabs = cut_into_slabs(spec, wide=config.wide)
    buffers = pages.declare(
        spec,
        cache,
        slabs,
        config.stored_keys,
        num_stages=config.num_stages,
        converted_stages=config.converted_stages,
        consumers=config.num_consumers,
        alignment=alignment,
    )
    if needs_views:
        cache, buffers = contiguous.add_views(spec, cache, slabs, buffers)

    def open_source(refs: Operands, buffers: Any) -> PageSource:
        layer = tuple(ref[()] for ref in refs.layer)
        buffers, views = contiguous.take_views(buffers) if needs_views else (buffers, None)
        stream = Stream(
            slabs,
            buffers,
            shares_tiles=not config.wide,
            alignment=alignment,
            spare_keys=config.stored_keys - config.block_kv,
        )
        head: Any = None  # Each split has its own.
        fields = spec, refs.cache, refs.page_table, layer, head, stream
        return PageSource(*fields) if paged else ContiguousSource(*fields, views=views)

    def prefill(inputs: Any, outputs: Any, scratch: Any) -> None:
        refs, lengths_gmem, fixed_plan = inputs
        results, counting_plan = outputs
        q_smem, buffers, splits, mail = scratch
        cta = _PrefillCta(
            options=options,
            config=config,
            schedule=schedule,
            refs=refs,
            lengths_gmem=lengths_gmem,
            plan_gmem=fixed_plan or counting_plan,
            results=results,
            source=open_source(refs, buffers),
            q_smem=q_smem,
            splits=splits,
            mail=mail,
            block=0 if config.wide else lax.axis_index(ROLE),
        )
        run_roles(cta, config.registers)

    q = operands.q.reshape(-1, spec.head_dim)
    partial_rows = (schedule.num_partials, schedule.block_q) if schedule.may_split else None
    results = Results.declare(options, q, partial_rows)
    num_roles = config.num_consumers - 1 + len(config.registers.by_role)
    q_dtype = operand_dtype(spec, q.dtype)
    words = len(jax.tree.leaves(_end(operands))) + 1  # The last is the ticket's.
    splits = plgpu.SMEM((2 + config.looks_ahead, words), jnp.int32)
    fixed_plan, counting_plan = (None, plan) if plan.successors is None else (plan, None)
    results, counting_plan = launch_in_place(
        prefill,
        (operands._replace(q=q, cache=cache), lengths, fixed_plan),
        (jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), results), counting_plan),
        scratch=(
            swizzled((config.num_consumers, WGMMA_M, spec.head_dim), q_dtype),
            buffers,
            Ring.declare(splits, consumers=num_roles - 1),
            wide.Mail.declare(config.block_kv, q_dtype) if config.wide else None,
        ),
        grid={"worker": schedule.num_workers},
        num_roles=num_roles,
        starts_early=True,
        target=options.target,
    )
    return results, (fixed_plan or counting_plan).table


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PrefillCta:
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
        schedule = self.schedule
        splits = self.splits
        table_gmem = self.plan_gmem.table
        totals = schedule.totals(table_gmem)

        def announce(number: jax.Array, split: PrefillSplit) -> None:
            split_smem, filled = splits.reserve(number)
            for i, field in enumerate(jax.tree.leaves(split)):
                split_smem[i] = jnp.int32(field)
            plgpu.barrier_arrive(filled)

        def load(split: PrefillSplit, number: jax.Array, step: jax.Array) -> None:
            announce(number, split)
            if self.config.looks_ahead:
                prefetch_queries(schedule, split, self.refs.q, interpret=self._interpret)
            source = self._source(split)
            tiles = self._tiles(split, step)
            pl.loop(0, split.num_tiles)(lambda i: source.load(split.request.source, tiles(i)))

        def load_split(state: Any) -> Any:
            ticket, number, step = state
            split = schedule.split(table_gmem, totals, ticket)
            load(split, number, step)
            return self._next_ticket(ticket), number + 1, step + split.num_tiles

        def load_run(state: Any) -> Any:
            """Each run of an item is announced as a split of its own."""
            ticket, number, step, first_key = state
            split = schedule.split(table_gmem, schedule.totals(table_gmem), ticket)
            ranges = functools.partial(self._key_ranges, split.request)
            rows = split.first_row, schedule.block_q, schedule.group
            run = runs.find(ranges, *rows, first_key, interpret=self._interpret)
            split = schedule.in_run(split, run)
            split = split._replace(live=self._live_keys(split))
            load(split, number, step)
            ticket, first_key = lax.cond(
                run.following > NO_KEY,
                lambda: (self._next_ticket(ticket), jnp.int32(0)),
                lambda: (ticket, run.following),
            )
            return ticket, number + 1, step + split.num_tiles, first_key

        first: Any = (lax.axis_index("worker"), jnp.int32(0), jnp.int32(0))
        loop = (load_split, first) if self.refs.mask is None else (load_run, (*first, jnp.int32(0)))
        _, number, steps, *_ = lax.while_loop(lambda s: s[0] < totals.num_tickets, *loop)
        announce(number, _end(self.refs))
        splits.close(number + 1)
        self.source.close(steps)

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

    def _next_ticket(self, ticket: jax.Array) -> jax.Array:
        table_gmem, successors_gmem = self.plan_gmem
        if successors_gmem is not None:
            return successors_gmem[ticket]
        places = table_gmem.at[-1:], self.splits.tiles_smem.at[0, -1:]
        return draw_ticket(*places, ticket, self.schedule.num_workers, interpret=self._interpret)

    def converter(self) -> None:
        take = functools.partial(convert, self._stream, interpret=self._interpret)

        def visit(number: jax.Array, step: jax.Array) -> None:
            split = self._split(number)
            tiles = self._tiles(split, step)
            pl.loop(0, split.num_tiles)(lambda i: take(tiles(i)))

        steps = self._for_each_split(visit)
        for ring in self._stream.operands:
            ring.close(steps)

    def consumer(self) -> None:
        schedule = self.schedule
        lengths = self.lengths_gmem
        if lengths.cu_q_lens is not None or lengths.q_lens is not None:
            rank = self.block * schedule.num_workers + lax.axis_index("worker")
            in_order = schedule.totals(self.plan_gmem.table).in_order != 0
            write_padding(
                schedule, lengths, in_order, self.results, rank, interpret=self._interpret
            )

        for ref in jax.tree.leaves(self.refs.mask):  # The producer will need them after the plan.
            if ref.size <= _MOST_PREFETCHED_TOKENS:
                prefetch = functools.partial(prefetch_all, ref, interpret=self._interpret)
                pl.when(self.block + lax.axis_index("worker") == 0)(prefetch)

        looks_ahead = self.config.looks_ahead

        def visit(number: jax.Array, step: jax.Array) -> None:
            split = self._split(number)

            def end_with(last_work: Callable[[], None]) -> None:
                if not looks_ahead:
                    return last_work()
                self.splits.take(number + 1)
                self._open(self._split(number + 1), meanwhile=last_work)

            def attend() -> None:
                state = self._attend(split, step)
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
        count = split.num_tiles
        take_tiles: Any = loops.overlapped if self.config.overlap else loops.in_turn
        if self.config.wide:
            take_tiles = wide.lead
        consumer = self._open(split, is_staged=self.config.looks_ahead)

        def some_keys() -> State:
            so_far = take_tiles(consumer, self._tiles(split, step), count)
            return consumer.finalize(so_far, self.source.had_bad_page(step, step + count - 1))

        def no_keys() -> State:
            return consumer.finalize(consumer.start(), split.request.kv_len < 0)

        return lax.cond(count > 0, some_keys, no_keys)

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

        if partials is None:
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
        fields, tree = jax.tree.flatten(_end(self.refs))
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
