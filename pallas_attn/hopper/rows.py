"""Moving chosen rows between global memory and the registers of a WGMMA array.

A block's 64 query rows belong to different tokens and heads, and usually only a few exist.
Pallas can only move whole arrays, through shared memory. Here each thread reads or writes its own
two rows directly. The interpreter cannot run that, so each function has a plain twin for it.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_attn.hopper.registers import ROWS, WGMMA
from pallas_attn.hopper.versions import READ_ONLY


def gather_rows(ref: Any, rows: jax.Array, *, interpret: bool) -> jax.Array:
    """Returns `ref[rows]` for a contiguous `[N]` or `[N, D]` reference."""
    if interpret:
        return ref[...][rows]
    shape, layout = (len(rows), *ref.shape[1:]), WGMMA if ref.ndim == 2 else ROWS

    @plgpu.inline_mgpu(
        arg_types=(READ_ONLY, ROWS),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout),
    )
    def gather(_: Any, memref: Any, rows: Any) -> Any:
        tiled = layout.to_mgpu()
        register = tiled.registers_element_type(memref.type.element_type)
        halves = [
            [llvm.load(register, pointer) for pointer in _pointers(memref, row)]
            for row in _own_rows(rows)
        ]
        values = np.array(halves, dtype=object).T.reshape(tiled.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=values, _layout=tiled, _is_signed=None)

    return gather(ref, rows)


def scatter_rows(ref: Any, rows: jax.Array, values: jax.Array, *, interpret: bool) -> None:
    """Sets `ref[rows] = values` in a contiguous reference, skipping negative rows."""
    if interpret:

        @pl.loop(0, len(rows))
        def _(i: jax.Array) -> None:
            pl.when(rows[i] >= 0)(lambda: ref.__setitem__(jnp.maximum(rows[i], 0), values[i]))

        return

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), ROWS, WGMMA if ref.ndim == 2 else ROWS))
    def scatter(_: Any, memref: Any, rows: Any, values: Any) -> None:
        for row, half in zip(_own_rows(rows), values.registers.reshape(-1, 2).T, strict=True):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, mgpu.c(0, row.type))):
                for pointer, register in zip(_pointers(memref, row), half, strict=True):
                    llvm.store(register, pointer)

    scatter(ref, rows, values)


def _own_rows(rows: Any) -> list[Any]:
    """Returns this thread's two entries of `rows`."""
    return [vector.extract(register, [], [0]) for register in rows.registers.flat]


def _pointers(memref: Any, row: Any) -> Iterator[Any]:
    """Yields this thread's addresses in a row. Of every 8 columns, lane l has pair l % 4."""
    i64, (_, *columns) = ir.IntegerType.get_signless(64), memref.type.shape
    offset = arith.extui(i64, row)
    if columns:
        lane = arith.remui(arith.extui(i64, mgpu.thread_idx()), mgpu.c(4, i64))
        offset = arith.muli(offset, mgpu.c(columns[0], i64))
        offset = arith.addi(offset, arith.addi(lane, lane))
    element, in_global_memory = memref.type.element_type, ir.Type.parse("!llvm.ptr<1>")
    first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [offset], element)
    for column in range(0, columns[0] if columns else 1, 8):
        yield llvm.addrspacecast(
            in_global_memory, mgpu.utils.getelementptr(first, [column], element)
        )
