"""`attention.masks` inside a Triton kernel."""

import triton
import triton.language as tl

from pallas_attn.attention import masks
from pallas_attn.attention.masks import Mask, Run
from pallas_attn.parts.triton.arithmetic import within
from pallas_attn.parts.triton.keys import Range

NO_KEY = tl.constexpr(masks.NO_KEY)
_WORD_BITS = tl.constexpr(masks.WORD_BITS)


@triton.jit
def visible_keys(
    kv_len: tl.tensor, q_len: tl.tensor, token: tl.tensor, window: tl.constexpr
) -> Range:
    """`masks.visible_keys`."""
    stop = tl.maximum(kv_len - (q_len - 1) + token, 0)
    return Range(stop * 0 if window is None else tl.maximum(stop - window, 0), stop)


@triton.jit
def both_sides(
    kv_len: tl.tensor, q_len: tl.tensor, token: tl.tensor, window: tl.constexpr
) -> Range:
    """`masks.both_sides`."""
    after_own = kv_len - (q_len - 1) + token
    stop = tl.minimum(after_own, kv_len - (window - 1)) + (window - 1)
    return Range(tl.maximum(after_own, window) - window, tl.maximum(stop, 0))


@triton.jit
def read_ranges(mask: Mask, tokens: tl.tensor, live: Range) -> Range:
    """Returns the live keys in some tokens' ranges. An empty one starts and stops at `NO_KEY`.

    Tokens are counted through all requests, and negative ones see nothing.
    """
    start = tl.maximum(tl.load(mask.start + tokens, tokens >= 0, 0), live.start)
    stop = tl.minimum(tl.load(mask.stop + tokens, tokens >= 0, 0), live.stop)
    return Range(tl.where(start < stop, start, NO_KEY), tl.where(start < stop, stop, NO_KEY))


@triton.jit
def find_run(ranges: Range, first: tl.tensor) -> Run:
    """`masks.find_run`."""
    is_left = ranges.start >= first
    least_start = tl.min(tl.where(is_left, ranges.start, NO_KEY + 1))
    least_stop = tl.min(tl.where(is_left, ranges.stop, NO_KEY + 1))
    stop = least_stop
    greatest_start = least_start
    following = least_start
    while following <= stop:
        joins = is_left & (ranges.start <= stop)
        following = tl.min(tl.where(ranges.start > stop, ranges.start, NO_KEY + 1))
        greatest_start = tl.max(tl.where(joins, ranges.start, 0))
        stop = tl.max(tl.where(joins, ranges.stop, 0))
    return Run(least_start, stop, greatest_start, least_stop, following)


@triton.jit
def holds(run: Run, ranges: Range) -> tl.tensor:
    """`Run.holds`."""
    return within(ranges.start, run.start, run.stop + 1)


@triton.jit
def is_marked(words: tl.tuple, index: tl.tensor, bit: tl.tensor) -> tl.tensor:
    """`masks.is_marked`, for entry `index` of the words."""
    shift = bit & (_WORD_BITS - 1)
    marked = (index + bit) * 0 != 0
    for i in tl.static_range(len(words)):
        marked |= (tl.load(words[i] + index) >> shift & 1 == 1) & (bit - shift == i * _WORD_BITS)
    return marked
