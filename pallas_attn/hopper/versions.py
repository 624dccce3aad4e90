"""What differs between the supported versions of Pallas."""

from typing import Any

import jax
from jax.experimental import pallas
from jax.experimental.pallas import mosaic_gpu

_plgpu: Any = mosaic_gpu
_SINCE_0_12 = hasattr(mosaic_gpu, "store")

# From 0.12, inline code counts as writing a reference unless it says otherwise.
READ_ONLY = _plgpu.RefType(write=False) if _SINCE_0_12 else _plgpu.RefType()

# Its place in `mosaic_gpu` is deprecated from 0.12.2.
RefUnion: Any = getattr(pallas, "RefUnion", None) or _plgpu.RefUnion


def store_small(ref: Any, value: jax.Array) -> None:
    """Stores an array too small for a full-width transfer, which 0.12 must be told to accept."""
    if _SINCE_0_12 and value.ndim:
        _plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
