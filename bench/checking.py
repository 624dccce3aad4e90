"""Whether a contender's results count."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_TOLERANCE = 1e-2  # Relative L2 error of a request or a packed token. bfloat16 rounding gives 3e-3.
_NEAR_TIES = 1  # In a row of a selection, whose last place float32 rounding may decide.


@jax.jit
def _errors(got: jax.Array, want: jax.Array) -> jax.Array:
    want = want.reshape(len(want), -1)
    difference = got.astype(want.dtype).reshape(want.shape) - want
    return jnp.linalg.norm(difference, axis=1) / jnp.linalg.norm(want, axis=1)


@jax.jit
def _most_missing(got: jax.Array, want: jax.Array) -> jax.Array:
    found = jax.vmap(functools.partial(jnp.isin, method="binary_search"))(want, got)
    return (~found).sum(axis=1).max()


def fault(results: Iterable[Any], want: Any, tolerance: float = _TOLERANCE) -> str | None:
    """Says what is wrong with the results, if anything. Each is a pytree like `want`.

    An array of integers is a selection for each row.
    """
    if getattr(want, "dtype", None) == jnp.int32:
        missing = max(jax.device_get([_most_missing(result, want) for result in results]))
        return f"left out {missing} tokens of a row" if missing > _NEAR_TIES else None
    errors = jax.tree.leaves([jax.tree.map(_errors, result, want) for result in results])
    error = np.concatenate(jax.device_get(errors)).max()
    if error <= tolerance:
        return None
    return f"gave a wrong result: relative error {error:.3g} > {tolerance}"


def refusal(error: Exception) -> str:
    """Says in one line why a contender did not run."""
    return f"refused: {(str(error) or repr(error)).splitlines()[0]}"
