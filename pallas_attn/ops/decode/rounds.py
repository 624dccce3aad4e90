"""Decoding a batch a few requests at a time, so that fixed splits need only bounded scratch.

With `split_size`, a request's bits do not depend on its batch. So they are the same in any round.
"""

from collections.abc import Callable
from typing import Any

import jax

from pallas_attn.attention.call import Operands, Options, has_key_ranges
from pallas_attn.core.rounds import Take, in_rounds
from pallas_attn.ops.decode import masking
from pallas_attn.ops.decode.schedule import DecodeSchedule, SplitKV, Tables


def decode(
    static: tuple[Callable[..., Any], Options, Any, DecodeSchedule],
    operands: Operands,
    tables: Tables,
) -> tuple[jax.Array, Any]:
    """Runs a kernel's `decode` on as many requests at a time as its schedule has."""
    kernel, options, config, schedule = static
    if has_key_ranges(operands):
        unit = schedule.unit if isinstance(schedule, SplitKV) else schedule.batch.block_kv
        origins, lens = masking.to_schedule(unit, operands.mask, tables.kv_lens)
        operands = operands._replace(origins=origins)
        tables = Tables(lens)

    def run(take: Take) -> Any:
        selection = operands.selection
        names_requests = selection is not None and selection.request_ids is not None
        table = operands.page_table if names_requests else take(operands.page_table)
        by_request = {x: take(getattr(operands, x)) for x in ("q", "selection", "mask", "origins")}
        some = operands._replace(page_table=table, **by_request)
        return kernel((options, config, schedule), some, take(tables))

    return in_rounds(run, len(operands.q), schedule.batch.size)
