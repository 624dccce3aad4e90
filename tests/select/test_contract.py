"""`select_tokens` on every back end against the float64 oracle."""

import pytest

from tests.select.cases import BEYOND_MOSAIC, CASES, GPU_CASES
from tests.select.problems import make_selecting
from tests.support.machine import beyond_mosaic, on_gpu


@pytest.mark.parametrize("name", [*CASES, *on_gpu(*GPU_CASES)])
def test_matches_oracle(backend, name):
    make_selecting(**(CASES | GPU_CASES)[name]).check(backend)


@pytest.mark.parametrize("name", BEYOND_MOSAIC)
def test_what_mosaic_refuses_by_name_the_others_serve(backend, name):
    problem, reason = BEYOND_MOSAIC[name]
    with beyond_mosaic(backend, reason):
        make_selecting(**problem).check(backend)
