"""The self-check's rows for a hybrid layer: the convolution, KDA and Gated DeltaNet."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from pallas_attn.self_check.check import BF16_LIMIT, Check

_TOKENS = 70
_HEADS = 2
_HEAD_DIM = 128
_WIDTH = 4
_SLOTS = 4
_SOURCE = 1  # The slot that every request starts from.

_Steps = list[tuple[np.ndarray, np.ndarray]]  # The output and the slot after each token.

_ONE: dict[str, Any] = {"state_indices": np.array([_SOURCE])}
_DRAFTS: dict[str, Any] = {"state_indices": np.array([[_SOURCE, 3, 0]])}
_PROMPT: dict[str, Any] = _ONE | {"cu_lens": np.array([0, _TOKENS])}
_FORK: dict[str, Any] = _PROMPT | {"write_indices": np.array([2])}


def checks() -> Iterator[Check]:
    """Yields the rows."""
    yield from _conv_checks()
    yield from _kda_checks()


def _check(
    name: str, run: Any, args: tuple[Any, ...], steps: _Steps, kept: dict[int, int]
) -> Check:
    """`args` ends in the pool. `kept` says which token's state each slot gets, and others stay."""
    pool = args[-1].astype(np.float64)
    for slot, token in kept.items():
        pool[slot] = steps[token][1]
    outs = np.array([out for out, _ in steps[: max(kept.values()) + 1]])
    return Check(name, run, args, (outs, pool), BF16_LIMIT, has_kernel=True, donated=len(args) - 1)


def _conv_checks() -> Iterator[Check]:
    rng = np.random.default_rng(0)
    channels = _HEADS * _HEAD_DIM
    shapes = (_TOKENS, channels), (channels, _WIDTH), (_SLOTS, _WIDTH - 1, channels)
    x, weight, pool = (rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes)
    inputs = np.concatenate([pool[_SOURCE], x]).astype(np.float64)
    windows = np.lib.stride_tricks.sliding_window_view(inputs, _WIDTH, axis=0)
    sums = (windows * weight.astype(np.float64)).sum(axis=2)
    steps = list(zip(sums / (1 + np.exp(-sums)), windows[:, :, 1:].mT, strict=True))

    run = functools.partial(pa.causal_conv, **_DRAFTS)
    yield _check(
        "causal_conv, 3 drafts", run, (x[None, :3], weight, pool), steps, {1: 0, 3: 1, 0: 2}
    )
    run = functools.partial(pa.causal_conv, **_FORK)
    yield _check("causal_conv, packed", run, (x, weight, pool), steps, {2: _TOKENS - 1})


def _kda_checks() -> Iterator[Check]:
    rng = np.random.default_rng(0)
    q, k, v, a = rng.normal(size=(4, _TOKENS, _HEADS, _HEAD_DIM)).astype(jnp.bfloat16)
    b = rng.normal(size=(_TOKENS, _HEADS)).astype(jnp.bfloat16)
    mixed_qkv = np.concatenate([x.reshape(_TOKENS, -1) for x in (q, k, v)], axis=1)
    pool = rng.standard_normal((_SLOTS, _HEADS, _HEAD_DIM, _HEAD_DIM), np.float32)

    def layer(a: np.ndarray) -> tuple[dict[str, Any], _Steps]:
        """Returns the keywords of a layer with these gates. With no scale, outputs are large."""
        bias = np.full(a.shape[1:], -3.0)
        steps = _delta_rule(pool[_SOURCE], q, k, v, np.atleast_3d(a + bias), b)
        return {"A_log": np.zeros(_HEADS), "dt_bias": bias, "scale": 1.0}, list(steps)

    gate, steps = layer(a)
    run: Any = functools.partial(pa.kda_packed_decode, **_ONE, **gate)
    yield _check("kda_packed_decode", run, (mixed_qkv[:1], a[:1], b[:1], pool), steps, {1: 0})
    run = functools.partial(pa.kda_decode, **_DRAFTS, **gate)
    drafts = (x[None, :3] for x in (q, k, v, a, b))
    yield _check("kda_decode, 3 drafts", run, (*drafts, pool), steps, {1: 0, 3: 1, 0: 2})
    run = functools.partial(pa.kda_prefill, **_PROMPT, **gate)
    yield _check("kda_prefill", run, (q, k, v, a, b, pool), steps, {1: _TOKENS - 1})

    gate, steps = layer(a[..., 0])
    run = functools.partial(pa.kda_packed_prefill, **_FORK, **gate)
    args = mixed_qkv, a[..., 0], b, pool
    yield _check("kda_packed_prefill, per head", run, args, steps, {2: _TOKENS - 1})


def _delta_rule(state: np.ndarray, *tokens: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Steps `[HV, V, K]` states with A_log = 0, where the decay is 1 - sigmoid(gate)."""
    for q, k, v, gate, b in zip(*(x.astype(np.float64) for x in tokens), strict=True):
        query, key = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (q, k))
        state = state / (1 + np.exp(gate))[:, None]
        correction = (v - np.einsum("hvk,hk->hv", state, key)) / (1 + np.exp(-b))[:, None]
        state = state + correction[:, :, None] * key[:, None]
        yield np.einsum("hvk,hk->hv", state, query), state
