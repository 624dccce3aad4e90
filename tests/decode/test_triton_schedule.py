"""Triton's twin of the decode schedules makes the very splits and merge jobs of the original."""

import functools
import itertools

import jax
import numpy as np
import pytest

from pallas_attn.core import backends
from pallas_attn.ops.decode.schedule import DecodeBatch, SplitKV, StreamK
from tests.decode.schedules import CAPACITY, batches, unroll
from tests.support.machine import KERNELS
from tests.support.problems import INT32_MAX

if "triton" not in KERNELS:
    pytest.skip("Triton cannot run here", allow_module_level=True)

import triton
import triton.language as tl

from pallas_attn.ops.decode import triton_schedule as turns
from pallas_attn.parts.triton.launch import Launch


@triton.jit
def note(row, fields):
    for i in tl.static_range(5):
        tl.store(row + i, fields[i])


@triton.jit
def list_splits(kv_lens, splits, schedule: tl.constexpr):
    """Each worker lists its splits in a column of its own."""
    worker = tl.program_id(0)
    cursor, count = turns.first_turn(kv_lens, worker, schedule)
    row = splits + 5 * worker
    for _ in range(count):
        split, exists, cursor = turns.take_turn(kv_lens, cursor, worker, schedule)
        if exists:
            note(row, split)
            row += 5 * schedule.num_workers


@triton.jit
def list_jobs(kv_lens, jobs, schedule: tl.constexpr):
    note(jobs + 5 * tl.program_id(0), turns.merge_job(kv_lens, tl.program_id(0), schedule))


@pytest.mark.parametrize(
    "schedule",
    [
        StreamK(DecodeBatch(1, 1, None, 64), 9),
        pytest.param(StreamK(DecodeBatch(8, 4, 1000, 32), 20), marks=pytest.mark.gpu),
        StreamK(DecodeBatch(40, 2, None, 64), 12, max_splits=3),
        pytest.param(StreamK(DecodeBatch(1100, 1, None, 64), 264), marks=pytest.mark.gpu),
        SplitKV(DecodeBatch(5, 2, 700, 64), 6, CAPACITY, split_bound=4),
        SplitKV(DecodeBatch(3, 1, None, 64), 4, CAPACITY, split_bound=6, split_size=50000),
    ],
)
def test_twin_agrees(schedule):
    size, target = schedule.batch.size, backends.current_target()
    lists = (list_splits, schedule.num_workers), (list_jobs, schedule.num_merge_jobs)
    splits_of, jobs_of = (
        jax.jit(functools.partial(Launch(f, schedule, n, target))) for f, n in lists
    )
    wild = [INT32_MAX, -7, 300][:size] + [64] * (size - 3)
    for lens in map(np.int32, [wild, *itertools.islice(batches(size, seed=size), 0, 8)]):
        splits, counts, jobs = jax.device_get(unroll(schedule, lens))
        got = splits_of(lens, np.zeros_like(splits).swapaxes(0, 1))
        np.testing.assert_array_equal(got.swapaxes(0, 1), splits)
        assert counts.sum() >= size
        got = np.asarray(jobs_of(lens, np.zeros_like(jobs)))
        np.testing.assert_array_equal(got[got[:, 2] > 1], jobs[jobs[:, 2] > 1])
