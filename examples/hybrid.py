"""Runs a small Kimi Linear, a stack of KDA and latent attention, through prefill and then decode.

    python -m examples.hybrid

Its weights are random and its MLPs dense, so it prints token ids. A request holds pages for the
attention layers, and one slot in the pools of the KDA layers. Both are updated in place.
With only attention layers, a rank for the queries and a rotation, the same code is a DeepSeek V3.
"""

import argparse
import dataclasses
import functools
import pathlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

if not __package__:  # Run as a file.
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import pallas_attn as pa
from examples import layers, mla
from examples.layers import Shapes, Weights, linear, rms_norm

KDA, ATTENTION = "linear_attention", "full_attention"
PAGE_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Config(mla.Config):
    """The model's sizes, under the names that transformers gives them. Each head's are real."""

    vocab_size: int = 256
    intermediate_size: int = 256
    layer_types: tuple[str, ...] = (KDA, KDA, ATTENTION, KDA, ATTENTION)
    linear_num_heads: int = 2
    linear_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    rms_norm_eps: float = 1e-5

    def layer_shapes(self, kind: str) -> Shapes:
        """Returns the shape of each weight in a layer, by its name in transformers."""
        width = self.hidden_size
        size, inner = self.linear_head_dim, self.linear_num_heads * self.linear_head_dim
        kda: Shapes = {
            **dict.fromkeys(["q_proj", "k_proj", "v_proj"], (inner, width)),
            **dict.fromkeys(["forget_gate.f_a_proj", "g_a_proj"], (size, width)),
            **dict.fromkeys(["forget_gate.f_b_proj", "g_b_proj"], (inner, size)),
            "conv1d": (3 * inner, self.linear_conv_kernel_dim),
            "forget_gate.A_log": (self.linear_num_heads,),
            "forget_gate.dt_bias": (inner,),
            "b_proj": (self.linear_num_heads, width),
            "o_norm": (size,),
            "o_proj": (width, inner),
        }
        own = kda if kind == KDA else mla.shapes(self)
        return (
            {"input_layernorm": (width,)} | own | layers.mlp_shapes(width, self.intermediate_size)
        )


class Memory(NamedTuple):
    """What the model keeps of its requests. Each array has an axis for the layers of its kind."""

    cache: pa.LatentCache
    states: jax.Array  # [layers, slots, H, V, K]
    recent: jax.Array  # [layers, slots, taps - 1, 3*H*K]: the convolution's last inputs.


class Batch(NamedTuple):
    """One step's requests. An idle row has length 0 and slot -1."""

    tokens: Any  # [N], packed.
    cu_lens: Any  # [B + 1] offsets, or None to decode: then each request has one token.
    kv_lens: Any  # [B] lengths that count those tokens.
    page_table: Any  # [B, max_pages]
    state_slots: Any  # [B]

    @property
    def offsets(self) -> jax.Array:
        """`cu_lens`, in decode too."""
        return jnp.arange(len(self.tokens) + 1) if self.cu_lens is None else self.cu_lens

    @property
    def fresh(self) -> jax.Array:
        """Which requests start here. Their slots may hold what an earlier request left."""
        return self.kv_lens == jnp.diff(self.offsets)

    @property
    def places(self) -> tuple[jax.Array, jax.Array]:
        """Each token's request and position."""
        return pa.token_positions(self.kv_lens, self.offsets, num_tokens=len(self.tokens))


def random_weights(config: Config, dtype: DTypeLike = jnp.bfloat16) -> Weights:
    """Returns weights whose states forget over tens to hundreds of tokens."""
    rng, table = np.random.RandomState(0), (config.vocab_size, config.hidden_size)
    weights = layers.draw(rng, {"embed": table, "norm": table[1:], "lm_head": table}, dtype)
    stack = [layers.draw(rng, config.layer_shapes(kind), dtype) for kind in config.layer_types]
    for layer in stack:
        if "forget_gate.dt_bias" in layer:
            layer["forget_gate.dt_bias"] *= -8
    return weights | {"layers": stack}


def empty_memory(config: Config, num_pages: int, num_slots: int, dtype: DTypeLike) -> Memory:
    """Returns the pools. States are float32 whatever the cache's `dtype`."""
    shape = num_pages, PAGE_SIZE, config.width
    cache = pa.LatentCache.zeros(
        *shape, dtype, value_dim=config.kv_lora_rank, num_layers=config.layer_types.count(ATTENTION)
    )
    slots = config.layer_types.count(KDA), num_slots
    heads, size = config.linear_num_heads, config.linear_head_dim
    recent = jnp.zeros((*slots, config.linear_conv_kernel_dim - 1, 3 * heads * size))
    return Memory(cache, jnp.zeros((*slots, heads, size, size)), recent)


@functools.partial(jax.jit, static_argnames="config", donate_argnames="memory")
def forward(
    config: Config, weights: Weights, memory: Memory, batch: Batch
) -> tuple[jax.Array, Memory]:
    """Returns the logits after every token, and the memory. A request starts with a prefill."""
    x, eps = weights["embed"][batch.tokens].astype(jnp.float32), config.rms_norm_eps
    for i, (kind, w) in enumerate(zip(config.layer_types, weights["layers"], strict=True)):
        mix, layer = _kda if kind == KDA else _attention, config.layer_types[:i].count(kind)
        mixed, memory = mix(config, w, rms_norm(x, w["input_layernorm"], eps), memory, batch, layer)
        x += linear(mixed.reshape(len(x), -1), w["o_proj"])
        x += layers.mlp(x, w, eps)
    return linear(rms_norm(x, weights["norm"], eps), weights["lm_head"]), memory


def _attention(
    config: Config, w: Weights, x: jax.Array, memory: Memory, batch: Batch, layer: int
) -> tuple[jax.Array, Memory]:
    """Latent attention, in absorbed form for chunks and decode alike."""
    requests, positions = batch.places
    slots = pa.token_slots(batch.page_table, requests, positions, page_size=PAGE_SIZE)
    cache = pa.append_latent(memory.cache, mla.rows(config, w, x, positions), slots, layer=layer)
    call = mla.queries(config, w, x, positions), cache, batch.page_table, batch.kv_lens
    if batch.cu_lens is None:
        out = pa.paged_decode(*call, scale=config.scale, layer=layer)
    else:
        out = pa.paged_prefill(*call, batch.cu_lens, scale=config.scale, layer=layer)
    return mla.values(config, w, out), memory._replace(cache=cache)


def _kda(
    config: Config, w: Weights, x: jax.Array, memory: Memory, batch: Batch, layer: int
) -> tuple[jax.Array, Memory]:
    heads = len(x), config.linear_num_heads, config.linear_head_dim
    projected = jnp.hstack([linear(x, w[f"{name}_proj"]) for name in "qkv"])
    mixed_qkv, recent = _convolve(projected, w["conv1d"], memory.recent, batch, layer)
    a = linear(linear(x, w["forget_gate.f_a_proj"]), w["forget_gate.f_b_proj"]).reshape(heads)
    shared = a, linear(x, w["b_proj"]), memory.states, batch.state_slots
    dt_bias = w["forget_gate.dt_bias"].reshape(heads[1:])
    gate = {"A_log": w["forget_gate.A_log"], "dt_bias": dt_bias, "layer": layer}

    if batch.cu_lens is None:
        out, states = pa.kda_packed_decode(mixed_qkv, *shared, **gate)
    else:
        q, k, v = (part.reshape(heads) for part in jnp.split(mixed_qkv, 3, axis=1))
        out, states = pa.kda_prefill(q, k, v, *shared, batch.cu_lens, fresh=batch.fresh, **gate)

    opening = jax.nn.sigmoid(linear(linear(x, w["g_a_proj"]), w["g_b_proj"])).reshape(heads)
    out = rms_norm(out, w["o_norm"], config.rms_norm_eps) * opening
    return out, memory._replace(states=states, recent=recent)


def _convolve(
    x: jax.Array, taps: jax.Array, pool: jax.Array, batch: Batch, layer: int
) -> tuple[jax.Array, jax.Array]:
    """The short causal convolution over packed tokens. Returns it, and the pool of last inputs."""
    kept, offsets, (requests, _) = pool.shape[2], batch.offsets, batch.places
    recent = jnp.where(batch.fresh[:, None, None], 0, pool[layer, batch.state_slots])

    def inputs(requests: jax.Array, rows: jax.Array) -> jax.Array:
        """Reads rows of x. Those before a request's first come from its slot."""
        index = rows - offsets[requests]
        return jnp.where(index[..., None] >= 0, x[rows], recent[requests, kept + index])

    windows = inputs(requests[:, None], jnp.arange(len(x))[:, None] + jnp.arange(-kept, 1))
    last = inputs(jnp.arange(len(recent))[:, None], offsets[1:, None] + jnp.arange(-kept, 0))
    pool = pool.at[layer, batch.state_slots].set(last, mode="drop", wrap_negative_indices=False)
    return jax.nn.silu((windows * taps.T).sum(axis=1)), pool


def main(argv: Sequence[str] | None = None) -> None:
    """Continues three prompts greedily."""
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args(argv)
    config, prompts = Config(), [b"A hybrid model keeps a state", b"and", b"some pages of keys."]
    weights, memory = random_weights(config), empty_memory(config, 16, 8, jnp.bfloat16)
    held = np.arange(12).reshape(3, 4), np.array([5, 0, 2])  # Each request's pages, and its slot.

    lens, packed = np.array(list(map(len, prompts))), np.array(list(b"".join(prompts)))
    offsets = np.cumsum([0, *lens])
    logits, memory = forward(config, weights, memory, Batch(packed, offsets, lens, *held))
    answers = [logits[offsets[1:] - 1].argmax(axis=1)]
    for i in range(1, 12):
        logits, memory = forward(config, weights, memory, Batch(answers[-1], None, lens + i, *held))
        answers.append(logits.argmax(axis=1))
    for prompt, answer in zip(prompts, np.transpose(answers), strict=True):
        print(f"> {prompt.decode()}\n{answer.tolist()}\n")


if __name__ == "__main__":
    main()
