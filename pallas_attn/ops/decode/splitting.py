"""Chooses how a decode batch is split among workers, for the tiles of either kernel."""

import dataclasses
from typing import Any, Protocol

from pallas_attn.attention import masks
from pallas_attn.attention.call import Operands, Options
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core.backends import Target
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.decode.schedule import (
    SURCHARGE,
    DecodeBatch,
    DecodeSchedule,
    EvenStreamK,
    SplitKV,
    StreamK,
)

SHORT_TILE = 64

# One CTA gets through this many tiles in the time that a merge takes.
_TILES_PER_MERGE = 2
_MAX_SCRATCH_BYTES = 2**30


class CtaShape(Protocol):
    """What a schedule needs to know of a kernel's config."""

    @property
    def block_q(self) -> int:
        """The query rows of a CTA."""

    @property
    def block_kv(self) -> int:
        """The keys in a tile."""

    @property
    def ctas_per_sm(self) -> int:
        """The CTAs that an SM runs at once."""

    @property
    def split_cost(self) -> int:
        """See `DecodeBatch`."""


def with_tiles_up_to(config: Any, block_kv: int) -> Any:
    """Returns a config for a schedule's tiles, which a small batch or a plan may have shortened."""
    return dataclasses.replace(config, block_kv=min(config.block_kv, block_kv))


def group_rows(options: Options, operands: Operands) -> int:
    """Returns the query rows of one request that share a KV head."""
    _, q_len, num_q_heads, _ = operands.q.shape
    return int(q_len * num_q_heads // options.spec.num_kv_heads)


def max_keys(options: Options, operands: Operands) -> int:
    """Returns the most keys that a request can have: the width of its table, or its selection."""
    if operands.selection is not None:
        return int(operands.selection.indices.shape[-1])
    return int(operands.page_table.shape[1] * options.spec.page_size)


def too_large(options: Options, operands: Operands) -> str | None:
    """Says why no schedule can serve so many requests of so many keys, or returns None."""
    name = "page_table" if operands.selection is None else "indices"
    size = operands.q.shape[0]
    capacity = max_keys(options, operands)
    if capacity > 2**29 or size * capacity > 2**35:
        return f"{name} spans {size} x {capacity} tokens, too many for its 32-bit schedule"
    return None


def workers_per_wave(config: CtaShape, spec: CacheSpec, rows: int, target: Target) -> int:
    """Returns the workers that run at once. Each is a CTA for every KV head and block of `rows`."""
    ctas_per_worker = spec.num_kv_heads * ceil_div(rows, config.block_q)
    return max(config.ctas_per_sm * target.num_sms // ctas_per_worker, 1)


def describe(config: CtaShape, options: Options, operands: Operands) -> tuple[DecodeBatch, int]:
    """Returns a call's batch in the config's tiles, and the workers that run at once."""
    size, q_len, _, _ = operands.q.shape
    batch = DecodeBatch(size, q_len, options.window, config.block_kv, config.split_cost)
    rows = group_rows(options, operands)
    return batch, workers_per_wave(config, options.spec, rows, options.target)


def partial_bytes(options: Options, operands: Operands) -> int:
    """Returns the size of one split's partial result."""
    _, q_len, num_q_heads, _ = operands.q.shape
    return int(q_len * num_q_heads * (options.spec.value_dim + 2) * 4)


def automatic(
    batch: DecodeBatch, workers: int, capacity: int, max_kv_len: int | None
) -> DecodeSchedule:
    """Chooses a schedule for plain lengths. `capacity` is the page table's width in tokens."""
    longest = masks.max_live_keys(min(capacity, max_kv_len or capacity), batch.q_len, batch.window)
    tiles = ceil_div(longest, batch.block_kv)
    if tiles <= _TILES_PER_MERGE or workers == 1:
        return SplitKV(batch, workers, capacity, split_bound=1)
    short = min(batch.block_kv, SHORT_TILE)
    if batch.size * (ceil_div(longest, short) + SURCHARGE) <= workers:
        batch = dataclasses.replace(batch, block_kv=short)  # Each tile gets a worker.
    # More workers than tiles would only idle. The hint is not trusted here: it may be too low.
    most_tiles = ceil_div(masks.max_live_keys(capacity, batch.q_len, batch.window), batch.block_kv)
    return StreamK(batch, min(workers, batch.size * (most_tiles + SURCHARGE)))


def one_wave(batch: DecodeBatch, workers: int, width: int) -> SplitKV:
    """Returns the equal splits that fill one wave, for requests that all have `width` keys."""
    tiles = ceil_div(width, batch.block_kv)
    run = ceil_div(tiles, max(workers // batch.size, 1))
    return SplitKV(batch, workers, width, split_bound=ceil_div(tiles, run))


def for_equal_lengths(batch: DecodeBatch, workers: int, width: int) -> DecodeSchedule:
    """Returns `one_wave` for persistent workers, or stream-K if that would leave too many idle."""
    equal = one_wave(batch, workers, width)
    even = EvenStreamK(batch, workers, kv_len=width)
    split = ceil_div(even.room - SURCHARGE, equal.split_bound) + SURCHARGE
    longest_turn = ceil_div(equal.num_partials, workers) * split
    extra = SURCHARGE + max(batch.split_cost, _TILES_PER_MERGE)
    return even if even.even_share + extra < longest_turn else equal


def with_num_splits(
    batch: DecodeBatch, workers: int, capacity: int, num_splits: int, partial_bytes: int
) -> SplitKV:
    """Returns the schedule that cuts every request into `num_splits` equal runs of tiles."""
    splits = min(num_splits, ceil_div(capacity, batch.block_kv))
    if splits > (most := most_splits(batch, partial_bytes)):
        raise ValueError(
            f"num_splits={num_splits} needs more than 1 GiB of scratch memory for "
            f"{batch.size} requests. Use num_splits={most} or fewer."
        )
    return SplitKV(batch, workers, capacity, splits)


def with_split_size(
    batch: DecodeBatch, workers: int, capacity: int, split_size: int, partial_bytes: int
) -> SplitKV:
    """Returns the schedule that cuts every request at the multiples of `split_size`.

    It is for as many of the requests as scratch has room for: see `rounds`.
    """
    live = masks.max_live_keys(capacity, batch.q_len, batch.window)

    def splits(size: int) -> int:  # A window can start anywhere within its first split.
        return min(ceil_div(capacity, size), ceil_div(live - 1, size) + 1)

    most = most_splits(dataclasses.replace(batch, size=1), partial_bytes)
    if splits(split_size) > most:
        fits = next(2**n for n in range(32) if splits(2**n) <= most)
        raise ValueError(
            f"split_size={split_size} needs more than 1 GiB of scratch memory for one request of "
            f"up to {capacity} tokens. Use split_size={fits} or more."
        )
    if splits(split_size) > 1:
        rounds = ceil_div(batch.size, most // splits(split_size))
        batch = dataclasses.replace(batch, size=ceil_div(batch.size, rounds))
    return SplitKV(batch, workers, capacity, splits(split_size), split_size)


def for_invariance(
    batch: DecodeBatch, workers: int, capacity: int, segment_keys: int | None, partial_bytes: int
) -> SplitKV:
    """Returns the schedule that cuts where a kernel's prefill restarts, if it does."""
    if segment_keys is None:
        return SplitKV(batch, workers, capacity, split_bound=1)
    return with_split_size(batch, workers, capacity, segment_keys, partial_bytes)


def most_keys_in_splits(options: Options, operands: Operands, split_size: int) -> int:
    """Returns the longest request whose splits of this size scratch memory has room for."""
    return _MAX_SCRATCH_BYTES // max(partial_bytes(options, operands), 1) * split_size


def most_splits(batch: DecodeBatch, partial_bytes: int) -> int:
    """Returns the partial results of each request that scratch memory has room for."""
    return max(_MAX_SCRATCH_BYTES // (batch.size * partial_bytes), 1)
