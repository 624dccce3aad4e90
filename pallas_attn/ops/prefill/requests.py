"""One description of a batch, whether it came dense, packed or paged.

The same code runs on arrays in XLA, and on register arrays in the planning kernel.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.attention import masks
from pallas_attn.attention.masks import Mask
from pallas_attn.core.integers import MAX_TOKENS, offsets_in_order


class Lengths(NamedTuple):
    """The caller's lengths and offsets. Each kind of batch has only some."""

    cu_q_lens: Any = None
    cu_kv_lens: Any = None
    q_lens: Any = None
    kv_lens: Any = None
    kv_starts: Any = None


class Requests(NamedTuple):
    """int32 fields with one entry for each request, or scalars for one request.

    Queries are counted along q flattened to `[N, Hq, D]`. Every range lies within its array.
    """

    q_start: Any
    q_len: Any
    source: Any  # The request's row of the page table, or else the index of its key 0.
    kv_start: Any
    kv_len: Any  # Negative if the lengths did not fit the arrays, so that the result is NaN.

    def take(self, index: Any) -> "Requests":
        """Returns one of the requests, or an array of them."""
        return Requests(*(field[index] for field in self))


@dataclasses.dataclass(frozen=True)
class PrefillBatch:
    """What is static about the requests.

    Attributes:
      size: The number of requests.
      max_q_len: The most queries that one can have.
      max_kv_len: The most keys that one can have.
      causal: Whether a query sees only the keys up to its own. With `key_ranges` it is true, and
        serves only to estimate the work.
      window: The most keys that a query sees up to its own, and unless `causal`, from it on.
      skips_left_padding: Whether a request's key 0 is its first live one, where tiles then start.
    """

    size: int
    max_q_len: int
    max_kv_len: int
    causal: bool
    window: int | None
    skips_left_padding: bool = False

    @property
    def width(self) -> int | None:
        """The most keys that a query sees, if a window limits them."""
        return self.window if self.causal or self.window is None else 2 * self.window - 1

    def describe(
        self,
        lengths: Lengths,
        index: jax.Array,
        take: Callable[[Any, jax.Array], jax.Array] = lambda array, index: array[index],
    ) -> tuple[Requests, Any]:
        """Returns the requests, which `index` lists, and whether their offsets are in order.

        If they are not, no request has a query.
        """

        def length(given: Any, default: int) -> jax.Array:
            return index * 0 + default if given is None else jnp.maximum(take(given, index), 0)

        def ranges(offsets: Any, end: int) -> tuple[jax.Array, jax.Array, jax.Array]:
            start = take(offsets, index)
            stop = take(offsets, index + 1)
            return start, stop - start, offsets_in_order(start, stop, index, end)

        kv_start = jnp.minimum(length(lengths.kv_starts, 0), MAX_TOKENS)
        q_len = length(lengths.q_lens, self.max_q_len)
        kv_len = length(lengths.kv_lens, self.max_kv_len)
        kv_len = jnp.where((q_len <= self.max_q_len) & (kv_len <= self.max_kv_len), kv_len, -1)
        if lengths.cu_q_lens is None:
            q_start = index * self.max_q_len
            source = index * self.max_kv_len
            if self.skips_left_padding:
                padding = jnp.minimum(kv_start, jnp.maximum(kv_len, 0))
                source, kv_start, kv_len = source + padding, index * 0, kv_len - padding
            return Requests(
                q_start, jnp.minimum(q_len, self.max_q_len), source, kv_start, kv_len
            ), True

        q_start, q_len, in_order = ranges(lengths.cu_q_lens, self.max_q_len)
        source = index
        if lengths.kv_lens is None:
            offsets = lengths.cu_q_lens if lengths.cu_kv_lens is None else lengths.cu_kv_lens
            source, kv_len, keys_in_order = ranges(offsets, self.max_kv_len)
            in_order &= keys_in_order
        return Requests(q_start, jnp.where(in_order, q_len, 0), source, kv_start, kv_len), in_order

    def visible(self, request: Requests, token: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the range of keys that a request's query number `token` sees."""
        if self.causal or self.window is None:
            # With no mask at all, every query sees what the last one does.
            token = token if self.causal else token * 0 + (request.q_len - 1)
            start, stop = masks.visible_keys(request.kv_len, request.q_len, token, self.window)
        else:
            start, stop = masks.both_sides(request.kv_len, request.q_len, token, self.window)
        return jnp.maximum(start, request.kv_start), stop

    def mask(self, request: Requests, token: jax.Array, key_ranges: Mask | None) -> Mask:
        """Returns the same in XLA, from any `key_ranges` of the whole batch."""
        if key_ranges is None:
            return Mask(*self.visible(request, token))
        own = jax.tree.map(lambda x: x[request.q_start + token], key_ranges)
        return own.clip(request.kv_start, request.kv_len)


def rows_per_kv_head(q: jax.Array, num_kv_heads: int) -> int:
    """Returns the rows of `q [N, Hq, D]` that share a KV head, over all requests."""
    num_tokens, num_q_heads, _ = q.shape
    return num_tokens * num_q_heads // num_kv_heads


def too_many_rows(q: jax.Array) -> str | None:
    """Says why no kernel can number the (token, head) rows of `q`, or returns None."""
    rows = q.size // q.shape[-1]
    return f"q has {rows} rows, too many for its 32-bit schedule" if rows > MAX_TOKENS else None
