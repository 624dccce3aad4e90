"""The Triton kernel that summarises chunks. `summary.py` has the method.

Grid: a CTA for each chunk and value head. Those past the last chunk end at once.

Timeline: with a decay for each channel, the key channels are taken a block at a time. Each block
stores its decayed q and k, and adds to the scores and the overlaps of keys. With one for each head,
two products give both. Then the levels invert the overlaps.
"""

import triton
import triton.language as tl

from pallas_attn.ops.kda.call import KdaOperands
from pallas_attn.ops.kda.chunked import summary
from pallas_attn.ops.kda.chunked.summary import Summaries
from pallas_attn.ops.kda.chunked.triton_rows import (
    CHUNK,
    SPAN,
    HeadRows,
    find_rows,
    in_tiles,
    load_head,
    store_output,
)
from pallas_attn.ops.kda.triton_rule import inverse_norm, log_decay, strength
from pallas_attn.parts.triton.arithmetic import LOG2E, exp

_LEVELS = tl.constexpr(summary.LEVELS)
_GATE_UNIT = tl.constexpr(summary.GATE_UNIT)
_EXPONENT_BITS = tl.constexpr(summary.EXPONENT_BITS)
_STRONGEST_GATE = tl.constexpr(summary.STRONGEST_GATE)
_STRONGEST_HEAD_GATE = tl.constexpr(summary.STRONGEST_HEAD_GATE)


@triton.jit
def kda_summarise(inputs: tl.tuple, outputs: tl.tuple, static: tl.constexpr) -> None:
    """The kernel."""
    operands, chunks = inputs
    summaries, out = outputs
    chunk = tl.program_id(0) // static.heads.num_v_heads
    head = tl.program_id(0) % static.heads.num_v_heads
    if chunk < tl.load(chunks.count):
        first = tl.load(chunks.first_row + chunk)
        rows = find_rows(head, first, tl.load(chunks.length + chunk), tl.load(chunks.origin))
        if tl.load(chunks.runs + chunk) != 0:
            _summarise(operands, rows, summaries, static)
        else:
            tile = tl.zeros((CHUNK, SPAN), tl.float32) + tl.load(chunks.filler + chunk)
            for channel in range(0, static.heads.v_dim, SPAN):
                store_output(out, rows, channel + tl.arange(0, SPAN), tile, static)


@triton.jit
def _summarise(
    inputs: KdaOperands, rows: HeadRows, summaries: Summaries, static: tl.constexpr
) -> None:
    form: tl.constexpr = static.form
    factors = summaries.factors + tl.program_id(0).to(tl.int64) * form.num_factors
    if form.factored:
        overlaps, scores = _per_head(inputs, rows, summaries.tiles, factors, static)
    else:
        overlaps, scores = _per_channel(inputs, rows, summaries.tiles, factors, static)
    _store(summaries.tiles, rows, form.scores, tl.arange(0, CHUNK), scores, static)
    b = inputs.tokens.b + rows.tokens[:, None] * static.heads.num_v_heads + rows.head
    beta = strength(tl.load(b, rows.live, 0), static.options.activations)
    inverse = _invert((overlaps * beta).to(tl.float16)).to(tl.float32) * tl.trans(beta)
    _store(summaries.tiles, rows, form.inverse, tl.arange(0, CHUNK), inverse, static)


@triton.jit
def _per_channel(
    inputs: KdaOperands, rows: HeadRows, tiles: tl.tensor, factors: tl.tensor, static: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Stores the decayed q and k, and the chunk's decay. Returns the overlaps and the scores."""
    form: tl.constexpr = static.form
    token = tl.arange(0, CHUNK)[:, None]
    other = tl.arange(0, CHUNK)[None, :]
    _, q_factor = _load_with_norm(inputs.tokens.q, rows, 0, static)
    _, k_factor = _load_with_norm(inputs.tokens.k, rows, 1, static)
    overlaps = tl.zeros((CHUNK, CHUNK), tl.float32)
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    for first in range(0, form.padded_keys, static.config.block_k):
        channels = first + tl.arange(0, static.config.block_k)
        q = load_head(inputs.tokens.q, rows, channels, 0, static).to(tl.float32) * q_factor[:, None]
        k = load_head(inputs.tokens.k, rows, channels, 1, static).to(tl.float32) * k_factor[:, None]
        g = _log2_decay(inputs, rows, channels, static)
        gates = (g * (1 / _GATE_UNIT)).to(tl.float16)
        through = _decays(other <= token, gates)
        after = _decays(other > token, gates)
        tl.store(factors + channels[None, :] + token * 0, through, token == CHUNK - 1)
        _store(tiles, rows, form.q_in, channels, q * through, static)
        _store(tiles, rows, form.k_in, channels, k * through, static)
        _store(tiles, rows, form.k_out, channels, k * after, static)

        queries = q.to(tl.float16)
        keys = k.to(tl.float16)
        scores += tl.where(other == token, tl.sum(q * k, 1)[:, None], 0.0)
        for level in range(_LEVELS):
            same_run = token >> level == other >> level
            is_late = (token >> level) % 2 == 1
            decays = _decays(same_run & (is_late == (other <= token)), gates).to(tl.float16)
            decayed = keys * decays
            joined = _joined_at(level)
            overlaps += tl.where(joined, tl.dot(decayed, tl.trans(decayed)), 0.0)
            scores += tl.where(joined, tl.dot(queries * decays, tl.trans(decayed)), 0.0)
    return overlaps, scores


@triton.jit
def _per_head(
    inputs: KdaOperands, rows: HeadRows, tiles: tl.tensor, factors: tl.tensor, static: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The same for a factored summary."""
    token = tl.arange(0, CHUNK)
    q, q_factor = _factor(inputs.tokens.q, rows, 0, tiles, static.form.q_in, static)
    k, k_factor = _factor(inputs.tokens.k, rows, 1, tiles, static.form.k_in, static)
    g = _log2_decay(inputs, rows, tl.arange(0, 1), static)
    sums = tl.cumsum(tl.reshape(g, (CHUNK,)), 0)
    through = tl.exp2(sums)
    tl.store(factors + token, q_factor * through)
    tl.store(factors + CHUNK + token, k_factor * through)
    tl.store(factors + 2 * CHUNK + token, k_factor * tl.exp2(tl.min(sums) - sums))
    tl.store(factors + 3 * CHUNK + token, through)

    is_earlier = token[None, :] <= token[:, None]
    between = tl.where(is_earlier, tl.exp2(sums[:, None] - sums[None, :]), 0.0) * k_factor[None, :]
    overlaps = tl.dot(k, tl.trans(k)) * between * k_factor[:, None]
    return overlaps, tl.dot(q, tl.trans(k)) * between * q_factor[:, None]


@triton.jit
def _load_with_norm(
    array: tl.tensor, rows: HeadRows, which: tl.constexpr, static: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns all of q or k in float32, and what normalises each row."""
    x = load_head(array, rows, tl.arange(0, static.form.padded_keys), which, static).to(tl.float32)
    return x, inverse_norm(x, 1)


@triton.jit
def _factor(
    array: tl.tensor,
    rows: HeadRows,
    which: tl.constexpr,
    tiles: tl.tensor,
    first_tile: tl.constexpr,
    static: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores and returns q or k times a power of two, with what then normalises each row."""
    x, factor = _load_with_norm(array, rows, which, static)
    power = (factor.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    scaled = (x * power[:, None]).to(array.dtype.element_ty)
    _store(tiles, rows, first_tile, tl.arange(0, static.form.padded_keys), scaled, static)
    return scaled, factor / power


@triton.jit
def _log2_decay(
    inputs: KdaOperands, rows: HeadRows, channels: tl.tensor, static: tl.constexpr
) -> tl.tensor:
    """Returns `[64, channels]` log-decays in base 2, with 0 where there is no token."""
    size: tl.constexpr = 1 if static.form.factored else static.heads.k_dim
    exists = (channels < size)[None, :]
    own = rows.head * size + channels[None, :]
    a = tl.load(
        inputs.tokens.a + rows.tokens[:, None] * (static.heads.num_v_heads * size) + own,
        rows.live & exists,
        0,
    )
    bias = tl.load(inputs.parameters.dt_bias + own, exists, 0)
    rate = exp(tl.load(inputs.parameters.A_log + rows.head).to(tl.float32))
    g = log_decay(a.to(tl.float32) + bias.to(tl.float32), rate, static.options.activations)
    strongest: tl.constexpr = _STRONGEST_HEAD_GATE if static.form.factored else _STRONGEST_GATE
    return tl.where(rows.live, tl.maximum(g * LOG2E, strongest, tl.PropagateNan.ALL), 0.0)


@triton.jit
def _decays(summed: tl.tensor, gates: tl.tensor) -> tl.tensor:
    """Returns each token's decay over the tokens that `summed` picks."""
    return tl.exp2(tl.dot(tl.where(summed, _GATE_UNIT, 0.0).to(tl.float16), gates))


@triton.jit
def _joined_at(level: tl.tensor) -> tl.tensor:
    token = tl.arange(0, CHUNK)[:, None]
    other = tl.arange(0, CHUNK)[None, :]
    return ((token ^ other) >> level == 1) & (other < token)


@triton.jit
def _invert(overlaps: tl.tensor) -> tl.tensor:
    """Returns the inverse of the identity plus what lies below the diagonal."""
    is_diagonal = tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :]
    pairs = tl.where(_joined_at(0), -overlaps.to(tl.float32), 0.0)
    inverse = tl.where(is_diagonal, 1.0, pairs).to(tl.float16)
    for level in range(1, _LEVELS):
        across = tl.where(_joined_at(level), tl.dot(inverse, overlaps), 0.0).to(tl.float16)
        inverse -= tl.dot(across, inverse).to(tl.float16)
    return inverse


@triton.jit
def _store(
    tiles: tl.tensor,
    rows: HeadRows,
    first_tile: tl.constexpr,
    channels: tl.tensor,
    values: tl.tensor,
    static: tl.constexpr,
) -> None:
    to = in_tiles(tiles, rows, first_tile, channels, static)
    tl.store(to, values.to(tiles.dtype.element_ty), rows.live)
