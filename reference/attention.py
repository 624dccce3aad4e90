"""Softmax attention.

`rounding` turns an oracle into the plain low-precision version that tolerances are measured
from: logits in float32, and weights and output rounded to the given dtype.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from reference.cache import Pool


def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    visible: np.ndarray,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: np.ndarray | None = None,
    rounding: DTypeLike = np.float64,
) -> tuple[np.ndarray, np.ndarray]:
    """Attends `q [T, Hq, D]` to the keys of `k, v [S, Hkv, D]` that `visible [T, S]` marks.

    Returns the output `[T, Hq, D]` and the natural log-sum-exp `[T, Hq]`.
    """
    real = _arithmetic(rounding)
    q, k, v = (np.asarray(x).astype(real) for x in (q, k, v))
    q_len, num_q_heads, head_dim = q.shape
    out, lse = np.zeros((q_len, num_q_heads, v.shape[-1])), np.zeros((q_len, num_q_heads))
    for head in range(num_q_heads):
        kv_head = head // (num_q_heads // k.shape[1])
        logits = q[:, head] @ k[:, kv_head].T * real(head_dim**-0.5 if scale is None else scale)
        if soft_cap is not None:
            logits = soft_cap * np.tanh(logits / soft_cap)
        sink = np.full((q_len, 1), -np.inf if sinks is None else sinks[head], real)
        weights, lse[:, head] = _softmax(np.hstack([np.where(visible, logits, -np.inf), sink]))
        rounded: np.ndarray = weights[:, :-1].astype(rounding).astype(real)
        out[:, head] = (rounded @ v[:, kv_head]).astype(rounding)
    return out, lse


def _arithmetic(rounding: DTypeLike) -> Any:
    return np.float64 if np.dtype(rounding) == np.float64 else np.float32


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns weights and log-sum-exp over the last axis: zeros and -inf for an empty row."""
    top = logits.max(axis=-1, keepdims=True)
    empty = top == -np.inf
    weights = np.exp(logits - np.where(empty, 0, top))
    total = np.where(empty, 1, weights.sum(axis=-1, keepdims=True))
    return weights / total, (top + np.log(total))[..., 0]


def attend_request(
    q: np.ndarray,
    positions: np.ndarray,
    keys: Pool,
    values: Pool,
    pages: np.ndarray,
    *,
    kv_len: int,
    kv_start: int = 0,
    causal: bool = True,
    window: int | None = None,
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Attends `q [T, Hq, D]`, at the given positions of one request, to keys `[kv_start, kv_len)`.

    Query i of a request's `q_len` sits at `kv_len - q_len + i`. `options` go to `attention`.
    """
    key, query = np.arange(kv_start, kv_len), positions[:, None]
    visible = ((key <= query) | (not causal)) & (key > query - (window or np.inf))
    seen = visible.any(axis=0)
    k, v = keys.tokens(pages, key[seen]), values.tokens(pages, key[seen])
    return attention(q, k, v, visible[:, seen], **options)


def paged_decode(
    q: np.ndarray,
    keys: Pool,
    values: Pool,
    page_table: np.ndarray,
    kv_lens: np.ndarray,
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Attends `q [B, T, Hq, D]`, each request's last T tokens, to the keys at or before them."""
    results = [
        attend_request(new, np.arange(n - len(new), n), keys, values, pages, kv_len=n, **options)
        for new, pages, n in zip(q, page_table, kv_lens, strict=True)
    ]
    outs, lses = zip(*results, strict=True)
    return np.stack(outs), np.stack(lses)


def sparse_decode(
    q: np.ndarray,
    keys: Pool,
    values: Pool,
    page_table: np.ndarray,
    indices: np.ndarray,
    request_ids: np.ndarray,
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Attends each row of `q [R, Hq, D]` to the tokens that its valid indices name, in order."""
    (num_pages, page_size), (size, width) = keys.stored.shape[:2], page_table.shape
    results = []
    for row, selected, request in zip(q, indices, request_ids, strict=True):
        pages = page_table[request] if 0 <= request < size else np.full(width, -1)
        chosen = selected[(selected >= 0) & (selected < width * page_size)]
        chosen = chosen[np.isin(pages[chosen // page_size], np.arange(num_pages))]
        k, v = keys.tokens(pages, chosen), values.tokens(pages, chosen)
        results.append(attention(row[None], k, v, np.ones((1, len(chosen)), bool), **options))
    outs, lses = zip(*results, strict=True)
    return np.concatenate(outs), np.concatenate(lses)


def merge_states(
    outs: np.ndarray, lses: np.ndarray, *, rounding: DTypeLike = np.float64
) -> tuple[np.ndarray, np.ndarray]:
    """Merges `outs [S, ..., D]` by their natural log-sum-exps `lses [S, ...]`."""
    real = _arithmetic(rounding)
    weights, lse = _softmax(np.moveaxis(lses.astype(real), 0, -1))
    outs = np.where(lses[..., None] == -np.inf, 0, outs.astype(real))
    out = (np.moveaxis(weights, -1, 0)[..., None] * outs).sum(axis=0)
    return out.astype(rounding).astype(np.float64), lse.astype(np.float64)
