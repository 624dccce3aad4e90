"""The limits and sizes that Mosaic's configs share. Nothing here needs Mosaic to load."""

import dataclasses
import math

import jax.numpy as jnp

from pallas_attn.attention import invariance
from pallas_attn.attention.call import Operands, Options, scale_overflows
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core.backends import Target

WGMMA_M = 64  # The rows of a WGMMA's left operand, and so of a consumer.
WGMMA_KEYS = 64  # The fewest that a WGMMA sums over in a swizzled tile of values.
HEAD_DIMS = (64, 128, 256)
WIDE_VALUES = 512  # An output of 64 such rows takes two warpgroups.

# The sizes of a key and of a value that the attention kernels take.
HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256), (512, 512))
LATENT_SIZES = ((320, 256), (512, 512), (576, 512))

SEGMENT_KEYS = 2048  # Under `invariant`, decode splits and prefill restarts at the multiples.

MERGE_ROWS = (1, 4, 16)  # The rows that one CTA can merge.

_MERGE_CTAS_PER_SM = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Registers:
    """The registers of each thread in a warpgroup, or None if there is no such warpgroup.

    With a follower, the consumer is its leader.
    """

    consumer: int
    follower: int | None = None
    producer: int
    converter: int | None = None

    @property
    def by_role(self) -> dict[str, int]:
        """The counts, in the order of the warpgroups."""
        return {role: count for role, count in vars(self).items() if count is not None}

    def check(self, num_consumers: int) -> None:
        """Requires counts that the SM can deal out. With more, a warpgroup would wait for ever."""
        counts = (*[self.consumer] * (num_consumers - 1), *self.by_role.values())
        available = len(counts) * registers_at_launch(len(counts))
        if sum(counts) > available or any(x % 8 or not 24 <= x <= 256 for x in counts):
            raise ValueError(
                f"registers must be multiples of 8 from 24 to 256, and add up to at most "
                f"{available} over all warpgroups, got {counts}."
            )


def registers_at_launch(num_warpgroups: int) -> int:
    """Returns what each thread starts with. An SM has 512 for each of a warpgroup's 128 threads."""
    return 512 // num_warpgroups // 8 * 8


def needs_converter(spec: CacheSpec) -> bool:
    """Says whether WGMMA cannot read a cache's pages as they are copied."""
    return spec.is_quantized or spec.layout == "vectorized"


def invariant_tile(spec: CacheSpec) -> int:
    """Returns the keys in a tile under `invariant`. They are those that prefill has without it."""
    return 128 if spec.head_dim < max(HEAD_DIMS) else 64


def is_gathered(spec: CacheSpec, operands: Operands) -> bool:
    """Says whether a call's keys are gathered row by row, and not copied page by page."""
    return operands.selection is not None or spec.is_ds_mla


def pool_too_large(spec: CacheSpec) -> str | None:
    """Says why a kernel cannot find a pool's rows by their numbers, or returns None."""
    rows = math.prod(spec.pool_shape("k")[:-1])
    return f"it needs a pool of under 2^31 rows, not {rows}" if rows >= 2**31 else None


def merge_rows(total_rows: int, multiple_of: int, target: Target) -> int:
    """Returns the fewest rows for each CTA of a merge that give an SM only a few CTAs."""
    sizes = [n for n in MERGE_ROWS if multiple_of % n == 0]
    least = total_rows / (_MERGE_CTAS_PER_SM * target.num_sms)
    return next((n for n in sizes if n >= least), sizes[-1])


def unsupported_attention(options: Options, operands: Operands) -> str | None:
    """Says why the streams and consumers cannot take these queries and keys, or returns None."""
    spec = options.spec
    dtype = operands.q.dtype
    paged = operands.page_table is not None
    if dtype == jnp.float32:
        return "it needs bfloat16 or float16 queries, and q is float32"
    if spec.dtype != dtype and spec.dtype.itemsize > 1:
        keys = "the cache" if paged else "k and v"
        return f"it needs {keys} in q's dtype ({dtype.name}), FP8 or int8, not {spec.dtype.name}"
    if spec.layout == "vectorized" and operands.selection is not None:
        return 'it does not gather from the "vectorized" layout'
    if spec.layout == "vectorized" and spec.value_dim == WIDE_VALUES:
        return f'it reads the "vectorized" layout only up to a head size of {max(HEAD_DIMS)}'
    if spec.layout == "vectorized" and spec.head_dim == 192 and options.invariant:
        return 'with invariant=True it does not read keys of 192 from the "vectorized" layout'
    sizes = LATENT_SIZES if spec.is_latent else HEAD_SIZES
    if (spec.head_dim, spec.value_dim) not in sizes:
        names = "a width and value_dim" if spec.is_latent else "head sizes for K and V"
        known = ", ".join(f"{keys}/{values}" for keys, values in sizes)
        return f"it needs {names} among {known}, not {spec.head_dim}/{spec.value_dim}"
    if is_gathered(spec, operands):
        return pool_too_large(spec) or scale_overflows(options)
    if paged and spec.page_size % 16:
        return f"it needs a page_size that is a multiple of 16, not {spec.page_size}"
    return invariance.unsupported(options) or scale_overflows(options)
