"""Cases of `key_ranges`, two-sided windows and trees."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from bench import attention, floors
from bench.case import Contender
from bench.decode import Decode
from bench.prefill import Prefill, padded


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedPrefill(Prefill):
    """A mask as `key_ranges`, beside its own keywords if it has any.

    Attributes:
      chunk: If given, a query sees only keys in its own chunk of so many tokens.
      causal: False gives the window two sides.
    """

    chunk: int | None = None
    causal: bool = True
    workload = "masked prefill"

    @property
    def work(self) -> str:
        """Such as "1 prompt of 32768 tokens, in chunks of 8192"."""
        chunks = f", in chunks of {self.chunk}" if self.chunk else ""
        return super().work + " on both sides" * (not self.causal) + chunks

    @property
    def _ranges(self) -> tuple[np.ndarray, np.ndarray]:
        positions = np.concatenate([np.arange(kv - q, kv) for q, kv in self.requests])
        lens = np.concatenate([np.full(q, kv) for q, kv in self.requests])
        reach = self.window or lens
        starts = positions - (positions % self.chunk if self.chunk else reach - 1)
        return starts.clip(0), np.minimum(positions + (1 if self.causal else reach), lens)

    @property
    def _seen(self) -> np.ndarray:
        starts, stops = self._ranges
        return stops - starts

    def reference(self, inputs: Any) -> jax.Array:
        """The XLA back end."""
        q = inputs.q.astype(jnp.float32)
        return pa.paged_prefill(q, *inputs[1:], key_ranges=self._ranges, backend="xla")

    def contenders(self) -> dict[str, Contender | str]:
        """The ranges are an argument of the program, as they are in a model."""
        attend: Any = pa.paged_prefill if self.page_size else pa.prefill

        def prepare(inputs: Any) -> Any:
            arrays = inputs if self.page_size else padded(inputs)[:3]
            return arrays, tuple(jnp.int32(x).reshape(arrays[0].shape[:-2]) for x in self._ranges)

        def by_ranges(prepared: Any, backend: Any) -> Any:
            arrays, key_ranges = prepared
            return attend(*arrays, key_ranges=key_ranges, backend=backend)

        def by_keywords(prepared: Any, backend: Any = None) -> Any:
            return attend(*prepared[0], causal=self.causal, window=self.window, backend=backend)

        steps = prepare, lambda out: out.reshape(-1, *out.shape[-2:])
        found: dict[str, Contender | str] = {**attention.ours(by_ranges, *steps)}
        if not self.chunk:
            found["keywords"] = Contender(by_keywords, *steps)
            in_triton = functools.partial(by_keywords, backend="triton")
            found["keywords triton"] = Contender(in_triton, *steps)
        return found | {"matmul": floors.matmul(self.flops)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskedDecode(Decode):
    """Drafts in a binary tree, or else one token that sees its own `chunk` of keys."""

    chunk: int | None = None
    workload = "masked decode"

    @property
    def work(self) -> str:
        """Such as "64 requests of 4096 keys, 16 new tokens each, in a tree"."""
        return super().work + (f", in chunks of {self.chunk}" if self.chunk else ", in a tree")

    @property
    def live_bytes(self) -> int:
        """Those of the keys that are seen."""
        return sum((n - 1) % (self.chunk or n) + 1 for n in self.lens) * self.token_bytes

    def _with_mask(self, inputs: Any) -> Any:
        lens = inputs.kv_lens[:, None]
        if self.chunk:
            return inputs, {"key_ranges": ((lens - 1) // self.chunk * self.chunk, lens)}
        tree = np.eye(self.q_len, dtype=bool)
        for draft in range(1, self.q_len):
            tree[draft] |= tree[(draft - 1) // 2]
        return inputs, {"tree_mask": jnp.broadcast_to(tree, (len(lens), *tree.shape))}

    def reference(self, inputs: Any) -> jax.Array:
        """The XLA back end."""
        return _decode(self._with_mask(inputs._replace(q=inputs.q.astype(jnp.float32))), "xla")

    def contenders(self) -> dict[str, Contender | str]:
        """Each back end, and a plain read."""
        return {**attention.ours(_decode, self._with_mask), "read": floors.read(self.live_bytes)}


def _decode(prepared: Any, backend: Any) -> Any:
    inputs, mask = prepared
    return pa.paged_decode(*inputs, **mask, backend=backend)
