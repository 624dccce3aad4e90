"""Version 3 of ragged paged attention, the call of tokamax, tpu-inference, MaxText and Tunix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_attn.cache.paged import PagedKVCache
from pallas_attn.cache.slots import token_positions, token_slots
from pallas_attn.compat import ragged
from pallas_attn.core import boundary, checks
from pallas_attn.core.backends import Backend
from pallas_attn.core.integers import MAX_TOKENS, offsets_in_order
from pallas_attn.ops.append.api import append_kv
from pallas_attn.ops.decode.api import paged_decode
from pallas_attn.ops.prefill.api import paged_prefill

_TUNING = frozenset(
    """
    chunk_prefill_size d_block_sizes debug_mode decode_block_sizes decode_query_size
    disable_bounds_checks disable_semaphore_checks implementation m_block_sizes max_q_len
    num_kv_pages_per_block num_queries_per_block p_block_sizes prefill_block_sizes quantize_p
    scheduler vmem_limit_bytes
    """.split()  # noqa: SIM905
)


def ragged_paged_attention_v3(
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    kv_cache: ArrayLike,
    kv_lens: ArrayLike,
    page_indices: ArrayLike,
    cu_q_lens: ArrayLike,
    distribution: ArrayLike,
    attention_sink: ArrayLike | None = None,
    *,
    use_causal_mask: bool = True,
    update_kv_cache: bool = True,
    skip_kv_update: bool = False,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    out_dtype: DTypeLike | None = None,
    mask_value: float | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    decode_only: bool = False,
    return_lse: bool = False,
    backend: Backend | None = None,
    **tuning: Any,
) -> tuple[jax.Array, ...]:
    """Writes the new tokens and attends. Donate `kv_cache` under `jax.jit` to write in place.

    Args:
      queries: `[N, Hq, D]`: the requests' new tokens, one request after another.
      keys: `[N, Hkv, D]`. They are stored as they are, rounded to the cache's dtype.
      values: Like `keys`.
      kv_cache: `[pages, page_size, 2*Hkv / pack, pack, D]`, with heads in the order K0, V0, K1,
        V1. Heads and channels may be padded, as for a TPU, with zeros in live tokens.
      kv_lens: `[B]` lengths that count the new tokens.
      page_indices: `[B * max_pages]`.
      cu_q_lens: `[B + 1]` offsets into `queries`.
      distribution: `[3]`, whose last entry says how many requests are live. The others' entries
        can hold anything. A value outside 0 to B writes nothing, and makes the output NaN.
      attention_sink: `[Hq]` logits that join each row's denominator once, with no value.
      use_causal_mask: Whether a query sees only the keys up to its own.
      update_kv_cache: False only reads the cache, as does `skip_kv_update=True`.
      sm_scale: Multiplies the scores. The default is 1.
      sliding_window: A query sees no key more than `sliding_window - 1` before its own.
      soft_cap: Replaces each logit x by `soft_cap * tanh(x / soft_cap)`.
      out_dtype: What the output is converted to, from the dtype of `queries`.
      mask_value: None, or at most -1e4. Masked keys always get a weight of exactly 0.
      q_scale: Ignored. The TPU kernel divides by it, rounds the queries, and multiplies again.
      k_scale: A number that multiplies the stored keys, as in the TPU kernel. The pure JAX
        versions of Tunix and tokamax divide by it instead.
      v_scale: The same for values.
      decode_only: Says that no request has more than one new token. It affects speed only.
      return_lse: Whether to return the natural log-sum-exp `[N, Hq]` too.
      backend: As in `paged_prefill`.
      tuning: The keywords that tune other kernels, which are ignored.

    Returns:
      The output `[N, Hq, D]`, with 0 in the rows past the last live request, then the cache, and
      then any log-sum-exp.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> v = jnp.broadcast_to(jnp.arange(1.0, 4.0).reshape(3, 1, 1), (3, 1, 64))
    >>> pool, batch = jnp.zeros((2, 16, 2, 1, 64)), ([3], [1], [0, 3], [0, 0, 1])
    >>> out, pool = pa.compat.ragged_paged_attention_v3(0 * v, v, v, pool, *batch)
    >>> out[:, 0, 0].tolist(), pool[1, :4, 1, 0, 0].tolist()
    ([1.0, 1.5, 2.0], [1.0, 2.0, 3.0, 0.0])
    """
    _check_tuning(tuning)
    ragged.check_mask_value(mask_value)
    q, k, v, pool = _check_arrays(queries, keys, values, kv_cache)
    table, lens, offsets = _check_batch(kv_lens, page_indices, cu_q_lens, distribution)
    scales = ragged.Scales.check(sm_scale, k_scale, v_scale)
    causal = checks.switch("use_causal_mask", use_causal_mask)
    window = checks.optional_count("sliding_window", sliding_window)
    dtype = (
        q.dtype if out_dtype is None else checks.dtype_option("out_dtype", out_dtype, checks.FLOATS)
    )
    writes = checks.switch("update_kv_cache", update_kv_cache)
    writes &= not checks.switch("skip_kv_update", skip_kv_update)

    num_tokens, num_q_heads, head_dim = q.shape
    num_pages, page_size, packs, pack, width = pool.shape
    pool_heads = packs * pack // 2
    padded_heads = pool_heads * num_q_heads // k.shape[1]
    rows = pool.reshape(num_pages, page_size, 2 * pool_heads, width)
    requests, positions = token_positions(lens, offsets, num_tokens=num_tokens)
    if writes:
        slots = token_slots(table, requests, positions, page_size=page_size)
        k, v = (_padded(_as_float(x), num_tokens, pool_heads, width) for x in (k, v))
        cache = PagedKVCache(rows, None, layout="interleaved")
        rows = append_kv(cache, k, v, slots, backend=backend).k

    q = _padded(q, num_tokens, padded_heads, width)
    cache = scales.cache(rows)
    keywords: Any = {"scale": scales.logits, "soft_cap": soft_cap, "backend": backend}
    keywords["return_lse"] = checks.switch("return_lse", return_lse)
    if attention_sink is not None:
        sinks = checks.float32("attention_sink", attention_sink)
        checks.shape("attention_sink", sinks, (num_q_heads,), why="one for each query head")
        keywords["sinks"] = _padded(sinks, padded_heads)
    if window is not None and not causal:  # This window has no right edge.
        keywords["key_ranges"] = positions + (1 - window), jnp.full_like(positions, MAX_TOKENS)
    else:
        keywords["window"] = window

    if checks.switch("decode_only", decode_only) and causal:
        found = _by_token(q, cache, table, offsets, requests, positions, keywords)
    else:
        found = paged_prefill(q, cache, table, lens, offsets, causal=causal, **keywords)
    out, *lse = (x[:, :num_q_heads] for x in jax.tree.leaves(found))
    out = scales.output(out[..., :head_dim], rows).astype(dtype)
    return out, rows.reshape(pool.shape), *lse


def _by_token(
    q: jax.Array,
    cache: PagedKVCache,
    table: jax.Array,
    offsets: jax.Array,
    requests: jax.Array,
    positions: jax.Array,
    keywords: Any,
) -> Any:
    """Decodes each token as a request of its own, which is right for any causal batch."""
    batch = boundary.call(_token_batch, None, table, offsets, requests, positions)
    found = paged_decode(q, cache, *batch, **keywords)
    if not keywords["return_lse"] or "sinks" not in keywords:
        return found
    out, lse = found
    is_padding = (requests[:, None] < 0) & ~jnp.isnan(lse)  # It has no sink either.
    return out, jnp.where(is_padding, -jnp.inf, lse)


def _token_batch(
    _: None, table: jax.Array, offsets: jax.Array, requests: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's pages and length. After bad offsets all lack a page, and so give NaN."""
    in_order = offsets_in_order(offsets[:-1], offsets[1:], jnp.arange(len(table)), len(requests))
    pages = jnp.where(requests[:, None] < 0, -1, table[requests])
    return pages, jnp.where(in_order, positions + 1, 1)


def _padded(x: jax.Array, *shape: int) -> jax.Array:
    if x.shape == shape:
        return x
    return jnp.pad(x, [(0, size - given) for size, given in zip(shape, x.shape, strict=True)])


def _as_float(x: jax.Array) -> jax.Array:
    """bfloat16 holds every quantised number, so those that come quantised are stored unchanged."""
    return x.astype(jnp.bfloat16) if x.dtype in checks.QUANTIZED else x


def _check_tuning(tuning: dict[str, Any]) -> None:
    for name, value in tuning.items():
        if name not in _TUNING and value is not None and value is not False:
            raise NotImplementedError(
                f"ragged_paged_attention_v3 does not take {name}. Leave it out."
            )


def _check_arrays(queries: Any, keys: Any, values: Any, kv_cache: Any) -> tuple[jax.Array, ...]:
    q = checks.floats("queries", queries)
    k = checks.floats("keys", keys, checks.KV_DTYPES)
    v = checks.floats("values", values, checks.KV_DTYPES)
    checks.shape("queries", q, ("N", "Hq", "D"))
    checks.shape("keys", k, (len(q), "Hkv", q.shape[2]), why="to match queries")
    checks.shape("values", v, k.shape, why="to match keys")
    _, num_kv_heads, head_dim = k.shape
    if not num_kv_heads or q.shape[1] % num_kv_heads:
        raise ValueError(
            f"The {q.shape[1]} heads of queries must be a multiple of the {num_kv_heads} of keys."
        )
    pool = ragged.check_pool(
        "kv_cache", kv_cache, ("pages", "page_size", "2*Hkv/pack", "pack", "D")
    )
    heads = pool.shape[2] * pool.shape[3]
    if heads % 2 or heads < 2 * num_kv_heads or pool.shape[4] < head_dim:
        raise ValueError(
            f"kv_cache must have room for K and V in turn, in {2 * num_kv_heads} heads of "
            f"{head_dim}, got {list(pool.shape)}. Its third and fourth axes hold the heads."
        )
    return q, k, v, pool


def _check_batch(
    kv_lens: Any, page_indices: Any, cu_q_lens: Any, distribution: Any
) -> tuple[jax.Array, ...]:
    """Returns the page table, lengths and offsets, in which spare requests are empty."""
    lens = checks.integers("kv_lens", kv_lens, ("B",))
    size = len(lens)
    pages = checks.integers("page_indices", page_indices, ("B * max_pages",), (size, "max_pages"))
    if not size or not pages.size or pages.size % size:
        raise ValueError(
            f"page_indices must have as many entries, at least one, for each of the {size} "
            f"requests in kv_lens, got {pages.size} in all."
        )
    offsets = checks.integers("cu_q_lens", cu_q_lens, (size + 1,), why="one more than kv_lens")
    live = checks.integers("distribution", distribution, (3,))[2]
    return pages.reshape(size, -1), *ragged.live_requests(lens, offsets, live)
