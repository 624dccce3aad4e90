"""The second launch of Mosaic prefill: it finishes the items that were split.

Its blocks are dealt out among the scratch slots in use. So an item has blocks in proportion to its
parts, and they share out its rows.
"""

from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.call import Options, Results
from pallas_attn.hopper import finish, registers
from pallas_attn.hopper.launch import launch_in_place
from pallas_attn.masks import cdiv
from pallas_attn.merge.mosaic import RowBlock
from pallas_attn.prefill.rows import locate
from pallas_attn.prefill.schedule import Schedule

import os
_BLOCKS_PER_WORKER = int(os.environ.get("BW", 4))  # At least the slots for each, and few enough to run all at once.


def merge_pieces(
    options: Options, schedule: Schedule, table: jax.Array, results: Results, sinks: Any
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the output and log-sum-exp, with the split items written in among the others."""
    few, many = (RowBlock(rows, options.spec.head_dim) for rows in (4, 16))
    num_blocks = _BLOCKS_PER_WORKER * schedule.num_workers

    def merge_splits(inputs: Any, outputs: tuple[Any, Any], _: None) -> None:
        table_gmem, partials_gmem, sinks_gmem = inputs
        totals, index = schedule.totals(table_gmem), lax.axis_index("block")
        used = schedule.used_slots(totals)
        per_slot = lax.div(num_blocks, lax.max(used, 1))

        @pl.when(index < used * per_slot)
        def _() -> None:
            slot = lax.div(index, per_slot)
            piece = schedule.piece(table_gmem, totals, schedule.ticket_of(totals, slot))
            rank, peers = piece.part * per_slot + lax.rem(index, per_slot), piece.parts * per_slot
            rows = lax.min(piece.request.q_len * schedule.group - piece.first_row, schedule.block_q)

            def merge(block: RowBlock) -> None:
                @pl.loop(0, cdiv(lax.max(cdiv(rows, block.rows) - rank, 0), peers))
                def _(i: jax.Array) -> None:
                    first, first_slot = (rank + i * peers) * block.rows, slot - piece.part

                    def read(part: jax.Array) -> Any:
                        return block.load_state(partials_gmem, first_slot + part, block.index(first))

                    state = block.fold(read, piece.parts, schedule.num_slots)
                    own = first + registers.iota((block.rows,), 0, block.layout.reduce(1))
                    to, interpret = locate(schedule, piece, own)[1], options.target.interpret
                    finish.store_result(*outputs, to, state, sinks_gmem, block.layout, interpret=interpret)

            # Fewer rows at a time leave registers for the loads of more parts.
            lax.cond(rows > few.rows * peers, lambda: merge(many), lambda: merge(few))

    return launch_in_place(
        merge_splits,
        (table, results.partials, sinks),
        (results.out, results.lse),
        grid={"block": num_blocks},
        target=options.target,
    )
