"""A selection as the back ends receive it, and the rules that they share."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_attn.attention import call
from pallas_attn.attention.call import Operands
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core.backends import Target
from pallas_attn.core.checks import INT32_MAX
from pallas_attn.core.integers import within

NAN_RANK = -INT32_MAX  # It comes before every number's,
NO_RANK = INT32_MAX  # and that of no token after.


@dataclasses.dataclass(frozen=True)
class SelectOptions:
    """The static part of a call.

    Attributes:
      capacity: The tokens that a row of the page table spans.
    """

    spec: CacheSpec
    target: Target
    top_k: int
    capacity: int


class SelectOperands(NamedTuple):
    """The arrays of a call. Inside a kernel they are references to global memory."""

    indexer: Operands  # The queries [R, H, W], and the cache of keys with its table and layer.
    weights: Any  # [R, H], or None for ones.
    counts: Any  # [R]
    request_ids: Any  # [R], or None for each row's own number.


def candidates(
    options: SelectOptions, counts: jax.Array, requests: jax.Array, num_requests: int, layer: Any
) -> jax.Array:
    """Returns how many tokens each row ranks: none if its request or the layer does not exist."""
    most: Any = options.capacity
    for index in layer:
        most = jnp.where(within(index, 0, options.spec.num_layers or 0), most, 0)
    return jnp.where(within(requests, 0, num_requests), jnp.clip(counts, 0, most), 0)


def ranks(scores: jax.Array) -> jax.Array:
    """Returns an int32 that falls as a float32 score rises. The two zeros have the same."""
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    numbers = jnp.where(bits < 0, bits & INT32_MAX, -bits)
    return jnp.where(scores == scores, numbers, NAN_RANK)


def widened_dtype(spec: CacheSpec, q_dtype: np.dtype) -> np.dtype:
    """Returns a 16-bit dtype for FP8 queries, which suits the keys. Any other stays as it is."""
    if q_dtype.itemsize > 1:
        return q_dtype
    return spec.dtype if spec.dtype.itemsize == 2 else jnp.dtype(jnp.float16)


def operand_dtype(spec: CacheSpec, q_dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which a kernel multiplies.

    It is never FP8, whose matmuls keep only about 14 bits of a sum on Hopper.
    """
    return call.operand_dtype(spec, widened_dtype(spec, q_dtype))
