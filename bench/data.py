"""Random data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit(static_argnums=(1, 2, 3))
def normal(seed: int, shape: tuple[int, ...], dtype: Any, deviation: float = 1) -> jax.Array:
    """Returns normal data."""
    unit = jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.float32)
    return (unit * deviation).astype(dtype)


def log_normal(size: int, mean: float) -> tuple[int, ...]:
    """Returns lengths whose logarithms have a standard deviation of 1."""
    draws = np.random.default_rng(size).lognormal(size=size)
    return tuple(np.rint(draws * (mean / draws.mean())).clip(1).astype(int).tolist())
