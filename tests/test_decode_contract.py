"""Every back end, jitted and not, against the float64 oracle."""

import chex
import jax
import pytest
from absl.testing import parameterized

from tests.decode_cases import CASES, GPU_CASES, XLA_ONLY_CASES
from tests.machine import BACKENDS
from tests.problems import make_problem

ALL_CASES = CASES | {name: case for name, (case, _) in XLA_ONLY_CASES.items()}


@pytest.mark.parametrize(
    ("backend", "name"),
    [(b, name) for b in BACKENDS for name in (ALL_CASES if b == "xla" else CASES)],
)
def test_matches_oracle(backend, name):
    problem, call = ALL_CASES[name]
    make_problem(**problem).check(backend, variant=jax.jit, **call)


class WithoutJit(chex.TestCase):
    """A call is jitted inside, so a few cases show that nothing outside needs a trace."""

    @chex.variants(without_jit=True)
    @parameterized.product(backend=BACKENDS, name=["window_planned", "fp8_small_pages"])
    def test_matches_oracle(self, backend, name):
        problem, call = CASES[name]
        make_problem(**problem).check(backend, variant=self.variant, **call)


@pytest.mark.parametrize("name", XLA_ONLY_CASES)
def test_mosaic_refuses_by_name(name):
    (problem, call), reason = XLA_ONLY_CASES[name]
    with pytest.raises(NotImplementedError, match=reason):
        make_problem(**problem).decode("mosaic", **call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_drawn_case_matches_oracle(name):
    problem, call = GPU_CASES[name]
    make_problem(**problem).check("mosaic", **call)
