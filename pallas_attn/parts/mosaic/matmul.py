"""Running WGMMAs to their end."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu


def matmuls(*pairs: tuple[Any, Any]) -> list[jax.Array]:
    """Returns `a @ b` in float32 for each pair. All are issued before any is awaited."""

    def run(*acc_refs: Any) -> list[jax.Array]:
        for acc_ref, (a, b_smem) in zip(acc_refs, pairs, strict=True):
            plgpu.wgmma(acc_ref, a, b_smem)
        return [acc_ref[...] for acc_ref in acc_refs]

    return pl.run_scoped(run, *(plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32) for a, b in pairs))


def matmul(a: Any, b_smem: Any) -> jax.Array:
    """Returns `a @ b` in float32."""
    (product,) = matmuls((a, b_smem))
    return product


def overlapping(
    first: tuple[Any, Any], meanwhile: Callable[[jax.Array], Any], second: tuple[Any, Any]
) -> tuple[Any, jax.Array]:
    """Returns `meanwhile` of the first product, taken while the second runs, and the second."""

    def run(first_ref: Any, second_ref: Any) -> tuple[Any, jax.Array]:
        plgpu.wgmma(first_ref, *first)
        plgpu.wgmma(second_ref, *second)
        found = meanwhile(read_early(first_ref, still_running=1))
        return found, second_ref[...]

    shapes = ((a.shape[0], b.shape[1]) for a, b in (first, second))
    return pl.run_scoped(run, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))


def add_products(*terms: tuple[jax.Array, jax.Array, Any]) -> list[jax.Array]:
    """Returns `acc + a @ b` for each `(acc, a, b)`. All are issued before any is awaited."""

    def run(acc_refs: list[Any]) -> None:
        for acc_ref, (_, a, b_smem) in zip(acc_refs, terms, strict=True):
            plgpu.wgmma(acc_ref, a, b_smem)

    return pl.run_state(run)([plgpu.ACC.init(acc) for acc, _, _ in terms])


def read_early(acc_ref: Any, *, still_running: int) -> jax.Array:
    """Returns an accumulator's value while so many later WGMMAs run.

    Without the barrier its uses may rise above the wait, and ptxas then waits for them all.
    """
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(acc_ref, wait_n=still_running))


def accumulate(body: Callable[[Any], Any], accs: Any, like: Any, *, interpret: bool) -> Any:
    """Runs `body` on a pytree of accumulators. Returns their final values, and its result.

    That result is shaped `like`. The body may add to the accumulators, but not read them.
    """
    if interpret:  # It takes the registers of two CTAs for the same memory, and reports a race.
        zeros = jax.tree.map(lambda x: plgpu.ACC(x.shape, x.dtype), accs)

        def from_zeros(refs: Any) -> Any:
            return body(refs), jax.tree.map(lambda ref: ref[...], refs)

        result, added = pl.run_scoped(from_zeros, zeros)
        return jax.tree.map(jnp.add, accs, added), result

    def run(refs: Any) -> None:
        acc_refs, result_refs = refs
        for ref, x in zip(*map(jax.tree.leaves, (result_refs, body(acc_refs))), strict=True):
            ref[...] = x

    initial = jax.tree.map(plgpu.ACC.init, accs)
    return pl.run_state(run)((initial, jax.tree.map(jnp.zeros_like, like)))
