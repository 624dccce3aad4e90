"""The paged attention functions of `jax.experimental.pallas.ops`, with their own arguments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.cache.paged import PagedKVCache
from pallas_attn.cache.pools import Pools
from pallas_attn.compat import ragged
from pallas_attn.core import boundary, checks
from pallas_attn.core.backends import Backend
from pallas_attn.core.integers import within
from pallas_attn.ops.decode.api import paged_decode
from pallas_attn.ops.prefill.api import paged_prefill

_TPU_INT8_RANGE = 127.5  # A `QuantizedTensor`'s scale is the real value of a weight this large.


def ragged_paged_attention(
    q: ArrayLike,
    kv_pages: ArrayLike,
    kv_lens: ArrayLike,
    page_indices: ArrayLike,
    cu_q_lens: ArrayLike,
    num_seqs: ArrayLike,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """Stands in for `jax.experimental.pallas.ops.tpu.ragged_paged_attention`.

    Args:
      q: `[N, Hq, D]`: the requests' new tokens, one request after another.
      kv_pages: `[pages, page_size, 2*Hkv, D]`, with K in even heads and V in odd ones.
      kv_lens: `[B]` lengths that count the new tokens.
      page_indices: `[B, max_pages]`.
      cu_q_lens: `[B + 1]` offsets into q.
      num_seqs: `[1]`: how many requests are live. The others' entries can hold anything. A value
        outside 0 to B makes the result NaN.
      sm_scale: Multiplies the scores. As in JAX, the default is 1.
      sliding_window: Each query sees at most this many keys, its own included.
      soft_cap: Replaces each logit x by `soft_cap * tanh(x / soft_cap)`.
      mask_value: None, or at most -1e4. Masked keys always get a weight of exactly 0.
      k_scale: A number that multiplies the stored keys.
      v_scale: A number that multiplies the stored values.
      backend: As in `paged_prefill`.

    The other keywords tune JAX's kernel, and are ignored.

    Returns:
      `[N, Hq, D]`, with 0 in the rows past the last live request.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> kv = jnp.broadcast_to(jnp.arange(16.0).reshape(1, 16, 1, 1), (1, 16, 2, 64))
    >>> batch = [4, 2_000_000], [[0], [2_000_000]], [0, 2, 2_000_000], [1]
    >>> pa.compat.ragged_paged_attention(jnp.zeros((3, 1, 64)), kv, *batch)[:, 0, 0].tolist()
    [1.0, 1.5, 0.0]
    """
    ragged.check_mask_value(mask_value)
    pool = ragged.check_pool("kv_pages", kv_pages, ("pages", "page_size", "2*Hkv", "D"))
    if pool.shape[2] % 2:
        raise ValueError(f"kv_pages must have 2*Hkv heads, K and V in turn, got {pool.shape[2]}.")
    table = checks.integers("page_indices", page_indices, ("B", "max_pages"))
    lens = checks.integers("kv_lens", kv_lens, (len(table),))
    offsets = checks.integers("cu_q_lens", cu_q_lens, (len(table) + 1,))
    live = checks.integers("num_seqs", num_seqs, (1,), ())

    scales = ragged.Scales.check(sm_scale, k_scale, v_scale)
    out = paged_prefill(
        q,
        scales.cache(pool),
        table,
        *ragged.live_requests(lens, offsets, live),
        window=checks.optional_count("sliding_window", sliding_window),
        scale=scales.logits,
        soft_cap=soft_cap,
        backend=backend,
    )
    return scales.output(out, pool)


def gpu_paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    block_tables: ArrayLike,
    lengths: ArrayLike | None,
    k_scales_pages: ArrayLike | None = None,
    v_scales_pages: ArrayLike | None = None,
    *,
    block_h: int = 16,
    pages_per_compute_block: int = 8,
    k_splits: int = 16,
    num_warps: int = 8,
    num_stages: int = 2,
    interpret: bool = False,
    debug: bool = False,
    mask_value: float | None = None,
    attn_logits_soft_cap: float | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """Stands in for `paged_attention` of `jax.experimental.pallas.ops.gpu`, which JAX 0.12 removed.

    Args:
      q: `[B, Hq, D]`, already multiplied by the softmax scale.
      k_pages: `[Hkv, pages, page_size, D]`.
      v_pages: Like `k_pages`.
      block_tables: `[B, max_pages]`.
      lengths: `[B]`, or None if every request fills its row of the table.
      k_scales_pages: `[Hkv, pages, page_size]`, for FP8 or int8 pools. float32 scales are read
        in place, and any others are converted in every call.
      v_scales_pages: The same for values. They must not be negative.
      debug: Must be False.
      mask_value: None, or at most -1e4. Masked keys always get a weight of exactly 0.
      attn_logits_soft_cap: Replaces each logit x by `cap * tanh(x / cap)`.
      backend: As in `paged_decode`.

    The other keywords say how JAX's kernel runs, and are ignored.

    Returns:
      `[B, Hq, D]`.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> v = jnp.broadcast_to(jnp.arange(32.0).reshape(1, 2, 16, 1), (1, 2, 16, 64))
    >>> float(pa.compat.gpu_paged_attention(jnp.zeros((1, 4, 64)), v, v, [[1, 0]], [4])[0, 0, 0])
    17.5
    """
    if debug:
        raise NotImplementedError("debug=True prints JAX's own kernel. Leave it out.")
    keywords = _check_keywords(mask_value, attn_logits_soft_cap, backend)
    q, k, v = _check_decode(q, k_pages, v_pages)
    table = checks.integers("block_tables", block_tables, (len(q), "max_pages"))
    if lengths is None:
        lengths = jnp.full(len(q), table.shape[1] * k.shape[2])
    lens = checks.integers("lengths", lengths, (len(q),))
    k_scales = _check_scales("k_scales_pages", k_scales_pages, k, k.shape[:-1])
    v_scales = _check_scales("v_scales_pages", v_scales_pages, v, v.shape[:-1])
    return _decode(q, Pools(k, v, k_scales, v_scales), table, lens, keywords)


def tpu_paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    lengths: ArrayLike,
    page_indices: ArrayLike,
    *,
    mask_value: float | None = None,
    attn_logits_soft_cap: float | None = None,
    pages_per_compute_block: int | None = None,
    megacore_mode: str | None = None,
    inline_seq_dim: bool = True,
    backend: Backend | None = None,
) -> jax.Array:
    """Stands in for `paged_attention` of `jax.experimental.pallas.ops.tpu`.

    Args:
      q: `[B, Hq, D]`, already multiplied by the softmax scale.
      k_pages: `[Hkv, pages, page_size, D]`, or a `QuantizedTensor` of such int8 weights. Its
        scales, one for each token and KV head, are converted in every call.
      v_pages: Like `k_pages`.
      lengths: `[B]`.
      page_indices: `[B, max_pages]`.
      mask_value: None, or at most -1e4. Masked keys always get a weight of exactly 0.
      attn_logits_soft_cap: Replaces each logit x by `cap * tanh(x / cap)`.
      backend: As in `paged_decode`.

    The other keywords tune JAX's kernel, and are ignored.

    Returns:
      `[B, Hq, D]`.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> v = jnp.broadcast_to(jnp.arange(32.0).reshape(1, 2, 16, 1), (1, 2, 16, 64))
    >>> float(pa.compat.tpu_paged_attention(jnp.zeros((1, 4, 64)), v, v, [4], [[1, 0]])[0, 0, 0])
    17.5
    """
    keywords = _check_keywords(mask_value, attn_logits_soft_cap, backend)
    q, k, v = _check_decode(q, *(getattr(x, "weight", x) for x in (k_pages, v_pages)))
    table = checks.integers("page_indices", page_indices, (len(q), "max_pages"))
    lens = checks.integers("lengths", lengths, (len(q),))
    scales = _tpu_scales("k_pages", k_pages, k), _tpu_scales("v_pages", v_pages, v)
    return _decode(q, Pools(k, v, *scales), table, lens, keywords)


def _decode(
    q: jax.Array, pools: Pools, table: jax.Array, lens: jax.Array, keywords: Any
) -> jax.Array:
    """Attends to pools and scales whose first axis is the KV head."""
    k, v, *scales = pools
    if all(x is None for x in scales):
        return paged_decode(q, PagedKVCache(k, v, layout="heads_first"), table, lens, **keywords)

    # Our scales have pages before heads. To read these in place, all heads' pages become those
    # of a single head, and each request becomes one for each KV head.
    heads, num_pages, page_size, head_dim = k.shape
    k, v = (x.reshape(1, -1, page_size, head_dim) for x in (k, v))
    k_scale, v_scale = (None if x is None else x.reshape(-1, 1, page_size) for x in scales)
    cache = PagedKVCache(k, v, k_scale, v_scale, layout="heads_first")
    groups = q.reshape(len(q) * heads, q.shape[1] // heads, head_dim)
    requests = boundary.call(_by_head, (heads, num_pages), table, lens)
    return paged_decode(groups, cache, *requests, **keywords).reshape(q.shape)


def _by_head(
    static: tuple[int, int], table: jax.Array, lens: jax.Array
) -> tuple[jax.Array, jax.Array]:
    heads, num_pages = static
    pages = table[:, None] + num_pages * jnp.arange(heads)[:, None]
    pages = jnp.where(within(table[:, None], 0, num_pages), pages, -1)  # Never another head's.
    return pages.reshape(len(table) * heads, table.shape[1]), jnp.repeat(lens, heads)


def _check_keywords(mask_value: Any, cap: float | None, backend: Backend | None) -> Any:
    """Returns the keywords of `paged_decode` that JAX's stand for."""
    ragged.check_mask_value(mask_value)
    cap = None if cap is None else checks.number("attn_logits_soft_cap", cap, positive=True)
    return {"scale": 1.0, "soft_cap": cap, "backend": backend}


def _check_decode(q: Any, k_pages: Any, v_pages: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    k = ragged.check_pool("k_pages", k_pages, ("Hkv", "pages", "page_size", "D"))
    v = ragged.check_pool("v_pages", v_pages, k.shape)
    q = checks.floats("q", q)
    checks.dtype("v_pages, like k_pages,", v.dtype, (k.dtype,))
    checks.shape("q", q, ("B", "Hq", k.shape[-1]), why="the last axis is that of k_pages")
    if not k.size or q.shape[1] % len(k):
        raise ValueError(
            f"k_pages must not be empty, and its heads must divide the {q.shape[1]} of q, got "
            f"{list(k.shape)}. Its heads come first."
        )
    return q, k, v


def _check_scales(
    name: str, scales: ArrayLike | None, pool: jax.Array, form: checks.Axes
) -> jax.Array | None:
    if scales is None:
        return None
    if pool.dtype not in checks.QUANTIZED:
        raise NotImplementedError(
            f"{name} needs pools of float8 or int8, got {pool.dtype.name}. Apply the scales "
            "before you store keys and values, and pass None."
        )
    scales = checks.float32(name, scales)
    checks.shape(name, scales, form, why="one for each token and KV head")
    return scales


def _tpu_scales(name: str, pages: Any, pool: jax.Array) -> jax.Array | None:
    """Returns what multiplies the weights of a `QuantizedTensor`, or None for an array."""
    given = getattr(pages, "scales", None)
    scales = _check_scales(f"{name}.scales", given, pool, (*pool.shape[:-1], 1))
    return None if scales is None else scales / _TPU_INT8_RANGE
