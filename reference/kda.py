"""Kimi Delta Attention and Gated DeltaNet, one token at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Gate:
    """The parameters and options of a layer, named as in the library."""

    A_log: np.ndarray  # [HV]
    dt_bias: np.ndarray  # [HV, K] or [HV]
    scale: float | None = None
    l2norm: bool = True
    lower_bound: float | None = None
    softplus_beta: float = 1.0
    softplus_threshold: float = 20.0


def delta_rule(
    tokens: tuple[np.ndarray, ...], state: np.ndarray, gate: Gate, dtype: Any = np.float64
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the output `[HV, V]` and the state `[HV, K, V]` after each of a request's tokens.

    `tokens` is (q, k, v, a, b), each with a leading axis of tokens. All arithmetic is in `dtype`.
    """
    state = state.astype(dtype)
    num_v_heads, k_dim, _ = state.shape
    rate = np.exp(gate.A_log.astype(dtype))[:, None]
    for q, k, v, a, b in zip(*(x.astype(dtype) for x in tokens), strict=True):
        if gate.l2norm:
            q, k = (x / np.sqrt((x * x).sum(axis=1, keepdims=True) + 1e-6) for x in (q, k))
        q = q * (k_dim**-0.5 if gate.scale is None else float(gate.scale))
        q, k = (np.repeat(x, num_v_heads // len(x), axis=0)[:, :, None] for x in (q, k))

        x = (a + gate.dt_bias.astype(dtype)).reshape(num_v_heads, -1)
        if gate.lower_bound is None:
            c = gate.softplus_beta
            g = -rate * np.where(c * x > gate.softplus_threshold, x, np.logaddexp(0, c * x) / c)
        else:
            g = gate.lower_bound * _sigmoid(rate * x)

        state = np.exp(g)[:, :, None] * state
        correction = _sigmoid(b)[:, None] * (v - (k * state).sum(axis=1))
        state = state + k * correction[:, None, :]
        yield (q * state).sum(axis=1), state


def _sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def kda_decode(
    tokens: tuple[np.ndarray, ...],
    pool: np.ndarray,
    slots: np.ndarray,
    gate: Gate,
    num_accepted: np.ndarray | None = None,
    dtype: Any = np.float64,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the output `[B, T, HV, V]` and the pool `[slots, HV, K, V]`.

    `tokens` have leading axes `[B, T]`, and `slots` is `[B]` or `[B, T]`.
    """
    out, pool = np.zeros(tokens[2].shape, dtype), pool.astype(dtype)
    for request, own in enumerate(slots):
        own = np.broadcast_to(own, out.shape[1])
        start = own[0 if num_accepted is None else num_accepted[request] - 1]
        if 0 <= start < len(pool):
            live = np.flatnonzero((own >= 0) & (own < len(pool)))
            steps = delta_rule(tuple(x[request, live] for x in tokens), pool[start], gate, dtype)
            for t, step in zip(live, steps, strict=True):
                out[request, t], pool[own[t]] = step
    return out, pool


def kda_prefill(
    tokens: tuple[np.ndarray, ...],
    pool: np.ndarray,
    slots: np.ndarray,
    cu_lens: np.ndarray,
    gate: Gate,
    fresh: np.ndarray | None = None,
    dtype: Any = np.float64,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the output `[N, HV, V]` and the pool `[slots, HV, K, V]`."""
    out, pool = np.zeros(tokens[2].shape, dtype), pool.astype(dtype)
    for request, slot in enumerate(slots):
        if 0 <= slot < len(pool):
            if fresh is not None and fresh[request]:
                pool[slot] = 0
            rows = np.arange(cu_lens[request], cu_lens[request + 1])
            steps = delta_rule(tuple(x[rows] for x in tokens), pool[slot], gate, dtype)
            for row, step in zip(rows, steps, strict=True):
                out[row], pool[slot] = step
    return out, pool
