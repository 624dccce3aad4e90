"""The limits and tuning rule of Mosaic's KDA prefill. Gains are in kernel time, on an H100."""

import dataclasses

import jax.numpy as jnp

from pallas_attn.ops.kda import mosaic_config as decode_config
from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.ops.kda.chunked import config
from pallas_attn.ops.kda.chunked.config import ChunkedConfig
from pallas_attn.ops.kda.chunked.plan import CHUNK
from pallas_attn.ops.kda.chunked.summary import SPAN, SummaryFormat

_TILE_BYTES = CHUNK * SPAN * 2
_MOST_STAGES = 4
_MOST_LANES = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicChunkedConfig(ChunkedConfig):
    """The shapes of both kernels' CTAs. None changes a bit of the result.

    Attributes:
      num_summarisers: The warpgroups of an SM that summarise chunks.
      num_consumers: The warpgroups of a scan's CTA, each with 64 value channels.
      num_stages: The chunks that such a CTA holds.
      num_lanes: The requests that are scanned at once. A CTA takes every so many in turn.
    """

    num_summarisers: int
    num_consumers: int
    num_stages: int
    num_lanes: int


def unsupported(options: KdaOptions, operands: KdaOperands) -> str | None:
    """Says why the kernels cannot take a call, or returns None."""
    heads = options.heads
    if heads.k_dim not in (64, 128) or heads.v_dim not in (64, 128, 256):
        return (
            f"it needs K of 64 or 128 and V of 64, 128 or 256, not {heads.k_dim} and {heads.v_dim}"
        )
    return config.unsupported_inputs(options, operands)


def choose(options: KdaOptions, operands: KdaOperands, _: object) -> MosaicChunkedConfig:
    """Pairs value channels in a CTA, which then share their loads, once the SMs are all in use."""
    heads = options.heads
    raw = operands.per_head and operands.tokens.k.dtype == jnp.bfloat16
    form = SummaryFormat(heads, factored=operands.per_head, raw=raw)
    slices = heads.v_dim // SPAN
    crowded = operands.num_requests * heads.num_v_heads * slices > options.target.num_sms
    num_consumers = 2 if crowded and slices > 1 else 1
    stage_bytes = (form.k_out + form.spans + num_consumers) * _TILE_BYTES + 4 * form.num_factors
    room = options.target.shared_bytes - num_consumers * _TILE_BYTES - 1024
    return MosaicChunkedConfig(
        form=form,
        round_rows=config.round_rows(form, operands),
        decode=decode_config.largest(options),
        num_summarisers=3 if form.raw else 2,  # One more would spill.
        num_consumers=num_consumers,
        num_stages=max(min(room // stage_bytes, _MOST_STAGES), 2),
        num_lanes=min(operands.num_requests, _MOST_LANES),
    )
