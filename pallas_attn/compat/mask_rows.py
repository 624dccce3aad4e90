"""Any boolean mask: its rows as ranges of keys, and attention in XLA for those that are not."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.integers import cdiv
from pallas_attn.parts.xla import einsum

# Of a mask or of scores. One that broadcasts would take quadratic memory if it were read whole.
_ELEMENTS_AT_ONCE = 2**25


class MaskRows(NamedTuple):
    """A mask that broadcasts to `[*batch, H, Sq, Skv]`, which is read a few rows at a time."""

    mask: jax.Array
    batch: tuple[int, ...]
    kv_len: int
    is_causal: bool

    def of(self, token: jax.Array) -> jax.Array:
        """Returns the keys that a query sees, as `[B or 1, H or 1, Skv]`."""
        *outer, heads, rows, _ = self.mask.shape
        batch = self.batch if math.prod(outer) > 1 else outer
        seen = jnp.broadcast_to(self.mask[..., token % rows, :], (*batch, heads, self.kv_len))
        if self.is_causal:
            seen &= jnp.arange(self.kv_len) <= token
        return seen.reshape(-1, heads, self.kv_len)

    def ranges(self, q_len: int) -> tuple[jax.Array, ...]:
        """Returns each query's first and last keys, and whether all its heads see all between."""
        keys = jnp.arange(self.kv_len)

        def read(token: jax.Array) -> tuple[jax.Array, ...]:
            seen = self.of(token)
            start = jnp.where(seen, keys, self.kv_len).min(axis=(1, 2))
            stop = jnp.where(seen, keys + 1, 0).max(axis=(1, 2))
            return start, stop, seen.sum(axis=(1, 2)) >= (stop - start) * seen.shape[1]

        at_once = max(_ELEMENTS_AT_ONCE // jax.eval_shape(self.of, 0).size, 1)
        return tuple(x.T for x in lax.map(read, jnp.arange(q_len), batch_size=at_once))


class OtherRows(NamedTuple):
    """The tokens from the first that is `wanted` to the last. Mostly none is."""

    rows: MaskRows
    wanted: jax.Array

    def attend(self, out: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """Returns `out` with their results."""

        def add(tokens: jax.Array, out: jax.Array) -> jax.Array:
            found = self._attend(tokens, _take(q, tokens), k, v)
            return _put(out, tokens, found)

        return self._for_each_block(q, add, out)

    def pull_back(self, d_out: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        """Returns `d_out` with zeros for them, and their share of the gradients in float32."""

        def add(tokens: jax.Array, carry: Any) -> Any:
            d_out, (dq, dk, dv) = carry
            primals = (x.astype(jnp.float32) for x in (_take(q, tokens), k, v))
            found, pull_back = jax.vjp(functools.partial(self._attend, tokens), *primals)
            of_q, of_k, of_v = pull_back(_take(d_out, tokens).astype(jnp.float32))
            dq = _put(dq, tokens, _take(dq, tokens) + of_q)
            return _put(d_out, tokens, jnp.zeros_like(found)), (dq, dk + of_k, dv + of_v)

        zeros = tuple(jnp.zeros(x.shape, jnp.float32) for x in (q, k, v))
        return self._for_each_block(q, add, (d_out, zeros))

    def _for_each_block(self, q: jax.Array, visit: Callable[..., Any], carry: Any) -> Any:
        """The last block may overlap the one before."""
        size, q_len, heads, _ = q.shape
        at_once = min(max(_ELEMENTS_AT_ONCE // (size * heads * self.rows.kv_len), 1), q_len)
        tokens = jnp.arange(q_len)
        start = jnp.where(self.wanted, tokens, q_len).min()
        stop = jnp.where(self.wanted, tokens + 1, start).max()

        def step(block: jax.Array, carry: Any) -> Any:
            first = jnp.minimum(start + block * at_once, q_len - at_once)
            return visit(first + jnp.arange(at_once), carry)

        return lax.fori_loop(0, cdiv(jnp.maximum(stop - start, 0), at_once), step, carry)

    def _attend(self, tokens: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """What empty rows and unseen keys hold reaches no result, and no gradient."""
        size, count, heads, head_dim = q.shape
        grouped = size, count, k.shape[2], -1
        seen = jax.vmap(self.rows.of, out_axes=1)(tokens)
        seen = jnp.broadcast_to(seen, (size, count, heads, self.rows.kv_len))
        seen = seen.reshape(*grouped, self.rows.kv_len)
        sees_any = seen.any(axis=-1, keepdims=True)
        is_seen = seen.any(axis=(1, 3)).swapaxes(1, 2)[..., None]

        q = jnp.where(sees_any, q.reshape(*grouped, head_dim), 0)
        k, v = (jnp.where(is_seen, x, 0) for x in (k, v))
        scores = einsum("bthgd,bshd->bthgs", q, k) * head_dim**-0.5
        weights = jax.nn.softmax(scores, where=seen | ~sees_any)
        out = jnp.where(sees_any, einsum("bthgs,bshd->bthgd", weights, v), 0)
        return out.reshape(size, count, heads, -1)


def _take(x: jax.Array, tokens: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, tokens[0], len(tokens), axis=1)


def _put(x: jax.Array, tokens: jax.Array, rows: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(x, rows.astype(x.dtype), tokens[0], axis=1)
