"""The backward pass as the back ends receive it, and its formulas.

With Z = scale * Q K^T, and X the logits that any cap makes of it:

    P     = exp(X - lse)                      0 for hidden keys
    delta = sum(dO * O) - dlse                for each row
    dZ    = P * (dO V^T - delta) * dX/dZ      under a cap, dX/dZ = 1 - (X / cap)^2
    dQ    = scale * dZ K        dK = scale * dZ^T Q        dV = P^T dO

A sink is a key with a fixed logit and a value of 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.attention import softmax


class Saved(NamedTuple):
    """A call's arrays with its tokens flattened, its results and their cotangents."""

    q: Any  # [N, Hq, D]
    k: Any  # [M, Hkv, D]
    v: Any
    scale: Any  # As in `Operands`, like `mask`.
    mask: Any
    out: Any
    lse: Any
    d_out: Any
    d_lse: Any  # None if the caller did not ask for the log-sum-exp.


def delta(out: jax.Array, d_out: jax.Array, d_lse: jax.Array | None) -> jax.Array:
    """Returns what the softmax takes from the gradient of each of a row's weights."""
    total = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(axis=-1)
    return total if d_lse is None else total - d_lse


def cap_slope(logits: jax.Array, soft_cap: float) -> jax.Array:
    """Returns dX/dZ. Under a cap beyond float32's range, the inverse is 0 and so the slope 1."""
    return 1 - jnp.square(logits * (1 / soft_cap))


def sinks_gradient(sinks: jax.Array, saved: Saved) -> jax.Array:
    """Where a sink has all the weight, the output is 0 whatever its cotangent holds."""
    weights = softmax.exp(jnp.minimum(sinks, -softmax.NO_LOGIT) - saved.lse)
    d_out = jnp.where(saved.out == 0, 0, saved.d_out)
    terms = -weights * delta(saved.out, d_out, saved.d_lse)
    return jnp.where(saved.lse == -jnp.inf, 0.0, terms).sum(axis=0)
