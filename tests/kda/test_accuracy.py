"""The chunked kernels' error against float64, beside FLA's on the same inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench import fla, pytorch
from bench.kda import Batch
from tests.kda.problems import make_prompts
from tests.support.machine import KERNELS
from tests.support.problems import BF16, FP16, FP32, as_float

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(bool(fla.obstacle()), reason=str(fla.obstacle()))]

# How much of each key is common to all, and the gate's bias if not the usual one.
KINDS = {
    "random keys": (1024, 0, None),
    "correlated keys": (1024, 0.9, None),
    "equal keys": (1024, 1, None),
    "correlated keys, slow decay": (1024, 0.9, -12),
    "equal keys, slow decay": (1024, 1, -12),
    "32768 tokens of slow decay": (32768, 0, -12),
}


def run_fla(problem):
    """It gets the gates in float32, which is its most accurate form."""
    q, k, v, a, b = (jnp.asarray(x[None]) for x in problem.tokens)
    gate = problem.gate
    batch = Batch(
        (q, k, v), a.astype(FP32), b.astype(FP32), jnp.zeros(1, int), gate.A_log, gate.dt_bias
    )
    inputs = jax.block_until_ready(
        (jnp.asarray(problem.pool[problem.slots]), fla.activate(batch, None))
    )
    out, state = fla.prefill(pytorch.from_jax(inputs))
    return out[0].float().cpu().numpy(), state.cpu().numpy()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("per_head", [False, True], ids=["KDA", "Gated DeltaNet"])
def test_error_is_at_most_a_quarter_above_flas(kind, dtype, per_head):
    tokens, common, bias = KINDS[kind]
    problem = make_prompts(
        [tokens], heads=(8, 8), dims=(128, 128), per_head=per_head, dtype=dtype, spare=0
    )
    keys = as_float(problem.k)
    problem.k[...] = common * keys[0] + (1 - common**2) ** 0.5 * keys
    if bias is not None:
        problem.gate.dt_bias[...] = bias
    want, want_pool = problem.oracle()

    def errors(out, state):
        pairs = (out, want), (state, want_pool[problem.slots])
        return np.array([np.linalg.norm(as_float(x) - y) / np.linalg.norm(y) for x, y in pairs])

    theirs = errors(*run_fla(problem))
    for kernel in KERNELS:
        out, pool = problem.run(kernel)
        ours = errors(out, pool[problem.slots])
        print(f"{kernel}: the output and the state err by {ours}, or {ours / theirs} of FLA's")
        assert (ours <= 1.25 * theirs).all()
