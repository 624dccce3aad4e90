"""`append_kv` and `append_latent`: they check a call and hand it to a back end."""

import dataclasses

import jax
from jax.typing import ArrayLike

from pallas_attn.cache.latent import LatentCache
from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.paged import PagedKVCache
from pallas_attn.cache.pools import Cache, check_layer, describe, pools_of
from pallas_attn.core import backends, boundary, checks
from pallas_attn.core.backends import Backend
from pallas_attn.ops.append import mosaic_config, triton_config, xla
from pallas_attn.ops.append.call import AppendOperands, AppendOptions, Written, sort_arrays

_RULES: backends.Rules = {"mosaic": mosaic_config, "triton": triton_config}
_TRAIN_WITH = "keys and values in no cache"


def append_kv(
    cache: PagedKVCache,
    k: ArrayLike,
    v: ArrayLike,
    slots: ArrayLike,
    *,
    layer: ArrayLike | None = None,
    backend: Backend | None = None,
) -> PagedKVCache:
    """Returns the cache with N tokens written. Donate it under `jax.jit` to write in place.

    A quantised cache divides by its scales, rounds and saturates. Per-token scales are computed
    here, so that each token's largest channel becomes the dtype's largest: 448, 57344 or 127.
    int8 stores NaN as 0, though a per-token scale keeps it.

    Args:
      cache: The cache to write to.
      k: `[N, Hkv, D]`, bfloat16, float16 or float32.
      v: `[N, Hkv, D]`, likewise.
      slots: `[N]`, from `token_slots`. A slot that is negative or past the pool is skipped.
        The others must differ from each other; `check_slots` tests that.
      layer: The layer to write to, if the cache has a layer axis. It may be traced, and
        then a layer out of range writes nothing.
      backend: "mosaic", "triton", "xla", or None for the fastest that can serve the call. All
        store the same bytes.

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
    pools, scales = _append("append_kv", spec, cache, tokens, slots, layer, backend)
    fields = pools | {f"{side}_scale": scale for side, scale in scales.items()}
    return dataclasses.replace(cache, **fields)


def append_latent(
    cache: LatentCache,
    rows: ArrayLike,
    slots: ArrayLike,
    *,
    layer: ArrayLike | None = None,
    backend: Backend | None = None,
) -> LatentCache:
    """Returns the cache with N tokens written. Donate it under `jax.jit` to write in place.

    A quantised cache is written as by `append_kv`. A per-token scale serves the whole row. In
    "fp8_ds_mla", each 128 channels of the latent get the scale that vLLM gives them: the least
    power of two, from 2^-13 on, that brings them within 448.

    Args:
      cache: The cache to write to.
      rows: `[N, W]`, bfloat16, float16 or float32: each token's latent after its norm, and then
        its rotary key.
      slots: As in `append_kv`, like `layer` and `backend`.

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
    pools, scales = _append("append_latent", spec, cache, {"k": rows}, slots, layer, backend)
    return dataclasses.replace(cache, rows=pools["k"], scale=scales.get("k", cache.scale))


def _append(
    name: str,
    spec: CacheSpec,
    cache: Cache,
    tokens: dict[Side, jax.Array],
    slots: jax.Array,
    layer: ArrayLike | None,
    backend: Backend | None,
) -> Written:
    options = AppendOptions(spec, backends.current_target())
    written, divisors = sort_arrays(spec, pools_of(cache))
    operands = AppendOperands(tokens, slots, check_layer(spec, layer), divisors)
    # XLA's scatter takes only a few launches more, which is not worth a warning.
    reasons = backends.ask(_RULES, options, operands)
    chosen = backends.choose(name, backend, options.target, reasons, warn=False)
    if chosen == "xla" or not len(slots):
        return boundary.call(xla.append, options, operands, written, train_with=_TRAIN_WITH)
    config = backends.configure(backend, _RULES[chosen].choose(options, operands))
    kernel = backends.load(chosen, beside=__name__).append
    portable = (xla.append, options) if backend is None else None
    return boundary.call(
        kernel, (options, config), operands, written, train_with=_TRAIN_WITH, portable=portable
    )
