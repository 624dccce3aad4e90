"""Prefill in Mosaic GPU: an attention kernel, and a merge kernel if items may be split.

The attention grid has one block on each core for the whole launch. Its warpgroups are:

    attenders  one to three, with 64 query rows each. They share every tile of keys
    loader     draws tickets, announces each one's piece, and copies its tiles, running ahead
    widener    converts FP8 tiles to float16 (FP8 keys only)

They meet at rings: those of `hopper.pages`, and one for the pieces. A ring's producer signals
`filled` and awaits `freed`, and its consumers do the reverse.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.call import Operands, Options, Results
from pallas_attn.hopper import contiguous, finish, overlap, pages, registers
from pallas_attn.hopper.attend import Attender, stage_queries
from pallas_attn.hopper.launch import ROLE, launch_in_place, run_roles
from pallas_attn.hopper.pages import PageStream, Tile
from pallas_attn.hopper.ring import Ring, swizzled
from pallas_attn.hopper.rows import gather_rows
from pallas_attn.hopper.tickets import draw_ticket
from pallas_attn.prefill import tiling
from pallas_attn.prefill.mosaic_merge import merge_pieces
from pallas_attn.prefill.mosaic_plan import tabulate
from pallas_attn.prefill.requests import Batch, Lengths, Requests
from pallas_attn.prefill.rows import locate, write_padding
from pallas_attn.prefill.schedule import Piece, Schedule
from pallas_attn.prefill.tiling import ROWS
from pallas_attn.softmax import State

# What follows a block's last piece. It has no rows, so it is safe to look at.
_END = Piece(Requests(0, 0, 0, 0, 0), 0, 0, 0, -1, 0, 1, 0)


class _Scratch(NamedTuple):
    q_smem: Any
    buffers: pages.Buffers
    pieces: Ring


def prefill(
    static: tuple[Options, Batch], operands: Operands, lengths: Lengths
) -> tuple[jax.Array, Any]:
    """Returns the output, and the log-sum-exp or None."""
    options, batch = static
    schedule = tiling.schedule(options, batch, operands, lengths)
    table = tabulate(schedule, lengths, options.target)
    results, table = _attend(options, schedule, operands, lengths, table)
    if results.partials is None:
        return results.out, results.lse
    return merge_pieces(options, schedule, table, results, operands.sinks)


def _attend(
    options: Options,
    schedule: Schedule,
    operands: Operands,
    lengths: Lengths,
    table: jax.Array,
) -> tuple[Results, jax.Array]:
    spec, tiles, cache = options.spec, tiling.choose(options), operands.cache
    num_roles = tiles.attenders + len(tiles.registers) - 1
    paged, views = operands.page_table is not None, False
    if not paged:
        aligned = lengths.cu_q_lens is None and schedule.batch.max_kv_len % 8 == 0
        size = contiguous.copy_size(spec, tiles.block_kv, aligned=aligned)
        spec = dataclasses.replace(spec, page_size=size)
        views = not aligned and not options.target.interpret
    buffers = pages.declare(spec, cache, tiles.block_kv, depth=tiles.depth, wide_depth=2, attenders=tiles.attenders)
    if views:
        cache = jax.tree.map(lambda pool: contiguous.in_spans(spec, pool), cache)
        buffers = contiguous.add_views(spec, buffers, spec.page_size)

    def prefill(inputs: tuple[Operands, Any], outputs: Any, scratch: _Scratch) -> None:
        (refs, lengths), (results, table) = inputs, outputs
        layer = tuple(ref[()] for ref in refs.layer)
        common = (spec, refs.cache, refs.page_table, layer, jnp.int32(0))
        if paged:
            stream = PageStream(*common, scratch.buffers)
        else:
            unpacked = contiguous.split_views(scratch.buffers) if views else (scratch.buffers, None)
            stream = contiguous.ContiguousStream(*common, *unpacked)
        from_zero = options.window is None and lengths.kv_starts is None
        block = _Block(options, schedule, refs, results, stream, scratch, lax.axis_index(ROLE), from_zero)
        roles = [lambda: block.attender(lengths, table), lambda: block.loader(table), block.widener]
        run_roles(roles[: len(tiles.registers)], tiles.registers)

    q = operands.q.reshape(-1, spec.head_dim)
    partial_rows = (schedule.num_slots, schedule.block_q) if schedule.may_split else None
    pieces = plgpu.SMEM((2, len(jax.tree.leaves(_END)) + 1), jnp.int32)  # And a word for the ticket.
    results = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), Results.declare(options, q, partial_rows))
    return launch_in_place(
        prefill,
        (operands._replace(q=q, cache=cache), lengths),
        (results, table),
        scratch=_Scratch(
            swizzled((tiles.attenders, ROWS, spec.head_dim), jnp.float16 if buffers.widened else q.dtype),
            buffers,
            Ring.declare(pieces, consumers=num_roles - 1),
        ),
        grid={"worker": schedule.num_workers},
        num_roles=num_roles,
        target=options.target,
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block of the attention kernel, with a method for each role."""

    options: Options
    schedule: Schedule
    refs: Operands
    results: Results
    stream: PageStream
    scratch: _Scratch
    role: jax.Array
    from_zero: bool  # Whether every query sees key 0, if it sees any.

    def loader(self, table_gmem: Any) -> None:
        schedule, pieces = self.schedule, self.scratch.pieces
        totals = schedule.totals(table_gmem)

        def announce(number: jax.Array, piece: Piece) -> None:
            piece_smem, filled = pieces.reserve(number)
            for i, field in enumerate(jax.tree.leaves(piece)):
                piece_smem[i] = jnp.int32(field)
            plgpu.barrier_arrive(filled)

        def load(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            ticket, number, step = state
            piece = schedule.piece(table_gmem, totals, ticket)
            announce(number, piece)
            stream, tiles = self._stream(piece), self._tiles(piece, step)

            source = piece.request.source
            pl.loop(0, piece.num_tiles)(lambda i: stream.load(source, tiles(i), clear=True))
            ticket = draw_ticket(
                table_gmem.at[-1:],
                pieces.tiles_smem.at[0, -1:],
                ticket,
                schedule.num_workers,
                interpret=self._interpret,
            )
            return ticket, number + 1, step + piece.num_tiles

        first = (lax.axis_index("worker"), jnp.int32(0), jnp.int32(0))
        _, number, steps = lax.while_loop(lambda s: s[0] < totals.num_tickets, load, first)
        announce(number, _END)
        pieces.close(number + 1)
        for ring in self.stream.buffers.loaded.values():
            ring.close(steps)

    def widener(self) -> None:
        def widen(number: jax.Array, step: jax.Array, _: None) -> None:
            piece = self._piece(number)
            tiles = self._tiles(piece, step)
            pl.loop(0, piece.num_tiles)(lambda i: self.stream.widen(tiles(i)))
            self.scratch.pieces.take(number + 1)

        self.scratch.pieces.take(jnp.int32(0))
        steps = self._for_each_piece(widen, None)
        for ring in self.stream.operands.values():
            ring.close(steps)

    def attender(self, lengths: Lengths, table_gmem: Any) -> None:
        schedule = self.schedule
        if lengths.cu_q_lens is not None or lengths.q_lens is not None:
            rank = self.role * schedule.num_workers + lax.axis_index("worker")
            in_order = schedule.totals(table_gmem).in_order != 0
            write_padding(schedule, lengths, in_order, self.results, rank, interpret=self._interpret)

        def visit(number: jax.Array, step: jax.Array, scale: Any) -> Any:
            piece = self._piece(number)

            def attend() -> Any:
                state, next_q = self._attend(number, step, scale)
                if "late" in pages.V:
                    self._store(self._piece(number), state)
                    return self._stage(number + 1, next_q)
                next_scale = self._stage(number + 1, next_q)  # Its fence would wait for the stores.
                self._store(self._piece(number), state)
                return next_scale

            def skip() -> Any:
                overlap.skip_tiles(self.stream, self._tiles(piece, step), piece.num_tiles)
                return self._stage(number + 1, self._take_queries(number + 1))

            first_row = piece.first_row + self.role * ROWS
            return lax.cond(first_row < piece.request.q_len * schedule.group, attend, skip)

        self._for_each_piece(visit, self._stage(jnp.int32(0), self._take_queries(jnp.int32(0))))

    def _take_queries(self, number: jax.Array) -> jax.Array:
        """Waits for a piece, and starts to load this warpgroup's queries."""
        self.scratch.pieces.take(number)
        rows = locate(self.schedule, self._piece(number), self._index)[1]
        return gather_rows(self.refs.q, jnp.maximum(rows, 0), registers.WIDE, interpret=self._interpret)

    def _stage(self, number: jax.Array, q: jax.Array) -> Any:
        """Stores a piece's queries. Returns the scale of their scores, if it is not static."""
        scale = self.options.scale * self._stream(self._piece(number)).head_scale("k")
        if self.refs.scale is not None:
            scale *= self.refs.scale[()]
        if self._fused and not (isinstance(scale, float) and scale > 0):
            q *= jnp.sign(scale).astype(q.dtype)
            scale = jnp.where(scale == 0, 1.0, jnp.abs(scale))
        scale *= stage_queries(q, self.scratch.q_smem.at[self.role])
        return None if isinstance(scale, float) else scale

    def _attend(self, number: jax.Array, step: jax.Array, scale: Any) -> tuple[State, jax.Array]:
        """Returns a piece's state, and the next one's queries."""
        piece, schedule, batch = self._piece(number), self.schedule, self.schedule.batch
        request, stream, count = piece.request, self._stream(piece), piece.num_tiles
        start, stop = batch.visible(request, locate(schedule, piece, self._index)[0])
        first, last = schedule.tokens(request, piece.first_row + self.role * ROWS, ROWS)
        attender = Attender(
            stream,
            self.scratch.q_smem.at[self.role],
            scale=self.options.scale if scale is None else scale,
            soft_cap=self.options.soft_cap,
            visible=(None if self.from_zero else start, stop),
            shared=(batch.visible(request, last)[0], batch.visible(request, first)[1]),
            fused=self._fused,
        )
        take_next = functools.partial(self._take_queries, number + 1)

        def some_keys() -> tuple[State, jax.Array]:
            tiles, interpret = self._tiles(piece, step), self._interpret
            running, q = overlap.add_tiles(attender, tiles, count, take_next, interpret=interpret)
            return attender.settle(running, stream.was_lost(step, step + count - 1)), q

        def no_keys() -> tuple[State, jax.Array]:
            return attender.settle(attender.start(), request.kv_len < 0), take_next()

        return lax.cond(count > 0, some_keys, no_keys)

    def _store(self, piece: Piece, state: State) -> None:
        (out, lse, partials), interpret = self.results, self._interpret
        rows = locate(self.schedule, piece, self._index)[1]

        def whole() -> None:
            finish.store_result(out, lse, rows, state, self.refs.sinks, interpret=interpret)

        if partials is None:
            return whole()
        in_slot = jnp.where(rows < 0, -1, self._index)
        lax.cond(
            piece.parts == 1,
            whole,
            lambda: finish.store_partial(partials, piece.slot, in_slot, state, interpret=interpret),
        )

    @property
    def _interpret(self) -> bool:
        return self.options.target.interpret

    @property
    def _fused(self) -> bool:
        return self.options.soft_cap is None and not self.stream.buffers.raw_scales

    @property
    def _index(self) -> jax.Array:
        """An attender's rows of an item."""
        return self.role * ROWS + registers.iota((ROWS,), 0, registers.ROWS)

    def _piece(self, number: jax.Array) -> Piece:
        """Reads a piece that has been taken. Reading it again saves holding it in registers."""
        pieces, tree = self.scratch.pieces, jax.tree.structure(_END)
        piece_smem = pieces.tile(number)
        return jax.tree.unflatten(tree, [piece_smem[i] for i in range(tree.num_leaves)])

    def _for_each_piece(self, run: Callable[[jax.Array, jax.Array, Any], Any], carry: Any) -> Any:
        """Calls `run` with each piece's number and first step. Returns the number of steps.

        The caller has taken the first piece, and `run` takes the next.
        """

        def visit(state: tuple[Any, ...]) -> tuple[Any, ...]:
            number, step, carry = state
            carry = run(number, step, carry)
            step += self._piece(number).num_tiles
            self.scratch.pieces.free(number)
            return number + 1, step, carry

        first = (jnp.int32(0), jnp.int32(0), carry)
        number, steps, _ = lax.while_loop(lambda s: self._piece(s[0]).num_tiles >= 0, visit, first)
        self.scratch.pieces.free(number)
        return steps

    def _stream(self, piece: Piece) -> PageStream:
        return dataclasses.replace(self.stream, head=piece.head)

    def _tiles(self, piece: Piece, step: jax.Array) -> overlap.Tiles:
        """Returns a piece's tiles by number. A key is live if any query of its request sees it."""
        start, stop = self.schedule.batch.visible(piece.request, 0)[0], piece.request.kv_len
        return lambda i: Tile(step + i, (piece.first_tile + i) * self.stream.block_kv, start, stop)
