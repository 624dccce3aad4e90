"""Every back end, jitted and not, against the float64 oracle."""

import chex
import pytest
from absl.testing import parameterized

from tests.decode_cases import CASES, GPU_CASES, XLA_ONLY_CASES
from tests.machine import BACKENDS
from tests.problems import make_problem

ALL_CASES = CASES | {name: case for name, (case, _) in XLA_ONLY_CASES.items()}


class DecodeContract(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.named_parameters(
        (f"{backend}_{name}", backend, *case)
        for backend in BACKENDS
        for name, case in (ALL_CASES if backend == "xla" else CASES).items()
    )
    def test_matches_oracle(self, backend, problem, call):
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
