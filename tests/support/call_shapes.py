"""Calls on shapes alone, for the compile checks. Each is a function and its arguments."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp

import pallas_attn as pa
from pallas_attn.core.backends import Variant
from pallas_attn.ops.decode import stages
from tests.support.problems import BF16, FP32

spec = jax.ShapeDtypeStruct


def sizes(head_dim):
    return head_dim if isinstance(head_dim, tuple) else (head_dim, head_dim)


DS_MLA = jnp.uint8  # As the dtype of a latent cache.


def decode(size, q_len, heads, head_dim, page_size, dtype, cache_dtype, layout="NHD", **options):
    """`head_dim` is one size, or those of a key and of a value. The layout may be "latent"."""
    head_dim, value_dim = sizes(head_dim)
    kind = {"value_dim": value_dim, "per_token_scales": jnp.dtype(cache_dtype).itemsize == 1}
    if cache_dtype is DS_MLA:
        kind = {"value_dim": value_dim, "format": "fp8_ds_mla"}
    if layout == "latent":
        zeros = functools.partial(pa.LatentCache.zeros, 4096, page_size, head_dim)
        options = {"scale": 0.1} | options
    else:
        shape = (4096, page_size, heads[1], head_dim)
        zeros = functools.partial(pa.PagedKVCache.zeros, *shape, layout=layout)
    cache = jax.eval_shape(lambda: zeros(cache_dtype, **kind))
    q = spec((size, q_len, heads[0], head_dim), dtype)
    args = (q, cache, spec((size, 512), jnp.int32), spec((size,), jnp.int32))
    return functools.partial(pa.paged_decode, **options), args


def sharing(*shape, with_planner=False, **options):
    """`decode` on a plan that holds the table. Its planner's kernels are left out unless asked."""
    call, args = decode(*shape, **options)

    def step(q, cache, table, lens, backend=None):
        planned = {"num_q_heads": q.shape[2], "q_len": q.shape[1], "window": options.get("window")}
        finding = stages.call if with_planner else lambda *_: jnp.resize(table, 2**12)
        with mock.patch.object(stages, "call", finding):
            plan = pa.plan_decode(lens, cache, **planned, page_table=table)
        return call(q, cache, None, plan, backend=backend)

    return step, args


def paged_prefill(
    heads, head_dim, page_size, dtype, cache_dtype, layout="NHD", tokens=4096, **options
):
    call, (q, *rest) = decode(
        64, 1, heads, head_dim, page_size, dtype, cache_dtype, layout, **options
    )
    args = (spec((tokens, *q.shape[2:]), dtype), *rest, spec((65,), jnp.int32))
    return functools.partial(pa.paged_prefill, **call.keywords), args


def sparse(
    rows, heads, head_dim, page_size, dtype, cache_dtype, *, window=None, width=2051, **options
):
    call, (q, cache, table, ids) = decode(
        rows, 1, heads, head_dim, page_size, dtype, cache_dtype, **options
    )
    args = (spec((rows, *q.shape[2:]), dtype), cache, table, spec((rows, width), jnp.int32), ids)
    return functools.partial(pa.sparse_decode, **call.keywords), args


def select(rows, heads, width, dtype, cache_dtype, *, chunks=True, capacity=2**15, top_k=2048):
    _, (_, cache, _, _) = decode(1, 1, (1, 1), width, 64, dtype, cache_dtype, "latent")
    counts = spec((rows,), jnp.int32)
    table = spec((8 if chunks else rows, capacity // 64), jnp.int32)

    def step(q, weights, *rest, backend=None):
        return pa.select_tokens(q, *rest, top_k=top_k, weights=weights, backend=backend)

    queries = spec((rows, heads, width), dtype), spec((rows, heads), FP32)
    return step, (*queries, cache, table, counts, counts if chunks else None)


def append(tokens, head_dim, cache_dtype, layout="NHD"):
    _, (_, cache, _, _) = decode(1, 1, (8, 8), head_dim, 16, BF16, cache_dtype, layout)
    slots = spec((tokens,), jnp.int32)
    if layout == "latent":
        return pa.append_latent, (cache, spec((tokens, head_dim), BF16), slots)
    return pa.append_kv, (cache, *[spec((tokens, 8, head_dim), BF16)] * 2, slots)


def merge(*shape):
    return pa.merge_states, (spec(shape, BF16), spec(shape[:-1], FP32))


def prefill(tokens, heads, head_dim, **options):
    head_dim, value_dim = sizes(head_dim)
    q, k = (spec((2, tokens, count, head_dim), BF16) for count in heads)
    v = spec((*k.shape[:-1], value_dim), BF16)
    return functools.partial(pa.prefill, **options), (q, k, v)


def kda(size, tokens, dims, layout, state_dtype, *, per_head=False, **options):
    gates = (32,) if per_head else (32, dims[0])
    shapes = (2 * 16 * dims[0] + 32 * dims[1],), gates, (32,)
    state = spec((1024, 32, *(dims if layout == "kv" else dims[::-1])), state_dtype)
    args = (*(spec((size, tokens, *x), BF16) for x in shapes), spec((size, tokens), jnp.int32))

    def step(state, mixed_qkv, a, b, slots, a_log, dt_bias, sinks=None, backend=None):
        gate = {"A_log": a_log, "dt_bias": dt_bias, "state_layout": layout} | options
        return pa.kda_packed_decode(mixed_qkv, a, b, state, slots, **gate, backend=backend)

    return step, (state, *args, spec((32,), FP32), spec(gates, BF16))


def kda_prefill(
    size,
    tokens,
    heads,
    dims,
    layout="vk",
    state_dtype=FP32,
    dtype=BF16,
    *,
    per_head=False,
    gate_dtype=BF16,
    **options,
):
    gates = (heads[1],) if per_head else (heads[1], dims[0])
    shapes = (2 * heads[0] * dims[0] + heads[1] * dims[1],), gates, heads[1:]
    state = spec((1024, heads[1], *(dims if layout == "kv" else dims[::-1])), state_dtype)
    rows = map(spec, [(tokens, *x) for x in shapes], (dtype, gate_dtype, gate_dtype))
    batch = spec((size,), jnp.int32), spec((size + 1,), jnp.int32), spec((size,), bool)

    def step(state, mixed_qkv, a, b, slots, cu_lens, fresh, a_log, dt_bias, backend=None):
        gate = {"A_log": a_log, "dt_bias": dt_bias, "state_layout": layout} | options
        call = mixed_qkv, a, b, state, slots, cu_lens
        return pa.kda_packed_prefill(*call, fresh=fresh, **gate, backend=backend)

    return step, (state, *rows, *batch, spec(heads[1:], FP32), spec(gates, FP32))


def conv(size, leading, channels, *, width=4, dtype=BF16, drafts=False):
    """With one `leading` axis that is not `size`, the requests are packed."""
    packed = leading[0] != size
    indices = spec(leading if drafts else (size,), jnp.int32)
    keywords = {"fresh": spec((size,), bool), "bias": spec((channels,), FP32)}
    keywords |= {"cu_lens": spec((size + 1,), jnp.int32)} if packed else {}
    keywords |= {"num_accepted": spec((size,), jnp.int32)} if drafts else {}

    def step(history, x, weight, indices, keywords, backend=None):
        return pa.causal_conv(x, weight, history, indices, **keywords, backend=backend)

    shapes = (1024, width - 1, channels), (*leading, channels), (channels, 1, width)
    return step, (*(spec(shape, dtype) for shape in shapes), indices, keywords)


def masked(call, *, tree=False):
    """An attention call under `key_ranges`, or a tree."""
    function, (q, *args) = call
    ranges = (spec(q.shape[:-2], jnp.int32),) * 2

    def step(q, mask, *args, backend=None):
        return function(q, *args, **mask, backend=backend)

    mask = {"tree_mask": spec((*q.shape[:2], q.shape[1]), bool)} if tree else {"key_ranges": ranges}
    return step, (q, mask, *args)


def backward(call):
    """`prefill`, and the gradients of its q, k and v."""
    function, args = call

    def step(*primals, backend=None):
        results, pull_back = jax.vjp(functools.partial(function, backend=backend), *primals)
        return pull_back(results)

    return step, args


def extras(num_q_heads):
    return {"window": 4096, "soft_cap": 50.0, "sinks": jnp.zeros(num_q_heads), "return_lse": True}


def variant(backend, **changes):
    """Returns a `backend=` that changes those fields of the config that the rule chooses."""
    return Variant(backend, functools.partial(dataclasses.replace, **changes))


def config_of(backend, function, args):
    """Returns the config that a back end's rule chooses for a call, and traces no kernel."""

    def stop(config):
        raise InterruptedError(config)

    try:
        jax.eval_shape(functools.partial(function, backend=Variant(backend, stop)), *args)
    except InterruptedError as stopped:
        return stopped.args[0]
    raise ValueError("The call chose no config.")
