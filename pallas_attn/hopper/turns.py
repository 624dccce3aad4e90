"""Taking turns: among the blocks of a launch for work, and within one for the tensor cores."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, memref

_SCALAR = plgpu.Layout.WG_SPLAT
_FIRST_BARRIER = 8  # Mosaic's own named barriers are 0, and one for each warpgroup.


def draw_ticket(
    counter_gmem: Any, ticket_smem: Any, last: jax.Array, num_blocks: int, *, interpret: bool
) -> jax.Array:
    """Returns a ticket that no other block has. Block b starts with ticket b, and draws no other.

    The counter starts at `num_blocks`. The interpreter has no atomics and runs one block after
    another, so there the tickets are dealt out in turn.
    """
    if interpret:
        return last + num_blocks

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def draw(_: Any, counter: Any, ticket: Any) -> None:
        mgpu.utils.warpgroup_barrier()  # Every warp has read the last one.
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            one, pointer = mgpu.c(1, counter.type.element_type), mgpu.utils.memref_ptr(counter)
            add, relaxed = llvm.AtomicBinOp.add, llvm.AtomicOrdering.monotonic
            drawn = llvm.atomicrmw(add, pointer, one, relaxed, syncscope="device")
            memref.store(drawn, ticket, [mgpu.c(0, ir.IndexType.get())])
        mgpu.utils.warpgroup_barrier()

    draw(counter_gmem, ticket_smem)
    return ticket_smem[0]


@dataclasses.dataclass(frozen=True)
class Turns:
    """A baton that the first `count` warpgroups hand round. It orders work and guards no data."""

    count: int
    own: jax.Array

    def open(self) -> None:
        """Gives the baton to the first warpgroup."""
        lax.cond(self.own == self.count - 1, self.give, lambda: None)

    def take(self) -> None:
        """Waits for the baton."""
        self._signal("sync", self.own)

    def give(self) -> None:
        """Hands the baton to the next warpgroup."""
        self._signal("arrive", lax.rem(self.own + 1, self.count))

    def _signal(self, action: str, role: jax.Array) -> None:
        @plgpu.inline_mgpu(arg_types=(_SCALAR(()),))
        def signal(_: Any, barrier: Any) -> None:
            ptx = f"bar.{action} $0, 256;"
            mgpu.utils.inline_ptx(ptx, barrier.registers.item(), has_side_effects=True)

        if self.count > 1:
            signal(role + _FIRST_BARRIER)
