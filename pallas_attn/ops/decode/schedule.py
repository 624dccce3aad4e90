"""How a batch is cut into splits, which worker runs each, and which results need merging.

A schedule is a small scalar program. It indexes its tables one element at a time, so the same
code runs on references inside a kernel and on arrays in a test.

A request that stays whole is finished by its worker. Otherwise each split leaves a partial result,
and a merge job adds those up.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention import masks
from pallas_attn.attention.splits import MergeJob
from pallas_attn.core.checks import INT32_MAX
from pallas_attn.core.integers import MAX_TOKENS, cdiv, ceil_div, padded, within

Carry = TypeVar("Carry")

# What starting a request costs, in tiles: loading its queries and storing its result.
SURCHARGE = 2

# Up to this many requests, a kernel adds up the lengths in less time than the planner's launch.
MAX_UNTABLED_BATCH = 256

_LEAST_GROUP = 32  # A warp reads so many lengths at once.


# Reads so many entries of a vector from a given one on. Returns their numbers from 0, which may
# run past the count, and the entries.
ReadAll = Callable[[Any, Any, int], tuple[jax.Array, jax.Array]]


def _read_array(array: jax.Array, first: Any, count: int) -> tuple[jax.Array, jax.Array]:
    index = jnp.arange(count)
    return index, array[jnp.minimum(first + index, len(array) - 1)]


class DecodeSplit(NamedTuple):
    """Keys `[start, stop)` of one request. An empty request is one split with no keys."""

    request: jax.Array
    kv_len: jax.Array
    start: jax.Array
    stop: jax.Array
    partial: jax.Array  # The number of its partial result, or -1 if it is the whole request.


class Tables(NamedTuple):
    """The arrays that a schedule reads. Only a large `StreamK` batch has the last two."""

    kv_lens: Any  # [B], or None if the schedule knows that all requests have one length.
    group_rooms: Any = None  # What each group of requests takes of the line,
    group_longest: Any = None  # and the tiles of its longest, if the schedule needs them.


@dataclasses.dataclass(frozen=True)
class DecodeBatch:
    """What is static about the work, apart from how it is cut.

    Attributes:
      split_cost: The tiles that a worker gets through in the time that partial results and their
        merge take. It is 0 where they are too small to count.
    """

    size: int
    q_len: int
    window: int | None
    block_kv: int
    split_cost: int = 0

    def first_key(self, kv_len: jax.Array) -> jax.Array:
        """Returns the first key that a request reads."""
        return masks.first_key(kv_len, self.q_len, self.window)

    def live_tiles(self, kv_len: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns a request's first tile and its number of tiles, which is never 0."""
        first = lax.div(self.first_key(kv_len), self.block_kv)
        return first, jnp.maximum(cdiv(kv_len, self.block_kv) - first, 1)

    def split(
        self, request: jax.Array, kv_len: jax.Array, start: Any, stop: Any, partial: jax.Array
    ) -> DecodeSplit:
        """Returns the live keys within `[start, stop)`."""
        start = jnp.maximum(start, self.first_key(kv_len))
        stop = jnp.minimum(stop, kv_len)
        return DecodeSplit(request, kv_len, start, stop, partial)


class _Rooms(NamedTuple):
    """What some requests, or groups of them, take of the line. Spare entries follow the `count`."""

    numbers: jax.Array
    sizes: jax.Array
    count: int  # type: ignore[assignment]

    def before(self, entry: jax.Array | int) -> jax.Array:
        return jnp.where(self.numbers < entry, self.sizes, 0).sum()

    def find(self, place: jax.Array, last: Any = INT32_MAX) -> tuple[jax.Array, jax.Array]:
        """Returns the last entry that starts at or before `place`, and its start."""
        last = jnp.minimum(last, self.count - 1)
        entry = start = jnp.int32(0)
        for bit in reversed(range((self.count - 1).bit_length())):
            probe = jnp.minimum(entry + 2**bit, last)
            probe_start = self.before(probe)
            entry = jnp.where(probe_start <= place, probe, entry)
            start = jnp.where(probe_start <= place, probe_start, start)
        return entry, start


class _Line(NamedTuple):
    """Where a batch's requests lie on the line, and which part of it each worker takes."""

    share: jax.Array
    find: Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # A place's request, and its start.
    room_for: Callable[[jax.Array], jax.Array] = lambda tiles: tiles + SURCHARGE


@dataclasses.dataclass(frozen=True)
class StreamK:
    """Lays all requests' tiles in one line, and gives each worker an equal, contiguous share.

    A request takes its tiles and then the surcharge. Its splits belong to consecutive workers
    w0..w1 and use partials w0 + w0..w0 + w1. The next split request starts at a worker >= w1 > w0,
    so partials never collide, and 2 * workers of them serve any batch.
    """

    batch: DecodeBatch
    num_workers: int
    max_splits: int | None = None
    is_stream_k: ClassVar[bool] = True

    @property
    def max_kv_len(self) -> int:
        """Lengths are clamped to this, so that no position on the line overflows int32."""
        spare = (2 + 2 * self.batch.split_cost) * self.num_workers  # Shares are rounded up.
        tiles = (INT32_MAX - spare) // self.batch.size - SURCHARGE
        return min(tiles * self.batch.block_kv, MAX_TOKENS)

    @property
    def split_bound(self) -> int:
        """The most splits that one request can have."""
        return min(self.num_workers, self.max_splits or self.num_workers)

    @property
    def num_partials(self) -> int:
        """The number of partial results."""
        return 2 * self.num_workers

    @property
    def num_merge_jobs(self) -> int:
        """One job for each cut in the line."""
        return self.num_workers - 1

    def _length(self, tables: Tables, request: jax.Array) -> jax.Array:
        return tables.kv_lens[request]

    def _tiles(self, kv_len: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.batch.live_tiles(jnp.clip(kv_len, 0, self.max_kv_len))

    def share(self, total: jax.Array, longest: jax.Array) -> jax.Array:
        """Returns each worker's share of a line, whose longest request has so many tiles."""
        share = cdiv(total - SURCHARGE, self.num_workers)  # Nothing follows the last request.
        if self.max_splits is None:
            return share
        # Shorter shares would not finish sooner, and this bound keeps workers * share in int32.
        useful = jnp.minimum(cdiv(longest, self.max_splits), INT32_MAX // self.num_workers - 1)
        return jnp.maximum(share, useful)

    @property
    def _group_size(self) -> int:
        """A search reads all groups and then one group's requests, so they are about as many."""
        return padded(math.isqrt(self.batch.size), _LEAST_GROUP)

    @property
    def num_groups(self) -> int:
        """The entries of each table, or 0 if the batch needs none."""
        size = self.batch.size
        return ceil_div(size, self._group_size) if size > MAX_UNTABLED_BATCH else 0

    def _requests(self, kv_lens: Any, first: Any, count: int, read_all: ReadAll) -> _Rooms:
        numbers, lens = read_all(kv_lens, first, count)
        return _Rooms(numbers, self._tiles(lens)[1] + SURCHARGE, count)

    def measure_group(
        self, kv_lens: Any, group: jax.Array, read_all: ReadAll = _read_array
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns a group's entries of the tables."""
        first = group * self._group_size
        members = self._requests(kv_lens, first, self._group_size, read_all)
        room = members.before(self.batch.size - first)
        needs_longest = self.max_splits or self.batch.split_cost
        return room, members.sizes.max() - SURCHARGE if needs_longest else None

    def tabulate(self, kv_lens: jax.Array) -> Tables:
        """The planner, as an array program."""
        if not self.num_groups:
            return Tables(kv_lens)
        measure = functools.partial(self.measure_group, kv_lens)
        return Tables(kv_lens, *jax.vmap(measure)(jnp.arange(self.num_groups)))

    def _line(self, tables: Tables, read_all: ReadAll) -> _Line:
        size = self.batch.size
        if size == 1:
            tiles = self._tiles(tables.kv_lens[0])[1]
            return _Line(self.share(tiles + SURCHARGE, tiles), lambda _: (jnp.int32(0),) * 2)

        longest: Any = None
        if tables.group_rooms is None:
            rooms = self._requests(tables.kv_lens, 0, size, read_all)
            longest = rooms.sizes.max() - SURCHARGE
            line = _Line(self.share(rooms.before(size), longest), rooms.find)
        else:
            num_groups = self.num_groups
            groups = _Rooms(*read_all(tables.group_rooms, 0, num_groups), num_groups)
            if tables.group_longest is not None:
                longest = read_all(tables.group_longest, 0, num_groups)[1].max()

            def find(place: jax.Array) -> tuple[jax.Array, jax.Array]:
                group, group_start = groups.find(place)
                first = group * self._group_size
                members = self._requests(tables.kv_lens, first, self._group_size, read_all)
                member, start = members.find(place - group_start, last=size - 1 - first)
                return first + member, group_start + start

            line = _Line(self.share(groups.before(num_groups), longest), find)
        return self._evened(line, longest) if self.batch.split_cost else line

    def even_if_cheaper(
        self, uneven_share: jax.Array, longest: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Gives every request the room of the `longest`, if that costs less than it saves.

        Then each worker has whole requests, or one split. That suits lengths that are about equal.
        Returns whether it does, the share either way, and that room.
        """
        size = self.batch.size
        splits = min(self.num_workers // size, self.split_bound)
        if splits > 1:  # The merge remains, so only a worker's second split is saved.
            share = cdiv(longest, splits)
            room = share * splits
            saved = self.batch.split_cost // 4
        else:
            room = longest + SURCHARGE
            share = ceil_div(size, self.num_workers) * room
            saved = self.batch.split_cost + SURCHARGE
        is_even = share <= uneven_share + saved
        return is_even, jnp.where(is_even, share, uneven_share), room

    def _evened(self, line: _Line, longest: jax.Array) -> _Line:
        is_even, share, room = self.even_if_cheaper(line.share, longest)

        def find_if_even(place: jax.Array) -> tuple[jax.Array, jax.Array]:
            request = jnp.minimum(lax.div(place, room), self.batch.size - 1)
            return request, request * room

        return _Line(
            share,
            lambda place: lax.cond(is_even, find_if_even, line.find, place),
            lambda tiles: jnp.where(is_even, room, line.room_for(tiles)),
        )

    def workers(
        self, start: jax.Array, tiles: jax.Array, share: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the first and last worker of a request."""
        first = lax.div(start, share)
        last = lax.div(start + tiles - 1, share)
        return first, jnp.minimum(last, first + (self.split_bound - 1))

    def for_each_split(
        self,
        tables: Tables,
        worker: jax.Array,
        run: Callable[[DecodeSplit, Carry], Carry],
        carry: Carry,
        read_all: ReadAll = _read_array,
    ) -> Carry:
        """Folds `run` over a worker's splits."""
        share, find, room_for = self._line(tables, read_all)
        cut = worker * share
        block_kv = self.batch.block_kv

        def more(state: tuple[jax.Array, jax.Array, Carry]) -> jax.Array:
            request, start, _ = state
            return (request < self.batch.size) & (start - cut < share)

        def visit(state: tuple[jax.Array, jax.Array, Carry]) -> tuple[jax.Array, jax.Array, Carry]:
            request, start, carry = state
            kv_len = self._length(tables, request)
            first_tile, tiles = self._tiles(kv_len)
            first, last = self.workers(start, tiles, share)
            split = self.batch.split(
                request,
                jnp.maximum(kv_len, 0),
                (first_tile + jnp.maximum(cut - start, 0)) * block_kv,
                (first_tile + jnp.where(worker == last, tiles, cut - start + share)) * block_kv,
                partial=jnp.where(first == last, -1, first + worker),
            )
            carry = lax.cond(worker <= last, lambda: run(split, carry), lambda: carry)
            return request + 1, start + room_for(tiles), carry

        return lax.while_loop(more, visit, (*find(cut), carry))[-1]

    def merge_job(
        self, tables: Tables, job: jax.Array, read_all: ReadAll = _read_array
    ) -> MergeJob:
        """Returns merge job number `job`."""
        share, find, _ = self._line(tables, read_all)
        request, start = find((job + 1) * share)
        tiles = self._tiles(self._length(tables, request))[1]
        first, last = self.workers(start, tiles, share)
        count = jnp.where(within(job, first, last), last - first + 1, 0)
        return MergeJob(request, 2 * first, count, peers=last - first, rank=job - first)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvenStreamK(StreamK):
    """Stream-K for requests that all have `kv_len` keys. It reads no table."""

    kv_len: int

    @property
    def num_groups(self) -> int:
        """See `StreamK`."""
        return 0

    @property
    def room(self) -> int:
        """What each request takes of the line."""
        return ceil_div(self.kv_len, self.batch.block_kv) + SURCHARGE

    @property
    def even_share(self) -> int:
        """What each worker takes of it."""
        return ceil_div(self.batch.size * self.room - SURCHARGE, self.num_workers)

    @property
    def split_bound(self) -> int:
        """See `StreamK`."""
        return min(ceil_div(self.room, self.even_share) + 1, self.num_workers)

    def _length(self, tables: Tables, request: jax.Array) -> jax.Array:
        return jnp.int32(self.kv_len)

    def _line(self, tables: Tables, read_all: ReadAll) -> _Line:
        def find(place: jax.Array) -> tuple[jax.Array, jax.Array]:
            request = jnp.minimum(lax.div(place, self.room), self.batch.size - 1)
            return request, request * self.room

        return _Line(jnp.int32(self.even_share), find)


@dataclasses.dataclass(frozen=True)
class SplitKV:
    """Cuts each request by its own length alone, and deals the splits out to workers in turn.

    With `split_size`, cuts fall on its multiples. Otherwise a request's tiles are divided into
    `split_bound` equal runs. Request r uses the partials from r * split_bound.
    """

    batch: DecodeBatch
    max_workers: int
    max_kv_len: int
    split_bound: int
    split_size: int | None = None
    is_stream_k: ClassVar[bool] = False

    @property
    def unit(self) -> int:
        """Cuts fall on the multiples of so many keys."""
        return self.split_size or self.batch.block_kv

    @property
    def stride(self) -> int:
        """Turns per request. A factor shared with the workers would starve most of them."""
        if self.num_partials <= self.max_workers:
            return self.split_bound
        strides = range(self.split_bound, self.split_bound + self.max_workers)
        return next(n for n in strides if math.gcd(n, self.max_workers) == 1)

    @property
    def num_workers(self) -> int:
        """The number of workers."""
        return min(self.max_workers, self.num_partials)

    @property
    def num_partials(self) -> int:
        """The number of partial results."""
        return self.batch.size * self.split_bound

    @property
    def num_merge_jobs(self) -> int:
        """One job for each request."""
        return self.batch.size

    def _length(self, tables: Tables, request: jax.Array) -> jax.Array:
        return jnp.int32(self.max_kv_len) if tables.kv_lens is None else tables.kv_lens[request]

    def _cuts(self, kv_len: jax.Array) -> tuple[jax.Array, jax.Array | int, jax.Array]:
        """Returns where a request's first split starts, the splits' size, and their number."""
        units = dataclasses.replace(self.batch, block_kv=self.unit)
        first, count = units.live_tiles(jnp.clip(kv_len, 0, self.max_kv_len))
        if self.split_size is not None:
            return first * self.unit, self.unit, count
        run = cdiv(count, self.split_bound)
        return first * self.unit, run * self.unit, cdiv(count, run)

    def for_each_split(
        self,
        tables: Tables,
        worker: jax.Array,
        run: Callable[[DecodeSplit, Carry], Carry],
        carry: Carry,
        read_all: ReadAll = _read_array,
    ) -> Carry:
        """Folds `run` over a worker's splits."""

        def visit(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
            turn, carry = state
            request = lax.div(turn, self.stride)
            part = lax.rem(turn, self.stride)
            kv_len = jnp.maximum(self._length(tables, request), 0)
            origin, size, count = self._cuts(kv_len)
            start = origin + part * size
            partial = jnp.where(count == 1, -1, request * self.split_bound + part)
            split = self.batch.split(request, kv_len, start, start + size, partial)
            carry = lax.cond(part < count, lambda: run(split, carry), lambda: carry)
            return turn + self.num_workers, carry

        turns = self.batch.size * self.stride
        return lax.while_loop(lambda state: state[0] < turns, visit, (worker, carry))[-1]

    def merge_job(
        self, tables: Tables, job: jax.Array, read_all: ReadAll = _read_array
    ) -> MergeJob:
        """Returns merge job number `job`."""
        return MergeJob(job, job * self.split_bound, self._cuts(self._length(tables, job))[-1])


DecodeSchedule = StreamK | SplitKV
