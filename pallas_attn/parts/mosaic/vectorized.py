"""Reading the "vectorized" layout, whose keys come in 16-byte groups and whose values are turned.

Mosaic's WGMMA takes only swizzled tiles, and TMA is slow at 16 bytes a row. So pages are copied as
they lie, and the converter regroups them. V stays turned, which WGMMA takes as readily. What TMA
leaves is a matrix in blocks, each of them contiguous:

    K              [keys, D]   in blocks of [a copy's keys, 16 bytes]
    transposed V   [D, keys]   in blocks of [D, 16 bytes]
    plain V        [D, keys]   in blocks of [D, a copy's keys], swizzled against bank conflicts
"""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.pools import Pools
from pallas_attn.parts.mosaic.registers import CONVERTING
from pallas_attn.parts.mosaic.rows import load_register

LINE_BYTES = 128  # The widest swizzle, and the row at which TMA is fastest.
_GROUPS = LINE_BYTES // 16
_STEP = 32  # A thread's vectors lie so many rows or columns apart.


def _is_grouped(spec: CacheSpec, side: Side) -> bool:
    return side == "k" or spec.transposed_v


def in_lines(spec: CacheSpec, pools: Pools) -> Pools:
    """Returns the pools with every eight neighbouring groups as one row."""

    def joined(pool: jax.Array) -> jax.Array:
        return pool.reshape(*pool.shape[:-2], -1, _GROUPS * spec.vector)

    return pools._replace(k=joined(pools.k), v=joined(pools.v) if spec.transposed_v else pools.v)


def declare_tiles(spec: CacheSpec, side: Side, stages: int, copies: int, copy_size: int) -> Any:
    """Declares the buffer that TMA fills."""
    channels = spec.channels(side)
    if not _is_grouped(spec, side):
        shape = (stages, copies, channels, copy_size)
        return plgpu.SMEM(shape, spec.dtype, transforms=_swizzle(copy_size * spec.dtype.itemsize))
    across, down = (channels, copy_size) if side == "k" else (copy_size, channels)
    blocks = across // spec.vector, down // _GROUPS, _GROUPS * spec.vector
    return plgpu.SMEM((stages, copies, *blocks), spec.dtype)


def _swizzle(row_bytes: int) -> tuple[Any, ...]:
    return (plgpu.SwizzleTransform(row_bytes),) if row_bytes > 16 else ()  # type: ignore[abstract]


def in_page(spec: CacheSpec, side: Side, offset: jax.Array, size: int) -> tuple[Any, ...]:
    """Indexes a run of tokens in one head's page of such pools."""

    def tokens(per_index: int) -> Any:
        return pl.ds(lax.div(offset, per_index), size // per_index)

    if side == "k":
        return slice(None), tokens(_GROUPS)
    return (tokens(spec.vector),) if spec.transposed_v else (slice(None), tokens(1))


def load_rows(tile_smem: Any, rows: range, num_columns: int, *, interpret: bool) -> jax.Array:
    """Returns some rows of the matrix in one stage, in the converting layout."""
    is_grouped = tile_smem.ndim == 4
    height, width = tile_smem.shape[-2:]
    if is_grouped:
        height, width = height * _GROUPS, width // _GROUPS

    def offset(row: Any, column: Any) -> Any:
        block = row // height * (num_columns // width) + column // width
        return (block * height + row % height) * width + column % width

    if interpret:
        down = lax.iota(np.int32, len(rows))[:, None] + rows.start
        return tile_smem[...].ravel()[offset(down, lax.iota(np.int32, num_columns))]

    itemsize = tile_smem.dtype.itemsize
    swizzle = 16 if is_grouped else width * itemsize
    result = plgpu.ShapeDtypeStruct((len(rows), num_columns), tile_smem.dtype, CONVERTING)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(_swizzle(swizzle)),), return_type=result)
    def load(_: Any, memref: Any) -> Any:
        layout = CONVERTING.to_mgpu()
        register = layout.registers_element_type(memref.type.element_type)
        first = llvm.ptrtoint(ir.IntegerType.get_signless(32), mgpu.utils.memref_ptr(memref))
        thread = _scalar(mgpu.thread_idx()) % 128
        own = offset(thread // 32 * 8 + thread % 8, thread % 32 // 8 * 8) * itemsize + _scalar(
            first
        )
        own ^= own // LINE_BYTES % (swizzle // 16) * 16

        values = []
        for row in rows[::_STEP]:
            for column in range(0, num_columns, _STEP):
                further, within_row = divmod(offset(row, column) * itemsize, swizzle)
                address = (own ^ within_row) + further * swizzle
                pointer = llvm.inttoptr(ir.Type.parse("!llvm.ptr<3>"), address.registers.item())
                values.append(load_register(register, pointer))
        registers = np.array(values, dtype=object).reshape(layout.registers_shape(result.shape))
        signed = mgpu.utils.is_signed(result.dtype)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)

    return load(tile_smem)


def _scalar(value: Any) -> Any:
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)
