"""How a mask could go wrong, each with the right value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.attention import masks
from tests.decode.sharing_cases import make_shared
from tests.library import calls
from tests.masks.problems import RANGES, ranged_decode, ranged_prefill, tree_decode, with_tree
from tests.prefill.problems import make_prefill
from tests.support.machine import compiled_backends, mosaic_on_gpu
from tests.support.problems import (
    BF16,
    E5M2,
    FP16,
    FP32,
    INT8,
    as_float,
    assert_same_bits,
    make_problem,
    ramp,
    ramp_values,
)


@mosaic_on_gpu
def test_a_window_without_a_causal_mask_has_two_sides(backend):
    problem = make_prefill("dense", [4], q=0.0, v=ramp_values, causal=False, window=2, spare=0)
    assert as_float(problem.run(backend)[0])[:, 0, 0].tolist() == [1.5, 2, 3, 3.5]


def test_an_int8_ramp_takes_its_scale(backend):
    stored = np.broadcast_to(np.arange(1, 17, dtype=INT8)[:, None, None], (1, 16, 1, 64))
    cache = pa.PagedKVCache(stored, stored, v_scale=np.array(0.5, FP32))
    out = pa.paged_decode(np.zeros((1, 1, 64), BF16), cache, [[0]], [4], backend=backend)
    assert (as_float(out) == 1.25).all()


@compiled_backends
@pytest.mark.parametrize("dtype", [INT8, E5M2])
def test_every_quantised_number_is_read_exactly(backend, dtype):
    """Each is a channel of the only value, and so of the output."""
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(FP32)
    kind = {"scales": "none", "quantized": dtype, "dtype": FP16, "v": lambda *_: values}
    out, _ = make_problem([1], head_dim=256, **kind).decode(backend)
    np.testing.assert_array_equal(FP32(out[0, 0, 0]), values)


@compiled_backends
def test_a_window_in_a_tree_counts_by_depth(backend):
    """Four keys come first. Drafts 0, 1 and 2 are roots, and 3 is a child of 0."""
    tree = np.eye(4, dtype=bool)
    tree[3, 0] = True
    problem = ramp([8], q_len=4, window=3).replace(tree_mask=tree[None])
    out, _ = problem.decode(backend)
    want = np.array([3 + 4 + 5, 3 + 4 + 6, 3 + 4 + 7, 4 + 5 + 8]) / 3
    np.testing.assert_allclose(as_float(out)[0, :, 0, 0], want, rtol=2**-8)


@compiled_backends
def test_a_chain_as_a_tree_and_causal_ranges_are_the_causal_mask(backend):
    problem = make_problem([300, 2, 0], q_len=5)
    positions = problem.lens[:, None] + np.arange(-5, 0)
    chain = problem.replace(tree_mask=np.tile(np.tri(5, dtype=bool), (3, 1, 1)))
    ranges = problem.replace(key_ranges=np.stack([0 * positions, positions + 1], axis=-1))
    for spelled in (chain, ranges):
        problem.assert_solved(*spelled.decode(backend))


@mosaic_on_gpu
@pytest.mark.usefixtures("eager_sharing")
@pytest.mark.parametrize("tree", [[[1, 0], [0, 1]], [[0]]], ids=str)
def test_a_tree_hides_a_draft_that_lies_in_shared_pages(backend, tree):
    """The first draft is the last key of a tile, and the last draft does not see it."""
    shape = {"q_len": len(tree), "head_dim": 128, "page_size": 64}
    problem = make_shared([383 + len(tree)] * 4, [(range(4), 384)], **shape)
    problem = problem.replace(tree_mask=np.tile(np.array(tree, bool), (4, 1, 1)))
    problem.check(backend, plan={"page_table": True})


@pytest.mark.gpu
@pytest.mark.usefixtures("eager_sharing")
@pytest.mark.parametrize("window", [None, 900])
def test_trees_on_a_shared_prefix(backend, window):
    lens = 1536 + np.arange(8, 32) * 5
    problem = make_shared(lens, [(range(24), 1536)], q_len=4, head_dim=128, window=window)
    with_tree(problem, pruned=(2,)).check(backend, plan={"page_table": True})


@compiled_backends
def test_a_range_that_needs_a_missing_page_spoils_only_its_request(backend):
    problem = make_problem([40] * 3, spare_columns=0)
    table = problem.table.copy()
    table[0, 1] = table[2, 0] = -1
    ranges = np.int32([[[20, 40]], [[900, 990]], [[16, 40]]])
    problem = problem.replace(table=table, lens=np.int32([40, 999, 40]), key_ranges=ranges)
    out, lse = problem.decode(backend)
    assert np.isnan(as_float(out[:2])).all()
    problem.only(2).assert_solved(out[2:], lse[2:])


def test_check_page_table_passes_pages_outside_the_ranges():
    check = functools.partial(pa.check_page_table, calls.CACHE, [[-1, 1, -1, 2]], [60], q_len=2)
    check(key_ranges=([[16, 48]], [[32, 99]]))
    with pytest.raises(ValueError, match=r"page_table\[0, 2\] is -1"):
        check(key_ranges=([[16, 47]], [[32, 99]]))


@pytest.mark.parametrize(
    ("tokens", "starts"),
    [
        ({}, [0, 16]),
        ({"q_len": 2}, [[0, 0], [0, 16]]),
        ({"cu_q_lens": [0, 3, 4]}, [0, 0, 0, 16, 16]),
    ],
)
def test_check_page_table_gives_each_request_its_own_ranges(tokens, starts):
    ranges = np.array(starts), np.array(starts) + 4
    pa.check_page_table(calls.CACHE, [[0, -1], [2, 1]], [20, 22], key_ranges=ranges, **tokens)
    with pytest.raises(ValueError, match=r"page_table\[1, 1\] is -1"):
        pa.check_page_table(calls.CACHE, [[0, 1], [2, -1]], [20, 22], key_ranges=ranges, **tokens)


def test_new_masks_never_recompile_and_work_under_scan_and_x64():
    problem = make_problem([70, 9], q_len=3)
    traces = []

    def step(_, mask):
        traces.append(None)
        ranges, tree = mask
        attend = functools.partial(pa.paged_decode, *problem.args, backend="xla")
        return None, (attend(key_ranges=(ranges[..., 0], ranges[..., 1])), attend(tree_mask=tree))

    rng = np.random.default_rng(0)
    ranges = np.sort(rng.integers(-9, 80, (2, 2, 3, 2)), axis=-1)
    ranges[0, 0, 0, 1] = 2**40
    trees = rng.random((2, 2, 3, 3)) < 0.6
    with jax.enable_x64():
        _, (by_ranges, by_tree) = jax.device_get(jax.lax.scan(step, None, (ranges, trees)))
    assert len(traces) == 1
    for i in range(2):
        problem.replace(key_ranges=ranges[i]).assert_solved(by_ranges[i], None)
        problem.replace(tree_mask=trees[i]).assert_solved(by_tree[i], None)


@jax.jit
def _find_run(mask, first):
    run = masks.find_run(lambda of: tuple(x.min() for x in of(mask)), first)
    return run, run.holds(mask)


@pytest.mark.parametrize("kind", RANGES)
def test_runs_cover_the_seen_keys_and_no_other_and_each_query_once(kind):
    starts, stops = RANGES[kind](np.random.default_rng(0), np.arange(380, 420), 420)
    mask = masks.Mask(jnp.int32(starts), jnp.int32(stops)).clip(0, 420)
    seen = np.asarray(jax.vmap(mask.sees, out_axes=1)(jnp.arange(420)))
    covered, finished, first = np.zeros(420, int), np.zeros(40, int), 0
    while first <= masks.NO_KEY:
        run, holds = jax.device_get(_find_run(mask, np.int32(first)))
        covered[run.start : run.stop] += 1
        finished += holds
        assert seen[holds, run.unmasked_start : run.unmasked_stop].all()
        assert seen[holds, run.start : run.stop].sum() == seen[holds].sum()
        first = run.following
    np.testing.assert_array_equal(covered, seen.any(axis=0))
    assert (finished == 1).all()


_RANGES = np.zeros(2, int), np.ones(2, int)
_TREE = np.ones((2, 1, 1), bool)
_check_table = functools.partial(pa.check_page_table, calls.CACHE, [[0], [1]], [9, 9])
BAD_CALLS = {
    r"shape \[2, 1\] or \[2\]": lambda: _check_table(key_ranges=(np.eye(2, dtype=int),) * 2),
    r"pair .* shape \[N\]": lambda: _check_table(key_ranges=_RANGES[0], cu_q_lens=[0, 1, 2]),
    r"cu_q_lens\[2\] is 3": lambda: _check_table(key_ranges=_RANGES, cu_q_lens=[0, 1, 3]),
    "Leave window out": lambda: _check_table(key_ranges=_RANGES, window=4),
    "key_ranges and window": lambda: calls.packed(key_ranges=_RANGES, window=4),
    r"key_ranges must be a pair .* shape \[2\]": lambda: calls.paged(key_ranges=np.array(_RANGES)),
    r"starts of key_ranges must have shape \[1, 2\]": lambda: calls.dense(key_ranges=_RANGES),
    "stops of key_ranges must have an integer": lambda: calls.decode(key_ranges=([0, 0], [1.0, 2])),
    "key_ranges decides .* Pass page_table and kv_lens": lambda: calls.decode(
        lens=calls.plan(), key_ranges=_RANGES
    ),
    "key_ranges and tree_mask": lambda: calls.decode(key_ranges=_RANGES, tree_mask=_TREE),
    r"tree_mask must have shape \[2, 1, 1\]": lambda: calls.decode(tree_mask=_TREE[0]),
    "tree_mask must be a boolean mask": lambda: calls.decode(tree_mask=_TREE.astype(int)),
    "tree_mask takes at most 64": lambda: calls.decode(
        np.zeros((2, 65, 4, 64), BF16), tree_mask=np.ones((2, 65, 65), bool)
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_mask_is_named(message):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message]()


@pytest.mark.gpu
def test_split_size_keeps_a_masked_request_s_bits_in_any_batch(kernel):
    lens = [5000, 300, 9000]
    for problem in (ranged_decode("chunks", lens, q_len=3), tree_decode(lens, q_len=20)):
        together = problem.decode(kernel, split_size=128)
        alone = problem.only(2).decode(kernel, split_size=128)
        assert_same_bits(alone, tuple(x[2:] for x in together))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["scattered", "chunks"])
def test_a_large_masked_call_repeats_its_bits(kernel, kind):
    problem = ranged_prefill(kind, "paged", [(1500, 4000), *[(2, 700)] * 40], heads=(8, 2))
    run = functools.partial(jax.jit(problem.function(kernel)), problem.arguments)
    first = run()
    assert all(all(map(jnp.array_equal, run(), first)) for _ in range(300))
