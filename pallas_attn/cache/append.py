"""Writing new tokens into a paged cache."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.cache.latent import LatentCache
from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.paged import PagedKVCache
from pallas_attn.cache.pools import Pools, check_layer, describe, pools_of, scale_of
from pallas_attn.core import boundary, checks

_FP8_MAX = float(jnp.finfo(checks.FP8).max)
_TRAIN_WITH = "keys and values in no cache"
_MIN_SCALE = 2.0**-64  # Of a token, so that one of zeros can be divided by its scale.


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
    if spec.is_latent:
        raise ValueError("cache is a LatentCache, which has one row a token. Use append_latent.")
    slots = checks.integers("slots", slots, ("N",))
    tokens: dict[Side, jax.Array] = {"k": checks.floats("k", k), "v": checks.floats("v", v)}
    for side, new in tokens.items():
        form = (len(slots), spec.num_kv_heads, spec.channels(side))
        checks.shape(side, new, form, why="slots, the cache's heads, its head size")
    arrays = pools_of(cache), tokens, slots, check_layer(spec, layer)
    written = boundary.call(_append, spec, *arrays, train_with=_TRAIN_WITH)
    return dataclasses.replace(cache, **written)  # type: ignore[arg-type]


def append_latent(
    cache: LatentCache, rows: ArrayLike, slots: ArrayLike, *, layer: ArrayLike | None = None
) -> LatentCache:
    """Returns the cache with N tokens written. Donate it under `jax.jit` to write in place.

    An FP8 cache divides by its scale and saturates at 448. Per-token scales are computed here,
    so that the largest channel of each whole row becomes 448.

    Args:
      cache: The cache to write to.
      rows: `[N, W]`, bfloat16, float16 or float32: each token's latent after its norm, and then
        its rotary key.
      slots: As in `append_kv`, like `layer`.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> cache = pa.LatentCache.zeros(4, 16, 576, jnp.bfloat16, value_dim=512)
    >>> float(pa.append_latent(cache, jnp.ones((1, 576)), jnp.array([35])).rows[2, 3, 0])
    1.0
    """
    spec = describe(cache)
    if not spec.is_latent:
        raise ValueError("cache is a PagedKVCache, which has keys and values. Use append_kv.")
    slots = checks.integers("slots", slots, ("N",))
    rows = checks.floats("rows", rows)
    why = "slots, and the latent joined to the rotary key"
    checks.shape("rows", rows, (len(slots), spec.head_dim), why=why)
    arrays = pools_of(cache), {"k": rows[:, None]}, slots, check_layer(spec, layer)
    written = boundary.call(_append, spec, *arrays, train_with=_TRAIN_WITH)
    return dataclasses.replace(cache, rows=written["k"], scale=written.get("k_scale", cache.scale))


def _append(
    spec: CacheSpec,
    cache: Pools,
    tokens: dict[Side, jax.Array],
    slots: jax.Array,
    layer: tuple[jax.Array, ...],
) -> dict[str, jax.Array]:
    """Returns the fields of the pools that change."""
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
