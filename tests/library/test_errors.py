"""Bad input gets an error that names the argument."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.library.calls import (
    CACHE,
    LAYERED,
    LENS,
    NEW,
    ONE,
    POOL,
    TABLE,
    VECTORIZED_K,
    Q,
    decode,
    decode_from,
    dense,
    in_shards,
    packed,
    paged,
    plan,
    sparse,
    zeros,
)
from tests.support.machine import lower_for_hopper, needs_mosaic
from tests.support.problems import BF16, FP8, FP16, FP32, assert_same_bits, make_problem

BAD_CALLS = {
    "return_lse must be True or False, got a traced array. .* static_argnames": lambda: jax.jit(
        lambda flag: decode(return_lse=flag)
    )(True),
    "return_lse must be True or False, got str 'no'": lambda: decode(return_lse="no"),
    "return_lse must be True or False, got NoneType": lambda: packed(return_lse=None),
    "return_lse must be True or False, got list": lambda: paged(return_lse=[False]),
    "return_lse must be True or False, got float": lambda: sparse(return_lse=0.5),
    "return_lse must be True or False, got ndarray": lambda: in_shards(return_lse=LENS > 5),
    "cache.v must have a head size of at least 1": lambda: decode_from(POOL, POOL[..., :0]),
    r"^v must have a head size of at least 1, got \[16, 2, 0\]": lambda: packed(v=POOL[0, ..., :0]),
    "^value_dim must be an integer of at least 1, got 0": lambda: zeros(value_dim=0),
    "page_size must be at most 2147483647": lambda: pa.token_slots(
        TABLE, [0], [0], page_size=2**31
    ),
    "page_size must be at most 2147483647, as indices are int32": lambda: pa.PagedKVCache.zeros(
        1, 2**31, 1, 64, BF16
    ),
    "num_tokens must be at most": lambda: pa.token_positions(LENS, [0, 1, 2], num_tokens=2**31),
    "q_len must be at most": lambda: plan(q_len=2**31),
    "num_layers must be at most": lambda: zeros(num_layers=2**31),
    "dtype must be jnp.bfloat16 or .*, got bf16": lambda: zeros(dtype="bf16"),
    "dtype must be jnp.bfloat16 or .*, got None": lambda: zeros(dtype=None),
    "soft_cap must be a positive number or None, got 1000": lambda: decode(soft_cap=10**400),
    "axis_name must be an axis of an enclosing jax.shard_map": lambda: in_shards(axis_name="y"),
    "stripe_pages must divide the 2 columns": lambda: in_shards(stripe_pages=3),
    "tokens per request in q must be": lambda: in_shards(Q[:, None][:, :0]),
    "value_dim must be head_dim": lambda: zeros(layout="interleaved", value_dim=32),
    "num_tokens must be an integer of at least 0, got -1": lambda: pa.token_positions(
        LENS, [0, 1, 2], num_tokens=-1
    ),
    r"q must have shape \[R, Hq, 64\]": lambda: sparse(Q[:, None]),
    "heads in q must be a multiple of the cache's 2 KV heads, got 1": lambda: sparse(Q[:, :1]),
    r"indices must have shape \[2, S\] or \[2, 2, S\] \(one row for each": lambda: sparse(
        indices=LENS
    ),
    "indices must have an integer dtype": lambda: sparse(indices=TABLE > 0),
    r"page_table must have shape \[2, max_pages\] .* pass request_ids": lambda: sparse(
        table=TABLE[:1]
    ),
    r"page_table must have shape \[B, max_pages\]": lambda: sparse(table=LENS, request_ids=LENS),
    r"request_ids must have shape \[2\]": lambda: sparse(request_ids=[0]),
    "request_ids must have an integer dtype": lambda: sparse(request_ids=[0.0, 1.0]),
    "split_size .* got -1": lambda: sparse(split_size=-1),
    r"q must have shape \[B, Sq, Hq, D\] or \[N, Hq, D\]": lambda: packed(Q[0]),
    r"k must have shape \[1, Skv, Hkv, 64\] \(to match q": lambda: dense(k=POOL[:2]),
    r"k must have shape \[M, Hkv, 64\]": lambda: packed(k=POOL),
    r"v must have shape \[16, 2, D\]": lambda: packed(v=POOL[0, :9]),
    "v, like k, must have dtype bfloat16": lambda: packed(v=POOL[0].astype(FP16)),
    "k must have dtype .* got uint8": lambda: packed(k=POOL[0].astype(np.uint8)),
    "heads in q must be a multiple of the 2 in k": lambda: packed(Q[:, :3]),
    "no head may be empty": lambda: packed(k=POOL[0, :, :0], v=POOL[0, :, :0]),
    "k must have at most 1073741824 tokens": lambda: jax.eval_shape(
        packed, Q, *[jax.ShapeDtypeStruct((2**30 + 1, 1, 64), BF16)] * 2
    ),
    "cu_q_lens is needed, since q .* is packed": lambda: packed(cu_q_lens=None),
    "cu_kv_lens is needed, since q has 2 tokens and k has 16": lambda: packed(cu_kv_lens=None),
    "cu_q_lens must have at least one entry": lambda: packed(cu_q_lens=LENS[:0]),
    r"cu_q_lens must have shape \[B \+ 1\]": lambda: packed(cu_q_lens=TABLE),
    r"cu_kv_lens must have shape \[2\]": lambda: packed(cu_kv_lens=[0, 1, 2]),
    "kv_starts is for dense batches": lambda: packed(kv_starts=[0]),
    "cu_q_lens is for packed batches": lambda: dense(cu_q_lens=[0, 2]),
    r"q_lens must have shape \[1\]": lambda: dense(q_lens=LENS),
    "kv_lens must have an integer dtype": lambda: dense(kv_lens=[1.0]),
    "causal must be True or False, got NoneType": lambda: dense(causal=None),
    "causal .* static_argnames": lambda: jax.jit(lambda causal: paged(causal=causal))(True),
    "window .* got -2": lambda: paged(window=-2),
    r"sinks must have shape \[4\] .* got \[3\]": lambda: dense(sinks=np.zeros(3)),
    r"q must have shape \[N, Hq, 64\]": lambda: paged(Q[None]),
    "cache's 2 KV heads, got 1": lambda: paged(Q[:, :1]),
    "page_table must have .*one row for each entry of kv_lens": lambda: paged(table=TABLE[:1]),
    r"cu_q_lens must have shape \[3\] \(one more entry": lambda: paged(offsets=[1, 2]),
    "offsets must start with 0": lambda: pa.check_offsets([1, 2], 2),
    r"offsets\[1\] is 3, but must be in \[0, 2\]": lambda: pa.check_offsets([0, 3], 2),
    "num_tokens must have an integer dtype": lambda: pa.check_offsets([0, 3], np.nan),
    "num_tokens must be an array, got NoneType": lambda: pa.check_offsets([0, 3], None),
    r"num_tokens must have shape \[\], got \[2\]": lambda: pa.check_offsets([0, 3], (4, 8)),
    "num_tokens must be an integer of at least 0": lambda: pa.check_offsets([0], -1),
    "q_len and cu_q_lens each": lambda: pa.check_page_table(
        CACHE, TABLE, LENS, q_len=2, cu_q_lens=[0, 1, 2]
    ),
    r"q must have shape \[B, Hq, 64\] or .* got \[2, 4, 32\]": lambda: decode(Q[..., :32]),
    "q must have dtype .* got int8": lambda: decode(Q.astype(np.int8)),
    "q must be an array, got NoneType": lambda: decode(None),
    "heads in q must be a multiple of the cache's 2 KV heads, got 3": lambda: decode(Q[:, :3]),
    r"page_table must have shape \[2, max_pages\]": lambda: decode(table=TABLE[:1]),
    "page_table must have an integer dtype": lambda: decode(table=TABLE / 1),
    "page_table must have at least one column": lambda: decode(table=TABLE[:, :0]),
    r"kv_lens must have shape \[2\]": lambda: decode(lens=5),
    "window .* at least 1, got 0": lambda: decode(window=0),
    "window .* got -1": lambda: decode(window=-1),
    "window .* static_argnames": lambda: jax.jit(lambda w: decode(window=w))(4),
    "num_splits .* got 1.5": lambda: decode(num_splits=1.5),
    "split_size .* got 0": lambda: decode(split_size=0),
    "max_kv_len .* got True": lambda: decode(max_kv_len=True),
    "num_splits and split_size each": lambda: decode(num_splits=2, split_size=64),
    "soft_cap must be a positive number or None, got 0": lambda: decode(soft_cap=0),
    "scale must be a finite number": lambda: decode(scale=np.nan),
    r"scale must have shape \[\]": lambda: decode(scale=jnp.ones(4)),
    r"sinks must have shape \[4\]": lambda: decode(sinks=np.zeros(2)),
    "backend must be .* got 'cuda'": lambda: decode(backend="cuda"),
    "layer was given": lambda: decode(layer=0),
    "layer is needed": lambda: decode(cache=LAYERED),
    r"layer must be in \[0, 1\), got 1": lambda: decode(cache=LAYERED, layer=1),
    "made for window None, but this call has 8": lambda: decode(lens=plan(), window=8),
    "made for window 8, but this call has None": lambda: decode(lens=plan(window=8)),
    "made for q_len 2, but this call has 1": lambda: decode(lens=plan(q_len=2)),
    "made for num_q_heads 8, but this call has 4": lambda: decode(lens=plan(num_q_heads=8)),
    "made for num_kv_heads 2": lambda: decode(
        cache=pa.PagedKVCache(*[POOL[:, :, :1]] * 2), lens=plan()
    ),
    "a plan and num_splits each": lambda: decode(lens=plan(), num_splits=2),
    "a plan and split_size each": lambda: decode(lens=plan(), split_size=64),
    "num_q_heads must be a multiple": lambda: plan(num_q_heads=5),
    "num_workers .* got 0": lambda: plan(num_workers=0),
    "max_splits .* got 0": lambda: plan(max_splits=0),
    r"kv_lens must have shape \[B\]": lambda: plan(TABLE),
    "cache must be a PagedKVCache or a LatentCache, got tuple": lambda: decode(cache=(POOL, POOL)),
    "layout must be one of .* got 'nhd'": lambda: pa.PagedKVCache(POOL, POOL, layout="nhd"),
    r"cache.k must have shape \[page, token, head, channel\]": lambda: decode_from(POOL[0], POOL),
    r"cache.v must have shape \[6, 16, 2, 64\]": lambda: decode_from(POOL, POOL[:5]),
    "cache.v, like cache.k, must have dtype bfloat16": lambda: decode_from(POOL, POOL.astype(FP16)),
    "cache.v must be None": lambda: decode_from(POOL, POOL, layout="interleaved"),
    "cache.k needs 2.Hkv heads": lambda: decode_from(POOL[:, :, :1], None, layout="interleaved"),
    "cache.k must not have an empty axis": lambda: decode_from(POOL[:0], POOL[:0]),
    "cache.v is transposed": lambda: decode_from(VECTORIZED_K, VECTORIZED_K, layout="vectorized"),
    "cache.k_scale is for FP8": lambda: decode_from(POOL, POOL, ONE),
    "cache.k_scale must be an array, got float": lambda: decode_from(*[POOL.astype(FP8)] * 2, 0.5),
    r"cache.v_scale must have shape \[\] or \[2\] or \[6, 2, 16\]": lambda: decode_from(
        *[POOL.astype(FP8)] * 2, ONE, np.ones((6, 16, 2), FP32)
    ),
    "dtype must be jnp.bfloat16 or .* got int16": lambda: zeros(dtype=np.int16),
    "num_pages must be an integer of at least 1": lambda: zeros(num_pages=0),
    "per_token_scales needs dtype": lambda: zeros(per_token_scales=True),
    "head_dim must be a multiple of 8": lambda: zeros(head_dim=20, layout="vectorized"),
    r"k must have shape \[2, 2, 64\]": lambda: pa.append_kv(CACHE, NEW, NEW, [0, 1]),
    "v must have dtype .* got float8": lambda: pa.append_kv(CACHE, NEW, NEW.astype(FP8), [0]),
    r"slots must have shape \[N\]": lambda: pa.append_kv(CACHE, NEW, NEW, [[0]]),
    r"positions must have shape \[2\]": lambda: pa.token_slots(TABLE, [0, 1], [0], page_size=16),
    r"lses must have shape \[2, 4\]": lambda: pa.merge_states(Q, np.zeros((4, 2))),
    "outs must have shape .* S >= 1": lambda: pa.merge_states(Q[:0], np.zeros((0, 4))),
    r"kv_lens\[0\] is 33, but must be in \[0, 32\]": lambda: pa.check_page_table(
        CACHE, TABLE, [33, 0]
    ),
    r"kv_lens\[1\] is -2": lambda: pa.check_page_table(CACHE, TABLE, [0, -2]),
    r"page_table\[0, 1\] is 6": lambda: pa.check_page_table(CACHE, TABLE + 5, [17, 0]),
    r"slots\[1\] is 96, past the pool": lambda: pa.check_slots(CACHE, [0, 96]),
    "slots is traced": lambda: jax.jit(lambda slots: pa.check_slots(CACHE, slots))(LENS),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_call_is_named(message):
    with pytest.raises(ValueError, match=message):
        BAD_CALLS[message]()


def test_a_flag_may_be_any_concrete_boolean():
    for flag in (np.True_, np.array(True), jnp.array(True)):
        assert len(decode(return_lse=flag, backend="xla")[1].shape) == 2


@pytest.mark.parametrize("nothing", [[], (), np.array([])], ids=repr)
def test_an_empty_list_is_an_empty_batch(nothing):
    none, tokens = NEW[:0], {"page_size": 16}
    assert decode(Q[:0], table=nothing, lens=nothing).shape == (0, 4, 64)
    assert decode(Q[:0], table=nothing, lens=plan(nothing)).shape == (0, 4, 64)
    assert paged(Q[:0], nothing, nothing, [0]).shape == (0, 4, 64)
    assert sparse(Q[:0], TABLE, nothing, nothing).shape == (0, 4, 64)
    assert dense(Q[None][:0], POOL[:0], POOL[:0], q_lens=nothing).shape == (0, 2, 4, 64)
    assert pa.token_slots(TABLE, nothing, nothing, **tokens).shape == (0,)
    assert pa.token_positions(nothing, [0], num_tokens=2)[0].tolist() == [-1, -1]
    assert_same_bits(pa.append_kv(CACHE, none, none, nothing), CACHE)
    pa.check_slots(CACHE, nothing)
    pa.check_page_table(CACHE, nothing, nothing)


def test_value_checks_ignore_dead_entries_only():
    problem = make_problem([100, 0, 17], window=20, q_len=2)
    problem.table[0, :4] = -1
    pa.check_page_table(*problem.args[1:], window=20, q_len=2)
    pa.check_slots(CACHE, [-1, 95, -1, 0])
    with pytest.raises(ValueError, match=r"page_table\[0, 3\] is -1"):
        pa.check_page_table(*problem.args[1:], window=36, q_len=2)


def test_value_checks_follow_each_request_of_a_prefill():
    table, lens = [[-1, 1], [-1, -1]], [30, 9]
    pa.check_offsets([0, 5, 5], 5)
    pa.check_offsets([0, 5, 5], jnp.int32(5))  # As jax.debug.callback passes it.
    pa.check_page_table(CACHE, table, lens, cu_q_lens=[0, 5, 5], window=10)
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] is -1"):
        pa.check_page_table(CACHE, table, lens, cu_q_lens=[0, 6, 6], window=10)


def test_grad_of_a_paged_function_says_what_to_train_with():
    for function, advice in (
        (lambda x: decode(Q + x.astype(BF16)), "pallas_attn.prefill"),
        (lambda x: paged(Q + x.astype(BF16)), "pallas_attn.prefill"),
        (lambda x: sparse(Q + x.astype(BF16)), "pallas_attn.prefill"),
        (lambda x: pa.append_kv(CACHE, NEW.astype(FP32) + x, NEW, [0]).k, "train with"),
    ):
        with pytest.raises(NotImplementedError, match=f"for inference.*{advice}") as caught:
            jax.grad(lambda x, function=function: function(x).astype(FP32).sum())(ONE)
        assert isinstance(caught.value, ValueError)


@needs_mosaic
def test_oversized_scratch_is_refused_with_a_size_that_fits():
    q, table = (
        jax.ShapeDtypeStruct((256, 32, 64), BF16),
        jax.ShapeDtypeStruct((256, 8192), np.int32),
    )

    def lower(**split):
        return lower_for_hopper(lambda q, t: decode(q, CACHE, t, t[:, 0], **split), q, table)

    with pytest.raises(ValueError, match=r"split_size=1 needs .* one request .*split_size=2 "):
        lower(split_size=1)
    with pytest.raises(ValueError, match=r"num_splits=1000 needs .* num_splits=496"):
        lower(num_splits=1000)
    assert "mosaic_gpu" in lower(split_size=64)
