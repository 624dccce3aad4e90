"""Gradients under JAX's transformations, and over several devices."""

import functools
import re

import chex
import jax
import numpy as np
import pytest
from jax import lax

import pallas_attn as pa
from tests.decode.cases import sinks
from tests.gradients.problems import make_backward
from tests.support import sharded
from tests.support.machine import compiled_backends, lower_for_hopper, needs_mosaic
from tests.support.problems import BF16, FP32, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::pallas_attn.FallbackWarning")

CPUS = jax.devices("cpu")


def _in_a_loop(loop):
    """Makes the call as the first of two, whose second has no cotangent."""

    def wrap(attend):
        def looped(primals):
            twice = jax.tree.map(lambda x: jax.numpy.stack([x, x]), primals)
            return jax.tree.map(lambda x: x[0], loop(attend, twice))

        return looped

    return wrap


WRAPS = {
    "checkpoint": jax.checkpoint,
    "scan": _in_a_loop(lambda attend, xs: lax.map(jax.checkpoint(attend), xs)),
    "vmap": _in_a_loop(lambda attend, xs: jax.vmap(attend)(xs)),
}


@compiled_backends
@pytest.mark.parametrize("how", [*WRAPS, "x64"])
def test_a_transformation_changes_no_gradient(backend, how):
    problem = make_backward("packed", [90, (5, 200)], heads=(8, 2))
    want = problem.run(backend, sinks=sinks(8))
    with jax.enable_x64(how == "x64"):
        found = problem.run(backend, sinks=sinks(8), wrap=WRAPS.get(how, lambda f: f))
    chex.assert_trees_all_equal_dtypes(found, want)
    np.testing.assert_allclose(found.pop("sinks"), want.pop("sinks"), rtol=1e-5)
    chex.assert_trees_all_equal(found, want)


@compiled_backends
def test_new_lengths_need_no_compile(backend):
    chex.clear_trace_counter()
    first, second = (make_backward("packed", lens) for lens in ([100, 3, 60], [1, 0, 162]))
    run = jax.jit(chex.assert_max_traces(first.function(backend), n=1))
    for problem in (first, second):
        problem.assert_solved(jax.device_get(run(*problem.arguments))[1])


def test_two_calls_and_a_merge_have_the_gradients_of_one():
    """The merge sends a cotangent to each call's LSE."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 20, 2, 16), FP32)
    attend = functools.partial(pa.prefill, causal=False, return_lse=True, backend="xla")

    def merged(q, k, v):
        parts = (attend(q, k[:, keys], v[:, keys]) for keys in (np.s_[:7], np.s_[7:]))
        return pa.merge_states(*jax.tree.map(lambda *x: jax.numpy.stack(x), *parts), backend="xla")

    found, want = (_pulled_back(f)(q, k, v) for f in (merged, attend))
    chex.assert_trees_all_close(found, want, atol=2e-5)


def _pulled_back(function):
    """Returns the gradients of half the sum of the results' squares."""

    def gradients(*primals):
        results, pull_back = jax.vjp(function, *primals)
        return pull_back(results)

    return jax.jit(gradients)


def _dense(q, k, v, sinks, backend="xla"):
    return pa.prefill(q, k, v, sinks=sinks, window=5, return_lse=True, backend=backend)


def _flax(q, k, v, _):
    mask = np.random.default_rng(0).random((4, 8, 9, 9)) < 0.7
    return pa.compat.flax_attention(q, k, v, mask=mask, backend="xla")


def _arrays(kv_heads, head_dim=8, dtype=FP32):
    normal = np.random.default_rng(0).standard_normal
    qkv = (normal((4, 9, heads, head_dim)).astype(dtype) for heads in (8, kv_heads, kv_heads))
    return [*qkv, np.float32(sinks(8))]


def _over_batch_and_heads(attend, devices, **sizes):
    """All shards of the heads share one KV head, and all shards of the batch the sinks."""
    rows, keys = jax.P("x", None, "y"), jax.P("x")
    specs = {"in_specs": (rows, keys, keys, jax.P("y")), "out_specs": rows}
    return jax.shard_map(attend, mesh=sharded.mesh_of(devices, **sizes), **specs)


def test_shard_map_adds_up_what_the_shards_share():
    found = _pulled_back(_over_batch_and_heads(_dense, CPUS, x=2, y=2))(*_arrays(1))
    want = _pulled_back(_dense)(*_arrays(1))
    chex.assert_trees_all_close(*jax.device_get((found, want)), atol=2e-5, rtol=1e-5)


@pytest.mark.gpu
def test_shard_map_changes_no_bit_of_a_kernel(kernel):
    attend = functools.partial(_dense, backend=kernel)
    in_shards = _over_batch_and_heads(attend, jax.devices(), x=1, y=1)
    assert_same_bits(*(_pulled_back(f)(*_arrays(1, 64, BF16))[:3] for f in (in_shards, attend)))


@compiled_backends
def test_both_passes_run_under_a_mesh_that_is_set(backend):
    """Its axes are explicit, as `jax.make_mesh` has them by default."""
    devices = CPUS if backend == "xla" else jax.devices()[:1]
    gradients = _pulled_back(lambda *qkv: pa.prefill(*qkv, backend=backend))
    arrays = _arrays(2, 64, BF16)[:3]
    want = gradients(*jax.device_put(arrays, devices[0]))
    with jax.set_mesh(jax.make_mesh((len(devices),), ("x",), devices=devices)):
        found = gradients(*jax.device_put(arrays, jax.P("x")))
    for x, y in zip(found, want, strict=True):
        np.testing.assert_allclose(np.float32(x), np.float32(y), rtol=2**-7, atol=1e-4)


@needs_mosaic
def test_sharded_kernels_lower_under_checkpoint():
    attend = jax.checkpoint(functools.partial(_dense, backend="mosaic"))
    program = _pulled_back(_over_batch_and_heads(attend, CPUS, x=2, y=2))
    text = lower_for_hopper(program, *_arrays(1, 64, BF16))
    assert {"prefill_dq", "prefill_dkv"} <= set(re.findall("prefill_d[a-z]+", text))


@pytest.mark.parametrize(
    ("attend", "kind", "shape", "spec", "kv_heads"),
    [
        (_dense, "Auto", (2, 2), jax.P("x", None, "y"), 4),
        (_dense, "Auto", (4, 1), jax.P(None, None, "x"), 2),
        (_dense, "Explicit", (2, 2), jax.P("y", None, "x"), 1),
        (_flax, "Explicit", (2, 2), jax.P("x", None, "y"), 4),
    ],
)
def test_a_dense_batch_and_its_heads_stay_sharded(attend, kind, shape, spec, kv_heads):
    """Where there are fewer KV heads than shards, every device has them all."""
    mesh = jax.make_mesh(shape, ("x", "y"), (jax.sharding.AxisType[kind],) * 2, devices=CPUS)
    kv_spec = spec if kv_heads > 2 else jax.P(spec[0])
    shardings = [jax.NamedSharding(mesh, x) for x in (spec, kv_spec, kv_spec, jax.P())]
    args = jax.device_put(_arrays(kv_heads), shardings)
    with jax.default_device(CPUS[0]):
        compiled = _pulled_back(attend).lower(*args).compile()
        want = _pulled_back(attend)(*_arrays(kv_heads))
    found = compiled(*args)
    assert not re.search(r"\[\d+,9,8,8\]\S* all-gather", compiled.as_text())
    assert found[0].sharding.is_equivalent_to(shardings[0], 4)
    chex.assert_trees_all_close(*jax.device_get((found, want)), atol=2e-5, rtol=1e-5)
