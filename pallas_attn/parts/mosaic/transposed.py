"""Moving a WGMMA array to and from memory that holds its transpose.

Mosaic does that with a shuffle and an access for each register. For a swizzled 16-bit tile of
64 x 64, `ldmatrix` and `stmatrix` turn four registers in one instruction.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_attn.parts.mosaic import ptx
from pallas_attn.parts.mosaic.registers import WGMMA
from pallas_attn.parts.mosaic.ring import swizzled_ref
from pallas_attn.parts.mosaic.versions import store_small

_TRANSPOSED = plgpu.Layout.WGMMA_TRANSPOSED
_ROW_BYTES = 128
_LOAD = "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {$0, $1, $2, $3}, [$4];"
_STORE = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $2, $3, $4};"


def load_transposed(ref: Any) -> jax.Array:
    """Returns `ref[...].T`."""
    turned = plgpu.load(ref.transpose((1, 0)), layout=_TRANSPOSED, optimized=False)
    return plgpu.layout_cast(turned, WGMMA)


def store_transposed(ref: Any, x: jax.Array) -> None:
    """Sets `ref[...] = x.T`."""
    store_small(ref.transpose((1, 0)), plgpu.layout_cast(x, _TRANSPOSED))


def load_tile_transposed(tile_smem: Any, *, interpret: bool) -> jax.Array:
    """`load_transposed` for such a tile."""
    if interpret:
        return tile_smem[...].T
    result = plgpu.ShapeDtypeStruct(tile_smem.shape, tile_smem.dtype, WGMMA)

    @plgpu.inline_mgpu(arg_types=(swizzled_ref(tile_smem),), return_type=result)
    def load(_: Any, memref: Any) -> Any:
        layout = WGMMA.to_mgpu()
        pair = layout.registers_element_type(memref.type.element_type)
        four = ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>")
        pairs = []
        for address in _addresses(memref):
            words = llvm.inline_asm(
                four, [address], _LOAD, "=r,=r,=r,=r,r,~{memory}", has_side_effects=True
            )
            pairs += [
                mgpu.utils.bitcast(llvm.extractvalue(address.type, words, [i]), pair)
                for i in range(4)
            ]
        registers = np.array(pairs, dtype=object).reshape(layout.registers_shape(result.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return load(tile_smem)


def store_tile_transposed(tile_smem: Any, x: jax.Array, *, interpret: bool) -> None:
    """`store_transposed` for such a tile."""
    if interpret:
        tile_smem[...] = x.T
        return

    @plgpu.inline_mgpu(arg_types=(swizzled_ref(tile_smem), WGMMA))
    def store(_: Any, memref: Any, x: Any) -> None:
        for address, pairs in zip(_addresses(memref), x.registers.reshape(-1, 4), strict=True):
            words = [mgpu.utils.bitcast(pair, address.type) for pair in pairs]
            ptx.run(_STORE, address, *words)

    store(tile_smem, x)


def _addresses(memref: Any) -> Iterator[Any]:
    """Yields this lane's address for every 16 rows. A warp has two runs of 16 bytes in each."""
    i32 = ir.IntegerType.get_signless(32)
    thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=False)
    row = thread % 8 + thread % 32 // 16 * 8
    run = thread % 128 // 32 * 2 + thread % 16 // 8
    offset = row * _ROW_BYTES + (run ^ thread % 8) * 16
    first = arith.addi(llvm.ptrtoint(i32, mgpu.utils.memref_ptr(memref)), offset.registers.item())
    for first_row in range(0, 64, 16):
        yield arith.addi(first, mgpu.c(first_row * _ROW_BYTES, i32))
