"""The format "fp8_ds_mla": its bytes, and every function that writes, moves or reads them."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from reference import ds_mla
from tests.decode.sharing_cases import make_shared
from tests.decode.sparse_problems import make_sparse
from tests.latent.cases import SCALE, latent
from tests.prefill.problems import make_prefill
from tests.support.machine import beyond_mosaic, compiled_backends, mosaic_on_gpu, on_gpu
from tests.support.problems import (
    BF16,
    FP8,
    FP16,
    FP32,
    DsMlaPool,
    as_float,
    assert_same_bits,
    make_problem,
)

_RNG = np.random.default_rng(0)
SLOTS = np.array([17, -1, 0, 32, 31, 5])  # Of a pool of 32: two are padding.
LIVE = [0, 2, 4, 5]


def zeros(**options):
    return pa.LatentCache.zeros(
        2, 16, 576, jnp.uint8, value_dim=512, format="fp8_ds_mla", **options
    )


def shape_of(heads, scales="any ds_mla", **others):
    shape = latent(heads, scales=scales, **others)
    del shape["call"]
    return shape


def test_the_bytes_of_a_row():
    row = np.zeros(576, FP32)
    row[[0, 1, 128, 256, 512, 575]] = 448, -1, 449, 1e-3, 1, -2
    stored = np.asarray(pa.append_latent(zeros(), row[None], [0]).rows[0, 0])
    assert stored[[0, 1, 128, 256]].tolist() == [0x7E, 0xB8, 0x76, 0x50]  # 448, -1, 224 and 8.
    assert stored[512:528].view(FP32).tolist() == [1, 2, 2**-13, 2**-13]
    assert stored[[528, 529, 654, 655]].tolist() == [0x80, 0x3F, 0x00, 0xC0]


@pytest.mark.parametrize("dtype", [FP32, *on_gpu(BF16, FP16)])
def test_append_stores_the_oracles_bytes_and_nothing_else(backend, dtype):
    rows = _RNG.standard_normal((6, 576)) * 10.0 ** _RNG.integers(-6, 4, (6, 9)).repeat(64, axis=1)
    rows[0, :128] = 0
    rows[2, [3, 130, 300, 520]] = np.inf, -np.inf, np.nan, np.inf
    rows[4, 128:256] = np.linspace(-7, 7, 128)  # Exactly 448 times a power of two.
    rows = rows.astype(dtype)
    old = _RNG.integers(256, size=(2, 2, 16, 656), dtype=np.uint8)
    want = old.copy()
    want[1].reshape(32, 656)[SLOTS[LIVE]] = ds_mla.encode(rows[LIVE])

    @jax.jit
    def append(layer):
        cache = pa.LatentCache(jnp.asarray(old), 512, format="fp8_ds_mla")
        return pa.append_latent(cache, rows, SLOTS, layer=layer, backend=backend).rows

    np.testing.assert_array_equal(append(1), want)
    np.testing.assert_array_equal(append(2), old)


def test_read_kv_and_copy_slots_serve_rows_with_any_scales():
    scales = _RNG.choice([-1, 1], (2, 16, 4)) * 10 ** _RNG.uniform(-20, 20, (2, 16, 4))
    real = _RNG.standard_normal((2, 16, 576))
    real[..., :512] *= 100 * scales.repeat(128, axis=2)
    stored = ds_mla.encode(real, scales)
    cache = pa.LatentCache(jnp.asarray(stored), 512, format="fp8_ds_mla")
    want = np.zeros((6, 1, 576), FP32)
    want[LIVE, 0] = ds_mla.decode(stored).reshape(32, 576)[SLOTS[LIVE]]
    assert_same_bits(pa.read_kv(cache, SLOTS), (want, want[..., :512]))

    moved = stored.copy()
    moved[0, :2] = stored[1, 15], stored[0, 0]
    np.testing.assert_array_equal(pa.copy_slots(cache, [31, 0, -1], [0, 1, 2]).rows, moved)


@mosaic_on_gpu
@pytest.mark.parametrize("heads", [4, *on_gpu(40)])
def test_scales_far_outside_float16_and_a_far_larger_rotary_part(backend, heads):
    gains = np.repeat([1e-20, 1e-3, 1, 1e20, 1e5], [128] * 4 + [64])
    problem = make_sparse([90], 70, **shape_of(heads))
    keys = problem.keys
    real = (keys.stored * gains).astype(FP32)
    scales = (keys.group_scales * gains[:512:128]).astype(FP32)
    keys = DsMlaPool(ds_mla.decode(ds_mla.encode(real, scales)), None, True, group_scales=scales)
    values = DsMlaPool(keys.stored[..., :512], None, True, group_scales=scales)
    q = (as_float(problem.q) / gains).astype(BF16)
    problem.replace(q=q, keys=keys, values=values).check(backend, scale=SCALE)


@mosaic_on_gpu
def test_a_stored_nan_and_a_missing_page_are_not_hidden(backend):
    problem = make_problem([40, 40, 40], **shape_of(4, page_size=16))
    q, cache, table, lens = problem.args
    rows = cache.rows.at[table[0, 0], 3, 200].set(0x7F)
    cache = pa.LatentCache(rows, 512, format="fp8_ds_mla")
    table = table.at[1, 2].set(-1)
    out, lse = pa.paged_decode(q, cache, table, lens, scale=SCALE, return_lse=True, backend=backend)
    assert np.isnan(as_float(out[:2])).all()
    assert np.isnan(lse[:2]).all()
    problem.only(2).assert_solved(np.asarray(out[2:]), np.asarray(lse[2:]), scale=SCALE)


@mosaic_on_gpu
@pytest.mark.parametrize("mask", ["key_ranges", "tree_mask"])
def test_dense_decode_takes_masks(backend, mask):
    problem = make_problem([150], q_len=3, **shape_of(8, "ds_mla"))
    masks = {
        "key_ranges": np.array([[[130, 150], [3, 70], [9, 9]]]),
        "tree_mask": np.array([[[1, 0, 0], [1, 0, 0], [1, 0, 1]]], bool),
    }
    problem.replace(**{mask: masks[mask]}).check(backend, scale=SCALE)


@pytest.mark.gpu
@pytest.mark.usefixtures("eager_sharing")
@pytest.mark.parametrize("heads", [4, 20])
def test_dense_decode_shares_prefixes(kernel, heads):
    problem = make_shared([900, 832, 833, 870], [(range(4), 832)], **shape_of(heads))
    problem.check(kernel, plan={"page_table": True, "num_workers": 2}, scale=SCALE)


def test_paged_prefill_reads_it_but_not_in_mosaic(backend):
    problem = make_prefill("paged", [(5, 70)], **shape_of(3))
    with beyond_mosaic(backend, "only in paged_decode and sparse_decode"):
        problem.check(backend, scale=SCALE)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 32, 128])
@pytest.mark.parametrize("scales", [None, "token", "ds_mla"])
def test_1000_repeats_of_sparse_decode_give_equal_bits(heads, scales):
    """A tile that a WGMMA read too early would show here."""
    problem = make_sparse([3000], 700, request_ids=[0] * 3, **shape_of(heads, scales))
    many = problem.only(*list(range(3)) * 50)
    want = many.run(None, scale=SCALE)
    problem.assert_solved(*(x[-3:] for x in want), scale=SCALE)

    @jax.jit
    def differs(args, want):
        results = many.function(None, scale=SCALE)(*args)
        return sum((x != y).sum() for x, y in zip(results, want, strict=True))

    args, want = many.args, jax.device_put(want)
    assert not any(jax.device_get([differs(args, want) for _ in range(1000)]))


@pytest.mark.gpu
def test_rows_past_4_gib(kernel):
    problem = make_sparse([200], 150, invalid=0, spare_columns=0, **shape_of(20, "ds_mla"))
    q, small, table, indices, _ = problem.args
    first = 2**32 // (64 * 656) + 1
    slots = np.arange(small.num_pages * 64)
    rows, _ = pa.read_kv(small, slots)

    @jax.jit
    def attend(rows):
        shape = first + small.num_pages, 64, 576
        large = pa.LatentCache.zeros(*shape, jnp.uint8, value_dim=512, format="fp8_ds_mla")
        large = pa.append_latent(large, rows[:, 0], slots + first * 64, backend=kernel)
        return problem.function(kernel, scale=SCALE)(q, large, table + first, indices)

    problem.assert_solved(*jax.device_get(attend(rows)), scale=SCALE)


@compiled_backends
def test_a_donated_pool_is_not_copied(backend):
    def step(cache, q, table):
        cache = pa.append_latent(cache, q[:, 0], table[:, 0], backend=backend)
        return cache, pa.sparse_decode(q, cache, table, table, scale=SCALE, backend=backend)

    rows = jax.ShapeDtypeStruct((4096, 64, 656), jnp.uint8)
    args = (
        pa.LatentCache(rows, 512, format="fp8_ds_mla"),
        np.zeros((2, 8, 576), BF16),
        np.eye(2, dtype=int),
    )
    memory = jax.jit(step, donate_argnums=0).lower(*args).compile().memory_analysis()
    assert memory.alias_size_in_bytes == rows.size
    assert memory.temp_size_in_bytes < rows.size / 100


def test_it_is_pickled_and_exported_whole():
    pytest.importorskip("flatbuffers")
    cache = pa.append_latent(zeros(), _RNG.standard_normal((6, 576), FP32), SLOTS)
    assert (cache.width, cache.dtype, cache.rows.shape) == (576, np.uint8, (2, 16, 656))
    exported = jax.export.export(jax.jit(lambda cache: cache))(cache).serialize()
    for restored in (
        pickle.loads(pickle.dumps(cache)),
        jax.export.deserialize(exported).call(cache),
    ):
        assert jax.tree.structure(restored) == jax.tree.structure(cache)
        assert_same_bits(restored, cache)


def use(rows, scale=None, format="fp8_ds_mla"):
    return pa.read_kv(pa.LatentCache(rows, 512, scale, format), [0])


_ZEROS = functools.partial(pa.LatentCache.zeros, 2, 16, format="fp8_ds_mla")
_BYTES = np.zeros((2, 16, 656), np.uint8)
ERRORS = {
    "width must be 576": lambda: _ZEROS(656, jnp.uint8),
    'dtype, with format="fp8_ds_mla", must be jnp.uint8': lambda: _ZEROS(576, FP8),
    "per_token_scales needs dtype": lambda: zeros(per_token_scales=True),
    'pass format="fp8_ds_mla"': lambda: use(_BYTES, format="plain"),
    r"Pass rows.view\(jnp.uint8\)": lambda: use(_BYTES.view(FP8)),
    r"cache.rows must have shape \[pages, page_size, 656\]": lambda: use(_BYTES[..., :584]),
    "cache.scale must be None": lambda: use(_BYTES, np.ones((), FP32)),
    r"rows must have shape \[1, 576\]": lambda: pa.append_latent(zeros(), np.ones((1, 656)), [0]),
}


@pytest.mark.parametrize("says", ERRORS)
def test_bad_input_is_named(says):
    with pytest.raises(ValueError, match=says):
        ERRORS[says]()
