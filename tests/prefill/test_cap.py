"""The soft cap, whose formula depends on how large a row's logits are."""

import numpy as np
import pytest

from tests.prefill.problems import make_prefill
from tests.support.machine import on_gpu
from tests.support.problems import FP16, assert_same_bits


def _first_channel(values):
    def keys(rng, positions, shape):
        return np.eye(64)[0] * values[positions][:, None, None]

    return keys


@pytest.mark.parametrize("cap", [50.0, *on_gpu(5.0, 21.0, 30.0, 88.0, 200.0)])
@pytest.mark.parametrize("traced", [False, *on_gpu(True)])
def test_each_logit_is_capped_to_float32_accuracy(backend, cap, traced):
    """With a window of one key, a row's log-sum-exp is its only logit."""
    scores = (8 * cap * np.linspace(-3, 3, 121)).astype(FP16)
    problem = make_prefill(
        "packed",
        [121],
        heads=(1, 1),
        q=np.eye(64)[0],
        k=_first_channel(scores),
        window=1,
        dtype=FP16,
    )
    _, lse = problem.run(backend, soft_cap=cap, scale=np.array(0.125, "f") if traced else 0.125)
    want = cap * np.tanh(scores.astype(np.float64) / 8 / cap)
    np.testing.assert_allclose(lse.ravel()[:121], want, rtol=1e-6, atol=2e-7)


def test_a_row_has_the_same_bits_whatever_the_logits_beside_it(backend):
    """Head 0 has moderate logits and some far below -cap / 2. Head 1 has small or huge ones."""
    scores = np.random.default_rng(0).uniform(-400, 100, 150)
    results = []
    for beside in (0.01, -100.0):
        q = np.array([1.0, beside])[:, None] * np.eye(64)[0]
        problem = make_prefill("packed", [(9, 150)], heads=(2, 1), q=q, k=_first_channel(scores))
        results.append([x[:, 0] for x in problem.check(backend, soft_cap=50.0)])
    assert_same_bits(*results)
