"""Paged and sparse decode in Triton: an attention kernel, and a merge kernel if it may split.

The attention grid is (worker, block of query rows, KV head), with a few blocks on each core for
the whole launch. Sparse decode is decode in which every row is a request as long as its selection.
"""

import dataclasses
from typing import Any

import jax
import triton
import triton.language as tl

from pallas_attn.call import Operands, Options, Results
from pallas_attn.decode import triton_schedule as turns
from pallas_attn.decode.schedule import MergeJob, Piece, Schedule, Tables
from pallas_attn.masks import ceil_div
from pallas_attn.merge.triton import FEW_PARTS, Patches, merge_patch
from pallas_attn.portable import keys, states, tiling
from pallas_attn.portable.attend import attend, visible_keys
from pallas_attn.portable.keys import Range
from pallas_attn.portable.launch import Launch
from pallas_attn.portable.tiling import Attention

_FEW_PARTS = tl.constexpr(FEW_PARTS)
_MERGE_BLOCKS_PER_CORE = 12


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
    def wide(self) -> Patches:
        return Patches.fit(self.rows, self.attention.v.channels, FEW_PARTS)

    @property
    def narrow(self) -> Patches:
        return Patches.fit(self.rows, self.attention.v.channels, FEW_PARTS + 1)

    @property
    def blocks_per_job(self) -> int:
        cores = self.attention.options.target.num_cores
        patches = self.narrow if self.schedule.max_pieces > FEW_PARTS else self.wide
        share = _MERGE_BLOCKS_PER_CORE * cores // self.schedule.num_merge_jobs
        return max(min(share, patches.count), 1)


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
        rows = tl.where(rows < 0, -1, tl.cast(piece.slot, tl.int64) * static.rows + own)
        for i in tl.static_range(3):
            states.store_rows(results.partials[i], rows, 0, state[i], width)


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
    if (job.num_pieces > 1) & (job.num_pieces <= _FEW_PARTS):
        _merge_patches(inputs, results, job, rank, static.wide, static)
    if static.schedule.max_pieces > _FEW_PARTS:  # noqa: SIM102
        if job.num_pieces > _FEW_PARTS:
            _merge_patches(inputs, results, job, rank, static.narrow, static)


@triton.jit
def _merge_patches(
    inputs: tl.tuple,
    results: tl.tuple,
    job: MergeJob,
    rank: tl.tensor,
    patches: tl.constexpr,
    static: tl.constexpr,
) -> None:
    _, partials, sinks = inputs
    heads: tl.constexpr = static.attention.num_q_heads
    for patch in range(rank, patches.count, job.peers * static.blocks_per_job):
        merge_patch(job, patch, partials, sinks, results, heads, patches)
