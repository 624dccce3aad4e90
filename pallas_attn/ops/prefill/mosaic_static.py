"""Planning a batch that has no lengths while it is traced, so that no planner is launched.

A counter of tickets needs a copy to reset it, which takes 1 us. So a short call's tickets are dealt
out beforehand, as workers would draw them if a split's time followed its tiles. On a long call,
that would lose up to 4%.
"""

import functools
import heapq

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.core.partitioning import without_mesh
from pallas_attn.ops.prefill.mosaic_schedule import Plan, PrefillSchedule
from pallas_attn.ops.prefill.requests import Lengths

_START_AND_END = 1.25  # What a split costs beside its tiles, in tiles.
_MOST_DEALT_TILES = 32  # For each worker.


@functools.lru_cache(maxsize=256)
def plan_beforehand(schedule: PrefillSchedule, knows_tiles: bool = True) -> tuple[Plan, bool]:
    """Returns the plan in NumPy, and whether it splits any item.

    Unless the schedule `knows_tiles` of every item, at most two waves are dealt out.
    """
    most_tickets = _MOST_DEALT_TILES * schedule.num_workers

    @jax.jit
    def work_out() -> tuple[jax.Array, jax.Array]:
        table = schedule.tabulate(Lengths())
        split = functools.partial(schedule.split, table, schedule.totals(table))
        return table, jax.vmap(split)(jnp.arange(most_tickets)).num_tiles

    with jax.core.eval_context(), without_mesh():
        table, tiles = jax.device_get(work_out())
    totals = schedule.totals(table)
    splits_any = bool(totals.long_tickets or totals.tail_splits > 1)
    tiles = tiles[: totals.num_tickets]
    is_short = max(totals.num_tickets, tiles.sum()) <= most_tickets
    if not (is_short if knows_tiles else totals.num_tickets <= 2 * schedule.num_workers):
        return Plan(table), splits_any
    costs = (tiles + _START_AND_END).tolist()
    return Plan(table, _successors(costs, schedule.num_workers)), splits_any


def _successors(costs: list[float], num_workers: int) -> np.ndarray:
    """Gives each ticket to the worker that falls free first. Worker w starts with ticket w."""
    successors = np.full(len(costs), len(costs), np.int32)
    running = sorted((cost, ticket) for ticket, cost in enumerate(costs[:num_workers]))
    for ticket in range(num_workers, len(costs)):
        end, finished = running[0]
        successors[finished] = ticket
        heapq.heapreplace(running, (end + costs[ticket], ticket))
    return successors
