"""The main loop: the online softmax of a block of query rows over a range of keys.

Its formulas are those of `parts.mosaic.consumer`.
"""

import triton
import triton.language as tl

from pallas_attn.attention import softmax
from pallas_attn.attention.call import Operands
from pallas_attn.attention.masks import Drafts
from pallas_attn.attention.softmax import State
from pallas_attn.core import checks, series
from pallas_attn.parts.triton import keys, masks
from pallas_attn.parts.triton.arithmetic import INF, LOG2E, nan_where, polynomial, within
from pallas_attn.parts.triton.epilogue import NO_LOGIT, row_pointers
from pallas_attn.parts.triton.keys import KeyAddresses, Range, Source

_BOOST = tl.constexpr(softmax.FLOAT16_BOOST)
_TANH_SERIES = tl.constexpr(series.TANH)
_TINY = tl.constexpr(checks.FLOAT32_TINY)
_LARGE_CAP = tl.constexpr(softmax.LARGE_CAP)
_LARGE_CAP_UNIT = tl.constexpr(softmax.LARGE_CAP_UNIT)
_LEAST_UNIT = tl.constexpr(softmax.LEAST_UNIT)


@triton.jit
def attend(
    call: Operands,
    source: Source,
    rows: tl.tensor,
    span: Range,
    visible: Range,
    unmasked: Range,
    bad_page: tl.tensor,
    static: tl.constexpr,
) -> State:
    """Returns the state of the given rows of q, of which the negative ones do not exist.

    `span` holds all keys that any row sees, `visible` the range of each row, and `unmasked` some
    that all rows see. Any tree is read here. The state is NaN after a `bad_page`, given or found.
    """
    block_kv: tl.constexpr = static.config.block_kv
    dtype: tl.constexpr = tl.dtype(static.dtype)
    boost: tl.constexpr = 2.0**_BOOST if dtype == tl.float16 else 1.0
    q, q_rotary, scale = load_queries(call, source, rows, static)
    # With no cap the scale, which is positive, waits until the maximum has been subtracted.
    pending = scale if static.options.soft_cap is None else tl.full(rows.shape, 1, tl.float32)
    gain = pending * LOG2E

    acc = tl.zeros((static.config.block_q, static.v.block), tl.float32)
    row_max = tl.full(rows.shape, NO_LOGIT, tl.float32)
    row_sum = tl.zeros(rows.shape, tl.float32)
    compensation = tl.zeros(rows.shape, tl.float32)  # Kahan's, for `row_sum`.
    unit = tl.full(rows.shape, 1, tl.float32)  # `acc` counts in multiples of this.
    stop = tl.where(span.start < span.stop, tl.cdiv(span.stop, block_kv), 0)
    for step in tl.range(span.start // block_kv, stop, num_stages=static.num_stages):
        origin = step * block_kv
        tile = keys.find(call, source, origin, span, static)
        if static.has_tree:
            tile = _without_unseen(call.mask.drafts, source, tile)
        k = keys.load(call.cache.k, source, tile, span, static.k, static)
        logits = tl.dot(q, tl.trans(k), input_precision="ieee")
        if static.rotary is not None:
            k_rotary = keys.load(call.cache.k, source, tile, span, static.rotary, static)
            logits = tl.dot(q_rotary, tl.trans(k_rotary), logits, input_precision="ieee")
        if static.k.scale_rank == 3:
            logits *= keys.token_scales(call.cache.k_scale, source, tile, static)
        if static.options.soft_cap is not None:
            logits = _cap_logits(logits * scale[:, None], static.options.soft_cap)
        if static.selected > 0:
            logits = tl.where(tile.live[None, :], logits, -INF)
        elif (origin < unmasked.start) | (origin + block_kv > unmasked.stop):
            seen = _seen(origin, visible, block_kv)
            if static.has_tree:
                seen &= ~_hidden(call.mask.drafts, source, rows, tile, static)
            logits = tl.where(seen, logits, -INF)

        new_max = tl.maximum(row_max, tl.max(logits, axis=1))
        p = tl.exp2((logits - new_max[:, None]) * gain[:, None])
        rescale = tl.exp2((row_max - new_max) * gain)
        before = row_sum * rescale
        dropped = compensation * rescale
        added = tl.sum(p, axis=1)
        row_sum, compensation = _kahan_add(before, dropped, added)
        if static.options.invariant:  # A tile that a row does not see must change nothing.
            row_sum = tl.where(added == 0, before, row_sum)
            compensation = tl.where(added == 0, dropped, compensation)
        row_max = new_max

        if static.v.scale_rank == 3:
            # P times V's scales stays within float16 if it counts in each row's largest so far.
            # A power of two would be quicker, but then float16 would round that largest one too.
            p *= keys.token_scales(call.cache.v_scale, source, tile, static)
            old_unit = tl.where(before == 0, 0.0, unit * rescale)
            unit = tl.maximum(tl.maximum(old_unit, tl.max(p, axis=1)), _LEAST_UNIT)
            p *= (1 / unit * boost)[:, None]
            rescale = old_unit / unit
        elif dtype == tl.float16:
            p *= boost
        if static.spec.is_latent:
            v = k
        else:
            pool = call.cache.k if call.cache.v is None else call.cache.v
            v = keys.load(pool, source, tile, span, static.v, static)
        if dtype == tl.float32:  # One chain of sums over all keys would drift.
            acc = tl.fma(acc, rescale[:, None], tl.dot(p, v, input_precision="ieee"))
        else:
            acc = tl.dot(p.to(dtype), v, acc * rescale[:, None])

    unit *= keys.head_scale(call.cache.v_scale, source, static.v, static) * (1 / boost)
    row_max = tl.where(row_max == NO_LOGIT, row_max, row_max * pending)
    bad_page |= keys.any_bad_page(call, source, span, static)
    acc = keys.regroup(acc * unit[:, None], static, undo=True)
    return State(acc, row_max, nan_where(bad_page, row_sum))


@triton.jit
def _kahan_add(
    total: tl.tensor, compensation: tl.tensor, x: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`softmax.kahan_add`."""
    addend = compensation + x
    new_total = total + addend
    return new_total, addend - (new_total - total)


@triton.jit
def load_queries(
    call: Operands, source: Source, rows: tl.tensor, static: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the queries for the matmuls, and the positive scale that each row's scores need.

    They come in the two parts of a latent's key. With no rotary part, the second repeats the first.
    """
    q = _load_channels(call.q, rows, 0, static.k, static)
    q_rotary = q
    if static.rotary is not None:
        q_rotary = _load_channels(call.q, rows, static.k.channels, static.rotary, static)
    scale = keys.head_scale(call.cache.k_scale, source, static.k, static) * static.options.scale
    if call.scale is not None:
        scale *= tl.load(call.scale)
    sign = tl.where(scale > 0, 1.0, tl.where(scale < 0, -1.0, scale * 0))
    scales = tl.zeros(rows.shape, tl.float32) + tl.abs(scale)
    wide = q.to(tl.float32) * sign
    wide_rotary = q_rotary.to(tl.float32) * sign
    if q.dtype == tl.bfloat16 and static.dtype == "fp16":
        # A power of two brings each row into float16's range, as in Mosaic's `stage_queries`.
        largest = tl.max(tl.abs(wide), axis=1)
        if static.rotary is not None:
            largest = tl.maximum(largest, tl.max(tl.abs(wide_rotary), axis=1))
        exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23) - _BOOST, 1)
        scales *= (exponent << 23).to(tl.float32, bitcast=True)
        inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        wide *= inverse
        wide_rotary *= inverse
    dtype: tl.constexpr = tl.dtype(static.dtype)
    q = keys.regroup(wide.to(dtype), static)
    return q, keys.regroup(wide_rotary.to(dtype), static), tl.maximum(scales, _TINY)


@triton.jit
def _load_channels(
    q: tl.tensor, rows: tl.tensor, first: tl.constexpr, pool: tl.constexpr, static: tl.constexpr
) -> tl.tensor:
    """Loads the channels of q from `first` on that meet those of `pool`."""
    channels = tl.arange(0, pool.block)
    pointers, mask = row_pointers(q, rows, first + channels, static.spec.head_dim)
    if first + pool.channels < static.spec.head_dim:
        mask &= channels < pool.channels
    return tl.load(pointers, mask, 0)


@triton.jit
def _seen(origin: tl.tensor, visible: Range, block_kv: tl.constexpr) -> tl.tensor:
    """Says which keys of the tile at `origin` each row sees.

    In an NVIDIA matmul's result, only bits 1 and 2 of a key's offset depend on the thread. With
    those moved to the bounds, the rest are constants, which take no registers.
    """
    offsets = tl.arange(0, block_kv)[None, :]
    thread_offset = offsets & 0b110
    start = visible.start[:, None] - origin
    stop = visible.stop[:, None] - origin
    return within(offsets - thread_offset, start - thread_offset, stop - thread_offset)


@triton.jit
def _hidden(
    drafts: Drafts, source: Source, rows: tl.tensor, tile: KeyAddresses, static: tl.constexpr
) -> tl.tensor:
    """Says which keys of a tile are drafts that each row does not see."""
    tokens = (tl.maximum(rows, 0) // static.num_q_heads).to(tl.int32)
    bits = tile.keys - tl.load(drafts.first + source.request)
    return masks.is_marked(drafts.hidden, tokens[:, None], bits[None, :])


@triton.jit
def _without_unseen(drafts: Drafts, source: Source, tile: KeyAddresses) -> KeyAddresses:
    bits = tile.keys - tl.load(drafts.first + source.request)
    live = tile.live & ~masks.is_marked(drafts.unseen, source.request, bits)
    return KeyAddresses(tile.keys, tile.page, tile.first, tile.token, live)


@triton.jit
def _cap_logits(logits: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    """`softmax.cap_logits`."""
    if cap <= _LARGE_CAP:
        capped = _cap(logits, cap)
    else:
        capped = _cap(logits * (1 / _LARGE_CAP_UNIT), cap / _LARGE_CAP_UNIT) * _LARGE_CAP_UNIT
    return capped


@triton.jit
def _cap(logits: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    """Caps logits. The closed form cancels near 0, so a series serves there."""
    closed = cap - 2 * cap / (tl.exp2(logits * (2 * LOG2E / cap)) + 1)
    ratio = logits * (1 / cap)
    square = ratio * ratio
    return tl.where(square < 0.25, logits * polynomial(square, _TANH_SERIES), closed)
