"""One description of a batch, whether it came dense, packed or paged."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn import masks


class Requests(NamedTuple):
    """int32 fields with one entry for each request, or scalars for one request.

    Queries are counted along q flattened to `[N, Hq, D]`. Every range lies within its array.
    """

    q_start: Any
    q_len: Any
    source: Any  # The request's row of the page table, or else the index of its key 0.
    kv_start: Any
    kv_len: Any  # Negative if the lengths did not fit the arrays, so that the result is NaN.


class Padding(NamedTuple):
    """The queries of no request. q is equal runs, and all but the first `live[i]` of run i."""

    live: Any
    value: Any  # A float32 scalar: 0, or NaN if the offsets could not be understood.


class Lengths(NamedTuple):
    """The caller's lengths and offsets. Each kind of batch has only some."""

    cu_q_lens: Any = None
    cu_kv_lens: Any = None
    q_lens: Any = None
    kv_lens: Any = None
    kv_starts: Any = None


@dataclasses.dataclass(frozen=True)
class Batch:
    """What is static about the requests.

    Attributes:
      size: The number of requests.
      max_q_len: The most queries that one can have.
      max_kv_len: The most keys that one can have.
      causal: Whether a query sees only the keys up to its own.
      window: The most keys that a query sees.
    """

    size: int
    max_q_len: int
    max_kv_len: int
    causal: bool
    window: int | None

    def describe(self, lengths: Lengths) -> tuple[Requests, Padding | None]:
        """Returns the requests, and the padding if there can be any."""
        index, zeros = jnp.arange(self.size), jnp.zeros(self.size, jnp.int32)
        if lengths.cu_q_lens is None:
            return self._describe_dense(lengths, index, zeros)
        valid = _in_order(lengths.cu_q_lens, self.max_q_len)
        if lengths.kv_lens is not None:
            source, kv_lens = index, self._checked(lengths.kv_lens)
        else:
            keys = lengths.cu_q_lens if lengths.cu_kv_lens is None else lengths.cu_kv_lens
            valid &= _in_order(keys, self.max_kv_len)
            source, kv_lens = keys[:-1], jnp.diff(keys)
        offsets = jnp.where(valid, lengths.cu_q_lens, 0)
        padding = Padding(offsets[-1:], jnp.where(valid, jnp.float32(0), jnp.nan))
        return Requests(offsets[:-1], jnp.diff(offsets), source, zeros, kv_lens), padding

    def _describe_dense(
        self, lengths: Lengths, index: jax.Array, zeros: jax.Array
    ) -> tuple[Requests, Padding | None]:
        q_lens, kv_lens, kv_starts = (
            zeros + default if given is None else jnp.maximum(given, 0)
            for given, default in zip(lengths[2:], (self.max_q_len, self.max_kv_len, 0), strict=True)
        )
        kv_lens = jnp.where(q_lens > self.max_q_len, -1, self._checked(kv_lens))
        q_lens, kv_starts = jnp.minimum(q_lens, self.max_q_len), jnp.minimum(kv_starts, 2**30)
        starts, sources = index * self.max_q_len, index * self.max_kv_len
        padding = None if lengths.q_lens is None else Padding(q_lens, jnp.float32(0))
        return Requests(starts, q_lens, sources, kv_starts, kv_lens), padding

    def _checked(self, kv_lens: jax.Array) -> jax.Array:
        return jnp.where(kv_lens > self.max_kv_len, -1, jnp.maximum(kv_lens, 0))

    def visible(self, request: Requests, token: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the range of keys that a request's query number `token` sees."""
        # With no causal mask, every query sees what the last one does.
        token = token if self.causal else token * 0 + (request.q_len - 1)
        start, stop = masks.visible_keys(request.kv_len, request.q_len, token, self.window)
        return jnp.maximum(start, request.kv_start), stop


def _in_order(offsets: jax.Array, end: int) -> jax.Array:
    """Says whether offsets start at 0, never fall, and stay within `end`."""
    return (offsets[0] == 0) & (offsets[:-1] <= offsets[1:]).all() & (offsets[-1] <= end)
