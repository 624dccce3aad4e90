"""Turning quantised numbers into float16, which is exact.

The hardware converts FP8 two at a time. It converts int8 one at a time and at an eighth of the rate
of an addition, so those take a detour: float16's last place is 1 from 1024 to 2048, and a byte that
is put below the bits 0x64 reads as 1024 more than itself.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

# Flipping the sign bits adds 128. 0x6480 is 1024 + 128.
_FOUR_INT8_TO_FLOAT16 = """{
    .reg .b32 unsigned, bias, low, high;
    xor.b32 unsigned, $2, 0x80808080;
    prmt.b32 low, unsigned, 0x64646464, 0x4140;
    prmt.b32 high, unsigned, 0x64646464, 0x4342;
    mov.b32 bias, 0x64806480;
    sub.f16x2 $0, low, bias;
    sub.f16x2 $1, high, bias;
}"""


def convert(x: jax.Array, dtype: DTypeLike, layout: Any, *, interpret: bool) -> jax.Array:
    """Returns `x.astype(dtype)`, for the dtype in which a cache is multiplied."""
    if x.dtype != jnp.int8 or interpret:
        return x.astype(dtype)
    result = plgpu.ShapeDtypeStruct(x.shape, jnp.dtype(jnp.float16), layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def from_int8(_: Any, x: Any) -> Any:
        registers = np.vectorize(_from_int8, otypes=[object])(x.registers)
        return mgpu.FragmentedArray(_registers=registers, _layout=x.layout, _is_signed=None)

    return from_int8(x)


def recast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns `x.astype(dtype)`. Mosaic has no direct way between the two 16-bit dtypes."""
    return x if x.dtype == dtype else x.astype(jnp.float32).astype(dtype)


def _from_int8(register: Any) -> Any:
    (size,) = register.type.shape
    word = ir.IntegerType.get_signless(32)
    words = vector.bitcast(ir.VectorType.get((size // 4,), word), register)
    two_words = ir.Type.parse("!llvm.struct<(i32, i32)>")
    pairs = []
    for i in range(size // 4):
        four = vector.extract(words, [], [i])
        both = llvm.inline_asm(two_words, [four], _FOUR_INT8_TO_FLOAT16, "=r,=r,r")
        pairs += [llvm.extractvalue(word, both, [half]) for half in range(2)]
    pair = ir.Type.parse("vector<2xf16>")
    return mgpu.utils.vector_concat([mgpu.utils.bitcast(x, pair) for x in pairs])
