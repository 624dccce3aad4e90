"""Every back end, jitted and not, against the float64 oracle."""

import chex
import jax
import pytest
from absl.testing import parameterized

from tests.decode.cases import BEYOND_MOSAIC, CASES, GPU_BEYOND_MOSAIC, GPU_CASES
from tests.support.machine import BACKENDS, beyond_mosaic, leaving_to_gpu
from tests.support.problems import make_problem

_SLOW = "heads_first_group_5", "pages_of_784", "fp8_per_tensor", "fp8_per_head"
_SLOW += "fp16_group_6", "hint_too_low", "fp8_unscaled", "fp8_small_pages", "group_71"
_SLOW += "hnd_group_3", "max_splits", "cap_far_above_the_logits", "many_pieces", "e5m2", "int8"


@pytest.mark.parametrize("name", leaving_to_gpu(CASES, *_SLOW))
def test_matches_oracle(backend, name):
    problem, call = CASES[name]
    make_problem(**problem).check(backend, variant=jax.jit, **call)


class WithoutJit(chex.TestCase):
    """A call is jitted inside, so a few cases show that nothing outside needs a trace."""

    @chex.variants(without_jit=True)
    @parameterized.product(backend=BACKENDS, name=["window_planned", "fp8_small_pages"])
    def test_matches_oracle(self, backend, name):
        problem, call = CASES[name]
        make_problem(**problem).check(backend, variant=self.variant, **call)


@pytest.mark.parametrize("name", BEYOND_MOSAIC)
def test_what_mosaic_refuses_by_name_the_others_serve(backend, name):
    (problem, call), reason = BEYOND_MOSAIC[name]
    with beyond_mosaic(backend, reason):
        make_problem(**problem).check(backend, variant=jax.jit, **call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_drawn_case_matches_oracle(kernel, name):
    problem, call = GPU_CASES[name]
    make_problem(**problem).check(kernel, **call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_BEYOND_MOSAIC)
def test_triton_matches_oracle_beyond_mosaic(triton, name):
    problem, call = GPU_BEYOND_MOSAIC[name]
    make_problem(**problem).check(triton, **call)
