"""KDA on every back end against the float64 oracle."""

import jax
import pytest

from tests.kda.cases import DECODE, FLOAT32_PREFILL, GPU_DECODE, GPU_PREFILL, PREFILL
from tests.kda.problems import make_decode, make_prompts
from tests.support.machine import beyond_mosaic, leaving_to_gpu, mosaic_kernel_on_gpu, on_gpu
from tests.support.problems import FP16, FP32, assert_same_bits


@pytest.mark.parametrize("name", DECODE)
def test_decode_matches_oracle(backend, name):
    make_decode(**DECODE[name]).check(backend, variant=jax.jit)


@pytest.mark.parametrize(
    "name", ["unnormalised_float32", "padded_drafts_in_kv", *on_gpu("kimi_linear")]
)
def test_split_matches_oracle_and_in_the_kernel_has_the_bits_of_packed(backend, name):
    problem = make_decode(**DECODE[name])
    split = problem.check(backend, packed=False)
    if backend != "xla":  # On a GPU, XLA fuses the two forms differently.
        assert_same_bits(split, problem.run(backend))


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_DECODE)
def test_drawn_decode_matches_oracle_packed_and_split(kernel, name):
    problem = make_decode(**GPU_DECODE[name])
    assert_same_bits(problem.run(kernel, packed=False), problem.check(kernel))


@pytest.mark.parametrize(
    "name", leaving_to_gpu(PREFILL, "forks_in_float16", "kimi_linear", *GPU_PREFILL)
)
def test_prefill_matches_oracle(backend, name):
    make_prompts(**(PREFILL | GPU_PREFILL)[name]).check(backend, variant=jax.jit)


@pytest.mark.parametrize("name", FLOAT32_PREFILL)
def test_float32_prefill_matches_oracle_in_float32(name):
    problem = make_prompts(**FLOAT32_PREFILL[name], dtype=FP32)
    problem.assert_solved(*problem.run(None, packed=False, variant=jax.jit))


@pytest.mark.parametrize("per_head", [True, *on_gpu(False)])
@mosaic_kernel_on_gpu
def test_split_prefill_has_the_bits_of_packed(kernel, per_head):
    problem = make_prompts([5, 1], heads=(2, 2), per_head=per_head)
    assert_same_bits(problem.run(kernel, packed=False), problem.run(kernel))


def test_output_takes_the_dtype_of_v(backend):
    problem = make_decode([3], heads=(1, 1))
    problem.replace(q=problem.q.astype(FP32), k=problem.k.astype(FP16)).check(backend, packed=False)


@pytest.mark.parametrize("layout", ["vk", "kv"])
def test_what_mosaic_refuses_by_name_the_others_serve(backend, layout):
    with beyond_mosaic(backend, "K and V of 64, 128 or 256, not 96 and 5"):
        make_decode([1, 0], dims=(96, 5), layout=layout).check(backend)


@pytest.mark.parametrize("layout", ["vk", *on_gpu("kv")])
def test_prefill_of_olmos_heads_is_beyond_mosaic(backend, layout):
    with beyond_mosaic(backend, "K of 64 or 128 and V of 64, 128 or 256, not 96 and 192"):
        make_prompts([70], heads=(1, 1), dims=(96, 192), per_head=True, layout=layout).check(
            backend
        )


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"dtype": FP32}, "all in bfloat16 or all in float16"),
        ({"l2norm": False}, "l2norm=True"),
        ({"dims": (256, 64)}, "not 256 and 64"),
    ],
)
def test_kernels_refuse_a_prefill_by_name(kernel, keywords, reason):
    with pytest.raises(NotImplementedError, match=reason):
        make_prompts([4], **keywords).run(kernel)
