"""Multi-head latent attention in absorbed form: what comes before and after the attention call.

Names are those of transformers' DeepSeek V3. docs/latent.md explains the form.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from examples.layers import Shapes, Weights, linear, rms_norm, rotary_frequencies, rotate

_NORM_EPS = 1e-6  # That of the two norms inside the layer, whatever the model's others have.


@dataclasses.dataclass(frozen=True)
class Yarn:
    """A rotary embedding that YaRN has stretched, for a model whose two mscales are equal."""

    rope_theta: float = 10000.0
    factor: float = 40.0
    original_max_position_embeddings: int = 4096
    mscale: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0

    def frequencies(self, size: int) -> np.ndarray:
        """Returns each pair's angle per token. Slow pairs are stretched, and fast ones are not."""

        def pair_that_turns(times: float) -> float:
            period = self.original_max_position_embeddings / times
            return size / 2 * math.log(period / (2 * math.pi), self.rope_theta)

        pairs = np.arange(size // 2)
        fast = max(math.floor(pair_that_turns(self.beta_fast)), 0)
        slow = math.ceil(pair_that_turns(self.beta_slow))
        stretch = np.interp(pairs, [fast, slow], [1, 1 / self.factor])
        return (stretch * rotary_frequencies(self.rope_theta, size)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Config:
    """A layer's sizes. Those of a head are the real ones of Kimi Linear and DeepSeek V3."""

    hidden_size: int = 128
    num_attention_heads: int = 2
    q_lora_rank: int | None = None
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    yarn: Yarn | None = None  # Kimi Linear has the rotary channels, and does not rotate them.

    @property
    def width(self) -> int:
        """The channels of a cached row."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def scale(self) -> float:
        """What the scores are multiplied by. It goes by the size of a head before absorption."""
        gain = 1 + 0.1 * self.yarn.mscale * math.log(self.yarn.factor) if self.yarn else 1
        return (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * gain**2


def shapes(config: Config) -> Shapes:
    """Returns the shape of each of a layer's weights."""
    hidden = config.hidden_size
    heads = config.num_attention_heads
    q_size = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    queries: Shapes = {"q_proj": (q_size, hidden)}
    if rank := config.q_lora_rank:
        queries = {"q_a_proj": (rank, hidden), "q_a_layernorm": (rank,), "q_b_proj": (q_size, rank)}
    return queries | {
        "kv_a_proj_with_mqa": (config.width, hidden),
        "kv_a_layernorm": (config.kv_lora_rank,),
        "kv_b_proj": (heads * (config.qk_nope_head_dim + config.v_head_dim), config.kv_lora_rank),
        "o_proj": (hidden, heads * config.v_head_dim),
    }


def rows(config: Config, w: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns what the cache keeps of each token: `[N, width]`."""
    latent, k_rope = jnp.split(linear(x, w["kv_a_proj_with_mqa"]), [config.kv_lora_rank], axis=1)
    latent = rms_norm(latent, w["kv_a_layernorm"], _NORM_EPS)
    return jnp.hstack([latent, _rotated(config, k_rope, positions)])


def query_latents(w: Weights, x: jax.Array) -> jax.Array:
    """Returns what queries are projected from, in a layer that has a `q_lora_rank`."""
    return rms_norm(linear(x, w["q_a_proj"]), w["q_a_layernorm"], _NORM_EPS)


def queries(config: Config, w: Weights, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns `[N, heads, width]` queries, which have absorbed the weights of the keys."""
    if config.q_lora_rank:
        x = query_latents(w, x)
    q = linear(x, w["q_b_proj" if config.q_lora_rank else "q_proj"])
    q = q.reshape(len(x), config.num_attention_heads, -1)
    q_nope, q_rope = jnp.split(q, [config.qk_nope_head_dim], axis=2)
    w_k, _ = _key_and_value_weights(config, w)
    absorbed = jnp.einsum("nhd,hdl->nhl", q_nope.astype(w_k.dtype), w_k)
    q_rope = _rotated(config, q_rope, positions[:, None]).astype(w_k.dtype)
    return jnp.concatenate([absorbed, q_rope], axis=2)


def values(config: Config, w: Weights, out: jax.Array) -> jax.Array:
    """Turns attention's output, which is a mean of latents, into `[N, heads, v_head_dim]`."""
    _, w_v = _key_and_value_weights(config, w)
    return jnp.einsum("nhl,hdl->nhd", out, w_v)


def _key_and_value_weights(config: Config, w: Weights) -> list[jax.Array]:
    by_head = w["kv_b_proj"].reshape(config.num_attention_heads, -1, config.kv_lora_rank)
    return jnp.split(by_head, [config.qk_nope_head_dim], axis=1)


def _rotated(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """The checkpoint pairs neighbouring channels. Any order serves that q and k share."""
    if config.yarn is None:
        return x
    halves = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
    return rotate(halves, positions[..., None] * config.yarn.frequencies(x.shape[-1]))
