"""A case of `select_tokens`, and the implementations that are timed on it."""

import dataclasses
import functools
import importlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_attn as pa
from bench import attention, floors, pytorch
from bench.case import Contender, count
from bench.data import normal

TOP_K_ALONE = "FlashInfer's top-k alone"


class Inputs(NamedTuple):
    """The arguments of `select_tokens`."""

    q: jax.Array
    cache: pa.LatentCache
    page_table: jax.Array
    counts: jax.Array
    request_ids: jax.Array | None
    weights: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selecting(attention.Attention):
    """`size` rows, which each keep the best `top_k` of their request's `keys`.

    Attributes:
      is_chunk: Whether the rows are one request's last tokens, and not a request each.
      capacity: The tokens that the page table spans, if more than the keys.
    """

    page_size: int
    size: int
    keys: int
    top_k: int
    is_chunk: bool = False
    capacity: int = 0
    latent: bool = True
    columns: tuple[str, ...] = ("ours", TOP_K_ALONE, "read", "matmul")

    workload = "selecting"

    @property
    def work(self) -> str:
        """Such as "16 requests keeping 2048 of 32768 keys"."""
        rows = f"a chunk of {self.size}" if self.is_chunk else count(self.size, "request")
        table = f" in a table of {self.capacity}" if self.capacity else ""
        return f"{rows} keeping {self.top_k} of {self.keys} keys{table}"

    @property
    def shape(self) -> str:
        """Such as "64 heads of 128"."""
        return f"{self.heads[0]} heads of {self.head_dim}"

    @property
    def live_bytes(self) -> int:
        """The bytes of the keys and their scales, and of a chunk's queries."""
        queries = self.size * self.heads[0] * self.is_chunk
        return (self._num_requests * self.keys + queries) * self.token_bytes

    @property
    def flops(self) -> int | None:
        """Only a chunk is bound by them."""
        pairs = int(self._counts.sum())
        return 2 * pairs * self.heads[0] * self.head_dim if self.is_chunk else None

    @property
    def _num_requests(self) -> int:
        return 1 if self.is_chunk else self.size

    @property
    def _counts(self) -> np.ndarray:
        return self.keys - np.arange(self.size)[::-1] * self.is_chunk

    def inputs(self) -> Inputs:
        """Queries have the keys' dtype."""
        pages = np.full(self._num_requests, -(-self.keys // self.page_size))
        cache = self.random_cache(int(pages.sum()), self.page_size)
        return Inputs(
            normal(0, (self.size, self.heads[0], self.head_dim), cache.dtype),
            cache,
            attention.shuffled_table(pages, self.capacity // self.page_size),
            jnp.int32(self._counts),
            jnp.zeros(self.size, jnp.int32) if self.is_chunk else None,
            normal(5, (self.size, self.heads[0]), jnp.float32),
        )

    def reference(self, inputs: Inputs) -> jax.Array:
        """The XLA back end."""
        return self._ours(inputs, backend="xla")

    def contenders(self) -> dict[str, Contender | str]:
        """Each back end, and two floors. FlashInfer cannot score, so it is given the scores."""
        top_k: Contender | str | None = pytorch.obstacle("flashinfer", "flashinfer-python")
        top_k = top_k or Contender(self._top_k, self._scores, role="floor", in_pytorch=True)
        floor = {"read": floors.read(self.live_bytes)}
        if self.flops:
            floor = {"matmul": floors.matmul(self.flops)}
        return {**attention.ours(self._ours), TOP_K_ALONE: top_k, **floor}

    def _ours(self, inputs: Inputs, **options: Any) -> jax.Array:
        return pa.select_tokens(*inputs[:-1], top_k=self.top_k, weights=inputs.weights, **options)

    def _scores(self, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        """Returns every row's float32 scores, and their number."""

        def of_row(row: jax.Array) -> jax.Array:
            request = row if inputs.request_ids is None else inputs.request_ids[row]
            positions = jnp.arange(self.keys)
            requests = jnp.full_like(positions, request)
            slots = pa.token_slots(inputs.page_table, requests, positions, page_size=self.page_size)
            keys, _ = pa.read_kv(inputs.cache, slots, dtype=jnp.float32)
            products = keys[:, 0] @ inputs.q[row].astype(jnp.float32).T
            return jax.nn.relu(products) @ inputs.weights[row]

        return lax.map(of_row, jnp.arange(self.size)), inputs.counts

    def _top_k(self, arrays: tuple[Any, Any]) -> dict[str, pytorch.Planner]:
        kernel = importlib.import_module("flashinfer").top_k_ragged_transform
        offsets = arrays[1].new_zeros(self.size)

        def plan(**options: Any) -> Any:
            return lambda x: kernel(x[0], offsets, x[1], self.top_k, **options)

        return {"any order": plan, "repeatable": functools.partial(plan, deterministic=True)}
