"""The online softmax over tiles: two WGMMAs, and what happens between them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn import softmax
from pallas_attn.hopper.pages import PageStream, Tile
from pallas_attn.hopper.registers import COLUMNS, WGMMA, empty_state, iota
from pallas_attn.masks import within
from pallas_attn.softmax import LOG2E, State, per_row

# float16 loses precision below 2^-14 and has room up to 2^15. So weights, which are at most 1,
# are multiplied by 2^14 first, and so are queries, once each row's largest is near 1.
_FLOAT16_BOOST = 14

_CHUNK = 64  # The fewest keys that a WGMMA takes from a swizzled tile.

# tanh(y) / y as a series in y^2, highest power first. It is good to float32 for |y| < 1/2.
_TANH_SERIES = (21844 / 6081075, -1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)


class Running(NamedTuple):
    """A softmax between tiles."""

    state: State
    residue: jax.Array  # What rounding took from `row_sum`. A thousand tiles would add it up.


def stage_queries(q: jax.Array, q_smem: Any) -> jax.Array | float:
    """Stores queries for WGMMA. Returns the factor that restores each row's scores.

    They must not stay in registers: ptxas 12.9 and 13.0 can overwrite a WGMMA's register operand
    while a later turn of the loop still needs it.

    bfloat16 queries meet an FP8 cache in float16. Multiplying each row by a power of two makes
    that exact, whatever its range, for every channel within 2^-28 of the row's largest.
    """
    factor: jax.Array | float = 1.0
    if q.dtype != q_smem.dtype:
        largest = jnp.abs(q).max(axis=1).astype(jnp.float32)
        exponent = lax.bitcast_convert_type(largest, jnp.int32) >> 23
        exponent = jnp.maximum(exponent - _FLOAT16_BOOST, 1)
        factor = lax.bitcast_convert_type(exponent << 23, jnp.float32)
        inverse = lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)
        q *= per_row(inverse.astype(q.dtype), q)
    plgpu.commit_smem()  # Every warp has finished with the last queries.
    q_smem[...] = q.astype(q_smem.dtype)
    plgpu.commit_smem()
    return factor


def _per_key(ref: Any, like: jax.Array) -> jax.Array:
    row = plgpu.load(ref, layout=COLUMNS, optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(row, like.shape, [1]), WGMMA)


@dataclasses.dataclass(frozen=True)
class Attender:
    """A block of queries, ready to take tiles from a stream.

    Attributes:
      stream: Where keys and values come from.
      q_smem: The queries.
      scale: What turns scores into logits, apart from per-token scales. One, or one per row.
      soft_cap: The cap on logits, if any.
      visible: The range of keys that each row sees.
      shared: A range of keys that all rows see. Tiles within it need no mask.
    """

    stream: PageStream
    q_smem: Any
    scale: Any
    soft_cap: float | None
    visible: tuple[jax.Array, jax.Array]
    shared: tuple[jax.Array, jax.Array]

    @property
    def _boost(self) -> int:
        return _FLOAT16_BOOST if self.q_smem.dtype == jnp.float16 else 0

    def start(self) -> Running:
        """Returns the running state of no keys."""
        state = empty_state(self.q_smem.shape, WGMMA)
        return Running(state, state.row_sum)

    def add_tile(self, tile: Tile, running: Running) -> Running:
        """Adds a tile's keys to a running state."""
        logits = self._logits(tile)
        row_max = jnp.maximum(running.state.row_max, logits.max(axis=1))
        v_smem = self.stream.take_values(tile)
        weights, (state, residue) = self._weigh(tile, logits, row_max, running)

        # With no wait between the exponentials and these WGMMAs, ptxas overlaps one chunk's
        # WGMMA with the next one's exponentials.
        def pv(acc_ref: Any) -> None:
            for first in range(0, self.stream.block_kv, _CHUNK):
                keys = slice(first, first + _CHUNK)
                plgpu.wgmma(acc_ref, weights[:, keys], v_smem.at[keys])

        acc = pl.run_state(pv)(plgpu.ACC.init(state.acc))
        self.stream.operands["v"].free(tile.step)
        return Running(state._replace(acc=acc), residue)

    def settle(self, running: Running) -> State:
        """Turns a running state into a true one, by applying the factors held back."""
        state, unboost = running.state, 2.0**-self._boost
        acc = state.acc * (self.stream.head_scale("v") * unboost)
        return State(acc, state.row_max, state.row_sum * unboost)

    def _logits(self, tile: Tile) -> jax.Array:
        keys, scales = self.stream.operands["k"], self.stream.token_scales(tile)
        k_smem = keys.take(tile.step)

        def qk(scores_ref: Any) -> jax.Array:
            plgpu.wgmma(scores_ref, self.q_smem, k_smem.transpose((1, 0)))
            return scores_ref[...]

        shape = (self.q_smem.shape[0], self.stream.block_kv)
        scores = pl.run_scoped(qk, plgpu.ACC(shape, jnp.float32))
        keys.free(tile.step)

        logits = scores * (per_row(self.scale, scores) if jnp.ndim(self.scale) else self.scale)
        if scales.k is not None:
            logits *= _per_key(scales.k, logits)
        logits = self._cap(logits)
        if scales.log_v is not None:
            # A value's scale joins its logit, and is divided out of the sum again. The running
            # maximum then keeps weight * scale within float16, however the scales differ.
            logits += _per_key(scales.log_v, logits)
        return self._mask(tile, logits)

    def _weigh(
        self, tile: Tile, logits: jax.Array, row_max: jax.Array, running: Running
    ) -> tuple[jax.Array, Running]:
        """Returns a tile's weights, and the state rescaled to the new maximum."""
        state, inverse_v = running.state, self.stream.token_scales(tile).inverse_v
        exponents = (logits - per_row(row_max, logits)) * LOG2E
        weights = jnp.exp2(exponents + self._boost if self._boost else exponents)
        unscaled = weights if inverse_v is None else weights * _per_key(inverse_v, weights)
        rescale = softmax.exp(state.row_max - row_max)
        before, added = state.row_sum * rescale, running.residue * rescale + unscaled.sum(axis=1)
        state = State(state.acc * per_row(rescale, state.acc), row_max, before + added)
        return weights.astype(self.q_smem.dtype), Running(state, added - (state.row_sum - before))

    def _cap(self, logits: jax.Array) -> jax.Array:
        """`softmax.cap_logits` without the hardware's tanh, which has only 11 good bits."""
        if (cap := self.soft_cap) is None:
            return logits
        growth = jnp.exp2(logits * (2 * LOG2E / cap))
        closed = cap - 2 * cap * jnp.square(lax.rsqrt(growth + 1))
        # The closed form cancels near 0, where its error would grow with the cap.
        square = jnp.square(logits * (1 / cap))
        series: Any = _TANH_SERIES[0]
        for term in _TANH_SERIES[1:]:
            series = series * square + term
        return jnp.where(square < 0.25, logits * series, closed)

    def _mask(self, tile: Tile, logits: jax.Array) -> jax.Array:
        def masked() -> jax.Array:
            start, stop = (per_row(edge, logits) for edge in self.visible)
            keys = tile.origin + iota(logits.shape, 1, WGMMA)
            return jnp.where(within(keys, start, stop), logits, -jnp.inf)

        return lax.cond(self.stream.reaches_outside(tile, *self.shared), masked, lambda: logits)
