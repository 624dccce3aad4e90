"""Taking a batch a few rows at a time, so that its scratch memory is bounded."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.integers import ceil_div

Take = Callable[[Any], Any]  # Returns one round's rows of each array in a pytree.


def in_rounds(run: Callable[[Take], Any], size: int, step: int) -> Any:
    """Returns the results of `size` rows, of which each call of `run` gives `step`."""
    if step == size:
        return run(lambda tree: tree)

    def run_from(first: Any) -> Any:
        return run(lambda tree: jax.tree.map(lambda x: _some_rows(x, first, step), tree))

    def add_round(number: jax.Array, results: Any) -> Any:
        first = jnp.minimum(number * step, size - step)  # The last may repeat a few rows.

        def put(whole: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(whole, part, first, axis=0)

        return jax.tree.map(put, results, run_from(first))

    one_round = jax.eval_shape(run_from, 0)
    empty = jax.tree.map(lambda x: lax.empty((size, *x.shape[1:]), x.dtype), one_round)
    return lax.fori_loop(0, ceil_div(size, step), add_round, empty)


def _some_rows(x: jax.Array, first: Any, count: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, first, count)
