"""The adapters, against the references that JAX ships and against the oracle."""

import functools
import inspect
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import paged_attention as tpu_paged
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as tpu_ragged
from jax.experimental.pallas.ops.tpu.paged_attention import quantization_utils, util

import pallas_attn as pa
from pallas_attn import compat
from tests.prefill.problems import make_prefill
from tests.support.machine import compiled_backends, lower_for_hopper, needs_mosaic
from tests.support.problems import BF16, E5M2, FP8, FP32, INT8, INT32_MAX, as_float, make_problem

pytestmark = pytest.mark.usefixtures("default_numerics")

JUNK = 2_000_000


@pytest.fixture
def gpu_paged():
    with warnings.catch_warnings(action="ignore"):
        return pytest.importorskip(
            "jax.experimental.pallas.ops.gpu.paged_attention", reason="JAX 0.12 removed it"
        )


def assert_agrees(got, want):
    """`want` is float32, so `got` is off by its own rounding: of the weights, and of the output."""
    error = np.abs(as_float(got) - as_float(want)).max()
    assert error <= max(float(jnp.finfo(got.dtype).eps), 2e-5) * np.abs(want).max()


def assert_takes_the_arguments_of(adapter, original):
    ours, theirs = (inspect.signature(f).parameters for f in (adapter, original))
    assert list(ours) == [*theirs, "backend"]
    for name, parameter in theirs.items():
        assert ours[name].kind == parameter.kind
        if name != "mask_value" and parameter.default is not parameter.empty:
            assert ours[name].default == parameter.default


def test_signatures_are_those_of_jax():
    assert_takes_the_arguments_of(compat.ragged_paged_attention, tpu_ragged.ragged_paged_attention)
    assert_takes_the_arguments_of(compat.tpu_paged_attention, tpu_paged.paged_attention)


def ragged_arguments(problem, spare=2):
    """Pads the batch with junk, as Levanter does."""
    given = jax.device_get(problem.arguments)

    def padded(x):
        return np.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1), constant_values=JUNK)

    lengths = (padded(given[name]) for name in ("kv_lens", "page_table", "cu_q_lens"))
    return given["q"], given["cache"].k, *lengths, np.int32([len(problem.kv_lens)])


RAGGED = {
    "plain": ({}, {"sm_scale": 0.125}),
    "window": ({}, {"sm_scale": 0.125, "sliding_window": 20, "soft_cap": 5.0, "mask_value": -1e9}),
    "FP8": ({"scales": "none"}, {"k_scale": 0.1, "v_scale": 0.3, "num_queries_per_block": 8}),
    "e5m2": ({"scales": "none", "quantized": E5M2}, {"k_scale": 0.1, "v_scale": 0.3}),
    "scaled bf16": ({}, {"k_scale": 0.1, "v_scale": 0.3, "vmem_limit_bytes": 1}),
}


@compiled_backends
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_matches_jax(name, backend):
    shape, options = RAGGED[name]
    problem = make_prefill(
        "paged", [(30, 70), (1, 40)], heads=(4, 2), layout="interleaved", **shape
    )
    q, pool, *batch = ragged_arguments(problem)
    run = functools.partial(compat.ragged_paged_attention, backend=backend, **options)
    out = np.asarray(jax.jit(run)(q, pool, *batch))
    options = {k: x for k, x in options.items() if not k.endswith(("block", "bytes"))}

    def reference(q, pool):
        return tpu_ragged.ref_ragged_paged_attention(q, pool, *batch, **options)

    with jax.default_matmul_precision("highest"):
        want = jax.jit(reference)(q.astype(FP32), pool.astype(FP32))
    assert_agrees(out[:31], want)
    assert len(out) > 31
    assert not out[31:].any()


def test_ragged_with_no_requests_or_a_wild_count():
    *args, _ = ragged_arguments(
        make_prefill("paged", [(3, 7), (1, 4)], layout="interleaved"), spare=0
    )
    run = jax.jit(functools.partial(compat.ragged_paged_attention, *args, backend="xla"))
    assert not run(np.int32([0])).any()
    assert not jnp.isnan(run(np.int32([2]))).any()
    for wild in (3, -1, INT32_MAX):
        assert jnp.isnan(run(np.int32([wild]))).all()


def decode_problem(**shape):
    """JAX's references multiply dead memory by 0, so it is finite here."""
    problem = make_problem([150, 20, 1], heads=(8, 2), layout="heads_first", poison=3.0, **shape)
    return problem.replace(q=(problem.q.astype(FP32) / 8).astype(problem.q.dtype))


def decode_arguments(problem):
    q, cache, table, lens = problem.args
    scales = (None if x is None else x.swapaxes(0, 1) for x in (cache.k_scale, cache.v_scale))
    return q[:, 0], cache.k, cache.v, table, lens, *scales


def gathered(pool, table):
    """Returns float32 `[B, Hkv, tokens, D]`."""
    pages = np.asarray(pool, FP32)[:, np.clip(table, 0, pool.shape[1] - 1)]
    return pages.swapaxes(0, 1).reshape(len(table), len(pool), -1, pool.shape[-1])


@compiled_backends
@pytest.mark.parametrize("cap", [None, 2.0])
def test_decode_adapters_match_jax(cap, backend):
    q, k, v, table, lens, *_ = decode_arguments(decode_problem())
    dense = gathered(k, table), gathered(v, table)
    with jax.default_matmul_precision("highest"):
        want = jax.jit(util.grouped_query_attention_reference, static_argnums=4)(
            q, *dense, lens, cap
        )
    options = {"attn_logits_soft_cap": cap, "pages_per_compute_block": 4, "backend": backend}
    assert_agrees(compat.tpu_paged_attention(q, k, v, lens, table, **options), want)
    assert_agrees(compat.gpu_paged_attention(q, k, v, table, lens, k_splits=3, **options), want)


@compiled_backends
def test_tpu_adapter_reads_a_quantized_tensor_as_jax_does(backend):
    q, k, v, table, lens, *_ = decode_arguments(decode_problem())
    quantized = [quantization_utils.quantize_to_int8(x) for x in (k, v)]
    real = (quantization_utils.unquantize_from_int8(x, FP32) for x in quantized)
    with jax.default_matmul_precision("highest"):
        want = util.grouped_query_attention_reference(q, *(gathered(x, table) for x in real), lens)
    assert_agrees(compat.tpu_paged_attention(q, *quantized, lens, table, backend=backend), want)


@pytest.mark.parametrize("case", ["lengths", "no lengths", "scales", "int8"])
def test_gpu_adapter_matches_the_kernel_that_it_replaces(case, gpu_paged):
    assert_takes_the_arguments_of(compat.gpu_paged_attention, gpu_paged.paged_attention)
    kinds = {"scales": {"scales": "token"}, "int8": {"scales": "token", "quantized": INT8}}
    problem = decode_problem(dtype=FP32, **kinds.get(case, {}))
    q, k, v, table, lens, *scales = decode_arguments(problem)
    args = q, k, v, table.clip(0, k.shape[1] - 1), None if case == "no lengths" else lens, *scales
    options = {"k_splits": 1, "pages_per_compute_block": 4, "interpret": True}
    with jax.default_matmul_precision("highest"):
        want = gpu_paged.paged_attention(*args, **options)
    assert_agrees(compat.gpu_paged_attention(*args, **options), want)


@compiled_backends
@pytest.mark.parametrize(("scales", "dtype"), [("token", INT8), (("token", "none"), FP8)])
def test_gpu_adapter_reads_scales_and_keeps_heads_apart(scales, dtype, backend):
    kind = {"layout": "heads_first", "scales": scales, "quantized": dtype}
    problem = make_problem([150, 20, 40, 0], heads=(8, 2), **kind)
    problem = problem.replace(q=(problem.q.astype(FP32) / 8).astype(BF16))
    table = problem.table.copy()
    table[2, 1] = len(problem.keys.stored) + table[0, 0]  # In memory, the next head's page.
    args = decode_arguments(problem.replace(table=table))
    out = np.asarray(jax.jit(functools.partial(compat.gpu_paged_attention, backend=backend))(*args))
    assert np.isnan(as_float(out[2])).all()
    problem.only(0, 1, 3).assert_solved(out[[0, 1, 3], None], None, scale=1.0)


def on_large_pools(dtype):
    """Yields each adapter with arguments whose smallest pool, the scales, has 32 MiB."""
    spec, table, lens = jax.ShapeDtypeStruct, np.zeros((2, 8), np.int32), np.int32([5, 9])
    q, pool = spec((2, 32, 128), BF16), spec((8, 2**16, 16, 128), dtype)
    scales = [spec(pool.shape[:-1], FP32)] * 2 * (dtype == FP8)
    yield compat.gpu_paged_attention, (q, pool, pool, table, lens, *scales)
    yield compat.tpu_paged_attention, (q, pool, pool, lens, table)
    batch = (lens, table, np.int32([0, 1, 2]), np.int32([2]))
    scaled = functools.partial(compat.ragged_paged_attention, k_scale=0.5, v_scale=2.0)
    yield scaled, (q, spec((2**16, 16, 16, 128), dtype), *batch)


@needs_mosaic
def test_adapters_hand_mosaic_the_pool_as_it_is():
    for adapter, args in on_large_pools(FP8):
        text = lower_for_hopper(adapter, *args)
        assert "@mosaic_gpu" in text
        lines = [x for x in text.splitlines() if "65536x" in x or "524288x" in x]
        operations = {word for x in lines for word in x.split() if word.startswith("stablehlo.")}
        assert operations <= {
            f"stablehlo.{x}" for x in ("reshape", "optimization_barrier", "custom_call")
        }


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP8])
def test_adapters_copy_no_pool(dtype):
    for adapter, args in on_large_pools(dtype):
        memory = jax.jit(adapter).lower(*args).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 20 * 2**20


Q, POOL = np.zeros((2, 4, 64), BF16), np.zeros((2, 6, 16, 64), BF16)
TABLE, LENS = np.int32([[0, 1], [2, 3]]), np.int32([20, 3])


def ragged(pool=POOL, table=TABLE, num_seqs=(2,), **options):
    return compat.ragged_paged_attention(Q, pool, LENS, table, [0, 1, 2], num_seqs, **options)


def gpu(q=Q, k=POOL, v=POOL, table=TABLE, lens=LENS, **options):
    return compat.gpu_paged_attention(q, k, v, table, lens, **options)


def tpu(k=POOL, v=POOL, lens=LENS, table=TABLE, **options):
    return compat.tpu_paged_attention(Q, k, v, lens, table, **options)


def expand(indptr=(0, 2, 3), indices=(7, 4, 9), last=(5, 16), **sizes):
    sizes = {"page_size": 16, "max_pages": 2} | sizes
    return compat.from_flashinfer_page_table(indptr, indices, last, **sizes)


UNSERVED = {
    "mask_value must be None or .* got 0.0": lambda: ragged(mask_value=0.0),
    "mask_value must be None or .* got -20": lambda: gpu(mask_value=-20),
    "mask_value must be None or .* got nan": lambda: tpu(mask_value=np.nan),
    "debug=True": lambda: gpu(debug=True),
    "v_scales_pages needs pools of float8": lambda: gpu(v_scales_pages=POOL[..., 0]),
}
BAD_CALLS = {
    "kv_pages must have dtype .* got uint8": lambda: ragged(POOL.astype(np.uint8)),
    "v_pages, like k_pages, must have dtype bfloat16": lambda: gpu(v=POOL.astype(INT8)),
    r"k_pages.scales must have shape \[2, 6, 16, 1\]": lambda: tpu(
        quantization_utils.QuantizedTensor(POOL.astype(INT8), POOL), POOL.astype(INT8)
    ),
    r"kv_pages must have shape \[pages, page_size, 2\*Hkv, D\]": lambda: ragged(POOL[0]),
    r"kv_pages must have 2\*Hkv heads": lambda: ragged(POOL[:, :, :3]),
    r"page_indices must have shape \[B, max_pages\]": lambda: ragged(table=LENS),
    r"num_seqs must have shape \[1\]": lambda: ragged(num_seqs=LENS),
    "sliding_window .* at least 1": lambda: ragged(sliding_window=0),
    "sm_scale must be a finite number, got None": lambda: ragged(sm_scale=None),
    r"v_pages must have shape \[2, 6, 16, 64\]": lambda: gpu(v=POOL[:1]),
    "its heads must divide the 4 of q": lambda: gpu(k=POOL.swapaxes(0, 1), v=POOL.swapaxes(0, 1)),
    r"block_tables must have shape \[2, max_pages\]": lambda: gpu(table=LENS, lens=TABLE),
    r"page_indices must have shape \[2, max_pages\]": lambda: tpu(lens=TABLE, table=LENS),
    "attn_logits_soft_cap must be a positive": lambda: tpu(attn_logits_soft_cap=0.0),
    r"k_scales_pages must have shape \[2, 6, 16\]": lambda: gpu(
        k=POOL.astype(FP8), v=POOL.astype(FP8), k_scales_pages=np.ones((6, 2, 16))
    ),
    r"indptr must have shape \[3\]": lambda: expand(indptr=[0, 2]),
    "max_pages must span at most": lambda: expand(max_pages=2**27),
    r"kv_lens must have shape \[2\]": lambda: compat.to_flashinfer_page_table(
        TABLE, [1], page_size=16
    ),
    "lse must have a floating-point dtype": lambda: compat.from_flashinfer_lse(LENS),
}


@pytest.mark.parametrize("message", UNSERVED | BAD_CALLS)
def test_refusal_names_the_callers_argument(message):
    with pytest.raises(NotImplementedError if message in UNSERVED else ValueError, match=message):
        (UNSERVED | BAD_CALLS)[message]()


def test_flashinfer_table_serves_decode_and_comes_back():
    problem = make_problem([100, 0, 16, 17, 1])
    counts = -(-problem.lens // 16)
    indices = np.concatenate([row[:n] for row, n in zip(problem.table, counts, strict=True)])
    compressed = np.cumsum([0, *counts]), indices, np.int32([4, 0, 16, 1, 1])
    table, lens = jax.jit(lambda *x: expand(*x, max_pages=7))(*compressed)
    assert lens.tolist() == problem.lens.tolist()
    problem.replace(table=np.asarray(table)).check("xla")

    back = functools.partial(compat.to_flashinfer_page_table, page_size=16)
    indptr, padded, last = jax.jit(back)(problem.table, problem.lens)
    for got, want in zip((indptr, padded[: len(indices)], last), compressed, strict=True):
        assert got.tolist() == want.tolist()
    assert (padded[len(indices) :] == -1).all()


@pytest.mark.parametrize(
    "fault",
    [
        {"last": (0, 16)},
        {"last": (17, 16)},
        {"max_pages": 1},
        {"indptr": (-1, 1, 2)},
        {"indptr": (3, 2, 3)},
    ],
    ids=str,
)
def test_bad_flashinfer_request_is_not_silently_shortened(fault):
    table, lens = expand(**fault)
    assert lens[1] == 16
    with pytest.raises(ValueError, match=r"kv_lens\[0\] is"):
        pa.check_page_table(pa.PagedKVCache.zeros(10, 16, 1, 64, BF16), table, lens)


def test_flashinfer_lse_is_base_two():
    problem = make_problem([64, 1, 0], q=0.0)
    _, lse = problem.decode("xla")
    theirs = jax.jit(compat.to_flashinfer_lse)(lse)
    np.testing.assert_allclose(theirs[:, 0, 0], [6, 0, -np.inf], atol=1e-6)
    np.testing.assert_allclose(jax.jit(compat.from_flashinfer_lse)(theirs), lse, atol=1e-6)
