"""What the CTAs of the backward pass share: their turns, and a tile's weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention import softmax
from pallas_attn.attention.call import Options
from pallas_attn.attention.softmax import LOG2E
from pallas_attn.core.integers import cdiv, divide
from pallas_attn.ops.prefill.backward.call import cap_slope
from pallas_attn.ops.prefill.backward.mosaic_config import MosaicBackwardConfig
from pallas_attn.ops.prefill.backward.mosaic_plan import BackwardPlan, Items
from pallas_attn.parts.mosaic.capped_softmax import capped


class RowsInLine(NamedTuple):
    """What the first kernel leaves for the second, with zeros for rows that see no key."""

    q: Any  # [Hkv, places, D]
    d_out: Any
    offset: Any  # [Hkv * places]: what makes a logit its weight's exponent, or -inf.
    delta: Any


class Turn(NamedTuple):
    """One block of one KV head, and the tiles that stream past it."""

    number: jax.Array  # The turns that this CTA has had before,
    step: jax.Array  # and the tiles.
    head: jax.Array
    block: jax.Array
    part: jax.Array  # Which of the block's splits this is.
    first_tile: jax.Array
    num_tiles: jax.Array
    is_bad: jax.Array


@dataclasses.dataclass(frozen=True)
class BackwardCta:
    """One CTA of either kernel."""

    options: Options
    config: MosaicBackwardConfig
    plan_gmem: BackwardPlan
    scale_gmem: Any
    line_gmem: RowsInLine

    def _for_each_turn(
        self, items_gmem: Items, num_splits: int, run: Callable[[Turn], None]
    ) -> tuple[jax.Array, jax.Array]:
        """Calls `run` with this CTA's turns. Returns their number, and that of their tiles.

        Items are dealt out forwards and backwards in turn, which evens falling lengths out.
        """
        num_workers = lax.axis_size("worker")
        worker = lax.axis_index("worker")
        num_heads = self.options.spec.num_kv_heads

        def ticket_of(number: jax.Array) -> jax.Array:
            place = jnp.where(number & 1 == 0, worker, num_workers - 1 - worker)
            return number * num_workers + place

        def visit(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            number, step = state
            split, head = divide(ticket_of(number), num_heads)
            index, part = divide(split, num_splits)
            block, first, count, is_bad = (ref[index] for ref in items_gmem)
            each = cdiv(count, num_splits)
            count = jnp.clip(count - part * each, 0, each)
            run(Turn(number, step, head, block, part, first + part * each, count, is_bad))
            return number + 1, step + count

        num_tickets = items_gmem.block.shape[0] * num_splits * num_heads
        zero = jnp.int32(0)
        return lax.while_loop(lambda state: ticket_of(state[0]) < num_tickets, visit, (zero, zero))

    def _read_scale(self) -> Any:
        static = self.options.scale
        return static if self.scale_gmem is None else static * self.scale_gmem[()]

    def _weights(
        self, scores: jax.Array, scale: Any, offset: jax.Array, hide: Callable[..., jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """Returns P, and P times the cap's slope. `hide` gives hidden keys a weight of 0.

        It is a branch. ptxas would hoist the wait for dP above exponentials that came after it.
        """
        cap = self.options.soft_cap
        if cap is None:
            weights = hide(jnp.exp2(scores * (scale * LOG2E) + offset))
            return weights, weights
        logits = softmax.cap_logits(scores * scale, cap, capped)
        weights = hide(jnp.exp2(logits * LOG2E + offset))
        return weights, weights * cap_slope(logits, cap)

    def _finished(self, acc: jax.Array, factor: Any, turn: Turn) -> jax.Array:
        return acc * jnp.where(turn.is_bad != 0, jnp.nan, factor)

    @property
    def _interpret(self) -> bool:
        return self.options.target.interpret
