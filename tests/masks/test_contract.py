"""Every back end against the float64 oracle, under ranges, two-sided windows and trees."""

import jax
import pytest

from tests.masks.cases import CASES, GPU_CASES
from tests.support.machine import leaving_mosaic_to_gpu

_SLOW = "prefill_dense_wild", "prefill_packed_chunks", "prefill_both_sides", "decode_chunks"
_SLOW += "tree_planned", "prefill_one_head"


@leaving_mosaic_to_gpu(CASES, *_SLOW)
def test_matches_oracle(backend, name):
    make, call = CASES[name]
    make().check(backend, variant=jax.jit, **call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
def test_drawn_case_matches_oracle(kernel, name):
    make, call = GPU_CASES[name]
    make().check(kernel, variant=jax.jit, **call)
