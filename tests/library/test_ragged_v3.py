"""The version 3 ragged adapter, against what Tunix's pure JAX version gave."""

import functools
import pathlib
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn.compat import ragged_paged_attention_v3
from tests.support.call_shapes import spec
from tests.support.machine import compiled_backends, lower_for_hopper, needs_mosaic
from tests.support.problems import BF16, FP32, INT8, as_float, assert_same_bits
from tests.support.ragged_steps import STEPS, make_step

RECORDED = pathlib.Path(__file__).parents[1] / "fixtures/tunix.npz"


def run(*args, backend="xla", **options):
    step = functools.partial(ragged_paged_attention_v3, backend=backend, **options)
    return jax.device_get(jax.jit(step)(*args))


@compiled_backends
@pytest.mark.parametrize("name", STEPS)
def test_matches_tunix(name, backend):
    shape, call = STEPS[name]
    flags = {"decode_only": name in ("decode", "window_and_cap"), "vmem_limit_bytes": 1}
    out, pool = run(*make_step(**shape), sm_scale=0.125, backend=backend, **call, **flags)
    with np.load(RECORDED) as recorded:
        want = recorded[name]
        assert zlib.crc32(pool.tobytes()) == recorded[f"{name}_pool_crc"]
    assert (out.dtype, pool.shape) == (BF16, make_step(**shape)[3].shape)
    np.testing.assert_allclose(as_float(out[..., ::8]), want, atol=2**-8 * np.abs(want).max())
    assert not out[-2:].any()


@pytest.mark.parametrize("decode_only", [False, True])
def test_tokamax_s_sink_and_lse_and_a_wild_count(decode_only):
    q, k, v, pool, *batch, distribution = make_step([(1, 3)])
    options = {"skip_kv_update": True, "return_lse": True, "out_dtype": FP32, "cp_rank": None}
    step = functools.partial(ragged_paged_attention_v3, decode_only=decode_only, **options)
    step = jax.jit(functools.partial(step, np.zeros_like(q), k, v, np.ones_like(pool), *batch))
    out, written, lse = step(distribution, np.zeros(4, FP32))
    assert (out.dtype, out[:, 0, 0].tolist()) == (FP32, [0.75, 0, 0])
    np.testing.assert_allclose(lse[:, 0], [np.log(4), -np.inf, -np.inf], rtol=1e-6)
    assert (written == 1).all()
    assert np.isnan(step(np.int32([0, 0, 4]), np.zeros(4, FP32))[0]).all()


def test_a_wild_count_writes_nothing_and_int8_tokens_are_stored_as_they_come():
    q, k, _, pool, *batch, distribution = make_step([(2, 2)], dtype=INT8)
    k = np.resize(np.arange(-128, 128).astype(INT8), k.shape)
    step = jax.jit(functools.partial(ragged_paged_attention_v3, q, k, k, pool, *batch))
    assert_same_bits(step(np.int32([0, 0, -1]))[1], pool)
    assert_same_bits(np.asarray(step(distribution)[1])[batch[1][0], :2, 0, 0::2], k[:2])


def _on_a_large_pool():
    q, k, v, pool, *batch = make_step()
    return q, k, v, spec((2**16, *pool.shape[1:]), BF16), *batch


@needs_mosaic
def test_the_pool_only_changes_shape_around_its_kernels():
    text = lower_for_hopper(ragged_paged_attention_v3, *_on_a_large_pool(), donate_argnums=3)
    words = {word for line in text.splitlines() if "<65536x" in line for word in line.split()}
    allowed = {f"stablehlo.{x}" for x in ("reshape", "optimization_barrier", "custom_call")}
    assert {word for word in words if word.startswith("stablehlo.")} == allowed


@pytest.mark.gpu
def test_a_donated_pool_is_written_in_place(backend):
    step = jax.jit(functools.partial(ragged_paged_attention_v3, backend=backend), donate_argnums=3)
    memory = step.lower(*_on_a_large_pool()).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2**29
    assert memory.temp_size_in_bytes < 2**25


@pytest.mark.parametrize(
    ("argument", "change", "message"),
    [
        (1, lambda k: k[1:], r"keys must have shape \[26, Hkv, 64\]"),
        (0, lambda q: q[:, :3], "3 heads of queries must be a multiple of the 2"),
        (
            3,
            lambda pool: pool[:, :, 0],
            r"kv_cache must have shape \[pages, page_size, 2\*Hkv/pack",
        ),
        (3, lambda pool: pool[:, :, :1], "kv_cache must have room .* 4 heads of 64"),
        (5, lambda pages: pages[1:], "page_indices must have as many entries, .* the 6 requests"),
        (7, lambda counts: counts[2:], r"distribution must have shape \[3\]"),
    ],
)
def test_a_bad_shape_is_named(argument, change, message):
    args = list(make_step())
    args[argument] = change(args[argument])
    with pytest.raises(ValueError, match=message):
        ragged_paged_attention_v3(*args)


def test_a_keyword_that_would_change_the_result_is_refused():
    with pytest.raises(NotImplementedError, match="does not take dynamic_k_scale"):
        ragged_paged_attention_v3(*make_step(), dynamic_k_scale=jnp.ones(26))
