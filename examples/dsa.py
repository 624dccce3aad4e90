"""DeepSeek V3.2's sparse attention: an indexer picks each token's keys, and MLA attends to those.

Names are those of transformers. `hybrid_stack.forward` runs a stack of such layers, and
docs/sparse.md explains them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import pallas_attn as pa
from examples import hybrid, mla
from examples.hybrid_stack import ATTENTION, PAGE_SIZE, Memory, Step
from examples.layers import Shapes, Weights, linear, rotate

_NORM_EPS = 1e-6


class Caches(NamedTuple):
    """Both have the same pages, so one table and one list of slots serve them."""

    latents: pa.LatentCache
    index_keys: pa.LatentCache


@dataclasses.dataclass(frozen=True)
class Config(hybrid.Config):
    """A small DeepSeek V3.2. The sizes of each head are real."""

    layer_types: tuple[str, ...] = (ATTENTION, ATTENTION)
    rms_norm_eps: float = 1e-6
    num_attention_heads: int = 20
    q_lora_rank: int = 48
    yarn: mla.Yarn = mla.Yarn(original_max_position_embeddings=256)  # noqa: RUF009
    index_n_heads: int = 16
    index_head_dim: int = 128
    index_topk: int = 24

    def mixer_shapes(self, kind: str) -> Shapes:
        """See `Model`."""
        size = self.index_head_dim
        return super().mixer_shapes(kind) | {
            "indexer.wq_b": (self.index_n_heads * size, self.q_lora_rank),
            "indexer.wk": (size, self.hidden_size),
            "indexer.k_norm": (size,),
            "indexer.k_norm.bias": (size,),
            "indexer.weights_proj": (self.index_n_heads, self.hidden_size),
        }

    def empty_cache(self, num_pages: int, dtype: DTypeLike, num_layers: int) -> Caches:
        """See `Model`."""
        shape = num_pages, PAGE_SIZE, self.index_head_dim
        index_keys = pa.LatentCache.zeros(*shape, dtype, num_layers=num_layers)
        return Caches(super().empty_cache(num_pages, dtype, num_layers), index_keys)

    def attention(self, w: Weights, x: jax.Array, step: Step) -> tuple[jax.Array, Memory]:
        """Each token is a row, in chunks and in decode alike."""
        memory, batch, layer = step
        requests, positions = batch.places
        new = mla.rows(self, w, x, positions), self._index_keys(w, x, positions)
        latents, index_keys = (
            pa.append_latent(cache, rows, batch.cache_slots, layer=layer)
            for cache, rows in zip(memory.cache, new, strict=True)
        )

        # The model also scales the scores, which changes no rank.
        indices = pa.select_tokens(
            self._index_queries(w, x, positions).astype(index_keys.dtype),
            index_keys,
            batch.page_table,
            positions + 1,
            requests,
            top_k=self.index_topk,
            weights=linear(x, w["indexer.weights_proj"]),
            layer=layer,
        )
        q = mla.queries(self, w, x, positions)
        selection = batch.page_table, indices, requests
        out = pa.sparse_decode(q, latents, *selection, scale=self.scale, layer=layer)
        out = linear(mla.values(self, w, out).reshape(len(x), -1), w["o_proj"])
        return out, memory._replace(cache=Caches(latents, index_keys))

    def _index_keys(self, w: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
        keys = jax.nn.standardize(linear(x, w["indexer.wk"]), epsilon=_NORM_EPS)
        return self._rotated(keys * w["indexer.k_norm"] + w["indexer.k_norm.bias"], positions)

    def _index_queries(self, w: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
        q = linear(mla.query_latents(w, x), w["indexer.wq_b"])
        return self._rotated(q.reshape(len(x), self.index_n_heads, -1), positions[:, None])

    def _rotated(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Unlike attention, the indexer rotates its first channels, and pairs their halves."""
        rotary, others = jnp.split(x, [self.qk_rope_head_dim], axis=-1)
        angles = positions[..., None] * self.yarn.frequencies(self.qk_rope_head_dim)
        return jnp.concatenate([rotate(rotary, angles), others], axis=-1)
