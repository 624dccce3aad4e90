"""The limits and tuning rule of Mosaic's append."""

import dataclasses
import math

from pallas_attn.core.integers import ceil_div, padded
from pallas_attn.ops.append.call import AppendOperands, AppendOptions, too_many_rows
from pallas_attn.parts.mosaic.config import pool_too_large

VECTOR = 8  # The neighbouring channels that a thread takes.
_THREADS = 128
_THREADS_IN_A_WAVE = 2**17
_MOST_VECTORS = 16  # Of those that a thread holds at once, in K or in V.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicAppendConfig:
    """A CTA's shape. It changes no bit of the result.

    Attributes:
      lanes: The threads that share a token.
      block_tokens: The tokens of a CTA, which takes one head of each.
    """

    lanes: int
    block_tokens: int


def unsupported(options: AppendOptions, operands: AppendOperands) -> str | None:
    """Says why the kernel cannot take a call, or returns None."""
    sizes = _head_sizes(options)
    if math.gcd(*sizes) % VECTOR:
        return (
            f"it needs head sizes that are multiples of {VECTOR}, not {'/'.join(map(str, sizes))}"
        )
    if max(sizes) > (most := _most_lanes(options) * VECTOR * _MOST_VECTORS):
        return f"it takes such a head size only up to {most}, not {max(sizes)}"
    if options.spec.is_ds_mla and (reason := pool_too_large(options.spec)):
        return reason
    return too_many_rows(options, operands)


def choose(options: AppendOptions, operands: AppendOperands) -> MosaicAppendConfig:
    """A few tokens get as many lanes as they can use, since their time is all latency."""
    lanes = _most_lanes(options)
    if len(operands.slots) * options.spec.num_kv_heads * lanes > _THREADS_IN_A_WAVE:
        # On 8192 tokens, two vectors to a thread gain 10% with FP8. In the vectorized layout,
        # neighbouring tokens lie together, so a warp that takes more of them fills more sectors.
        vectors = 8 if options.spec.layout == "vectorized" else 2
        lanes = min(lanes, padded(ceil_div(max(_head_sizes(options)), VECTOR * vectors), least=1))
    return MosaicAppendConfig(lanes=lanes, block_tokens=_THREADS // lanes)


def _head_sizes(options: AppendOptions) -> list[int]:
    return [options.spec.channels(side) for side in options.spec.sides]


def _most_lanes(options: AppendOptions) -> int:
    return math.gcd(*(size // VECTOR for size in _head_sizes(options)), 32)
