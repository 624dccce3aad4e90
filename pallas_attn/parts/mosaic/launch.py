"""Launching a kernel on pytrees."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.backends import Target
from pallas_attn.core.in_place import shield, through_refs
from pallas_attn.parts.mosaic.config import Registers, registers_at_launch
from pallas_attn.parts.mosaic.versions import without_vmap_rule

ROLE = "role"  # The axis that numbers a CTA's warpgroups.

_HALF_OF_SMEM = 114 * 1024  # Of an SM's bytes. The driver adds 1 KiB to each CTA's.


def launch(
    body: Callable[[Any, Any, Any], None],
    inputs: Any,
    *,
    outputs: Any = None,
    scratch: Any = None,
    grid: dict[str, int],
    num_roles: int = 1,
    reduction_bytes: int = 0,
    starts_early: bool = False,
    target: Target,
) -> Any:
    """Runs `body(input_refs, output_refs, scratch_refs)` on each warpgroup of each CTA.

    Pallas's automatic barriers are off. A body that writes shared memory must order the write
    itself: with a `plgpu.Barrier` between warpgroups, and `plgpu.commit_smem` within one.
    A reduction across warps needs `reduction_bytes` of it: one register's worth for each thread.
    With `starts_early`, the body begins with `await_previous_kernel` and `let_next_kernel_start`.
    """
    input_leaves, input_tree = jax.tree.flatten(inputs)
    output_types, output_tree = jax.tree.flatten(outputs)
    scratch_types, scratch_tree = jax.tree.flatten(scratch)

    def flat_body(*refs: Any) -> None:
        if starts_early:
            await_previous_kernel(interpret=target.interpret)
            let_next_kernel_start(interpret=target.interpret)
        trees = jax.tree_util.treedef_tuple((input_tree, output_tree, scratch_tree))
        body(*jax.tree.unflatten(trees, refs))

    kernel = plgpu.kernel(
        flat_body,
        out_type=output_types,
        scratch_types=scratch_types,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=num_roles,
        thread_name=ROLE,
        # JAX 0.11.2 can reuse the launch grid of an earlier kernel whose code is the same.
        kernel_name="_".join([body.__name__, *map(str, grid.values())]),
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=reduction_bytes,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        interpret=_interpreter_params() if target.interpret else None,
    )
    return jax.tree.unflatten(output_tree, without_vmap_rule(kernel)(*input_leaves))


def declare_padding(scratch: Any) -> Any:
    """Declares the unused shared memory that keeps a second CTA off an SM, or returns None.

    A dependent launch gets whatever room falls free first. Without padding, some SMs then run two
    of its CTAs and others none.
    """
    buffers = [x for x in jax.tree.leaves(scratch) if not isinstance(x, plgpu.Barrier)]
    used = sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in buffers)
    return plgpu.SMEM((_HALF_OF_SMEM - used,), jnp.int8) if used < _HALF_OF_SMEM else None


def await_previous_kernel(*, interpret: bool) -> None:
    """Makes this a dependent launch, which may start before the kernel before it has ended.

    From here on, that kernel's writes are visible. Some thread must get here, or this kernel could
    end first, and the next would not wait for both.
    """
    if not interpret:
        plgpu.griddepcontrol_wait()


def let_next_kernel_start(*, interpret: bool) -> None:
    """Lets a dependent launch start, once every CTA has called this or ended."""
    if not interpret:
        plgpu.griddepcontrol_launch_dependents()


def _interpreter_params() -> Any:
    """Imports the interpreter's private names only now, so that a GPU never rests on them."""
    from pallas_attn.parts.mosaic.interpret import interpreter_params

    return interpreter_params()


def run_roles(cta: Any, registers: Registers) -> None:
    """Gives each warpgroup its share of the registers, and calls its role's method of `cta`.

    If there are more warpgroups than roles, the first few are all consumers.
    """
    spare = lax.axis_size(ROLE) - len(registers.by_role)
    at_first = registers_at_launch(lax.axis_size(ROLE))

    def take_role(role: str, count: int) -> None:
        if count != at_first:
            plgpu.set_max_registers(count, action="increase" if count > at_first else "decrease")
        getattr(cta, role)()

    roles = [functools.partial(take_role, *share) for share in registers.by_role.items()]
    lax.switch(lax.axis_index(ROLE) - spare, roles)


def launch_in_place(
    body: Callable[[Any, Any, Any], None], inputs: Any, outputs: Any, **options: Any
) -> Any:
    """Like `launch`, but an array among `outputs` keeps whatever the body does not write."""
    leaves, tree = jax.tree.flatten(shield(outputs))

    def run(kept_refs: dict[int, Any], shapes: dict[int, Any]) -> dict[int, jax.Array]:
        @functools.wraps(body)
        def with_outputs(input_refs: Any, new_refs: dict[int, Any], scratch_refs: Any) -> None:
            output_refs = [ref for _, ref in sorted((kept_refs | new_refs).items())]
            body(input_refs, jax.tree.unflatten(tree, output_refs), scratch_refs)

        return launch(with_outputs, shield(inputs), outputs=shapes, **options)

    return jax.tree.unflatten(tree, shield(through_refs(run, leaves)))
