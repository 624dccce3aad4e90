"""The limits and tuning rule of Mosaic's `merge_states`."""

import dataclasses
import math

import jax

from pallas_attn.core.backends import Target
from pallas_attn.parts.mosaic.config import HEAD_DIMS, WIDE_VALUES, merge_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicMergeConfig:
    """`rows` is what one CTA merges: 1, 4 or 16. It must divide the rows of the result."""

    rows: int


def unsupported(outs: jax.Array) -> str | None:
    """Says why the kernel cannot take a call, or returns None."""
    size = outs.shape[-1]
    known = size in (*HEAD_DIMS, WIDE_VALUES)
    return None if known else f"it needs D of 64, 128, 256 or 512, not {size}"


def choose(outs: jax.Array, target: Target) -> MosaicMergeConfig:
    """Returns the config of a call."""
    num_rows = math.prod(outs.shape[1:-1])
    rows = merge_rows(num_rows, num_rows, target)
    return MosaicMergeConfig(rows=min(rows, 4) if outs.shape[-1] == WIDE_VALUES else rows)
