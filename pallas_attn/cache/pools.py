"""Either kind of cache, as the operations take it: a spec, and pools of keys and values."""

from typing import Any, NamedTuple

import jax

from pallas_attn.cache.latent import LatentCache, describe_latent
from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.paged import PagedKVCache, describe_paged
from pallas_attn.core import checks

Cache = PagedKVCache | LatentCache

_described: dict[Any, CacheSpec] = {}  # Checking again would take an eager call 50 us.


class Pools(NamedTuple):
    """A cache's arrays. Inside a kernel they are references to global memory."""

    k: Any
    v: Any  # None if the values lie in `k` too.
    k_scale: Any = None
    v_scale: Any = None


def describe(cache: Cache) -> CacheSpec:
    """Checks that a cache's arrays agree, and returns what is static about it."""
    arrays, tree = jax.tree.flatten(cache)
    form = tree, *((getattr(x, "shape", None), getattr(x, "dtype", None)) for x in arrays)
    if form not in _described:
        _described[form] = _check(cache)
    return _described[form]


def _check(cache: Cache) -> CacheSpec:
    if isinstance(cache, PagedKVCache):
        return describe_paged(cache)
    if isinstance(cache, LatentCache):
        return describe_latent(cache)
    raise ValueError(
        f"cache must be a PagedKVCache or a LatentCache, got {type(cache).__name__}. "
        "Wrap the pools: PagedKVCache(k, v, layout=...), or LatentCache(rows, value_dim)."
    )


def pools_of(cache: Cache) -> Pools:
    """Returns a cache's arrays. A latent's scale applies to it as a key, and as a value."""
    if isinstance(cache, LatentCache):
        return Pools(cache.rows, None, cache.scale, cache.scale)
    return Pools(cache.k, cache.v, cache.k_scale, cache.v_scale)


def pool_of(pools: Pools, side: Side) -> Any:
    """Returns the array that holds `side`."""
    return pools.k if side == "k" or pools.v is None else pools.v


def scale_of(pools: Pools, side: Side) -> Any:
    """Returns the scale of `side`, or None."""
    return pools.k_scale if side == "k" else pools.v_scale


def check_layer(spec: CacheSpec, layer: Any) -> tuple[jax.Array, ...]:
    """Returns the index that selects `layer`: empty, or one int32 scalar."""
    if spec.is_latent and spec.num_layers and spec.page_size == 1 and layer is None:
        raise ValueError(
            f"layer is needed: cache.rows has four axes, and so {spec.num_layers} layers. Pass "
            "layer=. If it is [pages, page_size, 1, W], pass rows.squeeze(2) in its place."
        )
    return checks.layer(layer, spec.num_layers, "the cache", "build the cache with num_layers=")
