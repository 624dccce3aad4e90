"""The schedule of a batch with shared prefixes: a table that lists every split.

The items that `prefixes` finds lie in two lines, and stream-K cuts each line into equal shares. So
no estimate is needed of which kind of tile is dearer:

    own line      | each request's tiles after its groups' | those before them, under a window |
    shared line   | the outermost groups' tiles, for each block of members | those within | ...

The table has a row for the first split of each worker in each line. Then it has one for each item,
with the split that starts it. A split names the row of its worker's next, so a kernel searches for
nothing. A request's partial results are consecutive, whichever items they are from.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.splits import MergeJob
from pallas_attn.ops.decode.prefixes import Item, own_parts
from pallas_attn.ops.decode.schedule import SURCHARGE, Carry, DecodeBatch, StreamK
from pallas_attn.ops.decode.stages import Stages

Run = Callable[[Any, Carry], Carry]

_LEAST_SHARE = 4  # Of the shared line, in tiles. A shorter split is not worth its partial results.


class ListedSplit(NamedTuple):
    """A row of the table. It starts as a `DecodeSplit` does, for the first of its members."""

    request: Any
    kv_len: Any
    start: Any
    stop: Any
    partial: Any
    members: Any  # The requests that attend. With none, the worker has nothing in this line.
    first_member: Any  # The members have a row each from this one on, with their first `partial`.
    piece: Any  # Its number among the splits of its item.
    pieces: Any
    successor: Any  # The row of the worker's next split in this line, or -1.
    first_partial: Any  # The request's partial results,
    num_partials: Any  # which are none if this row is no merge job.


class _Cut(NamedTuple):
    """Where an item lies in its line. A block's members all have the place of its first."""

    lead: Any  # The tiles from its first worker's cut to its start.
    share: Any
    first_worker: Any  # As the row of that worker's first split.
    pieces: Any
    following: Any  # The next item that takes room in the line.


@dataclasses.dataclass(frozen=True)
class SplitList:
    """What is static about the table.

    Attributes:
      own: Cuts the own line.
      shared: Cuts the shared line.
      block_members: The requests whose queries fit in one CTA.
      lines: Those that a launch walks.
      staggers: Whether every other worker walks the own line first.
    """

    own: StreamK
    shared: StreamK
    levels: int
    block_members: int
    lines: tuple[str, ...] = ("shared", "own")
    staggers: bool = False

    @property
    def batch(self) -> DecodeBatch:
        """The requests."""
        return self.own.batch

    @property
    def key(self) -> tuple[int, ...]:
        """What tells apart the tables of one plan for different kernels."""
        return self.own.num_workers, self.shared.num_workers, self.block_members

    @property
    def num_workers(self) -> int:
        """Those of a launch. One that walks both lines needs as many in each."""
        return (self.own if "own" in self.lines else self.shared).num_workers

    @property
    def first_own_row(self) -> int:
        """The row of the own line's worker 0, which is also merge job 0."""
        return self.shared.num_workers

    @property
    def _first_item_row(self) -> int:
        return self.shared.num_workers + self.own.num_workers

    @property
    def _num_own_items(self) -> int:
        return own_parts(self.batch) * self.batch.size

    @property
    def _num_items(self) -> int:
        return self._num_own_items + self.levels * self.batch.size

    @property
    def split_bound(self) -> int:
        """The most partial results that one request can have."""
        return own_parts(self.batch) + self.levels + self._first_item_row - 2

    @property
    def num_partials(self) -> int:
        """Each member of an item has one, and each cut adds another."""
        cuts = self.own.num_workers + self.shared.num_workers * self.block_members
        return self._num_items + cuts

    @property
    def num_merge_jobs(self) -> int:
        """A request has one for each split of its last tiles."""
        return self.own.num_workers + self.batch.size

    def apart(self) -> tuple["SplitList", "SplitList"]:
        """Returns the schedules of a launch for the own line, and of one for the shared line."""
        own = dataclasses.replace(self, lines=("own",))
        return own, dataclasses.replace(self, lines=("shared",))

    def read(self, table: Any, row: Any) -> ListedSplit:
        """Returns a row."""
        width = len(ListedSplit._fields)
        return ListedSplit(*(table[row * width + i] for i in range(width)))

    def _turns(self, table: Any, worker: jax.Array) -> list[tuple[str, jax.Array]]:
        """Returns the lines that a worker walks in turn, each with its first row or -1."""

        def first_row(row: jax.Array, walks: Any = True) -> jax.Array:
            return jnp.where((self.read(table, row).members > 0) & walks, row, -1)

        rows = {"shared": worker, "own": self.first_own_row + worker}
        if not self.staggers:
            return [(line, first_row(rows[line])) for line in self.lines]
        is_early = lax.rem(worker, 2) == 0
        early, late = (("shared", first_row(worker, walks)) for walks in (is_early, ~is_early))
        return [early, ("own", first_row(rows["own"])), late]

    def _walk(self, table: Any, row: jax.Array, run: Run[Carry], carry: Carry) -> Carry:
        def visit(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
            split = self.read(table, state[0])
            return split.successor, run(split, state[1])

        return lax.while_loop(lambda state: state[0] >= 0, visit, (row, carry))[1]

    def for_each_split(
        self, table: Any, worker: jax.Array, run: Run[Carry], carry: Carry, read_all: Any = None
    ) -> Carry:
        """Folds `run` over a worker's splits."""
        rows = [row for _, row in self._turns(table, worker)]

        def take_turn(turn: jax.Array, carry: Carry) -> Carry:
            row = rows[0]
            for number, other in enumerate(rows[1:], start=1):
                row = jnp.where(turn == number, other, row)
            return self._walk(table, row, run, carry)

        return lax.fori_loop(0, len(rows), take_turn, carry)

    def for_each_by_line(
        self, table: Any, worker: jax.Array, runs: Mapping[str, Run[Carry]], carry: Carry
    ) -> Carry:
        """Does the same with a function for each line.

        Each gets a loop of its own. In one loop, both would hold their invariants in registers.
        """
        for line, row in self._turns(table, worker):
            carry = self._walk(table, row, runs[line], carry)
        return carry

    def merge_job(self, table: Any, job: jax.Array, read_all: Any = None) -> MergeJob:
        """Returns merge job number `job`."""
        row = self.read(table, self.first_own_row + job)
        return MergeJob(row.request, row.first_partial, row.num_partials, row.pieces, row.piece)

    def tabulate(self, stages: Stages, items: jax.Array) -> jax.Array:
        """Returns the flat table."""
        cuts = stages.run(self.cut_lines, self._num_items, items)
        return stages.run(self.list_splits, self._first_item_row + self._num_items, items, cuts)

    def cut_lines(self, at: Stages, items: Any, entry: jax.Array) -> _Cut:
        """Adds up the room before an item, and finds the workers whose shares it meets."""
        count = self._num_items
        is_own = entry < self._num_own_items
        line_start = jnp.where(is_own, 0, self._num_own_items)
        line_stop = jnp.where(is_own, self._num_own_items, count)
        entries = at.numbers(count)
        others = at.read(Item, items, entries)
        takes_room = (others.tiles > 0) & (self._rank(others, entries) == 0)
        takes_room &= (entries >= line_start) & (entries < line_stop)
        rooms = jnp.where(takes_room, others.tiles + SURCHARGE, 0)
        following = jnp.where(takes_room & (entries > entry), entries, count).min()

        item = at.read(Item, items, entry)
        start = jnp.where(entries < entry - self._rank(item, entry), rooms, 0).sum()
        total = jnp.maximum(rooms.sum(), SURCHARGE + 1)
        longest = jnp.maximum(rooms.max() - SURCHARGE, 1)
        own_share = self.own.share(total, longest)
        if self.batch.split_cost and self.batch.window is None:
            is_even, own_share, room = self.own.even_if_cheaper(own_share, longest)
            start = jnp.where(is_own & is_even, entry * room, start)
        shared_share = jnp.maximum(self.shared.share(total, longest), _LEAST_SHARE)
        share = jnp.where(is_own, own_share, shared_share)
        first, own_last = self.own.workers(start, item.tiles, share)
        _, shared_last = self.shared.workers(start, item.tiles, share)
        last = jnp.where(is_own, own_last, shared_last)
        return _Cut(
            lead=start - first * share,
            share=share,
            first_worker=jnp.where(is_own, first + self.first_own_row, first),
            pieces=jnp.where(item.tiles > 0, last - first + 1, 0),
            following=following,
        )

    def list_splits(self, at: Stages, items: Any, cuts: Any, row: jax.Array) -> ListedSplit:
        """Finds a row's item and piece, and numbers its partial result."""
        size = self.batch.size
        count = self._num_items
        entries = at.numbers(count)
        others = at.read(_Cut, cuts, entries)
        pieces = jnp.where(entries < count, others.pieces, 0)
        has_worker = (others.first_worker <= row) & (others.first_worker + pieces > row)
        is_item_row = row >= self._first_item_row
        workers_first = jnp.where(has_worker, entries, count).min()
        entry = jnp.where(is_item_row, row - self._first_item_row, workers_first)

        place = lax.rem(entry, size)
        places = lax.rem(entries, size)
        first_partial = jnp.where(places < place, pieces, 0).sum()
        num_partials = jnp.where(places == place, pieces, 0).sum()
        earlier = jnp.where((places == place) & (entries < entry), pieces, 0).sum()

        item = at.read(Item, items, entry)
        cut = at.read(_Cut, cuts, entry)
        piece = jnp.where(is_item_row, 0, row - cut.first_worker)
        start = jnp.maximum(piece * cut.share - cut.lead, 0)
        stop = jnp.where(piece + 1 == cut.pieces, item.tiles, (piece + 1) * cut.share - cut.lead)
        start, stop = ((item.start + tiles) * self.batch.block_kv for tiles in (start, stop))
        partial = jnp.where(num_partials > 1, first_partial + earlier + piece, -1)

        members = jnp.minimum(item.stop - place, self.block_members)
        next_worker = at.read(_Cut, cuts, cut.following).first_worker
        goes_on = (cut.following < count) & (next_worker == cut.first_worker + piece)
        is_job = (entry < size) & (is_item_row | (piece > 0))
        return ListedSplit(
            *self.batch.split(item.request, item.kv_len, start, stop, partial),
            members=jnp.where(entry < count, members, 0),
            first_member=self._first_item_row + entry,
            piece=piece,
            pieces=cut.pieces,
            successor=jnp.where(goes_on, self._first_item_row + cut.following, -1),
            first_partial=first_partial,
            num_partials=jnp.where(is_job, num_partials, 0),
        )

    def _rank(self, item: Item, entry: jax.Array) -> jax.Array:
        """Returns an item's number among the members of its block."""
        return lax.rem(lax.rem(entry, self.batch.size) - item.first, self.block_members)
