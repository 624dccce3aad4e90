"""Mosaic's launches for KDA prefill."""

from pallas_attn.ops.kda.chunked.mosaic_scan import scan
from pallas_attn.ops.kda.chunked.mosaic_summarise import summarise
from pallas_attn.ops.kda.chunked.rounds import ChunkedKernels
from pallas_attn.ops.kda.mosaic import decode

KERNELS = ChunkedKernels(decode, summarise, scan)
