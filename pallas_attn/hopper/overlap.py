"""The online softmax for work that the tensor cores bind: they must never wait for exponentials.

A step starts one tile's scores and the last tile's values together, and takes the softmax while
the values are added. Warpgroups start their steps in turn, so one's softmax also runs beside the
others' matmuls.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.hopper.attend import Attender, Running
from pallas_attn.hopper.pages import PageStream, Tile
from pallas_attn.hopper.turns import Turns
from pallas_attn.softmax import per_row

Tiles = Callable[[jax.Array | int], Tile]
import os
V = os.environ.get("V", "").split(",")


def add_tiles(
    attender: Attender, tiles: Tiles, count: jax.Array, turns: Turns, *, interpret: bool
) -> Running:
    """Returns the running state of `count >= 1` tiles."""
    values = attender.stream.operands["v"]

    def weigh(tile: Tile, scores: jax.Array, running: Running) -> tuple[Any, Any, Running]:
        logits = attender.logits(tile, scores)
        return attender.weigh(tile, logits, attender.row_max(logits, running), running)

    def step(i: jax.Array, carry: tuple[jax.Array, Running]) -> tuple[jax.Array, Running]:
        (weights, running), tile = carry, tiles(i)

        def both(acc_ref: Any) -> tuple[Any, Any, Running]:
            def start_values() -> int:
                if "early" in V:
                    turns.give()
                plgpu.wgmma(acc_ref, weights, values.tile(tile.step - 1))
                if "early" not in V:
                    turns.give()
                return 1

            if not interpret:  # It cannot set an accumulator.
                acc_ref[...] = running.state.acc
            scores = attender.scores(tile, turns.take, start_values)
            new_weights, rescale, new = weigh(tile, scores, running)
            if "nobranch" in V:
                acc = acc_ref[...]
                values.take(tile.step)
            else:
                new_weights = lax.optimization_barrier(new_weights)
                # This branches. Without a branch here, ptxas waits for the WGMMA before the softmax.
                values.take(tile.step)
                acc = acc_ref[...]
            return new_weights, rescale, new.with_acc(acc + new.state.acc if interpret else acc)

        new_weights, rescale, new = pl.run_scoped(both, plgpu.ACC(attender.q_smem.shape, jnp.float32))
        values.free(tile.step - 1)
        return attender.rounded(new_weights), new.rescaled(rescale)

    if "serial" in V:
        def step(i, running):
            tile = tiles(i)
            def give():
                turns.give()
                return 0
            weights, rescale, running = weigh(tile, attender.scores(tile, turns.take, give), running)
            return attender.add_values(tile, values.take(tile.step), attender.rounded(weights), running.rescaled(rescale))
        return lax.fori_loop(0, count, step, attender.start())
    weights, _, running = weigh(tiles(0), attender.scores(tiles(0)), attender.start())
    values.take(tiles(0).step)
    weights, running = lax.fori_loop(1, count, step, (attender.rounded(weights), running))
    last = tiles(count - 1)
    return attender.add_values(last, values.tile(last.step), weights, running)


def skip_tiles(stream: PageStream, tiles: Tiles, count: jax.Array, turns: Turns) -> None:
    """Stands in for `add_tiles` in a warpgroup with no rows, which the others would wait for."""

    @pl.loop(0, count)
    def _(i: jax.Array) -> None:
        @pl.when(i > (-1 if "serial" in V else 0))
        def _() -> None:
            turns.take()
            turns.give()

        for ring in stream.operands.values():
            ring.take(tiles(i).step)
            ring.free(tiles(i).step)
