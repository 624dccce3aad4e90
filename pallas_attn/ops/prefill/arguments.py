"""The arguments that only prefill has: their checks, and the form in which they travel on."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.attention.call import Options
from pallas_attn.cache.paged import PagedKVCache
from pallas_attn.core import checks
from pallas_attn.core.backends import Backend
from pallas_attn.core.integers import MAX_TOKENS
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch


class Choices(NamedTuple):
    """What is static about a call, and the same in each of its shards."""

    chosen: Backend
    asked: Backend | None
    options: Options
    causal: bool  # As in `PrefillBatch`.


class Primals(NamedTuple):
    """The arrays of `prefill` that have gradients."""

    q: Any
    k: Any
    v: Any
    sinks: Any


class Fixed(NamedTuple):
    """Its other arrays."""

    lengths: Lengths
    mask: Any
    scale: Any


def describe_batch(choices: Choices, q: jax.Array, k: jax.Array, fixed: Fixed) -> PrefillBatch:
    """Returns what is static about a dense or packed batch."""
    size = len(q) if q.ndim == 4 else len(fixed.lengths.cu_q_lens) - 1
    return PrefillBatch(size, q.shape[-3], k.shape[-3], choices.causal, choices.options.window)


def keys_and_values(q: jax.Array, k: ArrayLike, v: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns `k` and `v`, if they fit `q`."""
    k = checks.floats("k", k, checks.KV_DTYPES)
    v = checks.floats("v", v, checks.KV_DTYPES)
    tokens = (len(q), "Skv") if q.ndim == 4 else ("M",)
    checks.shape("k", k, (*tokens, "Hkv", q.shape[-1]), why=f"to match q {list(q.shape)}")
    checks.shape("v", v, (*k.shape[:-1], "D"), why="to match k")
    checks.dtype("v, like k,", v.dtype, (k.dtype,))
    checks.value_dim("v", v, v.shape[-1])
    if not math.prod((*q.shape[-2:], k.shape[-2])) or q.shape[-2] % k.shape[-2]:
        raise ValueError(
            f"The number of heads in q must be a multiple of the {k.shape[-2]} in k, and no head "
            f"may be empty, got q {list(q.shape)} and v {list(v.shape)}. Tokens come before heads."
        )
    if (count := math.prod(k.shape[:-2])) > MAX_TOKENS:
        raise ValueError(f"k must have at most {MAX_TOKENS} tokens, got {count}. Split the batch.")
    return k, v


def as_one_page(k: jax.Array, v: jax.Array) -> PagedKVCache:
    """Returns contiguous keys as the cache that the back ends read. A page cannot be empty."""
    like: Any = one_page_like(k, v)
    if not k.size:
        return jax.tree.map(jnp.zeros_like, like)
    return PagedKVCache(k.reshape(like.k.shape), v.reshape(like.v.shape))


def one_page_like(k: jax.Array, v: jax.Array) -> PagedKVCache:
    """Returns that cache's shapes and dtypes."""
    tokens = max(math.prod(k.shape[:-2]), 1)
    pools: Any = (jax.ShapeDtypeStruct((1, tokens, *x.shape[-2:]), x.dtype) for x in (k, v))
    return PagedKVCache(*pools)


def dense(q: jax.Array, _: jax.Array, given: Lengths) -> Lengths:
    """Returns the lengths of a dense batch."""
    fix = "Pass q_lens and kv_lens, or pack q, k and v as [N, H, D]"
    _refuse(given, ("cu_q_lens", "cu_kv_lens"), f"packed batches, but q is dense. {fix}")
    return _integers(given, len(q), why="one for each row of q")


def packed(q: jax.Array, k: jax.Array, given: Lengths) -> Lengths:
    """Returns the lengths of a packed batch."""
    fix = "Pass cu_q_lens and cu_kv_lens, or give q, k and v a batch axis"
    _refuse(given, ("q_lens", "kv_lens", "kv_starts"), f"dense batches, but q is packed. {fix}")
    if given.cu_q_lens is None:
        raise ValueError(f"cu_q_lens is needed, since q {list(q.shape)} is packed. {fix}.")
    if given.cu_kv_lens is None and len(q) != len(k):
        raise ValueError(f"cu_kv_lens is needed, since q has {len(q)} tokens and k has {len(k)}.")
    offsets = checks.integers("cu_q_lens", given.cu_q_lens)
    checks.shape("cu_q_lens", offsets, ("B + 1",))
    if not len(offsets):
        raise ValueError("cu_q_lens must have at least one entry. It starts with 0.")
    return _integers(given, len(offsets), why="to match cu_q_lens")


def _refuse(given: Lengths, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(given, name) is not None:
            raise ValueError(f"{name} is for {reason}.")


def _integers(given: Lengths, size: int, why: str) -> Lengths:
    found = {n: checks.integers(n, x) for n, x in given._asdict().items() if x is not None}
    for name, array in found.items():
        checks.shape(name, array, (size,), why=why)
    return Lengths(**found)
