"""Paged and sparse decode in Triton: an attention kernel, and a merge kernel if it may split.

The attention grid is (worker, block of query rows, KV head), with a few blocks on each core for
the whole launch. Sparse decode is decode in which every row is a request as long as its selection.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import triton
import triton.language as tl

from pallas_attn.call import Operands, Options, Results
from pallas_attn.decode import triton_schedule as turns
from pallas_attn.decode.schedule import MergeJob, Piece, Schedule, Tables
from pallas_attn.masks import ceil_div
from pallas_attn.merge.triton import AT_ONCE, Patches, merge_patch
from pallas_attn.portable import keys, states, tiling
from pallas_attn.portable.attend import attend, visible_keys
from pallas_attn.portable.keys import Range
from pallas_attn.portable.launch import Launch
from pallas_attn.portable.tiling import Attention

_MERGE_BLOCKS_PER_CORE = 12


@dataclasses.dataclass(frozen=True)
class _Tier:
    """Merges requests of at least `least` pieces, and leaves the others to the tier `below`."""

    patches: Patches
    least: int
    below: "_Tier | None"


@dataclasses.dataclass(frozen=True)
class _Static:
    attention: Attention
    schedule: Schedule

    @property
    def rows(self) -> int:
        """The (token, head) rows of a request."""
        return self.schedule.batch.q_len * self.attention.num_q_heads

    @property
    def row_blocks(self) -> int:
        return ceil_div(
            self.schedule.batch.q_len * self.attention.group, self.attention.tiling.block_q
        )

    @property
    def tier(self) -> _Tier:
        """The one for the most pieces that a request can have."""
        patches = functools.partial(Patches, self.rows, self.attention.v.channels)
        tier = _Tier(patches(AT_ONCE[0]), 2, None)
        for fewer, at_once in itertools.pairwise(AT_ONCE):
            if fewer < self.schedule.max_pieces:
                tier = _Tier(patches(at_once), fewer + 1, tier)
        return tier

    @property
    def blocks_per_job(self) -> int:
        cores = self.attention.options.target.num_cores
        share = _MERGE_BLOCKS_PER_CORE * cores // self.schedule.num_merge_jobs
        return max(min(share, self.tier.patches.count), 1)


def decode(
    call: tuple[Options, Schedule], operands: Operands, tables: Tables
) -> tuple[jax.Array, Any]:
    """Returns the output, and the log-sum-exp or None."""
    (options, schedule), (_, q_len, num_q_heads, _) = call, operands.q.shape
    attention = tiling.describe(options, operands, q_len * num_q_heads // options.spec.num_kv_heads)
    static, splits = _Static(attention, schedule), schedule.max_pieces > 1
    blocks = schedule.num_workers * static.row_blocks * options.spec.num_kv_heads
    partial_rows = (schedule.num_slots, static.rows) if splits else None
    launch = Launch(paged_decode, static, blocks, options.target, attention.tiling.num_warps)
    out, lse, partials = launch(
        (operands, tables.kv_lens), Results.declare(options, operands.q, partial_rows)
    )
    if not splits:
        return out, lse
    blocks = schedule.num_merge_jobs * static.blocks_per_job
    merge = Launch(merge_splits, static, blocks, options.target, num_warps=1)
    return merge((tables.kv_lens, partials, operands.sinks), (out, lse))


@triton.jit
def paged_decode(inputs: tl.tuple, results: Results, static: tl.constexpr) -> None:
    """The attention kernel."""
    call, kv_lens = inputs
    num_kv_heads: tl.constexpr = static.attention.spec.num_kv_heads
    head, rest = tl.program_id(0) % num_kv_heads, tl.program_id(0) // num_kv_heads
    row_block, worker = rest % static.row_blocks, rest // static.row_blocks
    cursor = turns.first_turn(kv_lens, worker, static.schedule)
    while turns.has_turn(cursor, worker, static.schedule):
        piece, exists, cursor = turns.take_turn(kv_lens, cursor, worker, static.schedule)
        if exists:
            _attend_piece(call, results, piece, head, row_block, static)


@triton.jit
def _attend_piece(
    call: Operands,
    results: Results,
    piece: Piece,
    head: tl.tensor,
    row_block: tl.tensor,
    static: tl.constexpr,
) -> None:
    attention: tl.constexpr = static.attention
    batch: tl.constexpr = static.schedule.batch
    width: tl.constexpr = attention.v.channels
    index = row_block * attention.tiling.block_q + tl.arange(0, attention.tiling.block_q)
    tokens = index // attention.group
    own = tokens * attention.num_q_heads + head * attention.group + index % attention.group
    rows = tl.where(tokens < batch.q_len, tl.cast(piece.request, tl.int64) * static.rows + own, -1)

    capacity: tl.constexpr = attention.selected if attention.selected > 0 else attention.capacity
    span = Range(piece.start, tl.minimum(piece.stop, capacity))
    visible = _visible(piece, span, tokens, batch)
    shared = Range(
        _visible(piece, span, batch.q_len - 1, batch).start, _visible(piece, span, 0, batch).stop
    )
    source = keys.open_source(call, piece.request, head, attention)
    state = attend(call, source, rows, span, visible, shared, piece.kv_len > capacity, attention)
    if piece.slot < 0:
        out, lse = states.finish(state, call.sinks, own, attention.num_q_heads)
        states.store_rows(results.out, rows, 0, out, width)
        states.store_rows(results.lse, rows, 0, lse, width)
    elif results.partials is not None:
        slot, partials = tl.cast(piece.slot, tl.int64), results.partials
        by_slot = tl.where(rows < 0, -1, slot * static.rows + own)
        states.store_rows(partials.acc, by_slot, 0, state.acc, width)
        # These lie as `[rows, slots]`, so that the merge finds a row's in one run.
        by_row = tl.where(rows < 0, -1, own.to(tl.int64) * static.schedule.num_slots + slot)
        states.store_rows(partials.row_max, by_row, 0, state.row_max, width)
        states.store_rows(partials.row_sum, by_row, 0, state.row_sum, width)


@triton.jit
def _visible(piece: Piece, span: Range, token: tl.tensor, batch: tl.constexpr) -> Range:
    start, stop = visible_keys(piece.kv_len, batch.q_len, token, batch.window)
    return Range(tl.maximum(start, span.start), tl.minimum(stop, span.stop))


@triton.jit
def merge_splits(inputs: tl.tuple, results: tl.tuple, static: tl.constexpr) -> None:
    """The merge kernel. The blocks of all of a request's jobs share its patches.

    How a request is summed depends on its number of pieces alone, and so not on its batch.
    """
    block = tl.program_id(0)
    job = turns.merge_job(inputs[0], block // static.blocks_per_job, static.schedule)
    rank = job.rank * static.blocks_per_job + block % static.blocks_per_job
    _merge_patches(inputs, results, job, rank, static.tier, static)


@triton.jit
def _merge_patches(
    inputs: tl.tuple,
    results: tl.tuple,
    job: MergeJob,
    rank: tl.tensor,
    tier: tl.constexpr,
    static: tl.constexpr,
) -> None:
    _, partials, sinks = inputs
    heads: tl.constexpr = static.attention.num_q_heads
    if job.num_pieces >= tier.least:
        strides = 1, static.schedule.num_slots
        for patch in range(rank, tier.patches.count, job.peers * static.blocks_per_job):
            merge_patch(job, patch, partials, strides, sinks, results, heads, tier.patches)
    elif tier.below is not None:
        _merge_patches(inputs, results, job, rank, tier.below, static)
