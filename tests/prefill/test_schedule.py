"""The prefill schedule, run on plain arrays with no kernel."""

import functools
import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn.core import backends, boundary
from pallas_attn.ops.prefill.mosaic_schedule import PrefillSchedule
from pallas_attn.ops.prefill.mosaic_static import plan_beforehand
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch
from tests.support.machine import runs_mosaic

WORKERS, BLOCK_Q, BLOCK_KV, GROUP, KV_HEADS, SIZE = 132, 192, 128, 7, 3, 200

BATCHES = {
    "one long prompt": [(8192, 8192)],
    "just over one wave": [(1400, 32768)],
    "just over five waves": [(6200, 32768)],
    "one token over a long context": [(1, 200003)],
    "one huge among many short": [(4, 200003), *[(4, 257)] * 199],
    "all huge": [(1, 200000)] * 200,
    "a chunk beside decode rows": [(2048, 2048), *[(1, 4096)] * 63],
    "many short prompts": [(n, n) for n in range(1, 200)],
    "empty": [(0, 0), (0, 500), (30, 0), (300, 20)],
    "nothing": [],
}


def make(requests, *, size=SIZE, causal=True, window=None):
    q_lens, kv_lens = np.int32([*requests, *[(0, 0)] * (size - len(requests))]).T
    batch = PrefillBatch(size, 2**16, 2**18, causal, window)
    schedule = PrefillSchedule(batch, KV_HEADS, GROUP, BLOCK_Q, BLOCK_KV, WORKERS, True, BLOCK_KV)
    return schedule, Lengths(np.cumsum([0, *q_lens], dtype=np.int32), kv_lens=kv_lens)


def _splits(schedule, lengths):
    table = schedule.tabulate(lengths)
    totals = schedule.totals(table)
    every = jax.vmap(functools.partial(schedule.split, table, totals))(jnp.arange(4096))
    owners = schedule.ticket_of(totals, jnp.arange(schedule.num_partials))
    return every, totals.num_tickets, owners, schedule.used_partials(totals)


def splits(schedule, lengths):
    """Returns the splits in order, and the tickets that the merge finds for the partials."""
    every, count, owners, used = jax.device_get(boundary.call(_splits, schedule, lengths))
    assert count <= 4096
    assert used <= schedule.num_partials
    return jax.tree.map(lambda x: x[:count], every), owners[:used]


@pytest.mark.parametrize("mask", [{}, {"window": 2000}, {"causal": False}], ids=str)
@pytest.mark.parametrize("name", BATCHES)
def test_each_visible_tile_is_covered_once_and_no_other(name, mask):
    found, owners = splits(*make(BATCHES[name], **mask))
    items = {}
    for i, item in enumerate(zip(found.request.source, found.head, found.first_row, strict=True)):
        items.setdefault(item, []).append(i)

    for request, (q_len, kv_len) in enumerate(BATCHES[name]):
        for head, block in np.ndindex(KV_HEADS, -(-q_len * GROUP // BLOCK_Q)):
            tokens = np.arange(block * BLOCK_Q, min((block + 1) * BLOCK_Q, q_len * GROUP)) // GROUP
            stops = kv_len - q_len + tokens + 1 if mask.get("causal", True) else [kv_len]
            start, stop = max(stops[0] - mask.get("window", kv_len), 0), stops[-1]
            own = items.pop((request, head, block * BLOCK_Q))
            tiles = [
                found.first_key[i] // BLOCK_KV + n for i in own for n in range(found.num_tiles[i])
            ]
            assert tiles == list(range(start // BLOCK_KV, -(-stop // BLOCK_KV)))
            assert found.part[own].tolist() == list(range(found.parts[own[0]]))
            assert (np.diff(found.partial[own]) == 1).all()
    assert not items
    np.testing.assert_array_equal(owners, np.flatnonzero(found.parts > 1))
    np.testing.assert_array_equal(found.partial[owners], np.arange(len(owners)))


@pytest.mark.parametrize("name", list(BATCHES)[:-2])
def test_workers_finish_together(name):
    """Unsplit, or in the order given, most of these take from 1.15 to 44 times as long."""
    costs, ends = splits(*make(BATCHES[name]))[0].num_tiles + 1, [0] * WORKERS
    for cost in costs:
        heapq.heapreplace(ends, ends[0] + cost)
    assert max(ends) <= 1.1 * costs.sum() / WORKERS + 3


@runs_mosaic
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("a chunk beside decode rows", 67),
        *(pytest.param(name, SIZE, marks=pytest.mark.gpu) for name in BATCHES),
        pytest.param("just over one wave", 1, marks=pytest.mark.gpu),
    ],
)
def test_planning_kernel_writes_the_same_table(name, size):
    from pallas_attn.ops.prefill.mosaic_plan import tabulate

    schedule, lengths = make(BATCHES[name], size=size, window=3000)
    in_kernel = functools.partial(tabulate, target=backends.current_target())
    got, want = (
        boundary.call(run, schedule, lengths) for run in (in_kernel, PrefillSchedule.tabulate)
    )
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("size", "tokens"), [(1, 1024), (1, 2048), (4, 512)])
def test_tickets_that_are_dealt_out_beforehand_go_to_one_worker_each_and_evenly(size, tokens):
    batch = PrefillBatch(size, tokens, tokens, causal=True, window=None)
    schedule = PrefillSchedule(batch, KV_HEADS, GROUP, BLOCK_Q, BLOCK_KV, WORKERS, False, BLOCK_KV)
    (_, successors), _ = plan_beforehand(schedule)
    costs = splits(schedule, Lengths())[0].num_tiles + 1
    shares = []
    for ticket in range(min(WORKERS, len(costs))):
        shares.append([])
        while ticket < len(costs):
            shares[-1].append(ticket)
            ticket = successors[ticket]
    assert sorted(np.concatenate(shares)) == list(range(len(costs)))
    assert max(costs[share].sum() for share in shares) <= costs.sum() / WORKERS + costs.max()
