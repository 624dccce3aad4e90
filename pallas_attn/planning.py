"""Array programs for planners. Their inputs are tiny, so their cost is their number of launches."""

import jax
import jax.numpy as jnp

# Up to this length, comparing all pairs is one launch, where a cumsum or a sort is several.
_MAX_QUADRATIC = 1024


def running_sums(x: jax.Array) -> jax.Array:
    """Returns the sums of `x[:0]`, `x[:1]` and so on, up to all of `x`."""
    if len(x) > _MAX_QUADRATIC:
        return jnp.cumulative_sum(x, include_initial=True)
    return jnp.where(jnp.tri(len(x) + 1, len(x), -1, bool), x[None], 0).sum(axis=1)


def descending_order(keys: jax.Array) -> jax.Array:
    """Returns the indices that sort `keys` from the largest down, with ties in order."""
    if len(keys) > _MAX_QUADRATIC:
        return jnp.argsort(-keys)
    index = jnp.arange(len(keys))
    before = jnp.where(index < index[:, None], keys >= keys[:, None], keys > keys[:, None])
    return jnp.where(before.sum(axis=1) == index[:, None], index, 0).sum(axis=1)
