"""Finding a tile's keys, and loading them by strides from any layout.

Contiguous, paged and selected keys differ only in `find`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pallas_attn.attention.call import Operands
from pallas_attn.cache import ds_mla
from pallas_attn.parts.triton.arithmetic import clip, find_layer, within

_CHECKED_AT_ONCE = tl.constexpr(256)
_GROUP = tl.constexpr(ds_mla.GROUP)
_NUM_GROUPS = tl.constexpr(ds_mla.NUM_GROUPS)
_SCALES_BYTE = tl.constexpr(ds_mla.SCALES_BYTE)


class Range(NamedTuple):
    """Keys `[start, stop)`."""

    start: Any
    stop: Any


class Source(NamedTuple):
    """One KV head of one request."""

    request: Any  # Its row of the page table, or else the index of its key 0.
    row: Any  # Its row of the selection.
    head: Any
    layer: Any
    sound: Any  # Whether the layer exists.


class KeyAddresses(NamedTuple):
    """Where each of a tile's keys lies."""

    keys: Any
    page: Any  # Always in the pool. It is one number if all keys share it.
    first: Any  # The token of the page that `token` counts from.
    token: Any
    live: Any  # Nothing that the other keys hold may reach a result.


@triton.jit
def open_source(
    call: Operands, request: tl.tensor, head: tl.tensor, static: tl.constexpr
) -> Source:
    """With a selection, `request` is a row of it."""
    row = request.to(tl.int64)
    if static.selected > 0:
        if call.selection.request_ids is not None:
            request = tl.load(call.selection.request_ids + row)
        if static.selects_by_head:
            row = row * static.spec.num_kv_heads + head
    layer, sound = find_layer(call.layer, static.spec.num_layers)
    return Source(request.to(tl.int64), row, head.to(tl.int64), layer, sound)


@triton.jit
def find(
    call: Operands, source: Source, origin: tl.tensor, span: Range, static: tl.constexpr
) -> KeyAddresses:
    """Looks up the tile that starts at key `origin`. Only keys in `span` can be live."""
    page_size: tl.constexpr = static.spec.page_size
    in_tile = tl.arange(0, static.config.block_kv)
    keys = origin + in_tile
    first = 0
    live = within(keys, span.start, span.stop)
    if call.page_table is None:
        page = 0
        token = source.request + keys
    else:
        table = call.page_table + source.request * static.table_shape[1]
        if static.selected > 0:
            indices = call.selection.indices + source.row * static.selected
            position = tl.load(indices + keys, live, -1)
            known = within(source.request, 0, static.table_shape[0])
            in_table = known & within(position, 0, static.capacity)
            page = tl.load(table + position // page_size, in_table, -1)
            token = (tl.maximum(position, 0) % page_size).to(tl.int64)
            live = within(page, 0, static.spec.num_pages)
        elif page_size % static.config.block_kv == 0:
            # Only two scalars change from tile to tile, which saves registers.
            page = tl.load(table + origin // page_size)
            first = origin % page_size
            token = in_tile
        else:
            column = keys // page_size
            page = tl.load(table + column, column < static.table_shape[1], 0)
            token = (keys % page_size).to(tl.int64)
    page = clip(page, 0, static.spec.num_pages - 1)
    return KeyAddresses(keys, page.to(tl.int64), tl.cast(first, tl.int64), token, live)


@triton.jit
def any_bad_page(call: Operands, source: Source, span: Range, static: tl.constexpr) -> tl.tensor:
    """Says whether the layer is bad, or a page that `span` needs."""
    bad_page = ~source.sound & (span.start < span.stop)
    if call.page_table is not None and static.selected == 0:
        table = call.page_table + source.request * static.table_shape[1]
        stop = tl.where(span.start < span.stop, (span.stop - 1) // static.spec.page_size + 1, 0)
        for first in tl.range(
            span.start // static.spec.page_size, stop, _CHECKED_AT_ONCE, num_stages=1
        ):
            columns = first + tl.arange(0, _CHECKED_AT_ONCE)
            pages = tl.load(table + columns, columns < stop, 0)
            bad_page |= tl.min(within(pages, 0, static.spec.num_pages).to(tl.int32)) == 0
    return bad_page


@triton.jit
def load(
    pointer: tl.tensor,
    source: Source,
    tile: KeyAddresses,
    span: Range,
    pool: tl.constexpr,
    static: tl.constexpr,
) -> tl.tensor:
    """Returns a tile's stored keys or values as a matmul takes them, with zeros for dead ones."""
    strides: tl.constexpr = pool.strides
    channels = tl.arange(0, pool.block)
    pointer += strides.first + source.layer * strides.layer + source.head * strides.head
    rows = offsets(tile.token, strides.token)
    if len(tile.page.shape) == 0:
        runs = tile.first // pool.run  # Counted so, the compiler sees that they stay aligned.
        pointer += tile.page * strides.page + runs * offsets(pool.run, strides.token)
    else:
        rows += tile.page * strides.page
    wanted = tile.live
    if pool.run > 1:  # A mask that cut through a run would make every load narrow.
        rows = tl.max_contiguous(tl.multiple_of(rows, pool.run), pool.run)
        first = tile.keys // pool.run * pool.run
        wanted = within(first, span.start - (pool.run - 1), span.stop)
    mask = wanted[:, None]
    if pool.channels < pool.block:
        mask = mask & (channels < pool.channels)[None, :]
    if static.spec.is_ds_mla:
        stored = _load_ds_mla((pointer + rows)[:, None], mask, pool, static)
    else:
        pointers = pointer + (rows[:, None] + offsets(channels, strides.channel)[None, :])
        stored = tl.load(pointers, mask, 0)
    if stored.dtype == tl.uint8:
        stored = _dequantize(stored, static)
    if pool.run > 1:
        stored = tl.where(tile.live[:, None], stored, 0)
    return regroup(stored.to(tl.dtype(static.dtype)), static)


@triton.jit
def _load_ds_mla(
    rows: tl.tensor, mask: tl.tensor, pool: tl.constexpr, static: tl.constexpr
) -> tl.tensor:
    """Returns the scaled latents, or the rotary keys, that start at a column of addresses."""
    channels = tl.arange(0, pool.block)[None, :]
    if pool.strides.first > 0:
        values = tl.load(field(rows, tl.bfloat16) + channels, mask, 0).to(tl.float32)
    else:
        groups = tl.arange(0, _NUM_GROUPS)[None, :]
        scales = tl.load(field(rows + _SCALES_BYTE, tl.float32) + groups, mask, 0)
        scales = tl.broadcast_to(scales[:, :, None], (rows.shape[0], _NUM_GROUPS, _GROUP))
        values = _dequantize(tl.load(rows + channels, mask, 0), static).to(tl.float32)
        values *= tl.reshape(scales, values.shape)
    return values


@triton.jit
def field(pointers: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns a column of addresses in a pool of bytes, as those of another dtype."""
    return tl.multiple_of(pointers.to(tl.pointer_type(dtype)), (16, 16))


@triton.jit
def regroup(x: tl.tensor, static: tl.constexpr, undo: tl.constexpr = False) -> tl.tensor:
    """Puts a matrix's channels in the order that the matmuls take them in.

    Each thread converts 16 bytes, and stores the channels to shared memory in two halves. With all
    first halves before all second ones, neighbouring threads write to different banks.
    """
    if static.regroups:
        rows: tl.constexpr = x.shape[0]
        groups: tl.constexpr = x.shape[1] // 16
        x = tl.reshape(x, (rows, 2, groups, 8)) if undo else tl.reshape(x, (rows, groups, 2, 8))
        x = tl.reshape(tl.permute(x, (0, 2, 1, 3)), (rows, groups * 16))
    return x


@triton.jit
def offsets(index: tl.tensor, stride: tl.constexpr) -> tl.tensor:
    """Returns how many elements along its axis each index lies."""
    if stride.vector == 1:
        along = index * stride.outer
    else:
        along = index // stride.vector * stride.outer + index % stride.vector
    return along


@triton.jit
def _dequantize(stored: tl.tensor, static: tl.constexpr) -> tl.tensor:
    """Turns the bytes of quantised numbers into float16, exactly."""
    if static.stored_dtype == "int8":  # As in `parts.mosaic.dequantize`.
        wide = (stored.to(tl.uint16) ^ 0x6480).to(tl.uint16).to(tl.float16, bitcast=True) - 1152
    elif static.stored_dtype == "float8_e5m2":  # It is the upper half of a float16.
        wide = (stored.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    elif static.options.target.converts_fp8:
        wide = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # With sign and mantissa in place, the exponent is 8 too low. That holds for subnormals too.
        bits = stored.to(tl.uint16)
        magnitude = (bits & 0x7F) << 7
        magnitude = tl.where(magnitude == 0x3F80, 0x7E00, magnitude)  # NaN stays NaN.
        wide = ((bits & 0x80) << 8 | magnitude).to(tl.uint16).to(tl.float16, bitcast=True) * 256
    return wide


@triton.jit
def first_scale(source: Source, page: tl.tensor, static: tl.constexpr) -> tl.tensor:
    """Returns the place of a page's first per-token scale."""
    page = source.layer * static.spec.num_pages + page
    head = page * static.spec.num_kv_heads + source.head
    return head * static.spec.page_size


@triton.jit
def token_scales(
    pointer: tl.tensor, source: Source, tile: KeyAddresses, static: tl.constexpr
) -> tl.tensor:
    """Returns a tile's per-token scales as a row. Those of dead keys are 0."""
    pointers = pointer + (first_scale(source, tile.page, static) + tile.first) + tile.token
    if static.doubles_scales:
        twice = tl.load(pointers + tl.zeros((2, 1), tl.int32), tile.live[None, :], 0)
        scales, _ = tl.split(tl.trans(twice))
    else:
        scales = tl.load(pointers, tile.live, 0)
    return scales[None, :]


@triton.jit
def head_scale(
    pointer: tl.tensor, source: Source, pool: tl.constexpr, static: tl.constexpr
) -> tl.tensor:
    """Returns the scale that all of a head's tokens share."""
    if pool.scale_rank == 0:
        scale = tl.load(pointer + (source.layer if pool.scale_layers else 0))
    elif pool.scale_rank == 1:
        scale = tl.load(pointer + source.layer * static.spec.num_kv_heads + source.head)
    else:
        scale = 1.0
    return scale
