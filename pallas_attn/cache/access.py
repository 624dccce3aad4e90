"""Reading and moving tokens by their slots, in any cache."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_attn.cache import ds_mla
from pallas_attn.cache.latent import LatentCache
from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.paged import PagedKVCache
from pallas_attn.cache.pools import Cache, Pools, check_layer, describe, pool_of, pools_of, scale_of
from pallas_attn.core import boundary, checks
from pallas_attn.core.integers import within

AnyCache = TypeVar("AnyCache", PagedKVCache, LatentCache)


def read_kv(
    cache: Cache,
    slots: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    layer: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the keys and values of N tokens, with any scales applied.

    Args:
      cache: The cache to read.
      slots: `[N]`, from `token_slots`. A slot that is negative or past the pool gives zeros.
      dtype: bfloat16, float16 or float32. By default the cache's, or float32 if it is quantised.
      layer: The layer to read, if the cache has a layer axis. It may be traced, and then a layer
        out of range gives NaN.

    Returns:
      k and v, both `[N, Hkv, D]` in every layout. A `LatentCache` has one head: k is a token's
      row, and v its first `value_dim` channels.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> cache = pa.PagedKVCache.zeros(4, 16, 1, 64, jnp.bfloat16, layout="HND")
    >>> cache = pa.append_kv(cache, jnp.ones((1, 1, 64)), jnp.full((1, 1, 64), 2.0), [35])
    >>> [x[:, 0, 0].tolist() for x in pa.read_kv(cache, [35, -1])]
    [[1.0, 0.0], [2.0, 0.0]]
    """
    spec = describe(cache)
    slots = checks.integers("slots", slots, ("N",))
    if dtype is None:
        dtype = spec.dtype if spec.dtype in checks.FLOATS else jnp.float32
    static = spec, checks.dtype_option("dtype", dtype, checks.FLOATS)
    return boundary.call(_read_kv, static, pools_of(cache), check_layer(spec, layer), slots)


def _read_kv(
    static: tuple[CacheSpec, np.dtype], pools: Pools, layer: tuple[jax.Array, ...], slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    spec, dtype = static
    live = in_pool(spec, slots)
    k, v = read_tokens(spec, pools, layer, slots[:, None], live[:, None])
    for index in layer:
        is_lost = (live & ~within(index, 0, spec.num_layers or 0))[:, None, None]
        k, v = (jnp.where(is_lost, jnp.nan, x) for x in (k, v))
    return k.astype(dtype), v.astype(dtype)


def read_tokens(
    spec: CacheSpec, pools: Pools, layer: tuple[jax.Array, ...], slots: jax.Array, live: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Gathers float32 keys and values of `[..., Hkv, D]`, with zeros where not `live`.

    `slots` is `[..., Hkv]`, or `[..., 1]` if all heads read the same tokens.
    """
    flat = slots.reshape(-1, slots.shape[-1])

    def read(side: Side) -> jax.Array:
        stored = pool_of(pools, side).at[token_index(spec, side, layer, flat)].get(mode="clip")
        values = ds_mla.decode(stored) if spec.is_ds_mla else stored.astype(jnp.float32)
        if (scale := scale_of(pools, side)) is not None:
            index = scale_index(spec, scale, layer, flat)
            values *= scale.at[index].get(mode="clip")[..., None]
        shape = *slots.shape[:-1], spec.num_kv_heads, spec.channels(side)
        return jnp.where(live[..., None], values.reshape(shape), 0)

    k = read("k")
    return k, k[..., : spec.value_dim] if spec.is_latent else read("v")


def copy_slots(cache: AnyCache, src: ArrayLike, dst: ArrayLike) -> AnyCache:
    """Returns the cache with N tokens copied. Donate it under `jax.jit` to copy in place.

    The stored bytes move as they are, in every layer, with any per-token scales. All reads come
    before all writes, so the two lists may overlap.

    Args:
      cache: The cache, of either kind.
      src: `[N]` slots to read, such as those of `PageAllocator.fork`.
      dst: `[N]` slots to write. A pair is skipped if either slot is negative or past the pool.
        The others must differ from each other; `check_slots` tests that.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> cache = pa.LatentCache(jnp.arange(4.0).reshape(2, 2, 1))
    >>> pa.copy_slots(cache, [0, 1, -1], [1, 2, 3]).rows.ravel().tolist()
    [0.0, 0.0, 1.0, 3.0]
    """
    spec = describe(cache)
    src = checks.integers("src", src, ("N",))
    dst = checks.integers("dst", dst, src.shape, why="one for each of src")
    pools = pools_of(cache)
    scales = {x: scale_of(pools, x) for x in spec.sides if spec.per_token(scale_of(pools, x))}
    (k, v), scales = boundary.call(_copy_slots, spec, (pools.k, pools.v), scales, src, dst)
    if isinstance(cache, LatentCache):
        return dataclasses.replace(cache, rows=k, scale=scales.get("k", cache.scale))
    return dataclasses.replace(cache, k=k, v=v, **{f"{x}_scale": scales[x] for x in scales})


def _copy_slots(
    spec: CacheSpec, pools: Any, scales: dict[Side, jax.Array], src: jax.Array, dst: jax.Array
) -> Any:
    dst = jnp.where(in_pool(spec, src), dst, -1)

    def copy_layer(layer: tuple[jax.Array, ...], arrays: Any) -> Any:
        (k, v), scales = arrays
        k = _move(k, *(token_index(spec, "k", layer, x) for x in (src, dst)))
        if v is not None:
            v = _move(v, *(token_index(spec, "v", layer, x) for x in (src, dst)))
        elif not spec.is_latent:
            k = _move(k, *(token_index(spec, "v", layer, x) for x in (src, dst)))
        return (k, v), {
            side: _move(scale, *(scale_index(spec, scale, layer, x) for x in (src, dst)))
            for side, scale in scales.items()
        }

    if spec.num_layers is None:
        return copy_layer((), (pools, scales))
    # All layers at once would hold a gigabyte, to fork 512 rows of an 8B model.
    return lax.fori_loop(0, spec.num_layers, lambda i, x: copy_layer((i,), x), (pools, scales))


def _move(array: jax.Array, source: tuple[Any, ...], target: tuple[Any, ...]) -> jax.Array:
    values = array.at[source].get(mode="clip")
    return array.at[target].set(values, mode="drop", wrap_negative_indices=False)


def in_pool(spec: CacheSpec, slots: jax.Array) -> jax.Array:
    """Says which slots exist."""
    return within(slots // spec.page_size, 0, spec.num_pages)


def token_index(spec: CacheSpec, side: Side, layer: tuple[Any, ...], slots: jax.Array) -> Any:
    """Indexes `[N]` slots of a pool, or `[N, Hkv]`. They come out as `[N, Hkv, D]`."""
    return *layer, *spec.token_index(side, *_by_head(spec, slots))


def scale_index(spec: CacheSpec, scale: Any, layer: tuple[Any, ...], slots: jax.Array) -> Any:
    """Indexes their scales, which broadcast to `[N, Hkv]`."""
    heads = jnp.arange(spec.num_kv_heads)
    return spec.scale_index(scale, layer, heads, *_by_head(spec, slots))


def _by_head(spec: CacheSpec, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns pages and offsets that broadcast to `[N, Hkv]`."""
    return divmod(slots if slots.ndim == 2 else slots[:, None], spec.page_size)
