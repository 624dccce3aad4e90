"""The limits and tuning rule of Triton's selection. Nothing here needs Triton to be installed."""

import dataclasses

from pallas_attn.core.integers import padded
from pallas_attn.ops.select import rounds
from pallas_attn.ops.select.call import SelectOperands, SelectOptions, operand_dtype
from pallas_attn.parts.triton.config import TritonAttentionConfig

_MOST_HEADS = 64
_MOST_COLUMNS = 128  # The (row, head) pairs of a matmul.
_TILE_BYTES = 2**14  # Of converted keys. The queries take up to twice that, which fits any card.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TritonSelectConfig:
    """The shapes of the two kernels. They affect speed only.

    Attributes:
      scores: That of the first. Its `block_q` counts the padded heads of `block_rows` rows.
      block_rows: The neighbouring rows that can share a tile of keys.
      block_ranks: The ranks that a CTA of the top-k takes at once.
      num_warps: The warps of that CTA.
    """

    scores: TritonAttentionConfig
    block_rows: int
    block_ranks: int = rounds.RANKS_AT_ONCE
    num_warps: int = 16


def _key_bytes(options: SelectOptions, operands: SelectOperands) -> int:
    dtype = operand_dtype(options.spec, operands.indexer.q.dtype)
    return padded(options.spec.head_dim) * dtype.itemsize


def unsupported(options: SelectOptions, operands: SelectOperands) -> str | None:
    """Says why the kernels cannot take a call, or returns None."""
    _, num_heads, width = operands.indexer.q.shape
    if num_heads > _MOST_HEADS:
        return f"it takes at most {_MOST_HEADS} heads, not {num_heads}"
    if _key_bytes(options, operands) * padded(num_heads) > 2 * _TILE_BYTES:
        return f"it has no room for {num_heads} heads of size {width} in these dtypes"
    return rounds.unsupported(options)


def choose(options: SelectOptions, operands: SelectOperands) -> TritonSelectConfig:
    """Returns the config of a call."""
    key_bytes = _key_bytes(options, operands)
    heads = padded(operands.indexer.q.shape[1])
    columns = heads
    if operands.request_ids is not None:
        columns = min(2 * _TILE_BYTES // key_bytes, _MOST_COLUMNS, 4 * heads)
    scores = TritonAttentionConfig(
        block_q=columns,
        block_kv=min(max(_TILE_BYTES // key_bytes, 16), 64),
        num_warps=4,
        ctas_per_sm=4 if columns <= 64 else 3,
        prefetch=1,
    )
    return TritonSelectConfig(scores=scores, block_rows=columns // heads)
