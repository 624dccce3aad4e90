"""Runs a small Kimi Linear, a stack of KDA and latent attention, through prefill and then decode.

    python -m examples.hybrid

Its weights are random and its MLPs dense, so it prints token ids. `hybrid_stack.py` has the pools.
With only attention layers, a rank for the queries and a rotation, the same code is a DeepSeek V3.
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
from examples import mla
from examples.hybrid_stack import (
    ATTENTION,
    PAGE_SIZE,
    Batch,
    Memory,
    Model,
    Step,
    empty_memory,
    forward,
    random_weights,
)
from examples.layers import Shapes, Weights, linear, rms_norm


@dataclasses.dataclass(frozen=True)
class Config(Model, mla.Config):
    """Kimi Linear. The sizes of each head are real."""

    linear_num_heads: int = 2
    linear_head_dim: int = 128

    def mixer_shapes(self, kind: str) -> Shapes:
        """See `Model`."""
        if kind == ATTENTION:
            return mla.shapes(self)
        width = self.hidden_size
        size = self.linear_head_dim
        inner = self.linear_num_heads * size
        return {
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

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """See `Model`."""
        return self.linear_num_heads, self.linear_head_dim, self.linear_head_dim

    def empty_cache(self, num_pages: int, dtype: DTypeLike, num_layers: int) -> Any:
        """Returns a latent cache."""
        shape = num_pages, PAGE_SIZE, self.width
        return pa.LatentCache.zeros(
            *shape, dtype, value_dim=self.kv_lora_rank, num_layers=num_layers
        )

    def attention(self, w: Weights, x: jax.Array, step: Step) -> tuple[jax.Array, Memory]:
        """Latent attention, in absorbed form for chunks and decode alike."""
        _, positions = step.batch.places
        rows = mla.rows(self, w, x, positions)
        cache = pa.append_latent(step.memory.cache, rows, step.batch.cache_slots, layer=step.layer)
        out, memory = step.attend(mla.queries(self, w, x, positions), cache, scale=self.scale)
        return linear(mla.values(self, w, out).reshape(len(x), -1), w["o_proj"]), memory

    def recurrent(self, w: Weights, x: jax.Array, step: Step) -> tuple[jax.Array, Memory]:
        """KDA, and its gated norm."""
        heads = len(x), self.linear_num_heads, self.linear_head_dim
        qkv = jnp.hstack([linear(x, w[f"{name}_proj"]) for name in "qkv"])
        a = linear(linear(x, w["forget_gate.f_a_proj"]), w["forget_gate.f_b_proj"]).reshape(heads)
        gate = {name: w[f"forget_gate.{name}"] for name in ("A_log", "dt_bias")}
        out, memory = step.recur(qkv, a, linear(x, w["b_proj"]), w["conv1d"], **gate)
        opening = jax.nn.sigmoid(linear(linear(x, w["g_a_proj"]), w["g_b_proj"])).reshape(heads)
        out = rms_norm(out, w["o_norm"], self.rms_norm_eps) * opening
        return linear(out.reshape(len(x), -1), w["o_proj"]), memory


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
