"""The inputs on which a top-k is known to go wrong, and the JAX transformations of a selection."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_attn as pa
import reference
from pallas_attn.ops.select import rounds
from reference.judge import assert_selects
from tests.select.problems import make_selecting, with_scores
from tests.support import call_shapes
from tests.support.machine import (
    ON_GPU,
    compiled_backends,
    leaving_mosaic_to_gpu,
    mosaic_on_gpu,
    on_gpu,
    runs_mosaic,
)
from tests.support.problems import BF16, FP8, FP32, INT32_MAX

_RNG = np.random.default_rng(0)

# The interpreters take a token at a time, so they get few.
_MANY, _TOP_K = (16384, 2048) if ON_GPU else (300, 20)

SCORES = {
    "a_float32_apart": _RNG.permutation(1 + np.arange(_MANY) * 2.0**-23),
    "tied_at_zero": _RNG.choice([0.0, -0.0, 1, -1], _MANY, p=np.array([140, 140, 10, 10]) / 300),
    "all_equal": np.full(_MANY, -3.0),
    "every_exponent": _RNG.choice([-1, 1], _MANY, p=[0.97, 0.03])
    * 10 ** _RNG.uniform(-30, 30, _MANY),
    "not_finite": _RNG.choice([np.nan, np.inf, -np.inf], _MANY, p=[0.02, 0.02, 0.96]),
}


@leaving_mosaic_to_gpu(SCORES, "a_float32_apart", "all_equal", "every_exponent")
def test_the_result_is_exact_however_scores_lie(backend, name):
    problem = with_scores(SCORES[name], _TOP_K, page_size=64)
    want = reference.top_k(SCORES[name], _TOP_K)
    np.testing.assert_array_equal(problem.run(backend)[0], want)


@runs_mosaic
@pytest.mark.parametrize("count", [8192 + 3, *on_gpu(8192, 40000)])
def test_ties_go_to_the_smaller_position_across_parts(count):
    scores = np.zeros(count)
    scores[[5, -2]] = 1
    problem = with_scores(scores, 6, page_size=256)
    in_parts = call_shapes.variant(
        "mosaic", num_parts=3, least_part=1, block_kv=64 if ON_GPU else 512
    )
    assert problem.run(in_parts).tolist() == [[0, 1, 2, 3, 5, count - 2]]


@mosaic_on_gpu
def test_a_token_with_no_page_ranks_last_and_a_count_ends_with_the_table(backend):
    problem = with_scores(np.arange(48), 20, spare_columns=0)
    problem.table[0, 1:] = -1, INT32_MAX
    problem.counts[:] = INT32_MAX
    assert problem.run(backend).tolist() == [list(range(20))]


@mosaic_on_gpu
def test_a_negative_scale_turns_the_keys_round(backend):
    problem = make_selecting([90], 8, scales="tensor")
    problem.keys.scale[...] *= -1
    problem.check(backend)


@mosaic_on_gpu
def test_huge_and_tiny_queries_keep_their_weight(backend):
    """Neither fits float16, in which FP8 keys are multiplied."""
    problem = make_selecting([90], 8, scales="token")
    gains = np.float32([1e20, 1e-20, 1, 1e10])
    q = (problem.q.astype(FP32) * gains[:, None]).astype(BF16)
    problem.replace(q=q, weights=problem.weights / gains).check(backend)


@mosaic_on_gpu
def test_layer_is_read_in_place_and_a_bad_one_selects_nothing(backend):
    problems = [make_selecting([70], 8, scales="token", seed=seed) for seed in (0, 1)]
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *(p.args[1] for p in problems))
    q, _, *rest = problems[1].args
    select = jax.jit(lambda layer: problems[1].function(backend, layer=layer)(q, stacked, *rest))
    problems[1].assert_solved(np.asarray(select(1)))
    for bad in (-1, 2):
        assert (select(bad) == -1).all()


@mosaic_on_gpu
@pytest.mark.parametrize("request_ids", [None, [1, 1, 1, 0, 0]], ids=["decode", "chunks"])
def test_rounds_take_every_row(backend, request_ids, monkeypatch):
    monkeypatch.setattr(rounds, "MOST_ROWS", 2)
    make_selecting([40, 3, 41, 0, 20], 6, request_ids=request_ids).check(backend)


@pytest.mark.parametrize("empty", ["rows", "table"])
def test_an_empty_axis_selects_nothing(empty):
    q, cache, table, counts, ids, _ = make_selecting([20, 21], 5, request_ids=[0, 0]).args
    args = (q[:0], cache, table, counts[:0], ids[:0])
    if empty == "table":
        args = (q, cache, table[:0], counts, ids)
    assert pa.select_tokens(*args, top_k=50).tolist() == [[-1] * 50] * len(args[0])


@compiled_backends
def test_new_counts_replay_with_no_compile_and_no_transfer(backend):
    """Eight calls in a row form a command buffer on a GPU."""
    chex.clear_trace_counter()
    problem = make_selecting([900, 700], 100)
    q, cache, table, _, _, weights = problem.args

    @jax.jit
    @chex.assert_max_traces(n=1)
    def select(q, cache, table, counts, weights):
        def one(_, counts):
            return None, problem.function(backend)(q, cache, table, counts, None, weights)

        return lax.scan(one, None, counts, unroll=8 if ON_GPU else 1)[1]

    for seed in range(2):
        counts = np.random.default_rng(seed).integers(-100, 700, (16, 2), np.int32)
        on_device = jax.device_put(counts)
        with jax.transfer_guard_device_to_host("disallow"):
            selected = jax.block_until_ready(select(q, cache, table, on_device, weights))
        for i in (0, 7, 15):
            problem.replace(counts=counts[i]).assert_solved(np.asarray(selected[i]))


@compiled_backends
def test_shard_map_over_rows_under_x64(backend):
    problem = make_selecting([300, 20, 90, 91], 30, request_ids=[1, 0, 2, 2])
    rows = jax.P("x")
    select = jax.shard_map(
        problem.function(backend),
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("x",)),
        in_specs=(rows, jax.P(), jax.P(), rows, rows, rows),
        out_specs=rows,
    )
    q, cache, *integers, weights = jax.device_get(problem.args)
    with jax.enable_x64():
        selected = jax.jit(select)(q, cache, *map(np.int64, integers), np.float64(weights))
    problem.assert_solved(np.asarray(selected))


@compiled_backends
@pytest.mark.parametrize("rows", [64, 8192])
def test_temporary_memory_is_bounded_for_any_number_of_rows(backend, rows):
    function, args = call_shapes.select(rows, 64, 128, FP8, FP8, capacity=2**20, top_k=4096)
    lowered = jax.jit(lambda *args: function(*args, backend=backend)).lower(*args)
    memory = lowered.compile({"xla_gpu_autotune_level": 0}).memory_analysis()
    assert memory.temp_size_in_bytes <= 512 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [[100_000], [9000] * 40])
def test_1000_repeats_give_the_same_selection(kernel, counts):
    def coarse(rng, positions, shape):
        return rng.integers(-1, 2, shape)

    shape = {"q": _RNG.integers(-1, 2, (len(counts), 4, 64)), "weights": None, "page_size": 64}
    problem = make_selecting(counts, 2048, k=coarse, **shape)
    want, args = jax.device_put(problem.exact()), problem.args
    differs = jax.jit(lambda args, want: (problem.function(kernel)(*args) != want).sum())
    assert not any(jax.device_get([differs(args, want) for _ in range(1000)]))


@pytest.mark.gpu
def test_1000_replays_of_append_select_and_attend_give_equal_bits():
    """Each launch may start before the one that writes its input has ended."""
    problem = make_selecting([40_000, 900], 512, width=128, page_size=64, poison=1.0)
    q, cache, table, counts, _, weights = problem.args

    def layers(q, cache):
        for _ in range(4):
            slots = pa.token_slots(table, np.arange(2), counts - 1, page_size=64)
            cache = pa.append_latent(cache, 9 * q[:, 0], slots)
            indices = pa.select_tokens(q, cache, table, counts, top_k=512, weights=weights)
            pool = cache.rows[:, :, None]
            q = jnp.sign(pa.sparse_decode(q, pa.PagedKVCache(pool, pool), table, indices))
        return q

    want = layers(q, cache)  # Eager calls are separate programs.
    differs = jax.jit(lambda q, cache, want: (layers(q, cache) != want).sum())
    assert not any(jax.device_get([differs(q, cache, want) for _ in range(1000)]))


@pytest.mark.gpu
def test_a_page_past_2_to_the_31_elements(kernel):
    problem = make_selecting([500], 50, width=128, scales="token", page_size=64, spare_columns=0)
    q, small, table, *rest = problem.args
    first = 2**31 // (64 * 128)

    @jax.jit
    def select(small):
        large = jax.tree.map(lambda x: jnp.pad(x, [(first, 0)] + [(0, 0)] * (x.ndim - 1)), small)
        return problem.function(kernel)(q, large, table + first, *rest)

    problem.assert_solved(np.asarray(select(small)))


@pytest.mark.parametrize(
    "selected", [[0, 1, -1], [0, 1, 3], [2, 1, 3], [1, 1, 3], [1, 3, 4]], ids=str
)
def test_the_judge_refuses_a_wrong_selection(selected):
    scores = np.array([1, 5, 1.001, 7])
    assert_selects("right", np.array([1, 2, 3]), scores, scores)
    with pytest.raises(AssertionError):
        assert_selects("wrong", np.array(selected), scores, scores)


KEYS = pa.LatentCache(np.zeros((4, 16, 64), BF16))
Q, TABLE, COUNTS = np.zeros((2, 4, 64), BF16), np.array([[0, 1], [2, 3]]), np.array([20, 3])


def select(q=Q, cache=KEYS, table=TABLE, counts=COUNTS, request_ids=None, **options):
    return pa.select_tokens(q, cache, table, counts, request_ids, **{"top_k": 8} | options)


ERRORS = {
    "cache must be a LatentCache of index keys": lambda: select(
        cache=pa.PagedKVCache.zeros(4, 16, 1, 64, BF16)
    ),
    r"q must have shape \[R, H, 64\]": lambda: select(Q[..., :32]),
    "q must have dtype": lambda: select(Q.astype(np.int8)),
    "heads in q must be an integer of at least 1": lambda: select(Q[:, :0]),
    r"weights must have shape \[2, 4\]": lambda: select(weights=np.ones(4)),
    "weights must have a floating-point dtype": lambda: select(weights=np.ones((2, 4), int)),
    r"counts must have shape \[2\]": lambda: select(counts=[1]),
    "or pass request_ids": lambda: select(table=TABLE[:1]),
    r"request_ids must have shape \[2\]": lambda: select(request_ids=[0]),
    "top_k must be an integer of at least 1": lambda: select(top_k=0),
    "top_k must be a Python number": lambda: jax.jit(lambda k: select(top_k=k))(3),
    "layer was given": lambda: select(layer=0),
    "stop_gradient": lambda: jax.jvp(lambda w: select(weights=w), *[(np.ones((2, 4), FP32),)] * 2),
}


@pytest.mark.parametrize("says", ERRORS)
def test_bad_input_is_named(says):
    with pytest.raises(ValueError, match=says):
        ERRORS[says]()
