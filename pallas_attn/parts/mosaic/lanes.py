"""Reductions among a warp's lanes, such as the four that share a row of a WGMMA's result.

A shuffle among lanes takes as long as thirty additions, and a softmax waits for every one.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector

from pallas_attn.parts.mosaic.registers import ACROSS_LANES, PER_ROW, SCALAR, WGMMA
from pallas_attn.parts.mosaic.rows import by_row, own_rows

_CHAINS = 4  # Runs of maxima that do not wait for each other.

# Each lane adds the sum so far of the lane that lies 1, 2, 4, 8 and 16 before it, if there is one.
_SCAN = ".reg .pred exists; .reg .b32 other; mov.b32 $0, $1;" + "".join(
    f"shfl.sync.up.b32 other|exists, $0, {2**bit}, 0, 0xffffffff; @exists add.s32 $0, $0, other;"
    for bit in range(5)
)
_LAST_LANE = "shfl.sync.idx.b32 $0, $1, 31, 31, 0xffffffff;"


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


def any_in_warp(flags: jax.Array, layout: Any = PER_ROW, *, interpret: bool) -> jax.Array:
    """Says whether a flag is set for any of this warp's rows. Warps may disagree."""
    if interpret:
        return flags.any()
    scalar = plgpu.ShapeDtypeStruct((), jnp.dtype(bool), SCALAR)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=scalar)
    def vote(_: Any, flags: Any) -> Any:
        all_lanes = mgpu.c(0xFFFFFFFF, ir.IntegerType.get_signless(32))
        found = nvvm.vote_sync(all_lanes, functools.reduce(arith.ori, own_rows(flags)), "any")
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
    scalar = plgpu.ShapeDtypeStruct((), x.dtype, SCALAR)

    @plgpu.inline_mgpu(arg_types=(ACROSS_LANES,), return_type=scalar)
    def reduce(_: Any, x: Any) -> Any:
        (own,) = own_rows(x)
        found = _on_lanes(f"redux.sync.{operation}.s32 $0, $1, 0xffffffff;", own)
        return mgpu.FragmentedArray.splat(found, (), is_signed=True)

    return reduce(x)


def sums_before(
    x: jax.Array, layout: Any = ACROSS_LANES, *, interpret: bool
) -> tuple[jax.Array, Any]:
    """Returns the sum of the integers before each one in its row, and a matrix's totals.

    Each warp must hold one row, whose vectors go to its 32 lanes in turn.
    """
    if interpret:
        return x.cumsum(axis=-1) - x, x.sum(axis=1) if x.ndim == 2 else None
    like_x = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout)
    per_row = (
        plgpu.ShapeDtypeStruct(x.shape[:1], x.dtype, layout.reduce(1)) if x.ndim == 2 else None
    )

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=(like_x, per_row))
    def scan(_: Any, x: Any) -> Any:
        total = mgpu.c(0, x.mlir_dtype)
        registers = np.empty_like(x.registers)
        for place, register in np.ndenumerate(x.registers):
            own = [vector.extract(register, [], [i]) for i in range(x.layout.vector_length)]
            *in_lane, own_sum = itertools.accumulate(own, arith.addi, initial=mgpu.c(0, total.type))
            so_far = _on_lanes(_SCAN, own_sum)
            before = arith.addi(total, arith.subi(so_far, own_sum))
            own_sums = [arith.addi(before, earlier) for earlier in in_lane]
            registers[place] = vector.from_elements(register.type, own_sums)
            total = arith.addi(total, _on_lanes(_LAST_LANE, so_far))
        sums = mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=True)
        if per_row is None:
            return sums, None
        tiled = per_row.layout.to_mgpu()
        return sums, mgpu.FragmentedArray.splat(total, per_row.shape, tiled, is_signed=True)

    return scan(x)


def _on_lanes(text: str, x: Any) -> Any:
    return llvm.inline_asm(x.type, [x], f"{{ {text} }}", "=r,r", has_side_effects=True)


def _per_row(like: jax.Array) -> Any:
    return plgpu.ShapeDtypeStruct(like.shape[:1], like.dtype, PER_ROW)


def _from_own_rows(values: list[Any], rows: int) -> Any:
    """The inverse of `own_rows`."""
    layout = PER_ROW.to_mgpu()
    register = layout.registers_element_type(values[0].type)
    registers = np.array([vector.broadcast(register, x) for x in values], dtype=object)
    registers = registers.reshape(layout.registers_shape((rows,)))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
