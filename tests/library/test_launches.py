"""What a layer launches, and that launches which overlap never race."""

import functools
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from bench import clocks
from tests.library import calls
from tests.support import call_shapes, gpu_clock
from tests.support.machine import lower_for_hopper, needs_mosaic, runs_mosaic
from tests.support.problems import BF16, assert_same_bits, make_problem


@pytest.mark.parametrize("call", [calls.decode, calls.sparse])
def test_an_eager_call_is_one_program(call):
    arrays = jax.device_put((calls.Q, calls.TABLE))
    jaxpr = jax.make_jaxpr(lambda q, table: call(q=q, table=table, return_lse=True))(*arrays)
    assert [x.primitive.name for x in jaxpr.eqns] == ["jit"]


@needs_mosaic
@pytest.mark.parametrize("tokens", [256, 8192])
def test_prefill_of_static_shapes_launches_no_planner(tokens):
    function, args = call_shapes.prefill(tokens, (32, 4), 64)
    assert lower_for_hopper(function, *args).count("@mosaic_gpu") == 1


@needs_mosaic
@pytest.mark.parametrize(("kv_heads", "ctas_that_fit"), [(8, 1), (256, 2)])
def test_decode_ctas_share_an_sm_only_if_there_are_too_few(kv_heads, ctas_that_fit):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    function, args = call_shapes.decode(5, 1, (kv_heads, kv_heads), 128, 16, BF16, BF16)
    with mock.patch.object(plgpu, "kernel", wraps=plgpu.kernel) as kernel:
        lower_for_hopper(function, *args)
    scratch = kernel.call_args_list[0].kwargs["scratch_types"]
    used = sum(
        np.prod(x.shape) * np.dtype(x.dtype).itemsize for x in scratch if hasattr(x, "dtype")
    )
    assert min(228 * 1024 // (used + 1024), 2) == ctas_that_fit


@pytest.mark.gpu
@runs_mosaic
@pytest.mark.parametrize("max_splits", [None, 4])
@pytest.mark.parametrize("size", [257, 5000, 70000])
def test_the_planner_is_one_launch(size, max_splits):
    lens = jnp.arange(size)

    @jax.jit
    def plan(lens):
        _, *tables = jax.tree.leaves(calls.plan(lens, max_splits=max_splits))
        return tables

    plan(lens)
    assert len(gpu_clock.events(lambda: plan(lens))) == 1


def _layers(q, cache, table, lens, backend):
    """Each call reads what the one before has just written: lengths, keys or queries."""
    requests = jnp.arange(len(lens))
    for _ in range(4):
        lens = lens - (q[:, 0, 0] > 0).astype(jnp.int32) * 37
        slots = pa.token_slots(table, requests, lens - 1, page_size=16)
        cache = pa.append_kv(cache, q[:, :2], 4 * q[:, 2:4], slots, backend=backend)
        q = pa.paged_decode(q, cache, table, lens, backend=backend)
        q = pa.paged_decode(q, cache, table, lens, window=40, backend=backend)
        q = pa.paged_prefill(q, cache, table, lens, jnp.arange(len(lens) + 1), backend=backend)
        q = jnp.sign(q)
    return q, cache.k


@pytest.mark.gpu
@runs_mosaic
@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("lens", [[1024], [9000, 300, 700, 2000]], ids=str)
def test_1000_replays_of_overlapping_launches_give_equal_bits(lens, streams):
    problems = [make_problem(lens, heads=(8, 2), head_dim=128, seed=i) for i in range(streams)]
    batches = [(p.args[0][:, 0], *p.args[1:]) for p in problems]
    layers = functools.partial(_layers, backend="mosaic")
    want = [layers(*batch) for batch in batches]  # Eager calls are separate programs.

    # With this, XLA gives independent calls branches of their own in a CUDA graph.
    side_by_side = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}

    @jax.jit(compiler_options=side_by_side if streams > 1 else None)
    def differs(batches, want):
        got = [layers(*batch) for batch in batches]
        pairs = zip(*map(jax.tree.leaves, (got, want)), strict=True)
        return sum((x.view(jnp.uint16) != y.view(jnp.uint16)).sum() for x, y in pairs)

    assert all(jnp.isfinite(q).all() for q, _ in want)
    assert not any(jax.device_get([differs(batches, want) for _ in range(1000)]))


@pytest.mark.gpu
@pytest.mark.alone
def test_a_table_that_is_copied_in_the_step_may_arrive_at_any_address():
    q, cache, table, lens = make_problem([1024], heads=(32, 8), head_dim=128).args

    def chain(q, table, *, copies):
        table = jnp.maximum(table, -1) if copies else table
        for _ in range(128):
            q = pa.paged_decode(q, cache, table, lens)
        return q

    def replay(step, tables):
        def run(times):
            out = jnp.array(q)
            for table in tables * times:
                out = step(out, table)
            return out.block_until_ready()

        return run

    plain, copying = (
        jax.jit(functools.partial(chain, copies=x), donate_argnums=0) for x in (False, True)
    )
    moving = [jnp.array(table) for _ in range(20)]
    runs = {
        "one address": replay(plain, [table] * 20),
        "new addresses": replay(plain, moving),
        "new addresses, copied": replay(copying, moving),
    }
    assert_same_bits(runs["new addresses, copied"](1), runs["one address"](1))
    us = {name: np.median(x) / (20 * 128) for name, x in clocks.replay_times(runs, 3).items()}
    print(*(f"{name}: {x:.1f} us" for name, x in us.items()), sep="; ")
    assert us["new addresses, copied"] < 1.15 * us["one address"]


@pytest.mark.gpu
@pytest.mark.alone
def test_an_eager_call_takes_the_host_little_longer_than_a_jitted_one():
    q, *rest = make_problem([1024], heads=(32, 8), head_dim=128, dtype=BF16).args
    q = q[:, 0]

    def microseconds(decode):
        decode(q, *rest).block_until_ready()
        start = time.perf_counter()
        jax.block_until_ready([decode(q, *rest) for _ in range(1000)])
        return 1e3 * (time.perf_counter() - start)

    eager, jitted = (
        min(map(microseconds, [f] * 3)) for f in (pa.paged_decode, jax.jit(pa.paged_decode))
    )
    print(f"An eager call takes {eager:.0f} us, and a jitted one {jitted:.0f}")
    assert eager < 5 * jitted
