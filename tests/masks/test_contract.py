"""Every back end against the float64 oracle, under ranges, two-sided windows and trees."""

import jax
import pytest

from tests.masks.cases import CASES, GPU_CASES
from tests.support.machine import leaving_to_gpu


@pytest.mark.parametrize("name", leaving_to_gpu(CASES))
def test_matches_oracle(backend, name):
    make, call = CASES[name]
    make().check(backend, variant=jax.jit, **call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_drawn_case_matches_oracle(kernel, name):
    make, call = GPU_CASES[name]
    make().check(kernel, variant=jax.jit, **call)
