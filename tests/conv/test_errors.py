"""Bad input to the convolution gets an error that names the argument."""

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import backends
from tests.support.machine import H100
from tests.support.problems import FP32


def zeros(*shape):
    return np.zeros(shape, FP32)


def conv(**changes):
    arrays = {"x": zeros(2, 5), "weight": zeros(5, 4), "history": zeros(6, 3, 5)}
    return pa.causal_conv(**arrays | {"state_indices": [0, 1]} | changes)


BAD_CALLS = {
    r"x must have shape \[B, C\] or \[B, T, C\]": {"x": zeros(5)},
    r"x must have shape \[N, C\] \(packed": {"x": zeros(2, 1, 5), "cu_lens": [0, 1, 2]},
    "x must have dtype": {"x": np.zeros((2, 5), int)},
    r"weight must have shape \[5, width\] or \[5, 1, width\]": {"weight": zeros(4, 5)},
    "width, its last axis, of 2, 3 or 4, got 5": {"weight": zeros(5, 5)},
    r"bias must have shape \[5\]": {"bias": zeros(4)},
    r"history must have shape \[slots, 3, 5\].*got \[6, 5, 3\]": {"history": zeros(6, 5, 3)},
    "history must have no empty axis": {"history": zeros(0, 3, 5)},
    'activation must be "silu" or None': {"activation": jax.nn.silu},
    r"state_indices must have shape \[2\]": {"state_indices": [0]},
    r"state_indices must have shape \[B\]": {"state_indices": [[0], [1]], "cu_lens": [0, 1, 2]},
    "a column for each of the 3 tokens": {"x": zeros(2, 3, 5), "state_indices": [[0, 1], [2, 3]]},
    "num_accepted picks a column": {"num_accepted": [1, 1]},
    r"cu_lens must have shape \[3\]": {"cu_lens": [1, 2]},
    r"fresh must have shape \[2\]": {"fresh": True},
    r"write_indices must have shape \[2\]": {"write_indices": [0]},
    "layer was given, but history has no layer axis": {"layer": 0},
    "layer is needed: history has 2 layers": {"history": zeros(2, 6, 3, 5)},
    "backend must be": {"backend": "cuda"},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_call_is_named(message):
    with pytest.raises(ValueError, match=message):
        conv(**BAD_CALLS[message])


def test_grad_says_what_to_train_with():
    with pytest.raises(NotImplementedError, match=r"for inference.*conv_general_dilated"):
        jax.grad(lambda x: conv(x=x, backend="xla")[0].sum())(zeros(2, 5))


@pytest.mark.usefixtures("without_triton")
def test_a_fallback_warns_and_points_at_the_caller():
    with backends.tracing_for(H100), pytest.warns(pa.FallbackWarning, match="not 5") as caught:
        jax.eval_shape(lambda: conv())
    assert [warning.filename for warning in caught] == [__file__]
