"""`prefill` and `paged_prefill`: check a call and hand it to a back end."""

from typing import Literal, Unpack, overload

import jax
from jax.typing import ArrayLike

from pallas_attn.attention import call, invariance
from pallas_attn.cache.pools import Cache, describe
from pallas_attn.cache.slots import check_packed
from pallas_attn.core import backends, checks
from pallas_attn.core.backends import Backend
from pallas_attn.ops.prefill import arguments, dispatch
from pallas_attn.ops.prefill.arguments import Choices, Fixed, Primals
from pallas_attn.ops.prefill.dispatch import RULES
from pallas_attn.ops.prefill.requests import Lengths


class _PrefillKeywords(call.Keywords, total=False):
    cu_q_lens: ArrayLike | None
    cu_kv_lens: ArrayLike | None
    q_lens: ArrayLike | None
    kv_lens: ArrayLike | None
    kv_starts: ArrayLike | None
    causal: bool
    key_ranges: call.KeyRanges | None
    invariant: bool


class _PagedKeywords(call.Keywords, total=False):
    causal: bool
    key_ranges: call.KeyRanges | None
    invariant: bool
    layer: ArrayLike | None


@overload
def prefill(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_PrefillKeywords],
) -> jax.Array: ...


@overload
def prefill(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_PrefillKeywords],
) -> tuple[jax.Array, jax.Array]: ...


def prefill(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    cu_q_lens: ArrayLike | None = None,
    cu_kv_lens: ArrayLike | None = None,
    q_lens: ArrayLike | None = None,
    kv_lens: ArrayLike | None = None,
    kv_starts: ArrayLike | None = None,
    causal: bool = True,
    window: int | None = None,
    key_ranges: call.KeyRanges | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attends a dense or packed batch of queries to contiguous keys.

    A request's queries are its last tokens, so causal masks align bottom-right. Padding queries
    give 0, and they and the keys that no query may see can hold anything. A request with a length
    past its array gives NaN. Offsets that do not start at 0, fall, or pass the end make the whole
    result NaN; `check_offsets` finds the cause. A dense batch, or its heads, may be sharded over
    devices, and stay so.

    `jax.grad` reaches q, k, v and `sinks`, from the output and the log-sum-exp. Padding, rows that
    see no key and keys that no row sees get gradients of 0.

    Args:
      q: Dense `[B, Sq, Hq, D]`, or packed `[N, Hq, D]`. Query head h reads KV head
        `h // (Hq // Hkv)`.
      k: Dense `[B, Skv, Hkv, D]`, or packed `[M, Hkv, D]`.
      v: Like `k`.
      cu_q_lens: Packed only: `[B + 1]` offsets. Request b has `q[cu_q_lens[b]:cu_q_lens[b + 1]]`.
      cu_kv_lens: Packed only: the same for `k` and `v`. By default, `cu_q_lens`.
      q_lens: Dense only: `[B]`. Row b's first `q_lens[b]` queries are live, and query i sits at
        position `kv_lens[b] - q_lens[b] + i`. For right padding, set `kv_lens` too.
      kv_lens: Dense only: `[B]`, where each row's keys end.
      kv_starts: Dense only: `[B]`, where they start, as in left-padded prompts.
      causal: Whether a query sees only the keys up to its own.
      window: Each query sees its own key and `window - 1` before it, and unless `causal`, as many
        after it.
      key_ranges: `(starts, stops)`, both `[B, Sq]` or `[N]` like q. In place of `causal`, each
        query sees its request's live keys in `[start, stop)`. Dense positions index the key axis,
        and packed ones count from the request's first key. Any values are valid.
      scale: Multiplies the scores; `D ** -0.5` by default. A number or a scalar array.
      soft_cap: Replaces each logit x by `soft_cap * tanh(x / soft_cap)`.
      sinks: `[Hq]` logits that join each live row's denominator once, with no value.
      invariant: Whether each row has the same bits here, in `paged_prefill` and in `paged_decode`,
        whatever the batch, padding, chunk or page size. That holds on one back end and model of
        card, for equal keywords, and for keys and values of 16 or 32 bits.
      return_lse: Whether to return the log-sum-exp too.
      backend: "mosaic", "triton", "xla", or None for the fastest that can serve the call.

    Returns:
      The output, with q's dtype and leading shape. With `return_lse`, also the natural
      log-sum-exp of each row's logits and sink: float32, shaped `out.shape[:-1]`, and -inf for
      a row with neither and for padding.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> v = jnp.broadcast_to(jnp.arange(6.0).reshape(6, 1, 1), (6, 1, 64)).astype(jnp.bfloat16)
    >>> q = jnp.zeros((6, 4, 64), jnp.bfloat16)  # Weighs every visible key alike.
    >>> pa.prefill(q, v, v, cu_q_lens=[0, 3, 5])[:, 0, 0].tolist()
    [0.0, 0.5, 1.0, 3.0, 3.5, 0.0]
    """
    q = checks.floats("q", q)
    checks.shape("q", q, ("B", "Sq", "Hq", "D"), ("N", "Hq", "D"), why="dense or packed")
    k, v = arguments.keys_and_values(q, k, v)
    given = Lengths(cu_q_lens, cu_kv_lens, q_lens, kv_lens, kv_starts)
    lengths = (arguments.dense if q.ndim == 4 else arguments.packed)(q, k, given)
    cache = arguments.one_page_like(k, v)
    options, operands = call.check_call(
        describe(cache),
        q,
        cache,
        None,
        window=window,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        return_lse=return_lse,
        layer=None,
        invariant=invariant,
    )
    operands = operands._replace(mask=call.check_key_ranges(key_ranges, window, q.shape[:-2]))
    causal = checks.switch("causal", causal) or key_ranges is not None
    backend = invariance.pin_backend("prefill", backend, RULES, options, operands)
    reasons = backends.ask(RULES, options, operands)
    chosen = backends.choose("prefill", backend, options.target, reasons)
    call.warn_of_float32(chosen, options, q)
    primals = Primals(q, k, v, operands.sinks)
    fixed = Fixed(lengths, operands.mask, operands.scale)
    return dispatch.contiguous(Choices(chosen, backend, options, causal), primals, fixed)


@overload
def paged_prefill(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    cu_q_lens: ArrayLike,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_PagedKeywords],
) -> jax.Array: ...


@overload
def paged_prefill(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    cu_q_lens: ArrayLike,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_PagedKeywords],
) -> tuple[jax.Array, jax.Array]: ...


def paged_prefill(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    cu_q_lens: ArrayLike,
    *,
    causal: bool = True,
    window: int | None = None,
    key_ranges: call.KeyRanges | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    backend: Backend | None = None,
    layer: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attends each request's newest tokens, however many, to its keys in a paged cache.

    One call serves prompt chunks, speculative tails and single decode tokens together. Rows past
    `cu_q_lens[-1]` are padding and give 0. Memory and table entries that no query may see can hold
    anything. A query that needs a page outside the pool or the table gives NaN, as may others of
    its request but of no other; `check_page_table` finds the cause. Offsets that do not start at
    0, fall, or pass the end make the whole result NaN; `check_offsets` finds those.

    Args:
      q: `[N, Hq, D]`: the requests' new tokens, one request after another.
      cache: The cache, with the new tokens already appended. A `LatentCache` needs `scale`.
      page_table: `[B, max_pages]`. Row b lists request b's pages in order.
      kv_lens: `[B]` lengths that count the new tokens.
      cu_q_lens: `[B + 1]` offsets. Request b has `q[cu_q_lens[b]:cu_q_lens[b + 1]]`.
      causal: As in `prefill`, like `window`, `key_ranges`, `scale`, `soft_cap`, `sinks`,
        `invariant`, `return_lse` and `backend`.
      layer: The layer to read, if the cache has a layer axis. It may be traced.

    Returns:
      The output `[N, Hq, D]`. With `return_lse`, also the log-sum-exp `[N, Hq]`, as in `prefill`.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> v = jnp.broadcast_to(jnp.arange(32.0).reshape(2, 16, 1, 1), (2, 16, 1, 64))
    >>> cache = pa.PagedKVCache(v.astype(jnp.bfloat16), v.astype(jnp.bfloat16))
    >>> q = jnp.zeros((3, 4, 64), jnp.bfloat16)  # Two tokens of a prompt, and one of an answer.
    >>> pa.paged_prefill(q, cache, [[0], [1]], [2, 9], [0, 2, 3])[:, 0, 0].tolist()
    [0.0, 0.5, 20.0]
    """
    spec = describe(cache)
    q = call.check_q(q, spec, ("N",))
    lens, offsets = check_packed(kv_lens, cu_q_lens)
    table = call.check_table(page_table, len(lens), why="one row for each entry of kv_lens")
    options, operands = call.check_call(
        spec,
        q,
        cache,
        table,
        window=window,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        return_lse=return_lse,
        layer=layer,
        invariant=invariant,
    )
    operands = operands._replace(mask=call.check_key_ranges(key_ranges, window, q.shape[:-2]))
    causal = checks.switch("causal", causal) or key_ranges is not None
    backend = invariance.pin_backend("paged_prefill", backend, RULES, options, operands)
    reasons = backends.ask(RULES, options, operands)
    chosen = backends.choose("paged_prefill", backend, options.target, reasons)
    call.warn_of_float32(chosen, options, q)
    lengths = Lengths(offsets, kv_lens=lens)
    return dispatch.paged(Choices(chosen, backend, options, causal), operands, lengths)
