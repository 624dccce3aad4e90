"""The self-check's rows for the caches and attention."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from pallas_attn.self_check.check import BF16_LIMIT, Check

_LENS, _Q_LENS, _SELECTED = (300, 37, 0), (20, 3, 0), 60
_LONG_LENS = (1100, 37, 0)  # Prefill splits the first of these, and merges it in among the others.
_Q_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 8, 2, 128, 64
_LATENT, _WIDTH, _LATENT_SCALE = 512, 576, 0.05
_PROMPT, _FORKED_PAGES = 850, 17
_FP8_LIMIT = 2.0**-4

_Results = tuple[np.ndarray, np.ndarray]  # The output and the log-sum-exp.


def checks() -> Iterator[Check]:
    """Yields the rows."""
    rng = np.random.default_rng(0)
    lens = np.array(_LENS)
    width = -(-lens.max() // _PAGE_SIZE)
    table = rng.permutation(len(lens) * width).reshape(len(lens), width)
    requests = np.repeat(np.arange(len(lens)), lens)
    positions = np.concatenate([np.arange(n) for n in lens])
    pages = table[requests, positions // _PAGE_SIZE]
    offsets = positions % _PAGE_SIZE
    slots = pages * _PAGE_SIZE + offsets
    find = functools.partial(pa.token_slots, page_size=_PAGE_SIZE)
    yield Check("token_slots", find, (table, requests, positions), slots, limit=0)

    q = rng.normal(size=(len(lens), _Q_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)
    k, v = rng.normal(size=(2, len(slots), _KV_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)

    def tokens(cache: pa.PagedKVCache) -> np.ndarray:
        """Returns the real keys and values, as [2, tokens, Hkv, D]."""
        stored = np.array([cache.k, cache.v]).astype(np.float64)[:, pages, offsets]
        if cache.k_scale is None:
            return stored
        scales = np.array([cache.k_scale, cache.v_scale]).swapaxes(2, 3)[:, pages, offsets]
        return stored * scales[..., None]

    cu_q_lens = np.cumsum([0, *_Q_LENS])
    chunks = rng.normal(size=(cu_q_lens[-1], _Q_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)

    indices = rng.integers(-9, lens[:, None], (len(lens), _SELECTED))  # Negative ones are skipped.

    def chosen(b: int) -> np.ndarray:
        return np.flatnonzero(requests == b)[indices[b][indices[b] >= 0]]

    def planned(q: jax.Array, cache: pa.PagedKVCache, table: Any, lens: Any, **options: Any) -> Any:
        plan = pa.plan_decode(lens, cache, num_q_heads=_Q_HEADS)
        return pa.paged_decode(q, cache, table, plan, **options)

    for name, dtype, limit in (("bf16", jnp.bfloat16, 0), ("FP8", jnp.float8_e4m3fn, _FP8_LIMIT)):
        shape = (table.size, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM)
        cache = pa.PagedKVCache.zeros(*shape, dtype, per_token_scales=name == "FP8")
        new = (cache, k, v, slots)
        stored = np.array([k, v])
        yield append_check(f"append_kv, {name}", pa.append_kv, new, stored, limit, tokens)
        cache = pa.append_kv(*new, backend="xla")

        want = attend_each(q, [tokens(cache)[:, requests == b] for b in range(len(lens))])
        args = (q, cache, table, lens)
        yield attention_check(f"plan_decode + paged_decode, {name}", planned, args, want)
        split = functools.partial(pa.paged_decode, split_size=128)  # It cuts only one request.
        yield attention_check(f"paged_decode, split, {name}", split, args, want)

        want = attend_each(q, [tokens(cache)[:, chosen(b)] for b in range(len(lens))])
        selection = (q, cache, table, indices)
        yield attention_check(f"sparse_decode, {name}", pa.sparse_decode, selection, want)

        want = _attend_chunks(chunks, tokens(cache), _LENS)
        batch = (chunks, cache, table, lens, cu_q_lens)
        yield attention_check(f"paged_prefill, {name}", pa.paged_prefill, batch, want)

    empty = pa.PagedKVCache.zeros(*shape, jnp.bfloat16, layout="vectorized")
    args = (q, pa.append_kv(empty, k, v, slots, backend="xla"), table, lens)
    want = attend_each(
        q, [np.array([k, v], np.float64)[:, requests == b] for b in range(len(lens))]
    )
    yield attention_check("paged_decode, vectorized", pa.paged_decode, args, want)

    yield from _mask_checks(table, slots, np.array([k, v]), tokens)
    yield from _latent_checks(table, slots)

    long = rng.normal(size=(2, sum(_LONG_LENS), _KV_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)
    packing = {"cu_q_lens": cu_q_lens, "cu_kv_lens": np.cumsum([0, *_LONG_LENS])}
    packed: Any = functools.partial(pa.prefill, **packing)
    want = _attend_chunks(chunks, long, _LONG_LENS)
    yield attention_check("prefill, packed, split", packed, (chunks, *long), want)

    outs = rng.standard_normal((4, _Q_HEADS, _HEAD_DIM), np.float32)
    lses = rng.normal(size=(4, _Q_HEADS))
    total = np.exp(lses).sum(axis=0)
    want = np.einsum("sh,shd->hd", np.exp(lses) / total, outs), np.log(total)
    yield Check("merge_states", pa.merge_states, (outs, lses), want, 1e-5, has_kernel=True)

    yield from _rollout_checks()


def _mask_checks(
    table: np.ndarray, slots: np.ndarray, new: np.ndarray, read: Callable[[Any], np.ndarray]
) -> Iterator[Check]:
    """The first request's last tokens see ranges with gaps between them, or are a tree."""
    rng = np.random.default_rng(0)
    length = _LENS[0]
    q = rng.normal(size=(4, _Q_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)

    def filled(dtype: Any) -> tuple[tuple[Any, ...], np.ndarray]:
        shape = (table.size, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM)
        cache = pa.PagedKVCache.zeros(*shape, dtype, per_token_scales=True)
        cache = pa.append_kv(cache, new[0], new[1], slots, backend="xla")
        return (cache, table[:1], np.array([length])), read(cache)[:, :length]

    batch, tokens = filled(jnp.int8)
    starts, stops = np.array([[200, 0, 9, 5], [length, 70, 9, 6]])
    want = attend_each(q, [tokens[:, i:j] for i, j in zip(starts, stops, strict=True)])
    ranged: Any = functools.partial(pa.paged_prefill, key_ranges=(starts, stops))
    yield attention_check(
        "paged_prefill, key_ranges, int8", ranged, (q, *batch, np.array([0, 4])), want
    )

    batch, tokens = filled(jnp.float8_e5m2)
    tree = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]], bool)
    seen = np.pad(tree, ((0, 0), (length - len(tree), 0)), constant_values=True)
    out, lse = attend_each(q, [tokens[:, row] for row in seen])
    drafts: Any = functools.partial(pa.paged_decode, tree_mask=tree[None])
    yield attention_check(
        "paged_decode, tree, e5m2", drafts, (q[None], *batch), (out[None], lse[None])
    )


def _rollout_checks() -> Iterator[Check]:
    """Four rows fork from one prompt. In Mosaic, a shared latent has a launch of its own."""
    rng = np.random.default_rng(0)
    lens = np.full(4, _PROMPT)
    positions = np.arange(_PROMPT)

    def fork(cache: Any) -> tuple[Any, jax.Array]:
        pages = pa.PageAllocator.empty(_FORKED_PAGES, _PAGE_SIZE, len(lens), _FORKED_PAGES)
        pages, _ = pages.reserve(
            np.array([_PROMPT, 0, 0, 0])
        )  # It takes the first pages, in order.
        pages, src, dst, _ = pages.fork(np.array([-1, 0, 0, 0]), lens)
        return pa.copy_slots(cache, src, dst), pages.table

    def last_row(cache: Any) -> Any:
        cache, table = fork(cache)
        slots = pa.token_slots(table, np.full(_PROMPT, 3), positions, page_size=_PAGE_SIZE)
        return pa.read_kv(cache, slots)

    def shared(q: jax.Array, cache: Any, table: Any, **options: Any) -> Any:
        """With all of a GPU's workers, so short a prefix would not be worth sharing."""
        plan = pa.plan_decode(lens, cache, num_q_heads=q.shape[1], page_table=table, num_workers=2)
        return pa.paged_decode(q, cache, None, plan, scale=_LATENT_SCALE, **options)

    pools = rng.normal(size=(2, _FORKED_PAGES, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM))
    pools = pools.astype(jnp.bfloat16)
    tokens = pools.reshape(2, -1, _KV_HEADS, _HEAD_DIM)[:, :_PROMPT]
    cache = pa.PagedKVCache(*pools)
    yield Check("fork + copy_slots + read_kv", last_row, (cache,), tuple(tokens), limit=0)

    q = rng.normal(size=(len(lens), _Q_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)
    want = attend_each(q, [tokens] * len(lens), _LATENT_SCALE)
    yield attention_check("paged_decode, shared prefix", shared, (q, *fork(cache)), want)

    rows = rng.normal(size=(_FORKED_PAGES, _PAGE_SIZE, _WIDTH)).astype(jnp.bfloat16)
    tokens = np.array([rows, rows]).reshape(2, -1, 1, _WIDTH)[:, :_PROMPT]
    q = rng.normal(size=(len(lens), 4, _WIDTH)).astype(jnp.bfloat16)
    out, lse = attend_each(q, [tokens] * len(lens), _LATENT_SCALE)
    args = q, *fork(pa.LatentCache(jnp.asarray(rows), _LATENT))
    yield attention_check("paged_decode, shared latent", shared, args, (out[..., :_LATENT], lse))


def _latent_checks(table: np.ndarray, slots: np.ndarray) -> Iterator[Check]:
    """Mosaic has one kind of CTA for few heads, and another for many."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(len(slots), _WIDTH)).astype(jnp.bfloat16)
    cache = pa.LatentCache.zeros(table.size, _PAGE_SIZE, _WIDTH, jnp.bfloat16, value_dim=_LATENT)

    def stored(cache: pa.LatentCache) -> np.ndarray:
        return np.asarray(cache.rows).reshape(-1, _WIDTH)[slots]

    new = (cache, rows, slots)
    yield append_check("append_latent", pa.append_latent, new, rows, 0, stored)
    batch = (pa.append_latent(*new, backend="xla"), table, np.array(_LENS))
    tokens = np.array([rows, rows])[:, :, None]

    def check(name: str, function: Any, args: tuple[Any, ...], want: _Results) -> Check:
        out, lse = want
        run = functools.partial(function, scale=_LATENT_SCALE)
        return attention_check(name, run, args, (out[..., :_LATENT], lse))

    for heads in (8, 32):
        q = rng.normal(size=(len(_LENS), heads, _WIDTH)).astype(jnp.bfloat16)
        want = attend_each(q, np.split(tokens, np.cumsum(_LENS)[:-1], axis=1), _LATENT_SCALE)
        yield check(f"paged_decode, latent, {heads} heads", pa.paged_decode, (q, *batch), want)

    cu_q_lens = np.cumsum([0, *_Q_LENS])
    q = rng.normal(size=(cu_q_lens[-1], 2, _WIDTH)).astype(jnp.bfloat16)
    want = _attend_chunks(q, tokens, _LENS, _LATENT_SCALE)
    yield check("paged_prefill, latent", pa.paged_prefill, (q, *batch, cu_q_lens), want)


def append_check(
    name: str, run: Any, args: Any, want: np.ndarray, limit: float, read: Any
) -> Check:
    """Returns the row of a call that writes to its first argument."""
    return Check(name, run, args, want, limit, has_kernel=True, read=read, donated=0)


def attention_check(name: str, function: Any, args: tuple[Any, ...], want: _Results) -> Check:
    """Returns the row of a call that can give a log-sum-exp."""
    run = functools.partial(function, return_lse=True)
    return Check(name, run, args, want, BF16_LIMIT, has_kernel=True)


def _attend_chunks(
    q: np.ndarray, tokens: np.ndarray, lens: tuple[int, ...], scale: float = _HEAD_DIM**-0.5
) -> _Results:
    """Each request's last `_Q_LENS` tokens see its keys up to their own."""
    seen = [
        tokens[:, stop - length : last + 1]
        for stop, length, q_len in zip(np.cumsum(lens), lens, _Q_LENS, strict=True)
        for last in range(stop - q_len, stop)
    ]
    return attend_each(q, seen, scale)


def attend_each(q: np.ndarray, seen: list[np.ndarray], scale: float = _HEAD_DIM**-0.5) -> _Results:
    """Attends each token of `q` to its own `[2, keys, Hkv, D]` keys and values."""
    outs = []
    lses = []
    for query, tokens in zip(q.astype(np.float64), seen, strict=True):
        k, v = np.repeat(tokens.astype(np.float64), len(query) // tokens.shape[2], axis=2)
        logits = np.einsum("hd,shd->hs", query, k) * scale
        lses.append(np.logaddexp.reduce(logits, axis=1))
        outs.append(np.einsum("hs,shd->hd", np.exp(logits - lses[-1][:, None]), v))
    return np.array(outs), np.array(lses)
