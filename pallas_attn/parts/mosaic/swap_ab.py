"""Swap-AB: attention for a few query rows, which swap places with the keys in both matmuls.

WGMMA's left operand has 64 rows, and its right one any multiple of 8 columns. With the keys on the
left, a group of 8 queries takes an eighth of the softmax that padding it to 64 would.

So scores and outputs come out transposed, and are turned round in shared memory. Then each row lies
within one warp, and the softmax is the usual one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.softmax import State
from pallas_attn.parts.mosaic.consumer import Consumer, SoFar
from pallas_attn.parts.mosaic.registers import WGMMA, load_per_column, matrix_layout
from pallas_attn.parts.mosaic.ring import swizzled
from pallas_attn.parts.mosaic.stream import Tile
from pallas_attn.parts.mosaic.versions import store_small

_LAYOUT = matrix_layout(64, lanes=16)
_PADDING = 8  # It puts the rows that a warp writes in different banks.
_MOST_TURNED = 256  # A wider output is turned in parts, which leaves more room for tiles.


class SwapBuffers(NamedTuple):
    """The shared memory of a `SwapABConsumer`. Each has a row for each query."""

    turning: Any
    p: Any
    rescale: Any


def declare(q_tile: Any, block_kv: int, value_dim: int) -> SwapBuffers:
    """Declares the buffers that go with a tile of queries."""
    rows = q_tile.shape[0]
    columns = max(block_kv, min(value_dim, _MOST_TURNED))
    return SwapBuffers(
        plgpu.SMEM((rows, columns + _PADDING), jnp.float32),
        swizzled((rows, block_kv), q_tile.dtype),
        plgpu.SMEM((rows,), jnp.float32),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SwapABConsumer(Consumer):
    """A consumer whose running `acc` is `[D, rows]`. It takes one tile after another.

    A tile has two barriers, and each buffer is written between the two at which it is not read.
    """

    buffers: SwapBuffers

    layout: ClassVar[Any] = _LAYOUT
    q_layout: ClassVar[Any] = _LAYOUT

    @property
    def _scores_shape(self) -> tuple[int, int]:
        return super()._scores_shape[::-1]

    @property
    def _acc_shape(self) -> tuple[int, int]:
        return super()._acc_shape[::-1]

    def _multiply_keys(self, scores_ref: Any, q_smem: Any, k_smem: Any) -> None:
        plgpu.wgmma(scores_ref, k_smem, q_smem.transpose((1, 0)))

    def scores(self, tile: Tile, once_issued: Callable[[], Any] = lambda: None) -> jax.Array:
        """Returns a tile's scores."""
        return self._turned(super().scores(tile, once_issued))

    def ready(self, p: jax.Array, rescale: Any, acc: jax.Array) -> tuple[Any, jax.Array]:
        """Stores P for WGMMA, and returns it with `acc` rescaled."""
        _, p_smem, rescale_smem = self.buffers
        p_smem[...] = p.astype(p_smem.dtype)
        store_small(rescale_smem, rescale)
        plgpu.commit_smem()
        return p_smem, acc * load_per_column(WGMMA, rescale_smem, acc)

    def _multiply_values(self, acc_ref: Any, p: Any, v_smem: Any) -> None:
        plgpu.wgmma(acc_ref, self.stream.by_channel(v_smem), p.transpose((1, 0)))

    def finalize(self, so_far: SoFar, bad_page: jax.Array) -> State:
        """Returns the true state, or NaN after a `bad_page`."""
        acc = so_far.acc
        parts = [self._turned(acc[:_MOST_TURNED])]
        for first in range(_MOST_TURNED, len(acc), _MOST_TURNED):
            plgpu.commit_smem()  # Every warp has read the part before.
            parts.append(self._turned(acc[first : first + _MOST_TURNED]))
        return super().finalize(so_far._replace(acc=jnp.concatenate(parts, axis=1)), bad_page)

    def _turned(self, x: jax.Array) -> jax.Array:
        """Returns the transpose of a WGMMA's result."""
        ref = self.buffers.turning.at[:, pl.ds(0, len(x))]
        store_small(ref.transpose((1, 0)), plgpu.layout_cast(x, plgpu.Layout.WGMMA_TRANSPOSED))
        plgpu.commit_smem()
        return plgpu.load(ref, layout=_LAYOUT, optimized=False)
