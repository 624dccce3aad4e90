"""The schedules of `decode.schedule` inside a Triton kernel. They make the same splits.

A CTA adds up the lengths itself, many at once, so that no planner is launched and a plan's
tables go unused. Only a `SplitList` is read from its table.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pallas_attn.attention.splits import MergeJob
from pallas_attn.core.checks import INT32_MAX
from pallas_attn.ops.decode import schedule as schedules
from pallas_attn.ops.decode.schedule import DecodeSplit
from pallas_attn.ops.decode.split_list import ListedSplit
from pallas_attn.parts.triton.arithmetic import clip, within
from pallas_attn.parts.triton.masks import visible_keys

_SURCHARGE = tl.constexpr(schedules.SURCHARGE)
_INT32_MAX = tl.constexpr(INT32_MAX)
_LISTED_FIELDS = tl.constexpr(len(ListedSplit._fields))


class Cursor(NamedTuple):
    """A worker's place among its turns. Only a `StreamK` one needs the last two."""

    turn: Any
    start: Any  # Where request number `turn` starts on the line.
    share: Any


@triton.jit
def first_turn(
    kv_lens: tl.tensor, worker: tl.tensor, schedule: tl.constexpr
) -> tuple[Cursor, tl.tensor]:
    """Returns the place where a worker starts, and its number of turns."""
    if not schedule.is_stream_k:
        cursor = Cursor(worker, worker * 0, worker * 0)
        count = tl.cdiv(schedule.batch.size * schedule.stride - worker, schedule.num_workers)
    else:
        size: tl.constexpr = schedule.batch.size
        # The compiler knows that a whole warp's sum is alike in all threads, and saves registers.
        at_once: tl.constexpr = min(max(triton.next_power_of_2(size), 32), 512) if size > 1 else 1
        total, longest = 0, 0
        for first in range(0, size, at_once):
            costs = _costs(kv_lens, first + tl.arange(0, at_once), schedule)
            total = total + tl.sum(costs)
            longest = tl.maximum(longest, tl.max(costs))
        share = tl.cdiv(total - _SURCHARGE, schedule.num_workers)
        if schedule.max_splits is not None:
            useful = tl.cdiv(longest - _SURCHARGE, schedule.max_splits)
            share = tl.maximum(share, tl.minimum(useful, _INT32_MAX // schedule.num_workers - 1))
        request, start, end, count = 0, 0, 0, 0
        for first in range(0, size, at_once):
            costs = _costs(kv_lens, first + tl.arange(0, at_once), schedule)
            ahead = end + tl.cumsum(costs) - worker * share  # From the worker's cut to their ends.
            passed = tl.where(ahead <= 0, costs, 0)
            request = request + tl.sum((passed > 0).to(tl.int32))
            start = start + tl.sum(passed)
            count += tl.sum(((costs > 0) & (ahead > 0) & (ahead - costs < share)).to(tl.int32))
            end += tl.sum(costs)
        cursor = Cursor(request, start, share)
    return cursor, count


@triton.jit
def take_turn(
    kv_lens: tl.tensor, cursor: Cursor, worker: tl.tensor, schedule: tl.constexpr
) -> tuple[DecodeSplit, tl.tensor, Cursor]:
    """Returns a turn's split, whether it exists, and the next place."""
    batch: tl.constexpr = schedule.batch
    request = cursor.turn if schedule.is_stream_k else cursor.turn // schedule.stride
    kv_len = _length(kv_lens, request, schedule)
    if schedule.is_stream_k:
        first_tile, tiles = _live_tiles(kv_len, batch.block_kv, schedule)
        first, last = _workers(cursor, tiles, schedule)
        behind = worker * cursor.share - cursor.start
        start = (first_tile + tl.maximum(behind, 0)) * batch.block_kv
        stop = (
            first_tile + tl.where(worker == last, tiles, behind + cursor.share)
        ) * batch.block_kv
        partial = tl.where(first == last, -1, first + worker)
        exists = worker <= last
        following = Cursor(request + 1, cursor.start + tiles + _SURCHARGE, cursor.share)
    else:
        part = cursor.turn % schedule.stride
        origin, size, count = _cuts(kv_len, schedule)
        start = origin + part * size
        stop = start + size
        partial = tl.where(count == 1, -1, request * schedule.split_bound + part)
        exists = part < count
        following = Cursor(cursor.turn + schedule.num_workers, cursor.start, cursor.share)
    start = tl.maximum(start, visible_keys(kv_len, batch.q_len, 0, batch.window).start)
    return DecodeSplit(request, kv_len, start, tl.minimum(stop, kv_len), partial), exists, following


@triton.jit
def merge_job(kv_lens: tl.tensor, job: tl.tensor, schedule: tl.constexpr) -> MergeJob:
    """Returns merge job number `job`."""
    if schedule.is_stream_k:
        cursor, _ = first_turn(kv_lens, job + 1, schedule)
        request = tl.minimum(cursor.turn, schedule.batch.size - 1)
        kv_len = _length(kv_lens, request, schedule)
        tiles = _live_tiles(kv_len, schedule.batch.block_kv, schedule)[1]
        first, last = _workers(cursor, tiles, schedule)
        count = tl.where(within(job, first, last) & (request == cursor.turn), last - first + 1, 0)
        found = MergeJob(request, 2 * first, count, last - first, job - first)
    else:
        count = _cuts(_length(kv_lens, job, schedule), schedule)[2]
        found = MergeJob(job, job * schedule.split_bound, count, 1, 0)
    return found


@triton.jit
def read_listed(table: tl.tensor, row: tl.tensor) -> ListedSplit:
    """`SplitList.read`, for one row or many."""
    fields = ()
    for i in tl.static_range(_LISTED_FIELDS):
        fields += (tl.load(table + row * _LISTED_FIELDS + i),)  # type: ignore[assignment]
    return ListedSplit(*fields)  # type: ignore[call-arg]


@triton.jit
def first_listed(table: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Returns the row of a worker's first split, or -1 if it has none."""
    return tl.where(read_listed(table, row).members > 0, row, -1)


@triton.jit
def listed_job(table: tl.tensor, row: tl.tensor) -> MergeJob:
    """Returns the merge job in a row."""
    job = read_listed(table, row)
    return MergeJob(job.request, job.first_partial, job.num_partials, job.pieces, job.piece)


@triton.jit
def _length(kv_lens: tl.tensor, request: tl.tensor, schedule: tl.constexpr) -> tl.tensor:
    if kv_lens is None:
        kv_len = request * 0 + schedule.max_kv_len
    else:
        kv_len = tl.maximum(tl.load(kv_lens + request, request < schedule.batch.size, 0), 0)
    return kv_len


@triton.jit
def _live_tiles(
    kv_len: tl.tensor, size: tl.constexpr, schedule: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    kv_len = clip(kv_len, 0, schedule.max_kv_len)
    first = visible_keys(kv_len, schedule.batch.q_len, 0, schedule.batch.window).start // size
    return first, tl.maximum(tl.cdiv(kv_len, size) - first, 1)


@triton.jit
def _costs(kv_lens: tl.tensor, requests: tl.tensor, schedule: tl.constexpr) -> tl.tensor:
    tiles = _live_tiles(_length(kv_lens, requests, schedule), schedule.batch.block_kv, schedule)[1]
    return tl.where(requests < schedule.batch.size, tiles + _SURCHARGE, 0)


@triton.jit
def _workers(
    cursor: Cursor, tiles: tl.tensor, schedule: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = cursor.start // cursor.share
    last = (cursor.start + tiles - 1) // cursor.share
    return first, tl.minimum(last, first + (schedule.split_bound - 1))


@triton.jit
def _cuts(kv_len: tl.tensor, schedule: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    unit: tl.constexpr = schedule.unit
    first, tiles = _live_tiles(kv_len, unit, schedule)
    run = tl.cdiv(tiles, schedule.split_bound) if schedule.split_size is None else 1
    return first * unit, run * unit, tl.cdiv(tiles, run)
