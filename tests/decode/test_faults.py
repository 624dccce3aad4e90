"""The inputs on which attention kernels are known to go wrong."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core.backends import Variant
from reference import Pool
from tests.support.machine import BACKENDS, KERNELS, mosaic_on_gpu, on_gpu
from tests.support.problems import (
    BF16,
    FP16,
    INT32_MAX,
    as_float,
    assert_same_bits,
    hugely_negative_keys,
    make_problem,
    ramp,
    real_activations,
)

TALL = ["tall mosaic"] * ("mosaic" in KERNELS)
compiled_backends = pytest.mark.parametrize(
    "backend", ["xla", *on_gpu(*KERNELS, *TALL)], indirect=True
)


def with_64_rows(config):
    block_kv = min(config.block_kv, 128)
    overlap = {"overlap": config.quantized, "converted_stages": 2}
    return dataclasses.replace(config, block_q=64, block_kv=block_kv, **overlap)


@pytest.fixture(params=[*BACKENDS, *on_gpu(*TALL)])
def backend(request):
    """Adds Mosaic with its 64-row consumer, which problems of so few rows would never reach."""
    return Variant("mosaic", with_64_rows) if request.param in TALL else request.param


@pytest.mark.parametrize("scales", [None, "token"])
def test_dead_memory_changes_no_bit(backend, scales):
    """Dead: past the length, left of the window, unused pages and unused table entries."""
    shape = {"lens": [205, 3], "window": 100, "q_len": 2, "scales": scales}
    clean = make_problem(**shape, poison=0.0).check(backend, num_splits=2)
    for poison in (np.nan, np.inf, 3e38):
        with np.errstate(over="ignore"):
            problem = make_problem(**shape, poison=poison)
        assert_same_bits(problem.decode(backend, num_splits=2), clean)


@mosaic_on_gpu
def test_nan_in_another_request_or_query_row_changes_no_bit(backend):
    problem = make_problem([200, 300, 40], scales="token", page_size=64)
    want = problem.check(backend)
    problem.q[0, 0, 3] = problem.q[1] = np.nan
    for pool in (problem.keys, problem.values):
        pool.stored[problem.table[1, :5]] = np.nan
    got = problem.decode(backend)
    for rows in (np.s_[0, :, :3], np.s_[2]):
        assert_same_bits([x[rows] for x in got], [x[rows] for x in want])
    assert np.isnan(as_float(got[0][1])).all()


@pytest.mark.parametrize("scales", [None, "token"])
def test_missing_page_gives_nan_to_its_request_alone(backend, scales):
    problem = make_problem([150, 150, 150, 70, 150], scales=scales, page_size=64, spare_columns=0)
    want = problem.check(backend, num_splits=2)
    problem.table[0, 0], problem.table[1, 2] = -1, INT32_MAX
    problem.table[2, 1] = len(problem.keys.stored)
    problem.lens[4] = INT32_MAX
    got = problem.decode(backend, num_splits=2)
    assert_same_bits([x[3] for x in got], [x[3] for x in want])
    assert all(np.isnan(as_float(x[[0, 1, 2, 4]])).all() for x in got)


@compiled_backends
@pytest.mark.parametrize("size", [3, 40, 300])
def test_wild_lengths_finish_and_spare_their_neighbours(backend, size):
    problem = make_problem([500] * size)
    problem.lens[:2] = INT32_MAX, -7
    out, lse = problem.decode(backend, plan={})
    assert np.isnan(as_float(out[0])).all()
    assert not as_float(out[1]).any()
    problem.only(*range(2, size)).assert_solved(out[2:], lse[2:])


@pytest.mark.parametrize("lens", [[0, 0], [2, 0, 50]])
def test_rows_with_no_key_are_empty(backend, lens):
    out, lse = make_problem(lens, q_len=4).check(backend, plan={})
    assert not as_float(out[0, :2]).any()
    assert (lse[0, :2] == -np.inf).all()


def test_early_queries_see_nothing_in_the_last_split(backend):
    make_problem([260], q_len=8, page_size=64).check(backend, split_size=256)


MEANS = {1: 20, 4: 18.5, 7: 17, 20: 10.5, None: 10.5}


@pytest.mark.parametrize("window", [1, 4, *on_gpu(7, 20, None)])
def test_ramp(backend, window):
    out, lse = ramp([20], window=window).decode(backend)
    np.testing.assert_array_equal(as_float(out), MEANS[window])
    np.testing.assert_allclose(lse, np.log(window or 20), atol=1e-6)


def test_lengths_around_each_page_tile_and_split(backend):
    lens = [edge + step for edge in (16, 64, 128) for step in (-1, 0, 1)]
    make_problem(lens, head_dim=128, q_len=2).check(backend, split_size=128)


@pytest.mark.parametrize("call", [{}, *on_gpu({"num_splits": 3}, {"split_size": 128})], ids=str)
@mosaic_on_gpu
def test_lse_counts_the_keys(backend, call):
    _, lse = make_problem([1, 385], q=0.0, page_size=128).check(backend, **call)
    np.testing.assert_allclose(lse[:, 0, 0], np.log([1, 385]), atol=2e-6)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@mosaic_on_gpu
def test_hugely_negative_scores_give_the_true_softmax(backend, dtype):
    problem = make_problem([300], q=128.0, k=hugely_negative_keys, dtype=dtype, page_size=64)
    _, lse = problem.check(backend, num_splits=2)
    assert (np.abs(lse + 262144) < 10).all()


def test_huge_scores_under_a_cap(backend):
    problem = make_problem([100], q=100.0, k=lambda rng, _, shape: 100 * rng.normal(size=shape))
    _, lse = problem.check(backend, soft_cap=50.0)
    assert ((lse > 50) & (lse < 55)).all()


def test_sink_counts_once_among_many_splits(backend):
    """The last query sees nothing in the first split, and the second request nothing at all."""
    problem = make_problem([198, 0], q=0.0, q_len=8, window=130, head_dim=128)
    sinks = np.float32([np.log(130), -np.inf, 0, 40])
    _, lse = problem.check(backend, split_size=64, sinks=sinks)
    np.testing.assert_allclose(lse[0, -1, :2], np.log([260, 130]), atol=2e-6)
    np.testing.assert_array_equal(lse[1, 0], sinks)


@mosaic_on_gpu
def test_bf16_queries_outside_fp16_range_meet_fp8(backend):
    """Rows of 1e20 and of 1e-20 share a block. Each must be right where its scores are moderate."""
    sizes = np.array([1e20, 1e-20, 1e6, 1e-6])
    problem = make_problem([150], scales="token", page_size=64)
    problem = problem.replace(q=(as_float(problem.q) * sizes[None, None, :, None]).astype(BF16))
    for head, size in enumerate(sizes):
        scale = jnp.float32(0.125 / size)
        out, lse = (x[:, :, head : head + 1] for x in problem.decode(backend, scale=scale))
        alone = problem.replace(q=problem.q[:, :, head : head + 1])
        alone.assert_solved(out, lse, scale=float(scale))


@mosaic_on_gpu
def test_value_scales_far_apart(backend):
    """The last token, which only the last query sees, is 1e12 times larger than the others."""

    def values(rng, positions, shape):
        sizes = np.where(positions == 139, 1e6, 1e-6) * (positions % 5 > 0)
        return rng.normal(size=shape) * sizes[:, None, None]

    problem = make_problem([140], scales="token", q_len=2, v=values, page_size=64)
    problem.values.scale[problem.values.scale < 1e-30] = 0
    out, lse = problem.check(backend)
    earlier = problem.replace(q=problem.q[:, :1], lens=problem.lens - 1)
    earlier.assert_solved(out[:, :1], lse[:, :1])


@compiled_backends
@pytest.mark.parametrize("large", [1e16, 1e25])
@pytest.mark.parametrize("group", [4, 40])
def test_large_value_survives_a_maximum_that_keeps_rising(backend, large, group):
    """Every tile rescales a sum that its own values are far too small to change."""

    def keys(rng, positions, shape):
        return positions[:, None, None] * np.full(shape, 1e-5)

    def values(rng, positions, shape):
        return rng.uniform(0.5, 1.5, shape) * np.where(positions == 0, large, 1e-25)[:, None, None]

    problem = make_problem([20000], heads=(group, 1), q=1.0, k=keys, v=values, scales="token")
    problem.check(backend, num_splits=1)


@compiled_backends
@pytest.mark.parametrize(("dtype", "scales"), [(BF16, "token"), (FP16, None), (BF16, None)])
def test_small_contributions_survive_a_strong_key(backend, dtype, scales):
    """131071 keys of weight 2^-22 beside one of weight 1 make up 3% of the output."""

    def keys(rng, positions, shape):
        return (positions == 5)[:, None, None] * 22 * np.log(2) / 8

    def values(rng, positions, shape):
        return (positions != 5)[:, None, None] * rng.uniform(0.5, 1.5, shape)

    problem = make_problem([131072], q=1.0, k=keys, v=values, dtype=dtype, scales=scales)
    out, _ = problem.check(backend, num_splits=1)
    assert (as_float(out) > 0.01).all()


def test_xla_sums_blocks_that_each_weigh_less_than_a_rounding():
    def keys(rng, positions, shape):
        return (positions != 5)[:, None, None] * -3.0

    _, lse = make_problem([131072], q=1.0, k=keys).decode("xla")
    np.testing.assert_allclose(lse, np.log1p(131071 * np.exp(-24)), rtol=0, atol=2.0**-23)


@compiled_backends
def test_planted_key_is_found_in_a_long_request(backend):
    def keys(rng, positions, shape):
        return np.where((positions == 150001)[:, None, None], 3.0, rng.normal(size=shape))

    problem = make_problem([200003, 257], q=1.0, k=keys, scales="token", page_size=128, q_len=2)
    out, _ = problem.check(backend)
    planted = problem.values.tokens(problem.table[0], np.array([150001]))[0, 0]
    np.testing.assert_allclose(as_float(out[0, 0, 0]), planted, atol=0.02)


@mosaic_on_gpu
def test_split_size_gives_the_same_bits_in_any_batch(backend):
    problem = make_problem([70, 330, 0, 140], head_dim=128, page_size=64, spare_columns=30)
    together = problem.check(backend, split_size=128)
    alone = problem.only(1)
    alone = alone.replace(table=alone.table[:, :6]).decode(backend, split_size=128)
    assert_same_bits(alone, [x[1:2] for x in together])


def test_pieces_of_no_tile_one_tile_and_more_than_the_pipeline(backend):
    lens = [0, 64, 3 * 64, 7 * 64, 0, 1]
    make_problem(lens, head_dim=128, page_size=64).check(backend, plan={"num_workers": 1})


@mosaic_on_gpu
def test_layer_is_read_in_place(backend):
    problems = [
        make_problem([140, 9], scales=("head", "token"), heads=(2, 2), seed=s) for s in (0, 1)
    ]
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *(p.cache for p in problems))

    @jax.jit
    def decode(layer):
        q, _, table, lens = problems[1].args
        return pa.paged_decode(q, stacked, table, lens, layer=layer, backend=backend)

    problems[1].assert_solved(np.asarray(decode(1)), None)
    for bad in (-1, 2):
        assert np.isnan(as_float(decode(bad))).all()


@pytest.mark.parametrize("cache_dtype", [jnp.float8_e4m3fn, *on_gpu(BF16)])
@mosaic_on_gpu
def test_real_activations(backend, cache_dtype):
    """SmolLM2's own q, k and v, one layer to a request, written with append_kv."""
    q, k, v = real_activations()
    problem = make_problem([600] * 3, heads=(9, 3), q_len=8, q=q, page_size=64)
    fp8 = cache_dtype != BF16
    cache = pa.PagedKVCache.zeros(*problem.keys.stored.shape, cache_dtype, per_token_scales=fp8)
    slots = pa.token_slots(problem.table, *np.divmod(np.arange(1800), 600), page_size=64)
    cache = jax.device_get(pa.append_kv(cache, np.concatenate(k), np.concatenate(v), slots))
    real = problem.replace(keys=Pool(cache.k, cache.k_scale), values=Pool(cache.v, cache.v_scale))
    _, lse = real.check(backend)
    assert np.abs(lse).max() > 10  # Far from what unit-normal data gives.
