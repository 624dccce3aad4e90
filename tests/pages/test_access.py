"""`read_kv` and `copy_slots` on every kind of cache, against NumPy on the plain pools."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from reference import Pool
from tests.support.problems import (
    BF16,
    FP8,
    FP16,
    FP32,
    INT32_MAX,
    assert_same_bits,
    make_cache,
    make_problem,
)

KINDS = {
    "NHD": {"value_dim": 32},
    "HND": {"layout": "HND", "scales": ("head", "token")},
    "heads_first": {"layout": "heads_first", "dtype": FP16},
    "interleaved": {"layout": "interleaved", "scales": "token"},
    "vectorized": {"layout": "vectorized", "dtype": FP32},
    "transposed": {"layout": "vectorized", "transposed_v": True, "scales": ("token", "tensor")},
    "latent": {"layout": "latent", "heads": (2, 1), "value_dim": 48, "scales": "token"},
}
PADDING = [-1, -16, 7 * 16, INT32_MAX]


def two_layers(kind):
    problems = [make_problem([20, 30], seed=i, **{"heads": (2, 2)} | KINDS[kind]) for i in range(2)]
    return problems, stacked([problem.cache for problem in problems])


def stacked(caches):
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *caches)


def live_slots(problem):
    return np.asarray(pa.token_slots(problem.table, [1] * 30, np.arange(30), page_size=16))


@pytest.mark.parametrize("kind", KINDS)
def test_read_kv_gives_the_real_values_and_zeros_for_padding(kind):
    (_, problem), cache = two_layers(kind)
    slots = np.array([*live_slots(problem)[::-3], *PADDING])
    got = jax.jit(lambda *x: pa.read_kv(*x[:2], layer=x[2]))(cache, slots, 1)
    for found, pool in zip(got, (problem.keys, problem.values), strict=True):
        assert found.dtype == (FP32 if pool.stored.dtype == FP8 else pool.stored.dtype)
        want = pool.tokens(problem.table[1], np.arange(30)[::-3])
        np.testing.assert_allclose(np.float64(found[:-4]), want, rtol=1e-6)
        assert not found[-4:].any()


def test_read_kv_takes_a_dtype_no_slots_and_marks_a_missing_layer():
    (problem, _), cache = two_layers("HND")
    slots = live_slots(problem)[:2]
    wide = pa.read_kv(problem.cache, slots)
    assert_same_bits(pa.read_kv(problem.cache, slots, dtype=BF16), [x.astype(BF16) for x in wide])
    assert [x.shape for x in pa.read_kv(problem.cache, [])] == [(0, 2, 64)] * 2
    for layer in (-1, 2):
        k, v = pa.read_kv(cache, [slots[0], -1], layer=jnp.int32(layer))
        assert all(jnp.isnan(x[0]).all() and not x[1].any() for x in (k, v))


def moved(problem, src, dst):
    def move(pool):
        stored = pool.stored.copy()
        stored[*np.divmod(dst, 16)] = pool.stored[*np.divmod(src, 16)]
        scale = pool.scale
        if np.ndim(scale) == 3:
            scale = scale.copy()
            scale[dst // 16, :, dst % 16] = pool.scale[src // 16, :, src % 16]
        return Pool(stored, scale)

    return make_cache(
        move(problem.keys), move(problem.values), problem.layout, problem.transposed_v
    )


@pytest.mark.parametrize("kind", KINDS)
def test_copy_slots_reads_all_before_it_writes_in_every_layer(kind):
    """Dead memory is 1, since no back end promises to keep the payload of a NaN."""
    problems = [
        make_problem([20, 30], seed=i, poison=1, **{"heads": (2, 2)} | KINDS[kind])
        for i in range(2)
    ]
    cache = stacked([problem.cache for problem in problems])
    src = live_slots(problems[0])
    dst = np.roll(src, 7)
    pairs = np.array([*src, *PADDING, *src[:4]]), np.array([*dst, 0, 1, 2, 3, *PADDING])
    want = [moved(problem, src, dst) for problem in problems]
    assert_same_bits(pa.copy_slots(cache, *pairs), stacked(want))
    assert_same_bits(pa.copy_slots(problems[0].cache, *pairs), want[0])


@pytest.mark.parametrize("layout", ["NHD", "heads_first", "interleaved", "vectorized"])
def test_a_donated_cache_is_copied_in_place(layout):
    dtype = FP8 if jax.default_backend() == "gpu" else FP32  # A CPU widens narrow pools to scatter.
    options = {"layout": layout, "num_layers": 3, "per_token_scales": dtype == FP8}
    cache = jax.eval_shape(lambda: pa.PagedKVCache.zeros(4096, 16, 2, 64, dtype, **options))
    program = jax.jit(pa.copy_slots, donate_argnums=0).lower(cache, *np.zeros((2, 32), np.int32))
    memory = program.compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)
    )
    assert memory.temp_size_in_bytes < 2**19


@pytest.mark.gpu
def test_slots_beyond_element_2_to_the_31():
    cache = pa.PagedKVCache.zeros(2**15 + 8, 64, 4, 128, FP8, layout="interleaved")
    last = (2**15 + 8) * 64 - 1
    new = jnp.full((1, 4, 128), 3.0)

    @jax.jit(donate_argnums=0)
    def run(cache):
        cache = pa.copy_slots(pa.append_kv(cache, new, -new, [last]), [last], [last - 70])
        return cache, pa.read_kv(cache, [last - 70, last - 69])

    _, (k, v) = run(cache)
    assert (k[:, 3, -1].tolist(), v[:, 3, -1].tolist()) == ([3, 0], [-3, 0])


CACHE = pa.PagedKVCache.zeros(2, 16, 1, 8, BF16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pa.read_kv(CACHE, [[0]]), r"slots must .*\[N\]"),
        (lambda: pa.read_kv(CACHE, [0], dtype=FP8), "dtype must"),
        (lambda: pa.read_kv(CACHE, [0], layer=0), "layer"),
        (lambda: pa.copy_slots(CACHE, [0, 1], [2]), "dst must .*one for each of src"),
        (lambda: pa.copy_slots(CACHE.k, [0], [2]), "cache must be a PagedKVCache"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
