"""A case of causal prefill, and the implementations that are timed on it."""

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
    """The arguments of `paged_prefill`."""

    q: jax.Array
    cache: Any
    page_table: jax.Array
    kv_lens: jax.Array
    cu_q_lens: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prefill(attention.Attention):
    """A case of `paged_prefill`, or of `prefill` if it has no page size.

    Attributes:
      requests: Pairs of (queries, keys).
      logit_gain: The standard deviation of the logits.
    """

    requests: tuple[tuple[int, int], ...]
    window: int | None = None
    soft_cap: float | None = None
    logit_gain: float = 1.0

    @property
    def workload(self) -> str:
        """A latent cache has other kernels, and other peers."""
        return "latent prefill" if self.latent else "prefill"

    @property
    def work(self) -> str:
        """Such as "4096 new tokens over 32768 keys"."""
        (queries, keys), *others = self.requests
        if self._whole_prompts:
            lens = sorted({keys for _, keys in self.requests})
            span = f"{lens[0]} to {lens[-1]}" if len(lens) > 1 else lens[0]
            words = f"{count(len(self.requests), 'prompt')} of {span} tokens"
        elif others:
            words = f"1 prompt of {queries} tokens and {len(others)} decodes of {others[0][1]} keys"
        else:
            words = f"{queries} new tokens over {keys} keys"
        words += f", window {self.window}" if self.window else ""
        words += f", soft cap {self.soft_cap:g}" if self.soft_cap else ""
        return words + (f", logits {self.logit_gain:g} times as large" * (self.logit_gain != 1))

    @property
    def options(self) -> dict[str, Any]:
        """Adds the mask and the cap."""
        return super().options | {"window": self.window, "soft_cap": self.soft_cap}

    @property
    def _whole_prompts(self) -> bool:
        return all(queries == keys for queries, keys in self.requests)

    @property
    def _seen(self) -> np.ndarray:
        """How many keys each query sees."""
        seen = np.concatenate([np.arange(kv - q, kv) + 1 for q, kv in self.requests])
        return np.minimum(seen, self.window or seen)

    @property
    def flops(self) -> int:
        """Counts both matmuls, on visible keys alone."""
        return 2 * int(self._seen.sum()) * self.heads[0] * (self.head_dim + self.value_size)

    @property
    def live_bytes(self) -> int:
        """Counts the queries, and the keys and values that any of them sees."""
        keys = sum(min(kv, q + (self.window or kv) - 1) for q, kv in self.requests)
        return 2 * len(self._seen) * self.heads[0] * self.head_dim + keys * self.token_bytes

    def inputs(self) -> Inputs:
        """A dense case has a page for each request."""
        q_lens, kv_lens = np.array(self.requests).T
        page_size = self.page_size or int(kv_lens.max())
        pages = -(-kv_lens // page_size)
        return Inputs(
            normal(0, (int(q_lens.sum()), self.heads[0], self.head_dim), self.dtype)
            * self.logit_gain,
            self.random_cache(int(pages.sum()), page_size),
            attention.shuffled_table(pages),
            jnp.int32(kv_lens),
            jnp.int32(np.cumsum([0, *q_lens])),
        )

    def reference(self, inputs: Inputs) -> jax.Array:
        """The XLA back end."""
        return self._paged(inputs._replace(q=inputs.q.astype(jnp.float32)), backend="xla")

    def contenders(self) -> dict[str, Contender | str]:
        """JAX's cuDNN call aligns masks top-left, so it can only do whole prompts."""
        q_lens, _ = np.array(self.requests).T
        live = np.nonzero(np.arange(q_lens.max()) < q_lens[:, None])

        def packed(dense: jax.Array) -> jax.Array:
            return (
                dense[live] if q_lens.min() < q_lens.max() else dense.reshape(-1, *dense.shape[2:])
            )

        found: dict[str, Contender | str] = {"matmul": floors.matmul(self.flops)}
        if self.page_size is None:
            found |= attention.ours(functools.partial(_dense, **self.options), padded, packed)
        else:
            found |= attention.ours(self._paged)
        if self.latent:
            found["FlashInfer"] = flashinfer.latent_contender(self, _latent_arrays)
        if self.vectorized or self.latent or self.head_dim > 256 or self.soft_cap:
            return found
        if self.value_dim:
            found["FlashInfer"] = flashinfer.expanded_contender(padded)
            return found

        found["FlashInfer"] = flashinfer.contender(_for_flashinfer, window=self.window)
        if self._whole_prompts and not self.window:
            run = _cudnn_padded if q_lens.min() < q_lens.max() else _cudnn
            found["cuDNN dense"] = attention.cudnn(run, padded, packed)
            found["packed"] = Contender(_packed, functools.partial(_pack, live))
        elif len(q_lens) > 1:
            found["two calls"] = Contender(_two_calls, _apart, jnp.concatenate)
        return found

    def _paged(self, inputs: Inputs, **options: Any) -> jax.Array:
        options |= self.options
        return pa.paged_prefill(*inputs, **options)


def _gather(inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    return attention.gather(inputs.cache, inputs.page_table, inputs.q.dtype)


def padded(inputs: Inputs) -> tuple[jax.Array, ...]:
    """Returns whole prompts as dense q, k and v, and their lengths."""
    k, v = _gather(inputs)
    rows = inputs.cu_q_lens[:-1, None] + jnp.arange(k.shape[1])
    return inputs.q.at[rows].get(mode="clip"), k, v, inputs.kv_lens


def _dense(dense: tuple[jax.Array, ...], **options: Any) -> jax.Array:
    return pa.prefill(*dense[:3], **options)


def _cudnn(dense: tuple[jax.Array, ...], **options: Any) -> jax.Array:
    return attention.cudnn_dense(dense, is_causal=True, **options)


def _cudnn_padded(dense: tuple[jax.Array, ...]) -> jax.Array:
    return _cudnn(dense, query_seq_lengths=dense[3], key_value_seq_lengths=dense[3])


def _pack(live: tuple[np.ndarray, ...], inputs: Inputs) -> tuple[jax.Array, ...]:
    return inputs.q, *(x[live] for x in _gather(inputs)), inputs.cu_q_lens


def _packed(packed: tuple[jax.Array, ...]) -> jax.Array:
    return pa.prefill(*packed[:3], cu_q_lens=packed[3])


def _apart(inputs: Inputs) -> tuple[Any, ...]:
    """Separates the first request from the others, which have one query each."""
    q, cache, table, lens, offsets = inputs
    chunk = len(q) - (len(lens) - 1)
    return cache, (q[:chunk], table[:1], lens[:1], offsets[:2]), (q[chunk:], table[1:], lens[1:])


def _two_calls(apart: tuple[Any, ...]) -> list[jax.Array]:
    cache, (chunk, *prompt), (rows, *others) = apart
    return [pa.paged_prefill(chunk, cache, *prompt), pa.paged_decode(rows, cache, *others)]


def _latent_arrays(inputs: Inputs) -> flashinfer.Arrays:
    return flashinfer.convert_latent(*inputs[:4], q_lens=jnp.diff(inputs.cu_q_lens))


def _for_flashinfer(inputs: Inputs) -> flashinfer.Arrays:
    return flashinfer.convert(*inputs[:4], q_lens=jnp.diff(inputs.cu_q_lens))
