"""The self-check's rows for sparse attention on a latent cache, and for selecting its tokens."""

import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from pallas_attn.self_check.attention import append_check, attend_each, attention_check
from pallas_attn.self_check.check import Check

_TOKENS, _PAGE_SIZE, _TOP_K = 320, 64, 70
_LATENT, _WIDTH, _SCALE = 512, 576, 0.05
_FP8_LIMIT = 2.0**-4


def checks() -> Iterator[Check]:
    """Yields the rows. Two tokens of one request select from it."""
    rng = np.random.default_rng(0)
    table = rng.permutation(_TOKENS // _PAGE_SIZE)[None]
    slots = (table[0, :, None] * _PAGE_SIZE + np.arange(_PAGE_SIZE)).ravel()
    requests = np.zeros(2, int)

    # With small integers every score is exact, and many tie.
    keys = rng.integers(-1, 2, (_TOKENS, 128)).astype(np.float32)
    q = rng.integers(-1, 2, (2, 4, 128)).astype(np.float32)
    weights = rng.integers(-2, 3, (2, 4)).astype(np.float32)
    scores = np.einsum("rh,rhs->rs", weights, np.maximum(q @ keys.T, 0))
    scores[0, -1] = -np.inf
    indices = np.sort(np.argsort(-scores, kind="stable")[:, :_TOP_K])
    cache = pa.LatentCache.zeros(table.size, _PAGE_SIZE, 128, jnp.float8_e4m3fn)
    cache = pa.append_latent(cache, keys, slots, backend="xla")
    args: Any = q.astype(jnp.bfloat16), cache, table, np.array([_TOKENS - 1, _TOKENS]), requests
    select = functools.partial(pa.select_tokens, top_k=_TOP_K, weights=weights)
    yield Check("select_tokens", select, args, indices, limit=0, has_kernel=True)

    def stored(cache: pa.LatentCache) -> np.ndarray:
        return np.asarray(pa.read_kv(cache, slots)[0])

    rows = rng.normal(size=(_TOKENS, 1, _WIDTH)).astype(jnp.bfloat16)
    shape = table.size, _PAGE_SIZE, _WIDTH
    cache = pa.LatentCache.zeros(*shape, jnp.uint8, value_dim=_LATENT, format="fp8_ds_mla")
    new = cache, rows[:, 0], slots
    yield append_check("append_latent, 656 bytes", pa.append_latent, new, rows, _FP8_LIMIT, stored)

    cache = pa.append_latent(*new, backend="xla")
    q = rng.normal(size=(2, 32, _WIDTH)).astype(jnp.bfloat16)
    tokens = np.array([stored(cache)] * 2)
    out, lse = attend_each(q, [tokens[:, own] for own in indices], _SCALE)
    sparse = functools.partial(pa.sparse_decode, scale=_SCALE)
    args = q, cache, table, indices, requests
    yield attention_check("sparse_decode, 656 bytes", sparse, args, (out[..., :_LATENT], lse))
