"""The limits and tuning rule of Mosaic's selection."""

import dataclasses

import jax.numpy as jnp

from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.select import rounds
from pallas_attn.ops.select.call import SelectOperands, SelectOptions, operand_dtype
from pallas_attn.parts.mosaic.config import HEAD_DIMS, pool_too_large

PANEL = 64  # The (row, head) pairs of one WGMMA.

_MOST_QUERY_BYTES = 2**16  # Of a worker.
_MOST_PANELS = 4
_MOST_BLOCK_ROWS = 8
_HELD_RANKS = 2**15  # A CTA of the top-k has registers for so many.
_LEAST_PART = 2**14  # On 131072 tokens, parts of twice that take 2 us more.

# Calling keys into L2 gains 7% on 128 rows of 32768 tokens, and loses 0.5 us on up to 16.
_WORTH_A_PREFETCH = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicSelectConfig:
    """The shapes of the two kernels. They affect speed only.

    Attributes:
      block_kv: The keys that a warpgroup scores at once.
      block_rows: The neighbouring rows that can share them.
      num_workers: The warpgroups that score on each SM.
      prefetch: Whether one more tile of keys is called into L2.
      num_warpgroups: Those of a CTA of the top-k.
      held_steps: The steps of that CTA whose ranks stay in registers.
      num_parts: The CTAs that share a long row's top-k. A second launch joins their results.
      least_part: The fewest tokens that are worth a part.
    """

    block_kv: int
    block_rows: int
    num_workers: int
    prefetch: bool
    num_warpgroups: int
    held_steps: int
    num_parts: int
    least_part: int = _LEAST_PART


def padded_heads(num_heads: int) -> int:
    """Returns the columns that one row takes of a panel."""
    return ceil_div(num_heads, 8) * 8


def unsupported(options: SelectOptions, operands: SelectOperands) -> str | None:
    """Says why the kernels cannot take a call, or returns None."""
    spec = options.spec
    q = operands.indexer.q
    if operand_dtype(spec, q.dtype) == jnp.float32:
        return (
            "it needs FP8, or one 16-bit dtype, for q and the keys, not "
            f"{q.dtype.name} and {spec.dtype.name}"
        )
    if spec.head_dim not in HEAD_DIMS:
        return f"it needs a head size of 64, 128 or 256, not {spec.head_dim}"
    if q.shape[1] > PANEL:
        return f"it takes at most {PANEL} heads, not {q.shape[1]}"
    return pool_too_large(spec) or rounds.unsupported(options)


def choose(options: SelectOptions, operands: SelectOperands) -> MosaicSelectConfig:
    """Returns the config of a call. The interpreter gets smaller CTAs, since it is slow."""
    spec = options.spec
    size, num_heads, width = operands.indexer.q.shape
    size = rounds.rows_per_round(options, size)
    block_rows = 1
    if operands.request_ids is not None:
        panels = min(_MOST_QUERY_BYTES // (PANEL * width * 2), _MOST_PANELS)
        block_rows = min(panels * (PANEL // padded_heads(num_heads)), _MOST_BLOCK_ROWS, size)
    key_bytes = width * spec.dtype.itemsize
    # The more registers a worker needs, the fewer fit.
    num_workers = 2 if width == 256 else 3 if block_rows > 1 or key_bytes > 128 else 4
    num_parts = 1
    if options.capacity > _HELD_RANKS:
        most_parts = min(options.capacity // _LEAST_PART, _HELD_RANKS // options.top_k)
        num_parts = max(min(options.target.num_sms // size, most_parts), 1)
    held_ranks = min(rounds.padded_capacity(options), _LEAST_PART if num_parts > 1 else _HELD_RANKS)
    is_small = options.target.interpret
    return MosaicSelectConfig(
        block_kv=64,
        block_rows=block_rows,
        num_workers=1 if is_small else num_workers,
        prefetch=size * options.capacity >= _WORTH_A_PREFETCH,
        num_warpgroups=2 if is_small else 4,
        held_steps=1 if is_small else held_ranks // rounds.RANKS_AT_ONCE,
        num_parts=num_parts,
    )
