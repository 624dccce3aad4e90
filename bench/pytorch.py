"""The way to peers that are PyTorch libraries. None of them need be installed."""

import importlib
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp


def obstacle(module: str, package: str, *, on_gpu: bool) -> str | None:
    """Says why a peer cannot run here, or returns None."""
    if not on_gpu:
        return "needs a GPU"
    installed = all(map(importlib.util.find_spec, ("torch", module)))
    return None if installed else f"needs PyTorch and {package}"


def load() -> Any:
    """Returns the `torch` module."""
    return importlib.import_module("torch")


def from_jax(arrays: Any) -> Any:
    """Returns a pytree of tensors that share the arrays' memory."""
    return jax.tree.map(load().from_dlpack, arrays)


def to_jax(tensors: Any) -> Any:
    """Waits for PyTorch's kernels, and does the reverse."""
    load().cuda.synchronize()
    return jax.tree.map(jnp.from_dlpack, tensors)
