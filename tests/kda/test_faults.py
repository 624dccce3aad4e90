"""The ways in which a recurrent state goes silently wrong, each with its right value."""

import jax
import numpy as np
import pytest

from tests.kda.cases import DRAFTS
from tests.kda.problems import blank, make_decode, make_prompts
from tests.support.machine import compiled_backends
from tests.support.problems import BF16, FP32, as_float, assert_same_bits


def one_head(**keywords):
    return make_decode([0], heads=(1, 1), num_slots=1, **keywords)


@pytest.mark.parametrize(
    ("a", "a_log", "lower_bound", "decay"),
    [(100, -5, None, 0.5098), (0, 0, None, 0.5), (0, 0, -5.0, 0.0821), (3e38, 3, None, 0)],
)
def test_gate_gives_its_decay_and_zero_keys_stay_finite(backend, a, a_log, lower_bound, decay):
    problem = blank(one_head(), a=a, A_log=a_log, v=1, pool=1).with_gate(lower_bound=lower_bound)
    out, pool = problem.run(backend)
    np.testing.assert_allclose(pool, decay, atol=5e-5)
    assert not as_float(out).any()


def test_beta_enters_the_state_unrounded(backend):
    problem = blank(one_head(), b=0.5, v=1)
    problem.k[..., 0] = 1024  # So long that the norm's epsilon does not show.
    np.testing.assert_allclose(problem.run(backend)[1][0, 0, 0], 0.622459, atol=1e-6)


def test_slow_decay_keeps_its_rate(backend):
    """A float32 1 + e^-17 is 1, so a softplus made of a plain logarithm would not decay at all."""
    problem = blank(one_head(), a=-17, A_log=10, pool=1)
    np.testing.assert_allclose(problem.run(backend)[1], np.exp(-np.exp(-7)), rtol=1e-7)


@pytest.mark.parametrize("layout", ["vk", "kv"])
def test_unit_vectors_change_one_cell(backend, layout):
    problem = blank(make_decode([1], heads=(2, 4), dims=(64, 128), num_slots=2, layout=layout))
    problem.q[..., 1, 5] = problem.k[..., 1, 5] = 1024
    problem.v[..., 1:3, 100] = 1  # Only the second of these heads has that key.
    out, pool = problem.run(backend)
    assert np.argwhere(pool).tolist() == [[1, 2, 5, 100]]
    assert np.argwhere(as_float(out)).tolist() == [[0, 0, 2, 100]]
    np.testing.assert_allclose([pool.max(), as_float(out).max()], [0.5, 0.5 / 8], rtol=1e-6)


@compiled_backends
@pytest.mark.parametrize("how", ["one call each", "one call"])
@pytest.mark.parametrize("layout", ["vk", "kv"])
def test_2048_steps_track_float64(backend, how, layout):
    problem = make_decode([1], tokens=2048, num_slots=2, layout=layout, dtype=FP32)
    problem = problem.replace(b=np.full(problem.b.shape, 0.5, BF16))
    problem.gate.dt_bias[0] = -12  # One head forgets almost nothing.
    step, state, arrays = problem.call(backend)
    if how == "one call":
        return problem.assert_solved(*problem.tidy(step(state, arrays)))
    tokens = {name: arrays[name].swapaxes(0, 1) for name in ("mixed_qkv", "a", "b")}
    state, out = jax.lax.scan(lambda state, x: step(state, arrays | x)[::-1], state, tokens)
    return problem.assert_solved(*problem.tidy((out, state)))


@compiled_backends
def test_rollback_continues_from_the_accepted_token(backend):
    """Two rounds of drafts, of which two are accepted, equal decoding the accepted ones alone."""
    drafts = make_decode([[4, 1, 6]] * 2, dtype=FP32)
    first, second = (drafts.take(slice(i, i + 1), slots=drafts.slots[:1]) for i in (0, 1))
    out, pool = second.replace(pool=first.run(backend)[1], num_accepted=np.array([2])).run(backend)
    kept = drafts.take(
        np.array([[0, 0, 1, 1, 1]]), np.array([[0, 1, 0, 1, 2]]), slots=np.array([4])
    )
    want, want_pool = kept.oracle()
    np.testing.assert_allclose(out, want[:, 2:], atol=1e-6)
    np.testing.assert_allclose(pool[6], want_pool[4], atol=1e-5)


@pytest.mark.parametrize("accepted", [0, 4])
def test_num_accepted_out_of_range_gives_nan_and_changes_no_slot(backend, accepted):
    problem = make_decode(**DRAFTS, heads=(1, 1))
    out, pool = problem.replace(num_accepted=np.array([accepted, accepted, 2])).run(backend)
    assert np.isnan(as_float(out[0])).all()
    out = np.concatenate([np.zeros_like(out[:1]), out[1:]])
    problem.replace(slots=np.where([[0], [1], [1]], problem.slots, -1)).assert_solved(out, pool)


def test_nan_in_one_request_reaches_no_other(backend):
    problem = make_decode([2, 1], heads=(1, 1))
    want, want_pool = problem.run(backend)
    problem.k[0] = np.nan
    out, pool = problem.run(backend)
    assert np.isnan(pool[2]).all()
    assert_same_bits((out[1], pool[1]), (want[1], want_pool[1]))


@pytest.mark.parametrize("shape", [(0, 1), (2, 0)], ids=["no requests", "no tokens"])
def test_empty_decode_changes_nothing(backend, shape):
    problem = make_decode([2, 1])
    problem = problem.take(*map(slice, shape), slots=problem.slots[: shape[0]])
    assert_same_bits(problem.run(backend, packed=False), (problem.v, problem.pool))


def test_negative_eigenvalue_turns_the_sign(backend):
    """Beta is 1.5."""
    problem = blank(one_head(dtype=FP32), a=-100, b=np.log(3), pool=1)
    problem.k[..., 0] = 1024
    pool = problem.with_gate(allow_neg_eigval=True).run(backend)[1]
    np.testing.assert_allclose(pool[0, 0, :2], [[-0.5] * 64, [1] * 64], atol=1e-6)


@pytest.mark.parametrize("make", [make_decode, make_prompts])
def test_gate_parameters_may_have_a_checkpoints_shapes(make):
    problem = make([3])
    gate = problem.gate
    stored = problem.with_gate(A_log=gate.A_log.reshape(1, 1, 2, 1), dt_bias=gate.dt_bias.ravel())
    assert_same_bits(stored.run("xla"), problem.run("xla"))
