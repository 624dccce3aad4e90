"""A case of sparse decode, and the implementations that are timed on it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from bench import attention, flashinfer, floors
from bench.case import Contender, count
from bench.data import normal


class Inputs(NamedTuple):
    """The arguments of `sparse_decode`."""

    q: jax.Array
    cache: Any
    page_table: jax.Array
    indices: jax.Array
    request_ids: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sparse(attention.Attention):
    """`size` requests of so many `keys`, which each select distinct ones in random order."""

    page_size: int
    size: int
    selected: int
    keys: int

    workload = "sparse decode"

    @property
    def work(self) -> str:
        """Such as "4 requests reading 2051 of 8192 keys"."""
        return f"{count(self.size, 'request')} reading {self.selected} of {self.keys} keys"

    @property
    def live_bytes(self) -> int:
        """The bytes of keys, values and scales that attention must read."""
        return self.size * self.selected * self.token_bytes

    def inputs(self) -> Inputs:
        """The pool holds the requests' pages and no others."""
        rng = np.random.default_rng(0)
        pages = np.full(self.size, -(-self.keys // self.page_size))
        indices = np.stack([rng.permutation(self.keys)[: self.selected] for _ in pages])
        return Inputs(
            normal(0, (self.size, self.heads[0], self.head_dim), self.dtype),
            self.random_cache(int(pages.sum()), self.page_size),
            attention.shuffled_table(pages),
            jnp.int32(indices),
            jnp.int32(rng.permutation(self.size)),
        )

    def reference(self, inputs: Inputs) -> jax.Array:
        """The XLA back end."""
        return _ours(inputs._replace(q=inputs.q.astype(jnp.float32)), backend="xla")

    def contenders(self) -> dict[str, Contender | str]:
        """Each back end, FlashInfer, a plain gather and a plain read."""
        return {
            **attention.ours(_ours),
            "FlashInfer": flashinfer.contender(_for_flashinfer),
            "XLA gather": Contender(_xla_gather, role="peer", is_slow=True),
            "read": floors.read(self.live_bytes),
        }


def _ours(inputs: Inputs, **options: Any) -> jax.Array:
    return pa.sparse_decode(*inputs, **options)


def _places(inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    """Returns each selected token's page and offset. It takes every index to be valid."""
    columns, offsets = divmod(inputs.indices, inputs.cache.page_size)
    return inputs.page_table[inputs.request_ids[:, None], columns], offsets


def _slots(inputs: Inputs) -> jax.Array:
    pages, offsets = _places(inputs)
    return pages * inputs.cache.page_size + offsets


def _for_flashinfer(inputs: Inputs) -> flashinfer.Arrays:
    """Makes each token a page, and each selection a row of the page table."""
    lens = jnp.full(len(inputs.q), inputs.indices.shape[1])
    arrays = flashinfer.convert(inputs.q, inputs.cache, _slots(inputs), lens, 1)
    kv, scales = jax.tree.map(
        lambda x: x.swapaxes(1, 2).reshape(-1, 2, 1, *x.shape[3:]), (arrays.kv, arrays.scales)
    )
    return arrays._replace(kv=kv, scales=scales)


def _xla_gather(inputs: Inputs) -> jax.Array:
    (q, cache, *_), (pages, offsets) = inputs, _places(inputs)
    k, v = cache.k[pages, offsets], cache.v[pages, offsets]
    grouped = q.reshape(len(q), k.shape[2], -1, q.shape[2])
    scores = jnp.einsum("rhgd,rshd->rhgs", grouped, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores * q.shape[2] ** -0.5)
    return jnp.einsum("rhgs,rshd->rhgd", weights.astype(q.dtype), v).reshape(q.shape)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SparseLatent(Sparse):
    """The same on a latent cache. With `is_chunk`, all rows belong to one request."""

    is_chunk: bool = False
    latent: bool = True

    workload = "sparse latent attention"

    @property
    def work(self) -> str:
        """Such as "a chunk of 4096 reading 2048 of 32768 keys"."""
        rows = f"a chunk of {self.size}" if self.is_chunk else count(self.size, "request")
        return f"{rows} reading {self.selected} of {self.keys} keys"

    @property
    def live_bytes(self) -> int:
        """The rows of a chunk read the same keys, and so their queries count most."""
        if not self.is_chunk:
            return super().live_bytes
        return self.keys * self.token_bytes + self.size * self.heads[0] * self.head_dim * 2

    @property
    def flops(self) -> int | None:
        """Memory binds up to 64 heads."""
        per_key = 2 * self.heads[0] * (self.head_dim + self.value_size)
        return self.size * self.selected * per_key if self.heads[0] > 64 else None

    def inputs(self) -> Inputs:
        """The pool holds the requests' pages and no others."""
        pages = np.full(1 if self.is_chunk else self.size, -(-self.keys // self.page_size))
        orders = jnp.argsort(normal(4, (self.size, self.keys), jnp.float32))
        return Inputs(
            normal(0, (self.size, self.heads[0], self.head_dim), self.dtype),
            self.random_cache(int(pages.sum()), self.page_size),
            attention.shuffled_table(pages),
            orders[:, : self.selected],
            jnp.arange(self.size) % len(pages),
        )

    def reference(self, inputs: Inputs) -> jax.Array:
        """The XLA back end."""
        inputs = inputs._replace(q=inputs.q.astype(jnp.float32))
        return _ours(inputs, backend="xla", **self.options)

    def contenders(self) -> dict[str, Contender | str]:
        """Each back end, FlashInfer, and a plain read or matmul."""
        peer = flashinfer.latent_contender(self, _as_pages_of_one)
        if self.ds_mla:
            peer = flashinfer.sparse_latent_contender(self, _with_slots)
        floor = {"read": floors.read(self.live_bytes)}
        if self.flops:
            floor = {"matmul": floors.matmul(self.flops)}
        ours = attention.ours(functools.partial(_ours, **self.options))
        return {**ours, "FlashInfer": peer, **floor}


def _with_slots(inputs: Inputs) -> tuple[jax.Array, ...]:
    lens = jnp.full(len(inputs.q), inputs.page_table.shape[1] * inputs.cache.page_size)
    return inputs.q[:, None], inputs.cache.rows, _slots(inputs)[:, None], lens


def _as_pages_of_one(inputs: Inputs) -> flashinfer.Arrays:
    cache = pa.LatentCache(inputs.cache.rows.reshape(-1, 1, inputs.cache.width))
    lens = jnp.full(len(inputs.q), inputs.indices.shape[1])
    return flashinfer.convert_latent(inputs.q, cache, _slots(inputs), lens, 1)
