"""The first launch of Mosaic prefill: it writes the schedule's table, where XLA needs about eight.

Grid: one CTA of one warpgroup, with up to two requests to each thread.

Timeline: read the lengths, rank the requests by comparing all pairs, write the table.

Budget: 3 KiB of shared memory, for the pairs and for sums across warps.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.backends import Target
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.prefill.mosaic_schedule import COLUMNS, PrefillSchedule
from pallas_attn.ops.prefill.requests import Lengths
from pallas_attn.parts.mosaic import registers
from pallas_attn.parts.mosaic.launch import launch
from pallas_attn.parts.mosaic.rows import gather_rows, scatter_rows
from pallas_attn.parts.mosaic.versions import store_small

_THREADS = 128
_MAX_REQUESTS = 256  # It compares all pairs, so larger batches are left to XLA's sort.


def tabulate(schedule: PrefillSchedule, lengths: Lengths, target: Target) -> jax.Array:
    """Returns `schedule.tabulate(lengths)`."""
    size = schedule.batch.size
    if size > _MAX_REQUESTS:
        return schedule.tabulate(lengths)
    lanes = ceil_div(size, _THREADS) * _THREADS
    layout = registers.vector_layout(_THREADS)

    def plan(lengths_gmem: Lengths, table_gmem: Any, scratch: tuple[Any, Any]) -> None:
        keys_smem, counts_smem = scratch
        index = registers.iota((lanes,), 0, layout)

        def take(ref: Any, at: jax.Array) -> jax.Array:
            return gather_rows(ref, at, layout, interpret=target.interpret)

        def line_up(keys: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
            store_small(keys_smem, keys)
            store_small(counts_smem, counts)
            plgpu.commit_smem()

            def compare(other: jax.Array, sums: Any) -> Any:
                key = keys_smem[other]
                before = ((keys < key) | ((keys == key) & (index > other))).astype(jnp.int32)
                return sums[0] + before, sums[1] + before * counts_smem[other]

            unroll = 1 if target.interpret else min(size, 8)
            others = ceil_div(size, unroll) * unroll  # The spare ones come before none.
            return lax.fori_loop(0, others, compare, (index * 0, index * 0), unroll=unroll)

        requests, in_order = schedule.batch.describe(
            lengths_gmem, jnp.minimum(index, size - 1), take
        )
        requests = requests._replace(q_len=jnp.where(index < size, requests.q_len, 0))
        rank, columns, totals = schedule.plan(requests, in_order, line_up)
        for i, column in enumerate(columns):
            to = jnp.where(index < size, rank * COLUMNS + i, -1)
            scatter_rows(table_gmem, to, column, layout, interpret=target.interpret)
        for i, total in enumerate(totals):
            table_gmem[size * COLUMNS + i] = jnp.int32(total)

    return launch(
        plan,
        lengths,
        outputs=jax.eval_shape(schedule.tabulate, lengths),
        scratch=(plgpu.SMEM((lanes,), jnp.float32), plgpu.SMEM((lanes,), jnp.int32)),
        grid={"cta": 1},
        reduction_bytes=1024,
        starts_early=True,
        target=target,
    )
