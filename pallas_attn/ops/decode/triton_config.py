"""The limits and tuning rule of Triton decode."""

from pallas_attn.attention.call import Operands, Options, operand_dtype
from pallas_attn.ops.decode import splitting
from pallas_attn.ops.decode.sharing import SharingConfig
from pallas_attn.parts.triton.config import (
    TritonAttentionConfig,
    choose_attention,
    unsupported_attention,
)

READS_PLAN_TABLES = False  # Each CTA adds the lengths up itself.

# A sparse batch of more than one wave gets a CTA for each row, so that an SM which ends early takes
# the next. Over 14 batches of 56 to 300 rows on an H100, that gains 5% on a fixed order, from
# a loss of 2% to a gain of 19%.
PERSISTENT = False

_GROUP_ROWS = 64  # Memory still binds so many, so even a group of two gains.


def unsupported(options: Options, operands: Operands) -> str | None:
    """Says why the kernel cannot take a call, or returns None."""
    return unsupported_attention(options, operands) or splitting.too_large(options, operands)


def choose(options: Options, operands: Operands) -> TritonAttentionConfig:
    """Returns the config of a call."""
    return choose_attention(options, operands, splitting.group_rows(options, operands))


def choose_sharing(options: Options, operands: Operands) -> SharingConfig:
    """Returns the configs of a call whose plan has groups."""
    own = choose(options, operands)
    if operand_dtype(options.spec, operands.q.dtype).itemsize == 4:  # Each row would cost time.
        return SharingConfig(own, own)
    return SharingConfig(own, choose_attention(options, operands, _GROUP_ROWS))
