"""Checks on shapes, dtypes and options. They run while tracing and read no array's values."""

import functools
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_attn.core.integers import MAX_TOKENS

INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(jnp.finfo(jnp.float32).max)
FLOAT32_TINY = float(jnp.finfo(jnp.float32).tiny)  # The least normal number.
FLOATS = (jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16), jnp.dtype(jnp.float32))
QUANTIZED = (jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2), jnp.dtype(jnp.int8))
KV_DTYPES = (*FLOATS, *QUANTIZED)

# An axis of any size is a letter, such as "B". An axis of known size is that number.
Axes = Sequence[int | str]


def shape(name: str, value: Any, *forms: Axes, why: str = "") -> None:
    """Requires `value` to have one of the given shapes."""
    if not any(_fits(tuple(value.shape), tuple(form)) for form in forms):
        wanted = " or ".join(f"[{', '.join(map(str, form))}]" for form in forms)
        reason = f" ({why})" if why else ""
        raise ValueError(f"{name} must have shape {wanted}{reason}, got {list(value.shape)}.")


@functools.lru_cache(maxsize=1024)
def _fits(sizes: tuple[int, ...], form: tuple[int | str, ...]) -> bool:
    return len(form) == len(sizes) and all(
        isinstance(want, str) or want == got for want, got in zip(form, sizes, strict=True)
    )


def is_array(name: str, value: Any) -> None:
    """Requires an array, or its shape and dtype. Converting one here could copy a whole pool."""
    if not hasattr(value, "shape"):
        raise ValueError(
            f"{name} must be an array, got {type(value).__name__}. Convert it with jnp.asarray()."
        )


def value_dim(name: str, values: Any, size: int) -> None:
    """Requires `values`, whose head size is `size`, to have some channels."""
    if not size:
        raise ValueError(
            f"{name} must have a head size of at least 1, got {list(values.shape)}. "
            "To attend to the keys themselves, pass them as v too."
        )


def dtype(name: str, got: DTypeLike, allowed: Sequence[np.dtype]) -> None:
    """Requires one of the given dtypes."""
    if jnp.dtype(got) not in allowed:
        raise ValueError(
            f"{name} must have dtype {' or '.join(d.name for d in allowed)}, got "
            f"{jnp.dtype(got).name}. Convert it with .astype()."
        )


def dtype_option(name: str, value: Any, allowed: Sequence[np.dtype]) -> np.dtype:
    """Returns the dtype that an option names, which must be one of those `allowed`."""
    try:
        found = None if value is None else jnp.dtype(value)
    except (TypeError, ValueError):
        found = None
    if found is None or found not in allowed:
        choices = " or ".join(f"jnp.{d.name}" for d in allowed)
        raise ValueError(f"{name} must be {choices}, got {value if found is None else found}.")
    return found


def _array(name: str, value: Any) -> jax.Array | np.ndarray:
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in value):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind in "OUS":
        raise ValueError(f"{name} must be an array, got {type(value).__name__}.")
    return array


def floats(name: str, value: Any, allowed: Sequence[np.dtype] = FLOATS) -> jax.Array:
    """Returns `value` as an array, which must have one of the `allowed` dtypes."""
    array = value if isinstance(value, jax.Array) else jnp.asarray(_array(name, value))
    dtype(name, array.dtype, allowed)
    return array


def float32(name: str, value: Any) -> jax.Array:
    """Returns floating-point `value` of any width as float32."""
    array = _array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} must have a floating-point dtype, got {array.dtype.name}.")
    return jnp.asarray(array, jnp.float32)


def integers(name: str, value: Any, *forms: Axes, why: str = "") -> jax.Array:
    """Returns integer `value` as int32. It must have one of the shapes, if any are given.

    Wider values saturate, so a bad index stays bad.
    """
    array = _array(name, value)
    if array.shape == (0,):
        array = _no_integers(forms)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"{name} must have an integer dtype, got {array.dtype.name}. "
            "Convert it with .astype(jnp.int32)."
        )
    if forms:
        shape(name, array, *forms, why=why)
    if isinstance(array, jax.Array) and array.dtype == np.int32 and not array.weak_type:
        return array  # Even a conversion that changes nothing takes an eager call 50 us.
    limits = jnp.iinfo(array.dtype)
    if limits.max > INT32_MAX:
        array = array.clip(max(limits.min, -INT32_MAX), INT32_MAX)
    return jnp.asarray(array.astype(np.int32))


def _no_integers(forms: Sequence[Axes]) -> np.ndarray:
    """Returns what `[]` means. NumPy gives it a float dtype, and one axis even as a table."""
    columns = forms[0][1:] if forms else ()
    return np.zeros((0, *(n if isinstance(n, int) else 1 for n in columns)), np.int32)


def _static(name: str, value: Any, kind: str = "a Python number") -> None:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{name} must be {kind}, got a traced array. Under jax.jit, close over it or list it "
            "in static_argnames."
        )


def _integer(name: str, value: Any, least: int) -> int:
    _static(name, value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    return int(value)


def count(name: str, value: Any, *, least: int = 1) -> int:
    """Returns `value` as a static int32 of at least `least`."""
    if (found := _integer(name, value, least)) > INT32_MAX:
        raise ValueError(f"{name} must be at most {INT32_MAX}, as indices are int32, got {found}.")
    return found


def optional_count(name: str, value: Any) -> int | None:
    """Returns a limit, with None for "not set". Limits past any context's length are capped."""
    return (
        None
        if value is None
        else min(_integer(f"{name} (None turns it off)", value, 1), MAX_TOKENS)
    )


def switch(name: str, value: Any) -> bool:
    """Returns `value` as a static boolean."""
    _static(name, value, "True or False")
    is_boolean_array = getattr(value, "dtype", None) == np.dtype(bool) and not value.shape
    if not (isinstance(value, bool) or is_boolean_array):
        raise ValueError(f"{name} must be True or False, got {type(value).__name__} {value!r}.")
    return bool(value)


def number(name: str, value: Any, *, positive: bool = False, optional: bool = True) -> float:
    """Returns `value` as a static, finite float. `optional` lets the error offer None instead."""
    _static(name, value)
    if isinstance(value, np.generic) and jnp.issubdtype(value.dtype, jnp.floating):
        value = float(value)  # bfloat16 is no `numbers.Real`.
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not abs(value) <= sys.float_info.max or (positive and value <= 0):
        kind = "positive" if positive else "finite"
        raise ValueError(f"{name} must be a {kind} number{' or None' * optional}, got {value!r}.")
    return float(value)


def factor(name: str, value: Any, *, optional: bool = True) -> float:
    """Like `number`, for one that multiplies in float32. A subnormal one is 0, as in JAX."""
    found = number(name, value, optional=optional)
    if abs(found) > FLOAT32_MAX:
        raise ValueError(f"{name} must fit in float32, within ±{FLOAT32_MAX:.2g}, got {found:g}.")
    return found if abs(found) >= FLOAT32_TINY else 0.0


def scale(value: Any, default: float) -> tuple[float, jax.Array | None]:
    """Returns `scale` as the product of a static number and, if it is an array, that array."""
    if not isinstance(value, jax.Array | np.ndarray):
        return default if value is None else factor("scale", value), None
    traced = float32("scale", value)
    shape("scale", traced, ())
    return 1.0, traced


def layer(value: Any, num_layers: int | None, pool: str, fix: str) -> tuple[jax.Array, ...]:
    """Returns the index that selects a layer of `pool`. `fix` says how to give it a layer axis."""
    if num_layers is None:
        if value is not None:
            raise ValueError(
                f"layer was given, but {pool} has no layer axis. Leave it out, or {fix}."
            )
        return ()
    if value is None:
        raise ValueError(f"layer is needed: {pool} has {num_layers} layers. Pass layer=.")
    if isinstance(value, int | np.integer) and not 0 <= value < num_layers:
        raise ValueError(f"layer must be in [0, {num_layers}), got {value}.")
    return (integers("layer", value, ()),)


def flags(name: str, value: Any) -> jax.Array:
    """Returns boolean or integer `value` as booleans."""
    array = _array(name, value)
    if array.size and array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must have dtype bool, got {array.dtype.name}.")
    return jnp.asarray(array.astype(bool))


def booleans(name: str, value: Any, *, fix: str) -> jax.Array:
    """Returns a mask. Integers are refused, since they are likely to be meant as indices."""
    array = _array(name, value)
    if array.dtype != bool:
        raise ValueError(f"{name} must be a boolean mask, got {array.dtype.name}. {fix}.")
    return jnp.asarray(array)


def parameter(name: str, value: Any) -> jax.Array:
    """Like `float32`, but leaves a narrower dtype for the kernel to widen, which saves a launch."""
    array = _array(name, value)
    return jnp.asarray(array) if array.dtype in FLOATS else float32(name, array)
