"""Merging in Triton.

A block is one warp, and takes some channels of one row. The time is all latency, and so it loads
many parts before it uses any.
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

FEW_PARTS = 8


@dataclasses.dataclass(frozen=True)
class Patches:
    """Cuts results of `[num_rows, width]` into patches, each a block's share of a row.

    Attributes:
      at_once: The parts that are loaded together.
    """

    num_rows: int
    width: int
    at_once: int

    @classmethod
    def fit(cls, num_rows: int, width: int, parts: int) -> "Patches":
        """Few parts make a wide patch. Many make a narrow one, so that more blocks share them."""
        return cls(num_rows, width, 128 if parts > FEW_PARTS else padded(parts, 1))

    @property
    def channels(self) -> int:
        """The width of a patch."""
        return min(padded(self.width), 2048 // self.at_once)

    @property
    def across(self) -> int:
        """The patches in a row."""
        return ceil_div(self.width, self.channels)

    @property
    def count(self) -> int:
        """All patches."""
        return self.num_rows * self.across


@dataclasses.dataclass(frozen=True)
class _Static:
    patches: Patches
    num_parts: int


def merge(target: Target, outs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the merged output and log-sum-exp."""
    num_parts, *shape, width = outs.shape
    patches = Patches.fit(math.prod(shape), width, num_parts)
    results = tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in (outs, lses))
    launch = Launch(merge_states, _Static(patches, num_parts), patches.count, target, num_warps=1)
    return launch(State(outs, lses, None), results)  # type: ignore[arg-type]


@triton.jit
def merge_states(parts: State, results: tl.tuple, static: tl.constexpr) -> None:
    """The kernel."""
    job = MergeJob(0, 0, static.num_parts, 1, 0)  # type: ignore[arg-type]
    merge_patch(job, tl.program_id(0), parts, None, results, 1, static.patches)


@triton.jit
def merge_patch(
    job: MergeJob,
    patch: tl.tensor,
    parts: State,
    sinks: tl.tensor,
    results: tl.tuple,
    num_heads: tl.constexpr,
    patches: tl.constexpr,
) -> None:
    """Merges one patch of a job's parts into its output and log-sum-exp.

    Without a `row_sum`, the parts are finished results and `row_max` is their log-sum-exp.
    """
    row, first_channel = patch // patches.across, patch % patches.across * patches.channels
    channels = first_channel + tl.arange(0, patches.channels)
    acc = tl.zeros((1, patches.channels), tl.float32)
    row_max, row_sum = tl.full((1,), NO_LOGIT, tl.float32), tl.zeros((1,), tl.float32)
    for first in range(0, job.num_pieces, patches.at_once):
        part = first + tl.arange(0, patches.at_once)
        live = part < job.num_pieces
        index = (job.first_slot + part).to(tl.int64) * patches.num_rows + row
        pointers, mask = states.row_pointers(parts.acc, index, channels, patches.width)
        accs = tl.load(pointers, mask & live[:, None], 0).to(tl.float32)
        maxima = tl.load(parts.row_max + index, live, -INF)
        if parts.row_sum is None:
            accs, sums = tl.where(maxima[:, None] == -INF, 0.0, accs), 1.0
        else:
            sums = tl.load(parts.row_sum + index, live, 0)
        new_max = tl.maximum(row_max, tl.max(maxima))
        weights, rescale = exp(maxima - new_max), exp(row_max - new_max)
        acc = acc * rescale[:, None] + tl.sum(accs * weights[:, None], axis=0)[None, :]
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(sums * weights)
    rows = tl.zeros((1,), tl.int64) + row
    out, lse = states.finish(State(acc, row_max, row_sum), sinks, rows, num_heads)
    rows += tl.cast(job.request, tl.int64) * patches.num_rows
    states.store_rows(results[0], rows, first_channel, out, patches.width)
    states.store_rows(results[1], rows, first_channel, lse, patches.width)
