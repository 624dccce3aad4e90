"""How a prefill batch is cut into pieces, and the order in which workers take them.

An item is one block of a request's query rows, with the KV head that they share. A piece is a run
of an item's tiles. Pieces are numbered by tickets, and a worker that falls free draws the next:

    | items longer than a worker's share, split | whole items | the last wave's items, split |

Requests go longest first, and so do each one's items. Splitting the last wave keeps every worker
busy when the items are few and alike. Each piece of a split item leaves a partial result in a
scratch slot, and those slots are consecutive.

`plan` is an array program. The other methods are scalar programs that index its table one element
at a time, so the same code runs on references inside a kernel and on arrays in a test.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.masks import cdiv
from pallas_attn.planning import descending_order, running_sums
from pallas_attn.prefill.requests import Batch, Requests

MIN_PIECE = 4  # Tiles. A shorter piece would cost more in partial results than it saves.
_SPLIT_COST = 2  # What a piece's partial result costs, in tiles.
_MAX_TAIL_SPLITS = 8

# Heads are taken in groups with this many items for each worker. Fewer heads at once share more
# keys in L2, but the last group must have enough short items to even the workers out.
_ITEMS_PER_WORKER = 3


class Piece(NamedTuple):
    """Part number `part` of the `parts` that an item has."""

    request: Requests
    head: Any
    first_row: Any  # A request's rows for one KV head are its (token, query head) pairs.
    first_tile: Any
    num_tiles: Any
    part: Any
    parts: Any
    slot: Any  # Unused if the item has one part.


class Totals(NamedTuple):
    """The last row of a plan's table."""

    long_tickets: Any
    tail_start: Any  # The first ticket of the last wave,
    tail_splits: Any  # and the parts that each of its items has.
    num_tickets: Any


class _Entry(NamedTuple):
    """What a row of the table holds, after its request's fields."""

    first_ticket: Any  # Counted as if the last wave were not split.
    splits: Any


@dataclasses.dataclass(frozen=True)
class Schedule:
    """What is static about the work."""

    batch: Batch
    num_kv_heads: int
    group: int
    block_q: int
    block_kv: int
    num_workers: int
    may_split: bool

    @property
    def num_slots(self) -> int:
        """Long items take at most two slots for each worker. The last wave gets the rest."""
        return 3 * self.num_workers

    def _num_blocks(self, request: Requests) -> jax.Array:
        return cdiv(request.q_len * self.group, self.block_q)

    def tokens(self, request: Requests, first_row: Any, rows: int) -> tuple[jax.Array, jax.Array]:
        """Returns the first and last token in a run of rows."""
        last = lax.div(first_row + (rows - 1), self.group)
        return lax.div(first_row, self.group), jnp.minimum(last, request.q_len - 1)

    def _tiles(self, request: Requests, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the first tile that a block of rows sees, and the number of them."""
        first, last = self.tokens(request, block * self.block_q, self.block_q)
        start, stop = self.batch.visible(request, first)[0], self.batch.visible(request, last)[1]
        first_tile = lax.div(start, self.block_kv)
        return first_tile, jnp.where(start < stop, cdiv(stop, self.block_kv) - first_tile, 0)

    def plan(self, requests: Requests) -> jax.Array:
        """Returns the table: a row for each request, in the order of work, and then `Totals`."""
        blocks = self._num_blocks(requests)
        items = blocks * self.num_kv_heads
        shortest, longest = (self._tiles(requests, b)[1] for b in (0 * blocks, blocks - 1))
        average = jnp.where(items > 0, (shortest + longest) / 2, 0)
        splits = jnp.ones_like(items)
        if self.may_split:
            half_share = jnp.maximum((items * average).sum() / (2 * self.num_workers), MIN_PIECE)
            splits = jnp.clip((average / half_share).astype(jnp.int32), 1, self.num_workers)
        order = descending_order(average)
        starts = running_sums((items * splits)[order])
        totals = Totals(0, starts[-1], 1, starts[-1])
        if self.may_split:
            long_tickets = jnp.where(splits > 1, items * splits, 0).sum()
            least = jnp.where(items > 0, jnp.minimum(shortest, longest), 2**24).min()
            totals = self._split_tail(long_tickets, (items * splits).sum(), least)
        columns = (*(field[order] for field in requests), *_Entry(starts[:-1], splits[order]))
        # Selecting makes this one launch with no branches. Concatenating takes twice as long.
        size, column = self.batch.size, jnp.arange(len(columns))
        row = jnp.arange(size + 1)[:, None]
        table = jnp.full((size + 1, len(columns)), self.num_workers)
        for i, field in enumerate(columns):
            table = jnp.where((row < size) & (column == i), field[jnp.minimum(row, size - 1)], table)
        for i, total in enumerate(totals):
            table = jnp.where((row == size) & (column == i), total, table)
        return table

    def _split_tail(self, long_tickets: jax.Array, count: jax.Array, tiles: jax.Array) -> Totals:
        """Finds the split that ends the last wave soonest, if its items have so many `tiles`."""
        tail = jnp.minimum(count % self.num_workers, count - long_tickets)
        best, least = jnp.int32(1), tiles - _SPLIT_COST  # A split must also pay for the merge.
        for splits in range(2, _MAX_TAIL_SPLITS + 1):
            cost = cdiv(tail * splits, self.num_workers) * (cdiv(tiles, splits) + _SPLIT_COST)
            fits = (long_tickets + tail * splits <= self.num_slots) & (tiles >= MIN_PIECE * splits)
            better = fits & (cost < least)
            best, least = jnp.where(better, splits, best), jnp.where(better, cost, least)
        return Totals(long_tickets, count - tail, best, count + tail * (best - 1))

    def totals(self, table: Any) -> Totals:
        """Reads a table's last row."""
        return Totals(*(table[self.batch.size, i] for i in range(len(Totals._fields))))

    def counter(self, table: Any) -> Any:
        """Returns a reference to the next ticket to be drawn, which follows the totals."""
        return table.at[self.batch.size, -1:]

    def piece(self, table: Any, totals: Totals, ticket: jax.Array) -> Piece:
        """Returns the piece of a ticket below `totals.num_tickets`."""
        past = ticket - totals.tail_start
        in_tail = past >= 0
        place = jnp.where(in_tail, totals.tail_start + lax.div(past, totals.tail_splits), ticket)
        request, entry = self._find(table, place)
        item, part = _divmod(place - entry.first_ticket, entry.splits)
        part = jnp.where(in_tail, lax.rem(past, totals.tail_splits), part)
        parts = jnp.where(in_tail, totals.tail_splits, entry.splits)
        head, block = self._item(request, item)
        first_tile, num_tiles = self._tiles(request, block)
        run, spare = _divmod(num_tiles, parts)
        return Piece(
            request,
            head,
            first_row=block * self.block_q,
            first_tile=first_tile + part * run + jnp.minimum(part, spare),
            num_tiles=run + (part < spare).astype(jnp.int32),
            part=part,
            parts=parts,
            slot=jnp.where(in_tail, totals.long_tickets + past, ticket),
        )

    def used_slots(self, totals: Totals) -> jax.Array:
        """Returns the number of pieces that belong to split items."""
        tail = totals.num_tickets - totals.tail_start
        return totals.long_tickets + jnp.where(totals.tail_splits > 1, tail, 0)

    def ticket_of(self, totals: Totals, slot: jax.Array) -> jax.Array:
        """Returns the ticket whose piece uses a slot."""
        past = slot - totals.long_tickets
        return jnp.where(past < 0, slot, totals.tail_start + past)

    def _find(self, table: Any, place: jax.Array) -> tuple[Requests, _Entry]:
        """Bisects for the last row that starts at or before `place`."""
        size, column = self.batch.size, len(Requests._fields)
        row = jnp.int32(0)
        for bit in reversed(range((size - 1).bit_length())):
            probe = jnp.minimum(row + 2**bit, size - 1)
            row = jnp.where(table[probe, column] <= place, probe, row)
        fields = [table[row, i] for i in range(column + len(_Entry._fields))]
        return Requests(*fields[:column]), _Entry(*fields[column:])

    def _item(self, request: Requests, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns an item's head and block. Counting from the end puts a full group last."""
        blocks = self._num_blocks(request)
        heads = cdiv(jnp.int32(_ITEMS_PER_WORKER * self.num_workers), blocks)
        group, index = _divmod(blocks * self.num_kv_heads - 1 - item, heads * blocks)
        block, head = _divmod(index, jnp.minimum(heads, self.num_kv_heads - group * heads))
        return group * heads + head, block


def _divmod(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    quotient = lax.div(a, b)
    return quotient, a - quotient * b
