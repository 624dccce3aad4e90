"""How an append could go wrong, each with the right value."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
import reference
from pallas_attn.core import backends
from tests.append.problems import make_append
from tests.support.machine import H100, ON_GPU, lower_for_hopper, needs_mosaic
from tests.support.problems import BF16, E5M2, FP8, FP16, FP32, INT8, assert_same_bits


def test_a_slot_too_wide_for_int32_is_skipped_and_the_old_cache_is_kept(backend):
    problem = make_append(2)
    cache = problem.cache
    written = problem.step(cache, problem.tokens, np.array([2**32 + 5, 7]), backend=backend)
    assert np.argwhere(np.any(written.k != cache.k, axis=(2, 3))).tolist() == [[0, 7]]
    assert_same_bits(cache, problem.cache)


def test_only_the_given_layer_is_written(backend):
    cache = pa.PagedKVCache.zeros(2, 4, 1, 8, FP8, per_token_scales=True, num_layers=3)
    cache = dataclasses.replace(cache, k_scale=np.float32([1, 4, 1]))
    new = np.full((1, 1, 8), 896, FP16)
    append = jax.jit(lambda layer: pa.append_kv(cache, new, new, [6], layer=layer, backend=backend))
    written = jax.device_get(append(1))
    assert np.argwhere(written.k.astype(FP32).any(axis=-1)).tolist() == [[1, 1, 2, 0]]
    assert written.k.astype(FP32).max() == 224
    assert np.argwhere(written.v_scale != 1).tolist() == [[1, 1, 0, 2]]
    for bad in (-1, 3):
        assert_same_bits(append(bad), cache)


@pytest.mark.parametrize("scale", [None, 0.25, [0.5, 4.0]], ids=str)
def test_fp8_divides_by_the_scale_and_saturates(backend, scale):
    scale = None if scale is None else np.float32(scale)
    cache = pa.PagedKVCache.zeros(1, 1, 2, 8, FP8)
    cache = dataclasses.replace(cache, k_scale=scale, v_scale=scale)
    want = np.float32([[[1000, -1000, np.inf, 0, 3, -0.5, 465, np.nan]] * 2])
    new = want if scale is None else want * scale[..., None]
    written = pa.append_kv(cache, new, new, [0], backend=backend)
    for pool in jax.device_get((written.k, written.v)):
        np.testing.assert_array_equal(pool[0].astype(FP32), want.clip(-448, 448))


def test_a_scale_of_zero_leaves_zeros_as_they_are(backend):
    cache = dataclasses.replace(pa.PagedKVCache.zeros(1, 1, 1, 8, FP8), k_scale=FP32(0))
    new = np.float32([[[0, 1, -1, 0] * 2]])
    written = pa.append_kv(cache, new, new, [0], backend=backend)
    np.testing.assert_array_equal(np.asarray(written.k[0], FP32), 448 * new)


def test_per_token_scales_use_the_whole_range(backend):
    sizes = np.float32([1e-6, 1, 1000, 1e9, 0])[:, None, None]
    new = np.random.default_rng(0).standard_normal((5, 2, 64), FP32) * sizes
    cache = pa.PagedKVCache.zeros(1, 5, 2, 64, FP8, per_token_scales=True)
    cache = jax.device_get(pa.append_kv(cache, new, -2 * new, np.arange(5), backend=backend))
    for pool, scale, want in ((cache.k, cache.k_scale, new), (cache.v, cache.v_scale, -2 * new)):
        assert np.abs(pool.astype(FP32)).max(axis=-1).ravel().tolist() == [448] * 8 + [0] * 2
        real = reference.Pool(pool, scale).tokens(np.array([0]), np.arange(5))
        # Three bits of mantissa, down to the subnormals' step of 2^-9.
        assert (np.abs(real - want) <= np.abs(want) / 16 + scale[0].T[..., None] / 1024).all()


def test_infinity_saturates_and_nan_spoils_only_its_own_token(backend):
    new = np.ones((3, 1, 64), BF16)
    new[0, 0, 9] = -np.inf
    new[1, 0, 50] = np.nan
    cache = pa.PagedKVCache.zeros(1, 3, 1, 64, FP8, per_token_scales=True)
    cache = jax.device_get(pa.append_kv(cache, new, new, np.arange(3), backend=backend))
    np.testing.assert_array_equal(cache.k_scale[0, 0], np.float32([1 / 448, np.nan, 1 / 448]))
    want = np.float32([[448, -448], [np.nan, np.nan], [448, 448]])
    np.testing.assert_array_equal(cache.k[0, :, 0, 8:10].astype(FP32), want)


@pytest.mark.parametrize(("dtype", "nan"), [(INT8, 0), (E5M2, np.nan)])
def test_other_formats_saturate_and_a_token_scale_keeps_nan(backend, dtype, nan):
    least, most = (-128, 127) if dtype == INT8 else (-57344, 57344)
    cache = pa.PagedKVCache.zeros(1, 1, 1, 8, dtype, per_token_scales=True)
    cache = dataclasses.replace(cache, k_scale=FP32(0.5))
    new = np.float32([[[1e6, -1e6, np.inf, -np.inf, 0, 1.5, -3, np.nan]]])
    cache = jax.device_get(pa.append_kv(cache, new, new, [0], backend=backend))
    want = [most, least, most, least, 0, 3, -6, nan]
    np.testing.assert_array_equal(cache.k.astype(FP32).ravel(), want)
    assert np.isnan(cache.v_scale).all()


@pytest.mark.parametrize("dtype", [FP8, E5M2, INT8])
def test_every_float16_and_its_float32_neighbours_round_to_the_nearest(backend, dtype):
    """A float32 just past a tie would round the wrong way through float16."""
    halves = np.arange(2**16, dtype=np.uint16).view(FP16).astype(FP32)
    halves = halves[np.isfinite(halves)][:: 1 if ON_GPU else 31]
    new = np.stack([np.nextafter(halves, -np.inf), halves, np.nextafter(halves, np.inf)])
    new = np.where(np.abs(new) < 1e-30, 0, new).reshape(-1, 1, 1024)
    cache = pa.PagedKVCache.zeros(1, len(new), 1, 1024, dtype)
    written = pa.append_kv(cache, new, new, np.arange(len(new)), backend=backend)
    want = reference.append(reference.Pool(np.asarray(cache.k)), new, np.arange(len(new)))
    assert_same_bits(written.k, want.stored)


@needs_mosaic
def test_a_cache_on_the_host_or_sharded_by_xla_takes_no_kernel():
    """A kernel would fail on the first, and make XLA gather the second."""
    problem = make_append(heads=4)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("x",))
    by_head = jax.P(None, None, "x")
    sharded = jax.device_put(problem.cache, jax.NamedSharding(mesh, by_head))
    step = functools.partial(problem.step, slots=problem.slots)
    assert "@mosaic_gpu" not in lower_for_hopper(step, sharded, problem.tokens)

    by_hand = jax.shard_map(
        step, mesh=mesh, in_specs=(by_head, jax.P(None, "x")), out_specs=by_head
    )
    assert "@mosaic_gpu" in lower_for_hopper(by_hand, sharded, problem.tokens)

    with backends.tracing_for(H100):
        written = step(sharded, problem.tokens)
    assert written.k.sharding.spec[2] == "x"
    assert_same_bits(written, problem.run("xla"))


@needs_mosaic
def test_an_export_takes_no_kernel():
    """JAX would refuse to export Triton's."""
    problem = make_append()
    with backends.tracing_for(H100):
        export = jax.export.export(jax.jit(problem.step), platforms=["cuda"])
        text = export(problem.cache, problem.tokens, problem.slots).mlir_module()
    assert "stablehlo.scatter" in text


def test_several_calls_under_vmap(backend):
    problem = make_append(3)
    slots = jnp.array([[0, 1, 2], [5, -1, 4]])
    step = functools.partial(problem.step, problem.cache, problem.tokens)
    written = jax.vmap(functools.partial(step, backend=backend))(slots)
    assert_same_bits(jax.tree.map(lambda x: x[1], written), step(slots[1], backend="xla"))
