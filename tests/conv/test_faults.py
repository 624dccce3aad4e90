"""The ways in which the convolution goes silently wrong, each with its right value."""

import numpy as np
import pytest

import pallas_attn as pa
from tests.conv.problems import make_conv
from tests.support.problems import BF16, as_float, assert_same_bits

DIGITS = np.tile(np.float32([1000, 100, 10, 1]), (128, 1))  # An output spells its four inputs.


def spell(backend, inputs, history, slots, **keywords):
    """Convolves 128 equal channels, and returns one of them."""
    x, pool = (
        np.repeat(np.float32(values)[..., None], 128, axis=-1) for values in (inputs, history)
    )
    results = pa.causal_conv(x, DIGITS, pool, slots, activation=None, backend=backend, **keywords)
    return [result[..., 77].tolist() for result in results]


def test_short_chunk_into_another_slot_shifts_the_history(backend):
    pool = [[1, 2, 3], [9, 9, 9]]
    out, pool = spell(backend, [4, 5], pool, [0], cu_lens=[0, 2], write_indices=[1])
    assert (out, pool) == ([1234, 2345], [[1, 2, 3], [3, 4, 5]])


def test_taps_skip_rejected_drafts(backend):
    slots = [[0, 1, 2]]
    out, pool = spell(backend, [[4, 5, 6]], [[1, 2, 3]] + [[9] * 3] * 2, slots, num_accepted=[1])
    assert out == [[1234, 2345, 3456]]
    assert spell(backend, [[7]], pool, slots, num_accepted=[1])[0] == [[2347]]
    assert spell(backend, [[7, 8]], pool, slots, num_accepted=[3])[0] == [[4567, 5678]]


def test_taps_never_cross_requests(backend):
    batch = {"cu_lens": [0, 2, 3, 5], "fresh": [False, False, True]}
    out, _ = spell(backend, [1, 2, 3, 4, 5], [[7] * 3, [8] * 3, [np.nan] * 3], [0, 1, 2], **batch)
    assert out == [7771, 7712, 8883, 4, 45]


def test_sums_are_float32_and_round_once(backend):
    """In bfloat16, 256 + 1 is 256."""
    problem = make_conv([0], activation=None)
    problem.weight[...], problem.x[...] = 1, -256
    problem.pool[0] = [[256], [1], [0]]
    np.testing.assert_array_equal(as_float(problem.run(backend)[0]), 1)


def test_silu_of_huge_inputs_is_finite(backend):
    problem = make_conv([0])
    problem.weight[...] = [0, 0, 0, 1]
    problem.x[0, 0] = np.resize([2.0**127, -(2.0**127), -100], 128)
    want = np.maximum(as_float(problem.x), 0)
    np.testing.assert_allclose(as_float(problem.run(backend)[0]), want, rtol=0, atol=1e-30)


def test_chunks_and_decode_have_the_bits_of_one_prefill(kernel):
    whole = make_conv(lens=[41], spare=0)
    first = whole.replace(x=whole.x[:40], cu_lens=np.array([0, 40])).run(kernel)
    out, pool = whole.replace(x=whole.x[None, 40:], cu_lens=None, pool=first[1]).run(kernel)
    assert_same_bits((np.concatenate([first[0], out[0]]), pool), whole.run(kernel))


@pytest.mark.parametrize("offsets", [[1, 2, 5], [0, 5, 2], [0, 2, 9], [0, -40, 5]])
def test_bad_offsets_give_nan_and_change_no_slot(backend, offsets):
    problem = make_conv(lens=[2, 3], fresh=[1, 0]).replace(cu_lens=np.array(offsets))
    out, pool = problem.run(backend)
    assert np.isnan(as_float(out)).all()
    assert_same_bits(pool, problem.pool)


@pytest.mark.parametrize("accepted", [0, 3])
def test_num_accepted_out_of_range_gives_nan_and_changes_no_slot(backend, accepted):
    problem = make_conv([[0, 1], [-1, -1]]).replace(num_accepted=np.array([accepted] * 2))
    out, pool = problem.run(backend)
    assert np.isnan(as_float(out[0])).all()
    assert_same_bits((out[1], pool), (np.zeros((2, 128), BF16), problem.pool))


@pytest.mark.parametrize(
    "case",
    [{"slots": [1], "tokens": 3}, {"lens": [0, 0], "fresh": [1, 0], "spare": 0}],
    ids=["no requests", "no tokens"],
)
def test_nothing_to_do(backend, case):
    problem = make_conv(**case)
    if problem.cu_lens is None:
        problem = problem.replace(x=problem.x[:0], slots=problem.slots[:0])
    out, pool = problem.run(backend)
    want = problem.pool.copy()
    want[problem.slots[:1]] = 0
    assert_same_bits((out, pool), (problem.x, want))
