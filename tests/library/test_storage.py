"""The public pytrees can be exported, and what was stored still opens."""

import functools
import inspect
import pathlib
import pickle

import jax
import jax.numpy as jnp
import pytest

import pallas_attn as pa
from pallas_attn.cache import layouts
from pallas_attn.core import backends
from pallas_attn.ops.decode import plan as plans
from tests.support.machine import H100, needs_mosaic
from tests.support.problems import FP8, assert_same_bits, make_problem

pytest.importorskip("flatbuffers")

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


def step(q, cache, table, plan, backend="xla"):
    results = pa.paged_decode(q, cache, table, plan, window=20, return_lse=True, backend=backend)
    return results, cache, plan


def arguments(problem):
    q, cache, table, lens = problem.args
    return q, cache, table, pa.plan_decode(lens, cache, num_q_heads=4, window=20, max_splits=3)


def reopened(exported):
    return jax.export.deserialize(exported.serialize())


def test_these_are_all_the_public_pytrees():
    classes = [x for x in map(vars(pa).get, pa.__all__) if inspect.isclass(x)]
    pytrees = {pa.PagedKVCache, pa.DecodePlan}
    pytrees |= {pa.LatentCache, pa.PageAllocator}  # tests/latent/ and tests/pages/ store these.
    assert {x for x in classes if not issubclass(x, Warning)} == pytrees


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_an_exported_step_takes_and_returns_a_cache_and_a_plan(layout):
    """Only a plan for a large batch has tables."""
    lens, scales = ([30] * 300, "token") if layout == "NHD" else ([30, 5], None)
    problem = make_problem(lens, window=20, layout=layout, scales=scales)
    _, cache, _, plan = args = arguments(problem)
    results, *returned = reopened(jax.export.export(jax.jit(step))(*args)).call(*args)
    problem.assert_solved(*results, window=20)
    assert jax.tree.structure(returned) == jax.tree.structure([cache, plan])
    assert_same_bits(returned, [cache, plan])


@needs_mosaic
def test_a_step_exports_with_its_mosaic_kernel():
    args = arguments(make_problem([30, 5], window=20))
    with backends.tracing_for(H100):
        function = jax.jit(functools.partial(step, backend="mosaic"))
        exported = jax.export.export(function, platforms=["cuda"])(*args)
    assert "mosaic_gpu" in reopened(exported).mlir_module()


@pytest.mark.gpu
def test_an_exported_kernel_runs(kernel):
    names = ("triton_kernel_call", "triton_kernel_call_ffi") if kernel == "triton" else ()
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]
    function, problem = functools.partial(step, backend=kernel), make_problem([300, 5], window=20)
    args = arguments(problem)
    exported = jax.export.export(jax.jit(function), disabled_checks=allowed)(*args)
    problem.assert_solved(*reopened(exported).call(*args)[0], window=20)


def test_the_stored_form_of_a_plan_still_opens():
    stored = (
        b'[{"batch": {"size": 2, "q_len": 1, "window": 20, "block_kv": 128}, "num_workers": 7, '
        b'"max_splits": 3}, [4, 1], 7]'
    )
    cache = make_problem([30, 5]).cache
    plan = pa.plan_decode([30, 5], cache, num_q_heads=4, window=20, num_workers=7, max_splits=3)
    assert plans._deserialize(stored) == jax.tree.structure(plan).node_data()[1]


def through_flax(cache, _):
    serialization = pytest.importorskip("flax.serialization")
    return pa.PagedKVCache(**serialization.msgpack_restore(serialization.to_bytes(vars(cache))))


def through_orbax(cache, folder):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "cache", cache)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "cache", jax.tree.map(jnp.zeros_like, cache))


@pytest.mark.parametrize("round_trip", [through_flax, through_orbax])
@pytest.mark.parametrize(
    "kind", [{"layout": "interleaved"}, {"layout": "vectorized", "dtype": FP8, "scales": "token"}]
)
def test_a_checkpoint_library_keeps_a_cache(round_trip, kind, tmp_path):
    cache = jax.device_put(make_problem([30], **kind).cache)
    restored = round_trip(cache, tmp_path)
    assert jax.tree.structure(restored) == jax.tree.structure(cache)
    assert_same_bits(restored, cache)


def test_a_pickle_of_format_version_1_opens():
    cache = pickle.loads((FIXTURES / "cache_v1.pickle").read_bytes())
    k = jnp.arange(32).reshape(1, 2, 4, 4)
    scales = jnp.float32([2, 3]), jnp.full((1, 2, 4), 0.5, jnp.float32)
    want = pa.PagedKVCache(k.astype(FP8), (-k).astype(FP8), *scales, layout="HND")
    assert jax.tree.structure(cache) == jax.tree.structure(want)
    assert_same_bits(cache, want)


def test_a_pickle_names_the_path_that_earlier_ones_hold():
    cache = make_problem([30], scales="head", layout="HND").cache
    stored = pickle.dumps(cache)
    assert b"pallas_attn.cache" in stored
    assert b"pallas_attn.cache." not in stored
    assert pickle.loads(stored).layout == "HND"
    assert_same_bits(pickle.loads(stored), cache)
