"""The self-check's rows for what a trainer needs: the sampler's bits, and gradients."""

import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from pallas_attn.self_check.check import BF16_LIMIT, Check

_Q_HEADS, _HEAD_DIM, _PAGE_SIZE = 4, 128, 64
_KEYS, _NEW_TOKENS = 2112, 8  # Mosaic cuts so many keys in two.
_PROMPT = 200


def checks() -> Iterator[Check]:
    """Yields the rows."""
    rng = np.random.default_rng(0)

    def normal(tokens: int, heads: int) -> np.ndarray:
        return rng.normal(size=(1, tokens, heads, _HEAD_DIM)).astype(jnp.bfloat16)

    args: Any = normal(_NEW_TOKENS, _Q_HEADS), normal(_KEYS, 1), normal(_KEYS, 1)
    yield Check("invariant, decode = prefill", _share_equal, args, np.ones(2), 0, has_kernel=True)

    args = tuple(normal(_PROMPT, heads) for heads in (_Q_HEADS, 1, 1, _Q_HEADS))
    want = _causal_gradients(*(x[0].astype(np.float64) for x in args))
    yield Check("prefill, gradients", _gradients, args, want, BF16_LIMIT, has_kernel=True)


def _share_equal(q: jax.Array, k: jax.Array, v: jax.Array, backend: Any) -> jax.Array:
    """Returns the share of the output, and of the log-sum-exp, on which the two agree."""
    options: Any = {"invariant": True, "return_lse": True, "backend": backend}
    pages = -1, _PAGE_SIZE, 1, _HEAD_DIM
    cache = pa.PagedKVCache(k.reshape(pages), v.reshape(pages))
    table = np.arange(cache.num_pages)[None]
    decoded = pa.paged_decode(q, cache, table, np.array([_KEYS]), **options)
    pairs = zip(decoded, pa.prefill(q, k, v, **options), strict=True)
    return jnp.stack([(x == y).mean() for x, y in pairs])


def _gradients(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array, backend: Any) -> Any:
    with warnings.catch_warnings(action="ignore", category=pa.FallbackWarning):
        return jax.vjp(lambda *x: pa.prefill(*x, backend=backend), q, k, v)[1](d_out)


def _causal_gradients(q: np.ndarray, k: np.ndarray, v: np.ndarray, d_out: np.ndarray) -> Any:
    q, d_out = (x.swapaxes(0, 1) for x in (q, d_out))
    k, v = (x[:, 0] for x in (k, v))
    weights = np.tril(np.exp(q @ k.T * _HEAD_DIM**-0.5))
    weights /= weights.sum(axis=2, keepdims=True)
    d_weights = d_out @ v.T
    delta = (weights * d_weights).sum(axis=2, keepdims=True)
    d_scores = weights * (d_weights - delta) * _HEAD_DIM**-0.5
    dq = (d_scores @ k).swapaxes(0, 1)
    return dq, (d_scores.mT @ q).sum(axis=0), (weights.mT @ d_out).sum(axis=0)
