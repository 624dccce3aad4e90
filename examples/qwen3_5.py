"""Runs a small Qwen3.5, a stack of Gated DeltaNet and gated attention, with speculative decoding.

    python -m examples.qwen3_5

Its weights are random and its MLPs dense, so it prints token ids. A checkpoint stores each gain
less one, except that of the gated norm. Here all are whole, so add the one as you load them.
"""

import argparse
import dataclasses
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

if not __package__:  # Run as a file.
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import pallas_attn as pa
from examples import hybrid_stack
from examples.hybrid_stack import ATTENTION, KDA, PAGE_SIZE, Batch, Memory, Model, Step, forward
from examples.layers import Shapes, Weights, linear, rms_norm, rotary_frequencies, rotate


@dataclasses.dataclass(frozen=True)
class Config(Model):
    """Qwen3.5's text model. The sizes of each head are real."""

    layer_types: tuple[str, ...] = (KDA, KDA, ATTENTION, KDA)
    rms_norm_eps: float = 1e-6
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim: int = 256
    partial_rotary_factor: float = 0.25
    rope_theta: float = 10000.0
    linear_num_key_heads: int = 2
    linear_num_value_heads: int = 4
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128

    def mixer_shapes(self, kind: str) -> Shapes:
        """See `Model`."""
        width = self.hidden_size
        if kind == ATTENTION:
            inner = self.num_attention_heads * self.head_dim
            return {
                "q_proj": (2 * inner, width),
                **dict.fromkeys(
                    ["k_proj", "v_proj"], (self.num_key_value_heads * self.head_dim, width)
                ),
                **dict.fromkeys(["q_norm", "k_norm"], (self.head_dim,)),
                "o_proj": (width, inner),
            }
        heads, v_dim, k_dim = self.state_shape
        channels = 2 * self.linear_num_key_heads * k_dim + heads * v_dim
        return {
            "in_proj_qkv": (channels, width),
            "in_proj_z": (heads * v_dim, width),
            **dict.fromkeys(["in_proj_a", "in_proj_b"], (heads, width)),
            "conv1d": (channels, self.linear_conv_kernel_dim),
            **dict.fromkeys(["A_log", "dt_bias"], (heads,)),
            "norm": (v_dim,),
            "out_proj": (width, heads * v_dim),
        }

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """See `Model`."""
        return self.linear_num_value_heads, self.linear_value_head_dim, self.linear_key_head_dim

    def empty_cache(self, num_pages: int, dtype: DTypeLike, num_layers: int) -> Any:
        """Returns a cache of keys and values."""
        shape = num_pages, PAGE_SIZE, self.num_key_value_heads, self.head_dim
        return pa.PagedKVCache.zeros(*shape, dtype, num_layers=num_layers)

    def attention(self, w: Weights, x: jax.Array, step: Step) -> tuple[jax.Array, Memory]:
        """Attention with a gate on its output. In `q_proj`, each head's gate follows its query."""
        q_and_gate = linear(x, w["q_proj"]).reshape(len(x), -1, 2, self.head_dim)
        q, gate = jnp.unstack(q_and_gate, axis=2)
        k, v = (linear(x, w[f"{name}_proj"]).reshape(len(x), -1, self.head_dim) for name in "kv")
        _, positions = step.batch.places
        q = self._rotated(rms_norm(q, w["q_norm"], self.rms_norm_eps), positions)
        k = self._rotated(rms_norm(k, w["k_norm"], self.rms_norm_eps), positions)
        cache = pa.append_kv(step.memory.cache, k, v, step.batch.cache_slots, layer=step.layer)
        out, memory = step.attend(q.astype(cache.k.dtype), cache)
        return linear((out * jax.nn.sigmoid(gate)).reshape(len(x), -1), w["o_proj"]), memory

    def _rotated(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """Only the first channels turn."""
        size = int(self.head_dim * self.partial_rotary_factor)
        frequencies = rotary_frequencies(self.rope_theta, size).astype(np.float32)
        turned = rotate(x[..., :size], positions[:, None, None] * frequencies)
        return jnp.concatenate([turned, x[..., size:]], axis=2)

    def recurrent(self, w: Weights, x: jax.Array, step: Step) -> tuple[jax.Array, Memory]:
        """Gated DeltaNet, and its gated norm."""
        qkv, a, b, z = (linear(x, w[f"in_proj_{name}"]) for name in ("qkv", "a", "b", "z"))
        out, memory = step.recur(qkv, a, b, w["conv1d"], A_log=w["A_log"], dt_bias=w["dt_bias"])
        out = rms_norm(out, w["norm"], self.rms_norm_eps).reshape(z.shape) * jax.nn.silu(z)
        return linear(out, w["out_proj"]), memory


def speculate(
    config: Config, weights: Weights, prompt: bytes, guess: Sequence[int], count: int
) -> tuple[list[int], int]:
    """Returns `count` greedy tokens, and the rounds that they took. Drafts come from `guess`."""
    slots = np.array([[5, 0, 2]])  # For the last sure token, and two drafts.
    width = slots.shape[1]
    pages = np.arange((len(prompt) + count + width) // PAGE_SIZE + 1)[None]
    memory = hybrid_stack.empty_memory(config, pages.size, 8, weights["embed"].dtype)
    lens = np.array([len(prompt)])
    batch = Batch(np.array(list(prompt)), np.append(0, lens), lens, pages, slots[:, 0])
    logits, memory = forward(config, weights, memory, batch)

    answer = [int(logits[-1].argmax())]
    accepted = 1
    rounds = 0
    while len(answer) < count:
        tokens = np.array([answer[-1], *guess[len(answer) :], *[0] * width][:width])
        batch = Batch(tokens, None, lens + width, pages, slots, np.array([accepted]))
        logits, memory = forward(config, weights, memory, batch)
        chosen = np.asarray(logits.argmax(axis=1))
        accepted = 1 + int(np.cumprod(tokens[1:] == chosen[:-1]).sum())
        answer += chosen[:accepted].tolist()
        lens = lens + accepted  # That and `num_accepted` are the whole rollback.
        rounds += 1
    return answer[:count], rounds


def main(argv: Sequence[str] | None = None) -> None:
    """Continues a prompt with wrong drafts, and again with drafts that are mostly right."""
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args(argv)
    config = Config()
    weights = hybrid_stack.random_weights(config)
    guess: list[int] = []
    for _ in range(2):
        answer, rounds = speculate(config, weights, b"A hybrid model keeps a state", guess, 12)
        print(f"{answer} in {rounds} rounds")
        guess = [token if i % 5 else 0 for i, token in enumerate(answer)]


if __name__ == "__main__":
    main()
