"""The convolution on every back end against the float64 oracle."""

import pytest

from tests.conv.cases import CASES, GPU_CASES
from tests.conv.problems import make_conv
from tests.support.machine import beyond_mosaic, on_gpu


@pytest.mark.parametrize("name", [*CASES, *on_gpu(*GPU_CASES)])
def test_conv_matches_oracle(backend, name):
    make_conv(**(CASES | GPU_CASES)[name]).check(backend)


def test_what_mosaic_refuses_by_name_the_others_serve(backend):
    with beyond_mosaic(backend, "a multiple of 128 channels, not 517"):
        make_conv(lens=[2, 5], channels=517).check(backend)
