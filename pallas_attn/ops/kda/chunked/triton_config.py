"""The limits and tuning rule of Triton's KDA prefill. Gains are in kernel time, on an H100."""

import dataclasses

import jax

from pallas_attn.ops.kda import triton_config as decode_config
from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.ops.kda.chunked import config
from pallas_attn.ops.kda.chunked.config import ChunkedConfig
from pallas_attn.ops.kda.chunked.summary import SummaryFormat


@dataclasses.dataclass(frozen=True, kw_only=True)
class TritonChunkedConfig(ChunkedConfig):
    """The shapes of both kernels' CTAs.

    Attributes:
      block_k: The key channels that are summarised at once.
      block_v: The value channels of a scan's CTA.
      num_stages: The chunks that such a CTA loads ahead, and its own.
    """

    block_k: int
    block_v: int
    num_stages: int
    summary_warps: int = 4
    scan_warps: int = 4


def unsupported(options: KdaOptions, operands: KdaOperands) -> str | None:
    """Says why the kernels cannot take a call, or returns None."""
    heads = options.heads
    if heads.k_dim > 128 or heads.v_dim > 1024:
        return (
            f"it needs K of at most 128 and V of at most 1024, not {heads.k_dim} and {heads.v_dim}"
        )
    return config.unsupported_inputs(options, operands)


def choose(options: KdaOptions, operands: KdaOperands, pool: jax.Array) -> TritonChunkedConfig:
    """Returns the config of a call."""
    form = SummaryFormat(options.heads, factored=operands.per_head)
    return TritonChunkedConfig(
        form=form,
        round_rows=config.round_rows(form, operands),
        decode=decode_config.choose(options, operands, pool),
        block_k=64,
        block_v=64,
        num_stages=2 if options.target.shared_bytes > 160 * 1024 else 1,
    )
