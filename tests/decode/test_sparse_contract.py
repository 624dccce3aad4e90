"""Sparse decode on every back end against the float64 oracle."""

import jax
import pytest

from tests.decode.sparse_cases import BEYOND_MOSAIC, CASES, GPU_CASES
from tests.decode.sparse_problems import make_sparse
from tests.support.machine import beyond_mosaic, leaving_mosaic_to_gpu


@leaving_mosaic_to_gpu(CASES, "fp8_per_head")
def test_matches_oracle(backend, name):
    problem, call = CASES[name]
    make_sparse(**problem).check(backend, variant=jax.jit, **call)


@pytest.mark.parametrize("name", BEYOND_MOSAIC)
def test_what_mosaic_refuses_by_name_the_others_serve(backend, name):
    (problem, call), reason = BEYOND_MOSAIC[name]
    with beyond_mosaic(backend, reason):
        make_sparse(**problem).check(backend, **call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_drawn_case_matches_oracle(kernel, name):
    problem, call = GPU_CASES[name]
    make_sparse(**problem).check(kernel, **call)
