"""The tuning rule of Triton's convolution."""

from pallas_attn.ops.conv.call import ConvConfig, ConvOperands, ConvOptions


def unsupported(_: ConvOperands) -> None:
    """The kernel takes every call."""


def choose(options: ConvOptions, operands: ConvOperands) -> ConvConfig:
    """Returns the config of a call."""
    return ConvConfig.fitted(options, operands, block_c=512, piece_rows=32, unroll=8)
