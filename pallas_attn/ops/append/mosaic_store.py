"""Each thread storing its own tokens, along whichever axes of a pool their channels lie."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_attn.parts.mosaic.rows import by_row, global_pointer, own_rows


def store_where(
    live: jax.Array,
    ref: Any,
    index: tuple[Any, ...],
    values: jax.Array,
    *,
    layout: Any,
    interpret: bool,
) -> None:
    """Sets `ref[index] = values` for the live rows. `layout` is that of `[rows, channels]`.

    Each axis of `index` has a number for each row, one for all, or `slice(None)` if it holds
    channels.
    """
    given = {
        axis: jnp.broadcast_to(x, live.shape)
        for axis, x in enumerate(index)
        if not isinstance(x, slice)
    }
    if interpret:

        @pl.loop(0, live.sum())
        def _(i: jax.Array) -> None:
            row = jnp.argsort(~live)[i]
            own = tuple(given[axis][row] if axis in given else x for axis, x in enumerate(index))
            ref[own] = values[row].reshape(ref.at[own].shape)

        return

    per_row = layout.reduce(1)
    given = {axis: plgpu.layout_cast(x, per_row) for axis, x in given.items()}
    types = plgpu.RefType(), per_row, dict.fromkeys(given, per_row)

    @plgpu.inline_mgpu(arg_types=(*types, layout if values.ndim == 2 else per_row))
    def store(_: Any, memref: Any, live: Any, given: dict[int, Any], values: Any) -> None:
        strides, _ = memref.type.get_strides_and_offset()
        i64 = ir.IntegerType.get_signless(64)
        firsts = sum(x.astype(i64, is_signed=True) * strides[axis] for axis, x in given.items())
        channel_axes = [(ref.shape[a], strides[a]) for a in range(ref.ndim) if a not in given]
        parts = values.registers.ravel()[by_row(values.layout, values.shape)]
        for is_live, first, registers in zip(own_rows(live), own_rows(firsts), parts, strict=True):
            with mgpu.when(is_live):
                _store_row(memref, first, channel_axes, values.layout, registers)

    store(ref, live, given, values)


def _store_row(
    memref: Any, first: Any, channel_axes: list[tuple[int, int]], layout: Any, registers: Any
) -> None:
    """Stores this thread's vectors of a row. Each axis is a size and a stride."""
    if not channel_axes:
        llvm.store(registers[0], global_pointer(memref, first))
        return
    size = layout.vector_length
    step = layout.base_tile_shape[-1]
    inner_size, inner_stride = channel_axes[-1]
    run = math.gcd(size, inner_size) if inner_stride == 1 else 1
    thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=False)
    own_channel = thread % (step // size) * size
    whole = ir.IntegerType.get_signless(mgpu.utils.bitwidth(memref.type.element_type))

    for i, register in enumerate(registers):
        words = vector.bitcast(ir.VectorType.get((size,), whole), register)  # LLVM has no FP8.
        for start in range(0, size, run):
            offset = _offset(own_channel + (i * step + start), channel_axes)
            pointer = global_pointer(memref, arith.addi(first, offset))
            llvm.store(mgpu.utils.vector_slice(words, slice(start, start + run)), pointer)


def _offset(channel: Any, channel_axes: list[tuple[int, int]]) -> Any:
    """Returns how many elements along a row one of its channels lies."""
    channel = channel.astype(ir.IntegerType.get_signless(64), is_signed=False)
    size, stride = channel_axes[-1]
    if len(channel_axes) == 1:
        return (channel * stride).registers.item()
    _, outer_stride = channel_axes[0]
    return (channel // size * outer_stride + channel % size * stride).registers.item()
