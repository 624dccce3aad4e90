"""Every back end against the float64 oracle, on dense, packed and paged batches."""

import jax
import pytest

from tests.prefill.cases import BEYOND_MOSAIC, CASES, GPU_BEYOND_MOSAIC, GPU_CASES
from tests.prefill.problems import make_prefill
from tests.support.machine import beyond_mosaic, leaving_to_gpu

_SLOW = "dense", "fp8_per_head", "fp8_one_consumer", "packed", "packed_fp8", "paged_mixed"
_SLOW += "paged_capped", "vectorized", "short_window"


@pytest.mark.parametrize("name", leaving_to_gpu(CASES, *_SLOW))
def test_matches_oracle(backend, name):
    problem, call = CASES[name]
    make_prefill(**problem).check(backend, variant=jax.jit, **call)


@pytest.mark.parametrize("name", BEYOND_MOSAIC)
def test_what_mosaic_refuses_by_name_the_others_serve(backend, name):
    (problem, call), reason = BEYOND_MOSAIC[name]
    with beyond_mosaic(backend, reason):
        make_prefill(**problem).check(backend, **call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_drawn_case_matches_oracle(kernel, name):
    problem, call = GPU_CASES[name]
    make_prefill(**problem).check(kernel, most_tokens=250, **call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_BEYOND_MOSAIC)
def test_triton_matches_oracle_beyond_mosaic(triton, name):
    problem, call = GPU_BEYOND_MOSAIC[name]
    make_prefill(**problem).check(triton, **call)
