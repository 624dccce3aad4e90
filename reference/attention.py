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
    real = arithmetic(rounding)
    q, k, v = (np.asarray(x).astype(real) for x in (q, k, v))
    q_len, num_q_heads, head_dim = q.shape
    out, lse = np.zeros((q_len, num_q_heads, v.shape[-1])), np.zeros((q_len, num_q_heads))
    for head in range(num_q_heads):
        kv_head = head // (num_q_heads // k.shape[1])
        logits = q[:, head] @ k[:, kv_head].T * real(head_dim**-0.5 if scale is None else scale)
        if soft_cap is not None:
            logits = soft_cap * np.tanh(logits / soft_cap)
        sink = np.full((q_len, 1), -np.inf if sinks is None else sinks[head], real)
        weights, lse[:, head] = weigh(np.hstack([np.where(visible, logits, -np.inf), sink]))
        rounded: np.ndarray = weights[:, :-1].astype(rounding).astype(real)
        out[:, head] = (rounded @ v[:, kv_head]).astype(rounding)
    return out, lse


def arithmetic(rounding: DTypeLike) -> Any:
    """Returns the dtype in which an oracle computes."""
    return np.float64 if np.dtype(rounding) == np.float64 else np.float32


def weigh(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns weights and log-sum-exp over the last axis: zeros and -inf for an empty row."""
    top = logits.max(axis=-1, keepdims=True)
    empty = top == -np.inf
    weights = np.exp(logits - np.where(empty, 0, top))
    total = np.where(empty, 1, weights.sum(axis=-1, keepdims=True))
    return weights / total, (top + np.log(total))[..., 0]


def visible_keys(
    positions: np.ndarray,
    kv_len: int,
    *,
    kv_start: int = 0,
    causal: bool = True,
    window: int | None = None,
    key_ranges: np.ndarray | None = None,
    tree_mask: np.ndarray | None = None,
) -> np.ndarray:
    """Says which of a request's keys each query sees, as `[T, kv_len]`.

    Query i of a request's `q_len` has position `kv_len - q_len + i`. `key_ranges` is `[T, 2]`.
    """
    key = np.arange(kv_len)
    live = key >= kv_start
    if key_ranges is not None:
        return live & (key >= key_ranges[:, :1]) & (key < key_ranges[:, 1:])
    if tree_mask is None:
        behind = positions[:, None] - key
        return live & ((behind >= 0) | (not causal)) & (np.abs(behind) < (window or np.inf))

    # A draft stands at its depth after the context, as a query and as a key.
    places = positions[0] + tree_mask.sum(axis=1) - tree_mask.diagonal()
    visible = np.ones((len(positions), kv_len), bool)
    for draft, position in enumerate(positions):
        if position >= 0:
            visible[:, position] = tree_mask[:, draft]
            key[position] = places[draft]
    return visible & (places[:, None] - key < (window or np.inf))


def attend_request(
    q: np.ndarray,
    positions: np.ndarray,
    keys: Pool,
    values: Pool,
    pages: np.ndarray,
    *,
    kv_len: int,
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Attends `q [T, Hq, D]`, at the given positions of one request, to its keys.

    `options` go to `visible_keys` and `attention`.
    """
    of_mask = options.keys() & {"kv_start", "causal", "window", "key_ranges", "tree_mask"}
    visible = visible_keys(positions, kv_len, **{name: options.pop(name) for name in of_mask})
    (seen,) = np.nonzero(visible.any(axis=0))
    k, v = (x.tokens(pages, seen, options.get("rounding")) for x in (keys, values))
    return attention(q, k, v, visible[:, seen], **options)


def paged_decode(
    q: np.ndarray,
    keys: Pool,
    values: Pool,
    page_table: np.ndarray,
    kv_lens: np.ndarray,
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Attends `q [B, T, Hq, D]`, each request's last T tokens. Masks have a leading axis of B."""
    results = []
    for b, (new, pages, n) in enumerate(zip(q, page_table, kv_lens, strict=True)):
        own = {x: options[x][b] for x in ("key_ranges", "tree_mask") if options.get(x) is not None}
        positions = np.arange(n - len(new), n)
        results.append(
            attend_request(new, positions, keys, values, pages, kv_len=n, **options | own)
        )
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
    """Attends each row of `q [R, Hq, D]` to the tokens that its valid indices name, in order.

    `indices` is `[R, S]`, or `[R, Hkv, S]` with a selection for each KV head.
    """
    if indices.ndim == 3:
        by_head = [
            sparse_decode(q, keys, values, page_table, own, request_ids, **options)
            for own in indices.swapaxes(0, 1)
        ]
        heads = np.arange(q.shape[1])
        chosen = heads * len(by_head) // len(heads), slice(None), heads
        out, lse = (np.stack(x)[chosen].swapaxes(0, 1) for x in zip(*by_head, strict=True))
        return out, lse
    (num_pages, page_size), (size, width) = keys.stored.shape[:2], page_table.shape
    results = []
    for row, selected, request in zip(q, indices, request_ids, strict=True):
        pages = page_table[request] if 0 <= request < size else np.full(width, -1)
        chosen = selected[(selected >= 0) & (selected < width * page_size)]
        chosen = chosen[np.isin(pages[chosen // page_size], np.arange(num_pages))]
        k, v = (x.tokens(pages, chosen, options.get("rounding")) for x in (keys, values))
        results.append(attention(row[None], k, v, np.ones((1, len(chosen)), bool), **options))
    outs, lses = zip(*results, strict=True)
    return np.concatenate(outs), np.concatenate(lses)


def merge_states(
    outs: np.ndarray, lses: np.ndarray, *, rounding: DTypeLike = np.float64
) -> tuple[np.ndarray, np.ndarray]:
    """Merges `outs [S, ..., D]` by their natural log-sum-exps `lses [S, ...]`."""
    real = arithmetic(rounding)
    weights, lse = weigh(np.moveaxis(lses.astype(real), 0, -1))
    outs = np.where(lses[..., None] == -np.inf, 0, outs.astype(real))
    out = (np.moveaxis(weights, -1, 0)[..., None] * outs).sum(axis=0)
    return out.astype(rounding).astype(np.float64), lse.astype(np.float64)
