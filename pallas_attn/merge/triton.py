"""Merging in Triton.

A block is one warp. The time is all latency, and so it loads many parts before it uses any. The
fewer the parts, the more of each it takes.
"""

import dataclasses
import math

import jax
import triton
import triton.language as tl

from pallas_attn.backends import Target
from pallas_attn.decode.schedule import MergeJob
from pallas_attn.masks import ceil_div
from pallas_attn.portable import states
from pallas_attn.portable.arithmetic import INF, exp
from pallas_attn.portable.launch import Launch
from pallas_attn.portable.states import NO_LOGIT
from pallas_attn.portable.tiling import padded
from pallas_attn.softmax import State

_AT_ONCE = (2, 8, 32, 128)  # The numbers of parts that a block can load together.
_ELEMENTS = 2048  # Of all those parts.


@dataclasses.dataclass(frozen=True)
class Patches:
    """Cuts results of `[num_rows, width]` into patches, each a block's share.

    Attributes:
      at_once: The parts that are loaded together. Few make a large patch. Many make a small one,
        so that more blocks share them.
    """

    num_rows: int
    width: int
    at_once: int

    @classmethod
    def sizes(cls, num_rows: int, width: int, parts: int) -> tuple["Patches", ...]:
        """Returns the size for so many parts, and then those for ever fewer."""
        every = (cls(num_rows, width, at_once) for at_once in reversed(_AT_ONCE))
        return tuple(size for size in every if size.fewest <= parts)

    @property
    def fewest(self) -> int:
        """The least number of parts that this size is for."""
        return max((n + 1 for n in _AT_ONCE if n < self.at_once), default=0)

    @property
    def channels(self) -> int:
        """The width of a patch."""
        return min(padded(self.width), _ELEMENTS // self.at_once)

    @property
    def rows(self) -> int:
        """The height of a patch."""
        return _ELEMENTS // self.at_once // self.channels

    @property
    def across(self) -> int:
        """The patches in a row."""
        return ceil_div(self.width, self.channels)

    @property
    def count(self) -> int:
        """All patches."""
        return ceil_div(self.num_rows, self.rows) * self.across


@dataclasses.dataclass(frozen=True)
class _Static:
    patches: Patches
    num_parts: int


def merge(target: Target, outs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the merged output and log-sum-exp."""
    num_parts, *shape, width = outs.shape
    patches = Patches.sizes(math.prod(shape), width, num_parts)[0]
    results = tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (outs, lses))
    launch = Launch(merge_states, _Static(patches, num_parts), patches.count, target, num_warps=1)
    return launch(State(outs, lses, None), results)  # type: ignore[arg-type]


@triton.jit
def merge_states(parts: State, results: tl.tuple, static: tl.constexpr) -> None:
    """The kernel."""
    job = MergeJob(0, 0, static.num_parts, 1, 0)  # type: ignore[arg-type]
    patches: tl.constexpr = static.patches
    merge_patch(job, tl.program_id(0), parts, (patches.num_rows, 1), None, results, 1, patches)


@triton.jit
def merge_patch(
    job: MergeJob,
    patch: tl.tensor,
    parts: State,
    strides: tl.tuple,
    sinks: tl.tensor,
    results: tl.tuple,
    num_heads: tl.constexpr,
    patches: tl.constexpr,
) -> None:
    """Merges one patch of a job's parts into its output and log-sum-exp.

    `strides` are those of `row_max` and `row_sum`, by part and by row. Without a `row_sum`, the
    parts are finished results and `row_max` is their log-sum-exp.
    """
    rows = patch // patches.across * patches.rows + tl.arange(0, patches.rows).to(tl.int64)
    exists = rows < patches.num_rows
    first_channel = patch % patches.across * patches.channels
    channels = first_channel + tl.arange(0, patches.channels)
    acc = tl.zeros((patches.rows, patches.channels), tl.float32)
    row_max, row_sum = tl.full(rows.shape, NO_LOGIT, tl.float32), tl.zeros(rows.shape, tl.float32)
    for first in range(0, job.num_pieces, patches.at_once):
        part = first + tl.arange(0, patches.at_once)[:, None]
        live, slot = (part < job.num_pieces) & exists, (job.first_slot + part).to(tl.int64)
        pointers, mask = states.row_pointers(
            parts.acc, slot * patches.num_rows + rows, channels, patches.width
        )
        accs = tl.load(pointers, mask & live[:, :, None], 0).to(tl.float32)
        index = slot * strides[0] + rows * strides[1]
        maxima = tl.load(parts.row_max + index, live, -INF)
        if parts.row_sum is None:
            accs, sums = tl.where(maxima[:, :, None] == -INF, 0.0, accs), 1.0
        else:
            sums = tl.load(parts.row_sum + index, live, 0)
        new_max = tl.maximum(row_max, tl.max(maxima, axis=0))
        weights, rescale = exp(maxima - new_max), exp(row_max - new_max)
        acc = acc * rescale[:, None] + tl.sum(accs * weights[:, :, None], axis=0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(sums * weights, axis=0)
    out, lse = states.finish(State(acc, row_max, row_sum), sinks, rows, num_heads)
    rows = tl.where(exists, tl.cast(job.request, tl.int64) * patches.num_rows + rows, -1)
    states.store_rows(results[0], rows, first_channel, out, patches.width)
    states.store_rows(results[1], rows, first_channel, lse, patches.width)
