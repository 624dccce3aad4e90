"""The gated delta rule for one token of one value head. It runs in XLA and in kernels."""

import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core import series

NORM_EPSILON = 1e-6


class Raw(NamedTuple):
    """What the model's projections give. Shapes are for one token and head."""

    q: Any  # [K]
    k: Any  # [K]
    v: Any  # [V]
    a: Any  # [K], or [] if the head has one decay.
    b: Any  # []


class Parameters(NamedTuple):
    """What all tokens of a head share."""

    A_log: Any  # []
    dt_bias: Any  # Shaped like `Raw.a`.
    scale: Any  # None, or a scalar that multiplies `Activations.scale`.


class Token(NamedTuple):
    """A `Raw` after the activations, in float32."""

    q: Any
    k: Any
    v: Any
    decay: Any
    beta: Any


@dataclasses.dataclass(frozen=True)
class Activations:
    """The static options that turn raw inputs into a token.

    Attributes:
      softplus_beta: It and its inverse are normal float32 numbers.
      linear_from: Past this, softplus(x) is x. It is the threshold over beta.
      max_beta: 1, or 2 if a write may turn the state's sign.
    """

    scale: float
    l2norm: bool
    lower_bound: float | None
    softplus_beta: float
    linear_from: float
    max_beta: float

    def __call__(self, raw: Raw, parameters: Parameters) -> Token:
        """Applies the norms, the scale and both gates."""
        (q, k, v, a, b), (a_log, dt_bias, scale) = jax.tree.map(
            lambda x: x.astype(jnp.float32), (raw, parameters)
        )
        if self.l2norm:
            q, k = (x * inverse_norm(x) for x in (q, k))
        q *= self.whole_scale(scale)
        log_decay = self.log_decay(a + dt_bias, jnp.exp(a_log))
        return Token(q, k, v, _decay(log_decay), self.beta(b))

    def whole_scale(self, traced: jax.Array | None) -> jax.Array | float:
        """Returns what multiplies q, given `Parameters.scale`."""
        return self.scale if traced is None else self.scale * traced

    def beta(self, b: jax.Array) -> jax.Array:
        """Returns the write strength."""
        return self.max_beta * lax.logistic(b)

    def log_decay(self, x: jax.Array, rate: jax.Array, divide: Any = operator.truediv) -> jax.Array:
        """Returns g, given `a + dt_bias` and `exp(A_log)`. A kernel may bring a faster division."""
        if self.lower_bound is not None:
            return self.lower_bound * divide(1.0, 1 + jnp.exp(-(rate * x)))
        bend = _log1p(jnp.exp(-jnp.abs(self.softplus_beta * x)), divide)
        softplus = jnp.maximum(x, 0) + bend * (1 / self.softplus_beta)
        return -rate * jnp.where(x > self.linear_from, x, softplus)


def inverse_norm(x: jax.Array) -> jax.Array:
    """Returns what normalises the last axis."""
    return lax.rsqrt((x * x).sum(-1) + NORM_EPSILON)


def _decay(g: jax.Array) -> jax.Array:
    """Returns e^g for g <= 0.

    A slow decay acts on the same entry thousands of times, and so multiplies any bias in its last
    bits. A GPU's exponential has one, and so has the logarithm of a rounded 1 + x. Series don't.
    """
    return jnp.where(g > -1 / 8, series.evaluate(series.EXP, g), jnp.exp(g))


def _log1p(x: jax.Array, divide: Any) -> jax.Array:
    """Returns ln(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)). Mosaic has no log1p."""
    z = divide(x, 2 + x)
    return z * series.evaluate(series.ATANH, z * z)


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """The update of one head's state. A kernel overrides how values meet in its registers.

    Attributes:
      k_axis: Which of the state's two axes is K.
    """

    k_axis: int

    def spread(self, x: jax.Array, axis: int, state: jax.Array) -> jax.Array:
        """Repeats a vector that lies along one axis of `state`."""
        return lax.broadcast_in_dim(x, state.shape, (axis,))

    def sum_keys(self, x: jax.Array) -> jax.Array:
        """Sums over K."""
        return x.sum(self.k_axis)

    def update(self, state: jax.Array, token: Token) -> jax.Array:
        """Returns the next state. Value channels do not mix, so it may hold only some of them."""
        decay = token.decay
        state *= self.spread(decay, self.k_axis, state) if decay.shape else decay
        k = self.spread(token.k, self.k_axis, state)
        correction = token.beta * (token.v - self.sum_keys(state * k))
        return state + k * self.spread(correction, 1 - self.k_axis, state)

    def output(self, state: jax.Array, token: Token) -> jax.Array:
        """Returns a token's output, from the state that it has updated."""
        return self.sum_keys(state * self.spread(token.q, self.k_axis, state))
