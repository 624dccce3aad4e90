"""Appending on every back end, against the float64 oracle and against XLA's bytes."""

import pytest

from tests.append.cases import CASES, GPU_CASES
from tests.append.problems import make_append
from tests.support.machine import beyond_mosaic, on_gpu


@pytest.mark.parametrize("name", [*CASES, *on_gpu(*GPU_CASES)])
def test_append_matches_oracle(backend, name):
    make_append(**(CASES | GPU_CASES)[name]).check(backend)


def test_what_mosaic_refuses_by_name_the_others_serve(backend):
    with beyond_mosaic(backend, "multiples of 8, not 6/20"):
        make_append(head_dim=6, value_dim=20, scales="token").check(backend)
