"""A checked `paged_decode` call, as the back ends receive it, and the results between kernels."""

import dataclasses
from typing import Any, NamedTuple

from pallas_attn.backends import Target
from pallas_attn.cache import PagedKVCache
from pallas_attn.layouts import CacheSpec
from pallas_attn.softmax import State


@dataclasses.dataclass(frozen=True)
class Options:
    """The static part of a call."""

    spec: CacheSpec
    target: Target
    window: int | None
    scale: float
    soft_cap: float | None
    return_lse: bool
    split_size: int | None


class Operands(NamedTuple):
    """The arrays of a call. Inside a kernel they are references to global memory."""

    q: Any  # [B, T, Hq, D]
    cache: PagedKVCache
    page_table: Any  # [B, max_pages]
    layer: tuple[Any, ...]  # Empty, or one scalar.
    scale: Any  # None, or a scalar that multiplies `Options.scale`.
    sinks: Any  # None or [Hq]


class Results(NamedTuple):
    """What the attention kernel writes. A request's rows are its T * Hq (token, head) pairs."""

    out: Any  # [B, rows, D]
    lse: Any  # [B, rows], or None
    partials: State | None  # [slots, rows, D] and twice [slots, rows]
