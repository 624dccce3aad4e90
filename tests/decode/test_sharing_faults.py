"""What could go wrong when requests share a read. The contract's cases have the edges of masks."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.ops.decode import plan as plans
from pallas_attn.ops.decode import stages
from tests.decode.sharing_cases import CASES, GPU_CASES, make_shared
from tests.decode.test_split_list import plan_of, random_tree
from tests.library import calls
from tests.support.machine import compiled_backends, mosaic_on_gpu
from tests.support.problems import INT32_MAX, Problem, assert_same_bits

pytestmark = pytest.mark.usefixtures("eager_sharing")

_PLAN = {"page_table": True}
_MEMBERS = [0, 2, 4, 5]


@functools.cache
def scattered():
    return make_shared(**CASES["scattered_group"][0])


def rows_with_nan(out):
    return np.flatnonzero(np.isnan(np.float32(out)).any(axis=(1, 2, 3))).tolist()


@mosaic_on_gpu
def test_a_fault_reaches_only_the_requests_that_have_it(backend):
    problem = scattered()
    decode = functools.partial(Problem.decode, backend=backend, plan=_PLAN)
    clean, _ = decode(problem)

    q = problem.q.copy()
    q[0] = np.nan
    out, _ = decode(problem.replace(q=q))
    assert rows_with_nan(out) == [0]
    assert_same_bits(out[1:], clean[1:])

    for page in (-1, INT32_MAX):
        table = problem.table.copy()
        table[_MEMBERS, 3] = page
        assert rows_with_nan(decode(problem.replace(table=table))[0]) == _MEMBERS

    table = problem.table.copy()
    table[2, 4] = -1
    lens = problem.lens.copy()
    lens[0] = INT32_MAX
    for row, changes in ((2, {"table": table}), (0, {"lens": lens})):
        out, lse = decode(problem.replace(**changes))
        assert rows_with_nan(out) == [row]
        others = [x for x in range(6) if x != row]
        problem.only(*others).assert_solved(out[others], lse[others])


@compiled_backends
def test_one_program_serves_batches_that_share_and_that_do_not(backend):
    problem, traces = scattered(), []

    @jax.jit
    def step(q, cache, table, lens):
        traces.append(None)
        plan = problem.plan(cache, table, lens, **_PLAN)
        layers = jax.tree.map(lambda x: jnp.stack([x * jnp.nan, x]), cache)
        return pa.paged_decode(q, layers, None, plan, layer=1, return_lse=True, backend=backend)

    for lens in (problem.lens, [330, 0, 3, 70, 0, 64], [0] * 6, [320, -4, 320, 0, 320, 320]):
        changed = problem.replace(lens=np.int32(lens))
        args = changed.args
        with jax.transfer_guard("disallow"):
            results = step(*args)
        changed.replace(lens=changed.lens.clip(0)).assert_solved(*jax.device_get(results))
    assert len(traces) == 1


@compiled_backends
def test_heads_can_be_sharded_under_x64(backend):
    problem = make_shared(**CASES["scattered_group"][0] | {"heads": (4, 2)})
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    heads = jax.P(None, None, "x")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(heads, heads, jax.P(), jax.P()), out_specs=heads)
    def step(q, cache, table, lens):
        plan = pa.plan_decode(lens, cache, num_q_heads=q.shape[2], page_table=table)
        return pa.paged_decode(q, cache, None, plan, return_lse=True, backend=backend)

    with jax.enable_x64():
        problem.assert_solved(*jax.device_get(step(*problem.args)))


@compiled_backends
@pytest.mark.parametrize("shape", [{"lens": [700]}, {"heads": (160, 1)}, {"window": 30}], ids=str)
def test_shapes_that_allow_no_saving_still_hold_the_table(backend, shape):
    problem = make_shared(**{"lens": [70, 64], "groups": [((0,), 64)]} | shape)
    problem.check(backend, plan={"page_table": True})
    assert not plans.has_groups(problem.plan(*problem.args[1:], page_table=True))


def test_an_empty_batch():
    plan = calls.plan([], page_table=np.zeros((0, 40), int))
    assert calls.decode(calls.Q[:0], table=None, lens=plan).shape == (0, 4, 64)


def test_the_plan_is_a_pytree_that_can_be_exported():
    pytest.importorskip("flatbuffers")
    problem = scattered()
    q, cache, table, lens = problem.args
    plan = problem.plan(cache, table, lens, **_PLAN)
    assert isinstance(plan, pa.DecodePlan)

    def step(plan):
        return pa.paged_decode(q, cache, None, plan, return_lse=True, backend="xla"), plan

    exported = jax.export.deserialize(jax.export.export(jax.jit(step))(plan).serialize())
    results, returned = exported.call(plan)
    problem.assert_solved(*jax.device_get(results))
    assert jax.tree.structure(returned) == jax.tree.structure(plan)


def _held():
    return calls.plan(page_table=calls.TABLE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: calls.decode(lens=_held()), "page_table must be None, since the plan holds"),
        (lambda: calls.decode(table=None), r"needs a plan from plan_decode\(..., page_table=\)"),
        (lambda: calls.decode(table=None, lens=calls.plan()), "page_table is None"),
        (
            lambda: calls.plan(page_table=calls.TABLE[:1]),
            "page_table .*one row for each of kv_lens",
        ),
        (lambda: calls.decode(table=None, lens=_held(), split_size=64), "Pass only one"),
        (
            lambda: calls.decode(
                cache=pa.PagedKVCache.zeros(6, 32, 2, 64, jnp.bfloat16), table=None, lens=_held()
            ),
            "made for page_size 16, but this call has 32",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"q_len": 3, "window": 30000}], ids=str)
def test_the_planners_kernels_agree_with_xla(options):
    def in_xla(table, lens):
        with mock.patch.object(stages, "has_kernels", return_value=False):
            return plan_of.__wrapped__(table, lens, **options)

    rng, in_xla = np.random.default_rng(1), jax.jit(in_xla)
    for _ in range(20):
        table, lens = random_tree(rng, 200, width=5000)
        assert_same_bits(plan_of(table, lens, **options), in_xla(table, lens))


@pytest.mark.gpu
def test_1000_replays_of_plan_and_decode_give_equal_bits(kernel):
    problem = make_shared(**GPU_CASES["300_requests"][0])

    @jax.jit
    def replay(q, cache, table, lens):
        def step(carry, _):
            plan = problem.plan(
                cache, *jax.lax.optimization_barrier((table, carry)), page_table=True
            )
            out, lse = pa.paged_decode(q, cache, None, plan, return_lse=True, backend=kernel)
            return plan.kv_lens, (
                out.view(jnp.uint16).sum(dtype=jnp.uint32),
                lse.view(jnp.uint32).sum(),
            )

        return jax.lax.scan(step, lens, length=1000, unroll=4)[1]

    assert all(len(set(x.tolist())) == 1 for x in replay(*problem.args))
