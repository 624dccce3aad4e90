"""Merging partial results, for `merge_states` and for the last launch of split-KV attention.

A CTA is one warpgroup and takes a few rows. Each thread owns some columns of them and reads
the parts straight from global memory. The time is all latency, and so the loads of many parts are
issued before any is used.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention import softmax
from pallas_attn.attention.softmax import State
from pallas_attn.core.integers import cdiv, ceil_div
from pallas_attn.parts.mosaic import registers
from pallas_attn.parts.mosaic.packed import Packed
from pallas_attn.parts.mosaic.versions import store_small

MAX_BATCH = 16  # The most parts that a thread loads at once.
_SMALL_BATCH = 4
_REGISTERS_IN_FLIGHT = 96
_WARPS = 4


@dataclasses.dataclass(frozen=True)
class RowBlock:
    """The `[rows, head_dim]` values that one CTA merges, as its threads hold them.

    If `packed`, the parts are in float16, with a unit for each row. If `in_order`, they are added
    one at a time, as invariant prefill adds them.
    """

    rows: int
    head_dim: int
    packed: bool = False
    in_order: bool = False

    @property
    def layout(self) -> Any:
        """Which thread holds which value."""
        if self.rows == 1:
            return registers.vector_layout(self.head_dim)
        return registers.matrix_layout(self.head_dim)

    def index(self, first_row: jax.Array) -> Any:
        """Selects this block's rows of an array. A single row loses its axis."""
        return first_row if self.rows == 1 else pl.ds(first_row, self.rows)

    def load(self, ref: Any) -> jax.Array:
        """Loads the rows' values, or one number for each row."""
        if not ref.shape:
            return ref[()]
        layout = self.layout if ref.shape[-1] == self.head_dim else self.layout.reduce(1)
        return plgpu.load(ref, layout=layout, optimized=False)

    def load_state(self, refs: State, *index: Any) -> State:
        """Loads the rows' state from the same place in three arrays."""

        def load(ref: Any) -> Any:
            return Packed(*map(load, ref)) if isinstance(ref, Packed) else self.load(ref.at[index])

        acc, row_max, row_sum = map(load, refs)
        if isinstance(acc, Packed):
            acc = acc.values.astype(jnp.float32) * self.spread(acc.units, acc.values)
        return State(acc, row_max, row_sum)

    def spread(self, x: jax.Array, like: jax.Array) -> jax.Array:
        """`softmax.per_row` in this block's layout."""
        return registers.spread(self.layout, x, like)

    def fold(self, read: Callable[[jax.Array], State], count: Any, most: int) -> State:
        """Combines parts `0..count`, of which there are at `most` so many."""
        # A part costs a thread its share of the values, and two or three numbers for each row.
        per_register, per_row = (2, 3) if self.packed else (1, 2)
        values = ceil_div(self.rows * self.head_dim, 128 * per_register)
        cost = values + per_row * ceil_div(self.rows, _WARPS)
        batch = min(max(_REGISTERS_IN_FLIGHT // cost, 2), MAX_BATCH, most)

        def read_or_skip(part: jax.Array) -> State:
            acc, row_max, row_sum = read(jnp.minimum(part, count - 1))
            return State(acc, jnp.where(part < count, row_max, -jnp.inf), row_sum)

        def add(first: Any, size: int, state: State) -> State:
            parts = [read_or_skip(first + i) for i in range(size)]
            if self.in_order:
                return functools.reduce(lambda a, b: softmax.fold(a, b, self.spread), parts, state)
            return softmax.combine([state, *parts], self.spread)

        shape = (self.head_dim,) if self.rows == 1 else (self.rows, self.head_dim)
        empty = registers.empty_state(shape, self.layout)

        def add_all() -> State:
            if batch == most:
                return add(0, batch, empty)
            steps = cdiv(jnp.int32(count), batch)
            return lax.fori_loop(0, steps, lambda i, state: add(i * batch, batch, state), empty)

        if isinstance(count, int) or batch <= _SMALL_BATCH:
            return add_all()
        # Most requests have few parts, and a skipped part costs as much as a real one.
        return lax.cond(count <= _SMALL_BATCH, lambda: add(0, _SMALL_BATCH, empty), add_all)


def declare_warp_states(head_dim: int) -> State:
    """Declares the shared memory of `fold_by_warps`."""
    shapes = (_WARPS, head_dim), (_WARPS,), (_WARPS,)
    return State(*(plgpu.SMEM(shape, jnp.float32) for shape in shapes))  # type: ignore[arg-type]


def fold_by_warps(
    parts_gmem: State, row: Any, first: jax.Array, count: jax.Array, most: int, warps_smem: State
) -> State:
    """Combines `count >= 4` parts of one row, with each warp taking every fourth."""
    head_dim = warps_smem.acc.shape[-1]
    warps = RowBlock(_WARPS, head_dim, packed=isinstance(parts_gmem.acc, Packed))
    one_row = RowBlock(1, head_dim)

    def read(group: jax.Array) -> State:
        start = jnp.minimum(group * _WARPS, count - _WARPS)  # The last group may overlap.
        state = warps.load_state(parts_gmem, pl.ds(first + start, _WARPS), row)
        parts = start + registers.iota((_WARPS,), 0, registers.matrix_layout(head_dim).reduce(1))
        return state._replace(row_max=jnp.where(parts < group * _WARPS, -jnp.inf, state.row_max))

    state = warps.fold(read, cdiv(count, _WARPS), ceil_div(most, _WARPS))
    for ref, value in zip(warps_smem, state, strict=True):
        store_small(ref, value)
    plgpu.commit_smem()
    return softmax.combine(
        [one_row.load_state(warps_smem, i) for i in range(_WARPS)], one_row.spread
    )
