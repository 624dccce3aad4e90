"""A case of decode, and the implementations that are timed on it."""

import collections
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

_MAX_GATHER_BYTES = 4 * 2**30
_MOST_ROWS_BOUND_BY_MEMORY = 128


class Inputs(NamedTuple):
    """The arguments of `paged_decode`."""

    q: jax.Array
    cache: Any
    page_table: jax.Array
    kv_lens: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decode(attention.Attention):
    """A case of `paged_decode`.

    Attributes:
      lens: Each request's keys.
      table_tokens: The page table's width, if it is wider than the longest request.
    """

    page_size: int
    lens: tuple[int, ...]
    q_len: int = 1
    table_tokens: int = 0

    @property
    def workload(self) -> str:
        """A latent cache has other kernels, and other peers."""
        return "latent decode" if self.latent else "decode"

    @property
    def work(self) -> str:
        """Such as "1 request of 2003 keys and 7 of 57"."""
        (keys, size), *others = collections.Counter(self.lens).items()
        if len(others) > 1:
            words = f"{len(self.lens)} uneven requests of {np.mean(self.lens):.0f} keys on average"
        else:
            words = f"{count(size, 'request')} of {keys} keys"
            words += "".join(f" and {size} of {keys}" for keys, size in others)
        if self.q_len > 1:
            words += f", {self.q_len} new tokens each"
        if self.table_tokens:
            words += f", page table for {self.table_tokens}"
        return words

    @property
    def live_bytes(self) -> int:
        """The bytes of keys, values and scales that attention must read."""
        return sum(self.lens) * self.token_bytes

    @property
    def flops(self) -> int | None:
        """Only a latent cache is read by so many rows that their matmuls can take longer."""
        rows = self.q_len * self.heads[0]
        if not self.latent or rows <= _MOST_ROWS_BOUND_BY_MEMORY:
            return None
        return 2 * sum(self.lens) * rows * (self.head_dim + self.value_size)

    def inputs(self) -> Inputs:
        """The pool holds the live pages and no others."""
        pages = -(-np.array(self.lens) // self.page_size)
        return Inputs(
            normal(0, (len(pages), self.q_len, self.heads[0], self.head_dim), self.dtype),
            self.random_cache(int(pages.sum()), self.page_size),
            attention.shuffled_table(pages, self.table_tokens // self.page_size),
            jnp.int32(self.lens),
        )

    def reference(self, inputs: Inputs) -> jax.Array:
        """The XLA back end."""
        return _ours(inputs._replace(q=inputs.q.astype(jnp.float32)), backend="xla", **self.options)

    def contenders(self) -> dict[str, Contender | str]:
        """Ours in several forms, the peers, and a plain read."""
        ours = functools.partial(_ours, **self.options)
        found: dict[str, Contender | str] = {
            **attention.ours(ours),
            "planned": Contender(functools.partial(_planned, **self.options)),
            "num_splits=1": Contender(functools.partial(ours, num_splits=1)),
            "num_splits=8": Contender(functools.partial(ours, num_splits=8)),
            "read": floors.read(self.live_bytes),
        }
        if self.flops:
            found["matmul"] = floors.matmul(self.flops)
        if self.latent:
            found["FlashInfer"] = flashinfer.latent_contender(self, _latent_arrays, self._unpack)
        if self.vectorized or self.value_dim or self.head_dim > 256:
            return found

        found["FlashInfer"] = flashinfer.contender(for_flashinfer, self._unpack)
        if self.scales:
            found["cuDNN paged"] = "takes no FP8 cache"
        else:
            found["cuDNN paged"] = attention.cudnn(_cudnn_paged, _for_cudnn)
            if set(self.lens) == {max(*self.lens, self.table_tokens)}:  # It needs no mask.
                found["cuDNN dense"] = attention.cudnn(attention.cudnn_dense, _gather)

        padded_bytes = 4 * len(self.lens) * max(self.lens) * self.heads[1] * self.head_dim
        if padded_bytes > _MAX_GATHER_BYTES:
            found["XLA gather"] = f"would gather {padded_bytes / 2**30:.0f} GiB"
        else:
            found["XLA gather"] = Contender(_xla_gather, role="peer", is_slow=True)
        return found

    def _unpack(self, packed: jax.Array) -> jax.Array:
        return packed.reshape(-1, self.q_len, *packed.shape[1:])


def for_flashinfer(inputs: Inputs) -> flashinfer.Arrays:
    """Returns the inputs in FlashInfer's form."""
    return flashinfer.convert(*inputs, q_lens=inputs.q.shape[1])


def _latent_arrays(inputs: Inputs) -> flashinfer.Arrays:
    return flashinfer.convert_latent(*inputs, q_lens=inputs.q.shape[1])


def _ours(inputs: Inputs, **options: Any) -> jax.Array:
    return pa.paged_decode(*inputs, **options)


def _planned(inputs: Inputs, **options: Any) -> jax.Array:
    q, cache, table, lens = inputs
    plan = pa.plan_decode(lens, cache, num_q_heads=q.shape[2], q_len=q.shape[1])
    return pa.paged_decode(q, cache, table, plan, **options)


def _gather(inputs: Inputs) -> tuple[jax.Array, ...]:
    """Returns q, dense keys, dense values and the lengths."""
    q, cache, table, lens = inputs
    return q, *attention.gather(cache, table, q.dtype), lens


def _xla_gather(inputs: Inputs) -> jax.Array:
    q, k, v, lens = _gather(inputs)
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bthgd,bshd->bthgs", grouped, k, preferred_element_type=jnp.float32)
    last = lens[:, None] - q.shape[1] + jnp.arange(q.shape[1])
    visible = jnp.arange(k.shape[1]) <= last[:, :, None]
    weights = jax.nn.softmax(scores * q.shape[3] ** -0.5, where=visible[:, :, None, None])
    return jnp.einsum("bthgs,bshd->bthgd", weights.astype(q.dtype), v).reshape(q.shape)


def _for_cudnn(inputs: Inputs) -> tuple[Inputs, jax.Array]:
    """Adds query lengths, and spare pages: JAX's binding wants one for each entry of the table."""
    spare = [(0, inputs.page_table.size - len(inputs.cache.k)), *[(0, 0)] * 3]
    cache = jax.tree.map(lambda pool: jnp.pad(pool, spare), inputs.cache)
    return inputs._replace(cache=cache), jnp.ones_like(inputs.kv_lens)


def _cudnn_paged(prepared: tuple[Inputs, jax.Array]) -> Any:
    (q, cache, table, lens), q_lens = prepared
    return attention.cudnn_paged(q, cache.k, cache.v, table, q_lens, lens)
