"""An append as the back ends receive it."""

import dataclasses
from typing import Any, NamedTuple

from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.pools import Pools, scale_of
from pallas_attn.core.backends import Target


@dataclasses.dataclass(frozen=True)
class AppendOptions:
    """The static part of a call."""

    spec: CacheSpec
    target: Target


class AppendOperands(NamedTuple):
    """The arrays that a call only reads. Inside a kernel they are references."""

    tokens: dict[Side, Any]  # [N, Hkv, D]. A latent's are "k", and [N, W].
    slots: Any  # [N]
    layer: tuple[Any, ...]  # Empty, or one scalar.
    divisors: dict[Side, Any]  # The per-tensor and per-head scales.


class Written(NamedTuple):
    """The arrays that a call updates."""

    pools: dict[Side, Any]
    scales: dict[Side, Any]  # The per-token ones.

    def home(self, side: Side) -> Side:
        """Returns the name of the pool that holds `side`."""
        return side if side in self.pools else "k"


def sort_arrays(spec: CacheSpec, cache: Pools) -> tuple[Written, dict[Side, Any]]:
    """Returns the arrays of a cache that an append updates, and the scales that it only reads."""
    pools: dict[Side, Any] = {"k": cache.k} if cache.v is None else {"k": cache.k, "v": cache.v}
    written = Written(pools, {})
    divisors: dict[Side, Any] = {}
    for side in spec.sides:
        if (scale := scale_of(cache, side)) is not None:
            (written.scales if spec.per_token(scale) else divisors)[side] = scale
    return written, divisors


def too_many_rows(options: AppendOptions, operands: AppendOperands) -> str | None:
    """Says why no kernel can number the (token, head) rows of a call, or returns None."""
    rows = len(operands.slots) * options.spec.num_kv_heads
    return f"it needs under 2^30 rows of new keys, not {rows}" if rows >= 2**30 else None
