"""The ways in which chunked prefill goes silently wrong, each with its right value."""

import functools

import numpy as np
import pytest

from tests.kda.problems import blank, make_prompts
from tests.support.call_shapes import variant
from tests.support.machine import ON_GPU, mosaic_kernel_on_gpu, mosaic_on_gpu, on_gpu
from tests.support.problems import BF16, FP16, FP32, as_float, assert_same_bits


@pytest.fixture(params=[False, True], ids=["KDA", "Gated DeltaNet"])
def prompts(request, backend):
    """Makes problems of one shape, which share a compilation. XLA's are float32."""
    dtype = FP32 if backend == "xla" else BF16
    keywords = {"heads": (1, 1), "fresh": [0, 0, 0], "per_head": request.param, "dtype": dtype}
    return functools.partial(make_prompts, [33, 1, 65], **keywords)


@pytest.mark.parametrize("a", [5, 3e38, *on_gpu(-20, 0, 1e4)])
def test_gates_of_any_strength(prompts, backend, a):
    """At g = -5, exp(-cumsum(g)) overflows after 18 tokens."""
    problem = prompts()
    problem.a[...], problem.gate.dt_bias[...], problem.gate.A_log[...] = a, 0, 3 * (a > 5)
    with np.errstate(over="ignore"):
        problem.check(backend)


def test_slow_decays_after_a_huge_one(prompts, backend):
    """Differences of cumulative sums would lose them."""
    problem = prompts()
    problem.a[::9] = 1e6
    problem.check(backend)


@pytest.mark.parametrize(
    "gates", [(-100, 2.2), *on_gpu((-100, 20), (0, 2.2), (10, 2.2), (1e4, 2.2))], ids=str
)
def test_equal_keys(prompts, backend, gates):
    """With no decay and a beta of 0.9, inverting by a series is wrong by 1e9.

    A head repeats the same few roundings, so a fair mean takes many heads.
    """
    problem = prompts(heads=(16, 16) if ON_GPU else (1, 1))
    problem.k[...], (problem.a[...], problem.b[...]) = problem.k[0], gates
    problem.check(backend)


def test_zero_queries_and_keys(prompts, backend):
    problem = prompts()
    problem.q[::2] = problem.k[::3] = 0
    problem.check(backend)


def test_a_chunks_spare_rows_do_not_decay(prompts, backend):
    """The decay is 0.9 and beta 0. The kernels round each log-decay to float16's 11 bits."""
    problem = blank(prompts(), dt_bias=np.log(1 / 9), b=-1e4, k=1, v=1, pool=1)
    logs = np.log(problem.run(backend)[1][problem.slots]).reshape(3, -1)
    want = np.log(0.9) * np.array([[33], [1], [65]])
    np.testing.assert_allclose(logs / want, 1, rtol=1e-5 if backend == "xla" else 2**-11)


@pytest.mark.parametrize("per_head", [True, *on_gpu(False)])
@mosaic_kernel_on_gpu
def test_float16_keys_of_any_length(kernel, per_head):
    """Neither a key nor what normalises it may meet the state in float16."""
    problem = make_prompts([40], heads=(1, 1), per_head=per_head, dtype=FP16)
    lengths = np.resize(np.float16([8192, 1, 2**-13]), (len(problem.k), 1, 1))
    problem.replace(q=problem.q * lengths, k=problem.k * lengths, v=problem.v * 200).check(kernel)


def test_fresh_slot_of_nan_is_a_zero_state(prompts, backend):
    problem = prompts(fresh=[1, 1, 1])
    assert np.isnan(problem.pool).all()
    out, pool = problem.run(backend)
    zeros = problem.replace(pool=np.zeros_like(pool), fresh=~problem.fresh).run(backend)
    assert_same_bits((out, pool[problem.slots]), (zeros[0], zeros[1][problem.slots]))


def test_request_has_the_bits_of_itself_alone_beside_nan(prompts, backend):
    problem = prompts()
    moved = problem.take(np.roll(np.arange(102), -34), cu_lens=np.array([0, 65, 65, 65]))
    alone = moved.replace(slots=problem.slots[::-1]).run(backend)
    problem.a[5] = problem.k[33] = np.nan
    out, pool = problem.run(backend)
    assert np.isnan(pool[problem.slots[:2]]).all()
    slot = problem.slots[2]
    assert_same_bits((alone[0][:65], alone[1][slot]), (out[34:99], pool[slot]))


@pytest.mark.parametrize("offsets", [[0, 34, 33, 99], *on_gpu([1, 33, 34, 99], [0, 33, 34, 103])])
def test_bad_offsets_give_nan_and_change_no_slot(prompts, backend, offsets):
    problem = prompts(fresh=[0, 1, 0]).replace(cu_lens=np.array(offsets))
    out, pool = problem.run(backend)
    assert np.isnan(as_float(out)).all()
    assert_same_bits(pool, problem.pool)


@mosaic_on_gpu
def test_pieces_and_then_decode_equal_one_long_prefill(backend):
    dtype = FP32 if backend == "xla" else BF16
    whole = make_prompts([81], heads=(1, 1), dtype=dtype, spare=0)
    piece = {"cu_lens": np.array([0, 40])}
    first = whole.take(slice(40), **piece).run(backend)
    second = whole.take(slice(40, 80), **piece, pool=first[1]).run(backend)
    out, pool = whole.take(None, slice(80, None), cu_lens=None, pool=second[1]).run(backend)
    whole.assert_solved(np.concatenate([first[0], second[0], out[0]]), pool, backend)


@mosaic_kernel_on_gpu
def test_a_request_of_one_token_has_the_bits_of_decode(kernel):
    problem = make_prompts([1, 1], heads=(1, 1), per_head=True, spare=0)
    # The interpreter's order of sums goes by the tile, and prefill gives decode its largest.
    same_tile = variant(kernel, block_v=64) if kernel == "mosaic" else kernel
    out, pool = problem.take(slice(None), None, cu_lens=None).run(same_tile)
    assert_same_bits(problem.run(kernel), (out[:, 0], pool))


def test_requests_that_cross_groups_keep_a_float32_state():
    lens = [200, 128, 0, 0, 5, 1, 1, 1, 400]
    problem = make_prompts(lens, fresh=[0, 1] * 4 + [0], state_dtype=BF16, spare=300)
    problem.check(variant("xla", group_chunks=3))


@pytest.mark.parametrize("per_head", [True, *on_gpu(False)])
@mosaic_kernel_on_gpu
def test_rounds_change_no_bit(kernel, per_head):
    """A fresh request and a fork both go on from the slot that they write."""
    picks = {"slots": [0, 1, 1, 1], "write_indices": [0, 2, 3, 4], "fresh": [1, 0, 0, 0]}
    problem = make_prompts([70, 0, 1, 130], **picks, heads=(1, 1), per_head=per_head)
    assert_same_bits(problem.check(variant(kernel, round_rows=51)), problem.run(kernel))


@pytest.mark.parametrize("lens", [[], [0, 0]], ids=["no requests", "no tokens"])
def test_nothing_to_do(backend, lens):
    problem = make_prompts([0, 0], fresh=[1, 0], spare=0 if lens else 2)
    size = len(lens)
    changes = {"slots": problem.slots[:size], "fresh": problem.fresh[:size]}
    problem.replace(cu_lens=problem.cu_lens[: size + 1], **changes).check(backend)
