"""Passing values between the threads of one warpgroup, or of a CTA."""

from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import gpu

from pallas_attn.parts.mosaic.versions import store_small


def exchange(refs: Any, values: Any, *, interpret: bool) -> None:
    """Stores a pytree in shared memory, where any thread may read it until the next exchange."""
    meet(interpret=interpret)
    jax.tree.map(lambda x, ref: store_small(ref, x), values, refs)
    meet(interpret=interpret)


def meet(*, interpret: bool) -> None:
    """Waits for the other warps of this warpgroup."""
    # `commit_smem` is also a fence, and so would wait for every load from global memory.
    # That costs up to 0.3 us on one KDA request.
    (plgpu.commit_smem if interpret else plgpu.inline_mgpu()(_meet))()


def _meet(_: Any) -> None:
    mgpu.warpgroup_barrier()


def meet_all(barrier: Any, *, interpret: bool) -> None:
    """Waits for every warp of the CTA. Only the interpreter needs the `barrier`."""
    if interpret:
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)
    else:
        plgpu.inline_mgpu()(_meet_all)()


def _meet_all(_: Any) -> None:
    gpu.barrier()
