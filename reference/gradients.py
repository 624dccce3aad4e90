"""The gradients of attention and of a merge.

With `rounding`, the plain version is the usual one of its dtype: float32 arithmetic, with the
output, the weights, the scores' gradients and the results rounded.
"""

import numpy as np
from numpy.typing import DTypeLike

from reference.attention import arithmetic, attention, weigh


def attention_gradients(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    visible: np.ndarray,
    d_out: np.ndarray,
    d_lse: np.ndarray,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: np.ndarray | None = None,
    rounding: DTypeLike = np.float64,
) -> tuple[np.ndarray, ...]:
    """Returns the gradients of `attention`'s q, k, v and sinks, given its results' cotangents."""
    real = arithmetic(rounding)

    def rounded(x: np.ndarray) -> np.ndarray:
        return x.astype(rounding).astype(real)

    out, lse = attention(
        q, k, v, visible, scale=scale, soft_cap=soft_cap, sinks=sinks, rounding=rounding
    )
    q, k, v, out, lse, d_out, d_lse = (x.astype(real) for x in (q, k, v, out, lse, d_out, d_lse))
    factor = real(q.shape[-1] ** -0.5 if scale is None else scale)
    lse = np.where(lse == -np.inf, np.inf, lse)[..., None]
    delta = ((d_out * out).sum(axis=-1) - d_lse)[..., None]
    dq, dk, dv = (np.zeros_like(x) for x in (q, k, v))
    for head in range(q.shape[1]):
        kv_head = head // (q.shape[1] // k.shape[1])
        logits = q[:, head] @ k[:, kv_head].T * factor
        slope = real(1)
        if soft_cap is not None:
            logits = soft_cap * np.tanh(logits / soft_cap)
            slope = 1 - (logits / soft_cap) ** 2
        weights = np.exp(np.where(visible, logits, -np.inf) - lse[:, head])
        d_weights = d_out[:, head] @ v[:, kv_head].T
        d_scores = rounded(weights * (d_weights - delta[:, head]) * slope)
        dq[:, head] = d_scores @ k[:, kv_head] * factor
        dk[:, kv_head] += d_scores.T @ q[:, head] * factor
        dv[:, kv_head] += rounded(weights).T @ d_out[:, head]
    of_sinks = np.exp((-np.inf if sinks is None else sinks.astype(real)[:, None]) - lse)
    return rounded(dq), rounded(dk), rounded(dv), -(of_sinks * delta).sum(axis=(0, 2))


def merge_gradients(
    outs: np.ndarray,
    lses: np.ndarray,
    d_out: np.ndarray,
    d_lse: np.ndarray,
    *,
    rounding: DTypeLike = np.float64,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the gradients of `merge_states`'s outs and lses."""
    real = arithmetic(rounding)
    weights = np.moveaxis(weigh(np.moveaxis(lses.astype(real), 0, -1))[0], -1, 0)
    outs = np.where(lses[..., None] == -np.inf, 0, outs.astype(real))
    d_out = d_out.astype(real)
    from_result = outs - (weights[..., None] * outs).sum(axis=0)
    d_lses = weights * ((from_result * d_out).sum(axis=-1) + d_lse.astype(real))
    return (weights[..., None] * d_out).astype(rounding).astype(real), d_lses
