"""The soft cap, `cap * tanh(x / cap)`, without the hardware's tanh, which has only 11 good bits.

Below half the cap it is a polynomial. Beyond, it is a closed form, which cancels near 0 and takes
the special function unit twice.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention import softmax
from pallas_attn.attention.softmax import LOG2E
from pallas_attn.core import series
from pallas_attn.parts.mosaic import lanes
from pallas_attn.parts.mosaic.online_softmax import FUSED_LIMIT, OnlineSoftmax, Running, Weighed
from pallas_attn.parts.mosaic.registers import WGMMA

_MOST_CHANNELS = 128  # Wider heads have no registers for a branch.
_MODERATE = 2.0**12  # Within this factor of 1, a cap's ninth power is a float32.

# The polynomial drifts below -cap / 2, and then falls for ever. In a row whose largest logit is
# this far above -cap / 2, that changes a key's weight by under 2^-25 of the largest.
_NEGLIGIBLE_BELOW = 10.0


def with_cap(plain: OnlineSoftmax, cap: float, head_dim: int) -> OnlineSoftmax:
    """Returns the softmax that caps the logits of a `plain` one, which is not fused."""
    fields: Any = vars(plain) | {"cap": cap}
    is_bound_by_softmax = plain.layout is WGMMA and head_dim <= _MOST_CHANNELS
    if not (is_bound_by_softmax and 2 * _NEGLIGIBLE_BELOW < cap <= FUSED_LIMIT / LOG2E):
        return _CapFirst(**fields)
    scale = plain.scale
    if isinstance(scale, float) and cap / _MODERATE <= scale <= cap * _MODERATE:
        return _CapLast(**fields | {"fused": True}, early_scale=None)
    return _CapLast(**fields | {"fused": True, "scale": 1.0}, early_scale=scale)


def capped(x: jax.Array, cap: float) -> jax.Array:
    """Returns `cap * tanh(x / cap)`, by both formulas."""
    far = _closed_form(x, cap)
    square = jnp.square(x * (1 / cap))
    return jnp.where(square < 0.25, x * series.evaluate(series.TANH, square), far)


def _closed_form(x: jax.Array, cap: float) -> jax.Array:
    growth = jnp.exp2(x * (2 * LOG2E / cap))
    return cap - 2 * cap * jnp.square(lax.rsqrt(growth + 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CapFirst(OnlineSoftmax):
    """Takes both formulas of every logit. It serves any cap."""

    cap: float

    def logits(self, scores: jax.Array, k_scales_smem: Any) -> jax.Array:
        return softmax.cap_logits(super().logits(scores, k_scales_smem), self.cap, capped)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CapLast(OnlineSoftmax):
    """Caps each row's maximum, and then each score on its way to its exponent.

    The cap keeps the order of scores. So the maxima also tell whether a warp needs the closed form,
    and most skip it. A row has the same bits either way.

    Attributes:
      early_scale: What multiplies the scores first, if the scale is not static.
    """

    cap: float
    early_scale: Any

    @property
    def _limit(self) -> float:
        """The cap, on scores."""
        return float(self.cap / self.scale)

    def logits(self, scores: jax.Array, k_scales_smem: Any) -> jax.Array:
        scores = super().logits(scores, k_scales_smem)
        if self.early_scale is None:
            return scores
        return scores * self.per_row(self.early_scale, scores)

    def row_max(self, logits: jax.Array, running: Running) -> jax.Array:
        """Returns this tile's own maxima, not yet capped."""
        return self._maxima(logits)

    def step(
        self, logits: jax.Array, row_max: jax.Array, running: Running, v_scales_smem: Any
    ) -> Weighed:
        limit = self._limit
        gain = self._gain
        sees_none = row_max == -jnp.inf
        new_max = jnp.maximum(running.row_max, _keep_masked(row_max, capped(row_max, limit)))
        offset = self.per_row(self._boost - jnp.maximum(new_max, -limit) * gain, logits)
        is_low = ~sees_none & (new_max < _NEGLIGIBLE_BELOW / self.scale - limit / 2)

        def by_polynomial(x: jax.Array) -> jax.Array:
            powers = reversed(range(len(series.TANH)))
            terms = zip(series.TANH, powers, strict=True)
            folded = tuple(gain * c / limit ** (2 * power) for c, power in terms)
            return x * series.evaluate(folded, jnp.square(x)) + offset

        def by_either(x: jax.Array) -> jax.Array:
            x = lax.optimization_barrier(x)  # Or the polynomial is taken before the branch.
            least = self.per_row(jnp.where(is_low, new_max * 0 - limit / 2, -jnp.inf), x)
            is_far = (x >= limit / 2) | ((x < least) & (x != -jnp.inf))
            near = lax.optimization_barrier(by_polynomial(x))  # Or its last sum is rounded apart.
            return jnp.where(is_far, _closed_form(x, limit) * gain + offset, near)

        def weights(exponents: Any) -> jax.Array:
            return jnp.exp2(exponents(logits))

        has_far = lanes.any_in_warp((row_max >= limit / 2) | is_low, interpret=self.interpret)
        branches = (functools.partial(weights, x) for x in (by_either, by_polynomial))
        return self._add_weights(lax.cond(has_far, *branches), new_max, running, v_scales_smem)


def _keep_masked(scores: jax.Array, logits: jax.Array) -> jax.Array:
    return jnp.where(scores == -jnp.inf, scores, logits)
