"""Shared-memory buffers, and the ring through which one warpgroup feeds others."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike


def swizzle_of(columns: int, dtype: DTypeLike) -> int:
    """Returns the bytes of a row that lie together in a swizzled buffer."""
    return math.gcd(columns * jnp.dtype(dtype).itemsize, 128)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int | None = None) -> Any:
    """Declares a buffer in the form that WGMMA reads, by default with its widest swizzle."""
    swizzle = swizzle or swizzle_of(shape[-1], dtype)
    tiles = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    transforms = (tiles, plgpu.SwizzleTransform(swizzle))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def swizzled_ref(ref: Any) -> Any:
    """Returns the type as which inline code takes such a buffer."""
    return plgpu.RefType(swizzled(ref.shape, ref.dtype).transforms)


def afresh(ref: Any, step: jax.Array) -> Any:
    """Returns a matrix in shared memory, at an address that seems to change with each step.

    A WGMMA operand has a descriptor for every 16 channels. Where they never change, the compiler
    keeps them all in registers: 72 for queries of 576 channels.
    """
    zero = step >> 30  # A CTA would take half an hour for so many tiles.
    return ref.at[pl.ds(zero * 8, ref.shape[0])]


class Ring(NamedTuple):
    """A queue of tiles. Both sides count steps from 0, and step s uses stage `s % num_stages`."""

    tiles_smem: Any
    filled: Any  # One for each stage, and then one that the producer can wait on itself.
    freed: Any

    @classmethod
    def declare(cls, tiles: Any, *, arrivals: int = 1, consumers: int = 1) -> "Ring":
        """Declares a ring on a buffer. A stage is full after `arrivals` copies or signals."""
        return cls(
            tiles,
            plgpu.Barrier(num_arrivals=arrivals, num_barriers=tiles.shape[0] + 1),
            plgpu.Barrier(num_arrivals=consumers, num_barriers=tiles.shape[0]),
        )

    @property
    def num_stages(self) -> int:
        """The number of stages."""
        return int(self.tiles_smem.shape[0])

    def stage(self, step: jax.Array) -> jax.Array:
        """Returns the stage of a step."""
        return lax.rem(step, self.num_stages)

    def reserve(self, step: jax.Array) -> tuple[Any, Any]:
        """Producer: waits for a free stage. Returns its tile and the barrier to arrive on."""
        return self.await_room(step), self.filled.at[self.stage(step)]

    def await_room(self, step: jax.Array) -> Any:
        """Producer: the same, for a tile that its threads will fill and `publish`."""
        stage = self.stage(step)
        pl.when(step >= self.num_stages)(lambda: plgpu.barrier_wait(self.freed.at[stage]))
        return self.tiles_smem.at[stage]

    def publish(self, step: jax.Array) -> None:
        """Producer: hands on a tile that its threads have stored, or have started copies into."""
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.filled.at[self.stage(step)])

    def close(self, steps: jax.Array) -> None:
        """Producer: sees the last stages freed, as JAX 0.11.2's interpreter insists."""
        pl.loop(0, jnp.minimum(steps, self.num_stages))(
            lambda s: plgpu.barrier_wait(self.freed.at[s])
        )

    def take(self, step: jax.Array) -> Any:
        """Consumer: waits for a step's tile, and returns it."""
        plgpu.barrier_wait(self.filled.at[self.stage(step)])
        return self.tile(step)

    def tile(self, step: jax.Array) -> Any:
        """Consumer: returns a tile that it has taken and not yet freed."""
        return self.tiles_smem.at[self.stage(step)]

    def free(self, step: jax.Array) -> None:
        """Consumer: hands a step's stage back."""
        plgpu.barrier_arrive(self.freed.at[self.stage(step)])
