"""Loading the convolution's weights as checkpoints store them, with a channel's taps together."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_attn.parts.mosaic.versions import READ_ONLY


def load_taps(weight_gmem: Any, layout: Any, *, interpret: bool) -> list[jax.Array]:
    """Returns the columns of `[channels, width]` weights, in float32.

    In `layout` each thread has one run of channels, so all its weights come in a few wide loads.
    """
    channels, width = weight_gmem.shape
    if interpret:
        return list(weight_gmem[...].T.astype(jnp.float32))
    column = plgpu.ShapeDtypeStruct((channels,), weight_gmem.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,), return_type=[column] * width)
    def load(_: Any, memref: Any) -> list[Any]:
        tiled = layout.to_mgpu()
        element = memref.type.element_type
        count = tiled.vector_length * width
        thread = mgpu.thread_idx()
        offset = arith.muli(thread, mgpu.c(count, thread.type))
        first = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(memref), [offset], element)
        alignment = math.gcd(count * weight_gmem.dtype.itemsize, 16)
        own = llvm.load(ir.VectorType.get((count,), element), first, alignment=alignment)

        def tap(i: int) -> Any:
            registers = np.empty(tiled.registers_shape((channels,)), dtype=object)
            registers.flat[0] = vector.shuffle(own, own, list(range(i, count, width)))
            return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=None)

        return [tap(i) for i in range(width)]

    return [tap.astype(jnp.float32) for tap in load(weight_gmem)]
