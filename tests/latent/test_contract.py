"""Every back end against the float64 oracle, on latent caches and heads of 192/128 and 512."""

import jax
import pytest

from tests.decode.sparse_problems import make_sparse
from tests.latent.cases import (
    BEYOND_MOSAIC,
    DECODE,
    GPU_DECODE,
    GPU_PREFILL,
    GPU_SPARSE,
    PREFILL,
    SPARSE,
)
from tests.prefill.problems import make_prefill
from tests.support.machine import beyond_mosaic, leaving_to_gpu, on_gpu
from tests.support.problems import make_problem

_SLOW = "heads_of_512_fp8", "latent_of_256", "no_rotary_part", "16_heads_fp8", "keys_of_192"
_SLOW += "96_heads_fp8", "many_pieces"


@pytest.mark.parametrize("name", leaving_to_gpu(DECODE, *_SLOW, *GPU_DECODE))
def test_decode_matches_oracle(backend, name):
    problem, call = (DECODE | GPU_DECODE)[name]
    make_problem(**problem).check(backend, variant=jax.jit, **call)


_SLOW_PREFILL = "heads_of_512", "keys_of_192", "latent_of_256", "split_fp8"


@pytest.mark.parametrize("name", leaving_to_gpu(PREFILL, *_SLOW_PREFILL, *GPU_PREFILL))
def test_prefill_matches_oracle(backend, name):
    problem, call = (PREFILL | GPU_PREFILL)[name]
    make_prefill(**problem).check(backend, most_tokens=20, variant=jax.jit, **call)


@pytest.mark.parametrize("name", BEYOND_MOSAIC)
def test_what_mosaic_refuses_by_name_the_others_serve(backend, name):
    (problem, call), reason = BEYOND_MOSAIC[name]
    with beyond_mosaic(backend, reason):
        make_problem(**problem).check(backend, **call)


@pytest.mark.parametrize("name", [*SPARSE, *on_gpu(*GPU_SPARSE)])
def test_sparse_decode_matches_oracle(backend, name):
    problem, call = (SPARSE | GPU_SPARSE)[name]
    make_sparse(**problem).check(backend, **call)
