"""The limits and tuning rule of Mosaic's convolution."""

import math

from pallas_attn.ops.conv.call import ConvConfig, ConvOperands, ConvOptions

_THREADS = 128


def unsupported(operands: ConvOperands) -> str | None:
    """Says why the kernel cannot take a call, or returns None."""
    if (channels := operands.x.shape[1]) % _THREADS:
        return f"it needs a multiple of {_THREADS} channels, not {channels}"
    return None


def choose(options: ConvOptions, operands: ConvOperands) -> ConvConfig:
    """Gives each thread up to 16 bytes of a row."""
    block_c = math.gcd(operands.x.shape[1], _THREADS * 16 // operands.x.dtype.itemsize)
    return ConvConfig.fitted(options, operands, block_c=block_c, piece_rows=32, unroll=8)
