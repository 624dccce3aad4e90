"""Cases of what surrounds attention: appending tokens, and a whole layer of a decode step."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_attn as pa
from bench import attention, floors
from bench.case import Contender, count, each_backend
from bench.data import normal
from bench.decode import Decode


class _Tokens(NamedTuple):
    k: jax.Array
    v: jax.Array
    slots: jax.Array


def _draw_tokens(case: attention.Attention, slots: jax.Array) -> _Tokens:
    shape = len(slots), case.heads[1], case.head_dim
    return _Tokens(normal(5, shape, case.dtype), normal(6, shape, case.dtype), slots)


def _in_float32(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Append(attention.Attention):
    """A case of `append_kv`: one prompt, on shuffled pages."""

    page_size: int
    tokens: int
    workload = "append"

    @property
    def work(self) -> str:
        """Such as "8192 tokens"."""
        return count(self.tokens, "token")

    @property
    def live_bytes(self) -> int:
        """The new keys and values."""
        return 2 * self.tokens * self.heads[1] * self.head_dim * jnp.dtype(self.dtype).itemsize

    def inputs(self) -> tuple[Any, _Tokens]:
        """The prompt fills the pool."""
        num_pages = self.tokens // self.page_size
        table = attention.shuffled_table(np.array([num_pages]))
        positions = jnp.arange(self.tokens)
        slots = pa.token_slots(table, 0 * positions, positions, page_size=self.page_size)
        return self.random_cache(num_pages, self.page_size), _draw_tokens(self, slots)

    def reference(self, inputs: Any) -> Any:
        """The XLA back end."""
        return _in_float32(_append(*inputs, backend="xla"))

    def contenders(self) -> dict[str, Contender | str]:
        """Each back end, and a plain copy of the tokens into the cache's dtype."""

        def ours(backend: Any) -> Contender:
            return Contender(functools.partial(_append, backend=backend), in_place=True)

        def copy(inputs: Any) -> Any:
            cache, (k, v, _) = inputs
            return (-k).astype(cache.dtype), (-v).astype(cache.dtype)

        return {**each_backend(ours), "copy": Contender(copy, role="floor")}


def _append(cache: Any, tokens: _Tokens, *, backend: Any) -> Any:
    return None, pa.append_kv(cache, *tokens, backend=backend)


class _Step(NamedTuple):
    """What a step works out once for all its layers, and one layer's projections."""

    q: jax.Array
    new: _Tokens
    cos: jax.Array
    sin: jax.Array
    page_table: jax.Array
    plan: pa.DecodePlan


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionLayer(Decode):
    """Rotation in plain JAX, `append_kv` and `paged_decode`, with a plan that was made before."""

    workload = "attention layer"

    def inputs(self) -> Any:
        """Each request's last key is the new one."""
        q, cache, table, lens = super().inputs()
        slots = pa.token_slots(table, jnp.arange(len(lens)), lens - 1, page_size=self.page_size)
        angles = normal(7, (len(lens), 1, self.head_dim // 2), jnp.float32)
        plan = pa.plan_decode(lens, cache, num_q_heads=self.heads[0])
        new = _draw_tokens(self, slots)
        return cache, _Step(q[:, 0], new, jnp.cos(angles), jnp.sin(angles), table, plan)

    def reference(self, inputs: Any) -> Any:
        """The XLA back end."""
        return _in_float32(_layer(*inputs, backend="xla", append_backend="xla"))

    def contenders(self) -> dict[str, Contender | str]:
        """Ours in several forms, and a plain read of the cache."""

        def ours(backend: Any, append_backend: Any, **order: Any) -> Contender:
            run = functools.partial(_layer, backend=backend, append_backend=append_backend, **order)
            return Contender(run, in_place=True)

        return {
            "ours": ours(None, None),
            "any order": ours(None, None, q_first=False),
            "backend=triton": ours("triton", "triton"),
            "append in XLA": ours(None, "xla"),
            "read": floors.read(self.live_bytes),
        }


def _layer(
    cache: Any, step: _Step, *, backend: Any, append_backend: Any, q_first: bool = True
) -> Any:
    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        turned = [a * step.cos - b * step.sin, b * step.cos + a * step.sin]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)

    k, v, slots = step.new
    q, k = rotate(step.q), rotate(k)
    if q_first:
        q, k = lax.optimization_barrier((q, k))
    cache = pa.append_kv(cache, k, v, slots, backend=append_backend)
    out = pa.paged_decode(q, cache, step.page_table, step.plan, backend=backend)
    return out, cache
