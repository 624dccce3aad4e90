"""Shared-memory buffers, and the ring through which one warpgroup feeds another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Declares a buffer in the form that WGMMA reads."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(shape[-1] * itemsize, 128)
    tiles = plgpu.TilingTransform((8, swizzle // itemsize))  # type: ignore[abstract]
    transforms = (tiles, plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


class Ring(NamedTuple):
    """A queue of tiles. Both sides count steps from 0, and step s uses slot `s % depth`."""

    tiles_smem: Any
    filled: Any
    freed: Any

    @classmethod
    def declare(
        cls, depth: int, shape: tuple[int, int], dtype: DTypeLike, *, arrivals: int = 1
    ) -> "Ring":
        """Declares a ring whose slots are full after `arrivals` copies or signals."""
        return cls(
            swizzled((depth, *shape), dtype),
            plgpu.Barrier(num_arrivals=arrivals, num_barriers=depth),
            plgpu.Barrier(num_barriers=depth),
        )

    @property
    def depth(self) -> int:
        """The number of slots."""
        return int(self.tiles_smem.shape[0])

    def slot(self, step: jax.Array) -> jax.Array:
        """Returns the slot of a step."""
        return lax.rem(step, self.depth)

    def reserve(self, step: jax.Array) -> tuple[Any, Any]:
        """Producer: waits for a free slot. Returns its tile and the barrier to arrive on."""
        slot = self.slot(step)
        pl.when(step >= self.depth)(lambda: plgpu.barrier_wait(self.freed.at[slot]))
        return self.tiles_smem.at[slot], self.filled.at[slot]

    def close(self, steps: jax.Array) -> None:
        """Producer: sees the last slots freed, as JAX 0.11.2's interpreter insists."""
        pl.loop(0, jnp.minimum(steps, self.depth))(lambda s: plgpu.barrier_wait(self.freed.at[s]))

    def take(self, step: jax.Array) -> Any:
        """Consumer: waits for a step's tile, and returns it."""
        slot = self.slot(step)
        plgpu.barrier_wait(self.filled.at[slot])
        return self.tiles_smem.at[slot]

    def free(self, step: jax.Array) -> None:
        """Consumer: hands a step's slot back."""
        plgpu.barrier_arrive(self.freed.at[self.slot(step)])
