"""A chunk's rows in global memory, for the Triton kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from pallas_attn.ops.kda.chunked import plan, summary

CHUNK = tl.constexpr(plan.CHUNK)
SPAN = tl.constexpr(summary.SPAN)


class HeadRows(NamedTuple):
    """A chunk's rows of one value head."""

    head: Any
    tokens: Any  # int64 [64]: the rows of the inputs and the output.
    scratch: Any  # The same for the summary's tiles.
    live: Any  # [64, 1]: whether a row exists.


@triton.jit
def find_rows(head: tl.tensor, first: tl.tensor, length: tl.tensor, origin: tl.tensor) -> HeadRows:
    """Returns up to 64 rows from `first` on."""
    index = tl.arange(0, CHUNK)
    rows = first + index
    return HeadRows(head, rows.to(tl.int64), rows - origin, index[:, None] < length)


@triton.jit
def load_head(
    array: tl.tensor, rows: HeadRows, channels: tl.tensor, which: tl.constexpr, static: tl.constexpr
) -> tl.tensor:
    """Loads channels of q, k or v, with zeros where there are none."""
    size: tl.constexpr = static.heads.v_dim if which == 2 else static.heads.k_dim
    head = rows.head if which == 2 else rows.head // static.heads.group
    first = rows.tokens * static.widths[which] + static.options.first_columns[which] + head * size
    return tl.load(
        array + first[:, None] + channels[None, :], rows.live & (channels < size)[None, :], 0
    )


@triton.jit
def in_tiles(
    tiles: tl.tensor,
    rows: HeadRows,
    first_tile: tl.constexpr,
    channels: tl.tensor,
    static: tl.constexpr,
) -> tl.tensor:
    """Returns the addresses of a part of the summary."""
    own = tiles + (rows.head * static.form.num_tiles + first_tile) * (static.scratch_rows * SPAN)
    columns = channels // SPAN * (static.scratch_rows * SPAN) + channels % SPAN
    return own + rows.scratch[:, None] * SPAN + columns[None, :]


@triton.jit
def store_output(
    out: tl.tensor, rows: HeadRows, channels: tl.tensor, values: tl.tensor, static: tl.constexpr
) -> None:
    """Stores value channels of the output."""
    heads: tl.constexpr = static.heads
    first = (rows.tokens * heads.num_v_heads + rows.head) * heads.v_dim
    exists = rows.live & (channels < heads.v_dim)[None, :]
    tl.store(out + first[:, None] + channels[None, :], values.to(out.dtype.element_ty), exists)
