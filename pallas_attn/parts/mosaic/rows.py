"""What a thread does with its own rows of an array: reading, prefetching and writing them.

A CTA's query rows belong to different tokens and heads, and often only a few exist. Pallas can
only move whole arrays, through shared memory. Here each thread reads or writes its own rows
directly, which saves 0.5 us on a decode of 1024 keys. The interpreter cannot run that, so each
function has a plain twin for it.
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

from pallas_attn.core.integers import ceil_div
from pallas_attn.parts.mosaic.registers import ACROSS_LANES, WGMMA, WIDE, iota, vector_layout
from pallas_attn.parts.mosaic.versions import READ_ONLY

_LINE_BYTES = 128  # Of L2.


def gather_rows(
    ref: Any, rows: jax.Array, layout: Any, *, channels: slice | None = None, interpret: bool
) -> jax.Array:
    """Returns `ref[rows]`, or some `channels` of it.

    The reference is seen as `[N]` or `[N, D]` like the layout. Its rows are evenly spaced.
    """
    if not _has_columns(layout.to_mgpu()):
        if interpret:
            return ref[...].ravel()[rows]
        columns = None
    else:
        if interpret:
            return ref[...].reshape(-1, ref.shape[-1])[rows, channels or slice(None)]
        columns = range(ref.shape[-1])[channels or slice(None)]
    shape = (len(rows), len(columns)) if columns else (len(rows),)

    @plgpu.inline_mgpu(
        arg_types=(READ_ONLY, layout.reduce(1) if columns else layout),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout),
    )
    def gather(_: Any, memref: Any, rows: Any) -> Any:
        tiled = layout.to_mgpu()
        signed = mgpu.utils.is_signed(ref.dtype)
        register = tiled.registers_element_type(memref.type.element_type)
        loaded = [
            [load_register(register, pointer) for pointer in _pointers(memref, row, columns, tiled)]
            for row in own_rows(rows)
        ]
        values = np.empty(tiled.registers_shape(shape), dtype=object)
        values.flat[by_row(tiled, shape)] = np.array(loaded, dtype=object)
        return mgpu.FragmentedArray(_registers=values, _layout=tiled, _is_signed=signed)

    return gather(ref, rows)


def scatter_rows(
    ref: Any,
    rows: jax.Array,
    values: jax.Array,
    layout: Any,
    *,
    first_channel: int = 0,
    interpret: bool,
) -> None:
    """Sets `ref[rows] = values` in such a reference, skipping negative rows.

    Values that are narrower than a row go to its channels from `first_channel` on.
    """
    columns = range(first_channel, first_channel + values.shape[1]) if values.ndim == 2 else None
    if interpret:
        channels = (slice(columns.start, columns.stop),) if columns else ()

        @pl.loop(0, (rows >= 0).sum())
        def _(i: jax.Array) -> None:
            live = jnp.argsort(rows < 0)[i]
            row = jnp.unravel_index(rows[live], ref.shape[: ref.ndim - len(channels)])
            ref[*row, *channels] = values[live]

        return

    by_rows = layout.reduce(1) if columns else layout

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), by_rows, layout))
    def scatter(_: Any, memref: Any, rows: Any, values: Any) -> None:
        if layout is WGMMA and ref.dtype.itemsize == 2:
            values = _widen(values)
        parts = values.registers.ravel()[by_row(values.layout, values.shape)]
        for row, part in zip(own_rows(rows), parts, strict=True):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, mgpu.c(0, row.type))):
                pointers = _pointers(memref, row, columns, values.layout)
                for to, register in zip(pointers, part, strict=True):
                    llvm.store(register, to)

    scatter(ref, rows, values)


def read_in_each_warp(
    ref: Any, first: Any, count: int, *, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns numbers up to a multiple of 32, and a vector's entries from `first` on, or its last.

    Each warp has its own copy of them, so that their sums need no shared memory.
    """
    numbers = iota((ceil_div(count, 32) * 32,), 0, ACROSS_LANES)
    index = jnp.minimum(numbers + first, ref.shape[0] - 1)
    return numbers, gather_rows(ref, index, ACROSS_LANES, interpret=interpret)


def prefetch_rows(ref: Any, rows: jax.Array, layout: Any, *, interpret: bool) -> None:
    """Calls rows of a contiguous `[N, D]` reference into L2, or row 0 for negative ones."""
    if interpret:
        return
    row_bytes = ref.shape[-1] * ref.dtype.itemsize

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, layout))
    def prefetch(_: Any, memref: Any, rows: Any) -> None:
        i64 = ir.IntegerType.get_signless(64)
        for row in own_rows(rows):
            offset = arith.muli(arith.extui(i64, row), mgpu.c(row_bytes, i64))
            for line in range(0, row_bytes, _LINE_BYTES):
                _prefetch_line(memref, offset, line)

    prefetch(ref, jnp.maximum(rows, 0))


def prefetch_all(ref: Any, *, interpret: bool) -> None:
    """Calls a small array into L2. That is safe even while another kernel writes it."""
    if interpret:
        return
    num_lines = ceil_div(ref.size * ref.dtype.itemsize, _LINE_BYTES)
    layout = vector_layout(128)
    lines = jnp.minimum(iota((ceil_div(num_lines, 128) * 128,), 0, layout), num_lines - 1)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, layout))
    def prefetch(_: Any, memref: Any, offsets: Any) -> None:
        for offset in own_rows(offsets):
            _prefetch_line(memref, offset)

    prefetch(ref, lines * _LINE_BYTES)


def _prefetch_line(memref: Any, *byte_offsets: Any) -> None:
    pointer = mgpu.utils.memref_ptr(memref)
    for offset in byte_offsets:
        pointer = mgpu.utils.getelementptr(pointer, [offset], ir.IntegerType.get_signless(8))
    void = ir.Type.parse("!llvm.void")
    llvm.inline_asm(void, [pointer], "prefetch.L2 [$0];", "l", has_side_effects=True)


def _widen(values: Any) -> Any:
    """Turns a 16-bit WGMMA array into a WIDE one, whose stores fill whole sectors of memory.

    Four lanes share a row. They transpose each four of its registers, in two rounds of swaps.
    That gains 3% on a prompt of 2048 tokens.
    """
    registers = values.registers.reshape(-1, 4, 2).copy()  # [32 columns, 8 of them, row]
    for distance in (1, 2):
        bit = arith.andi(mgpu.thread_idx(), mgpu.c(distance, ir.IntegerType.get_signless(32)))
        is_low = arith.cmpi(arith.CmpIPredicate.eq, bit, mgpu.c(0, bit.type))
        for chunk, i, row in np.ndindex(registers.shape):
            if not i & distance:
                low = (chunk, i, row)
                high = (chunk, i + distance, row)
                sent = arith.select(is_low, registers[high], registers[low])
                got = mgpu.utils.shfl_bfly(sent, distance)
                registers[low] = arith.select(is_low, registers[low], got)
                registers[high] = arith.select(is_low, got, registers[high])
    wide = registers.transpose(0, 2, 1).reshape(-1, 4)
    tiled = WIDE.to_mgpu()
    joined = np.array([mgpu.utils.vector_concat(list(four)) for four in wide], dtype=object)
    joined = joined.reshape(tiled.registers_shape(values.shape))
    return mgpu.FragmentedArray(_registers=joined, _layout=tiled, _is_signed=None)


def by_row(layout: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the numbers of a thread's registers, with a line for each of its rows."""
    tiles = layout.registers_shape(shape)
    across = tiles[1] if len(shape) == 2 else 1
    numbers = np.arange(np.prod(tiles)).reshape(tiles[0], across, -1)
    return numbers.swapaxes(1, 2).reshape(-1, across)


def own_rows(rows: Any) -> list[Any]:
    """Returns this thread's entries of `rows`."""
    return [vector.extract(register, [], [0]) for register in rows.registers.flat]


def load_register(register: Any, pointer: Any) -> Any:
    """Loads a vector of the given type."""
    if mgpu.utils.bitwidth(register.element_type) != 8:
        return llvm.load(register, pointer)
    as_bytes = ir.VectorType.get(register.shape, ir.IntegerType.get_signless(8))  # LLVM has no FP8.
    return vector.bitcast(register, llvm.load(as_bytes, pointer))


def _row_stride(memref: Any) -> int:
    strides, _ = memref.type.get_strides_and_offset()
    return int(strides[-2])


def _has_columns(layout: Any) -> bool:
    return len(layout.base_tile_shape) == 2


def _pointers(memref: Any, row: Any, columns: range | None, layout: Any) -> Iterator[Any]:
    """Yields this thread's addresses in a row, whose vectors go to neighbouring lanes in turn."""
    i64 = ir.IntegerType.get_signless(64)
    offset = arith.extui(i64, row)
    steps = range(1)
    if columns:
        stride = layout.base_tile_shape[-1]
        size = layout.vector_length
        lane = arith.remui(arith.extui(i64, mgpu.thread_idx()), mgpu.c(stride // size, i64))
        offset = arith.muli(offset, mgpu.c(_row_stride(memref), i64))
        offset = arith.addi(offset, arith.muli(lane, mgpu.c(size, i64)))
        steps = columns[::stride]
    for column in steps:
        yield global_pointer(memref, offset, column)


def global_pointer(memref: Any, *offsets: Any) -> Any:
    """Returns the address that lies so many elements into an array in global memory."""
    element = ir.IntegerType.get_signless(mgpu.utils.bitwidth(memref.type.element_type))
    pointer = mgpu.utils.memref_ptr(memref)
    for offset in offsets:
        pointer = mgpu.utils.getelementptr(pointer, [offset], element)
    return llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), pointer)
