"""A `split_size` that serves one request serves any batch, with the same bits."""

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.ops.decode import splitting
from tests.decode.sparse_problems import make_sparse
from tests.support.machine import mosaic_kernel_on_gpu, on_gpu
from tests.support.problems import assert_same_bits, make_problem

_PARTIAL_BYTES = 4 * 66 * 4


@mosaic_kernel_on_gpu
def test_decode_in_rounds_of_two(kernel, monkeypatch):
    problem = make_problem([70, 0, 128], page_size=64, spare_columns=0)
    want = problem.check(kernel, split_size=64)
    monkeypatch.setattr(splitting, "_MAX_SCRATCH_BYTES", 2 * 2 * _PARTIAL_BYTES)
    assert "dynamic_update_slice" in traced(problem, kernel)
    assert_same_bits(problem.decode(kernel, split_size=64), want)


def traced(problem, kernel):
    return problem.decode(
        kernel, split_size=64, variant=lambda step: lambda *x: str(jax.make_jaxpr(step)(*x))
    )


@pytest.mark.parametrize("request_ids", [[1, 0, 1], *on_gpu(None)])
@mosaic_kernel_on_gpu
def test_sparse_decode_in_rounds_of_two(kernel, monkeypatch, request_ids):
    problem = make_sparse([100, 90, 80], 70, request_ids=request_ids)
    want = problem.check(kernel, split_size=64)
    monkeypatch.setattr(splitting, "_MAX_SCRATCH_BYTES", 2 * 2 * _PARTIAL_BYTES)
    assert_same_bits(problem.check(kernel, split_size=64), want)


@pytest.mark.gpu
def test_512_requests_on_a_table_of_262144_tokens(kernel):
    few = make_problem([9000, 0, 300, 4097], heads=(24, 4), head_dim=256, page_size=64)
    want = few.check(kernel, split_size=2048)
    many = few.only(*list(range(4)) * 128)
    table = np.pad(many.table, [(0, 0), (0, 4096 - many.table.shape[1])], constant_values=-1)
    args = many.replace(table=table).args

    def decode(*args):
        return pa.paged_decode(*args, split_size=2048, return_lse=True, backend=kernel)

    compiled = jax.jit(decode).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30
    assert_same_bits(compiled(*args), [np.concatenate([x] * 128) for x in want])
