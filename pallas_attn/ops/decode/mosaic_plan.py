"""The decode planner's launches. XLA would take two to three times as many.

Grid: a CTA for each group of requests that `tabulate` adds up, or for each record of a stage.

Timeline: one warpgroup reads what it needs into registers, reduces it and stores a few numbers. All
are dependent launches.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.backends import Target
from pallas_attn.core.checks import INT32_MAX
from pallas_attn.core.integers import cdiv, ceil_div
from pallas_attn.ops.decode.schedule import StreamK, Tables
from pallas_attn.ops.decode.stages import Stages
from pallas_attn.parts.mosaic import registers
from pallas_attn.parts.mosaic.launch import launch
from pallas_attn.parts.mosaic.rows import gather_rows, read_in_each_warp

_THREADS = 128
_LAYOUT = registers.vector_layout(_THREADS)
_MOST_AT_ONCE = 4096  # Of the columns of a page table: 64K tokens in pages of 16.


def tabulate(static: tuple[StreamK, Target], kv_lens: jax.Array) -> Tables:
    """Returns `schedule.tabulate(kv_lens)`."""
    schedule, target = static
    if not schedule.num_groups:
        return Tables(kv_lens)
    read_all = functools.partial(read_in_each_warp, interpret=target.interpret)

    def plan_decode(lens_gmem: Any, tables_gmem: Any, _: None) -> None:
        group = lax.axis_index("group")
        found = schedule.measure_group(lens_gmem, group, read_all)
        for ref, value in zip(tables_gmem, found, strict=True):
            if ref is not None:
                ref[group] = value

    tables = launch(
        plan_decode,
        kv_lens,
        outputs=jax.eval_shape(schedule.tabulate, kv_lens)[1:],
        grid={"group": schedule.num_groups},
        starts_early=True,
        target=target,
    )
    return Tables(kv_lens, *tables)


@dataclasses.dataclass(frozen=True)
class KernelStages(Stages):
    """Runs each stage as a launch, whose threads share out the vectors."""

    target: Target

    def run(self, stage: Callable[..., Any], count: int, *arrays: jax.Array) -> jax.Array:
        """See `Stages`."""

        @functools.wraps(stage)
        def body(refs: Any, table_gmem: Any, _: None) -> None:
            index = lax.axis_index("record")
            record = stage(self, *refs, index)
            for i, field in enumerate(record):
                table_gmem[index * len(record) + i] = field

        return launch(
            body,
            arrays,
            outputs=jax.eval_shape(functools.partial(Stages().run, stage, count), *arrays),
            grid={"record": count},
            reduction_bytes=1024,
            starts_early=True,
            target=self.target,
        )

    def numbers(self, count: int) -> jax.Array:
        """See `Stages`."""
        return registers.iota((ceil_div(count, _THREADS) * _THREADS,), 0, _LAYOUT)

    def take(self, array: Any, index: jax.Array) -> jax.Array:
        """See `Stages`."""
        index = jnp.minimum(index, array.shape[0] - 1)
        if not index.ndim:
            return array[index]
        return gather_rows(array, index, _LAYOUT, interpret=self.target.interpret)

    def least(self, of: Callable[[jax.Array], jax.Array], start: Any, stop: Any, most: int) -> Any:
        """See `Stages`."""
        numbers = self.numbers(min(most, _MOST_AT_ONCE))

        def step(i: jax.Array, least: jax.Array) -> jax.Array:
            return jnp.minimum(least, of(numbers + (start + i * len(numbers))).min())

        steps = cdiv(jnp.maximum(stop - start, 0), len(numbers))
        return lax.fori_loop(0, steps, step, jnp.int32(INT32_MAX))
