"""The Triton kernel that takes each request's state through its chunks, and writes the output.

Grid: a CTA for each request, value head and block of value channels.

Timeline: the state stays in registers as `[value channels, K]`, and chunks load ahead of their use.
"""

import triton
import triton.language as tl

from pallas_attn.ops.kda.chunked.triton_rows import (
    CHUNK,
    HeadRows,
    find_rows,
    in_tiles,
    load_head,
    store_output,
)
from pallas_attn.ops.kda.triton_rule import head_in, whole_scale
from pallas_attn.parts.triton.arithmetic import find_layer


@triton.jit
def kda_scan(inputs: tl.tuple, outputs: tl.tuple, static: tl.constexpr) -> None:
    """The kernel."""
    operands, requests, summaries = inputs
    out, pool = outputs
    heads: tl.constexpr = static.heads
    form: tl.constexpr = static.form
    rest = tl.program_id(0) // static.tiles
    head = rest % heads.num_v_heads
    request = rest // heads.num_v_heads
    destination = tl.load(requests.destination + request)
    if destination >= 0:
        part = tl.program_id(0) % static.tiles
        values = part * static.config.block_v + tl.arange(0, static.config.block_v)
        keys = tl.arange(0, form.padded_keys)
        tokens = tl.arange(0, CHUNK)
        if static.options.k_axis:
            offsets = values[:, None] * heads.k_dim + keys[None, :]
        else:
            offsets = values[:, None] + keys[None, :] * heads.v_dim
        exists = (values < heads.v_dim)[:, None] & (keys < heads.k_dim)[None, :]
        layer, _ = find_layer(requests.layer, static.pool_shape[0])
        first_slot = layer * static.pool_shape[-4]
        source = tl.load(requests.source + request)
        before = head_in(pool, first_slot + source, head, static) + offsets
        state = tl.load(before, exists & (source >= 0), 0).to(tl.float32)

        scale = whole_scale(operands.parameters, static.options.activations)
        origin = tl.load(requests.origin)
        first_row = tl.load(requests.first_row + request)
        length = tl.load(requests.length + request)
        first_chunk = tl.load(requests.first_chunk + request).to(tl.int64)
        dtype: tl.constexpr = out.dtype.element_ty
        tiles = summaries.tiles
        for i in tl.range(0, tl.cdiv(length, CHUNK), num_stages=static.config.num_stages):
            rows = find_rows(head, first_row + i * CHUNK, length - i * CHUNK, origin)
            chunk = (first_chunk + i) * heads.num_v_heads + head
            factors = summaries.factors + chunk * form.num_factors
            if form.factored:
                decay = tl.load(factors + 4 * CHUNK - 1)
            else:
                decay = tl.load(factors + keys)[None, :]
            v = tl.trans(load_head(operands.tokens.v, rows, values, 2, static))

            narrow = state.to(dtype)
            known = tl.dot(narrow, tl.trans(_load(tiles, rows, form.k_in, keys, static)))
            recalled = tl.dot(narrow, tl.trans(_load(tiles, rows, form.q_in, keys, static)))
            residual = (v.to(tl.float32) - _times_factors(known, factors, 1, form)).to(dtype)
            inverse = _load(tiles, rows, form.inverse, tokens, static)
            corrections = tl.dot(residual, tl.trans(inverse))
            written = _times_factors(corrections, factors, 2, form).to(dtype)
            state = tl.dot(written, _load(tiles, rows, form.k_out, keys, static), state * decay)
            scores = _load(tiles, rows, form.scores, tokens, static)
            recalled = _times_factors(recalled, factors, 0, form)
            result = tl.dot(corrections.to(dtype), tl.trans(scores), recalled) * scale
            store_output(out, rows, values, tl.trans(result), static)

        after = head_in(pool, first_slot + destination, head, static) + offsets
        tl.store(after, state.to(pool.dtype.element_ty), exists)


@triton.jit
def _times_factors(
    x: tl.tensor, factors: tl.tensor, number: tl.constexpr, form: tl.constexpr
) -> tl.tensor:
    """Scales each token's column, if the summary is factored."""
    if form.factored:
        x *= tl.load(factors + number * CHUNK + tl.arange(0, CHUNK))[None, :]
    return x


@triton.jit
def _load(
    tiles: tl.tensor,
    rows: HeadRows,
    first_tile: tl.constexpr,
    channels: tl.tensor,
    static: tl.constexpr,
) -> tl.tensor:
    return tl.load(in_tiles(tiles, rows, first_tile, channels, static), rows.live, 0)
