"""A warpgroup filling a swizzled 16-bit tile with rows from anywhere, which Hopper's TMA cannot do.

Rows that need no converting go by `cp.async`, and their barrier completes when they have landed.
So the producer waits for no load. Inline code cannot be given one of Pallas's barriers, and a
`CopiedRing` keeps its own. The interpreter runs plain twins, on a plain `Ring`.
"""

from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_attn.parts.mosaic import ptx
from pallas_attn.parts.mosaic.registers import SCALAR, WIDEST, iota, matrix_layout
from pallas_attn.parts.mosaic.ring import Ring, swizzled_ref
from pallas_attn.parts.mosaic.rows import by_row, gather_rows, own_rows, row_pointers
from pallas_attn.parts.mosaic.versions import READ_ONLY

COPYING = matrix_layout(64, lanes=8, most_vector=8)  # Eight lanes copy a whole line of L2.

_SPAN = 64  # The channels of a row that lie together in a tile.
_SPAN_BYTES = 128
_BLOCK_BYTES = 8 * _SPAN_BYTES  # Eight rows' spans are swizzled among each other.

_INIT = "mbarrier.init.shared::cta.b64 [$0], 128;"
_ARRIVE = "mbarrier.arrive.release.cta.shared::cta.b64 _, [$0];"
_HOLD_UNTIL_COPIED = "cp.async.mbarrier.arrive.shared::cta.b64 [$0];"
_WAIT = """
    .reg .pred done;
    again: mbarrier.try_wait.parity.acquire.cta.shared::cta.b64 done, [$0], $1, 10000000;
    @!done bra again;
"""
_FENCE = "fence.proxy.async.shared::cta;"
_STORE_OR_CLEAR = """
    @$0 st.shared.v4.b32 [$1 + {offset}], {{$2, $3, $4, $5}};
    @!$0 st.shared.v4.b32 [$1 + {offset}], {{0, 0, 0, 0}};
"""


class CopiedRing(Ring):
    """A ring whose stage is filled once the producer has published it, and its copies are done."""

    @classmethod
    def declare(cls, tiles: Any, *, arrivals: int = 1, consumers: int = 1) -> Self:
        """See `Ring`. Each barrier in `filled` is two words."""
        ring = Ring.declare(tiles, arrivals=arrivals, consumers=consumers)
        return cls(tiles, plgpu.SMEM((tiles.shape[0], 2), jnp.int32), ring.freed)

    def open(self) -> None:
        """Sets the barriers up. All of the CTA's threads must meet before any uses them."""

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def initialize(_: Any, barriers: Any) -> None:
            with mgpu.when(ptx.scalar(ptx.thread() < self.num_stages)):
                ptx.run(_INIT, ptx.scalar(ptx.shared_address(barriers) + ptx.thread() * 8))

        initialize(self.filled)

    def publish(self, step: jax.Array) -> None:
        """See `Ring`."""
        self._on_barrier(_HOLD_UNTIL_COPIED + _ARRIVE, step)

    def take(self, step: jax.Array) -> Any:
        """See `Ring`."""
        self._on_barrier(_WAIT, step)
        return self.tile(step)

    def _on_barrier(self, text: str, step: jax.Array) -> None:
        """Runs PTX on the address of a step's barrier, and the parity of its phase."""

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
        def run(_: Any, barrier: Any, parity: Any) -> None:
            ptx.run(text, ptx.scalar(ptx.shared_address(barrier)), ptx.scalar(parity))

        run(self.filled.at[self.stage(step)], lax.div(step, self.num_stages) & 1)


class StoredRing(CopiedRing):
    """One whose tiles the producer's threads store.

    A fence must lie between those stores and a WGMMA, or it reads stale rows. The consumer has it,
    since in the producer it would await the next tile's loads.
    """

    def take(self, step: jax.Array) -> Any:
        """See `Ring`."""
        self._on_barrier(_WAIT + _FENCE, step)
        return self.tile(step)


def copy_rows(
    pool_gmem: Any,
    rows: jax.Array,
    live: jax.Array,
    channels: slice,
    tile_smem: Any,
    *,
    interpret: bool,
) -> None:
    """Starts to copy some channels of a pool's rows into a tile. Rows that are not `live` are 0.

    They have landed once the next stage that this warpgroup publishes is filled.
    """
    if interpret:
        values = gather_rows(pool_gmem, rows, COPYING, channels=channels, interpret=True)
        tile_smem[...] = jnp.where(live[:, None], values, 0)
        return
    per_row = COPYING.reduce(1)
    text = ".reg .pred dead; not.pred dead, $2;" + "".join(
        f"cp.async.cg.shared.global.L2::128B [$0 + {span * _BLOCK_BYTES}], "
        f"[$1 + {span * _SPAN_BYTES}], 16, dead;"
        for span in range(tile_smem.shape[1] // _SPAN)
    )

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, swizzled_ref(tile_smem), *[per_row] * 3))
    def copy(_: Any, pool: Any, tile: Any, keys: Any, rows: Any, live: Any) -> None:
        columns = range(channels.start, channels.start + _SPAN)
        targets = _addresses(tile, tile_smem.shape[1], keys, ptx.thread() % 8)
        for target, row, is_live in zip(targets, own_rows(rows), own_rows(live), strict=True):
            (source,) = row_pointers(pool, row, columns, COPYING.to_mgpu())
            ptx.run(text, target, source, is_live)

    copy(pool_gmem, tile_smem, iota(rows.shape, 0, per_row), rows, live)


def store_rows(
    values: jax.Array, live: jax.Array, first_channel: int, tile_smem: Any, *, interpret: bool
) -> None:
    """Stores a `WIDEST` array in a tile's channels from the given one on, with 0 for dead rows."""
    if interpret:
        channels = slice(first_channel, first_channel + values.shape[1])
        tile_smem[:, channels] = jnp.where(live[:, None], values, 0)
        return
    per_row = WIDEST.reduce(1)

    @plgpu.inline_mgpu(arg_types=(swizzled_ref(tile_smem), per_row, per_row, WIDEST))
    def store(_: Any, tile: Any, keys: Any, live: Any, values: Any) -> None:
        eight_words = ir.VectorType.get((8,), ir.IntegerType.get_signless(32))
        rows = values.registers.ravel()[by_row(values.layout, values.shape)]
        for half in range(2):
            targets = _addresses(tile, tile_smem.shape[1], keys, ptx.thread() % 4 * 2 + half)
            for target, row, is_live in zip(targets, rows, own_rows(live), strict=True):
                for span, register in enumerate(row, start=first_channel // _SPAN):
                    words = vector.bitcast(eight_words, register)
                    own = (vector.extract(words, [], [4 * half + i]) for i in range(4))
                    text = _STORE_OR_CLEAR.format(offset=span * _BLOCK_BYTES)
                    ptx.run(text, is_live, target, *own)

    store(tile_smem, iota(live.shape, 0, per_row), live, values)


def _addresses(tile: Any, width: int, keys: Any, chunk: Any) -> Iterator[Any]:
    """Yields the address of one 16-byte `chunk` in the first span of each of this thread's keys."""
    for key in map(ptx.unsigned, own_rows(keys)):
        block = key // 8 * (width // _SPAN * _BLOCK_BYTES)
        unswizzled = ptx.shared_address(tile) + block + key % 8 * _SPAN_BYTES + chunk * 16
        yield ptx.scalar(unswizzled ^ key % 8 * 16)
