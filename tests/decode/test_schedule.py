"""Seeded property tests of the planner and the static splits, with no kernel."""

import itertools

import jax
import numpy as np
import pytest

from pallas_attn.core import backends, boundary
from pallas_attn.ops.decode import splitting
from pallas_attn.ops.decode.schedule import SURCHARGE, DecodeBatch, StreamK
from tests.decode.schedules import CAPACITY, batches, unroll
from tests.support.machine import on_gpu, runs_mosaic
from tests.support.problems import INT32_MAX, assert_same_bits


def check_schedule(schedule, lens):
    """Checks what holds for every schedule. Returns the splits, as lists for each worker."""
    rows, counts, jobs = jax.device_get(unroll(schedule, np.int32(lens)))
    by_worker = [rows[w, :n].tolist() for w, n in enumerate(counts)]
    by_request = [[] for _ in lens]
    for request, kv_len, *split in sorted(p for splits in by_worker for p in splits):
        assert kv_len == lens[request]
        by_request[request].append(split)

    merges = sorted(job for job in jobs.tolist() if job[2] > 1)
    want_merges, partials, batch = [], [], schedule.batch
    for request, (kv_len, splits) in enumerate(zip(lens, by_request, strict=True)):
        starts, stops, own_partials = map(list, zip(*splits, strict=True))
        first = max(kv_len - batch.q_len + 1 - (batch.window or INT32_MAX), 0)
        assert [*starts, kv_len] == [first, *stops], "Each visible key is covered once."
        assert len(splits) <= schedule.split_bound
        if len(splits) == 1:
            assert own_partials == [-1]
            continue
        assert all(start < stop for start, stop, _ in splits)
        assert own_partials == list(range(own_partials[0], own_partials[0] + len(splits)))
        peers = len(splits) - 1 if isinstance(schedule, StreamK) else 1
        want_merges += [
            [request, own_partials[0], len(splits), peers, rank] for rank in range(peers)
        ]
        partials += own_partials
    assert merges == want_merges
    assert len(set(partials)) == len(partials)
    assert set(partials) <= set(range(schedule.num_partials))
    return by_worker


@pytest.mark.parametrize(
    ("size", "workers", "q_len", "window", "max_splits"),
    [
        (1, 132, 1, None, None),
        (8, 132, 4, None, None),
        (32, 16, 1, 1000, None),
        (33, 5, 8, 1, None),
        (200, 132, 4, None, None),
        (300, 132, 4, None, 5),
        (1500, 7, 1, 4096, None),
        (5, 1, 1, None, None),
        (6, 33, 1, None, 1),
        (40, 64, 2, None, 3),
    ],
)
def test_balanced_covers_every_key_and_shares_evenly(size, workers, q_len, window, max_splits):
    schedule = StreamK(DecodeBatch(size, q_len, window, 64), workers, max_splits)
    for lens in batches(size, seed=size):
        tiles = [
            [max(-(-stop // 64) - start // 64, 1) for _, _, start, stop, _ in splits]
            for splits in check_schedule(schedule, lens)
        ]
        assert sum(map(len, tiles)) <= size + workers - 1
        fair = -(-(sum(map(sum, tiles)) + SURCHARGE * size) // workers)
        if max_splits:  # Then the last split of a request may take up to two shares.
            fair = 3 * max(fair, -(-max(lens) // (64 * max_splits)))
        assert max(sum(own) + SURCHARGE * (len(own) - 1) for own in tiles) <= fair


@pytest.mark.parametrize(
    ("size", "workers", "max_splits"),
    [(1, 66, None), (16, 66, None), (16, 66, 3), (48, 66, None), (128, 66, None), (390, 132, None)],
)
def test_a_split_cost_leaves_no_key_out_and_no_worker_far_behind(size, workers, max_splits):
    schedule = StreamK(DecodeBatch(size, 1, None, 64, split_cost=8), workers, max_splits)
    nearly_equal = np.random.default_rng(0).integers(3900, 4097, size).tolist()
    for lens in (nearly_equal, [schedule.max_kv_len] * size, *batches(size, seed=size)):
        by_worker = check_schedule(schedule, lens)
        tiles = [sum(-(-stop // 64) - start // 64 for *_, start, stop, _ in x) for x in by_worker]
        fair = (sum(tiles) + (SURCHARGE + 1) * size) / workers + 1
        assert max_splits or max(tiles) <= fair + 8 + SURCHARGE


@pytest.mark.parametrize(
    ("size", "most_splits", "requests"), [(16, 4, 1), (128, 1, 2), (390, 1, 6)]
)
def test_lengths_that_are_about_equal_are_not_cut_across_workers(size, most_splits, requests):
    lens = np.random.default_rng(0).integers(4000, 4097, size).tolist()
    schedule = StreamK(DecodeBatch(size, 1, None, 64, split_cost=8), 66)
    by_worker = check_schedule(schedule, lens)
    assert max(map(len, by_worker)) == requests
    assert sum(map(len, by_worker)) == size * most_splits


def test_one_long_request_gets_most_workers_in_a_large_batch():
    by_worker = check_schedule(StreamK(DecodeBatch(500, 1, None, 64), 132), [CAPACITY] + [1] * 499)
    portion = 4096 / (4096 + 499 * (1 + SURCHARGE))
    workers = sum(split[0] == 0 for splits in by_worker for split in splits)
    assert workers == pytest.approx(132 * portion, abs=3)


@pytest.mark.parametrize(("size", "max_splits"), [(3, None), (3000, None), (40, 1)])
def test_no_position_overflows(size, max_splits):
    schedule = StreamK(DecodeBatch(size, 1, None, 64), 132, max_splits)
    check_schedule(schedule, [schedule.max_kv_len] * size)


@pytest.mark.parametrize(("size", "window"), [(1, None), (12, None), (50, 700)])
@pytest.mark.parametrize("num_splits", [1, 8])
def test_num_splits_cuts_equal_runs(size, window, num_splits):
    schedule = splitting.with_num_splits(
        DecodeBatch(size, 3, window, 64), 16, CAPACITY, num_splits, 1
    )
    for lens in batches(size, seed=num_splits):
        check_schedule(schedule, lens)
    if window is None:
        splits = itertools.chain(*check_schedule(schedule, [4096] * size))
        assert [stop - start for _, _, start, stop, _ in splits] == [4096 // num_splits] * (
            size * num_splits
        )


@pytest.mark.parametrize(("split_size", "window"), [(4096, None), (1000, 2500), (64, 64)])
def test_split_size_cuts_at_its_multiples(split_size, window):
    schedule = splitting.with_split_size(
        DecodeBatch(10, 2, window, 64), 16, CAPACITY, split_size, 1
    )
    for lens in batches(10, seed=split_size):
        for splits in check_schedule(schedule, lens):
            for _, kv_len, start, stop, _ in splits:
                assert stop == min(kv_len, (start // split_size + 1) * split_size)


def test_wide_table_does_not_pile_short_requests_on_one_worker():
    schedule = splitting.with_split_size(DecodeBatch(64, 1, None, 64), 16, CAPACITY, 4096, 1)
    assert {len(splits) for splits in check_schedule(schedule, [100] * 64)} == {4}


def test_automatic_choice():
    batch = DecodeBatch(8, 1, None, 64)
    assert splitting.automatic(batch, 16, 128, None).split_bound == 1
    assert splitting.automatic(batch, 16, CAPACITY, 128).split_bound == 1
    assert splitting.automatic(DecodeBatch(8, 1, 100, 64), 16, CAPACITY, None).split_bound == 1
    assert splitting.automatic(batch, 16, CAPACITY, None) == StreamK(batch, 16)


def test_idle_workers_get_shorter_tiles():
    batch = DecodeBatch(8, 4, None, 128)
    assert splitting.automatic(batch, 132, 512, None).batch.block_kv == 64
    assert splitting.automatic(batch, 132, CAPACITY, 512).batch.block_kv == 64
    assert splitting.automatic(batch, 132, CAPACITY, None).batch.block_kv == 128


@runs_mosaic
@pytest.mark.parametrize("max_splits", [4, *on_gpu(None)])
@pytest.mark.parametrize("size", [257, *on_gpu(5000, 70000)])
def test_planning_kernel_writes_the_same_tables(size, max_splits):
    from pallas_attn.ops.decode.mosaic_plan import tabulate

    schedule = StreamK(DecodeBatch(size, 2, 5000, 64), 16, max_splits)
    lens = np.random.default_rng(0).integers(-9, 9000, size, np.int32)
    got = boundary.call(tabulate, (schedule, backends.current_target()), lens)
    assert_same_bits(got, boundary.call(StreamK.tabulate, schedule, lens))


@pytest.mark.parametrize(
    ("size", "workers", "width", "is_stream_k"),
    [
        (48, 33, 2048, True),
        (70, 66, 2051, True),
        (4, 3, 5000, True),
        (128, 66, 2048, False),
        (16, 132, 64, False),
    ],
)
def test_equal_lengths_take_stream_k_only_where_whole_rows_would_idle_workers(
    size, workers, width, is_stream_k
):
    schedule = splitting.for_equal_lengths(DecodeBatch(size, 1, None, 64), workers, width)
    assert schedule.is_stream_k == is_stream_k
    check_schedule(schedule, [width] * size)
