"""Gradients against the float64 oracle, and that oracle against finite differences."""

import functools

import jax
import numpy as np
import pytest

import pallas_attn as pa
import reference
from reference.judge import assert_close
from tests.gradients.cases import BEYOND_MOSAIC, CASES, GPU_CASES
from tests.gradients.problems import make_backward
from tests.merge.test_contract import parts
from tests.support.machine import leaving_mosaic_to_gpu, mosaic_on_gpu, runs_mosaic
from tests.support.problems import BF16, FP32

pytestmark = pytest.mark.filterwarnings("ignore::pallas_attn.FallbackWarning")

_SLOW = CASES.keys() - {"both_sides", "capped", "packed_window"}


@leaving_mosaic_to_gpu(CASES, *_SLOW)
def test_matches_oracle(backend, name):
    problem, call = CASES[name]
    make_backward(**problem).check(backend, **call)


@pytest.mark.parametrize("name", BEYOND_MOSAIC)
def test_any_other_shape_matches_oracle(name):
    problem, call = BEYOND_MOSAIC[name]
    make_backward(**problem).check(None, **call)


@pytest.mark.gpu
@runs_mosaic
@pytest.mark.parametrize("name", GPU_CASES)
def test_drawn_case_matches_oracle(name):
    problem, call = GPU_CASES[name]
    make_backward(**problem).check("mosaic", **call)


@mosaic_on_gpu
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_merge_matches_oracle(backend, dtype):
    """Where every part is empty, the cotangents hold NaN too."""
    outs, lses = parts((3, 200, 64), dtype)
    rng = np.random.default_rng(1)
    d_out, d_lse = rng.standard_normal((200, 64)).astype(dtype), rng.standard_normal(200, FP32)
    oracle = functools.partial(reference.merge_gradients, outs, lses, d_out.copy(), d_lse.copy())
    d_out[0] = d_lse[0] = np.nan
    _, pull_back = jax.vjp(functools.partial(pa.merge_states, backend=backend), outs, lses)
    found = jax.device_get(pull_back((d_out, d_lse)))
    for arrays in zip(("outs", "lses"), found, oracle(), oracle(rounding=dtype), strict=True):
        assert_close(*arrays)
    assert not any(x[lses == -np.inf].astype(FP32).any() for x in found)


def assert_slopes(function, primals, cotangents, gradients):
    rng = np.random.default_rng(0)
    for i, gradient in enumerate(gradients):
        step = 1e-6 * rng.standard_normal(gradient.shape)
        above, below = (
            function(*primals[:i], primals[i] + x, *primals[i + 1 :]) for x in (step, -step)
        )
        pairs = zip(above, below, cotangents, strict=True)
        change = sum(((a - b) * cotangent).sum() for a, b, cotangent in pairs) / 2
        np.testing.assert_allclose((gradient * step).sum(), change, rtol=1e-6)


@pytest.mark.parametrize("soft_cap", [None, 1.5])
def test_the_oracle_of_attention_has_its_slopes(soft_cap):
    normal = np.random.default_rng(0).standard_normal
    q, k, v, sinks, d_out, d_lse = map(
        normal, [(5, 4, 8), (7, 2, 8), (7, 2, 3), 4, (5, 4, 3), (5, 4)]
    )
    visible = np.tri(5, 7, -1, bool)
    options = {"scale": 0.7, "soft_cap": soft_cap}

    def attend(q, k, v, sinks):
        return reference.attention(q, k, v, visible, sinks=sinks, **options)

    found = reference.attention_gradients(q, k, v, visible, d_out, d_lse, sinks=sinks, **options)
    assert_slopes(attend, (q, k, v, sinks), (d_out, d_lse), found)


def test_the_oracle_of_a_merge_has_its_slopes():
    arrays = [*map(np.random.default_rng(0).standard_normal, [(3, 5, 8), (3, 5), (5, 8), 5])]
    assert_slopes(
        reference.merge_states, arrays[:2], arrays[2:], reference.merge_gradients(*arrays)
    )
