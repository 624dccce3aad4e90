"""A Llama-style model in plain JAX, whose attention runs through a paged cache."""

import dataclasses
import json
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_attn as pa

Weights = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json that matter here. The defaults are SmolLM2-135M's."""

    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    rms_norm_eps: float = 1e-5
    rope_theta: float = 100000.0
    eos_token_id: int = 2

    @property
    def head_dim(self) -> int:
        """The size of a head."""
        return self.hidden_size // self.num_attention_heads

    @property
    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight in a layer, by its name in the checkpoint."""
        width, inner = self.hidden_size, self.intermediate_size
        kv_width = self.num_key_value_heads * self.head_dim
        return {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (kv_width, width),
            "self_attn.v_proj": (kv_width, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }


def load(folder: pathlib.Path) -> tuple[Config, Weights]:
    """Reads a checkpoint like SmolLM2's: tied embeddings, plain rotary positions, no biases."""
    from safetensors.flax import load_file

    fields = json.loads((folder / "config.json").read_text())
    needed = {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": None}
    for name, value in needed.items():
        if fields.get(name) != value:
            raise SystemExit(f"This example needs {name} = {value}, got {fields.get(name)}.")
    config = Config(**{field.name: fields[field.name] for field in dataclasses.fields(Config)})
    tensors = load_file(folder / "model.safetensors")

    def stacked(name: str) -> jax.Array:
        layers = range(config.num_hidden_layers)
        return jnp.stack([tensors[f"model.layers.{i}.{name}.weight"] for i in layers])

    weights = {
        "embed": tensors["model.embed_tokens.weight"],
        "norm": tensors["model.norm.weight"],
        "layers": {name: stacked(name) for name in config.layer_shapes},
    }
    return config, jax.tree.map(lambda x: x.astype(jnp.bfloat16), weights)


def random_weights(config: Config) -> Weights:
    """Returns weights that need no download, and write nonsense."""
    rng = np.random.default_rng(0)

    def draw(shape: tuple[int, ...], *stack: int) -> jax.Array:
        if len(shape) == 1:
            return jnp.ones((*stack, *shape), jnp.bfloat16)
        values = rng.standard_normal((*stack, *shape), np.float32) * shape[1] ** -0.5
        return jnp.asarray(values, jnp.bfloat16)

    return {
        "embed": draw((config.vocab_size, config.hidden_size)),
        "norm": draw((config.hidden_size,)),
        "layers": {n: draw(s, config.num_hidden_layers) for n, s in config.layer_shapes.items()},
    }


def prefill(
    config: Config,
    weights: Weights,
    cache: pa.PagedKVCache,
    page_table: jax.Array,
    tokens: jax.Array,
    cu_lens: jax.Array,
) -> tuple[jax.Array, pa.PagedKVCache]:
    """Feeds whole prompts, packed one after another. Returns their next logits and the cache."""
    index = jnp.arange(len(tokens))
    requests = jnp.searchsorted(cu_lens[1:], index, side="right")
    positions = index - cu_lens[requests]
    slots = pa.token_slots(page_table, requests, positions, page_size=cache.page_size)

    def attend(q: jax.Array, cache: pa.PagedKVCache, layer: jax.Array) -> jax.Array:
        return pa.paged_prefill(q, cache, page_table, jnp.diff(cu_lens), cu_lens, layer=layer)

    x, cache = _forward(config, weights, cache, tokens, positions, slots, attend)
    return _linear(x[cu_lens[1:] - 1], weights["embed"]), cache


def step(
    config: Config,
    weights: Weights,
    cache: pa.PagedKVCache,
    page_table: jax.Array,
    tokens: jax.Array,
    kv_lens: jax.Array,
) -> tuple[jax.Array, pa.PagedKVCache]:
    """Feeds each request one token, its `kv_lens`-th. Returns the next logits and the cache.

    A request of length 0 is idle: it writes nothing and reads nothing.
    """
    requests, positions = jnp.arange(len(tokens)), kv_lens - 1
    slots = pa.token_slots(page_table, requests, positions, page_size=cache.page_size)
    plan = pa.plan_decode(kv_lens, cache, num_q_heads=config.num_attention_heads)

    def attend(q: jax.Array, cache: pa.PagedKVCache, layer: jax.Array) -> jax.Array:
        return pa.paged_decode(q, cache, page_table, plan, layer=layer)

    x, cache = _forward(config, weights, cache, tokens, positions, slots, attend)
    return _linear(x, weights["embed"]), cache


def _forward(
    config: Config,
    weights: Weights,
    cache: pa.PagedKVCache,
    tokens: jax.Array,
    positions: jax.Array,
    slots: jax.Array,
    attend: Callable[[jax.Array, pa.PagedKVCache, jax.Array], jax.Array],
) -> tuple[jax.Array, pa.PagedKVCache]:
    """Runs tokens through every layer, and leaves their keys and values in `slots`."""

    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.rms_norm_eps) * gain

    def layer(
        carry: tuple[jax.Array, pa.PagedKVCache], scanned: tuple[jax.Array, Weights]
    ) -> tuple[tuple[jax.Array, pa.PagedKVCache], None]:
        (x, cache), (index, w) = carry, scanned
        h = norm(x, w["input_layernorm"])
        heads = (len(x), -1, config.head_dim)
        q, k, v = (_linear(h, w[f"self_attn.{name}_proj"]).reshape(heads) for name in "qkv")
        q, k = (_rotate(y, positions, config.rope_theta) for y in (q, k))

        cache = pa.append_kv(cache, k, v, slots, layer=index)
        attended = attend(q.astype(jnp.bfloat16), cache, index)

        x += _linear(attended.reshape(x.shape), w["self_attn.o_proj"])
        h = norm(x, w["post_attention_layernorm"])
        gated = jax.nn.silu(_linear(h, w["mlp.gate_proj"])) * _linear(h, w["mlp.up_proj"])
        return (x + _linear(gated, w["mlp.down_proj"]), cache), None

    x = weights["embed"][tokens].astype(jnp.float32)
    layers = (jnp.arange(config.num_hidden_layers), weights["layers"])
    (x, cache), _ = lax.scan(layer, (x, cache), layers)
    return norm(x, weights["norm"]), cache


def _linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum(
        "bi,oi->bo", x.astype(weight.dtype), weight, preferred_element_type=jnp.float32
    )


def _rotate(x: jax.Array, positions: jax.Array, theta: float) -> jax.Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin, a, b = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
