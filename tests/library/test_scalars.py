"""Each scalar option at both ends of float32's range, and past them: right, or refused by name."""

import jax
import numpy as np
import pytest

import pallas_attn as pa
from tests.decode.sparse_problems import make_sparse
from tests.kda.problems import make_decode, make_prompts
from tests.prefill.problems import make_prefill
from tests.support.machine import on_gpu
from tests.support.problems import BF16, FP8, FP32, as_float, make_problem

LARGEST, LEAST = float(np.finfo(FP32).max), float(np.finfo(FP32).tiny)
SUBNORMAL = float(np.finfo(FP32).smallest_subnormal)
LOGITS = np.array([10.0, 0.0, -3.0])


def three_keys(backend, *, q=1.0, traced=False, family="decode", **options):
    """Returns the output and LSE for scores of `q * LOGITS` and values of 1, 0 and 0."""
    k, v = np.zeros((2, 1, 16, 1, 64), BF16)
    k[0, :3, 0, 0], v[0, 0] = LOGITS, 1
    query, cache = np.zeros((1, 1, 64), BF16), pa.PagedKVCache(k, v)
    query[..., 0] = q
    options = {"scale": 1.0, "return_lse": True, "backend": backend} | options
    if traced:
        options["scale"] = np.array(options["scale"], FP32)
    if family == "decode":
        out, lse = pa.paged_decode(query, cache, [[0]], [3], **options)
    else:
        out, lse = pa.paged_prefill(query, cache, [[0]], [3], [0, 1], **options)
    return float(out[0, 0, 0]), float(lse[0, 0])


def assert_softmax_of(logits, out, lse):
    total = np.logaddexp.reduce(logits)
    np.testing.assert_allclose(out, np.exp(logits[0] - total), rtol=2.0**-8, atol=1e-30)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(lse, FP32(total), rtol=1e-6)


FAMILIES = pytest.mark.parametrize("family", ["decode", *on_gpu("prefill")])


@FAMILIES
@pytest.mark.parametrize("cap", [SUBNORMAL, 1e38, *on_gpu(1e-300, 1e36, LARGEST, 1e300)])
def test_soft_cap(backend, cap, family):
    with np.errstate(over="ignore"):
        logits = cap * np.tanh(LOGITS / cap)
    assert_softmax_of(logits, *three_keys(backend, soft_cap=cap, family=family))


@pytest.mark.parametrize("cap", [1e-300, LEAST, 1e-30, 1e30, 1e36, 1e37, LARGEST, 1e39, 1e300])
@pytest.mark.parametrize("q", [2.0**-7, 1.0, 2.0**124])
def test_soft_cap_in_xla(cap, q):
    with np.errstate(over="ignore"):
        logits = cap * np.tanh(q * LOGITS / cap)
    assert_softmax_of(logits, *three_keys("xla", q=q, soft_cap=cap))


@FAMILIES
@pytest.mark.parametrize("cap", [1e38, *on_gpu(LARGEST, 1e39)])
def test_a_huge_cap_still_caps_huge_logits(backend, cap, family):
    results = three_keys(backend, q=2.0**124, soft_cap=cap, family=family)
    assert_softmax_of(cap * np.tanh(2.0**124 * LOGITS / cap), *results)


@pytest.mark.parametrize("scale", [LARGEST, -1e30])
def test_a_huge_scale_under_a_tiny_cap(scale):
    assert_softmax_of(0 * LOGITS, *three_keys("xla", scale=scale, soft_cap=LEAST))


@FAMILIES
@pytest.mark.parametrize("traced", [False, *on_gpu(True)])
@pytest.mark.parametrize(
    ("scale", "q"),
    [
        (SUBNORMAL, 1.0),
        (LEAST, 2.0**123),
        (-(2.0**120), 2.0**-120),
        *(pytest.param(*x, marks=pytest.mark.gpu) for x in [(-LEAST, 1.0), (2.0**120, 1.0)]),
    ],
)
def test_scale(backend, scale, q, traced, family):
    results = three_keys(backend, q=q, scale=scale, traced=traced, family=family)
    assert_softmax_of(scale * q * LOGITS, *results)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("q", [2.0**-126, 1.0, -1.0])
@pytest.mark.parametrize("scale", [LARGEST, -LARGEST, 1e38])
def test_no_scale_overflows_in_xla(scale, q, traced):
    assert_softmax_of(scale * q * LOGITS, *three_keys("xla", q=q, scale=scale, traced=traced))


def test_a_kernel_declines_a_scale_at_which_logits_overflow(kernel):
    with pytest.raises(NotImplementedError, match=r"needs a scale within ±1.3e\+36, not -1e\+38"):
        three_keys(kernel, scale=-1e38)


def test_a_traced_scale_at_which_logits_overflow_is_right_or_nan(kernel):
    out, _ = three_keys(kernel, scale=LARGEST, traced=True)
    assert out == 1 or np.isnan(out)


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [SUBNORMAL, LARGEST])
def test_soft_cap_in_every_kernel(backend, cap):
    """The plain version cannot hold these caps, so it gets the options that they amount to."""
    limit = {"scale": 0.0} if cap < 1 else {}
    for problem in (make_problem([700, 3], scales="token"), make_problem([300], heads=(64, 1))):
        problem.assert_solved(*problem.decode(backend, soft_cap=cap), **limit)
    for problem in (make_prefill("packed", [300, (70, 900)]), make_sparse([500, 90], 200)):
        problem.assert_solved(*problem.run(backend, soft_cap=cap), **limit)


@pytest.mark.parametrize("sink", [LARGEST, -LARGEST, SUBNORMAL])
def test_sink(backend, sink):
    results = three_keys(backend, sinks=np.array([sink], FP32))
    assert_softmax_of(np.append(LOGITS, sink), *results)


@pytest.mark.parametrize("kind", ["tensor", "head"])
def test_zeros_appended_under_a_scale_of_zero_read_as_zeros(backend, kind):
    scales = np.zeros(2 if kind == "head" else (), FP32)
    empty = pa.PagedKVCache.zeros(1, 16, 2, 64, FP8)
    new = np.zeros((2, 2, 64), BF16)
    new[1] = 5  # A scale of 0 can only store this as 0 too.
    cache = pa.append_kv(pa.PagedKVCache(empty.k, empty.v, scales, scales), new, new, [0, 1])
    q = np.ones((1, 2, 64), BF16)
    out, lse = pa.paged_decode(q, cache, [[0]], [2], return_lse=True, backend=backend)
    np.testing.assert_array_equal(as_float(out), 0)
    np.testing.assert_allclose(lse, np.log(2), rtol=1e-6)


def ragged(**options):
    pool = np.zeros((1, 16, 2, 64), BF16)
    pool[0, :3, 0, 0], pool[0, 0, 1] = LOGITS, 1
    batch = np.ones((1, 1, 64), BF16), pool, [3], [[0]], [0, 1], [1]
    return float(pa.compat.ragged_paged_attention(*batch, backend="xla", **options)[0, 0, 0])


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"sm_scale": 1e-300, "k_scale": 1e300}, 1.0),
        ({"sm_scale": LEAST, "k_scale": LEAST}, 1 / 3),
        ({"k_scale": LARGEST, "v_scale": 1e38}, 1e38),
        ({"v_scale": 1e-37, "mask_value": -LARGEST, "soft_cap": LARGEST}, 1e-37),
    ],
)
def test_the_scalars_of_an_adapter(options, want):
    np.testing.assert_allclose(ragged(**options), want, rtol=2.0**-7)


GATES = [
    {"softplus_beta": LARGEST, "softplus_threshold": LARGEST},
    {"softplus_beta": SUBNORMAL, "softplus_threshold": SUBNORMAL},
    {"lower_bound": -LARGEST},
]
MORE_GATES = [
    *({"softplus_beta": x} for x in (1e-300, LEAST, 1e38, 1e300)),
    *({"softplus_threshold": x} for x in (1e-300, LARGEST, 1e300)),
    {"lower_bound": -SUBNORMAL},
    {"scale": 2.0**120},
    {"scale": -(2.0**-100)},
]


def check_gate(problem, backend, limit=2e-6):
    """Plain float32 overflows on these gates, so the limit is a few roundings of the largest."""
    with np.errstate(over="ignore"):
        wanted = problem.oracle()
    for got, want in zip(problem.run(backend), wanted, strict=True):
        atol = limit * np.nanmax(np.abs(want))
        np.testing.assert_allclose(as_float(got), want, rtol=0, atol=atol)


@pytest.mark.parametrize("gate", [*GATES, *on_gpu(*MORE_GATES)], ids=str)
def test_kda_decode(kernel, gate):
    check_gate(make_decode([1], dtype=FP32, **gate), kernel)


@pytest.mark.parametrize("gate", GATES + MORE_GATES, ids=str)
def test_kda_in_xla(gate):
    check_gate(make_decode([1], dtype=FP32, **gate), "xla")
    if gate in GATES or "scale" in gate:
        check_gate(make_prompts([5], dtype=FP32, **gate), "xla")


@pytest.mark.gpu
@pytest.mark.parametrize("per_head", [False, True])
@pytest.mark.parametrize("gate", GATES + MORE_GATES, ids=str)
def test_kda_prefill(kernel, gate, per_head):
    """The limit is two of bfloat16's roundings."""
    check_gate(make_prompts([5], per_head=per_head, **gate), kernel, limit=2.0**-7)


@pytest.mark.parametrize("scale", [LARGEST, SUBNORMAL])
def test_kda_scale_never_reaches_the_state(backend, scale):
    problem = make_decode([1], dtype=FP32)
    np.testing.assert_array_equal(
        problem.with_gate(scale=scale).run(backend)[1], problem.run(backend)[1]
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("scale", lambda: three_keys("xla", scale=-1e39)),
        ("sm_scale times k_scale", lambda: ragged(sm_scale=1e20, k_scale=1e20)),
        ("v_scale", lambda: ragged(v_scale=1e39)),
        ("scale", lambda: make_decode([1], scale=1e39).run("xla")),
        ("lower_bound", lambda: make_decode([1], lower_bound=-1e39).run("xla")),
    ],
)
def test_a_factor_past_float32_is_refused(name, call):
    with pytest.raises(ValueError, match=f"^{name} must fit in float32"):
        call()


@pytest.mark.parametrize("dtype", [BF16, np.float16, FP32, np.float64, FP8])
def test_a_numpy_scalar_of_any_float_dtype_is_a_number(dtype):
    half, two = np.array([0.5, 2]).astype(dtype)
    got = three_keys("xla", scale=half, soft_cap=two)
    assert got == three_keys("xla", scale=0.5, soft_cap=2.0)
    gates = ({"scale": x, "softplus_beta": y} for x, y in ((half, two), (0.5, 2.0)))
    jax.tree.map(np.testing.assert_array_equal, *(make_decode([1], **g).run("xla") for g in gates))
