"""Merging in Triton. A block takes a few rows, and loads several parts before it uses any."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_attn.backends import Target
from pallas_attn.masks import ceil_div
from pallas_attn.portable import states
from pallas_attn.portable.launch import Launch
from pallas_attn.portable.tiling import padded
from pallas_attn.softmax import State

FEW_PARTS = 8


@dataclasses.dataclass(frozen=True)
class Patches:
    """Cuts results of `[num_rows, width]` into patches that one block merges at once.

    Attributes:
      at_once: The parts that are loaded together.
    """

    num_rows: int
    width: int
    at_once: int
    rows: int
    channels: int

    @classmethod
    def fit(cls, num_rows: int, width: int, parts: int) -> "Patches":
        """Few parts make a wide patch. Many make a narrow one, so that more blocks share them."""
        if parts > FEW_PARTS:
            return cls(num_rows, width, 64, 1, min(padded(width), 32))
        at_once, channels = min(padded(parts, 1), 4), min(padded(width), 128)
        return cls(num_rows, width, at_once, min(padded(num_rows, 1), 1024 // channels), channels)

    @property
    def across(self) -> int:
        """The patches in a row."""
        return ceil_div(self.width, self.channels)

    @property
    def count(self) -> int:
        """All patches."""
        return ceil_div(self.num_rows, self.rows) * self.across


def merge(target: Target, outs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the merged output and log-sum-exp."""
    num_parts, *shape, width = outs.shape
    patches = Patches.fit(math.prod(shape), width, num_parts)
    results = (
        jax.ShapeDtypeStruct(outs.shape[1:], outs.dtype),
        jax.ShapeDtypeStruct(lses.shape[1:], jnp.float32),
    )
    parts: Any = State(outs, lses, None)  # type: ignore[arg-type]
    return Launch(merge_states, _Static(patches, num_parts), patches.count, target)(parts, results)


@dataclasses.dataclass(frozen=True)
class _Static:
    patches: Patches
    num_parts: int


@triton.jit
def merge_states(parts: State, results: tl.tuple, static: tl.constexpr) -> None:
    """The kernel."""
    merge_patch(parts, 0, static.num_parts, None, 1, results, 0, tl.program_id(0), static.patches)


@triton.jit
def merge_patch(
    parts: State,
    first_part: tl.tensor,
    count: tl.tensor,
    sinks: tl.tensor,
    num_heads: tl.constexpr,
    results: tl.tuple,
    result: tl.tensor,
    patch: tl.tensor,
    patches: tl.constexpr,
) -> None:
    """Merges a patch of `count` consecutive parts into result number `result`."""
    num_rows: tl.constexpr = patches.num_rows
    rows = tl.cast(patch // patches.across, tl.int64) * patches.rows + tl.arange(0, patches.rows)
    first_channel = patch % patches.across * patches.channels
    channels = first_channel + tl.arange(0, patches.channels)
    sources = tl.where(rows < num_rows, rows + tl.cast(first_part, tl.int64) * num_rows, -1)
    state = states.fold(parts, sources, channels, count, num_rows, patches.width, patches.at_once)
    out, lse = states.finish(state, sinks, rows, num_heads)
    rows = tl.where(rows < num_rows, rows + tl.cast(result, tl.int64) * num_rows, -1)
    states.store_rows(results[0], rows, first_channel, out, patches.width)
    states.store_rows(results[1], rows, first_channel, lse, patches.width)
