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
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_attn.core.integers import ceil_div
from pallas_attn.parts.mosaic import ptx
from pallas_attn.parts.mosaic.registers import ACROSS_LANES, WGMMA, WIDE, iota, vector_layout
from pallas_attn.parts.mosaic.versions import READ_ONLY

_LINE_BYTES = 128  # Of L2.
_MOST_ALIGNMENT = 16  # No row has more for certain.


def gather_rows(
    ref: Any,
    rows: jax.Array,
    layout: Any,
    *,
    channels: slice | int | None = None,
    view: DTypeLike | None = None,
    interpret: bool,
) -> jax.Array:
    """Returns `ref[rows]`, or `ref[rows, channels]`.

    The reference is seen as `[N, D]`, or as `[N]` if neither the layout nor `channels` has columns.
    Its rows are evenly spaced. With `view`, their bytes are numbers of that dtype.
    """
    dtype = jnp.dtype(view or ref.dtype)
    is_matrix = _has_columns(layout.to_mgpu())
    if is_matrix and channels is None:
        channels = slice(None)
    if interpret and channels is None:
        return ref[...].ravel()[rows]
    if interpret:
        return ref[...].reshape(-1, ref.shape[-1])[rows].view(dtype)[:, channels]
    width = ref.shape[-1] * ref.dtype.itemsize // dtype.itemsize
    columns: Any = None if channels is None else range(width)[channels]
    shape = (len(rows), len(columns)) if is_matrix else (len(rows),)

    @plgpu.inline_mgpu(
        arg_types=(READ_ONLY, layout.reduce(1) if is_matrix else layout),
        return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout),
    )
    def gather(_: Any, memref: Any, rows: Any) -> Any:
        tiled = layout.to_mgpu()
        element = mgpu.utils.dtype_to_ir_type(dtype)
        register = tiled.registers_element_type(element)
        loaded = [
            [load_register(register, x) for x in row_pointers(memref, row, columns, tiled, element)]
            for row in own_rows(rows)
        ]
        values = np.empty(tiled.registers_shape(shape), dtype=object)
        values.flat[by_row(tiled, shape)] = np.array(loaded, dtype=object)
        signed = mgpu.utils.is_signed(dtype)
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

    Values that are narrower than a row go to its channels from `first_channel` on. A reference to
    bytes is seen in the dtype of the values, and always has columns.
    """
    is_matrix = values.ndim == 2
    is_view = ref.dtype == jnp.uint8
    columns: Any = first_channel if is_view else None
    if is_matrix:
        columns = range(first_channel, first_channel + values.shape[1])
    if interpret:
        if is_view:
            first_channel *= values.dtype.itemsize
            values = values.reshape(len(rows), -1).view(jnp.uint8)
        channels = [slice(first_channel, first_channel + n) for n in values.shape[1:]]

        @pl.loop(0, (rows >= 0).sum())
        def _(i: jax.Array) -> None:
            live = jnp.argsort(rows < 0)[i]
            row = jnp.unravel_index(rows[live], ref.shape[: ref.ndim - len(channels)])
            ref[*row, *channels] = values[live]

        return

    by_rows = layout.reduce(1) if is_matrix else layout

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), by_rows, layout))
    def scatter(_: Any, memref: Any, rows: Any, values: Any) -> None:
        if layout is WGMMA and ref.dtype.itemsize == 2:
            values = _widen(values)
        parts = values.registers.ravel()[by_row(values.layout, values.shape)]
        for row, part in zip(own_rows(rows), parts, strict=True):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, mgpu.c(0, row.type))):
                pointers = row_pointers(memref, row, columns, values.layout, values.mlir_dtype)
                for to, register in zip(pointers, part, strict=True):
                    llvm.store(vector.bitcast(_in_memory(register.type), register), to)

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


def prefetch_by_lanes(ref: Any, rows: jax.Array, layout: Any, *, interpret: bool) -> None:
    """Calls rows into L2. The lanes that share one in `layout` take its lines in turn."""
    if interpret:
        return
    row_bytes = ref.shape[-1] * ref.dtype.itemsize
    tiled = layout.to_mgpu()
    lanes = tiled.base_tile_shape[-1] // tiled.vector_length
    num_lines = ceil_div(row_bytes, _LINE_BYTES) + (row_bytes % _LINE_BYTES > 0)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, layout.reduce(1)))
    def prefetch(_: Any, memref: Any, rows: Any) -> None:
        i64 = ir.IntegerType.get_signless(64)
        for row in own_rows(rows):
            offset = arith.muli(arith.extui(i64, row), mgpu.c(row_bytes, i64))
            for first_line in range(0, num_lines, lanes):
                in_row = ((ptx.thread() % lanes + first_line) * _LINE_BYTES).min(row_bytes - 1)
                pointer = global_pointer(memref, offset, ptx.scalar(in_row), bits=8)
                ptx.run("prefetch.global.L2 [$0];", pointer)

    prefetch(ref, rows)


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
    """Unlike `ptx.run`, it lets loads and stores move past it."""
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
    alignment = min(mgpu.utils.bitwidth(register) // 8, _MOST_ALIGNMENT)
    return vector.bitcast(register, llvm.load(_in_memory(register), pointer, alignment=alignment))


def _in_memory(register: Any) -> Any:
    """Returns the type as which a vector is loaded and stored. LLVM has no FP8."""
    if mgpu.utils.bitwidth(register.element_type) != 8:
        return register
    return ir.VectorType.get(register.shape, ir.IntegerType.get_signless(8))


def _row_stride(memref: Any) -> int:
    strides, _ = memref.type.get_strides_and_offset()
    return int(strides[-2])


def _has_columns(layout: Any) -> bool:
    return len(layout.base_tile_shape) == 2


def row_pointers(
    memref: Any, row: Any, columns: range | int | None, layout: Any, element: Any = None
) -> Iterator[Any]:
    """Yields this thread's addresses in a row, whose vectors go to neighbouring lanes in turn.

    Columns count in `element`, which by default is the array's own type.
    """
    i64 = ir.IntegerType.get_signless(64)
    bits = mgpu.utils.bitwidth(element or memref.type.element_type)
    offset = arith.extui(i64, row)
    steps: Any = [columns or 0]
    if columns is not None:
        row_bits = _row_stride(memref) * mgpu.utils.bitwidth(memref.type.element_type)
        offset = arith.muli(offset, mgpu.c(row_bits // bits, i64))
    if isinstance(columns, range):
        stride = layout.base_tile_shape[-1]
        size = layout.vector_length
        lane = arith.remui(arith.extui(i64, mgpu.thread_idx()), mgpu.c(stride // size, i64))
        offset = arith.addi(offset, arith.muli(lane, mgpu.c(size, i64)))
        steps = columns[::stride]
    for column in steps:
        yield global_pointer(memref, offset, column, bits=bits)


def global_pointer(memref: Any, *offsets: Any, bits: int | None = None) -> Any:
    """Returns the address that lies so many elements, or units of `bits`, into a global array."""
    element = ir.IntegerType.get_signless(bits or mgpu.utils.bitwidth(memref.type.element_type))
    pointer = mgpu.utils.memref_ptr(memref)
    for offset in offsets:
        pointer = mgpu.utils.getelementptr(pointer, [offset], element)
    return llvm.addrspacecast(ir.Type.parse("!llvm.ptr<1>"), pointer)
