"""Bad KDA input gets an error that names the argument; a slow path gets a warning."""

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import backends
from tests.support.machine import H100
from tests.support.problems import BF16, FP16, FP32


def zeros(*shape, dtype=BF16):
    return np.zeros(shape, dtype)


# H = 2, HV = 4, K = 16 and V = 8, so rows are 96 wide.
STATE = zeros(6, 4, 8, 16, dtype=FP32)
SHARED = {
    "a": zeros(3, 4, 16),
    "b": zeros(3, 4),
    "state": STATE,
    "state_indices": [0, 1, 2],
    "A_log": zeros(4),
    "dt_bias": zeros(4, 16),
}
SPLIT = {"q": zeros(3, 2, 16), "k": zeros(3, 2, 16), "v": zeros(3, 4, 8)}
DRAFTS = {"mixed_qkv": zeros(3, 2, 96), "a": zeros(3, 2, 4, 16), "b": zeros(3, 2, 4)}
SLOTS = [[0, 1], [2, -1], [-1, -1]]


def packed(width=96, **changes):
    return pa.kda_packed_decode(**{"mixed_qkv": zeros(3, width)} | SHARED | changes)


def split(**changes):
    return pa.kda_decode(**SPLIT | SHARED | changes)


def prefill(**changes):
    return pa.kda_prefill(**SPLIT | SHARED | {"cu_lens": [0, 1, 2, 3]} | changes)


def packed_prefill(**changes):
    batch = {"mixed_qkv": zeros(3, 96), "cu_lens": [0, 1, 2, 3]}
    return pa.kda_packed_prefill(**batch | SHARED | changes)


def check(slots, **options):
    return pa.check_state_indices(STATE, slots, **options)


BAD_CALLS = {
    r"H = \(100 - 4\*8\) / \(2\*16\) = 2.125.*pass num_k_heads": lambda: packed(100),
    r"H that divides HV.* = 3\. ": lambda: packed(128),
    r"\(32 - 4\*8\) / \(2\*16\) = 0\. ": lambda: packed(32),
    r"at least 2\*H\*K \+ HV\*V = 2\*4\*16 \+ 4\*8 = 160 wide, got 96": lambda: packed(
        num_k_heads=4
    ),
    "num_k_heads must divide the state's 4 value heads, got 3": lambda: packed(num_k_heads=3),
    "num_k_heads must be an integer": lambda: packed(num_k_heads=0),
    r"mixed_qkv must have shape \[B, width\]": lambda: packed(mixed_qkv=zeros(96)),
    "mixed_qkv must have dtype": lambda: packed(mixed_qkv=zeros(3, 96, dtype=int)),
    r"a must have shape \[3, 4, 8\] .* layout 'kv' has HV = 4, K = 8": lambda: packed(
        state_layout="kv"
    ),
    r"a must have shape \[3, 4, 16\] or \[3, 4\]": lambda: packed(a=zeros(3, 64)),
    r"b must have shape \[3, 2, 4\]": lambda: packed(**DRAFTS | {"b": zeros(3, 4)}),
    r"A_log must have shape \[4\] or \[1, 1, 4, 1\] \(one": lambda: packed(A_log=zeros(2)),
    "A_log must be an array": lambda: packed(A_log=None),
    r"dt_bias must have shape \[4\]": lambda: packed(a=zeros(3, 4)),
    "dt_bias must have a floating-point dtype": lambda: packed(dt_bias=zeros(4, 16, dtype=int)),
    "state must have dtype float32 or bfloat16": lambda: packed(state=STATE.astype(FP16)),
    r"state must have shape \[slots, HV, V, K\]": lambda: packed(state=STATE[0]),
    "state must have no empty axis": lambda: packed(state=STATE[:0]),
    "state_layout must be": lambda: packed(state_layout="VK"),
    r"state_indices must have shape \[3\] or \[3, T or more\]": lambda: packed(state_indices=[0]),
    "a column for each of the 2 tokens": lambda: packed(**DRAFTS, state_indices=[[0]] * 3),
    r"write_indices must have shape \[3\]": lambda: packed(write_indices=SLOTS),
    "write_indices must have an integer dtype": lambda: prefill(write_indices=[0.5] * 3),
    "allow_neg_eigval must be True or False": lambda: packed(allow_neg_eigval=2),
    r"dt_bias must have shape \[4, 16\] or \[64\]": lambda: packed(dt_bias=zeros(16, 4)),
    r"mixed_qkv must have shape \[N, width\]": lambda: packed_prefill(mixed_qkv=zeros(1, 3, 96)),
    "state_indices must have an integer dtype": lambda: packed(state_indices=[0.0, 1.0, 2.0]),
    "num_accepted picks a column": lambda: packed(**DRAFTS, num_accepted=[1, 1, 1]),
    r"num_accepted must have shape \[3\]": lambda: packed(
        **DRAFTS, state_indices=SLOTS, num_accepted=1
    ),
    "lower_bound .* must be negative": lambda: packed(lower_bound=5.0),
    "lower_bound must be a Python number": lambda: jax.jit(lambda x: packed(lower_bound=x))(-5.0),
    "softplus_beta must be a positive number, got 0": lambda: packed(softplus_beta=0),
    "softplus_threshold must be a positive number, got None": lambda: packed(
        softplus_threshold=None
    ),
    "l2norm must be True or False": lambda: packed(l2norm="no"),
    r"scale must have shape \[\]": lambda: packed(scale=zeros(2)),
    "layer was given, but state has no layer axis": lambda: packed(layer=0),
    "layer is needed: state has 1 layers": lambda: packed(state=STATE[None]),
    r"layer must be in \[0, 1\), got -1": lambda: packed(state=STATE[None], layer=-1),
    "backend must be": lambda: packed(backend="cuda"),
    r"q must have shape \[B, H, 16\] or \[B, T, H, 16\]": lambda: split(q=zeros(3, 2, 8)),
    "heads in q must divide the state's 4": lambda: split(q=zeros(3, 3, 16)),
    r"k must have shape \[3, 2, 16\]": lambda: split(k=zeros(3, 4, 16)),
    r"v must have shape \[3, 4, 8\]": lambda: split(v=zeros(3, 2, 8)),
    r"q must have shape \[N, H, 16\]": lambda: prefill(q=zeros(1, 3, 2, 16)),
    r"state_indices must have shape \[B\]": lambda: prefill(state_indices=SLOTS),
    r"cu_lens must have shape \[4\]": lambda: prefill(cu_lens=[1, 2, 3]),
    r"fresh must have shape \[3\]": lambda: prefill(fresh=True),
    "fresh must have dtype bool": lambda: prefill(fresh=[0.5] * 3),
    'backend must be "mosaic"': lambda: prefill(backend="cuda"),
    r"holds 1 more than once, at \[\[0, 1\], \[1, 0\]\]": lambda: check([[0, 1], [1, 2]]),
    r"state_indices\[1\] is 6, past the pool's 6": lambda: check([0, 6]),
    r"num_accepted\[0\] is 0, but must be in \[1, 2\]": lambda: check(SLOTS, num_accepted=[0] * 3),
    r"state_indices\[1, 1\] is padding": lambda: check(SLOTS, num_accepted=[2] * 3),
    "which has no columns": lambda: check([0], num_accepted=[1]),
    "write_indices holds 2 more than once": lambda: check([0, 0], write_indices=[2, 2]),
    r"write_indices\[1\] is 6, past the pool's": lambda: check([0, 0], write_indices=[1, 6]),
    r"state_indices\[0\] is 9, past the pool's": lambda: check([9, 0], write_indices=[1, 2]),
    r"\[0\] is 0, the slot that request 1 starts": lambda: check([0, 0], write_indices=[0, 2]),
    r"write_indices\[1\] is -1, so it is padding": lambda: check([0, 0], write_indices=[1, -1]),
    "state_indices is traced": lambda: jax.jit(check)(np.arange(2)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_call_is_named(message):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message]()


def test_value_check_passes_padding_and_runs_in_a_callback():
    check(SLOTS, num_accepted=[2, 1, 0])
    check([0, 0, 3, -1], write_indices=[1, 2, 3, -1])
    step = jax.jit(lambda slots: jax.debug.callback(check, slots))
    step(np.array([-1, 0, -1, 5]))
    jax.effects_barrier()
    with pytest.raises(ValueError, match="more than once"):
        jax.jit(lambda state: pa.check_state_indices(state, [0, 0]))(STATE)


@pytest.mark.parametrize("function", [packed, split, prefill, packed_prefill])
def test_grad_says_that_the_library_is_for_inference(function):
    with pytest.raises(NotImplementedError, match=r"for inference.* KDA recurrence") as caught:
        jax.grad(lambda state: function(state=state, backend="xla")[1].sum())(STATE)
    assert isinstance(caught.value, ValueError)


def test_an_empty_list_is_an_empty_batch():
    out, state = prefill(state_indices=[], cu_lens=[0], fresh=[])
    assert not out.any()
    np.testing.assert_array_equal(state, STATE)
    gates = {"a": zeros(0, 4, 16), "b": zeros(0, 4)}
    assert packed(mixed_qkv=zeros(0, 96), **gates, state_indices=[])[0].shape == (0, 4, 8)
    check([])


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("function", [packed, split, packed_prefill])
def test_a_fallback_warns_and_points_at_the_caller(function):
    with backends.tracing_for(H100), pytest.warns(pa.FallbackWarning, match="16 and 8") as caught:
        jax.eval_shape(lambda: function())
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(
    "call",
    [prefill, lambda: packed_prefill(mixed_qkv=zeros(3, 96, dtype=FP32))],
    ids=["kda_prefill, whose callers may have made the warning an error", "float32"],
)
def test_these_take_xla_with_no_warning(call):
    with backends.tracing_for(H100):
        assert "mosaic" not in str(jax.make_jaxpr(lambda: call())())
