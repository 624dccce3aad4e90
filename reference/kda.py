"""Kimi Delta Attention and Gated DeltaNet, one token at a time, and plainly in rounded chunks."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from reference.states import Requests, serve

_CHUNK = 64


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
    allow_neg_eigval: bool = False


def kda(
    tokens: tuple[np.ndarray, ...],
    pool: np.ndarray,
    requests: Requests,
    gate: Gate,
    dtype: Any = np.float64,
    operands: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the output `[N, HV, V]` and the pool `[slots, HV, K, V]`.

    `tokens` is (q, k, v, a, b), each with a leading axis of N. All arithmetic is in `dtype`. With
    `operands`, it is the textbook's chunked form instead, whose matmuls read that dtype.
    """

    def steps(rows: np.ndarray, state: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        active = _activate(tuple(x[rows].astype(dtype) for x in tokens), gate, dtype)
        return _by_token(active, state) if operands is None else _by_chunk(active, state, operands)

    out, pool = np.zeros(tokens[2].shape, dtype), pool.astype(dtype)
    serve(steps, requests, out, pool)
    return out, pool


def _activate(tokens: tuple[np.ndarray, ...], gate: Gate, dtype: Any) -> tuple[np.ndarray, ...]:
    """Returns q, k, v, the log-decay g and beta, each as `[tokens, HV, ...]`."""
    q, k, v, a, b = tokens
    if gate.l2norm:
        q, k = (x / np.sqrt((x * x).sum(axis=2, keepdims=True) + 1e-6) for x in (q, k))
    q = q * (q.shape[2] ** -0.5 if gate.scale is None else float(gate.scale))
    q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))

    rate = np.exp(gate.A_log.astype(dtype))[:, None]
    x = np.atleast_3d(a + gate.dt_bias.astype(dtype))
    if gate.lower_bound is None:
        c = gate.softplus_beta
        g = -rate * np.where(c * x > gate.softplus_threshold, x, np.logaddexp(0, c * x) / c)
    else:
        g = gate.lower_bound * _sigmoid(rate * x)
    return q, k, v, g, _sigmoid(b)[..., None] * (2 if gate.allow_neg_eigval else 1)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _by_token(
    tokens: tuple[np.ndarray, ...], state: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the output `[HV, V]` and the state `[HV, K, V]` after each token."""
    for q, k, v, g, beta in zip(*tokens, strict=True):
        state = np.exp(g)[:, :, None] * state
        correction = beta * (v - (k[:, :, None] * state).sum(axis=1))
        state = state + k[:, :, None] * correction[:, None, :]
        yield (q[:, :, None] * state).sum(axis=1), state


def _by_chunk(
    tokens: tuple[np.ndarray, ...], state: np.ndarray, operands: Any
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The same, but each state is that at its chunk's end."""

    def rounded(x: np.ndarray) -> np.ndarray:
        return x.astype(operands).astype(state.dtype)

    def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return rounded(a) @ rounded(b)

    for first in range(0, len(tokens[0]), _CHUNK):
        q, k, v, g, beta = (x[first : first + _CHUNK].swapaxes(0, 1) for x in tokens)
        q, k = rounded(q), rounded(k)
        sums = np.maximum(g, -1e3).cumsum(axis=1, dtype=np.float64)
        gaps = (sums[:, :, None] - sums[:, None]).clip(max=0)
        between = np.exp(gaps, dtype=state.dtype)
        scores, overlaps = (np.einsum("hic,hijc->hij", x, k[:, None] * between) for x in (q, k))
        inverse = np.linalg.inv(np.eye(q.shape[1]) + beta * np.tril(overlaps, -1)) * beta.mT

        through = np.exp(sums, dtype=state.dtype)
        corrections = matmul(inverse, v - matmul(k * through, state))
        out = matmul(q * through, state) + matmul(np.tril(scores), corrections)
        state = through[:, -1, :, None] * state + matmul((k * between[:, -1]).mT, corrections)
        yield from ((row, state) for row in out.swapaxes(0, 1))
