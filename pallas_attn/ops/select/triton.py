"""Selecting in Triton: one launch scores and ranks every token, and one keeps the best.

Grid: a few persistent CTAs on each SM score, and share the work as `mosaic_schedule` describes.
Then each row has a CTA.

Timeline: the first kernel reads keys as attention does, and multiplies them with the queries of a
run of rows. The second finds the k-th rank two bits at a time, by counting the ranks below three
guesses. A last pass numbers the tokens to keep by prefix sums. It has no atomics and no buffer.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_attn.attention.call import Options
from pallas_attn.core.integers import ceil_div, padded
from pallas_attn.ops.select import call, rounds
from pallas_attn.ops.select.call import SelectOperands, SelectOptions
from pallas_attn.ops.select.triton_config import TritonSelectConfig
from pallas_attn.parts.triton import keys
from pallas_attn.parts.triton.arithmetic import INF, clip, find_layer, within
from pallas_attn.parts.triton.attend import load_queries
from pallas_attn.parts.triton.keys import Range
from pallas_attn.parts.triton.launch import Launch
from pallas_attn.parts.triton.spec import AttentionSpec, describe

_NAN_RANK = tl.constexpr(call.NAN_RANK)
_NO_RANK = tl.constexpr(call.NO_RANK)


@dataclasses.dataclass(frozen=True)
class _SelectKernel:
    options: SelectOptions
    config: TritonSelectConfig
    attention: AttentionSpec
    num_rows: int

    @property
    def padded_rows(self) -> int:
        return padded(self.num_rows)

    @property
    def padded_heads(self) -> int:
        return padded(self.attention.num_q_heads)

    @property
    def padded_capacity(self) -> int:
        return rounds.padded_capacity(self.options)

    @property
    def num_workers(self) -> int:
        scores = self.config.scores
        most_tiles = self.num_rows * ceil_div(self.options.capacity, scores.block_kv)
        return min(scores.ctas_per_sm * self.options.target.num_sms, most_tiles)


class _RunPiece(NamedTuple):
    """Some tokens of a request, for some rows."""

    request: Any
    rows: Range
    tokens: Range


def select(static: tuple[SelectOptions, TritonSelectConfig], operands: SelectOperands) -> jax.Array:
    """Returns the positions."""
    options, config = static
    q = operands.indexer.q
    indexer = operands.indexer._replace(q=q.astype(call.widened_dtype(options.spec, q.dtype)))
    operands = operands._replace(indexer=indexer)
    plain = Options(options.spec, options.target, None, 1.0, soft_cap=None, return_lse=False)
    kernel = _SelectKernel(options, config, describe(plain, indexer, config.scores), len(q))

    num_warps = config.scores.num_warps
    score = Launch(score_tokens, kernel, kernel.num_workers, options.target, num_warps)
    ranks = score(operands, jax.ShapeDtypeStruct((len(q), kernel.padded_capacity), jnp.int32))
    keep = Launch(top_k_of_rows, kernel, len(q), options.target, config.num_warps)
    return keep((operands, ranks), jax.ShapeDtypeStruct((len(q), options.top_k), jnp.int32))


@triton.jit
def _read_rows(
    operands: SelectOperands, rows: tl.tensor, static: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the rows' requests, and `call.candidates`."""
    exists = rows < static.num_rows
    requests = rows
    if operands.request_ids is not None:
        requests = tl.load(operands.request_ids + rows, exists, -1)
    _, sound = find_layer(operands.indexer.layer, static.options.spec.num_layers)
    counts = clip(tl.load(operands.counts + rows, exists, 0), 0, static.options.capacity)
    is_known = sound & within(requests, 0, static.attention.table_shape[0])
    return requests, tl.where(is_known, counts, 0)


@triton.jit
def score_tokens(operands: SelectOperands, ranks: tl.tensor, static: tl.constexpr) -> None:
    """The first kernel."""
    block_kv: tl.constexpr = static.config.scores.block_kv
    block_rows: tl.constexpr = static.config.block_rows
    rows = tl.arange(0, static.padded_rows)
    requests, counts = _read_rows(operands, rows, static)
    counts = tl.where(counts > static.options.top_k, counts, 0)
    tiles = tl.cdiv(counts, block_kv)
    ends = tl.cumsum(tiles, 0)
    total = tl.sum(tiles)
    share = tl.cdiv(total, static.num_workers)
    place = tl.program_id(0) * share
    end = tl.minimum(place + share, total)

    while place < end:
        row = tl.sum((ends <= place).to(tl.int32))
        request = tl.sum(tl.where(rows == row, requests, 0))
        is_apart = (requests != request) | (counts == 0) | (rows // block_rows != row // block_rows)
        first_row = tl.max(tl.where(is_apart & (rows < row), rows + 1, 0))
        stop_row = tl.min(tl.where(is_apart & (rows > row), rows, static.padded_rows))
        count = tl.max(tl.where(within(rows, first_row, stop_row), counts, 0))
        run_start = tl.sum(tl.where(rows < first_row, tiles, 0))
        run_stop = tl.sum(tl.where(rows < stop_row, tiles, 0))
        start = (place - run_start) // (stop_row - first_row) * block_kv
        stop = (end - run_start) // (stop_row - first_row) * block_kv
        tokens = Range(start, tl.where(end < run_stop, stop, count))
        _score_piece(
            operands, ranks, _RunPiece(request, Range(first_row, stop_row), tokens), static
        )
        place = run_stop


@triton.jit
def _score_piece(
    operands: SelectOperands, ranks: tl.tensor, piece: _RunPiece, static: tl.constexpr
) -> None:
    attention: tl.constexpr = static.attention
    block_kv: tl.constexpr = attention.config.block_kv
    block_rows: tl.constexpr = static.config.block_rows
    indexer = operands.indexer
    source = keys.open_source(indexer, piece.request, piece.request * 0, attention)

    # Spare columns repeat a query, with a weight of 0.
    columns = tl.arange(0, attention.config.block_q)
    heads = columns % static.padded_heads
    own_rows = tl.minimum(piece.rows.start + columns // static.padded_heads, piece.rows.stop - 1)
    pairs = own_rows * attention.num_q_heads + tl.minimum(heads, attention.num_q_heads - 1)
    q, _, weights = load_queries(indexer, source, pairs.to(tl.int64), attention)
    if operands.weights is not None:
        weights *= tl.load(operands.weights + pairs).to(tl.float32)
    weights = tl.where(heads < attention.num_q_heads, weights, 0.0)

    rows = piece.rows.start + tl.arange(0, block_rows)
    table = indexer.page_table + source.request * attention.table_shape[1]
    first = piece.tokens.start // block_kv
    stop = tl.cdiv(piece.tokens.stop, block_kv)
    for step in tl.range(first, stop, num_stages=attention.num_stages):
        tile = keys.find(indexer, source, step * block_kv, piece.tokens, attention)
        k = keys.load(indexer.cache.k, source, tile, piece.tokens, attention.k, attention)
        products = tl.dot(k, tl.trans(q), input_precision="ieee")
        products = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * weights[None, :]
        scores = tl.sum(tl.reshape(products, (block_kv, block_rows, static.padded_heads)), axis=2)
        if attention.k.scale_rank == 3:
            scores *= tl.trans(keys.token_scales(indexer.cache.k_scale, source, tile, attention))
        pages = tl.load(table + tile.keys // attention.spec.page_size, tile.live, 0)
        scores = tl.where(within(pages, 0, attention.spec.num_pages)[:, None], scores, -INF)
        pointers = ranks + rows[None, :] * static.padded_capacity + tile.keys[:, None]
        tl.store(pointers, _ranks(scores), (rows < piece.rows.stop)[None, :])


@triton.jit
def _ranks(scores: tl.tensor) -> tl.tensor:
    """`call.ranks`."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(scores == scores, tl.where(bits < 0, bits & 0x7FFFFFFF, -bits), _NAN_RANK)


@triton.jit
def top_k_of_rows(inputs: tl.tuple, selected: tl.tensor, static: tl.constexpr) -> None:
    """The second kernel."""
    operands, ranks = inputs
    top_k: tl.constexpr = static.options.top_k
    block: tl.constexpr = static.config.block_ranks
    row = tl.program_id(0)
    _, count = _read_rows(operands, row, static)
    ranks += row * static.padded_capacity
    selected += row * top_k

    if count <= top_k:
        for first in range(0, top_k, block):
            positions = first + tl.arange(0, block)
            padded_positions = tl.where(positions < count, positions, -1)
            tl.store(selected + positions, padded_positions, positions < top_k)
    else:
        cut, num_better = _find_cut(ranks, count, top_k, block)
        wanted = top_k - num_better
        num_kept = 0
        for first in range(0, count, block):
            positions = first + tl.arange(0, block)
            some = _load_ranks(ranks, positions, count)
            tied = (some == cut).to(tl.int32)
            kept = ((some < cut) | (some == cut) & (tl.cumsum(tied, 0) <= wanted)).to(tl.int32)
            tl.store(selected + (num_kept + tl.cumsum(kept, 0) - 1), positions, kept > 0)
            wanted -= tl.sum(tied)
            num_kept += tl.sum(kept)


@triton.jit
def _load_ranks(ranks: tl.tensor, positions: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A mask on the load would make it narrow."""
    return tl.where(positions < count, tl.load(ranks + positions), _NO_RANK)


@triton.jit
def _find_cut(
    ranks: tl.tensor, count: tl.tensor, top_k: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the rank at which the best `top_k` end, and how many ranks lie below it."""
    cut = tl.full((), -_NO_RANK - 1, tl.int32)
    num_better = 0
    bit = 30
    while (bit >= 0) & (num_better < top_k):
        guesses = cut + (tl.arange(0, 4) << bit)
        below = tl.zeros((4, block // 4), tl.int32)
        for first in range(0, count, block):
            for part in tl.static_range(4):
                positions = first + part * (block // 4) + tl.arange(0, block // 4)
                some = _load_ranks(ranks, positions, count)
                below += (some[None, :] < guesses[:, None]).to(tl.int32)
        totals = tl.sum(below, axis=1)
        cut = tl.max(tl.where(totals <= top_k, guesses, cut))
        num_better = tl.max(tl.where(totals <= top_k, totals, 0))
        bit -= 2
    return cut, num_better
