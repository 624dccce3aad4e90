"""`select_tokens`: checks a call and hands it to a back end."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.attention.call import Operands, check_requests
from pallas_attn.cache.latent import LatentCache
from pallas_attn.cache.pools import check_layer, describe, pools_of
from pallas_attn.core import backends, boundary, checks
from pallas_attn.core.backends import Backend
from pallas_attn.core.integers import MAX_TOKENS
from pallas_attn.ops.select import mosaic_config, rounds, triton_config, xla
from pallas_attn.ops.select.call import SelectOperands, SelectOptions

_RULES: backends.Rules = {"mosaic": mosaic_config, "triton": triton_config}
_Q_DTYPES = (*checks.FLOATS, jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2))
_TRAIN_WITH = "scores in plain JAX"


def select_tokens(
    q: ArrayLike,
    cache: LatentCache,
    page_table: ArrayLike,
    counts: ArrayLike,
    request_ids: ArrayLike | None = None,
    *,
    top_k: int,
    weights: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """Finds the `top_k` tokens of each row's request that have the highest index scores.

    A token's score is `sum(weights[h] * relu(q[h] . key))` over the heads, in float32. Ties go to
    the smaller position. A score of NaN ranks first, and a token whose page is outside the pool
    scores -inf. Temporary memory is at most 512 MiB.

    Args:
      q: `[R, H, W]` index queries: bfloat16, float16, float32 or FP8. Fold the scales of FP8
        queries into the weights.
      cache: The index keys, as a `LatentCache` of width W. Tokens that no row ranks can hold
        anything.
      page_table: `[B, max_pages]`. Row b lists request b's pages in order.
      counts: `[R]`. Row r ranks the first `counts[r]` tokens of its request, as far as the table
        reaches. For a causal mask, that is its position plus 1.
      request_ids: `[R]`, each row's request. By default row r belongs to request r. A row whose
        request is outside the table selects nothing. Keep a request's rows together, so that they
        share their reads.
      top_k: How many tokens to keep.
      weights: `[R, H]`, of any sign. By default they are 1.
      layer: The layer to read, if the cache has a layer axis. It may be traced, and then a layer
        out of range selects nothing.
      backend: "mosaic", "triton", "xla", or None for the fastest that can serve the call.

    Returns:
      int32 `[R, top_k]` positions in rising order, and then -1 if there are fewer tokens.
      `sparse_decode` takes them as they are.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> keys = pa.LatentCache(jnp.array([3.0, 9, 1, 3, 7, 8]).reshape(3, 2, 1))
    >>> pa.select_tokens(jnp.ones((2, 1, 1)), keys, [[0, 1, 2]], [5, 2], [0, 0], top_k=3).tolist()
    [[0, 1, 4], [0, 1, -1]]
    """
    spec = describe(cache)
    if not spec.is_latent:
        raise ValueError(
            "cache must be a LatentCache of index keys, not the layer's PagedKVCache. Make one "
            "with LatentCache.zeros(num_pages, page_size, index_head_dim, dtype)."
        )
    q = checks.floats("q", q, _Q_DTYPES)
    checks.shape("q", q, ("R", "H", spec.head_dim), why="the last axis is an index key's size")
    size, num_heads, _ = q.shape
    checks.count("The number of heads in q", num_heads)
    if weights is not None:
        weights = checks.parameter("weights", weights)
        checks.shape("weights", weights, (size, num_heads), why="one for each row and head of q")
    counts = checks.integers("counts", counts, (size,), why="one for each row of q")
    table, request_ids = check_requests(size, page_table, request_ids)

    options = SelectOptions(
        spec=dataclasses.replace(spec, value_dim=spec.head_dim),
        target=backends.current_target(),
        top_k=checks.count("top_k", top_k),
        capacity=min(table.shape[1] * spec.page_size, MAX_TOKENS),
    )
    indexer = Operands(q, pools_of(cache), table, check_layer(spec, layer), scale=None, sinks=None)
    operands = SelectOperands(indexer, weights, counts, request_ids)
    reasons = backends.ask(_RULES, options, operands)
    chosen = backends.choose("select_tokens", backend, options.target, reasons)

    if not size:
        return jnp.zeros((0, options.top_k), jnp.int32)
    if chosen == "xla":
        return boundary.call(xla.select, options, operands, train_with=_TRAIN_WITH)
    config = backends.configure(backend, _RULES[chosen].choose(options, operands))
    kernel = backends.load(chosen, beside=__name__).select
    return boundary.call(rounds.select, (kernel, options, config), operands, train_with=_TRAIN_WITH)
