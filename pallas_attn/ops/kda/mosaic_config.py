"""The limits and tuning rule of Mosaic's KDA decode. Gains are in kernel time, on an H100."""

import dataclasses

from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.parts.mosaic.config import HEAD_DIMS

_MOST_ELEMENTS = 64 * 128  # Of a tile: 64 registers for each thread.
_CTAS_PER_SM = 4  # So many of the largest tiles fit in an SM's registers.
_FEWEST_VALUES = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicKdaConfig:
    """`block_v` is the value channels of a CTA's tile. It changes no bit of the result."""

    block_v: int

    def __post_init__(self) -> None:
        if self.block_v not in (16, 32, 64, 128):
            raise ValueError(f"block_v must be 16, 32, 64 or 128, got {self.block_v}.")


def unsupported(options: KdaOptions) -> str | None:
    """Says why the kernel cannot take a call, or returns None."""
    heads = options.heads
    if heads.k_dim in HEAD_DIMS and heads.v_dim in HEAD_DIMS:
        return None
    return f"it needs K and V of 64, 128 or 256, not {heads.k_dim} and {heads.v_dim}"


def largest(options: KdaOptions) -> MosaicKdaConfig:
    """Returns the config with the fewest CTAs."""
    return MosaicKdaConfig(block_v=min(_MOST_ELEMENTS // options.heads.k_dim, options.heads.v_dim))


def choose(options: KdaOptions, operands: KdaOperands, _: object) -> MosaicKdaConfig:
    """Returns the largest tile that gives each SM two CTAs, or the smallest for many waves."""
    heads = options.heads
    block_v = largest(options).block_v
    per_sm = operands.num_requests * heads.num_v_heads * heads.v_dim / options.target.num_sms
    # Small tiles end the last wave sooner: by 0.4 to 1 us on 32 requests, against 64 channels. But
    # with 4 tokens to activate they lose 15%, and they would cut the rows of a "kv" pool.
    if per_sm > _CTAS_PER_SM * block_v and options.k_axis and operands.num_tokens == 1:
        return MosaicKdaConfig(block_v=_FEWEST_VALUES)
    while block_v > max(per_sm / 2, _FEWEST_VALUES):
        block_v //= 2
    return MosaicKdaConfig(block_v=block_v)
