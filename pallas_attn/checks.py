"""Checks on shapes, dtypes and options. They run while tracing and read no array's values."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

INT32_MAX = 2**31 - 1
FLOATS = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))
FP8 = jnp.dtype(jnp.float8_e4m3fn)

# An axis of any size is a letter, such as "B". An axis of known size is that number.
Axes = Sequence[int | str]


def shape(name: str, value: Any, *forms: Axes, why: str = "") -> None:
    """Requires `value` to have one of the given shapes."""

    def fits(form: Axes) -> bool:
        return len(form) == len(value.shape) and all(
            isinstance(want, str) or want == got
            for want, got in zip(form, value.shape, strict=True)
        )

    if not any(map(fits, forms)):
        wanted = " or ".join(f"[{', '.join(map(str, form))}]" for form in forms)
        reason = f" ({why})" if why else ""
        raise ValueError(f"{name} must have shape {wanted}{reason}, got {list(value.shape)}.")


def dtype(name: str, got: DTypeLike, allowed: Sequence[np.dtype]) -> None:
    """Requires one of the given dtypes."""
    if jnp.dtype(got) not in allowed:
        raise ValueError(
            f"{name} must have dtype {' or '.join(d.name for d in allowed)}, got "
            f"{jnp.dtype(got).name}. Convert it with .astype()."
        )


def _array(name: str, value: Any) -> jax.Array | np.ndarray:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in value):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind in "OUS":
        raise ValueError(f"{name} must be an array, got {type(value).__name__}.")
    return array


def floats(name: str, value: Any, *, fp8: bool = False) -> jax.Array:
    """Returns `value` as a bfloat16, float16 or float32 array, or an FP8 one if that is allowed."""
    array = jnp.asarray(_array(name, value))
    dtype(name, array.dtype, (*FLOATS, FP8) if fp8 else FLOATS)
    return array


def float32(name: str, value: Any) -> jax.Array:
    """Returns floating-point `value` of any width as float32."""
    array = _array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must have a floating-point dtype, got {array.dtype.name}.")
    return jnp.asarray(array, jnp.float32)


def integers(name: str, value: Any) -> jax.Array:
    """Returns integer `value` as int32. Wider values saturate, so a bad index stays bad."""
    array = _array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"{name} must have an integer dtype, got {array.dtype.name}. "
            "Convert it with .astype(jnp.int32)."
        )
    limits = jnp.iinfo(array.dtype)
    if limits.max > INT32_MAX:
        array = array.clip(max(limits.min, -INT32_MAX), INT32_MAX)
    return jnp.asarray(array.astype(np.int32))


def _static(name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{name} must be a Python number, got a traced array. Under jax.jit, close over "
            "it or list it in static_argnames."
        )


def count(name: str, value: Any) -> int:
    """Returns `value` as a static integer of at least 1."""
    _static(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be an integer of at least 1, got {value!r}.")
    return int(value)


def optional_count(name: str, value: Any) -> int | None:
    """Like `count`, with None for "not set". Counts past any context's length are capped."""
    return None if value is None else min(count(f"{name} (None turns it off)", value), 2**30)


def number(name: str, value: Any, *, positive: bool = False) -> float:
    """Returns `value` as a static, finite float."""
    _static(name, value)
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not math.isfinite(value) or (positive and value <= 0):
        kind = "positive" if positive else "finite"
        raise ValueError(f"{name} must be a {kind} number or None, got {value!r}.")
    return float(value)
