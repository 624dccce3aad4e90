"""Every kernel lowers for sm_90 with no GPU. That finds layout conflicts and oversized buffers."""

import functools

import jax
import pytest

import pallas_attn as pa
from tests.append import cases as append_cases
from tests.append.problems import make_append
from tests.conv import cases as conv_cases
from tests.conv.problems import make_conv
from tests.decode import sharing_cases, sparse_cases
from tests.decode.cases import CASES
from tests.decode.sparse_problems import make_sparse
from tests.gradients import cases as gradient_cases
from tests.gradients.problems import make_backward
from tests.kda import cases as kda_cases
from tests.kda.problems import make_decode, make_prompts
from tests.latent import cases as latent_cases
from tests.masks import cases as mask_cases
from tests.prefill import cases as prefill_cases
from tests.prefill.problems import make_prefill
from tests.select import cases as select_cases
from tests.select.problems import make_selecting
from tests.support import call_shapes
from tests.support.machine import lower_for_hopper, needs_mosaic
from tests.support.problems import BF16, FP32, make_problem

pytestmark = needs_mosaic


DECODE = CASES | latent_cases.DECODE
SPARSE = sparse_cases.CASES | latent_cases.SPARSE
PREFILL = prefill_cases.CASES | latent_cases.PREFILL


def _lowering(step):
    return functools.partial(lower_for_hopper, step)


@pytest.mark.parametrize("name", DECODE)
def test_decode_lowers(name):
    problem, call = DECODE[name]
    assert "@mosaic_gpu" in make_problem(**problem).decode(None, variant=_lowering, **call)


def test_shared_prefixes_and_their_planner_lower():
    problem, call = sharing_cases.CASES["window_ends_inside_the_prefix"]
    text = sharing_cases.make_shared(**problem).decode(None, variant=_lowering, **call)
    assert text.count("@mosaic_gpu") == 7 + 2


@pytest.mark.parametrize("name", PREFILL)
def test_prefill_lowers(name):
    problem, call = PREFILL[name]
    problem = make_prefill(**problem)
    assert "@mosaic_gpu" in lower_for_hopper(problem.function(None, **call), problem.arguments)


@pytest.mark.parametrize("name", ["packed_window", "capped"])
def test_backward_pass_lowers(name):
    problem, call = gradient_cases.CASES[name]
    problem = make_backward(**problem)
    assert "prefill_dkv" in lower_for_hopper(problem.function(None, **call), *problem.arguments)


@pytest.mark.parametrize("name", ["prefill_islands", "tree_across_tiles"])
def test_masks_lower(name):
    make, call = mask_cases.CASES[name]
    problem = make()
    if "prefill" in name:
        text = lower_for_hopper(problem.function(None, **call), problem.arguments)
    else:
        text = problem.decode(None, variant=_lowering, **call)
    assert "@mosaic_gpu" in text


def test_masks_lower_with_a_program_for_each_size_of_tile():
    function, args = call_shapes.masked(call_shapes.prefill(4096, (32, 4), 64))
    assert "@mosaic_gpu" in lower_for_hopper(function, *args)


@pytest.mark.parametrize("name", select_cases.CASES)
def test_select_lowers(name):
    problem = make_selecting(**select_cases.CASES[name])
    assert lower_for_hopper(problem.function(None), *problem.args).count("@mosaic_gpu") == 2


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_decode_lowers(name):
    problem, call = SPARSE[name]
    problem = make_sparse(**problem)
    assert "@mosaic_gpu" in lower_for_hopper(problem.function("mosaic", **call), *problem.args)


@pytest.mark.parametrize("name", kda_cases.DECODE)
def test_kda_decode_lowers(name):
    assert "@mosaic_gpu" in lower_for_hopper(*make_decode(**kda_cases.DECODE[name]).call(None))


@pytest.mark.parametrize("name", kda_cases.PREFILL)
def test_kda_prefill_lowers(name):
    text = lower_for_hopper(*make_prompts(**kda_cases.PREFILL[name]).call(None))
    assert text.count("@mosaic_gpu") == 3


@pytest.mark.parametrize("name", conv_cases.CASES)
def test_conv_lowers(name):
    assert "@mosaic_gpu" in lower_for_hopper(*make_conv(**conv_cases.CASES[name]).call(None))


@pytest.mark.parametrize("name", append_cases.CASES)
def test_append_lowers(name):
    problem = make_append(**append_cases.CASES[name])
    text = lower_for_hopper(problem.step, problem.cache, problem.tokens, problem.slots)
    assert text.count("@mosaic_gpu") == 1


@pytest.mark.parametrize("shape", [(40, 7, 64), (2, 4100, 128), (3, 8192, 32, 256)])
def test_merge_lowers(shape):
    parts = jax.ShapeDtypeStruct(shape, BF16), jax.ShapeDtypeStruct(shape[:-1], FP32)
    assert "@mosaic_gpu" in lower_for_hopper(pa.merge_states, *parts)


def test_layers_share_one_lowering():
    def layers(q, *rest):
        for _ in range(32):
            q = pa.paged_decode(q, *rest)
        return q

    assert lower_for_hopper(layers, *make_problem([2000]).args).count("@mosaic_gpu") == 2
