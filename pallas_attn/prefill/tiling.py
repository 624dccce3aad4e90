"""How prefill maps onto a GPU: tile sizes, warpgroups and their registers."""

from typing import NamedTuple

from pallas_attn import checks
from pallas_attn.call import Operands, Options
from pallas_attn.masks import ceil_div, max_live_keys
from pallas_attn.prefill.requests import Batch, Lengths
from pallas_attn.prefill.schedule import MIN_PIECE, Schedule

ROWS = 64  # For each attender: WGMMA fixes the rows of a matmul.


class Tiling(NamedTuple):
    """A block's shape. It affects speed and rounding only.

    Attributes:
      attenders: The warpgroups that attend. They share each tile of keys.
      block_kv: The keys in a tile.
      depth: The tiles of K, and of V, that shared memory holds.
      registers: For a thread of an attender, the loader and the widener, if there is one.
    """

    attenders: int
    block_kv: int
    depth: int
    registers: tuple[int, ...]


# By head size. An attender holds 64 rows of output, scores and weights at once.
_WIDE = {
    64: Tiling(3, 128, 4, (160, 32)),
    128: Tiling(2, 128, 3, (224, 56)),
    256: Tiling(2, 64, 2, (232, 40)),
}
_CAPPED_64 = Tiling(2, 128, 4, (224, 56))  # A cap needs more registers than three attenders have.
_FP8 = {
    64: Tiling(2, 128, 2, (192, 56, 72)),
    128: Tiling(2, 64, 2, (192, 56, 72)),
    256: Tiling(1, 64, 1, (256, 80, 168)),
}


def choose(options: Options) -> Tiling:
    """Returns the tiling of a call."""
    import os
    if t := os.environ.get(f"T{options.spec.head_dim}"):
        return Tiling(*eval(t))
    if options.spec.dtype == checks.FP8:
        return _FP8[options.spec.head_dim]
    if options.spec.head_dim == 64 and options.soft_cap is not None:
        return _CAPPED_64
    return _WIDE[options.spec.head_dim]


def schedule(options: Options, batch: Batch, operands: Operands, lengths: Lengths) -> Schedule:
    """Returns the schedule of a call."""
    tiling, num_kv_heads = choose(options), options.spec.num_kv_heads
    num_tokens, num_q_heads, _ = operands.q.shape
    group, block_q = num_q_heads // num_kv_heads, tiling.attenders * ROWS
    most_keys = max_live_keys(batch.max_kv_len, block_q, batch.window)
    # Whole causal sequences have items of every length, which even the workers out unsplit.
    own_keys = lengths.kv_lens is None and lengths.cu_kv_lens is None
    triangles = batch.causal and own_keys and batch.max_q_len == batch.max_kv_len
    may_split = not triangles and ceil_div(most_keys, tiling.block_kv) >= 2 * MIN_PIECE
    most_items = (num_tokens * group // block_q + batch.size) * num_kv_heads
    workers = options.target.num_cores if may_split else min(options.target.num_cores, most_items)
    return Schedule(batch, num_kv_heads, group, block_q, tiling.block_kv, workers, may_split)
