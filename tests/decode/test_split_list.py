"""The groups that a plan finds, and the splits that it lists, with no kernel."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import backends
from pallas_attn.ops.decode.split_list import ListedSplit
from tests.decode.sharing_cases import BEYOND_MOSAIC, CASES, GPU_CASES, make_shared, share
from tests.support.machine import H100, on_gpu
from tests.support.problems import BF16, INT32_MAX, first_keys

PAGE, WIDTH = 16, 512
_PAGED = jax.eval_shape(lambda: pa.PagedKVCache.zeros(8, PAGE, 8, 128, BF16))
_LATENT = jax.eval_shape(lambda: pa.LatentCache.zeros(8, PAGE, 576, BF16, value_dim=512))

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Counts are for Mosaic")


@functools.partial(jax.jit, static_argnames=("latent", "q_len", "window", "max_splits"))
def plan_of(table, lens, *, latent=False, **options):
    with backends.tracing_for(H100):
        cache, heads = (_LATENT, 16) if latent else (_PAGED, 32)
        return pa.plan_decode(lens, cache, num_q_heads=heads, page_table=table, **options)


def table_of(lens, *groups, junk=0):
    table = share(np.arange(len(lens) * WIDTH).reshape(-1, WIDTH), groups, PAGE)
    return np.where(np.arange(WIDTH) * PAGE < np.array(lens)[:, None], table, junk)


def rows_of(plan):
    table = np.reshape(plan._splits, (-1, len(ListedSplit._fields)))
    return [ListedSplit(*row) for row in table.tolist()]


def walk(plan):
    """Yields every split that some worker runs, with its members' rows."""
    rows = rows_of(plan)
    own_workers, shared_workers, _ = plan._splits_key
    for worker in range(own_workers + shared_workers):
        row = worker if rows[worker].members else -1
        while row >= 0:
            split = rows[row]
            yield split, rows[split.first_member : split.first_member + split.members]
            row = split.successor


def keys_read(plan):
    return sum(max(split.stop - split.start, 0) for split, _ in walk(plan))


def assert_sound(plan, table, lens, q_len=1, window=None):
    """Each live key is read once for each request, from its own page, and each part is merged."""
    spans, parts = collections.defaultdict(list), collections.defaultdict(list)
    for split, members in walk(plan):
        columns = slice(split.start // PAGE, -(-split.stop // PAGE))
        for member in members:
            spans[member.request].append(range(split.start, split.stop))
            parts[member.request].append(member.partial + split.piece)
            assert (table[member.request, columns] == table[split.request, columns]).all()
            if len(members) > 1:  # Such a split has no mask.
                assert split.start % 64 == split.stop % 64 == 0
                assert split.start >= first_keys(lens[member.request], 1, window)
                assert split.stop <= lens[member.request] - q_len + 1
    for request, (first, stop) in enumerate(
        zip(first_keys(lens, q_len, window), lens, strict=True)
    ):
        assert spans[request]
        assert sorted(key for span in spans[request] for key in span) == list(range(first, stop))

    own_workers, shared_workers, _ = plan._splits_key
    jobs = collections.defaultdict(list)
    for job in rows_of(plan)[shared_workers:][: own_workers + len(lens)]:
        if job.num_partials > 1:
            jobs[job.request].append(job)
    for request, own in parts.items():
        if len(own) == 1:
            assert (own, jobs[request]) == ([-1], [])
            continue
        assert sorted(job.piece for job in jobs[request]) == list(range(jobs[request][0].pieces))
        for job in jobs[request]:
            assert sorted(own) == [job.first_partial + i for i in range(job.num_partials)]
    used = [x for own in parts.values() for x in own if x >= 0]
    assert len(set(used)) == len(used)
    members = plan._splits_key[2]
    assert (
        max(used, default=0)
        < (4 + bool(window)) * len(lens) + own_workers + shared_workers * members
    )


def random_tree(rng, size, width=512):
    """Rows fork from earlier ones at any key, so groups nest to any depth."""
    table = np.arange(size * width).reshape(size, width)
    lens = rng.integers(0, width * PAGE, size) * (rng.random(size) > 0.1)
    cuts = rng.integers(0, width, 3)
    for row in range(1, size):
        if rng.random() < 0.85:
            columns = rng.choice([*cuts, width, rng.integers(width)])
            parent = rng.integers(row)
            table[row, :columns] = table[parent, :columns]
            lens[row] = rng.choice([lens[row], lens[parent]])
    table[rng.integers(size, size=3), rng.integers(width, size=3)] = -1  # Lone differences.
    order = rng.permutation(size)
    return table[order], lens[order]


@pytest.mark.parametrize(
    "options", [{}, {"q_len": 3, "window": 3000, "max_splits": 2}, {"latent": True}], ids=str
)
def test_any_tree_is_covered_once(options):
    rng = np.random.default_rng(0)
    saved = 0
    for _ in range(12):
        table, lens = random_tree(rng, 48)
        plan = plan_of(table, lens, **options)
        q_len, window = options.get("q_len", 1), options.get("window")
        assert_sound(plan, table, lens, q_len, window)
        saved += (lens - first_keys(lens, q_len, window)).sum() > keys_read(plan)
    assert saved, "No tree had a group that pays."


def _every(step, tokens, size=48):
    return [(range(first, size, step), tokens) for first in range(step)]


@pytest.mark.parametrize(
    ("lens", "groups", "read"),
    [
        ([4300] * 48, _every(3, 4096), 3 * 4096 + 48 * 204),
        ([4300] * 48, _every(24, 4096), 24 * 4096 + 48 * 204),
        ([4300] * 48, _every(1, 4096), 2 * 4096 + 48 * 204),  # A CTA has room for 32.
        ([4300] * 48, _every(1, 1024) + _every(4, 4096), 2 * 1024 + 4 * 3072 + 48 * 204),
        ([4300] * 48, _every(1, 16) + _every(4, 4096), 4 * 4096 + 48 * 204),
        ([4300] * 48, _every(2, 2048) + _every(6, 3072), 2 * 2048 + 6 * 1024 + 48 * 1228),
        (
            [4096] * 48,
            [
                (range(i, i + n), 2**k)
                for k, n in ((10, 24), (11, 8), (12, 4))
                for i in range(0, 48, n)
            ],
            2 * 1024 + 6 * 1024 + 12 * 2048,
        ),
        ([4096, 0, 700] * 16, [(range(0, 48, 3), 4096)], 4096 + 16 * 700),
        ([2048] + [4096] * 47, _every(1, 4096), 2 * 4096),
        ([512] * 48, _every(24, 256), 48 * 512),  # It would not pay.
        ([4300] * 48, [((3, 7), 1024)], 48 * 4300),  # Nor would this, for the merge.
    ],
)
def test_groups_are_found_in_any_order_where_they_pay(lens, groups, read):
    table, lens = table_of(lens, *groups), np.array(lens)
    plan = plan_of(table, lens)
    assert_sound(plan, table, lens)
    assert keys_read(plan) == read


def test_a_large_batch_is_planned_in_bounded_memory():
    """Whole, a number for each pair of its items would take 550 MiB."""
    program = plan_of.lower(np.zeros((3000, WIDTH), np.int32), np.zeros(3000, np.int32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 400 * 2**20


@pytest.mark.parametrize("junk", [-1, 0, INT32_MAX])
def test_equal_junk_is_not_sharing(junk):
    lens = np.array([0, 16, 100, 3000] * 12)
    plan = plan_of(table_of(lens, junk=junk), lens)
    assert all(len(members) == 1 for _, members in walk(plan))
    assert keys_read(plan) == lens.sum()


def test_a_window_shares_what_it_sees_after_its_first_pages_were_freed():
    lens = np.full(48, 4300)
    table = table_of(lens, *_every(3, 4096))
    table[:, :80] = np.random.default_rng(0).integers(-1, 9, (48, 80))
    plan = plan_of(table, lens, q_len=3, window=3000, max_splits=2)
    assert_sound(plan, table, lens, q_len=3, window=3000)
    assert keys_read(plan) == 6 * (4096 - 1408) + 48 * (1408 - 1298 + 204)  # 10 fit in a CTA.


@pytest.mark.parametrize("name", [*CASES, *on_gpu(*BEYOND_MOSAIC, *GPU_CASES)])
def test_the_contract_cases_do_share(name, eager_sharing):
    problem, call = (CASES | BEYOND_MOSAIC | GPU_CASES)[name]
    problem = make_shared(**problem)
    plan = problem.plan(problem.cache, jnp.asarray(problem.table), problem.lens, **call["plan"])
    assert max(len(members) for _, members in walk(plan)) > 1
