"""`sparse_decode`: checks a call and hands it to a back end."""

from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.attention import call
from pallas_attn.cache.pools import Cache, describe
from pallas_attn.core import backends, checks
from pallas_attn.core.backends import Backend
from pallas_attn.ops.decode import rounds, sparse_xla, splitting
from pallas_attn.ops.decode.plan import RULES
from pallas_attn.ops.decode.schedule import DecodeSchedule, Tables


class _SparseKeywords(TypedDict, total=False):
    split_size: int | None
    scale: ArrayLike | None
    soft_cap: float | None
    sinks: ArrayLike | None
    backend: Backend | None
    layer: ArrayLike | None


@overload
def sparse_decode(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike,
    indices: ArrayLike,
    request_ids: ArrayLike | None = None,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_SparseKeywords],
) -> jax.Array: ...


@overload
def sparse_decode(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike,
    indices: ArrayLike,
    request_ids: ArrayLike | None = None,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_SparseKeywords],
) -> tuple[jax.Array, jax.Array]: ...


def sparse_decode(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike,
    indices: ArrayLike,
    request_ids: ArrayLike | None = None,
    *,
    split_size: int | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
    layer: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attends each row to its own selection of one request's tokens in a paged cache.

    An index is skipped if it is negative or past the table, if its page is outside the pool, or if
    its row's request is outside the table. A row with no other index gives 0. A repeated index
    counts each time. There are no lengths and no causal mask: select only tokens that exist.

    Args:
      q: `[R, Hq, D]`. Query head h reads KV head `h // (Hq // Hkv)`.
      cache: The cache, of either kind. Tokens that no row selects can hold anything.
      page_table: `[B, max_pages]`. Row b lists request b's pages in order.
      indices: `[R, S]` positions within each row's request, in any order, such as those of
        `select_tokens`. With `[R, Hkv, S]`, each KV head has its own.
      request_ids: `[R]`, each row's request. By default row r belongs to request r.
      split_size: Cuts every selection at the multiples of this many columns, so that a row's
        result has the same bits in any batch.
      scale: As in `paged_decode`, like `soft_cap`, `sinks`, `return_lse`, `backend` and `layer`.

    Returns:
      The output `[R, Hq, D]` in q's dtype. With `return_lse`, also the log-sum-exp `[R, Hq]`.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> v = jnp.broadcast_to(jnp.arange(32.0).reshape(2, 16, 1, 1), (2, 16, 1, 64))
    >>> cache = pa.PagedKVCache(v.astype(jnp.bfloat16), v.astype(jnp.bfloat16))
    >>> q = jnp.zeros((1, 4, 64), jnp.bfloat16)  # Weighs every selected key alike.
    >>> float(pa.sparse_decode(q, cache, [[0, 1]], [[30, -1, 3, 3]])[0, 0, 0])
    12.0
    """
    spec = describe(cache)
    q = call.check_q(q, spec, ("R",))
    table, selection = _check_selection(len(q), spec.num_kv_heads, page_table, indices, request_ids)
    options, operands = call.check_call(
        spec,
        call.shaped(q, len(q), 1, *q.shape[1:]),
        cache,
        table,
        window=None,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        return_lse=return_lse,
        layer=layer,
    )
    operands = operands._replace(selection=selection)
    split_size = checks.optional_count("split_size", split_size)
    reasons = backends.ask(RULES, options, operands)
    chosen = backends.choose("sparse_decode", backend, options.target, reasons)
    call.warn_of_float32(chosen, options, q)

    rows = q.shape[:-1]
    if not q.size:
        out = jnp.zeros((*rows, spec.value_dim), q.dtype)
        lse = jnp.zeros(rows, jnp.float32)
    elif chosen == "xla":
        out, lse = call.run(sparse_xla.decode, (options, split_size), q, operands)
    else:
        config = backends.configure(backend, RULES[chosen].choose(options, operands))
        schedule = _schedule(config, options, operands, split_size, RULES[chosen].PERSISTENT)
        kernel = backends.load(chosen, beside=__name__).decode
        static = kernel, options, config, schedule
        out, lse = call.run(rounds.decode, static, q, operands, Tables(None))
    return (out, lse) if return_lse else out


def _check_selection(
    size: int,
    num_kv_heads: int,
    page_table: ArrayLike,
    indices: ArrayLike,
    request_ids: ArrayLike | None,
) -> tuple[jax.Array, call.Selection]:
    """Returns the table and the selection. Neither is empty: padding means the same."""
    why = "one row for each row of q, or for each of its KV heads"
    indices = checks.integers("indices", indices, (size, "S"), (size, num_kv_heads, "S"), why=why)
    table, request_ids = call.check_requests(size, page_table, request_ids)
    if not indices.shape[-1]:
        indices = jnp.full((size, 1), -1, jnp.int32)
    return table, call.Selection(indices, request_ids)


def _schedule(
    config: splitting.CtaShape,
    options: call.Options,
    operands: call.Operands,
    split_size: int | None,
    persistent: bool,
) -> DecodeSchedule:
    batch, workers = splitting.describe(config, options, operands)
    width = splitting.max_keys(options, operands)
    if split_size is not None:
        partial_bytes = splitting.partial_bytes(options, operands)
        return splitting.with_split_size(batch, workers, width, split_size, partial_bytes)
    if persistent:
        return splitting.for_equal_lengths(batch, workers, width)
    return splitting.one_wave(batch, max(workers, batch.size), width)
