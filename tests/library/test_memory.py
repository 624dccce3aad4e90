"""Every public function needs memory that is at most linear in its arguments.

Each is compiled at a usual size and at ten times that, in requests and in tokens at once, so that
anything which pairs the two grows a hundredfold.
"""

import functools
import inspect
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.support.call_shapes import spec
from tests.support.machine import KERNELS, on_gpu
from tests.support.problems import BF16, FP32

MIB = 2**20
PAGE, COLUMNS, HEADS, SIZE = 16, 64, 8, 128


def ints(*shape):
    return spec(shape, jnp.int32)


def floats(*shape):
    return spec(shape, BF16)


def traced_calls(times):
    """Returns a function and its arguments for each name. Pools are float32, which a CPU keeps."""
    size, tokens, pages = 256 * times, 8192 * times, 1024 * times
    table, lens, offsets = ints(size, COLUMNS), ints(size), ints(size + 1)
    pool, by_head = spec((pages, PAGE, 2, SIZE), FP32), spec((2, pages, PAGE, SIZE), FP32)
    cache, q, kv = pa.PagedKVCache(pool, pool), floats(size, HEADS, SIZE), floats(tokens, 2, SIZE)
    packed, each = floats(tokens, HEADS, SIZE), ints(tokens)
    state, x, gate = spec((size, 2, SIZE, SIZE), FP32), floats(size, 2, SIZE), floats(size, 2)
    head = {"A_log": np.zeros(2, FP32), "dt_bias": np.zeros(2, FP32)}
    call = functools.partial

    def in_one_shard(function, **options):
        mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
        sharded = call(function, axis_name="x", **options)
        return jax.shard_map(
            sharded, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
        )

    def flax(q, k, v, mask, backend=None):
        return pa.compat.flax_attention(q, k, v, mask=mask, is_causal=True, backend=backend)

    def prefill(q, k, v, offsets, backend=None):
        return pa.prefill(q, k, v, cu_q_lens=offsets, backend=backend)

    def conv(x, weight, history, slots, offsets, backend=None):
        return pa.causal_conv(x, weight, history, slots, cu_lens=offsets, backend=backend)

    def context_parallel(*args, backend=None):
        return in_one_shard(pa.context_parallel_decode, window=100, backend=backend)(*args)

    latent = pa.LatentCache(spec((pages, PAGE, SIZE), FP32))
    history = spec((size, 3, SIZE), FP32)
    prompts = floats(tokens, 2), floats(tokens, 2), state, lens, offsets
    dense = floats(1, tokens // 2, HEADS, SIZE)
    return {
        "append_kv": (pa.append_kv, cache, kv, kv, each),
        "append_latent": (pa.append_latent, latent, floats(tokens, SIZE), each),
        "causal_conv": (conv, floats(tokens, SIZE), floats(SIZE, 4), history, lens, offsets),
        "context_parallel_decode": (context_parallel, q, cache, table, lens),
        "context_parallel_slots": (
            in_one_shard(pa.context_parallel_slots, page_size=PAGE),
            table,
            each,
            each,
        ),
        "copy_slots": (pa.copy_slots, cache, each, each),
        "kda_decode": (call(pa.kda_decode, **head), x, x, x, gate, gate, state, lens),
        "kda_packed_decode": (
            call(pa.kda_packed_decode, **head),
            floats(size, 6 * SIZE),
            gate,
            gate,
            state,
            lens,
        ),
        "kda_packed_prefill": (
            call(pa.kda_packed_prefill, **head),
            floats(tokens, 6 * SIZE),
            *prompts,
        ),
        "kda_prefill": (call(pa.kda_prefill, **head), kv, kv, kv, *prompts),
        "merge_states": (pa.merge_states, floats(4, *packed.shape), spec((4, tokens, HEADS), FP32)),
        "paged_decode": (pa.paged_decode, q, cache, table, lens),
        "paged_prefill": (pa.paged_prefill, packed, cache, table, lens, offsets),
        "plan_decode": (
            call(pa.plan_decode, num_q_heads=HEADS, num_workers=1024 * times),
            lens,
            cache,
        ),
        "prefill": (prefill, packed, kv, kv, offsets),
        "read_kv": (pa.read_kv, cache, each),
        "select_tokens": (call(pa.select_tokens, top_k=256), q, latent, table, lens, lens),
        "sparse_decode": (pa.sparse_decode, q, cache, table, ints(size, 2048), lens),
        "token_positions": (call(pa.token_positions, num_tokens=tokens), lens, offsets),
        "token_slots": (call(pa.token_slots, page_size=PAGE), table, each, each),
        "flax_attention": (flax, dense, dense, dense, spec((1, 1, 1, tokens // 2), bool)),
        "from_flashinfer_lse": (pa.compat.from_flashinfer_lse, spec((tokens, HEADS), FP32)),
        "to_flashinfer_lse": (pa.compat.to_flashinfer_lse, spec((tokens, HEADS), FP32)),
        "from_flashinfer_page_table": (
            call(pa.compat.from_flashinfer_page_table, page_size=PAGE, max_pages=COLUMNS),
            *(offsets, ints(size * COLUMNS), lens),
        ),
        "to_flashinfer_page_table": (
            call(pa.compat.to_flashinfer_page_table, page_size=PAGE),
            table,
            lens,
        ),
        "gpu_paged_attention": (pa.compat.gpu_paged_attention, q, by_head, by_head, table, lens),
        "tpu_paged_attention": (pa.compat.tpu_paged_attention, q, by_head, by_head, lens, table),
        "ragged_paged_attention": (
            pa.compat.ragged_paged_attention,
            packed,
            pool,
            lens,
            table,
            offsets,
            ints(1),
        ),
        "ragged_paged_attention_v3": (
            pa.compat.ragged_paged_attention_v3,
            *(packed, kv, kv, spec((pages, PAGE, 4, 1, SIZE), FP32)),
            *(lens, ints(size * COLUMNS), offsets, ints(3)),
        ),
    }


def host_calls(times):
    size, tokens = 256 * times, 8192 * times
    pool = spec((size * COLUMNS, PAGE, 1, SIZE), BF16)
    cache, table = pa.PagedKVCache(pool, pool), np.arange(size * COLUMNS).reshape(size, COLUMNS)
    offsets, state = np.arange(size + 1) * 32, jnp.zeros((4 * size, 1, 1, 1))
    return {
        "check_offsets": (pa.check_offsets, offsets, tokens),
        "check_page_table": (pa.check_page_table, cache, table, np.full(size, 1000)),
        "check_slots": (pa.check_slots, cache, np.arange(tokens)),
        "check_state_indices": (pa.check_state_indices, state, np.arange(4 * size).reshape(-1, 4)),
    }


TRACED = traced_calls(1)
WITH_KERNELS = [
    name
    for name, (function, *_) in TRACED.items()
    if "backend" in inspect.signature(function).parameters and "slots" not in name
]


def assert_linear(usual, tenfold):
    """Blocks of a fixed size come and go with the shape, and are allowed for."""
    assert tenfold <= 12 * usual + 4 * MIB, f"{usual / MIB:.1f} MiB became {tenfold / MIB:.1f}."


def temporary_bytes(name, times, backend):
    function, *args = traced_calls(times)[name]
    if name in WITH_KERNELS:
        function = functools.partial(function, backend=backend)
    if backend != "xla":  # The kernels take keys in the dtype of q.
        args = map(narrow, args)
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def narrow(argument):
    pool_rank = 3 if isinstance(argument, pa.LatentCache) else 4
    return jax.tree.map(lambda x: floats(*x.shape) if x.ndim >= pool_rank else x, argument)


def test_every_public_function_is_here():
    public = [(name, getattr(x, name)) for x in (pa, pa.compat) for name in x.__all__]
    functions = {name for name, x in public if inspect.isfunction(x)}
    assert functions == {*TRACED, *host_calls(1)}


@pytest.mark.parametrize("name", TRACED)
def test_temporary_memory_is_linear(name):
    assert_linear(*(temporary_bytes(name, times, "xla") for times in (1, 10)))


@pytest.mark.parametrize("kernel", on_gpu(*KERNELS))
@pytest.mark.parametrize("name", WITH_KERNELS)
def test_temporary_memory_of_a_kernel_is_linear(name, kernel):
    assert_linear(*(temporary_bytes(name, times, kernel) for times in (1, 10)))


def test_token_positions_needs_a_few_words_for_each_token():
    assert temporary_bytes("token_positions", 10, "xla") < 81920 * 32


@pytest.mark.parametrize("name", host_calls(1))
def test_host_memory_is_linear(name):
    peaks = []
    for times in (1, 10):
        function, *args = host_calls(times)[name]
        function(*args)  # The first call compiles.
        tracemalloc.start()
        function(*args)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert_linear(*peaks)
