"""The inputs on which prefill kernels are known to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from reference import Pool
from tests.prefill.problems import make_prefill
from tests.support.machine import compiled_backends, on_gpu, runs_mosaic
from tests.support.problems import (
    BF16,
    FP8,
    FP16,
    INT32_MAX,
    as_float,
    assert_same_bits,
    hugely_negative_keys,
    ramp_values,
    real_activations,
)

FORMS = ["paged", "packed", "dense"]


def rows_of(results, rows):
    return [x[rows] for x in results]


@compiled_backends
@pytest.mark.parametrize("head_dim", [64, *on_gpu(128)])
@pytest.mark.parametrize(("form", "scales"), [*((f, None) for f in FORMS), ("paged", "token")])
def test_dead_memory_changes_no_bit(backend, form, scales, head_dim):
    """Dead: padding queries, and keys past the length, left of the window or with no query."""
    shape = {"window": 100, "scales": scales, "head_dim": head_dim}
    requests = [(70, 305), (0, 40), 3]
    clean = make_prefill(form, requests, **shape, poison=0.0).check(backend)
    for poison in (np.nan, np.inf, 3e38):
        with np.errstate(over="ignore"):
            problem = make_prefill(form, requests, **shape, poison=poison)
        assert_same_bits(problem.run(backend), clean)


@compiled_backends
@pytest.mark.parametrize("form", FORMS)
def test_nan_in_another_request_or_query_row_changes_no_bit(backend, form):
    problem = make_prefill(form, [(9, 200), (50, 70), 40])
    want = problem.check(backend)
    problem.q[4, 3] = problem.q[9:59] = np.nan
    for pool in (problem.keys, problem.values):
        pool.stored[problem.table[1, :5]] = np.nan
    got = problem.run(backend)
    for rows in (np.s_[:9, :3], np.s_[59:]):
        assert_same_bits(rows_of(got, rows), rows_of(want, rows))
    assert np.isnan(as_float(got[0][9:59])).all()


def test_missing_page_or_wild_length_gives_nan_to_its_request_alone(backend):
    problem = make_prefill("paged", [(2, 150)] * 5, page_size=32, spare_columns=0)
    wild = problem.replace(table=problem.table.copy(), kv_lens=problem.kv_lens.copy())
    wild.table[0, 0], wild.table[1, 4], wild.kv_lens[2:4] = -1, INT32_MAX, (INT32_MAX, -7)
    out, lse = wild.run(backend)
    assert np.isnan(as_float(out[:6])).all()
    assert np.isnan(lse[:6]).all()
    assert not as_float(out[6:8]).any()
    problem.only(4).assert_solved(out[8:], lse[8:])


@compiled_backends
def test_missing_page_in_one_part_of_a_split_request(backend):
    problem = make_prefill("paged", [(2, 5000), (2, 5000)])
    problem.table[0, 200] = len(problem.keys.stored)
    out, lse = problem.run(backend)
    assert np.isnan(as_float(out[:2])).all()
    problem.only(1).assert_solved(out[2:], lse[2:])


@compiled_backends
@pytest.mark.parametrize("name", ["q_lens", "kv_lens"])
def test_length_past_a_dense_row_gives_nan_to_that_row_alone(backend, name):
    problem = make_prefill("dense", [(5, 30), (7, 20)])
    arguments = problem.arguments
    arguments[name] = arguments[name].at[0].set(INT32_MAX)
    out, lse = jax.device_get(problem.function(backend)(arguments))
    assert np.isnan(as_float(out[0, :5])).all()
    problem.only(1).assert_solved(out[1, :7], lse[1, :7])


@compiled_backends
@pytest.mark.parametrize(
    ("form", "name"), [("paged", "cu_q_lens"), ("packed", "cu_q_lens"), ("packed", "cu_kv_lens")]
)
def test_offsets_out_of_order_make_everything_nan(backend, form, name):
    problem = make_prefill(form, [(5, 30), (7, 20)])
    for offsets in ([1, 5, 12], [0, 12, 0], [0, 5, 99], [0, -INT32_MAX, INT32_MAX]):
        results = problem.function(backend)(problem.arguments | {name: np.int32(offsets)})
        assert all(np.isnan(as_float(x)).all() for x in results)


@compiled_backends
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("requests", [[0, 0], [(3, 0)], [(200, 2), (0, 9), 50], [1]], ids=str)
@pytest.mark.parametrize("spare", [0, *on_gpu(70)])
def test_rows_with_no_key_are_empty(backend, form, requests, spare):
    """The oracle has such rows at 0 and -inf, and `run` looks at the padding."""
    make_prefill(form, requests, spare=spare).check(backend)


@compiled_backends
@pytest.mark.parametrize("form", ["paged", *on_gpu("packed", "dense")])
@pytest.mark.parametrize("window", [1, 4, 7, 20, INT32_MAX, None])
def test_ramp(backend, form, window):
    """With q = 0 and V[t] = t + 1, the output is the mean visible value."""
    ramp = make_prefill(form, [(9, 20)], window=window, q=0.0, v=ramp_values)
    out, lse = ramp.run(backend)
    last = np.arange(12, 21)
    count = last.clip(max=window or 20)
    np.testing.assert_array_equal(as_float(out[:, 0, 0]), last - (count - 1) / 2)
    np.testing.assert_allclose(lse[:, 0], np.log(count), atol=1e-6)


@compiled_backends
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("head_dim", [64, *on_gpu(128, 256)])
def test_lengths_around_each_page_tile_and_block(backend, form, head_dim):
    lens = [edge + step for edge in (16, 64, 128, 192) for step in (-1, 0, 1)]
    make_prefill(form, lens, heads=(1, 1), head_dim=head_dim).check(backend)


@pytest.mark.gpu
@runs_mosaic
@pytest.mark.parametrize("head_dim", [64, 128])
def test_packed_prompt_has_the_bits_of_itself_alone(head_dim):
    problem = make_prefill("packed", [3, 67, 1, 300], head_dim=head_dim, spare=0)
    together = problem.check("mosaic")
    for request, rows in enumerate(map(slice, problem.offsets, problem.offsets[1:])):
        assert_same_bits(problem.only(request).run("mosaic"), rows_of(together, rows))


@compiled_backends
def test_identity_reversed_and_shuffled_pages_give_equal_bits(backend):
    problem = make_prefill("paged", [(100, 640), 320], page_size=64, spare_columns=0)
    want, live = problem.check(backend), np.arange(10) * 64 < problem.kv_lens[:, None]
    for pages in (np.arange(15), np.arange(15)[::-1]):
        table = problem.table.copy()
        table[live] = pages
        source = problem.table[live][np.argsort(pages)]
        keys, values = (Pool(pool.stored[source]) for pool in (problem.keys, problem.values))
        assert_same_bits(problem.replace(keys=keys, values=values, table=table).run(backend), want)


@compiled_backends
@pytest.mark.parametrize("window", [90, *on_gpu(None)])
@pytest.mark.parametrize("dtype", [BF16, *on_gpu(FP8)])
def test_chunks_and_then_decode_equal_one_long_prefill(backend, window, dtype):
    """Each step appends its own tokens to a cache that starts as NaN."""
    problem = make_prefill("paged", [404], heads=(6, 2), window=window)
    positions = np.arange(404)
    slots = pa.token_slots(problem.table, 0 * positions, positions, page_size=16)
    k, v = (
        x.tokens(problem.table[0], positions).astype(BF16) for x in (problem.keys, problem.values)
    )
    cache = pa.PagedKVCache.zeros(*problem.keys.stored.shape, dtype, per_token_scales=dtype == FP8)
    cache = jax.tree.map(lambda x: jnp.full_like(x, np.nan), cache)
    options, results = {"window": window, "return_lse": True, "backend": backend}, []
    for start, stop in [(0, 134), (134, 268), (268, 402), (402, 403), (403, 404)]:
        cache = pa.append_kv(cache, k[start:stop], v[start:stop], slots[start:stop])
        step = (problem.q[start:stop], cache, problem.table, [stop])
        if stop - start > 1:
            results.append(pa.paged_prefill(*step, [0, stop - start], **options))
        else:
            results.append(pa.paged_decode(*step, **options))
    cache = jax.device_get(cache)
    whole = problem.replace(keys=Pool(cache.k, cache.k_scale), values=Pool(cache.v, cache.v_scale))
    (out, lse), (want, want_lse) = (
        map(np.concatenate, zip(*results, strict=True)),
        whole.check(backend),
    )
    whole.assert_solved(out, lse)
    np.testing.assert_allclose(lse, want_lse, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(as_float(out), as_float(want), rtol=2**-7, atol=2**-7)


@compiled_backends
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kv_len", [300, 3000], ids=["whole", "split"])
def test_hugely_negative_scores_give_the_true_softmax(backend, dtype, kv_len):
    problem = make_prefill("paged", [(20, kv_len)], q=128.0, k=hugely_negative_keys, dtype=dtype)
    _, lse = problem.check(backend)
    assert (np.abs(lse + 262144) < 10).all()


@compiled_backends
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_logits_of_every_size_beside_each_other(backend, dtype):
    """One channel decides the scores, so they are exact. Each head has its own size."""

    def keys(rng, positions, shape):
        return np.eye(64)[0] * (positions * rng.integers(-8, 9, len(positions)))[:, None, None]

    sizes = 2.0 ** np.arange(-6, 15, 3)
    shape = {"heads": (7, 1), "q": sizes[:, None] * np.eye(64)[0], "k": keys, "dtype": dtype}
    problem = make_prefill("paged", [(40, 400)], **shape)
    for scale in (0.125, 4096.0):
        out, lse = problem.run(backend, scale=scale)
        for head in range(7):
            one = np.s_[:, head : head + 1]
            problem.replace(q=problem.q[one]).assert_solved(out[one], lse[one], scale=scale)
    assert lse.max() > 1e10


@compiled_backends
def test_huge_scores_under_a_cap(backend):
    problem = make_prefill(
        "dense", [(9, 100)], q=100.0, k=lambda rng, _, s: 100 * rng.normal(size=s)
    )
    _, lse = problem.check(backend, soft_cap=50.0)
    assert ((lse > 50) & (lse < 55)).all()


@compiled_backends
@pytest.mark.parametrize("scales", [None, "head"])
def test_scale_of_any_sign_and_size(backend, scales):
    problem = make_prefill("paged", [(30, 140)], scales=scales)
    problem.q[3] = 0
    for scale in (-0.3, 0.0, 1e-20, 0.2):
        problem.check(backend, scale=np.array(scale, np.float32))
    problem.check(backend, scale=0.0)


@compiled_backends
def test_sink_counts_once_among_many_splits_and_not_in_padding(backend):
    problem = make_prefill("paged", [(8, 9000), (1, 0)], q=0.0, window=8000)
    sinks = np.float32([np.log(8000), -np.inf, 0, 40])
    _, lse = problem.check(backend, sinks=sinks)
    np.testing.assert_allclose(lse[7, :2], np.log([16000, 8000]), atol=2e-6)
    np.testing.assert_array_equal(lse[8], sinks)


@compiled_backends
@pytest.mark.parametrize("scales", ["tensor", "token"])
def test_bf16_queries_outside_fp16_range_meet_fp8(backend, scales):
    problem = make_prefill("paged", [(40, 150)], scales=scales)
    for size in (1e20, 1e-20):
        sized = problem.replace(q=(as_float(problem.q) * size).astype(BF16))
        sized.check(backend, scale=np.array(0.125 / size, np.float32))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "scales"), [(BF16, "token"), (FP16, None), (BF16, None)])
def test_small_contributions_survive_a_strong_key(kernel, dtype, scales):
    """Keys of weight 2^-22 make up 3% of the output. So many queries leave most items unsplit."""

    def keys(rng, positions, shape):
        return (positions == 5)[:, None, None] * 22 * np.log(2) / 8

    def values(rng, positions, shape):
        return (positions != 5)[:, None, None] * rng.uniform(0.5, 1.5, shape)

    data = {"q": 1.0, "k": keys, "v": values, "dtype": dtype, "scales": scales}
    problem = make_prefill("paged", [(13000, 131072)], **data)
    out, _ = problem.check(kernel, most_tokens=8)
    assert (as_float(out) > 0.01).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "requests", "window"),
    [
        ("paged", [(4099, 131072), (5, 200003)], None),
        ("paged", [(4099, 131072)], 4096),
        ("packed", [3, 131075], None),
        ("dense", [(1, 131072), (1, 70001)], None),
    ],
    ids=str,
)
def test_sampled_rows_and_a_planted_key_at_128k(backend, form, requests, window):
    def keys(rng, positions, shape):
        k = rng.standard_normal(shape, np.float32)
        k[positions == 131000, 0] = 3
        return k

    problem = make_prefill(form, requests, heads=(4, 2), window=window, k=keys, page_size=64)
    problem.q[:, 0] = 1
    out, _ = problem.check(backend, most_tokens=16)
    request = int(form == "packed")
    planted = problem.values.tokens(problem.table[request], np.array([131000]))[0, 0]
    np.testing.assert_allclose(
        as_float(out[problem.offsets[request + 1] - 1, 0]), planted, atol=0.02
    )


@compiled_backends
def test_layer_is_read_in_place(backend):
    shape = {"scales": ("head", "token"), "heads": (2, 2)}
    problems = [make_prefill("paged", [(30, 140), 9], **shape, seed=seed) for seed in (0, 1)]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *(p.arguments["cache"] for p in problems))

    @jax.jit
    def prefill(layer):
        return problems[1].function(backend, layer=layer)(
            problems[1].arguments | {"cache": stacked}
        )

    problems[1].assert_solved(*jax.device_get(prefill(1)))
    for bad in (-1, 2):
        assert np.isnan(as_float(prefill(bad)[0][:39])).all()


@compiled_backends
def test_real_activations(backend):
    """SmolLM2's own q, k and v, one layer to a request."""
    q, k, v = map(np.concatenate, real_activations())
    data = {"q": q, "k": lambda *_: k, "v": lambda *_: v}
    _, lse = make_prefill("dense", [(8, 600)] * 3, heads=(9, 3), spare=0, **data).check(backend)
    assert np.abs(lse).max() > 10
