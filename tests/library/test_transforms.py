"""The library under JAX's transformations."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_attn as pa
from pallas_attn.cache.layouts import LAYOUTS
from tests.support import serving
from tests.support.machine import BACKENDS, compiled_backends
from tests.support.problems import BF16, FP8, FP32, assert_same_bits, make_problem


def test_plan_append_and_decode_replay_in_a_while_loop(backend):
    """The first request grows from 255 keys to 257, across a page, a tile and a split."""
    serving.check_rollout(backend, [254, 0], steps=3, page_size=128)


def test_new_values_need_no_compile_and_no_transfer(backend):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def decode(q, cache, table, plan, scale):
        return pa.paged_decode(q, cache, table, plan, scale=scale, backend=backend)

    # The large batch comes first, so its partial results are still in memory afterwards.
    for seed, lens in enumerate([[400, 300], [3, 0]]):
        problem = make_problem([400, 300], scales="head", page_size=128, seed=seed)
        problem = problem.replace(lens=np.int32(lens))
        q, cache, table, lens = problem.args
        plan, scale = pa.plan_decode(lens, cache, num_q_heads=4), jnp.float32(0.1 + seed / 10)
        with jax.transfer_guard_device_to_host("disallow"):
            out = jax.block_until_ready(decode(q, cache, table, plan, scale))
        problem.assert_solved(np.asarray(out), None, scale=float(scale))


def test_plan_for_another_page_size_and_dtype_is_still_right(backend):
    problem = make_problem([300, 70], head_dim=128, page_size=64)
    q, cache, table, lens = problem.args
    plan = pa.plan_decode(lens, pa.PagedKVCache.zeros(1, 784, 1, 128, FP8), num_q_heads=4)
    problem.assert_solved(np.asarray(pa.paged_decode(q, cache, table, plan, backend=backend)), None)


def test_numpy_arrays_of_any_integer_dtype_and_three_dimensional_q():
    problem = make_problem([100, 7], spare_columns=0)
    table, lens = problem.table.astype(np.int64), problem.lens.astype(np.uint8)
    cache = jax.device_get(problem.cache)
    out, lse = pa.paged_decode(problem.q[:, 0], cache, table, lens, return_lse=True)
    problem.assert_solved(np.asarray(out)[:, None], np.asarray(lse)[:, None])


@compiled_backends
def test_x64_changes_nothing(backend):
    problem = make_problem([200, 20], scales="head", page_size=128)
    want = problem.check(backend, plan={}, sinks=np.ones(4))
    with jax.enable_x64():
        wide = problem.replace(
            table=problem.table.astype(np.int64), lens=problem.lens.astype(np.int64)
        )
        assert_same_bits(wide.decode(backend, plan={}, sinks=np.ones(4), variant=jax.jit), want)


@compiled_backends
def test_vmap(backend):
    problem = make_problem([300, 20])
    q, cache, table, lens = problem.args
    decode = functools.partial(pa.paged_decode, backend=backend)
    outs = jax.vmap(decode, (0, None, None, 0))(
        jnp.stack([q, -q]), cache, table, jnp.stack([lens, lens // 2])
    )
    problem.assert_solved(np.asarray(outs[0]), None)
    problem.replace(q=-problem.q, lens=problem.lens // 2).assert_solved(np.asarray(outs[1]), None)


@compiled_backends
@pytest.mark.parametrize("keep", ["out", "out and lse"])
def test_results_written_into_larger_arrays(backend, keep):
    """One request is split and one is not, so each of the two kernels writes some of them."""
    problem = make_problem([300, 20], heads=(64, 1))

    @jax.jit
    def run(q, *args):
        def decode(q):
            out, lse = pa.paged_decode(q, *args, return_lse=True, backend=backend)
            return out, None if keep == "out" else lse

        stacked = lax.map(decode, jnp.stack([-q, q]))
        return jax.tree.map(lambda all_, one: all_.at[0].set(one), stacked, decode(q))

    results = jax.device_get(run(*problem.args))
    problem.assert_solved(*jax.tree.map(lambda x: x[0], results))
    problem.assert_solved(*jax.tree.map(lambda x: x[1], results))


@compiled_backends
def test_scan_over_a_stack_of_caches(backend):
    """XLA hands each turn's kernel a slice of the stack, at a new address."""
    problem = make_problem([300, 20], heads=(8, 2), scales="token")
    q, cache, table, lens = problem.args
    caches = jax.tree.map(lambda x: jnp.stack([x * 0, x, x * 0, x]), cache)
    outs = lax.map(lambda c: pa.paged_decode(q, c, table, lens, backend=backend), caches)
    assert not np.asarray(outs[::2]).any()
    for out in np.asarray(outs[1::2]):
        problem.assert_solved(out, None)


@compiled_backends
def test_scan_over_lengths_and_sinks(backend):
    """The merge reads slices of these, and must still keep the request that was not split."""
    problem = make_problem([300, 20, 9, 1] * 8, heads=(64, 1))
    q, cache, table, lens = problem.args
    sinks = np.linspace(0, 6, 3 * 64, dtype=np.float32).reshape(3, 64)

    def decode(scanned):
        return pa.paged_decode(q, cache, table, scanned[0], sinks=scanned[1], backend=backend)

    for out, own in zip(lax.map(decode, (jnp.stack([lens] * 3), sinks)), sinks, strict=True):
        problem.assert_solved(np.asarray(out), None, sinks=own)


def pool_cases():
    # XLA's CPU back end widens a 16-bit or FP8 pool to scatter into it.
    yield from ((layout, "xla", FP32) for layout in LAYOUTS)
    for layout in LAYOUTS:
        for backend in BACKENDS:
            yield from (
                pytest.param(layout, backend, d, marks=pytest.mark.gpu) for d in (BF16, FP8)
            )


@pytest.mark.parametrize(("layout", "backend", "dtype"), list(pool_cases()))
def test_donated_pool_is_never_copied_under_scan(layout, backend, dtype):
    options = {"layout": layout, "per_token_scales": dtype == FP8, "num_layers": 3}
    cache = jax.eval_shape(lambda: pa.PagedKVCache.zeros(2**14, 16, 8, 128, dtype, **options))
    gathers = "xla" if (layout, backend) == ("vectorized", "mosaic") else backend  # It declines.

    def layers(cache, table, lens, q):
        def layer(cache, index):
            cache, out = serving.step(cache, table, lens, q, q, q, backend, layer=index)
            batch = (table[:, :8], lens, jnp.arange(3))  # Too short to need scratch for splits.
            out = pa.paged_prefill(out, cache, *batch, backend=backend, layer=index)
            return cache, pa.sparse_decode(out, cache, table, table, backend=gathers, layer=index)

        return lax.scan(layer, cache, jnp.arange(3))

    q = np.zeros((2, 8, 128), FP32 if dtype == FP32 else BF16)
    lowered = jax.jit(layers, donate_argnums=0).lower(
        cache, np.zeros((2, 32), int), np.int32([5, 9]), q
    )
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)
    )
    assert memory.temp_size_in_bytes < 20 * 2**20  # The smallest array, the scales, has 24 MiB.


def test_xla_memory_does_not_grow_with_batch_times_context():
    cache = jax.eval_shape(
        lambda: pa.PagedKVCache.zeros(2200, 128, 1, 128, FP8, per_token_scales=True)
    )
    q, lens = np.zeros((200, 4, 16, 128), BF16), np.int32([200003] + [257] * 199)
    for split_size in (None, 256):
        decode = jax.jit(functools.partial(pa.paged_decode, backend="xla", split_size=split_size))
        compiled = decode.lower(q, cache, np.zeros((200, 1563), int), lens).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 2**28
