"""The inputs on which latent attention is known to go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.latent.cases import SCALE, latent
from tests.prefill.problems import make_prefill
from tests.support.machine import compiled_backends, mosaic_on_gpu, on_gpu
from tests.support.problems import BF16, INT32_MAX, as_float, assert_same_bits, make_problem, ramp

# In Mosaic, the first takes swap-AB and the second a wide CTA.
both_consumers = pytest.mark.parametrize("heads", [*on_gpu(12), 20])
both_dtypes = pytest.mark.parametrize("scales", [None, *on_gpu("token")])


def shape(heads, **problem):
    return {name: x for name, x in latent(heads, **problem).items() if name != "call"}


@both_consumers
@both_dtypes
def test_dead_memory_changes_no_bit(backend, heads, scales):
    """A dead row is a key as well as a value, so neither a mask nor a clearing is enough alone."""
    problem = shape(heads, lens=[205], window=100, q_len=2, scales=scales, page_size=16)
    clean = make_problem(**problem, poison=0.0).check(backend, scale=SCALE)
    for poison in (np.nan, np.inf):
        assert_same_bits(make_problem(**problem, poison=poison).decode(backend, scale=SCALE), clean)


@both_consumers
@both_dtypes
@mosaic_on_gpu
def test_missing_page_gives_nan_to_its_request_alone(backend, heads, scales):
    problem = make_problem([100, 70, 100], **shape(heads, scales=scales, spare_columns=0))
    want = problem.check(backend, scale=SCALE, num_splits=2)
    problem.table[0, 1] = -1
    problem.lens[2] = INT32_MAX
    got = problem.decode(backend, scale=SCALE, num_splits=2)
    assert_same_bits([x[1] for x in got], [x[1] for x in want])
    assert all(np.isnan(as_float(x[[0, 2]])).all() for x in got)


@compiled_backends
@pytest.mark.parametrize("heads", [12, 20])
def test_missing_page_gives_nan_in_prefill(backend, heads):
    problem = make_prefill("paged", [(3, 200), (9, 70)], **shape(heads))
    problem.table[0, 1] = -1
    out, lse = problem.run(backend, scale=SCALE)
    assert np.isnan(as_float(out[:3])).all()
    problem.only(1).assert_solved(out[3:], lse[3:], scale=SCALE)


@both_consumers
@both_dtypes
def test_one_worker_takes_pieces_of_no_tile_one_tile_and_many(backend, heads, scales):
    problem = make_problem([0, 64, 4 * 64 + 1, 0, 1], **shape(heads, scales=scales))
    problem.check(backend, scale=SCALE, plan={"num_workers": 1})


@compiled_backends
@pytest.mark.parametrize("heads", [12, 20])
def test_ramp_and_early_queries_that_see_nothing_in_the_last_split(backend, heads):
    out, lse = ramp([20], window=4, **shape(heads)).check(backend, scale=SCALE)
    np.testing.assert_array_equal(as_float(out), np.full((1, 1, heads, 512), 18.5))
    np.testing.assert_allclose(lse, np.log(4), rtol=1e-6)
    make_problem([260], q_len=8, **shape(heads)).check(backend, scale=SCALE, split_size=256)


@compiled_backends
@pytest.mark.parametrize("heads", [12, 20])
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_latents_outside_float16_range_survive_a_split(backend, heads, size):
    """A wide CTA keeps its partial results in float16, each half of a row in a unit of its own."""

    def rows(rng, positions, shape):
        return rng.standard_normal(shape) * np.repeat([size, 1, 1], [256, 256, 64])

    q = np.random.default_rng(0).standard_normal((heads, 576)) * (np.arange(576) >= 256)
    problem = make_problem([700], k=rows, q=q, **shape(heads))
    out, _ = problem.check(backend, scale=SCALE, num_splits=4)
    want, _ = problem.replace(q=problem.q.astype(np.float32)).decode("xla", scale=SCALE)
    for half in np.s_[:256, 256:]:
        got, wanted = as_float(out[..., half]), as_float(want[..., half])
        assert np.abs(got - wanted).max() < 2**-6 * np.abs(wanted).max()


@compiled_backends
@pytest.mark.parametrize("heads", [12, 20])
def test_bf16_queries_outside_fp16_range_meet_fp8(backend, heads):
    """The largest channel of a row is in its rotary part, which is staged last."""
    q = np.random.default_rng(0).standard_normal((heads, 576)) * np.repeat([1e6, 1e8], [512, 64])
    make_problem([200], q=q, **shape(heads, scales="token")).check(backend, scale=1e-9)


@compiled_backends
@pytest.mark.parametrize("heads", [12, 20])
@pytest.mark.parametrize("scale", [-SCALE, 0.0, 300.0])
def test_any_traced_scale(backend, heads, scale):
    problem = make_problem([200, 3], **shape(heads))
    out, lse = problem.decode(backend, scale=jnp.float32(scale))
    problem.assert_solved(out, lse, scale=scale)


@compiled_backends
@pytest.mark.parametrize("heads", [12, 128])
def test_split_size_gives_the_same_bits_in_any_batch(backend, heads):
    problem = make_problem([2600, 5, 300, 1100], **shape(heads))
    together = problem.decode(backend, scale=SCALE, split_size=128)
    for request in (0, 2, 3):
        alone = problem.only(request).decode(backend, scale=SCALE, split_size=128)
        assert_same_bits(alone, [x[request : request + 1] for x in together])


@compiled_backends
@pytest.mark.parametrize("scales", [None, "tensor", "token"])
def test_layer_is_read_in_place(backend, scales):
    problems = [make_problem([140, 9], seed=seed, **shape(20, scales=scales)) for seed in (0, 1)]
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *(p.cache for p in problems))

    @jax.jit
    def decode(layer):
        q, _, table, lens = problems[1].args
        return pa.paged_decode(q, stacked, table, lens, scale=SCALE, layer=layer, backend=backend)

    problems[1].assert_solved(np.asarray(decode(1)), None, scale=SCALE)
    assert np.isnan(as_float(decode(2))).all()


@pytest.mark.gpu
@pytest.mark.parametrize("scales", [None, "token"])
@pytest.mark.parametrize("heads", [16, 128])
def test_1000_repeats_give_equal_bits(kernel, heads, scales):
    problem = make_problem([0, 1, 65, 129, 449, 9000] * 4, **shape(heads, scales=scales))
    options = {"scale": SCALE, "return_lse": True, "backend": kernel}
    offsets = jnp.arange(len(problem.lens) + 1)

    def both(q, *batch):
        chunks = pa.paged_prefill(q[:, 0], *batch, offsets, **options)
        return pa.paged_decode(q, *batch, **options), chunks

    @jax.jit
    def differs(args, want):
        return sum(jax.tree.leaves(jax.tree.map(lambda x, y: (x != y).sum(), both(*args), want)))

    args = problem.args
    want = both(*args)
    assert not any(jax.device_get([differs(args, want) for _ in range(1000)]))


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("dtype", [BF16, jnp.float8_e4m3fn])
def test_pages_past_element_2_to_the_31(kernel, dtype):
    rng = np.random.default_rng(0)
    rows, pages = rng.normal(size=(1000, 576)), rng.permutation(16)

    @jax.jit(static_argnums=0, compiler_options={"xla_gpu_autotune_level": 0})
    def run(num_pages, q):
        scales = dtype != BF16
        cache = pa.LatentCache.zeros(
            num_pages, 64, 576, dtype, value_dim=512, per_token_scales=scales
        )
        table = (num_pages - 1 - pages)[None]
        slots = pa.token_slots(table, [0] * 1000, np.arange(1000), page_size=64)
        cache = pa.append_latent(cache, rows, slots)
        return pa.paged_decode(q, cache, table, [1000], scale=SCALE, backend=kernel)

    q = rng.normal(size=(1, 32, 576)).astype(BF16)
    near = run(16, q)
    assert np.abs(as_float(near)).mean() > 0.01
    assert_same_bits(run(80_000, q), near)
