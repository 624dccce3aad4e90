"""The loops in which a consumer takes a run of tiles.

Consumers that share a stream drift apart by themselves, so that one's softmax runs beside the
others' matmuls. Ping-pong scheduling, which enforces that with barriers, measures 1 to 2% slower.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.parts.mosaic.consumer import Consumer, SoFar
from pallas_attn.parts.mosaic.matmul import accumulate
from pallas_attn.parts.mosaic.online_softmax import Running, Weighed
from pallas_attn.parts.mosaic.stream import Stream, Tile

Tiles = Callable[[jax.Array | int], Tile]


def in_turn(consumer: Consumer, tiles: Tiles, count: jax.Array) -> SoFar:
    """Takes `count` tiles, each finished before the next begins."""
    return lax.fori_loop(
        0, count, lambda i, so_far: consumer.add_tile(tiles(i), so_far), consumer.start()
    )


def overlapped(consumer: Consumer, tiles: Tiles, count: jax.Array) -> SoFar:
    """Takes `count >= 1` tiles of an ordinary cache, with intra-warpgroup overlap.

    The softmax of tile i runs while the tensor cores add tile i - 1's values:

        tensor cores   S(0)              S(1) P(0)V(0)      S(2) P(1)V(1)     ...  P(n)V(n)
        other units         softmax(0)        softmax(1)         softmax(2)   ...

    V(i) is awaited while V(i - 1) is still in use, so the ring of values needs two stages.
    """
    ((_, values),) = consumer.stream.values
    empty = consumer.start()
    last = tiles(count - 1)

    first = _softmax(consumer, tiles(0), consumer.scores(tiles(0)), empty.running)
    p, acc = consumer.ready(first.p, None, empty.acc)

    def step(i: jax.Array, carry: tuple[jax.Array, SoFar]) -> tuple[jax.Array, SoFar]:
        p, (acc, running) = carry
        tile = tiles(i)

        def while_adding(acc_ref: Any) -> Weighed:
            scores = _issue_both_and_await_scores(consumer, tile, p, acc_ref)
            return _softmax(consumer, tile, scores, running)

        # Leaving the accumulator's scope awaits P V.
        acc, new = accumulate(while_adding, acc, first, interpret=consumer.softmax.interpret)
        values.free(tile.step - 1)
        p, acc = consumer.ready(new.p, new.rescale, acc)
        return p, SoFar(acc, new.running)

    p, (acc, running) = lax.fori_loop(1, count, step, (p, SoFar(acc, first.running)))
    return SoFar(consumer.add_values(last, values.tile(last.step), p, acc), running)


def _issue_both_and_await_scores(
    consumer: Consumer, tile: Tile, p: jax.Array, acc_ref: Any
) -> jax.Array:
    """Returns this tile's S, and leaves the previous tile's P V running."""
    keys, values = consumer.stream.operands
    v_smem = consumer.stream.by_key(values.tile(tile.step - 1))
    k_smem = keys.take(tile.step)

    def issue(scores_ref: Any) -> jax.Array:
        plgpu.wgmma(scores_ref, consumer.q_smem, k_smem.transpose((1, 0)))  # S = Q K^T
        plgpu.wgmma(acc_ref, p, v_smem)  # O += P V
        return plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)  # All but the last must end.

    shape = (consumer.q_smem.shape[0], k_smem.shape[0])
    scores = pl.run_scoped(issue, plgpu.ACC(shape, jnp.float32))
    keys.free(tile.step)
    return scores


def _softmax(consumer: Consumer, tile: Tile, scores: jax.Array, running: Running) -> Weighed:
    """Takes a tile's softmax, and then awaits the tile's values."""
    weighed = consumer.weigh(tile, consumer.logits(tile, scores), running)
    # ptxas would hoist the wait for P V above the softmax, but not across a branch, and awaiting a
    # tile is one. The barrier keeps the softmax before that branch.
    weighed = weighed._replace(p=lax.optimization_barrier(weighed.p))
    consumer.stream.take_values(tile)
    return weighed


def skip(stream: Stream, tiles: Tiles, count: jax.Array) -> None:
    """Hands tiles straight back, for a warpgroup with no rows."""

    @pl.loop(0, count)
    def _(i: jax.Array) -> None:
        for ring in stream.operands:
            ring.take(tiles(i).step)
            ring.free(tiles(i).step)
