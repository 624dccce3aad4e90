"""The limits and tuning rule of Triton's append."""

import dataclasses

from pallas_attn.core.integers import padded
from pallas_attn.ops.append.call import AppendOperands, AppendOptions, too_many_rows

_BLOCK_ELEMENTS = 1024  # Each thread takes 16 bytes of K and of V.
_MOST_CHANNELS = 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class TritonAppendConfig:
    """The tokens of a CTA, which takes one head of each. It changes no bit of the result."""

    block_tokens: int


def unsupported(options: AppendOptions, operands: AppendOperands) -> str | None:
    """Says why the kernel cannot take a call, or returns None."""
    if (size := _widest(options)) > _MOST_CHANNELS:
        return f"it needs a head size of at most {_MOST_CHANNELS}, not {size}"
    return too_many_rows(options, operands)


def choose(options: AppendOptions, operands: AppendOperands) -> TritonAppendConfig:
    """Returns the config of a call."""
    return TritonAppendConfig(block_tokens=max(_BLOCK_ELEMENTS // padded(_widest(options)), 1))


def _widest(options: AppendOptions) -> int:
    return max(map(options.spec.channels, options.spec.sides))
