"""Attention to values of 512 channels, which takes two consumer warpgroups for 64 query rows.

O alone would fill one warpgroup's registers. So a leader takes the scores, the softmax and the left
half of O, and a follower the right half. The leader mails it each tile's P and alpha, and at the
end the softmax's totals.

    leader     S(0)  softmax(0)  P(0)V(0)  S(1)  softmax(1)  P(1)V(1)  S(2)  softmax(2)  ...
    follower                                     P(0)V(0)                    P(1)V(1)

The follower holds back until the next scores are nearly done, so that the tensor cores have work
during the softmax. That gains 4% on 256 rows of a latent cache.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_attn.attention.softmax import State
from pallas_attn.parts.mosaic.config import WGMMA_M, WIDE_VALUES, registers_at_launch
from pallas_attn.parts.mosaic.consumer import Consumer, SoFar
from pallas_attn.parts.mosaic.launch import ROLE
from pallas_attn.parts.mosaic.loops import Tiles
from pallas_attn.parts.mosaic.online_softmax import RowTotals, Running
from pallas_attn.parts.mosaic.registers import PER_ROW, WGMMA, per_row_of, spread, zeros
from pallas_attn.parts.mosaic.ring import swizzled
from pallas_attn.parts.mosaic.stream import Stream, Tile
from pallas_attn.parts.mosaic.versions import store_small

FOLLOWER_CHANNEL = WIDE_VALUES // 2  # The first of those that the follower adds.
_SECOND_HALF = 1  # Their number among the slabs of values.

# ptxas refuses such a WGMMA if a thread starts with fewer, whatever it gets later.
_REGISTERS_FOR_256_COLUMNS = 154


class Mailbox(NamedTuple):
    """The barriers of a buffer with room for one message. The follower starts by emptying it."""

    filled: Any
    emptied: Any

    @classmethod
    def declare(cls) -> "Mailbox":
        """Declares the barriers."""
        return cls(plgpu.Barrier(num_arrivals=1), plgpu.Barrier(num_arrivals=1))

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """Leader: waits for room, lets the caller write a message, and sends it."""
        plgpu.barrier_wait(self.emptied)
        yield
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled)

    def receive(self) -> None:
        """Follower: waits for a message."""
        plgpu.barrier_wait(self.filled)

    def empty(self) -> None:
        """Follower: makes room for the next message."""
        plgpu.barrier_arrive(self.emptied)


class Mail(NamedTuple):
    """The shared memory between a leader and its follower."""

    p_smem: Any
    rescale_smem: Any
    weights: Mailbox  # For those two.
    totals_smem: Any
    totals: Mailbox
    scored: Any  # Signalled when the scores of each tile but a split's first are under way.
    queries_read: Any  # Signalled after a split's last scores, if the producer copies the queries.

    @classmethod
    def declare(cls, block_kv: int, dtype: DTypeLike, *, frees_queries: bool = False) -> "Mail":
        """Declares it for tiles of so many keys, which are multiplied in `dtype`."""
        return cls(
            p_smem=swizzled((WGMMA_M, block_kv), dtype),
            rescale_smem=plgpu.SMEM((WGMMA_M,), jnp.float32),
            weights=Mailbox.declare(),
            totals_smem=plgpu.SMEM((len(RowTotals._fields), WGMMA_M), jnp.float32),
            totals=Mailbox.declare(),
            scored=plgpu.Barrier(num_arrivals=1),
            queries_read=plgpu.Barrier(num_arrivals=1) if frees_queries else None,
        )

    def open(self) -> None:
        """Follower: starts the kernel."""
        self.weights.empty()
        self.totals.empty()

    def close(self) -> None:
        """Leader: sees the last messages read, as JAX 0.11.2's interpreter insists."""
        plgpu.barrier_wait(self.weights.emptied)
        plgpu.barrier_wait(self.totals.emptied)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Leader(Consumer):
    """A consumer of the first slab of values, which mails its softmax to a follower."""

    mail: Mail

    def lead(self, tile: Tile, so_far: SoFar, *, is_first: jax.Array, is_last: Any) -> SoFar:
        """Adds a tile's keys, and sends its weights while their WGMMAs run."""

        def release_follower() -> None:
            if _holds_back(self.stream):
                pl.when(~is_first)(lambda: plgpu.barrier_arrive(self.mail.scored))

        scores = self.scores(tile, once_issued=release_follower)
        if self.mail.queries_read is not None:
            pl.when(is_last)(lambda: plgpu.barrier_arrive(self.mail.queries_read))
        logits = self.logits(tile, scores)
        v_smem = self.stream.take_values(tile)
        p, rescale, running = self.weigh(tile, logits, so_far.running)
        p, acc = self.ready(p, rescale, so_far.acc)
        acc = _add_product(acc, p, v_smem, meanwhile=lambda: self._send(p, rescale))
        self.stream.free_values(tile.step)
        return SoFar(acc, running)

    def _send(self, p: jax.Array, rescale: jax.Array) -> None:
        with self.mail.weights.sending():
            self.mail.p_smem[...] = p
            store_small(self.mail.rescale_smem, rescale)

    def _totals(self, running: Running, bad_page: jax.Array) -> RowTotals:
        """Ends the softmax, for the follower too."""
        totals = super()._totals(running, bad_page)
        factor = per_row_of(WGMMA, WGMMA_M, 1.0) * totals.factor
        with self.mail.totals.sending():
            for i, per_row in enumerate(totals._replace(factor=factor)):
                store_small(self.mail.totals_smem.at[i], per_row)
        return totals


def lead(leader: Leader, tiles: Tiles, count: jax.Array) -> SoFar:
    """Takes `count` tiles."""

    def step(i: jax.Array, so_far: SoFar) -> SoFar:
        return leader.lead(tiles(i), so_far, is_first=i == 0, is_last=i == count - 1)

    return lax.fori_loop(0, count, step, leader.start())


def follow(stream: Stream, mail: Mail, tiles: Tiles, count: jax.Array) -> State:
    """Returns the follower's channels of the state of `count` tiles."""

    def step(i: jax.Array, acc: jax.Array) -> jax.Array:
        tile = tiles(i)
        mail.weights.receive()
        acc *= spread(WGMMA, _load_per_row(mail.rescale_smem), acc)
        v_smem = stream.take_values(tile, _SECOND_HALF)
        if _holds_back(stream):
            acc = lax.optimization_barrier(acc)  # The rescaling must not wait too.
            pl.when(i + 1 < count)(lambda: plgpu.barrier_wait(mail.scored))
        acc = _add_product(acc, mail.p_smem, v_smem)
        stream.free_values(tile.step, _SECOND_HALF)
        mail.weights.empty()
        return acc

    slab, _ = stream.values[_SECOND_HALF]
    acc = lax.fori_loop(0, count, step, zeros((WGMMA_M, slab.width), WGMMA))
    mail.totals.receive()
    factor, row_max, row_sum = (_load_per_row(mail.totals_smem.at[i]) for i in range(3))
    mail.totals.empty()
    return State(acc * spread(WGMMA, factor, acc), row_max, row_sum)


def _holds_back(stream: Stream) -> bool:
    """Says whether the follower may wait for the next scores: not if they need its stage."""
    slab, ring = stream.values[_SECOND_HALF]
    return ring.num_stages > 1 or not slab.is_key


def _add_product(
    acc: jax.Array, p: Any, v_smem: Any, meanwhile: Callable[[], None] = lambda: None
) -> jax.Array:
    """Returns `acc + P V`."""
    has_room = registers_at_launch(lax.axis_size(ROLE)) >= _REGISTERS_FOR_256_COLUMNS
    width = 256 if has_room else 128
    parts = [slice(first, first + width) for first in range(0, acc.shape[1], width)]

    def multiply(acc_refs: list[Any]) -> None:
        for channels, acc_ref in zip(parts, acc_refs, strict=True):
            plgpu.wgmma(acc_ref, p, v_smem.at[:, channels])
        meanwhile()

    sums = pl.run_state(multiply)([plgpu.ACC.init(acc[:, channels]) for channels in parts])
    return jnp.concatenate(sums, axis=1)


def _load_per_row(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=PER_ROW, optimized=False)
