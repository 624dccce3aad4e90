"""Answers prompts with SmolLM2-135M-Instruct, greedily, through the paged cache.

    python -m examples.generate "What is the capital of France?" "Name three planets."
    python -m examples.generate --random-weights    # Needs no download and no extra.

The whole generation is one `lax.while_loop`: plan, append and decode never return to the host.
"""

import argparse
import functools
import pathlib
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

if not __package__:  # Run as a file.
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

import pallas_attn as pa
from examples import llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json", "model.safetensors"]
PAGE_SIZE = 16
CHAT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)

# The position being fed, every request's tokens, where each will stop, and the cache.
State = tuple[jax.Array, jax.Array, jax.Array, pa.PagedKVCache]


def generate(
    config: llama.Config, weights: llama.Weights, prompts: Sequence[list[int]], max_new_tokens: int
) -> list[list[int]]:
    """Returns the tokens that follow each prompt, up to the end-of-text token."""
    starts = np.array([len(prompt) for prompt in prompts])
    tokens = np.zeros((len(prompts), starts.max() + max_new_tokens), np.int32)
    for row, prompt in zip(tokens, prompts, strict=True):
        row[: len(prompt)] = prompt

    # Any page can go to any request. A server would hand them out as requests grow.
    num_pages = len(prompts) * -(-tokens.shape[1] // PAGE_SIZE)
    page_table = np.random.default_rng(0).permutation(num_pages).reshape(len(prompts), -1)
    shape = (num_pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
    cache = pa.PagedKVCache.zeros(*shape, jnp.bfloat16, num_layers=config.num_hidden_layers)

    state = (np.int32(0), tokens, starts + max_new_tokens, cache)
    _, tokens, stops, _ = _run(config, weights, page_table, starts, state)
    return [row[a:b].tolist() for row, a, b in zip(np.asarray(tokens), starts, stops, strict=True)]


@functools.partial(jax.jit, static_argnames="config", donate_argnames="state")
def _run(
    config: llama.Config,
    weights: llama.Weights,
    page_table: jax.Array,
    starts: jax.Array,
    state: State,
) -> State:
    def feed(state: State) -> State:
        position, tokens, stops, cache = state
        active = position + 1 < stops
        kv_lens = jnp.where(active, position + 1, 0)
        logits, cache = llama.step(config, weights, cache, page_table, tokens[:, position], kv_lens)
        writing = active & (position + 1 >= starts)
        token = jnp.where(writing, logits.argmax(axis=-1), tokens[:, position + 1])
        stops = jnp.where(writing & (token == config.eos_token_id), position + 1, stops)
        return position + 1, tokens.at[:, position + 1].set(token), stops, cache

    return lax.while_loop(lambda state: state[0] + 1 < state[2].max(), feed, state)


def load_model(name: str) -> tuple[llama.Config, llama.Weights, Any]:
    """Returns the config, weights and tokenizer of a local folder or a Hugging Face model."""
    try:
        import huggingface_hub
        import tokenizers
    except ImportError as error:
        raise SystemExit(
            f'{error}. Run pip install ".[examples]", or use --random-weights.'
        ) from None
    folder = pathlib.Path(name)
    if not folder.is_dir():
        try:
            folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
        except Exception as error:
            raise SystemExit(
                f"Cannot get {name}: {error}\nOffline, use --random-weights."
            ) from None
    if missing := [file for file in FILES if not (folder / file).exists()]:
        raise SystemExit(f"--model {name} lacks {', '.join(missing)}.")
    return *llama.load(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=["What is the capital of France?"])
    parser.add_argument("--model", default=MODEL, help="a Hugging Face name or a local folder")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    parser.add_argument("--random-weights", action="store_true", help="print token ids, offline")
    args = parser.parse_args(argv)
    if args.max_new_tokens < 1:
        parser.error("--max-new-tokens must be at least 1")

    if args.random_weights:
        config = llama.Config()
        weights, show = llama.random_weights(config), str
        prompts = [[1, *prompt.encode()] for prompt in args.prompts]
    else:
        config, weights, tokenizer = load_model(args.model)
        prompts = [tokenizer.encode(CHAT.format(prompt)).ids for prompt in args.prompts]
        show = tokenizer.decode
    start = time.perf_counter()
    answers = generate(config, weights, prompts, args.max_new_tokens)
    seconds = time.perf_counter() - start
    for prompt, answer in zip(args.prompts, answers, strict=True):
        print(f"> {prompt}\n{show(answer)}\n")
    device = jax.devices()[0].device_kind
    print(f"{sum(map(len, answers))} new tokens in {seconds:.1f} s on {device}, with compilation.")


if __name__ == "__main__":
    main()
