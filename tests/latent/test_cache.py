"""`LatentCache` and `append_latent`: what is stored, what is refused, and what memory it takes."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.support.call_shapes import spec
from tests.support.machine import compiled_backends
from tests.support.problems import BF16, FP8, FP32, as_float, assert_same_bits

ROWS = np.random.default_rng(0).standard_normal((5, 24), np.float32)
SLOTS = np.array([17, -1, 0, 64, 63])  # Of a pool of 64: two are padding.
LIVE = [0, 2, 4]
Q, TABLE, LENS = np.ones((1, 3, 24), BF16), np.array([[1, 0]]), np.array([20])


def zeros(dtype=BF16, **options):
    return pa.LatentCache.zeros(4, 16, 24, dtype, **{"value_dim": 16} | options)


def real(cache):
    """Returns every slot's row, with its scale applied."""
    scale = 1 if cache.scale is None else as_float(cache.scale)[..., None]
    return (as_float(cache.rows) * scale).reshape(*cache.rows.shape[:-3], 64, 24)


def test_rows_go_to_their_slots_and_nothing_else_changes():
    want = np.zeros((64, 24))
    want[SLOTS[LIVE]] = ROWS[LIVE].astype(BF16)
    np.testing.assert_array_equal(real(pa.append_latent(zeros(), ROWS, SLOTS)), want)


def test_one_layer_is_written_and_a_bad_one_is_not():
    append = jax.jit(functools.partial(pa.append_latent, rows=ROWS, slots=SLOTS))
    cache = zeros(FP8, num_layers=3, per_token_scales=True)
    assert real(append(cache, layer=1)).any(axis=(1, 2)).tolist() == [False, True, False]
    for bad in (-1, 3):
        assert_same_bits(append(cache, layer=bad), cache)


def test_a_token_scale_covers_a_rotary_part_far_larger_than_the_latent():
    rows = ROWS * np.repeat(np.float32([1, 1000]), [16, 8])
    cache = pa.append_latent(zeros(FP8, per_token_scales=True), rows, SLOTS)
    assert cache.scale.shape == (4, 16)
    np.testing.assert_allclose(real(cache)[SLOTS[LIVE], 16:], rows[LIVE, 16:], rtol=2**-4)


def test_a_tensor_scale_divides_and_saturates():
    cache = pa.LatentCache(zeros(FP8).rows, 16, jnp.float32(0.5))
    cache = pa.append_latent(cache, np.float32([[1000, 3, *[0] * 22]]), [5])
    assert real(cache)[5, :3].tolist() == [224, 3, 0]


def test_the_value_is_the_whole_row_by_default():
    cache = pa.append_latent(zeros(value_dim=None), np.ones((20, 24), FP32), np.arange(20))
    assert pa.paged_decode(Q, cache, [[0, 1]], LENS, scale=1.0).tolist() == Q.tolist()


def test_properties():
    cache = zeros(num_layers=2)
    found = cache.num_layers, cache.num_pages, cache.page_size, cache.width, cache.value_dim
    assert (found, cache.dtype, cache.format) == ((2, 4, 16, 24, 16), BF16, "plain")


def test_value_checks_take_it():
    pa.check_page_table(zeros(), TABLE, LENS)
    with pytest.raises(ValueError, match=r"needs a page in \[0, 4\)"):
        pa.check_page_table(zeros(), [[4, 0]], LENS)
    with pytest.raises(ValueError, match="past the pool's 64 slots"):
        pa.check_slots(zeros(), SLOTS)


def in_one_shard(*args, **options):
    decode = functools.partial(pa.context_parallel_decode, *args, axis_name="x", **options)
    return jax.vmap(decode, axis_name="x", axis_size=1)()


ATTENTION = {
    "paged_decode": lambda q, **options: pa.paged_decode(q, zeros(), TABLE, LENS, **options),
    "paged_prefill": lambda q, **kw: pa.paged_prefill(q, zeros(), TABLE, LENS, [0, 1], **kw),
    "sparse_decode": lambda q, **options: pa.sparse_decode(q, zeros(), TABLE, [[3]], **options),
    "context_parallel_decode": lambda q, **kw: in_one_shard(q, zeros(), TABLE, LENS, **kw),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_a_missing_scale_or_a_query_that_was_not_absorbed_says_how_the_model_defines_it(name):
    with pytest.raises(ValueError, match=r"scale is needed.*\(qk_nope_head_dim \+ qk_rope_head"):
        ATTENTION[name](Q)
    with pytest.raises(ValueError, match=r"q must have shape .*24\].*key half of kv_b_proj"):
        ATTENTION[name](Q[..., :16], scale=1.0)


def use(*fields, **keywords):
    return pa.paged_decode(Q, pa.LatentCache(*fields, **keywords), TABLE, LENS, scale=1.0)


POOL = np.zeros((4, 16, 24), FP8)
ERRORS = {
    "value_dim must be at most the 24": lambda: zeros(value_dim=25),
    "value_dim must be at most the 24 channels of a row": lambda: use(POOL, 25),
    "value_dim must be an integer of at least 1": lambda: pa.LatentCache(POOL, 0),
    'format must be "plain"': lambda: zeros(format="int4"),
    "per_token_scales needs dtype float8": lambda: zeros(per_token_scales=True),
    "cache.rows must be an array": lambda: use([1.0]),
    r"cache.rows must have shape \[pages, page_size, W\]": lambda: use(POOL[0]),
    "cache.rows must have dtype": lambda: use(POOL.astype(np.int16)),
    "cache.rows must not have an empty axis": lambda: use(POOL[:0]),
    r"rows.squeeze\(2\)": lambda: use(POOL[:, :, None]),
    "cache.scale is for FP8": lambda: use(POOL.astype(BF16), scale=np.ones((), FP32)),
    r"cache.scale must have shape \[\] or \[4, 16\]": lambda: use(POOL, scale=np.ones(1, FP32)),
    r"rows must have shape \[5, 24\]": lambda: pa.append_latent(zeros(), ROWS[:, :16], SLOTS),
    "Use append_latent": lambda: pa.append_kv(zeros(), ROWS[:, None], ROWS[:, None], SLOTS),
    "Use append_kv": lambda: pa.append_latent(
        pa.PagedKVCache.zeros(4, 16, 1, 24, BF16), ROWS, SLOTS
    ),
    "heads in q must be an integer of at least 1": lambda: ATTENTION["paged_decode"](Q[:, :0]),
}


@pytest.mark.parametrize("says", ERRORS)
def test_bad_input_is_named(says):
    with pytest.raises(ValueError, match=says):
        ERRORS[says]()


def test_it_is_pickled_and_exported_whole():
    pytest.importorskip("flatbuffers")
    cache = pa.append_latent(zeros(FP8, per_token_scales=True), ROWS, SLOTS)
    stored = pickle.dumps(cache)
    assert b"pallas_attn.cache." not in stored
    exported = jax.export.export(jax.jit(lambda cache: cache))(cache).serialize()
    for restored in (pickle.loads(stored), jax.export.deserialize(exported).call(cache)):
        assert jax.tree.structure(restored) == jax.tree.structure(cache)
        assert_same_bits(restored, cache)


def test_heads_are_sharded_over_a_cache_that_every_device_has():
    cache = pa.append_latent(zeros(), ROWS, SLOTS)
    q = np.random.default_rng(1).standard_normal((1, 4, 24)).astype(BF16)
    decode = functools.partial(pa.paged_decode, scale=0.3, backend="xla")
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    heads = jax.P(None, "x")
    sharded = jax.shard_map(decode, mesh=mesh, in_specs=(heads, *[jax.P()] * 3), out_specs=heads)
    args = jax.device_get((q, cache, TABLE, LENS))
    np.testing.assert_allclose(as_float(sharded(*args)), as_float(decode(*args)), rtol=2**-7)


@compiled_backends
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("prefill", [False, True], ids=["decode", "prefill"])
def test_a_donated_pool_is_not_copied_and_its_size_takes_no_memory(backend, heads, prefill):
    dtype = FP32 if backend == "xla" else BF16  # A CPU would widen a 16-bit pool.

    def step(cache, q, rows, table, lens):
        slots = pa.token_slots(table, jnp.arange(8), lens - 1, page_size=64)
        cache = pa.append_latent(cache, rows, slots, layer=1)
        options = {"scale": 0.1, "layer": 1, "backend": backend}
        if prefill:
            return cache, pa.paged_prefill(q, cache, table, lens, jnp.arange(9), **options)
        return cache, pa.paged_decode(q, cache, table, lens, **options)

    def memory(num_pages):
        cache = pa.LatentCache(spec((2, num_pages, 64, 576), dtype), 512)
        batch = spec((8, 64), jnp.int32), spec((8,), jnp.int32)
        args = cache, spec((8, heads, 576), dtype), spec((8, 576), dtype), *batch
        compiled = (
            jax.jit(step, donate_argnums=0).lower(*args).compile({"xla_gpu_autotune_level": 0})
        )
        found = compiled.memory_analysis()
        assert found.alias_size_in_bytes == cache.rows.size * jnp.dtype(dtype).itemsize
        return found.temp_size_in_bytes

    assert memory(8192) == memory(512)
