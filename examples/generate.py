"""Answers a fixed batch of prompts with a Llama-style model, greedily, as a rollout would.

    python -m examples.generate "What is the capital of France?" "Name three planets."
    python -m examples.generate --random-weights    # Needs no download and no extra.

It is one program: `paged_prefill` takes the prompts, and a `lax.while_loop` of plan, append and
decode writes the answers without returning to the host.
"""

import argparse
import pathlib
import sys
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

if not __package__:  # Run as a file.
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import pallas_attn as pa
from examples import checkpoint, llama
from examples.layers import Weights

PAGE_SIZE = 16

# The step's number, the next logits, the answers, their lengths, and the cache.
State = tuple[jax.Array, jax.Array, jax.Array, jax.Array, pa.PagedKVCache]


def generate(
    config: llama.Config, weights: Weights, prompts: Sequence[list[int]], max_new_tokens: int
) -> list[list[int]]:
    """Returns the tokens that follow each prompt, up to the end-of-text token."""
    lens = [len(prompt) for prompt in prompts]

    # Any page can go to any request. A server would hand them out as requests grow.
    num_pages = len(prompts) * -(-(max(lens) + max_new_tokens) // PAGE_SIZE)
    page_table = np.random.default_rng(0).permutation(num_pages).reshape(len(prompts), -1)
    packed = (np.concatenate(prompts), np.cumsum([0, *lens]))
    answers, counts = jax.device_get(_run(config, max_new_tokens, weights, page_table, *packed))
    return [row[:count].tolist() for row, count in zip(answers, counts, strict=True)]


@jax.jit(static_argnames=("config", "max_new_tokens"))
def _run(
    config: llama.Config,
    max_new_tokens: int,
    weights: Weights,
    page_table: jax.Array,
    prompts: jax.Array,
    cu_lens: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    cache = llama.empty_cache(config, page_table.size, PAGE_SIZE, jnp.bfloat16)
    logits, cache = llama.prefill(config, weights, cache, page_table, prompts, cu_lens)

    def write(state: State) -> State:
        i, logits, answers, counts, cache = state
        token = logits.argmax(axis=-1)
        ended = jnp.isin(token, jnp.array(config.eos_token_id, jnp.int32))
        counts = jnp.where(ended, jnp.minimum(counts, i), counts)
        kv_lens = jnp.where(i + 1 < counts, jnp.diff(cu_lens) + i + 1, 0)
        logits, cache = llama.step(config, weights, cache, page_table, token, kv_lens)
        return i + 1, logits, answers.at[:, i].set(token), counts, cache

    answers = jnp.zeros((len(logits), max_new_tokens), jnp.int32)
    start = (jnp.int32(0), logits, answers, jnp.full(len(logits), max_new_tokens), cache)
    return lax.while_loop(lambda state: state[0] < state[3].max(), write, start)[2:4]


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=["What is the capital of France?"])
    checkpoint.add_arguments(parser)
    parser.add_argument("--max-new-tokens", type=checkpoint.positive, default=40)
    args = parser.parse_args(argv)

    config, weights, tokenizer = checkpoint.from_arguments(args)
    prompts = [tokenizer.chat(checkpoint.SYSTEM, prompt) for prompt in args.prompts]
    start = time.perf_counter()
    answers = generate(config, weights, prompts, args.max_new_tokens)
    seconds = time.perf_counter() - start
    for prompt, answer in zip(args.prompts, answers, strict=True):
        print(f"> {prompt}\n{''.join(map(tokenizer.stream(), answer))}\n")
    device = jax.devices()[0].device_kind
    print(f"{sum(map(len, answers))} new tokens in {seconds:.1f} s on {device}, with compilation.")


if __name__ == "__main__":
    main()
