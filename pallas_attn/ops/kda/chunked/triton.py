"""KDA prefill in Triton: the launches, and what their kernels take as constant."""

import dataclasses

import jax

from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.kda.call import Heads, KdaOperands, KdaOptions
from pallas_attn.ops.kda.chunked.plan import ChunkTable, RequestTable
from pallas_attn.ops.kda.chunked.rounds import ChunkedKernels
from pallas_attn.ops.kda.chunked.summary import Summaries, SummaryFormat
from pallas_attn.ops.kda.chunked.triton_config import TritonChunkedConfig
from pallas_attn.ops.kda.chunked.triton_scan import kda_scan
from pallas_attn.ops.kda.chunked.triton_summarise import kda_summarise
from pallas_attn.ops.kda.triton import decode
from pallas_attn.parts.triton.launch import Launch


@dataclasses.dataclass(frozen=True)
class _ChunkedKernel:
    options: KdaOptions
    config: TritonChunkedConfig
    widths: tuple[int, ...]  # Of the rows that hold q, k and v.
    scratch_rows: int
    pool_shape: tuple[int, ...] = ()

    @property
    def heads(self) -> Heads:
        return self.options.heads

    @property
    def form(self) -> SummaryFormat:
        return self.config.form

    @property
    def tiles(self) -> int:
        return ceil_div(self.heads.v_dim, self.config.block_v)


def _describe(
    options: KdaOptions, config: TritonChunkedConfig, operands: KdaOperands, summaries: Summaries
) -> _ChunkedKernel:
    widths = tuple(x.shape[-1] for x in operands.tokens[:3])
    return _ChunkedKernel(options, config, widths, summaries.tiles.shape[2])


def _summarise(
    options: KdaOptions,
    config: TritonChunkedConfig,
    operands: KdaOperands,
    chunks: ChunkTable,
    outputs: tuple[Summaries, jax.Array],
) -> tuple[Summaries, jax.Array]:
    kernel = _describe(options, config, operands, outputs[0])
    num_ctas = len(chunks.length) * options.heads.num_v_heads
    launch = Launch(kda_summarise, kernel, num_ctas, options.target, config.summary_warps)
    return launch((operands, chunks), outputs)


def _scan(
    options: KdaOptions,
    config: TritonChunkedConfig,
    operands: KdaOperands,
    requests: RequestTable,
    summaries: Summaries,
    outputs: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    kernel = _describe(options, config, operands, summaries)
    kernel = dataclasses.replace(kernel, pool_shape=outputs[1].shape)
    num_ctas = (len(requests.length) - 1) * options.heads.num_v_heads * kernel.tiles
    launch = Launch(kda_scan, kernel, num_ctas, options.target, config.scan_warps)
    return launch((operands, requests, summaries), outputs)


KERNELS = ChunkedKernels(decode, _summarise, _scan)
