"""What all the warpgroups of a CTA count together: histograms, and prefix sums.

The interpreter has no atomics, so there each warpgroup has histograms of its own.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import vector

from pallas_attn.parts.mosaic import lanes, ptx
from pallas_attn.parts.mosaic.exchange import meet_all
from pallas_attn.parts.mosaic.launch import ROLE
from pallas_attn.parts.mosaic.registers import (
    ACROSS_LANES,
    iota,
    load_per_column,
    matrix_layout,
    spread,
)
from pallas_attn.parts.mosaic.rows import global_pointer
from pallas_attn.parts.mosaic.versions import store_small

SHAPE = 4, 512  # What a warpgroup takes at once: a row for each warp,
LAYOUT = matrix_layout(SHAPE[1], most_vector=8)  # in runs of eight for each thread.
BITS = 10  # Of a digit. A histogram is 32 groups of 32 bins, and a spare one for larger digits.

_LANES = 32
_BY_WARP = matrix_layout(_LANES)
_TURNS = 4


class Counter(NamedTuple):
    """The shared memory of a CTA that counts. Every warpgroup must make the same calls."""

    bins_smem: Any  # [histograms, copies, groups, bins]
    groups_smem: Any  # The sum of each group, in the histogram that is being searched.
    totals_smem: Any  # [turns, warps]
    barrier: Any  # None on a GPU.

    def clear(self) -> None:
        """Empties every histogram."""
        num_histograms, num_copies, _, _ = self.bins_smem.shape
        for number in range(num_histograms):
            for copy in range(num_copies):
                own_smem = self.bins_smem.at[number, copy, self._own_groups]
                store_small(own_smem, iota(own_smem.shape, 0, _BY_WARP) * 0)
        self._meet()

    def tally(self, number: jax.Array, digits: jax.Array) -> None:
        """Counts the digits that a histogram has bins for."""
        if self._interpret:
            counts = jnp.bincount(jnp.where(digits < 0, 2**BITS, digits).ravel(), length=2**BITS)
            self.bins_smem[number, lax.axis_index(ROLE), :_LANES] += counts.reshape(_LANES, _LANES)
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), LAYOUT))
        def tally(_: Any, bins: Any, digits: Any) -> None:
            own = [ptx.unsigned(digit) for digit in _own(digits)]
            least = functools.reduce(mgpu.FragmentedArray.min, own)
            with mgpu.when(ptx.scalar(least < 2**BITS)):  # ptxas makes a branch of each predicate.
                for digit in own:
                    address = ptx.shared_address(bins) + digit.min(2**BITS) * 4
                    ptx.run("red.shared.add.u32 [$0], 1;", ptx.scalar(address))

        tally(self.bins_smem.at[number], digits)

    def find(self, number: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns a histogram's n-th digit from 1 on, and how many are smaller, and equal."""
        self._meet()
        sums = self._read_bins(number, self._own_groups, _BY_WARP).sum(axis=1)
        store_small(self.groups_smem.at[self._own_groups], sums)
        self._meet()
        sums = plgpu.load(self.groups_smem, layout=ACROSS_LANES, optimized=False)
        group, before_group, _ = self._search(sums, n)
        bins = self._read_bins(number, group, ACROSS_LANES)
        in_group, before, size = self._search(bins, n - before_group)
        return group * _LANES + in_group, before_group + before, size

    def number(self, counts: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the sum of all warpgroups' counts before each one, and their total.

        Each call needs a later `turn` than the last, by 1 or 2.
        """
        in_warp, totals = lanes.sums_before(counts, LAYOUT, interpret=self._interpret)
        totals_smem = self.totals_smem.at[lax.rem(turn, _TURNS)]
        first_warp = lax.axis_index(ROLE) * SHAPE[0]
        store_small(totals_smem.at[pl.ds(first_warp, SHAPE[0])], totals)
        self._meet()
        warps = iota((SHAPE[0], _LANES), 1, _BY_WARP)
        is_earlier = warps < first_warp + iota(warps.shape, 0, _BY_WARP)
        earlier = jnp.where(is_earlier, load_per_column(_BY_WARP, totals_smem, warps), 0)
        totals = plgpu.load(totals_smem, layout=ACROSS_LANES, optimized=False)
        exists = iota((_LANES,), 0, ACROSS_LANES) < lax.axis_size(ROLE) * SHAPE[0]
        total = self._sum(jnp.where(exists, totals, 0))
        return in_warp + spread(LAYOUT, earlier.sum(axis=1), counts), total

    def store_where(self, flags: jax.Array, ref: Any, index: jax.Array, values: jax.Array) -> None:
        """Sets `ref[index] = values` where a flag is set. The reference is seen as flat."""
        if self._interpret:

            @pl.loop(0, flags.sum())
            def _(i: jax.Array) -> None:
                own = jnp.argsort(~flags.ravel())[i]
                ref[jnp.unravel_index(index.ravel()[own], ref.shape)] = values.ravel()[own]

            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), LAYOUT, LAYOUT, LAYOUT))
        def store(_: Any, memref: Any, *arrays: Any) -> None:
            for flag, place, value in zip(*map(_own, arrays), strict=True):
                ptx.run("@$0 st.global.b32 [$1], $2;", flag, global_pointer(memref, place), value)

        store(ref, flags, index, values)

    @property
    def _interpret(self) -> bool:
        return self.barrier is not None

    @property
    def _own_groups(self) -> Any:
        size = _LANES // lax.axis_size(ROLE)
        return pl.ds(lax.axis_index(ROLE) * size, size)

    def _meet(self) -> None:
        meet_all(self.barrier, interpret=self._interpret)

    def _sum(self, x: jax.Array) -> jax.Array:
        return lanes.sum_in_warp(x, interpret=self._interpret)

    def _read_bins(self, number: jax.Array, groups: Any, layout: Any) -> Any:
        copies = (self.bins_smem.at[number, i, groups] for i in range(self.bins_smem.shape[1]))
        return sum(plgpu.load(ref, layout=layout, optimized=False) for ref in copies)

    def _search(self, counts: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`find`, in 32 counts."""
        before, _ = lanes.sums_before(counts, interpret=self._interpret)
        is_smaller = before + counts < n
        is_equal = (before < n) & ~is_smaller
        smaller, equal = (self._sum(jnp.where(x, counts, 0)) for x in (is_smaller, is_equal))
        return self._sum(is_smaller.astype(jnp.int32)), smaller, equal


def declare(num_histograms: int, num_warpgroups: int, interpret: bool) -> Counter:
    """Declares a `Counter`."""
    copies = num_warpgroups if interpret else 1
    return Counter(
        bins_smem=plgpu.SMEM((num_histograms, copies, _LANES + 1, _LANES), jnp.int32),
        groups_smem=plgpu.SMEM((_LANES,), jnp.int32),
        totals_smem=plgpu.SMEM((_TURNS, _LANES), jnp.int32),
        barrier=plgpu.Barrier(num_arrivals=num_warpgroups) if interpret else None,
    )


def _own(array: Any) -> list[Any]:
    """Returns this thread's elements."""
    size = array.layout.vector_length
    return [vector.extract(x, [], [i]) for x in array.registers.flat for i in range(size)]
