"""Prefill in Triton: one launch, after XLA has described the requests.

Grid: a CTA for each KV head and block of a request's query rows. Rows are (token, head) pairs, so
the heads of a group share each tile. Request r's blocks are numbered from
`q_start * group // block_q + r`, which needs no running sum and wastes at most one block each. The
last block starts first, since its rows see the most keys.

Timeline: all of a CTA's warps work together. They bisect for the request, load Q, run the main
loop over all the keys that it sees, and store.

Budget: `parts.triton.config` shrinks the tiles until they fit the card's shared memory. Triton
allots the registers.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_attn.attention.call import Operands, Options, Results
from pallas_attn.attention.softmax import State
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch, Requests, rows_per_kv_head
from pallas_attn.parts.triton import epilogue, keys, masks
from pallas_attn.parts.triton.arithmetic import INF, nan_where
from pallas_attn.parts.triton.attend import attend
from pallas_attn.parts.triton.config import TritonAttentionConfig
from pallas_attn.parts.triton.keys import Range
from pallas_attn.parts.triton.launch import Launch
from pallas_attn.parts.triton.spec import AttentionSpec, describe

_COLUMNS = tl.constexpr(len(Requests._fields))


@dataclasses.dataclass(frozen=True)
class _PrefillKernel:
    attention: AttentionSpec
    batch: PrefillBatch

    @property
    def halvings(self) -> int:
        """The steps of a binary search among the requests and the one that follows them."""
        return self.batch.size.bit_length()


class _Rows(NamedTuple):
    """A block's rows of q, or -1 for any that are not to be written."""

    rows: Any
    tokens: Any
    live: Any
    extent: Any  # The tokens up to the next request's first.


def prefill(
    static: tuple[Options, TritonAttentionConfig, PrefillBatch],
    operands: Operands,
    lengths: Lengths,
) -> tuple[jax.Array, Any]:
    """Returns the output, and the log-sum-exp or None."""
    options, config, batch = static
    rows = rows_per_kv_head(operands.q, options.spec.num_kv_heads)
    num_ctas = (rows // config.block_q + batch.size + 1) * options.spec.num_kv_heads
    kernel = _PrefillKernel(describe(options, operands, config), batch)
    launch = Launch(attend_rows, kernel, num_ctas, options.target, config.num_warps)
    table = _tabulate(batch, lengths, len(operands.q))
    return launch((operands, table), Results.declare(options, operands.q, None))[:2]


def _tabulate(batch: PrefillBatch, lengths: Lengths, num_tokens: int) -> jax.Array:
    """Returns the fields of `Requests`, a request to a row.

    Each request also fills the padding up to the next. So one with no queries follows, to fill the
    spare rows, or all rows with NaN if the offsets are out of order. A last one marks the end.
    """
    requests, in_order = batch.describe(lengths, jnp.arange(batch.size))
    requests = requests._replace(q_start=jnp.where(in_order, requests.q_start, 0))
    spare = Requests(requests.q_start[-1] + requests.q_len[-1], 0, 0, 0, jnp.where(in_order, 0, -1))
    ends = jnp.array([spare, Requests(num_tokens, 0, 0, 0, 0)])
    return jnp.concatenate([jnp.stack(requests, axis=1), ends])


@triton.jit
def attend_rows(inputs: tl.tuple, results: Results, static: tl.constexpr) -> None:
    """The kernel."""
    call, table = inputs
    attention: tl.constexpr = static.attention
    block_q: tl.constexpr = attention.config.block_q
    group: tl.constexpr = attention.group
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    head = block % attention.spec.num_kv_heads
    block = block // attention.spec.num_kv_heads

    index = 0
    for halving in tl.static_range(static.halvings):
        probe = tl.minimum(index + (1 << (static.halvings - 1 - halving)), static.batch.size)
        reached = _read(table, probe).q_start * group // block_q + probe <= block
        index = tl.where(reached, probe, index)
    request = _read(table, index)
    extent = _read(table, index + 1).q_start - request.q_start
    first_row = (block - index - request.q_start * group // block_q) * block_q
    if first_row >= extent * group:
        return

    own = first_row + tl.arange(0, block_q)
    tokens = own // group
    first_token = first_row // group
    last_token = tl.minimum((first_row + block_q - 1) // group, request.q_len - 1)
    rows = (request.q_start + tokens) * attention.num_q_heads + head * group + own % group
    live = tokens < request.q_len
    if attention.has_key_ranges:  # Sharing more of these two paths cost the second 6%.
        source = keys.open_source(call, request.source, head, attention)
        queries = tl.where(live, rows, -1)
        of_batch = tl.where(live, request.q_start + tokens, -1)
        visible = masks.read_ranges(call.mask, of_batch, Range(request.kv_start, request.kv_len))
        first_key = first_row * 0
        while first_key <= masks.NO_KEY:
            run = masks.find_run(visible, first_key)
            span = Range(run.start, run.stop)
            unmasked = Range(run.unmasked_start, run.unmasked_stop)
            bad = request.kv_len < 0
            state = attend(call, source, queries, span, visible, unmasked, bad, attention)
            in_run = _Rows(tl.where(masks.holds(run, visible), rows, -1), tokens, live, extent)
            _store(call, results, state, in_run, request, index, static)
            first_key = run.following
    else:
        first = _visible(request, first_token, static)
        last = _visible(request, last_token, static)
        state = attend(
            call,
            keys.open_source(call, request.source, head, attention),
            tl.where(live, rows, -1),
            Range(first.start, tl.where(first_token <= last_token, last.stop, 0)),
            _visible(request, tl.minimum(tokens, last_token), static),
            Range(last.start, first.stop),
            request.kv_len < 0,
            attention,
        )
        _store(call, results, state, _Rows(rows, tokens, live, extent), request, index, static)


@triton.jit
def _store(
    call: Operands,
    results: Results,
    state: State,
    block: _Rows,
    request: Requests,
    index: tl.tensor,
    static: tl.constexpr,
) -> None:
    """Finishes the rows of request number `index`, and fills the padding that follows them."""
    attention: tl.constexpr = static.attention
    out, lse = epilogue.finish(state, call.sinks, block.rows, attention.num_q_heads)
    fill = nan_where((index == static.batch.size) & (request.kv_len < 0), 0.0)
    rows = tl.where(block.tokens < block.extent, block.rows, -1)
    out = tl.where(block.live[:, None], out, fill)
    epilogue.store_rows(results.out, rows, 0, out, attention.v.channels)
    epilogue.store_rows(results.lse, rows, 0, tl.where(block.live, lse, fill - INF), 1)


@triton.jit
def _read(table: tl.tensor, index: tl.tensor) -> Requests:
    row = table + _COLUMNS * index
    return Requests(
        tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    )


@triton.jit
def _visible(request: Requests, token: tl.tensor, static: tl.constexpr) -> Range:
    """`PrefillBatch.visible`."""
    batch: tl.constexpr = static.batch
    if batch.causal:
        start, stop = masks.visible_keys(request.kv_len, request.q_len, token, batch.window)
    elif batch.window is None:
        start, stop = masks.visible_keys(request.kv_len, 1, token * 0, None)
    else:
        start, stop = masks.both_sides(request.kv_len, request.q_len, token, batch.window)
    return Range(tl.maximum(start, request.kv_start), stop)
