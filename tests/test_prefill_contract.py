"""Every back end against the float64 oracle, on dense, packed and paged batches."""

import jax
import pytest

from tests.prefill_cases import CASES, GPU_CASES, XLA_ONLY_CASES
from tests.prefill_problems import make_prefill


@pytest.mark.parametrize("name", CASES)
def test_matches_oracle(backend, name):
    problem, call = CASES[name]
    make_prefill(**problem).check(backend, variant=jax.jit, **call)


@pytest.mark.parametrize("name", XLA_ONLY_CASES)
def test_xla_serves_what_mosaic_refuses_by_name(name):
    (problem, call), reason = XLA_ONLY_CASES[name]
    make_prefill(**problem).check("xla", **call)
    with pytest.raises(NotImplementedError, match=reason):
        make_prefill(**problem).run("mosaic", **call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_drawn_case_matches_oracle(name):
    problem, call = GPU_CASES[name]
    make_prefill(**problem).check("mosaic", most_tokens=250, **call)
