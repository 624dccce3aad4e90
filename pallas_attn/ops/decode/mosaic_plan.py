"""The decode planner as one launch. XLA would take two for the largest batches.

Grid: a CTA for each group of requests.

Timeline: each warp reads the group's lengths, and adds them up.
"""

import functools
from typing import Any

import jax
from jax import lax

from pallas_attn.core.backends import Target
from pallas_attn.ops.decode.schedule import StreamK, Tables
from pallas_attn.parts.mosaic.launch import launch
from pallas_attn.parts.mosaic.rows import read_in_each_warp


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
