"""The online softmax of a block of query rows, in registers. It knows no stream and no matmul.

With m a row's running maximum, l its running sum and O its running output:

    X     = mask(scale * S)            logits, and then a mask
    m'    = max(m, max(X))             row_max
    P     = exp(X - m')                step
    alpha = exp(m - m')                step, as `rescale`
    l'    = alpha l + sum(P)           step, as a Kahan sum
    O'    = alpha O + P V              whoever holds O
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention import softmax
from pallas_attn.attention.softmax import FLOAT16_BOOST, LEAST_UNIT, LOG2E
from pallas_attn.parts.mosaic import lanes
from pallas_attn.parts.mosaic.registers import WGMMA, load_per_column, per_row_of, spread

# Up to this exponent, one multiply-add is as good as subtracting the maximum first.
FUSED_LIMIT = 128.0


class Running(NamedTuple):
    """A softmax between tiles, with one number for each row."""

    row_max: jax.Array
    row_sum: jax.Array  # In WGMMA's layout, each lane's share of it.
    compensation: jax.Array  # Kahan's, for `row_sum`, which would drift over a thousand tiles.
    unit: Any = None  # With per-token V scales, each row of O counts in multiples of this.


class Weighed(NamedTuple):
    """A tile after its softmax. O has yet to be multiplied by `rescale`."""

    p: jax.Array
    rescale: jax.Array
    running: Running


class RowTotals(NamedTuple):
    """A softmax after its last tile. O times `factor` is the `acc` of a `softmax.State`."""

    factor: Any
    row_max: jax.Array
    row_sum: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlineSoftmax:
    """How one block's scores become weights.

    Attributes:
      layout: That of the scores.
      scale: What turns scores into logits, apart from per-token scales. One, or one per row.
      p_dtype: That in which P will be multiplied.
      has_unit: Whether V has per-token scales.
      fused: Whether the scale waits until one multiply-add takes a score to its exponent, which
        saves two operations in six, or 4% on a prompt of 8192.
        It needs a positive scale.
      compensates: Whether the sum is Kahan's, which even a tile with no visible key can change.
      interpret: Whether this runs in the interpreter.
    """

    layout: Any
    scale: Any
    p_dtype: Any
    has_unit: bool
    fused: bool
    compensates: bool
    interpret: bool

    @property
    def _boost(self) -> int:
        return FLOAT16_BOOST if self.p_dtype == jnp.float16 and not self.has_unit else 0

    @property
    def _gain(self) -> Any:
        """What turns a difference of `logits` into a power of 2."""
        return self.scale * LOG2E if self.fused else LOG2E

    def per_row(self, x: Any, like: jax.Array) -> Any:
        """Repeats one number for each row along it. One for all rows stays as it is."""
        return spread(self.layout, x, like) if jnp.ndim(x) else x

    def start(self, rows: int) -> Running:
        """Returns the softmax of no keys."""
        zeros = per_row_of(self.layout, rows, 0.0)
        row_max = per_row_of(self.layout, rows, softmax.NO_LOGIT)
        return Running(row_max, zeros, zeros, zeros if self.has_unit else None)

    def logits(self, scores: jax.Array, k_scales_smem: Any) -> jax.Array:
        """Returns a tile's logits. If `fused`, they and their maxima lack the scale."""
        if k_scales_smem is not None:
            scores *= load_per_column(self.layout, k_scales_smem, scores)
        if self.fused:
            return scores
        return scores * self.per_row(self.scale, scores)

    def row_max(self, logits: jax.Array, running: Running) -> jax.Array:
        """Returns each row's largest logit so far."""
        return jnp.maximum(running.row_max, self._maxima(logits))

    def _maxima(self, x: jax.Array) -> jax.Array:
        return lanes.row_maxima(x) if self.layout is WGMMA else x.max(axis=1)

    def _own_sums(self, x: jax.Array) -> jax.Array:
        return (
            lanes.own_sums(x, interpret=self.interpret) if self.layout is WGMMA else x.sum(axis=1)
        )

    def step(
        self, logits: jax.Array, row_max: jax.Array, running: Running, v_scales_smem: Any
    ) -> Weighed:
        """Weighs a tile's keys."""
        p = jnp.exp2(self._exponents(logits, row_max, self._gain))
        return self._add_weights(p, row_max, running, v_scales_smem)

    def _add_weights(
        self, p: jax.Array, row_max: jax.Array, running: Running, v_scales_smem: Any
    ) -> Weighed:
        old_max, row_sum, compensation, unit = running
        rescale = jnp.exp2((old_max - row_max) * self._gain)
        row_sum *= rescale
        if self.compensates:
            compensation *= rescale
            row_sum, compensation = softmax.kahan_add(row_sum, compensation, self._own_sums(p))
        else:
            row_sum += self._own_sums(p)
        if self.has_unit:
            p, rescale, unit = self._fold_v_scales(v_scales_smem, p, rescale, unit)
        return Weighed(p, rescale, Running(row_max, row_sum, compensation, unit))

    def _exponents(self, logits: jax.Array, row_max: jax.Array, gain: Any) -> jax.Array:
        """Returns `(logits - row_max) * gain + boost`."""
        per_row = functools.partial(self.per_row, like=logits)
        if not self.fused:
            exponents = (logits - per_row(row_max)) * gain
            return exponents + self._boost if self._boost else exponents
        # `logits * gain - row_max * gain` cancels if the maximum is large. Such a row has it
        # subtracted first, in a branch that most warps skip. The branch costs up to 3%.
        large = jnp.abs(row_max * gain) > FUSED_LIMIT
        subtracted = jnp.where(large, row_max, 0.0)
        needed = lanes.any_in_warp(large, interpret=self.interpret)
        logits = lax.cond(needed, lambda: logits - per_row(subtracted), lambda: logits)
        return logits * per_row(gain) + per_row((subtracted - row_max) * gain + self._boost)

    def _fold_v_scales(
        self, scales_smem: Any, p: jax.Array, rescale: jax.Array, unit: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Multiplies P by V's per-token scales, and keeps the product within float16.

        Each row of P and of O counts in a unit u, which follows its largest product so far:

            u'     = max(alpha u, max(P * scales) / 2^14)
            P'     = P * scales / u'
            alpha' = alpha u / u'
        """
        p *= load_per_column(self.layout, scales_smem, p)
        old_unit = unit * rescale
        largest = jnp.maximum(self._maxima(p), LEAST_UNIT)
        unit = jnp.maximum(old_unit, largest * 2.0**-FLOAT16_BOOST)
        inverse = 1 / unit
        p *= self.per_row(inverse, p)
        rescale = jnp.where(old_unit == unit, 1.0, old_unit * inverse)  # `inverse` is rounded.
        return p, rescale, unit

    def totals(self, running: Running, v_scale: Any, bad_page: jax.Array) -> RowTotals:
        """Ends the softmax, in NaN after a `bad_page`. All values share `v_scale`."""
        row_max, row_sum, _, unit = running
        if self.layout is WGMMA:
            row_sum = lanes.join(row_sum, interpret=self.interpret)
        unboost = 2.0**-self._boost
        if self.fused:
            row_max = jnp.where(row_max == softmax.NO_LOGIT, row_max, row_max * self.scale)
        factor = unit if self.has_unit else v_scale * unboost
        return RowTotals(factor, row_max, jnp.where(bad_page, jnp.nan, row_sum * unboost))
