"""The last launches of Mosaic's selection: an exact top-k of each row's ranks, in rising order.

Grid: a CTA of four warpgroups for each row. With few rows and a wide table, a launch before it has
a CTA for each part of a row, and leaves the best of each part to choose from.

Timeline: a radix select finds the k-th rank. Each pass counts ten more bits of the ranks that are
still in question, and most rows need three. A last pass numbers the tokens to keep by prefix sums.
Every pass takes the whole row, so there is no buffer of candidates that could fill.

Budget: 17 KiB of histograms. Of 128 registers, up to 64 hold the first 32768 ranks.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.checks import INT32_MAX
from pallas_attn.core.integers import cdiv, ceil_div, divide
from pallas_attn.ops.select import mosaic_counting as counting
from pallas_attn.ops.select.call import NO_RANK, SelectOperands, SelectOptions
from pallas_attn.ops.select.mosaic_config import MosaicSelectConfig
from pallas_attn.ops.select.mosaic_counting import LAYOUT, SHAPE, Counter
from pallas_attn.ops.select.mosaic_schedule import candidates_of
from pallas_attn.ops.select.rounds import RANKS_AT_ONCE
from pallas_attn.parts.mosaic.launch import ROLE, launch
from pallas_attn.parts.mosaic.registers import iota

Carry = TypeVar("Carry")

# Stores some entries of a result. It takes flags for those, their places, ranks and positions.
_Keep = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], None]

_LINE = SHAPE[1]  # The ranks that a warp takes at once.
_PASSES = ceil_div(32, counting.BITS)


class _Bracket(NamedTuple):
    """The k-th rank is among the `size` that lie from `low` to `low + 2^bits - 1`."""

    low: jax.Array
    bits: jax.Array
    size: jax.Array
    wanted: jax.Array  # How many of those are kept.


def keep_best(
    options: SelectOptions, config: MosaicSelectConfig, operands: SelectOperands, ranks: jax.Array
) -> jax.Array:
    """Returns the positions."""
    size = len(ranks)
    top_k = options.top_k
    num_parts = config.num_parts

    def run(body: Any, inputs: Any, outputs: Any, num_ctas: int) -> Any:
        return launch(
            body,
            (operands, *inputs),
            outputs=outputs,
            scratch=counting.declare(_PASSES, config.num_warpgroups, options.target.interpret),
            grid={"cta": num_ctas},
            num_roles=config.num_warpgroups,
            starts_early=True,
            target=options.target,
        )

    def count_of(refs: SelectOperands, row: jax.Array) -> jax.Array:
        request = row if refs.request_ids is None else refs.request_ids[row]
        return candidates_of(options, refs, refs.counts[row], request)

    def part_size(count: jax.Array) -> jax.Array:
        steps = cdiv(jnp.maximum(cdiv(count, num_parts), config.least_part), RANKS_AT_ONCE)
        return steps * RANKS_AT_ONCE

    def top_k_of_parts(inputs: Any, outputs: Any, counter: Counter) -> None:
        refs, ranks_gmem = inputs
        row, part = divide(lax.axis_index("cta"), num_parts)
        count = count_of(refs, row)
        start = part * part_size(count)
        stop = jnp.minimum(start + part_size(count), count)

        def keep(flags: jax.Array, places: jax.Array, *entries: jax.Array) -> None:
            for ref, values in zip(outputs, entries, strict=True):
                counter.store_where(flags, ref.at[row], places + part * top_k, values)

        span = _Span(counter, config.held_steps, ranks_gmem.at[row], None, start, stop)
        pl.when(start < count)(lambda: span.keep_best(top_k, keep))

    def top_k_of_rows(inputs: Any, selected_gmem: Any, counter: Counter) -> None:
        refs, ranks_gmem, positions_gmem = inputs
        row = lax.axis_index("cta")
        count = count_of(refs, row)
        if positions_gmem is not None:
            whole_parts, rest = divide(count, part_size(count))
            count = whole_parts * top_k + jnp.minimum(rest, top_k)
            positions_gmem = positions_gmem.at[row]

        def keep(flags: jax.Array, places: jax.Array, _: jax.Array, positions: jax.Array) -> None:
            counter.store_where(flags, selected_gmem.at[row], places, positions)

        span = _Span(counter, config.held_steps, ranks_gmem.at[row], positions_gmem, 0, count)
        span.keep_best(top_k, keep)

    lines = ranks.reshape(size, -1, _LINE), None
    if num_parts > 1:
        width = ceil_div(num_parts * top_k, RANKS_AT_ONCE) * RANKS_AT_ONCE
        best = jax.ShapeDtypeStruct((size, width // _LINE, _LINE), jnp.int32)
        lines = run(top_k_of_parts, lines[:1], (best, best), size * num_parts)
    return run(top_k_of_rows, lines, jax.ShapeDtypeStruct((size, top_k), jnp.int32), size)


@dataclasses.dataclass(frozen=True)
class _Span:
    """Entries `[start, stop)` of a row of ranks, seen from one of the warpgroups that share them.

    Attributes:
      held_steps: The steps whose ranks stay in registers.
      positions_gmem: Each entry's token, or None if entry i is token i.
    """

    counter: Counter
    held_steps: int
    ranks_gmem: Any
    positions_gmem: Any
    start: Any
    stop: jax.Array

    def keep_best(self, top_k: int, keep: _Keep) -> None:
        """Stores `top_k` entries. If there are too few, the others' positions are -1."""

        def choose() -> None:
            held = [self._ranks(step) for step in range(self.held_steps)]
            self._keep_up_to(self._bracket(top_k, held), held, keep)

        lax.cond(self.stop - self.start > top_k, choose, lambda: self._keep_all(top_k, keep))

    def _keep_all(self, top_k: int, keep: _Keep) -> None:
        @pl.loop(0, ceil_div(top_k, self._stride))
        def _(step: jax.Array) -> None:
            index = self._index(step)
            positions = jnp.where(index < self.stop, self._positions(step), -1)
            places = index - self.start
            keep(places < top_k, places, self._load(self.ranks_gmem, step), positions)

    def _bracket(self, top_k: int, held: list[jax.Array]) -> _Bracket:
        def is_open(state: tuple[jax.Array, _Bracket]) -> jax.Array:
            _, bracket = state
            return (bracket.size > bracket.wanted) & (bracket.bits > 0)

        def narrow(state: tuple[jax.Array, _Bracket]) -> tuple[jax.Array, _Bracket]:
            number, bracket = state
            bits = jnp.maximum(bracket.bits - counting.BITS, 0)

            def tally(_: jax.Array, ranks: jax.Array, __: None) -> None:
                # A rank below the range wraps round, and so counts as one above it.
                digits = lax.shift_right_logical(ranks - bracket.low, ranks * 0 + bits)
                self.counter.tally(number, digits)

            self._fold(tally, held, None)
            digit, before, size = self.counter.find(number, bracket.wanted)
            low = bracket.low + (digit << bits)
            return number + 1, _Bracket(low, bits, size, bracket.wanted - before)

        self.counter.clear()
        everything = _Bracket(*map(jnp.int32, (-INT32_MAX - 1, 32, self.stop - self.start, top_k)))
        return lax.while_loop(is_open, narrow, (jnp.int32(0), everything))[1]

    def _keep_up_to(self, bracket: _Bracket, held: list[jax.Array], keep: _Keep) -> None:
        high = bracket.low + ((1 << bracket.bits) - 1)
        has_ties = bracket.size > bracket.wanted

        def visit(step: jax.Array, ranks: jax.Array, totals: Any) -> tuple[jax.Array, jax.Array]:
            num_tied, num_kept = totals
            kept = (ranks <= high).astype(jnp.int32)

            def break_ties() -> tuple[jax.Array, jax.Array]:
                tied = (ranks == high).astype(jnp.int32)
                before, total = self.counter.number(tied, turn=jnp.int32(2 * step))
                return jnp.where(before < bracket.wanted - num_tied, kept, kept - tied), total

            kept, tied = lax.cond(has_ties, break_ties, lambda: (kept, jnp.int32(0)))
            before, total = self.counter.number(kept, turn=jnp.int32(2 * step + 1))
            keep(kept > 0, before + num_kept, ranks, self._positions(step))
            return num_tied + tied, num_kept + total

        self._fold(visit, held, (jnp.int32(0), jnp.int32(0)))

    def _fold(
        self, visit: Callable[[Any, jax.Array, Carry], Carry], held: list[jax.Array], carry: Carry
    ) -> Carry:
        """Calls `visit` with each step and its ranks, of which the first few are `held`."""
        steps = cdiv(self.stop - self.start, self._stride)
        for step, ranks in enumerate(held):
            take = functools.partial(visit, step, ranks)
            carry = lax.cond(step < steps, take, lambda carry: carry, carry)
        return lax.fori_loop(len(held), steps, lambda i, x: visit(i, self._ranks(i), x), carry)

    def _ranks(self, step: Any) -> jax.Array:
        """Returns a step's ranks, with `NO_RANK` for entries past the span."""
        last = lax.div(self.stop - self.start - 1, self._stride)
        ranks = self._load(self.ranks_gmem, jnp.minimum(step, last))
        return jnp.where(self._index(step) < self.stop, ranks, NO_RANK)

    @property
    def _stride(self) -> int:
        return lax.axis_size(ROLE) * SHAPE[0] * _LINE

    def _first_line(self, step: Any) -> jax.Array:
        first = jnp.int32(self.start + step * self._stride)
        return lax.div(first, _LINE) + lax.axis_index(ROLE) * SHAPE[0]

    def _index(self, step: Any) -> jax.Array:
        in_step = iota(SHAPE, 0, LAYOUT) * _LINE + iota(SHAPE, 1, LAYOUT)
        return in_step + self._first_line(step) * _LINE

    def _positions(self, step: jax.Array) -> jax.Array:
        if self.positions_gmem is None:
            return self._index(step)
        return self._load(self.positions_gmem, step)

    def _load(self, ref: Any, step: Any) -> jax.Array:
        """A step past the row's end reads its last lines."""
        first = jnp.minimum(self._first_line(step), ref.shape[0] - SHAPE[0])
        return plgpu.load(ref.at[pl.ds(first, SHAPE[0])], layout=LAYOUT, optimized=False)
