"""Division by the special function unit. Mosaic's own is exact, and takes a branch for that."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm


def quotient(a: Any, b: jax.Array, *, layout: Any, interpret: bool) -> jax.Array:
    """Returns `a / b` in float32, to within two units in the last place."""
    if interpret:
        return a / b
    like_b = plgpu.ShapeDtypeStruct(b.shape, b.dtype, layout)

    def one(x: Any, _: Any) -> Any:
        return llvm.inline_asm(x.type, [x], "rcp.approx.ftz.f32 $0, $1;", "=f,f")

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=like_b)
    def reciprocal(_: Any, b: Any) -> Any:
        return b.foreach(one, create_array=True)

    return a * reciprocal(b)


def xla_quotient(a: jax.Array, b: jax.Array, *, layout: Any, interpret: bool) -> jax.Array:
    """Returns `a / b` in float32, with the bits that XLA and Triton give on an NVIDIA GPU."""
    if interpret:
        return a / b
    like_a = plgpu.ShapeDtypeStruct(a.shape, a.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(layout, layout), return_type=like_a)
    def divide(_: Any, a: Any, b: Any) -> Any:
        divisors = []
        b.foreach(lambda y, _: divisors.append(y))

        def one(x: Any, _: Any) -> Any:
            operands = [x, divisors.pop(0)]
            return llvm.inline_asm(x.type, operands, "div.full.f32 $0, $1, $2;", "=f,f,f")

        return a.foreach(one, create_array=True)

    return divide(a, b)
