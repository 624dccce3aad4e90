"""Decode over a context whose pages are dealt out among devices.

A shard's keys keep their order, so whatever range of a request a query sees is one range of the
shard's own keys too. But the ranges of a request's T queries do not step evenly there, as a
kernel's causal mask and window do. So each shard attends in two parts, neither with a mask:

    middle  the keys that all T queries see, from a page boundary: `paged_decode`
    edges   the few other keys of each query, listed one by one: `sparse_decode`
"""

import dataclasses
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_attn.attention import call, masks, softmax
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.cache.pools import Cache, describe
from pallas_attn.cache.slots import check_tokens, find_slots
from pallas_attn.core import boundary, checks
from pallas_attn.core.backends import Backend
from pallas_attn.core.integers import MAX_TOKENS, cdiv, ceil_div, within
from pallas_attn.ops.decode.api import check_queries, paged_decode
from pallas_attn.ops.decode.sparse_api import sparse_decode


@dataclasses.dataclass(frozen=True)
class _Stripes:
    """Each shard in turn takes `size` tokens of a request, until all are full at `capacity`."""

    size: int
    num_shards: int
    capacity: int

    def count(self, shard: jax.Array, stop: jax.Array) -> jax.Array:
        """Returns how many of the positions before `stop` a shard holds."""
        turns, rest = divmod(stop, self.size * self.num_shards)
        return turns * self.size + jnp.clip(rest - shard * self.size, 0, self.size)


class _Parts(NamedTuple):
    """What one shard attends to."""

    table: jax.Array  # [B, pages] of the middle.
    lens: jax.Array  # [B] keys in the middle.
    edges: jax.Array  # [B, T, S] positions in the shard's own table, padded with -1.
    bad_page: jax.Array  # [B]: whether an edge is on no page, which sparse decode would skip.


class _ContextKeywords(call.Keywords, total=False):
    stripe_pages: int
    layer: ArrayLike | None


def context_parallel_slots(
    page_table: ArrayLike,
    request_ids: ArrayLike,
    positions: ArrayLike,
    *,
    page_size: int,
    axis_name: Hashable,
    stripe_pages: int = 1,
) -> jax.Array:
    """`token_slots` for a context that is sharded as `context_parallel_decode` reads it.

    Args:
      page_table: `[B, max_pages]`: this shard's pages of each request, in order.
      request_ids: `[N]`, each token's row of the table.
      positions: `[N]`, each token's position in its whole request, the same on every shard.
      page_size: Tokens per page.
      axis_name: The axis of `shard_map` over which the context is sharded.
      stripe_pages: How many pages of a request each shard takes in its turn.

    Returns:
      int32 `[N]`, with -1 for the tokens of other shards.

    >>> import jax, jax.numpy as jnp, pallas_attn as pa
    >>> def find(table):
    ...     tokens = [0, 0, 0], [3, 17, 32]
    ...     return pa.context_parallel_slots(table, *tokens, page_size=16, axis_name="context")
    >>> tables = jnp.array([[[5, 2]], [[7, 0]]])  # Of two shards, which vmap stands in for.
    >>> jax.vmap(find, axis_name="context")(tables).tolist()
    [[83, -1, 32], [-1, 113, -1]]
    """
    table, requests, places = check_tokens(page_table, request_ids, positions)
    page_size = checks.count("page_size", page_size)
    stripes = _check_stripes(table, page_size, axis_name, stripe_pages, positions=places)
    shard = lax.axis_index(axis_name)
    return boundary.call(_own_slots, (stripes, page_size), shard, table, requests, places)


@overload
def context_parallel_decode(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    *,
    axis_name: Hashable,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_ContextKeywords],
) -> jax.Array: ...


@overload
def context_parallel_decode(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    *,
    axis_name: Hashable,
    return_lse: Literal[True],
    **keywords: Unpack[_ContextKeywords],
) -> tuple[jax.Array, jax.Array]: ...


def context_parallel_decode(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    *,
    axis_name: Hashable,
    stripe_pages: int = 1,
    window: int | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
    layer: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`paged_decode` under `shard_map`, on a context that is dealt out among the shards.

    Shard 0 holds a request's first `stripe_pages` pages, shard 1 the next, and so on, round and
    round. Each attends to its own keys, and the results are merged by their log-sum-exps. No key
    or value leaves its device.

    Args:
      q: `[B, Hq, D]` or `[B, T, Hq, D]`, the same on every shard.
      cache: This shard's cache. Append to it at `context_parallel_slots`.
      page_table: `[B, max_pages]`: this shard's pages of each request, in order.
      kv_lens: `[B]` lengths of the whole requests, the same on every shard.
      axis_name: The axis of `shard_map` over which the context is sharded, or a tuple of them.
      stripe_pages: How many pages each shard takes in its turn. 1 balances any length, and
        `max_pages` gives each shard one contiguous part. It must divide `max_pages`.
      sinks: `[Hq]`, the same on every shard. Each is counted once.

    The other arguments are those of `paged_decode`.

    Returns:
      What `paged_decode` would give on the whole context, on every shard.

    >>> import jax, jax.numpy as jnp, pallas_attn as pa
    >>> v = jnp.broadcast_to(jnp.arange(32.0).reshape(2, 1, 16, 1, 1), (2, 1, 16, 1, 64))
    >>> q = jnp.zeros((1, 2, 4, 64))  # Two tokens, which weigh every visible key alike.
    >>> def decode(v):  # Each of two shards has one page.
    ...     cache = pa.PagedKVCache(v, v)
    ...     return pa.context_parallel_decode(q, cache, [[0]], [18], axis_name="x", window=4)
    >>> out = jax.vmap(decode, axis_name="x", out_axes=None)(v)
    >>> [round(value, 4) for value in out[0, :, 0, 0].tolist()]
    [14.5, 15.5]
    """
    spec = describe(cache)
    q, table = check_queries(spec, q, page_table)
    rows = q.shape[:-1]
    q = q if q.ndim == 4 else q[:, None]
    checks.count("The number of tokens per request in q", q.shape[1])
    lens = checks.integers("kv_lens", kv_lens, (len(q),), why="one for each request in q")
    sinks = call.check_sinks(sinks, q)
    window = checks.optional_count("window", window)
    return_lse = checks.switch("return_lse", return_lse)
    stripes = _check_stripes(
        table, spec.page_size, axis_name, stripe_pages, q=q, kv_lens=lens, sinks=sinks
    )
    static = stripes, spec, q.shape[1], window
    parts = boundary.call(_divide, static, lax.axis_index(axis_name), table, lens)

    shared: Any = {"scale": scale, "soft_cap": soft_cap, "backend": backend, "layer": layer}
    states = [_attend_middle(q, cache, parts, shared)]
    if parts.edges.size:
        states.append(_attend_edges(q, cache, table, parts, shared))
    state = _combine_shards(softmax.combine(states), axis_name)
    out, lse = softmax.finish(state, None if sinks is None else sinks[None, None])
    out = out.astype(q.dtype).reshape(*rows, spec.value_dim)
    return (out, lse.reshape(rows)) if return_lse else out


def _check_stripes(
    table: jax.Array, page_size: int, axis_name: Any, stripe_pages: int, **replicated: Any
) -> _Stripes:
    try:
        num_shards = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name must be an axis of an enclosing jax.shard_map, got {axis_name!r}."
        ) from None
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    for name, array in replicated.items():
        if array is not None and not jax.typeof(array).mat.varying.isdisjoint(axes):
            raise ValueError(
                f"{name} must be the same on every shard, but varies over {axis_name!r}. Leave "
                'that axis out of its in_specs, or use jax.lax.all_gather(..., to="invarying").'
            )
    stripe_pages = checks.count("stripe_pages", stripe_pages)
    width = table.shape[1]
    if width % stripe_pages:
        raise ValueError(
            f"stripe_pages must divide the {width} columns of each shard's page_table, got "
            f"{stripe_pages}. Pad the table with -1."
        )
    if (capacity := num_shards * width * page_size) > MAX_TOKENS:
        raise ValueError(f"page_table must span at most 2^30 tokens in all, got {capacity}.")
    return _Stripes(stripe_pages * page_size, num_shards, capacity)


def _own_slots(
    static: tuple[_Stripes, int],
    shard: jax.Array,
    table: jax.Array,
    requests: jax.Array,
    positions: jax.Array,
) -> jax.Array:
    stripes, page_size = static
    own = positions // stripes.size % stripes.num_shards == shard
    local = jnp.where(own, stripes.count(shard, positions), -1)
    return find_slots(page_size, table, requests, local)


def _divide(
    static: tuple[_Stripes, CacheSpec, int, int | None],
    shard: jax.Array,
    table: jax.Array,
    kv_lens: jax.Array,
) -> _Parts:
    stripes, spec, q_len, window = static
    page_size = spec.page_size
    requests = jnp.arange(len(table))[:, None]
    lens = jnp.clip(kv_lens, 0, stripes.capacity + 1)  # One key past the table gives NaN.
    visible = masks.visible_keys(lens[:, None], q_len, jnp.arange(q_len), window)
    starts, stops = (stripes.count(shard, x) for x in visible)
    first_page = cdiv(starts[:, -1:], page_size)
    begin = first_page * page_size
    end = jnp.maximum(stops[:, :1], begin)

    middle = table
    keys = end + jnp.arange(q_len - 1)
    if window is not None:
        columns = first_page + jnp.arange(min(ceil_div(window, page_size), table.shape[1]))
        middle = table.at[requests, columns].get(mode="fill", fill_value=-1)
        keys = jnp.hstack([begin - 1 - jnp.arange(page_size + q_len - 2), keys])
    seen = within(keys[:, None], starts[..., None], stops[..., None])
    pages = find_slots(page_size, table, requests, keys) // page_size
    bad_page = (seen.any(axis=1) & ~within(pages, 0, spec.num_pages)).any(axis=1)
    return _Parts(middle, (end - begin)[:, 0], jnp.where(seen, keys[:, None], -1), bad_page)


def _attend_middle(q: jax.Array, cache: Cache, parts: _Parts, shared: Any) -> softmax.State:
    """With no mask to tell them apart, the T tokens can be more heads of one token."""
    size, q_len, num_q_heads, head_dim = q.shape
    by_head = q.swapaxes(1, 2).reshape(size, num_q_heads * q_len, head_dim)
    results = paged_decode(by_head, cache, parts.table, parts.lens, return_lse=True, **shared)
    out, lse = (x.reshape(size, num_q_heads, q_len, *x.shape[2:]).swapaxes(1, 2) for x in results)
    return softmax.from_result(out, lse)


def _attend_edges(
    q: jax.Array, cache: Cache, table: jax.Array, parts: _Parts, shared: Any
) -> softmax.State:
    rows, edges = (lax.collapse(x, 0, 2) for x in (q, parts.edges))
    requests = jnp.arange(len(rows)) // q.shape[1]
    results = sparse_decode(rows, cache, table, edges, requests, return_lse=True, **shared)
    out, lse = (x.reshape(*q.shape[:2], *x.shape[1:]) for x in results)
    return softmax.from_result(out, jnp.where(parts.bad_page[:, None, None], jnp.nan, lse))


def _combine_shards(state: softmax.State, axis_name: Hashable) -> softmax.State:
    row_max = lax.pmax(state.row_max, axis_name)
    weight = softmax.exp(state.row_max - row_max)
    acc, row_sum = lax.psum((state.acc * weight[..., None], state.row_sum * weight), axis_name)
    return softmax.State(acc, row_max, row_sum)
