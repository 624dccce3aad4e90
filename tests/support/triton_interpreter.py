"""Runs the Triton kernels in Triton's interpreter, on NumPy arrays and with no PyTorch.

Import it before Triton. It adds what that interpreter lacks: true bfloat16 and FP8, outputs that
start as NaN, and an error for any load or store outside the kernel's arrays.
"""

import contextlib
import os
import threading
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import jax
import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from pallas_attn.core.in_place import is_new
from pallas_attn.parts.triton.launch import Launch

_TYPES = {
    "bfloat16": tl.bfloat16,
    "bool": tl.int1,
    "float16": tl.float16,
    "float32": tl.float32,
    "int32": tl.int32,
    "uint8": tl.uint8,
}
_SMALL_FLOATS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}
_builder, _stored_dtype = interpreter.interpreter_builder, interpreter._get_np_dtype
_one_kernel = threading.Lock()  # The interpreter keeps its state in modules.


def _numpy_dtype(dtype):
    return np.dtype(_SMALL_FLOATS.get(dtype.scalar.name) or _stored_dtype(dtype))


def _cast(source, dtype, *_):
    return TensorHandle(source.data.astype(_numpy_dtype(dtype)), dtype.scalar)


def _dot(a, b, acc, *_):
    product = a.data.astype(np.float32) @ b.data.astype(np.float32)
    return TensorHandle(product + acc.data, acc.dtype.scalar)


def _fma(x, y, z):
    exact = x.data.astype(np.float64) * y.data + z.data
    return TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


class _Memory:
    """Gives each array an address range of its own, far from all others."""

    def __init__(self):
        self.arrays = [None]

    def pointer(self, array, *, writable):
        self.arrays.append(array.reshape(-1))
        self.arrays[-1].flags.writeable = writable
        dtype = tl.pointer_type(_TYPES[array.dtype.name])
        return tl.tensor(TensorHandle(np.uint64([len(self.arrays) - 1 << 48]), dtype), dtype)

    def _find(self, pointers, mask):
        """Returns the one array that the pointers lead to, and the indices in it."""
        addresses = pointers.data[mask].astype(np.int64)
        number = int(addresses[0] + 2**47) >> 48
        array = self.arrays[number].view(_numpy_dtype(pointers.get_element_ty()))
        indices = (addresses - (number << 48)) // array.itemsize
        assert 0 <= indices.min() <= indices.max() < array.size, "An access is out of bounds."
        return array, indices

    def load(self, pointers, mask, other, *_):
        dtype, mask = pointers.get_element_ty(), mask.data.astype(bool)
        values = np.full(mask.shape, 0 if other is None else other.data, _numpy_dtype(dtype))
        if mask.any():
            array, indices = self._find(pointers, mask)
            values[mask] = array[indices]
        return TensorHandle(values, dtype)

    def store(self, pointers, values, mask, *_):
        if (mask := mask.data.astype(bool)).any():
            array, indices = self._find(pointers, mask)
            array[indices] = values.data[mask]


@contextlib.contextmanager
def _interpreting(body, memory):
    """Patches Triton's language once for a launch, where it would do so for every inner call."""
    replaced = {"cast_impl": _cast, "create_fp_to_fp": _cast, "create_dot": _dot}
    replaced |= {"create_masked_load": memory.load, "create_masked_store": memory.store}
    replaced["get_bf16"] = lambda x: TensorHandle(np.array([x], ml_dtypes.bfloat16), tl.bfloat16)
    with _one_kernel, contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        stack.callback(interpreter._patch_lang(body.fn).restore)
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", _index))
        stack.enter_context(mock.patch.multiple(_builder, create=True, create_fma=_fma, **replaced))
        stack.enter_context(mock.patch.object(interpreter, "_get_np_dtype", _numpy_dtype))
        stack.enter_context(mock.patch.object(interpreter.InterpretedFunction, "__call__", _call))
        yield


def _index(tensor):
    return tensor.handle.data.item()


def _call(function, *args, **keywords):
    return function.rewrite()(*args, **keywords)


def _run(launch, inputs, outputs):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)

    def on_host(inputs, outputs):
        memory, (inputs, outputs) = _Memory(), jax.tree.map(np.array, (inputs, outputs))
        sources = jax.tree.map(lambda x: memory.pointer(x, writable=False), inputs)
        sinks = jax.tree.map(lambda x: memory.pointer(x, writable=True), outputs)
        with _interpreting(launch.body, memory):
            _builder.set_grid_dim(launch.num_ctas, 1, 1)
            for block in range(launch.num_ctas):
                _builder.set_grid_idx(block, 0, 0)
                launch.body(sources, sinks, launch.static)
        return outputs

    dirty = jax.tree.map(lambda x: _garbage(x) if is_new(x) else x, outputs)
    return jax.pure_callback(on_host, shapes, inputs, dirty)


def _garbage(like):
    return np.full(like.shape, -(2**31) if like.dtype == np.int32 else np.nan, like.dtype)


Launch.run = _run
