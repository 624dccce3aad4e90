"""What only a GPU can show: large pools, repeatability, long runs and time."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.support import gpu_clock, serving
from tests.support.machine import BACKENDS
from tests.support.problems import BF16, FP8, FP16, assert_same_bits, make_problem

pytestmark = pytest.mark.gpu

MIXED = [0, 1, 64, 65, 129, 7 * 64, 7 * 128 + 1, 20000] * 8


@pytest.mark.alone
@pytest.mark.parametrize(
    ("dtype", "layout", "layers"),
    [(FP8, "NHD", None), (BF16, "HND", None), (FP8, "interleaved", 3)],
)
def test_pages_past_element_2_to_the_31(dtype, layout, layers):
    """The same tokens, appended at the start of a small pool and at the end of a huge one."""
    heads, dim, page_size, length = 8, 128, 16, 1000
    rng = np.random.default_rng(0)
    q, (k, v) = rng.normal(size=(1, 32, dim)).astype(BF16), rng.normal(size=(2, length, heads, dim))
    pages, layer = rng.permutation(63), layers and layers - 1
    selection = rng.integers(0, length, (1, 300))

    # XLA would take minutes to autotune on such pools.
    @functools.partial(jax.jit, static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
    def run(num_pages):
        options = {"layout": layout, "per_token_scales": dtype == FP8, "num_layers": layers}
        cache = pa.PagedKVCache.zeros(num_pages, page_size, heads, dim, dtype, **options)
        assert num_pages < 100 or 2**31 * 1.3 < cache.k.size < 2**32
        table = (num_pages - 1 - pages)[None]
        slots = pa.token_slots(table, [0] * length, np.arange(length), page_size=page_size)
        for i, name in enumerate(BACKENDS):
            own = np.s_[i :: len(BACKENDS)]
            cache = pa.append_kv(cache, k[own], v[own], slots[own], layer=layer, backend=name)
        decode = functools.partial(pa.paged_decode, q, cache, table, [length], layer=layer)
        prefill = functools.partial(
            pa.paged_prefill, q, cache, table, [length], [0, 1], layer=layer
        )
        sparse = functools.partial(pa.sparse_decode, q, cache, table, selection, layer=layer)
        return [attend(backend=name) for attend in (decode, prefill, sparse) for name in BACKENDS]

    near = run(63)
    assert np.abs(np.float32(near[0])).mean() > 0.01
    assert_same_bits(run(180_000 // (6 if layers else 1)), near)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("scales", [None, "tensor", "token"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_one_worker_takes_many_tiles_and_requests(kernel, head_dim, scales, dtype):
    """With a worker for each tile, a loop that fails on its second turn would pass."""
    problem = make_problem([900, 0, 385, 64], head_dim=head_dim, scales=scales, dtype=dtype)
    problem.check(kernel, plan={"num_workers": 1})


@pytest.mark.parametrize(("heads", "q_len", "head_dim"), [(3, 1, 64), (12, 1, 256), (16, 4, 128)])
def test_merge_takes_few_and_many_pieces_together(kernel, heads, q_len, head_dim):
    """These shapes give a merge block 1, 4 and 16 rows."""
    lens = 128 * np.array([2, 5, 15, 16, 17, 18, 19, 24]) + 1
    problem = make_problem(lens, heads=(heads, 1), q_len=q_len, head_dim=head_dim)
    problem.check(kernel, sinks=np.linspace(0, 8, heads, dtype=np.float32))


def test_merge_at_each_number_of_pieces_where_it_changes_shape(kernel):
    lens = 128 * np.array([1, 2, 3, 8, 9, 32, 33, 128, 129])
    make_problem(lens, heads=(5, 1), q_len=3).check(kernel, split_size=128)


@pytest.mark.parametrize("call", [{}, {"split_size": 1024}], ids=str)
def test_70000_requests(kernel, call):
    few = make_problem([0, 5, 64, 300, 1100], spare_columns=0, page_size=128)
    out, lse = few.only(*list(range(5)) * 14000).decode(kernel, **call)
    for rows in (np.s_[:5], np.s_[35000:35005], np.s_[-5:]):
        few.assert_solved(out[rows], lse[rows])
    np.testing.assert_allclose(lse, np.tile(lse[:5], (14000, 1, 1)), atol=1e-5)


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": (8, 2), "head_dim": 128},
        {"heads": (16, 1), "head_dim": 128, "scales": "token", "q_len": 4, "page_size": 128},
        {"heads": (6, 2), "head_dim": 256, "scales": "token", "window": 5000},
        {"heads": (8, 1), "dtype": FP16, "page_size": 64},
    ],
    ids=["bf16", "fp8", "fp8_small_pages", "fp16"],
)
def test_1000_repeats_give_equal_bits(kernel, shape):
    problem = make_problem(MIXED, **shape)
    want, args = problem.check(kernel), problem.args
    decode = functools.partial(
        pa.paged_decode, window=problem.window, return_lse=True, backend=kernel
    )

    @jax.jit
    def differs(args, want):
        return sum((x != y).sum() for x, y in zip(decode(*args), want, strict=True))

    want = jax.device_put(want)
    assert not any(jax.device_get([differs(args, want) for _ in range(1000)]))


def test_nan_left_in_scratch_changes_no_bit(kernel):
    problem = make_problem([9000, 9000, 9000])
    q, cache, table, lens = problem.args
    decode, short = (
        jax.jit(functools.partial(pa.paged_decode, backend=kernel)),
        np.int32([700, 0, 130]),
    )
    want = np.asarray(decode(q, cache, table, short))
    assert jnp.isnan(decode(q * jnp.nan, cache, table, lens)).all()
    assert_same_bits(decode(q, cache, table, short), want)
    problem.replace(lens=short).assert_solved(want, None)


@pytest.mark.parametrize("depth", [256, 1024])
def test_300_steps_do_not_drift(kernel, depth):
    serving.check_rollout(
        kernel, [depth], 300, heads=(24, 4), head_dim=256, page_size=64, dtype=FP16
    )


@pytest.mark.parametrize("scales", [None, "token"])
def test_split_size_gives_the_same_bits_in_a_large_batch(backend, scales):
    problem = make_problem(MIXED, heads=(8, 2), head_dim=128, scales=scales)
    together = problem.decode(backend, split_size=256)
    for request in (4, 7):
        alone = problem.only(request).check(backend, split_size=256)
        assert_same_bits(alone, [x[request : request + 1] for x in together])


def test_grids_of_changing_size_in_one_process(kernel):
    problem = make_problem([3000, 500])
    for workers in (2, 5, 3, 4):
        problem.check(kernel, plan={"num_workers": workers})


def chain(kernel, layers, q, cache, table, lens):
    plan = pa.plan_decode(lens, cache, num_q_heads=q.shape[2])
    for _ in range(layers):
        q = pa.paged_decode(q * 8, cache, table, plan, backend=kernel)
    return q


def test_command_buffer_replays_with_new_lengths(kernel):
    *args, lens = make_problem([2000] * 40, heads=(8, 2), head_dim=128).args
    lowered = jax.jit(functools.partial(chain, kernel, 8)).lower(*args, lens)
    replayed, plain = lowered.compile(), lowered.compile({"xla_gpu_enable_command_buffer": ""})
    for seed in range(5):
        lens = np.random.default_rng(seed).integers(0, 2001, 40, np.int32)
        want = plain(*args, lens)
        assert jnp.isfinite(want).all()
        assert_same_bits(replayed(*args, lens), want)


@pytest.mark.alone
def test_32_layers_compile_in_under_10_seconds(kernel):
    args = make_problem([2000] * 48, heads=(32, 8), head_dim=128).args
    start = time.perf_counter()
    jax.jit(functools.partial(chain, kernel, 32)).lower(*args).compile()
    print(f"32 layers compiled in {(seconds := time.perf_counter() - start):.1f} s")
    assert seconds < 10


@pytest.mark.alone
def test_step_on_a_pool_64_times_larger_takes_the_same_time():
    table, lens = jnp.arange(1024).reshape(8, 128), jnp.full(8, 2000)
    q = jax.random.normal(jax.random.key(0), (8, 8, 128), BF16)

    def microseconds(num_pages):
        caches = [pa.PagedKVCache.zeros(num_pages, 16, 8, 128, BF16)]
        step = jax.jit(serving.step, donate_argnums=0)

        def run():
            caches[0], out = step(caches[0], table, lens, q, q, q)
            return out

        return gpu_clock.microseconds(run)

    assert microseconds(64 * 1024) < 1.2 * microseconds(1024)
