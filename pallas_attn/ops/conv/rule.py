"""One token's output. It runs in XLA and in Mosaic."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp


def output(
    inputs: Sequence[jax.Array],
    taps: Sequence[jax.Array],
    bias: jax.Array | None,
    *,
    silu: bool,
    divide: Any = operator.truediv,
) -> jax.Array:
    """Takes float32 inputs, oldest first. A kernel may bring a faster division."""
    total = functools.reduce(operator.add, (x * tap for x, tap in zip(inputs, taps, strict=True)))
    if bias is not None:
        total += bias
    return divide(total, 1 + jnp.exp(-total)) if silu else total
