"""How a backward pass can fail its user, apart from being inexact."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import backends
from tests.decode.cases import sinks
from tests.gradients.problems import make_backward
from tests.support.call_shapes import spec
from tests.support.machine import ON_GPU, compiled_backends, lower_for_hopper, needs_mosaic
from tests.support.problems import BF16, FP8, FP32, INT8, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore::pallas_attn.FallbackWarning")


def gradients(q, k, v, **options):
    """Of the output's sum."""

    def loss(*primals):
        return pa.prefill(*primals, **options).astype(FP32).sum()

    return jax.grad(loss, (0, 1, 2), allow_int=True)(q, k, v)


@compiled_backends
def test_a_ramp_has_the_gradients_that_arithmetic_gives(backend):
    """With q = 0, query i gives each of its keys a weight of 1 / (i + 1)."""
    q = np.zeros((1, 4, 2, 64), BF16)
    k, v = (np.broadcast_to(np.arange(4)[:, None, None], (1, 4, 1, 64)).astype(BF16),) * 2
    dq, dk, dv = (np.float32(x) for x in gradients(q, k, v, scale=1 / 64, backend=backend))
    np.testing.assert_allclose(dq[0, :, 1, 5], [0, 1 / 4, 2 / 3, 5 / 4], rtol=2**-7)  # Variances.
    np.testing.assert_array_equal(dk, 0)
    np.testing.assert_allclose(dv[0, :, 0, 5], [25 / 6, 13 / 6, 7 / 6, 1 / 2], rtol=2**-7)


@compiled_backends
@pytest.mark.parametrize("form", ["dense", "packed"])
def test_what_is_dead_changes_no_bit(backend, form):
    def run(poison):
        problem = make_backward(form, [(70, 50), (0, 9), (9, 300)], window=100, poison=poison)
        return problem.run(backend, sinks=sinks(4))

    assert_same_bits(run(np.inf), run(0))


@compiled_backends
def test_nan_in_one_request_reaches_no_other(backend):
    problem = make_backward("packed", [30, 40, 50], spare=0)
    run = jax.jit(problem.function(backend))
    arrays, cotangents = problem.arguments
    _, clean = run(arrays, cotangents)
    spoiled = {name: arrays[name].at[30:70].set(np.nan) for name in "qkv"}
    _, found = run(arrays | spoiled, cotangents)
    for name in "qkv":
        assert_same_bits(*(np.delete(x[name], np.s_[30:70], 0) for x in (found, clean)))
        assert np.isnan(np.float32(found[name][30:70])).all()


@compiled_backends
def test_bad_lengths_give_nan_as_they_do_forwards(backend):
    x = np.ones((2, 20, 1, 64), BF16)
    dq, _, dv = map(np.float32, gradients(x, x, x, kv_lens=[21, 20], backend=backend))
    assert np.isnan(dq[0]).all()
    assert np.isfinite([dq[1], dv[1]]).all()
    for found in gradients(*[x[0]] * 3, cu_q_lens=[0, 15, 10], backend=backend):
        assert np.isnan(np.float32(found)).all()


@compiled_backends
def test_large_logits_give_right_gradients(backend):
    make_backward("dense", [300], heads=(8, 2)).check(backend, scale=2.0)
    make_backward("dense", [300], heads=(8, 2)).check(backend, scale=500.0, soft_cap=50.0)


@pytest.mark.parametrize(("tokens", "keys"), [(0, 5), (5, 0)])
def test_arrays_with_no_tokens_have_zero_gradients(tokens, keys):
    q, k = (np.ones((2, n, 2, 64), FP32) for n in (tokens, keys))
    for found, like in zip(gradients(q, k, k), (q, k, k), strict=True):
        np.testing.assert_array_equal(found, 0 * like, strict=True)


@pytest.mark.parametrize("dtype", [FP8, INT8])
def test_quantised_keys_give_the_queries_their_gradient(dtype):
    rng = np.random.default_rng(0)
    q, k = rng.standard_normal((1, 9, 2, 64), FP32), rng.integers(-3, 4, (1, 9, 1, 64))
    dq, want = (gradients(q, k.astype(x), k.astype(x), backend="xla")[0] for x in (dtype, FP32))
    np.testing.assert_allclose(dq, want, atol=1e-4)


@compiled_backends
@pytest.mark.parametrize("options", [{}, {"invariant": True, "soft_cap": 30.0}], ids=str)
def test_the_forward_pass_keeps_its_bits(backend, options):
    """Only under `grad` does the kernel store the LSE."""
    x = (
        np.random.default_rng(0)
        .standard_normal((3, 1, 2500 if ON_GPU else 40, 2, 128))
        .astype(BF16)
    )
    attend = functools.partial(pa.prefill, backend=backend, **options)
    assert_same_bits(jax.jit(lambda *x: jax.vjp(attend, *x)[0])(*x), attend(*x))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_gradients_have_the_same_bits_every_time(backend, head_dim):
    problem = make_backward("packed", [1500, 1, 700, 129], heads=(16, 2), head_dim=head_dim)
    run = functools.partial(jax.jit(problem.function(backend, sinks(16))), *problem.arguments)
    first = run()
    same = jax.jit(
        lambda x, y: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, x, y))).all()
    )
    assert all(same(run(), first) for _ in range(300 if backend == "mosaic" else 3))


@compiled_backends
def test_temporary_memory_is_linear_in_the_length(backend):
    def temporary_bytes(tokens):
        dtype = BF16 if ON_GPU else FP32  # XLA's CPU back end may widen a 16-bit array to gather.
        q, k = (spec((tokens, heads, 128), dtype) for heads in (8, 2))
        program = jax.jit(lambda q, k, x: gradients(q, k, k, cu_q_lens=x, backend=backend))
        lowered = program.lower(q, k, spec((tokens // 2048 + 1,), jnp.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**18) <= 17 * temporary_bytes(2**14) < 17 * 2**28


def test_a_learned_scale_is_refused_and_not_given_zero():
    x = np.ones((1, 3, 1, 64), FP32)
    with pytest.raises(NotImplementedError, match="a fixed scale, and q times the learned one"):
        jax.grad(lambda scale: pa.prefill(x, x, x, scale=scale, backend="xla").sum())(0.5)


def test_a_second_derivative_is_refused():
    x = np.ones((1, 3, 1, 64), FP32)
    with pytest.raises(NotImplementedError, match="dot_product_attention"):
        jax.grad(lambda q: gradients(q, x, x, backend="xla")[0].sum())(x)


@needs_mosaic
@pytest.mark.parametrize(
    ("head_dim", "backend", "says"),
    [(512, None, "at most 256, not 512"), (128, None, None), (128, "xla", None)],
)
def test_a_gpu_warns_only_of_a_backward_pass_that_falls_back(head_dim, backend, says, monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    x = spec((1, 72, 1, head_dim), BF16)
    with warnings.catch_warnings(record=True, action="always") as caught:
        lower_for_hopper(functools.partial(gradients, backend=backend), x, x, x)
    messages = [str(x.message) for x in caught if x.category is pa.FallbackWarning]
    assert [says in x for x in messages] == [True] * bool(says)
