"""Reductions along the rows of a WGMMA's result, each of which four lanes of one warp share.

A shuffle among lanes takes as long as thirty additions, and a softmax waits for every one.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector

from pallas_attn.parts.mosaic.registers import ACROSS_LANES, PER_ROW, WGMMA
from pallas_attn.parts.mosaic.rows import by_row, own_rows

_CHAINS = 4  # Runs of maxima that do not wait for each other.


def row_maxima(x: jax.Array) -> jax.Array:
    """Returns `x.max(axis=1)`."""
    width = 8 * _CHAINS // 2  # A thread has two of every eight columns.
    parts = (x[:, first : first + width] for first in range(0, x.shape[1], width))
    return functools.reduce(jnp.maximum, parts).max(axis=1)


def own_sums(x: jax.Array, *, interpret: bool) -> jax.Array:
    """Returns each lane's share of `x.sum(axis=1)`. Shares may be scaled and added until `join`."""
    if interpret:
        return x.sum(axis=1)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=_per_row(x))
    def add(_: Any, x: Any) -> Any:
        sums = []
        for registers in x.registers.ravel()[by_row(x.layout, x.shape)]:
            pair = functools.reduce(arith.addf, registers)
            sums.append(arith.addf(*(vector.extract(pair, [], [i]) for i in range(2))))
        return _from_own_rows(sums, x.shape[0])

    return add(x)


def join(shares: jax.Array, *, interpret: bool) -> jax.Array:
    """Returns the sums whose shares `own_sums` gave."""
    if interpret:
        return shares

    @plgpu.inline_mgpu(arg_types=(PER_ROW,), return_type=_per_row(shares))
    def add(_: Any, shares: Any) -> Any:
        sums = own_rows(shares)
        for distance in (1, 2):
            sums = [arith.addf(x, mgpu.utils.shfl_bfly(x, distance)) for x in sums]
        return _from_own_rows(sums, shares.shape[0])

    return add(shares)


def any_in_warp(flags: jax.Array, *, interpret: bool) -> jax.Array:
    """Says whether a flag is set for any of this warp's rows. Warps may disagree."""
    if interpret:
        return flags.any()
    scalar = plgpu.ShapeDtypeStruct((), jnp.dtype(bool), plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(PER_ROW,), return_type=scalar)
    def vote(_: Any, flags: Any) -> Any:
        all_lanes = mgpu.c(0xFFFFFFFF, ir.IntegerType.get_signless(32))
        found = nvvm.vote_sync(all_lanes, arith.ori(*own_rows(flags)), "any")
        return mgpu.FragmentedArray.splat(found, (), is_signed=False)

    return vote(flags)


def least_in_warp(x: jax.Array, *, interpret: bool) -> jax.Array:
    """Returns the minimum of an int32 for each lane.

    Unlike a result of shuffles, ptxas knows it to be the same in all lanes. So whatever follows
    from it can stay in the warp's uniform registers.
    """
    return x.min() if interpret else _reduce_in_warp("min", x)


def sum_in_warp(x: jax.Array, *, interpret: bool) -> jax.Array:
    """Returns their sum, likewise."""
    return x.sum() if interpret else _reduce_in_warp("add", x)


def _reduce_in_warp(operation: str, x: jax.Array) -> jax.Array:
    scalar = plgpu.ShapeDtypeStruct((), x.dtype, plgpu.Layout.WG_SPLAT(()))

    @plgpu.inline_mgpu(arg_types=(ACROSS_LANES,), return_type=scalar)
    def reduce(_: Any, x: Any) -> Any:
        (own,) = own_rows(x)
        instruction = f"redux.sync.{operation}.s32 $0, $1, 0xffffffff;"
        found = llvm.inline_asm(own.type, [own], instruction, "=r,r", has_side_effects=True)
        return mgpu.FragmentedArray.splat(found, (), is_signed=True)

    return reduce(x)


def _per_row(like: jax.Array) -> Any:
    return plgpu.ShapeDtypeStruct(like.shape[:1], like.dtype, PER_ROW)


def _from_own_rows(values: list[Any], rows: int) -> Any:
    """The inverse of `own_rows`."""
    layout = PER_ROW.to_mgpu()
    register = layout.registers_element_type(values[0].type)
    registers = np.array([vector.broadcast(register, x) for x in values], dtype=object)
    registers = registers.reshape(layout.registers_shape((rows,)))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
