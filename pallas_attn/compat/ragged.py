"""What the adapters of JAX's paged kernels and of their version 3 share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.cache.paged import PagedKVCache
from pallas_attn.core import boundary, checks
from pallas_attn.core.integers import within

_LEAST_MASK = -1e4  # Above this, a caller may mean masked keys to keep some weight.


class Scales(NamedTuple):
    """The static scales of a ragged call. They apply to a pool of any dtype."""

    logits: float
    values: jax.Array | None

    @classmethod
    def check(cls, sm_scale: Any, k_scale: Any, v_scale: Any) -> "Scales":
        """Returns those that a call's arguments give."""
        scale = checks.number("sm_scale", sm_scale, optional=False)
        scale *= 1.0 if k_scale is None else checks.number("k_scale", k_scale)
        scale = checks.factor("sm_scale" if k_scale is None else "sm_scale times k_scale", scale)
        return cls(
            scale, None if v_scale is None else jnp.float32(checks.factor("v_scale", v_scale))
        )

    def cache(self, pool: jax.Array) -> PagedKVCache:
        """Returns the cache of an interleaved pool. Only a quantised one can hold V's scale."""
        v_scale = self.values if pool.dtype in checks.QUANTIZED else None
        return PagedKVCache(pool, None, v_scale=v_scale, layout="interleaved")

    def output(self, out: jax.Array, pool: jax.Array) -> jax.Array:
        """Returns the output with V's scale, if that cache left it out."""
        if self.values is None or pool.dtype in checks.QUANTIZED:
            return out
        return (out.astype(jnp.float32) * self.values).astype(out.dtype)


def live_requests(
    lens: jax.Array, offsets: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Empties the requests from number `count` on. A wild count makes the offsets invalid."""
    return boundary.call(_live_requests, None, lens, offsets, count)


def _live_requests(
    _: None, lens: jax.Array, offsets: jax.Array, live: jax.Array
) -> tuple[jax.Array, jax.Array]:
    index = jnp.arange(len(offsets))
    offsets = jnp.where(within(live, 0, len(offsets)), offsets[jnp.minimum(index, live)], -1)
    return jnp.where(index[:-1] < live, lens, 0), offsets


def check_mask_value(value: Any) -> None:
    """Requires a `mask_value` that means a weight of 0."""
    if value is not None and not float(value) <= _LEAST_MASK:
        raise NotImplementedError(
            f"mask_value must be None or a number of at most {_LEAST_MASK:g}, got {value!r}. "
            "Masked keys always get a weight of 0 here, so leave it out."
        )


def check_pool(name: str, pool: Any, form: checks.Axes) -> jax.Array:
    """Returns a pool of the given shape."""
    array = checks.floats(name, pool, checks.KV_DTYPES)
    checks.shape(name, array, form)
    return array
