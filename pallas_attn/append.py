"""Writing new tokens into a paged cache."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn import boundary, checks
from pallas_attn.cache import PagedKVCache, check_layer, describe, scale_of
from pallas_attn.call import check_packed
from pallas_attn.layouts import CacheSpec, Side
from pallas_attn.masks import in_order, within

_FP8_MAX = float(jnp.finfo(checks.FP8).max)
_MIN_SCALE = 2.0**-64  # Of a token, so that one of zeros can be divided by its scale.


def token_positions(
    kv_lens: ArrayLike, cu_q_lens: ArrayLike, *, num_tokens: int
) -> tuple[jax.Array, jax.Array]:
    """Finds the request and position of each token in a batch packed for `paged_prefill`.

    Args:
      kv_lens: `[B]` lengths that count the new tokens.
      cu_q_lens: `[B + 1]` offsets of the requests' new tokens.
      num_tokens: N, the number of packed tokens with any padding.

    Returns:
      `request_ids` and `positions` for `token_slots`, both int32 `[N]`. Both are -1 for padding.
      If the offsets do not start at 0, fall, or pass N, they are -1 throughout, so that nothing
      is written.

    >>> import pallas_attn as pa
    >>> [x.tolist() for x in pa.token_positions([2, 0, 9], [0, 2, 2, 3], num_tokens=4)]
    [[0, 0, 2, -1], [0, 1, 8, -1]]
    """
    lengths = check_packed(kv_lens, cu_q_lens)
    return boundary.call(_unpack, checks.count("num_tokens", num_tokens, least=0), *lengths)


def _unpack(num_tokens: int, lens: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, stops = jnp.arange(num_tokens), offsets[1:]
    if not len(lens):
        return jnp.full_like(rows, -1), jnp.full_like(rows, -1)
    requests = jnp.repeat(jnp.arange(len(lens)), jnp.diff(offsets), total_repeat_length=num_tokens)
    positions = jnp.maximum(lens, 0)[requests] - (stops[requests] - rows)
    live = (rows < stops[-1]) & in_order(offsets[:-1], stops, jnp.arange(len(lens)), num_tokens)
    return jnp.where(live, requests, -1), jnp.where(live, positions, -1)


def token_slots(
    page_table: ArrayLike, request_ids: ArrayLike, positions: ArrayLike, *, page_size: int
) -> jax.Array:
    """Finds where tokens live in the cache: `page * page_size + offset`.

    Args:
      page_table: `[B, max_pages]`. Row b lists request b's pages in order.
      request_ids: `[N]`, each token's row of the table.
      positions: `[N]`, each token's position in its request.
      page_size: Tokens per page.

    Returns:
      int32 `[N]`. A slot is -1 if its request or position lies outside the table, or if its
      page id is negative or too large to give an int32 slot. `append_kv` skips those.

    >>> import pallas_attn as pa
    >>> pa.token_slots([[5, 2]], [0, 0, 0], [3, 17, 32], page_size=16).tolist()
    [83, 33, -1]
    """
    tokens = check_tokens(page_table, request_ids, positions)
    return boundary.call(find_slots, checks.count("page_size", page_size), *tokens)


def check_tokens(
    page_table: ArrayLike, request_ids: ArrayLike, positions: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the arrays of `token_slots` as int32."""
    table = checks.integers("page_table", page_table, ("B", "max_pages"))
    requests = checks.integers("request_ids", request_ids, ("N",))
    places = checks.integers(
        "positions", positions, requests.shape, why="one for each of request_ids"
    )
    return table, requests, places


def find_slots(
    page_size: int, table: jax.Array, requests: jax.Array, positions: jax.Array
) -> jax.Array:
    """`token_slots` for checked arrays that broadcast together."""
    if not table.size:
        return jnp.full_like(requests + positions, -1)
    columns, offsets = divmod(positions, page_size)
    pages = table.at[requests, columns].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where(
        within(pages, 0, checks.INT32_MAX // page_size), pages * page_size + offsets, -1
    )


def append_kv(
    cache: PagedKVCache,
    k: ArrayLike,
    v: ArrayLike,
    slots: ArrayLike,
    *,
    layer: ArrayLike | None = None,
) -> PagedKVCache:
    """Returns the cache with N tokens written. Donate it under `jax.jit` to write in place.

    An FP8 cache divides by its scales and saturates at 448. Per-token scales are computed
    here, so that each token's largest channel becomes 448.

    Args:
      cache: The cache to write to.
      k: `[N, Hkv, D]`, bfloat16, float16 or float32.
      v: `[N, Hkv, D]`, likewise.
      slots: `[N]`, from `token_slots`. A slot that is negative or past the pool is skipped.
        The others must differ from each other; `check_slots` tests that.
      layer: The layer to write to, if the cache has a layer axis. It may be traced, and
        then a layer out of range writes nothing.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> cache = pa.PagedKVCache.zeros(4, 16, 1, 64, jnp.bfloat16)
    >>> new = jnp.ones((1, 1, 64))
    >>> float(pa.append_kv(cache, new, new, jnp.array([35])).k[2, 3, 0, 0])
    1.0
    """
    spec = describe(cache)
    slots = checks.integers("slots", slots, ("N",))
    tokens: dict[Side, jax.Array] = {"k": checks.floats("k", k), "v": checks.floats("v", v)}
    for side, new in tokens.items():
        form = (len(slots), spec.num_kv_heads, spec.channels(side))
        checks.shape(side, new, form, why="slots, the cache's heads, its head size")
    arrays = cache, tokens, slots, check_layer(spec, layer)
    written = boundary.call(_append, spec, *arrays, train_with="keys and values in no cache")
    return dataclasses.replace(cache, **written)  # type: ignore[arg-type]


def _append(
    spec: CacheSpec,
    cache: PagedKVCache,
    tokens: dict[Side, jax.Array],
    slots: jax.Array,
    layer: tuple[jax.Array, ...],
) -> dict[str, jax.Array]:
    """Returns the fields of the cache that change."""
    written: dict[str, jax.Array] = {}

    def write(field: str, index: tuple[jax.Array, ...], values: jax.Array) -> None:
        array = written.get(field, getattr(cache, field))
        written[field] = array.at[index].set(values, mode="drop", wrap_negative_indices=False)

    pages, offsets = divmod(slots, spec.page_size)
    heads = jnp.arange(spec.num_kv_heads)
    for side, new in tokens.items():
        if (scales := scale_of(cache, side)) is not None:
            new = new.astype(jnp.float32)
            index = spec.scale_index(scales, layer, heads, pages[:, None], offsets[:, None])
            if spec.per_token(scales):
                # An infinite channel saturates, and must not make the scale infinite too.
                largest = jnp.where(jnp.isinf(new), 0, jnp.abs(new)).max(axis=-1)
                scale = jnp.maximum(largest / _FP8_MAX, _MIN_SCALE)
                write(f"{side}_scale", index, scale)
            else:
                scale = scales[index]
            new = jnp.where(new == 0, new, new / scale[..., None])  # A scale may be 0.
        if spec.dtype == checks.FP8:
            new = jnp.clip(new, -_FP8_MAX, _FP8_MAX)  # A plain cast turns 465 into NaN.
        index = (*layer, *spec.token_index(side, pages, offsets))
        write("k" if cache.v is None else side, index, new.astype(spec.dtype))
    return written
