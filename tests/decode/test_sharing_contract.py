"""Every back end, on a plan that finds shared prefixes, against the float64 oracle."""

import jax
import pytest

from tests.decode.sharing_cases import BEYOND_MOSAIC, CASES, GPU_CASES, make_shared
from tests.support.machine import (
    beyond_mosaic,
    leaving_mosaic_to_gpu,
    leaving_to_gpu,
    mosaic_kernel_on_gpu,
)

pytestmark = pytest.mark.usefixtures("eager_sharing")


def check(backend, problem, call):
    if problem.get("layout") == "latent":
        call = call | {"scale": 0.05}
    make_shared(**problem).check(backend, variant=jax.jit, **call)


_EVERYWHERE = "two_consumers", "latent"


@leaving_mosaic_to_gpu(_EVERYWHERE, "latent")
def test_matches_oracle(backend, name):
    check(backend, *CASES[name])


@mosaic_kernel_on_gpu
@pytest.mark.parametrize("name", [name for name in CASES if name not in _EVERYWHERE])
def test_other_case_matches_oracle(kernel, name):
    check(kernel, *CASES[name])


@pytest.mark.parametrize("name", leaving_to_gpu(BEYOND_MOSAIC, "float32"))
def test_what_mosaic_refuses_triton_serves(kernel, name):
    with beyond_mosaic(kernel, "it needs"):
        check(kernel, *BEYOND_MOSAIC[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_drawn_case_matches_oracle(kernel, name):
    check(kernel, *GPU_CASES[name])
