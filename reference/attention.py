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


def paged_decode(
    q: np.ndarray,
    keys: Pool,
    values: Pool,
    page_table: np.ndarray,
    kv_lens: np.ndarray,
    *,
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: np.ndarray | None = None,
    rounding: DTypeLike = np.float64,
) -> tuple[np.ndarray, np.ndarray]:
    """Attends `q [B, T, Hq, D]`, each request's last T tokens, to the keys at or before them."""
    results = []
    for queries, pages, kv_len in zip(q, page_table, kv_lens, strict=True):
        key = np.arange(kv_len)
        query = np.arange(kv_len - len(queries), kv_len)[:, None]
        visible = (key <= query) & (key > query - (window or np.inf))
        seen = key[visible.any(axis=0)]
        k, v = keys.tokens(pages, seen), values.tokens(pages, seen)
        results.append(
            attention(
                queries,
                k,
                v,
                visible[:, seen],
                scale=scale,
                soft_cap=soft_cap,
                sinks=sinks,
                rounding=rounding,
            )
        )
    outs, lses = zip(*results, strict=True)
    return np.stack(outs), np.stack(lses)


def merge_states(
    outs: np.ndarray, lses: np.ndarray, *, rounding: DTypeLike = np.float64
) -> tuple[np.ndarray, np.ndarray]:
    """Merges `outs [S, ..., D]` by their natural log-sum-exps `lses [S, ...]`."""
    real = _arithmetic(rounding)
    weights, lse = _softmax(np.moveaxis(lses.astype(real), 0, -1))
    outs = np.where(lses[..., None] == -np.inf, 0, outs.astype(real))
    out = (np.moveaxis(weights, -1, 0)[..., None] * outs).sum(axis=0)
    return out.astype(rounding).astype(np.float64), lse.astype(np.float64)
