"""Runs a small Kimi Linear, a stack of KDA and latent attention: prefill, a fork, and decode.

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


def sample(
    config: Model, weights: Weights, prompts: Sequence[bytes], samples: int, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Prefills each prompt once. Returns the tokens and log-probabilities of its samples, by row.

    Rows share their prompt's pages. Their first step reads its slot and writes their own.
    """
    rows = np.arange(len(prompts) * samples)
    prompt_of = rows // samples
    firsts = prompt_of * samples
    prompt_slots = len(rows) + np.arange(len(prompts))
    lens = np.array(list(map(len, prompts)))
    max_pages = -(-(int(lens.max()) + length) // PAGE_SIZE)
    num_pages = len(rows) * max_pages
    memory = empty_memory(config, num_pages, len(rows) + len(prompts), weights["embed"].dtype)
    pages = pa.PageAllocator.empty(num_pages, PAGE_SIZE, len(rows), max_pages)

    pages, _ = pages.reserve(np.where(rows == firsts, lens[prompt_of], 0))
    offsets = np.cumsum([0, *lens])
    packed = np.array(list(b"".join(prompts)))
    batch = Batch(packed, offsets, lens, pages.table[::samples], prompt_slots)
    logits, memory = forward(config, weights, memory, batch)
    logits = logits[offsets[1:] - 1][prompt_of]

    pages, src, dst, _ = pages.fork(np.where(rows == firsts, -1, firsts), lens[prompt_of])
    memory = memory._replace(cache=pa.copy_slots(memory.cache, src, dst))
    slots = prompt_slots[prompt_of]
    tokens, logprobs = [], []
    for step in range(length):
        tokens.append(jax.random.categorical(jax.random.key(step), logits))
        logprobs.append(jax.nn.log_softmax(logits)[rows, tokens[-1]])
        kv_lens = lens[prompt_of] + step + 1
        pages, _ = pages.reserve(kv_lens)
        batch = Batch(tokens[-1], None, kv_lens, pages.table, slots, write_slots=rows)
        logits, memory = forward(config, weights, memory, batch)
        slots = rows
    return np.transpose(tokens), np.transpose(logprobs)


def main(argv: Sequence[str] | None = None) -> None:
    """Samples two continuations of each of three prompts."""
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args(argv)
    config, prompts = Config(), [b"A hybrid model keeps a state", b"and", b"some pages of keys."]
    tokens, _ = sample(config, random_weights(config), prompts, samples=2, length=12)
    for prompt, answers in zip(prompts, np.split(tokens, len(prompts)), strict=True):
        print(f"> {prompt.decode()}", *answers.tolist(), "", sep="\n")


if __name__ == "__main__":
    main()
