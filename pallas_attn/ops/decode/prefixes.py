"""Finds the groups of requests that read the same pages, in five stages.

1. Give each request a key.
2. Sort by it, so that requests whose tables start alike get neighbouring places.
3. Count the tiles that each has in common with the one before.
4. Find the groups: the runs of places with more in common than their surroundings. Groups nest.
5. Keep the groups that pay, and cut each request's tiles into items by them.

Only the third decides what may be shared, and it compares every entry. So a poor order can cost
time, but never gives a wrong result.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention import masks
from pallas_attn.core.checks import INT32_MAX
from pallas_attn.core.integers import MAX_TOKENS, cdiv, divide, within
from pallas_attn.ops.decode.schedule import DecodeBatch
from pallas_attn.ops.decode.stages import Stages

MAX_LEVELS = 3  # Of groups within groups, such as a system prompt, a task and a first turn.
MAX_BATCH = 8192  # Stages compare all pairs of requests.

_REREAD_COST = 0.5  # In tiles. Without sharing, L2 serves many of the repeated reads.
_START_COST = 1  # Of a block of members. The producer runs ahead while their queries load.


class Item(NamedTuple):
    """A run of one request's tiles, which the places `[first, stop)` read together.

    Each place has one for each of its `own_parts`, and then one for each level from the outermost.
    The table goes by part, and then by place.
    """

    request: Any
    kv_len: Any
    start: Any
    tiles: Any  # 0 if there is no such item.
    first: Any
    stop: Any


def own_parts(batch: DecodeBatch) -> int:
    """A request has its tiles after its groups' to itself, and under a window any before them."""
    return 1 if batch.window is None else 2


class _SortKey(NamedTuple):
    """Puts two levels of groups into runs, and keeps deeper ones that already are."""

    pivot: Any  # The first request with the same first tile.
    earliness: Any  # How soon this request parts from that one,
    next_page: Any  # and the page that it goes on with.


class _Place(NamedTuple):
    place: Any


class _Neighbour(NamedTuple):
    request: Any
    common: Any  # The tiles that it has in common with the place before.


class _Group(NamedTuple):
    """Record p is the group that joins places p - 1 and p. Only a group's first has a saving."""

    first: Any
    stop: Any
    depth: Any  # The tiles that its members have in common.
    saving: Any


@dataclasses.dataclass(frozen=True)
class PrefixSearch:
    """What is static about the search. Only whole tiles that every new token sees are shared.

    Attributes:
      table_width: The columns of the page table.
      block_members: The requests whose queries fit in one CTA, and so share a read.
      member_cost: The tiles that a worker gets through in the time of a member's partial results.
      least_saving: The tiles that the whole batch must save to pay for the merge.
    """

    batch: DecodeBatch
    page_size: int
    table_width: int
    levels: int
    block_members: int
    member_cost: float
    least_saving: int

    def find(self, stages: Stages, page_table: jax.Array, kv_lens: jax.Array) -> jax.Array:
        """Returns the table of items."""
        size = self.batch.size
        pages = page_table.ravel()
        keys = stages.run(self.key_requests, size, pages, kv_lens)
        places = stages.run(self.sort_requests, size, keys)
        neighbours = stages.run(self.compare_neighbours, size, pages, kv_lens, places)
        groups = stages.run(self.nest_groups, size, neighbours)
        num_items = (own_parts(self.batch) + self.levels) * size
        return stages.run(self.cut_items, num_items, kv_lens, neighbours, groups)

    def key_requests(self, at: Stages, pages: Any, kv_lens: Any, request: jax.Array) -> _SortKey:
        """Compares a request's table with its pivot's."""

        def opening(row: jax.Array) -> tuple[jax.Array, jax.Array]:
            first, stop = self._shareable(at.take(kv_lens, row))
            return first, self._page(at, pages, row, (first + 1) * self.batch.block_kv - 1, stop)

        others = at.numbers(self.batch.size)
        first, page = opening(request)
        firsts, first_pages = opening(others)
        starts_alike = (firsts == first) & (first_pages == page) & (first_pages >= 0)
        pivot = jnp.minimum(jnp.where(starts_alike, others, request).min(), request)
        parting = self._parting(at, pages, kv_lens, request, pivot)
        _, stop = self._shareable(at.take(kv_lens, request))
        return _SortKey(pivot, -parting, self._page(at, pages, request, parting, stop))

    def sort_requests(self, at: Stages, keys: Any, request: jax.Array) -> _Place:
        """Counts the requests that go before one."""
        others = at.numbers(self.batch.size)
        fields = zip(at.read(_SortKey, keys, others), at.read(_SortKey, keys, request), strict=True)
        is_before = others < request
        for theirs, own in reversed(list(fields)):
            is_before = (theirs < own) | ((theirs == own) & is_before)
        return _Place((is_before & (others < self.batch.size)).astype(jnp.int32).sum())

    def compare_neighbours(
        self, at: Stages, pages: Any, kv_lens: Any, places: Any, place: jax.Array
    ) -> _Neighbour:
        """Finds the requests at a place and at the one before, and compares their tables."""
        requests = at.numbers(self.batch.size)
        found = at.read(_Place, places, requests).place
        request = jnp.where(found == place, requests, INT32_MAX).min()
        before = jnp.where(found == jnp.maximum(place - 1, 0), requests, INT32_MAX).min()
        first, _ = self._shareable(at.take(kv_lens, request))
        first_before, _ = self._shareable(at.take(kv_lens, before))
        stop = lax.div(self._parting(at, pages, kv_lens, request, before), self.batch.block_kv)
        can_share = (place > 0) & (first == first_before)
        return _Neighbour(request, jnp.where(can_share, jnp.maximum(stop - first, 0), 0))

    def nest_groups(self, at: Stages, neighbours: Any, place: jax.Array) -> _Group:
        """Looks both ways from a place, for the nearest with less in common."""
        size = self.batch.size

        def common(at_place: jax.Array) -> jax.Array:
            return jnp.where(at_place < size, at.read(_Neighbour, neighbours, at_place).common, 0)

        places = at.numbers(size)
        depths = common(places)
        depth = common(place)
        first = jnp.where((places < place) & (depths <= depth), places, 0).max()
        stop = jnp.where((places > place) & (depths < depth), places, size).min()
        tiles = depth - jnp.maximum(common(first), common(stop))
        return _Group(first, stop, depth, self._saving(stop - first, tiles))

    def cut_items(
        self, at: Stages, kv_lens: Any, neighbours: Any, groups: Any, entry: jax.Array
    ) -> Item:
        """Descends through a place's groups. A dropped one leaves its tiles to those within it."""
        size = self.batch.size
        part, place = divide(entry, size)
        level = part - own_parts(self.batch)
        numbers = at.numbers(size)
        group = at.read(_Group, groups, numbers)
        pays = jnp.where(numbers < size, group.saving, 0).sum() >= self.least_saving
        is_around = (group.first <= place) & (group.stop > place) & (group.saving > 0)

        depth = above = below = jnp.int32(0)
        for number in range(self.levels):
            deeper = jnp.where(is_around & (group.depth > depth), group.depth, INT32_MAX).min()
            above = jnp.where(level == number, depth, above)
            depth = jnp.where(pays & (deeper < INT32_MAX), deeper, depth)
            below = jnp.where(level == number, depth, below)
        is_chosen = is_around & (group.depth == below)
        first = jnp.minimum(jnp.where(is_chosen, group.first, place).min(), place)
        stop = jnp.maximum(jnp.where(is_chosen, group.stop, place).max(), place + 1)

        request = at.read(_Neighbour, neighbours, place).request
        kv_len = jnp.maximum(at.take(kv_lens, request), 0)
        origin, _ = self._shareable(kv_len)
        own_start, own_tiles = self._own_part(part, kv_len, origin, depth)
        start = jnp.where(level < 0, own_start, origin + above)
        tiles = jnp.where(level < 0, own_tiles, below - above)
        return Item(request, kv_len, start, tiles, first, stop)

    @property
    def _capacity(self) -> int:
        return min(self.table_width * self.page_size, MAX_TOKENS)

    def _shareable(self, kv_len: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the tiles that a request can share. One that overruns the table has none.

        Of several new tokens it shares none, since a tree may hide any of them.
        """
        batch = self.batch
        kv_len = jnp.where(within(kv_len, 0, self._capacity + 1), kv_len, 0)
        start, _ = masks.visible_keys(kv_len, batch.q_len, batch.q_len - 1, batch.window)
        stop = kv_len if batch.q_len == 1 else jnp.maximum(kv_len - batch.q_len, 0)
        return cdiv(start, batch.block_kv), lax.div(stop, batch.block_kv)

    def _page(self, at: Stages, pages: Any, row: Any, key: jax.Array, stop_tile: Any) -> jax.Array:
        """Returns the page of a request's key, or -1 if that lies past its shareable tiles."""
        page = at.take(pages, row * self.table_width + lax.div(key, self.page_size))
        return jnp.where(key < stop_tile * self.batch.block_kv, page, -1)

    def _parting(self, at: Stages, pages: Any, kv_lens: Any, row: Any, other: Any) -> jax.Array:
        """Returns the first key, from a request's first tile on, that another does not share."""
        block_kv = self.batch.block_kv
        first, stop = self._shareable(at.take(kv_lens, row))
        stop = jnp.minimum(stop, self._shareable(at.take(kv_lens, other))[1]) * block_kv
        first_column = lax.div(first * block_kv, self.page_size)
        stop_column = cdiv(stop, self.page_size)

        def if_different(columns: jax.Array) -> jax.Array:
            live = jnp.minimum(columns, stop_column)
            own, theirs = (at.take(pages, x * self.table_width + live) for x in (row, other))
            return jnp.where((own != theirs) & (columns >= first_column), live, stop_column)

        column = at.least(if_different, first_column, stop_column, self.table_width)
        return jnp.minimum(jnp.minimum(column, stop_column) * self.page_size, stop)

    def _saving(self, members: jax.Array, tiles: jax.Array) -> jax.Array:
        blocks = cdiv(members, self.block_members)
        rereads = ((members - blocks) * tiles).astype(jnp.float32)
        partials = (members * own_parts(self.batch)).astype(jnp.float32)
        saving = (rereads * _REREAD_COST - partials * self.member_cost).astype(jnp.int32)
        return jnp.maximum(saving - blocks * _START_COST, 0)

    def _own_part(
        self, part: jax.Array, kv_len: jax.Array, origin: jax.Array, depth: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the start and tiles of an own item, if `depth` tiles from `origin` are shared."""
        first, tiles = self.batch.live_tiles(jnp.minimum(kv_len, self._capacity))
        after = jnp.where(depth > 0, origin + depth, first)
        tiles_after = jnp.maximum(first + tiles - after, 1)  # Like an empty request, it has one.
        tiles_before = jnp.where(depth > 0, origin - first, 0)
        return jnp.where(part == 0, after, first), jnp.where(part == 0, tiles_after, tiles_before)
