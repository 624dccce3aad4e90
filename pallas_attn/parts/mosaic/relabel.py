"""Taking a thread's registers for another layout's, which reorders columns and moves nothing."""

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.parts.mosaic.rows import by_row


def relabel(x: jax.Array, old: Any, new: Any, *, interpret: bool) -> jax.Array:
    """Returns `x` with its columns in another order. Both layouts give a thread the same rows.

    Relabelling back restores the order.
    """
    if interpret:
        return x

    @plgpu.inline_mgpu(arg_types=(old,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, new))
    def regroup(_: Any, x: Any) -> Any:
        tiled = new.to_mgpu()
        size = tiled.vector_length
        registers = np.empty(tiled.registers_shape(x.shape), dtype=object)
        rows = x.registers.ravel()[by_row(x.layout, x.shape)]
        for row, places in zip(rows, by_row(tiled, x.shape), strict=True):
            whole = mgpu.utils.vector_concat(list(row))
            for i, place in enumerate(places):
                registers.flat[place] = mgpu.utils.vector_slice(
                    whole, slice(i * size, (i + 1) * size)
                )
        return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=None)

    return regroup(x)
