"""The last launch of Mosaic prefill: it finishes the items that were split.

Grid: a CTA for each partial result that could exist. They are dealt out among those that do, so an
item has CTAs in proportion to its splits, and they share out its rows.

Timeline: one warpgroup finds its item, and for 4 or 16 rows at a time loads, adds and stores.

Budget: up to 96 registers of loads in flight, and no shared memory.
"""

from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.attention.call import Options, Results
from pallas_attn.attention.softmax import State
from pallas_attn.core.integers import cdiv
from pallas_attn.ops.prefill.mosaic_rows import locate
from pallas_attn.ops.prefill.mosaic_schedule import PrefillSchedule, PrefillSplit
from pallas_attn.parts.mosaic import epilogue, registers
from pallas_attn.parts.mosaic.config import WIDE_VALUES
from pallas_attn.parts.mosaic.launch import launch_in_place
from pallas_attn.parts.mosaic.merge import RowBlock


def merge_partials(
    options: Options, schedule: PrefillSchedule, table: jax.Array, results: Results, sinks: Any
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the output and log-sum-exp, with the split items written in among the others."""
    value_dim = options.spec.value_dim
    few = RowBlock(4, value_dim)
    many = RowBlock(16, value_dim) if value_dim < WIDE_VALUES else few
    num_ctas = schedule.num_partials
    interpret = options.target.interpret

    def merge_splits(inputs: Any, outputs: tuple[Any, Any], _: None) -> None:
        table_gmem, partials_gmem, sinks_gmem = inputs
        totals = schedule.totals(table_gmem)
        index = lax.axis_index("cta")
        used = schedule.used_partials(totals)
        per_partial = lax.div(num_ctas, lax.max(used, 1))

        def merge_rows(split: PrefillSplit, block: RowBlock, first: jax.Array) -> None:
            def read(part: jax.Array) -> State:
                partial = split.partial - split.part + part
                return block.load_state(partials_gmem, partial, block.index(first))

            state = block.fold(read, split.parts, schedule.num_partials)
            own = first + registers.iota((block.rows,), 0, block.layout.reduce(1))
            rows = locate(schedule, split, own)[1]
            epilogue.store_result(
                *outputs, rows, state, sinks_gmem, block.layout, interpret=interpret
            )

        @pl.when(index < used * per_partial)
        def merge_share() -> None:
            ticket = schedule.ticket_of(totals, lax.div(index, per_partial))
            split = schedule.split(table_gmem, totals, ticket)
            rank = split.part * per_partial + lax.rem(index, per_partial)
            peers = split.parts * per_partial
            rows = lax.min(split.request.q_len * schedule.group - split.first_row, schedule.block_q)

            def merge_by(block: RowBlock) -> None:
                turns = cdiv(cdiv(rows, block.rows) - rank, peers)
                pl.loop(0, turns)(
                    lambda i: merge_rows(split, block, (rank + i * peers) * block.rows)
                )

            # Fewer rows at a time leave registers for the loads of more parts.
            lax.cond(rows > few.rows * peers, lambda: merge_by(many), lambda: merge_by(few))

    return launch_in_place(
        merge_splits,
        (table, results.partials, sinks),
        (results.out, results.lse),
        grid={"cta": num_ctas},
        starts_early=True,
        target=options.target,
    )
