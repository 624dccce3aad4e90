"""Paged and sparse decode in Triton: an attention kernel, and a merge kernel if it may split.

Grid: (worker, block of query rows, KV head), with a few persistent CTAs on each SM. Sparse decode
is decode in which every row is a request as long as its selection. Shared prefixes have a launch of
their own before the merge. Each of its CTAs has the rows of a block of members.

Timeline: all of a CTA's warps work together. They add up the lengths, and then for each split load
Q, run the main loop and store. Triton's pipeliner loads up to two tiles ahead.

Budget: `parts.triton.config` shrinks the tiles until they fit the card's shared memory. Triton
allots the registers.
"""

import dataclasses
from typing import Any

import jax
import triton
import triton.language as tl

from pallas_attn.attention.call import Operands, Options, Results
from pallas_attn.attention.softmax import State
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.decode import triton_schedule as turns
from pallas_attn.ops.decode.schedule import DecodeSchedule, DecodeSplit, Tables
from pallas_attn.ops.decode.sharing import SharingConfig
from pallas_attn.ops.decode.split_list import ListedSplit, SplitList
from pallas_attn.parts.triton import epilogue, keys, masks
from pallas_attn.parts.triton.attend import attend
from pallas_attn.parts.triton.config import TritonAttentionConfig
from pallas_attn.parts.triton.keys import Range
from pallas_attn.parts.triton.launch import Launch
from pallas_attn.parts.triton.merge import merge_patch
from pallas_attn.parts.triton.patches import Patches
from pallas_attn.parts.triton.spec import AttentionSpec, describe

_MERGE_CTAS_PER_SM = 12


@dataclasses.dataclass(frozen=True)
class _DecodeKernel:
    attention: AttentionSpec
    schedule: DecodeSchedule | SplitList

    @property
    def is_listed(self) -> bool:
        return isinstance(self.schedule, SplitList)

    @property
    def rows(self) -> int:
        """The (token, head) rows of a request."""
        return self.schedule.batch.q_len * self.attention.num_q_heads

    @property
    def row_blocks(self) -> int:
        return ceil_div(
            self.schedule.batch.q_len * self.attention.group, self.attention.config.block_q
        )

    @property
    def patch_sizes(self) -> tuple[Patches, ...]:
        return Patches.sizes(self.rows, self.attention.v.channels, self.schedule.split_bound)

    @property
    def ctas_per_job(self) -> int:
        sms = self.attention.options.target.num_sms
        share = _MERGE_CTAS_PER_SM * sms // self.schedule.num_merge_jobs
        return max(min(share, self.patch_sizes[0].count), 1)


def decode(
    static: tuple[Options, TritonAttentionConfig, DecodeSchedule],
    operands: Operands,
    tables: Tables,
) -> tuple[jax.Array, Any]:
    """Returns the output, and the log-sum-exp or None."""
    options, config, schedule = static
    kernel = _DecodeKernel(describe(options, operands, config), schedule)
    attention = _attention_launch(paged_decode, kernel)
    results = attention((operands, tables.kv_lens), _declare(kernel, operands.q))
    return _merge(kernel, operands, tables.kv_lens, results)


def decode_sharing(
    static: tuple[Options, SharingConfig, SplitList], operands: Operands, splits: jax.Array
) -> tuple[jax.Array, Any]:
    """`decode` for a batch with groups."""
    options, configs, schedule = static
    own_line, shared_line = schedule.apart()
    own = _DecodeKernel(describe(options, operands, configs.own), own_line)
    shared = _DecodeKernel(describe(options, operands, configs.group), shared_line)
    inputs = operands, splits
    results = _attention_launch(listed_decode, own)(inputs, _declare(own, operands.q))
    partials = _attention_launch(shared_prefixes, shared)(inputs, results.partials)
    return _merge(own, operands, splits, results._replace(partials=partials))


def _attention_launch(body: Any, kernel: _DecodeKernel) -> Launch:
    attention = kernel.attention
    num_ctas = kernel.schedule.num_workers * kernel.row_blocks * attention.spec.num_kv_heads
    return Launch(body, kernel, num_ctas, attention.options.target, attention.config.num_warps)


def _merge(
    kernel: _DecodeKernel, operands: Operands, table: Any, results: Results
) -> tuple[jax.Array, Any]:
    out, lse, partials = results
    if partials is None:
        return out, lse
    num_ctas = kernel.schedule.num_merge_jobs * kernel.ctas_per_job
    merge = Launch(merge_splits, kernel, num_ctas, kernel.attention.options.target, num_warps=1)
    return merge((table, partials, operands.sinks), (out, lse))


def _declare(static: _DecodeKernel, q: jax.Array) -> Results:
    """Lays maxima and sums as `[rows, partials]`, so that the merge finds a row's in one run."""
    schedule = static.schedule
    partial_rows = (schedule.num_partials, static.rows) if schedule.split_bound > 1 else None
    out, lse, partials = Results.declare(static.attention.options, q, partial_rows)
    if partials is not None:
        by_row: Any = jax.ShapeDtypeStruct(partials.row_max.shape[::-1], partials.row_max.dtype)
        partials = partials._replace(row_max=by_row, row_sum=by_row)
    return Results(out, lse, partials)


@triton.jit
def paged_decode(inputs: tl.tuple, results: Results, static: tl.constexpr) -> None:
    """The attention kernel."""
    call, kv_lens = inputs
    worker, row_block, head = _place(static)
    cursor, count = turns.first_turn(kv_lens, worker, static.schedule)
    for _ in range(count):
        split, exists, cursor = turns.take_turn(kv_lens, cursor, worker, static.schedule)
        if exists:
            _attend_split(call, results, split, head, row_block, static)


@triton.jit
def listed_decode(inputs: tl.tuple, results: Results, static: tl.constexpr) -> None:
    """The attention kernel for the own line of a `SplitList`."""
    call, table = inputs
    worker, row_block, head = _place(static)
    row = turns.first_listed(table, static.schedule.first_own_row + worker)
    while row >= 0:
        split = turns.read_listed(table, row)
        _attend_split(call, results, split, head, row_block, static)
        row = split.successor


@triton.jit
def shared_prefixes(inputs: tl.tuple, partials: State, static: tl.constexpr) -> None:
    """The attention kernel for the shared line."""
    call, table = inputs
    worker, _, head = _place(static)
    row = turns.first_listed(table, worker)
    while row >= 0:
        split = turns.read_listed(table, row)
        _attend_group(call, partials, table, split, head, static)
        row = split.successor


@triton.jit
def _place(static: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this CTA's worker, block of rows and KV head."""
    num_kv_heads: tl.constexpr = static.attention.spec.num_kv_heads
    head = tl.program_id(0) % num_kv_heads
    rest = tl.program_id(0) // num_kv_heads
    return rest // static.row_blocks, rest % static.row_blocks, head


@triton.jit
def _locate(
    index: tl.tensor, head: tl.tensor, attention: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the token of some of a KV head's rows, and their row in the request."""
    tokens = index // attention.group
    return tokens, tokens * attention.num_q_heads + head * attention.group + index % attention.group


@triton.jit
def _attend_group(
    call: Operands,
    partials: State,
    table: tl.tensor,
    split: ListedSplit,
    head: tl.tensor,
    static: tl.constexpr,
) -> None:
    attention: tl.constexpr = static.attention
    member_rows: tl.constexpr = static.schedule.batch.q_len * attention.group
    index = tl.arange(0, attention.config.block_q)
    member = index // member_rows
    _, own = _locate(index % member_rows, head, attention)
    members = turns.read_listed(table, split.first_member + tl.minimum(member, split.members - 1))
    rows = tl.where(member < split.members, members.request.to(tl.int64) * static.rows + own, -1)

    span = Range(split.start, split.stop)
    visible = Range(index * 0 + span.start, index * 0 + span.stop)
    source = keys.open_source(call, split.request, head, attention)
    state = attend(call, source, rows, span, visible, span, False, attention)
    _store_partial(partials, members.partial + split.piece, own, rows < 0, state, static)


@triton.jit
def _attend_split(
    call: Operands,
    results: Results,
    split: DecodeSplit,
    head: tl.tensor,
    row_block: tl.tensor,
    static: tl.constexpr,
) -> None:
    attention: tl.constexpr = static.attention
    batch: tl.constexpr = static.schedule.batch
    index = row_block * attention.config.block_q + tl.arange(0, attention.config.block_q)
    tokens, own = _locate(index, head, attention)
    rows = tl.where(tokens < batch.q_len, tl.cast(split.request, tl.int64) * static.rows + own, -1)

    capacity: tl.constexpr = attention.selected if attention.selected > 0 else attention.capacity
    origin = tl.load(call.origins + split.request) if attention.has_key_ranges else 0
    span = Range(origin + split.start, tl.minimum(origin + split.stop, capacity))
    too_long = origin + split.kv_len > capacity
    source = keys.open_source(call, split.request, head, attention)
    of_batch = split.request * batch.q_len + tl.minimum(tokens, batch.q_len - 1)
    if attention.has_key_ranges:
        visible = masks.read_ranges(call.mask, of_batch, span)
        first_key = split.start * 0
        while first_key <= masks.NO_KEY:
            run = masks.find_run(visible, first_key)
            unmasked = Range(run.unmasked_start, run.unmasked_stop)
            in_run = Range(run.start, run.stop)
            state = attend(call, source, rows, in_run, visible, unmasked, too_long, attention)
            _store(
                call,
                results,
                split,
                own,
                tl.where(masks.holds(run, visible), rows, -1),
                state,
                static,
            )
            first_key = run.following
    else:
        last = _visible(split, span, batch.q_len - 1, batch)
        if attention.has_tree:
            visible = masks.read_ranges(call.mask, of_batch, span)
            unmasked = Range(last.start, tl.minimum(split.kv_len - batch.q_len, span.stop))
        else:
            visible = _visible(split, span, tokens, batch)
            unmasked = Range(last.start, _visible(split, span, 0, batch).stop)
        state = attend(call, source, rows, span, visible, unmasked, too_long, attention)
        _store(call, results, split, own, rows, state, static)


@triton.jit
def _store(
    call: Operands,
    results: Results,
    split: DecodeSplit,
    own: tl.tensor,
    rows: tl.tensor,
    state: State,
    static: tl.constexpr,
) -> None:
    attention: tl.constexpr = static.attention
    width: tl.constexpr = attention.v.channels
    if split.partial < 0:
        out, lse = epilogue.finish(state, call.sinks, own, attention.num_q_heads)
        epilogue.store_rows(results.out, rows, 0, out, width)
        epilogue.store_rows(results.lse, rows, 0, lse, width)
    elif results.partials is not None:
        _store_partial(results.partials, split.partial, own, rows < 0, state, static)


@triton.jit
def _store_partial(
    partials: State,
    partial: tl.tensor,
    own: tl.tensor,
    is_padding: tl.tensor,
    state: State,
    static: tl.constexpr,
) -> None:
    width: tl.constexpr = static.attention.v.channels
    partial = tl.cast(partial, tl.int64)
    by_partial = tl.where(is_padding, -1, partial * static.rows + own)
    epilogue.store_rows(partials.acc, by_partial, 0, state.acc, width)
    by_row = tl.where(is_padding, -1, own.to(tl.int64) * static.schedule.num_partials + partial)
    epilogue.store_rows(partials.row_max, by_row, 0, state.row_max, width)
    epilogue.store_rows(partials.row_sum, by_row, 0, state.row_sum, width)


@triton.jit
def _visible(split: DecodeSplit, span: Range, token: tl.tensor, batch: tl.constexpr) -> Range:
    start, stop = masks.visible_keys(split.kv_len, batch.q_len, token, batch.window)
    return Range(tl.maximum(start, span.start), tl.minimum(stop, span.stop))


@triton.jit
def merge_splits(inputs: tl.tuple, results: tl.tuple, static: tl.constexpr) -> None:
    """The merge kernel. The CTAs of all of a request's jobs share its patches.

    How a request is summed depends on its number of splits alone, and so not on its batch.
    """
    table, partials, sinks = inputs
    cta = tl.program_id(0)
    if static.is_listed:
        job = turns.listed_job(table, static.schedule.first_own_row + cta // static.ctas_per_job)
    else:
        job = turns.merge_job(table, cta // static.ctas_per_job, static.schedule)
    rank = job.rank * static.ctas_per_job + cta % static.ctas_per_job
    heads: tl.constexpr = static.attention.num_q_heads
    sizes: tl.constexpr = static.patch_sizes
    strides = (1, static.schedule.num_partials)
    peers = job.peers * static.ctas_per_job
    for i in tl.static_range(len(sizes)):
        if job.num_splits >= max(sizes[i].fewest, 2):
            for patch in range(rank, sizes[i].count, peers):
                merge_patch(job, patch, partials, strides, sinks, results, heads, sizes[i])
            return
