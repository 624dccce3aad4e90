"""How a prefill batch is cut into splits, and the order in which workers take them.

An item is one block of a request's query rows, with the KV head that they share. A split is some
of an item's tiles, or all of them. Splits are numbered by tickets, and a worker that falls free
draws the next. On one prompt of 2048 tokens, that gains 15% over dealing them out in turn.

    | items longer than a worker's share, split | whole items | the last wave's items, split |

Requests go longest first, and so do each one's items. Splitting the last wave keeps every worker
busy when the items are few and alike. An item's partial results are consecutive.

With `key_ranges`, the plan is that of a causal mask, so nothing reads the ranges beforehand. The
producer finds an item's true keys as it comes to it, and the tickets even out the difference.

`plan` is an array program, which writes a table. `split` is a scalar program that reads it one
element at a time. Both run unchanged inside a kernel and on plain arrays.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.masks import Run
from pallas_attn.core.integers import cdiv, divide
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch, Requests

MIN_SPLIT_TILES = 4  # A shorter split would cost more in partial results than it saves.
_SPLIT_COST = 2  # What a split's partial result costs, in tiles.
_MAX_TAIL_SPLITS = 8

# Heads are taken in groups with an item for each worker, since fewer heads at once share more keys
# in L2. The last group has this many, for it needs enough short items to even the workers out.
_LAST_ITEMS_PER_WORKER = 3


class PrefillSplit(NamedTuple):
    """Part number `part` of the `parts` that an item has."""

    request: Requests
    head: Any
    first_row: Any  # A request's rows for one KV head are its (token, query head) pairs.
    first_key: Any  # That of its first tile.
    num_tiles: Any
    part: Any
    parts: Any
    partial: Any  # The number of its partial result. Unused if the item has one part.
    run: Any = None  # With `key_ranges`, the `Run` whose tiles these are,
    live: Any = None  # and a range around it in which some query of the request sees each key.


class _Entry(NamedTuple):
    """What a row of the table holds, after its request's fields."""

    first_ticket: Any  # Counted as if the last wave were not split.
    splits: Any


COLUMNS = len(Requests._fields) + len(_Entry._fields)


class Totals(NamedTuple):
    """What follows the table's rows."""

    long_tickets: Any
    tail_start: Any  # The first ticket of the last wave,
    tail_splits: Any  # and the parts that each of its items has.
    num_tickets: Any
    in_order: Any  # Whether the caller's offsets are.
    next_ticket: Any  # The workers count this up.


class Plan(NamedTuple):
    """What the attention kernel reads of its schedule.

    Attributes:
      table: See `PrefillSchedule.tabulate`.
      successors: For each ticket, the next of the same worker. If None, the table counts tickets.
    """

    table: Any
    successors: Any = None


# Given keys and counts, puts the largest key first and keeps ties in order. Returns each entry's
# place in the line, and the sum of the counts before it.
LineUp = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(frozen=True)
class PrefillSchedule:
    """What is static about the work."""

    batch: PrefillBatch
    num_kv_heads: int
    group: int
    block_q: int
    block_kv: int
    num_workers: int
    may_split: bool
    alignment: int  # An item's first tile starts at a multiple of this.

    @property
    def num_partials(self) -> int:
        """Long items take at most two partials for each worker. The last wave gets the rest."""
        return 3 * self.num_workers

    def _num_blocks(self, request: Requests) -> jax.Array:
        return cdiv(request.q_len * self.group, self.block_q)

    def tokens(self, request: Requests, first_row: Any, rows: int) -> tuple[jax.Array, jax.Array]:
        """Returns the first and last token in a run of rows."""
        last = lax.div(first_row + (rows - 1), self.group)
        return lax.div(first_row, self.group), jnp.minimum(last, request.q_len - 1)

    def _tiles(self, request: Requests, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns where the tiles that a block of rows sees start, and their number."""
        first, last = self.tokens(request, block * self.block_q, self.block_q)
        start = self.batch.visible(request, first)[0]
        stop = self.batch.visible(request, last)[1]
        return self._cover(start, stop)

    def _cover(self, start: jax.Array, stop: jax.Array) -> tuple[jax.Array, jax.Array]:
        first_key = lax.div(start, self.alignment) * self.alignment
        return first_key, jnp.where(start < stop, cdiv(stop - first_key, self.block_kv), 0)

    def tabulate(self, lengths: Lengths) -> jax.Array:
        """Returns the flat table: a row for each request, in the order of work, and the totals."""

        def line_up(keys: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
            order = jnp.argsort(-keys)
            rank = jnp.argsort(order)
            return rank, jnp.cumsum(counts[order])[rank] - counts

        described = self.batch.describe(lengths, jnp.arange(self.batch.size))
        rank, columns, totals = self.plan(*described, line_up)
        rows = jnp.stack(columns, axis=1)
        return jnp.append(rows.at[rank].set(rows), jnp.array(totals, jnp.int32))

    def plan(
        self, requests: Requests, in_order: Any, line_up: LineUp
    ) -> tuple[jax.Array, tuple[jax.Array, ...], Totals]:
        """Returns each request's place in the table, its columns there, and the totals."""
        blocks = self._num_blocks(requests)
        items = blocks * self.num_kv_heads
        first, last = (self._tiles(requests, block)[1] for block in (0 * blocks, blocks - 1))
        average = jnp.where(items > 0, first + last, 0).astype(jnp.float32) / 2
        splits = 0 * items + 1
        if self.may_split:
            work = (items.astype(jnp.float32) * average).sum()
            half_share = jnp.maximum(work / (2 * self.num_workers), MIN_SPLIT_TILES)
            splits = jnp.clip((average / half_share).astype(jnp.int32), 1, self.num_workers)
        rank, first_ticket = line_up(average, items * splits)

        count = (items * splits).sum()
        long_tickets = jnp.where(splits > 1, items * splits, 0).sum()
        tail = jnp.minimum(lax.rem(count, self.num_workers), count - long_tickets)
        shortest = jnp.where(items > 0, jnp.minimum(first, last), 2**24).min()
        parts = self._tail_splits(tail, shortest, long_tickets) if self.may_split else 1
        tickets = count + tail * (parts - 1)
        totals = Totals(long_tickets, count - tail, parts, tickets, in_order, self.num_workers)
        return rank, (*requests, *_Entry(first_ticket, splits)), totals

    def _tail_splits(
        self, items: jax.Array, tiles: jax.Array, used_partials: jax.Array
    ) -> jax.Array:
        """Returns the split that ends a wave of `items` soonest, if they have so many `tiles`."""
        best = jnp.int32(1)
        least = tiles - _SPLIT_COST  # A split must also pay for the merge.
        for splits in range(2, _MAX_TAIL_SPLITS + 1):
            cost = cdiv(items * splits, self.num_workers) * (cdiv(tiles, splits) + _SPLIT_COST)
            fits = (used_partials + items * splits <= self.num_partials) & (
                tiles >= MIN_SPLIT_TILES * splits
            )
            better = fits & (cost < least)
            best = jnp.where(better, splits, best)
            least = jnp.where(better, cost, least)
        return best

    def totals(self, table: Any) -> Totals:
        """Reads the totals."""
        first = self.batch.size * COLUMNS
        return Totals(*(table[first + i] for i in range(len(Totals._fields))))

    def split(self, table: Any, totals: Totals, ticket: jax.Array) -> PrefillSplit:
        """Returns the split of a ticket below `totals.num_tickets`."""
        past = ticket - totals.tail_start
        in_tail = past >= 0
        place = jnp.where(in_tail, totals.tail_start + lax.div(past, totals.tail_splits), ticket)
        request, entry = self._find(table, place)
        item, part = divide(place - entry.first_ticket, entry.splits)
        part = jnp.where(in_tail, lax.rem(past, totals.tail_splits), part)
        parts = jnp.where(in_tail, totals.tail_splits, entry.splits)
        head, block = self._item(request, item)
        tiles = self._share(*self._tiles(request, block), part, parts)
        partial = jnp.where(in_tail, totals.long_tickets + past, ticket)
        return PrefillSplit(request, head, block * self.block_q, *tiles, part, parts, partial)

    def in_run(self, split: PrefillSplit, run: Run) -> PrefillSplit:
        """Returns a split with its share of a run's tiles, in place of those that were assumed."""
        first_key, num_tiles = self._share(
            *self._cover(run.start, run.stop), split.part, split.parts
        )
        return split._replace(first_key=first_key, num_tiles=num_tiles, run=run)

    def narrow(self, split: PrefillSplit, run: Run) -> tuple[PrefillSplit, jax.Array]:
        """Returns a split cut to the tiles of a narrower run, and how many tiles precede them."""
        size = self.block_kv
        start = jnp.clip(run.start - split.first_key, 0, split.num_tiles * size)
        stop = jnp.clip(run.stop - split.first_key, 0, split.num_tiles * size)
        before = lax.div(start, size)
        num_tiles = jnp.where(start < stop, cdiv(stop, size) - before, 0)
        first_key = split.first_key + before * size
        return split._replace(first_key=first_key, num_tiles=num_tiles, run=run), before

    def _share(
        self, first_key: jax.Array, num_tiles: jax.Array, part: jax.Array, parts: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        each, spare = divide(num_tiles, parts)
        first_key += (part * each + jnp.minimum(part, spare)) * self.block_kv
        return first_key, each + (part < spare).astype(jnp.int32)

    def used_partials(self, totals: Totals) -> jax.Array:
        """Returns the number of partial results in use."""
        tail = totals.num_tickets - totals.tail_start
        return totals.long_tickets + jnp.where(totals.tail_splits > 1, tail, 0)

    def ticket_of(self, totals: Totals, partial: jax.Array) -> jax.Array:
        """Returns the ticket whose split leaves partial result number `partial`."""
        past = partial - totals.long_tickets
        return jnp.where(past < 0, partial, totals.tail_start + past)

    def _find(self, table: Any, place: jax.Array) -> tuple[Requests, _Entry]:
        """Bisects for the last row that starts at or before `place`."""
        size = self.batch.size
        column = len(Requests._fields)
        row = jnp.int32(0)
        for bit in reversed(range((size - 1).bit_length())):
            probe = jnp.minimum(row + 2**bit, size - 1)
            row = jnp.where(table[probe * COLUMNS + column] <= place, probe, row)
        fields = [table[row * COLUMNS + i] for i in range(COLUMNS)]
        return Requests(*fields[:column]), _Entry(*fields[column:])

    def _item(self, request: Requests, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns an item's head and block. Groups of heads are counted from the last."""
        blocks = self._num_blocks(request)
        from_end = blocks * self.num_kv_heads - 1 - item
        last_heads = cdiv(jnp.int32(_LAST_ITEMS_PER_WORKER * self.num_workers), blocks)
        in_last = from_end < last_heads * blocks
        skipped = jnp.where(in_last, 0, last_heads)
        heads = jnp.where(in_last, last_heads, cdiv(jnp.int32(self.num_workers), blocks))
        group, index = divide(from_end - skipped * blocks, heads * blocks)
        first_head = skipped + group * heads
        block, head = divide(index, jnp.minimum(heads, self.num_kv_heads - first_head))
        return first_head + head, block
