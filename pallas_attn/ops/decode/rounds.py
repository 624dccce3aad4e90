"""Decoding a batch a few requests at a time, so that fixed splits need only bounded scratch.

With `split_size`, a request's bits do not depend on its batch. So they are the same in any round.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.call import Operands, Options, has_key_ranges
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.decode import masking
from pallas_attn.ops.decode.schedule import DecodeSchedule, SplitKV, Tables


def decode(
    static: tuple[Callable[..., Any], Options, Any, DecodeSchedule],
    operands: Operands,
    tables: Tables,
) -> tuple[jax.Array, Any]:
    """Runs a kernel's `decode` on as many requests at a time as its schedule has."""
    kernel, options, config, schedule = static
    size = len(operands.q)
    if has_key_ranges(operands):
        unit = schedule.unit if isinstance(schedule, SplitKV) else schedule.batch.block_kv
        origins, lens = masking.to_schedule(unit, operands.mask, tables.kv_lens)
        operands = operands._replace(origins=origins)
        tables = Tables(lens)
    step = schedule.batch.size
    if step == size:
        return kernel((options, config, schedule), operands, tables)

    def run(first: Any) -> Any:
        def take(tree: Any) -> Any:
            return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, step), tree)

        selection = operands.selection
        names_requests = selection is not None and selection.request_ids is not None
        table = operands.page_table if names_requests else take(operands.page_table)
        by_request = {x: take(getattr(operands, x)) for x in ("q", "selection", "mask", "origins")}
        some = operands._replace(page_table=table, **by_request)
        return kernel((options, config, schedule), some, take(tables))

    def add_round(number: jax.Array, results: Any) -> Any:
        first = jnp.minimum(number * step, size - step)  # The last may repeat a few requests.

        def put(whole: jax.Array, part: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(whole, part, first, axis=0)

        return jax.tree.map(put, results, run(first))

    one_round = jax.eval_shape(run, 0)
    empty = jax.tree.map(lambda x: lax.empty((size, *x.shape[1:]), x.dtype), one_round)
    return lax.fori_loop(0, ceil_div(size, step), add_round, empty)
