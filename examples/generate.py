"""Answers prompts with SmolLM2-135M-Instruct, greedily, through the paged cache.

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

# The step's number, the next logits, the answers, their lengths, and the cache.
State = tuple[jax.Array, jax.Array, jax.Array, jax.Array, pa.PagedKVCache]


def generate(
    config: llama.Config, weights: llama.Weights, prompts: Sequence[list[int]], max_new_tokens: int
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
    weights: llama.Weights,
    page_table: jax.Array,
    prompts: jax.Array,
    cu_lens: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    shape = (page_table.size, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
    cache = pa.PagedKVCache.zeros(*shape, jnp.bfloat16, num_layers=config.num_hidden_layers)
    logits, cache = llama.prefill(config, weights, cache, page_table, prompts, cu_lens)

    def write(state: State) -> State:
        i, logits, answers, counts, cache = state
        token = logits.argmax(axis=-1)
        counts = jnp.where(token == config.eos_token_id, jnp.minimum(counts, i), counts)
        kv_lens = jnp.where(i + 1 < counts, jnp.diff(cu_lens) + i + 1, 0)
        logits, cache = llama.step(config, weights, cache, page_table, token, kv_lens)
        return i + 1, logits, answers.at[:, i].set(token), counts, cache

    answers = jnp.zeros((len(logits), max_new_tokens), jnp.int32)
    start = (jnp.int32(0), logits, answers, jnp.full(len(logits), max_new_tokens), cache)
    return lax.while_loop(lambda state: state[0] < state[3].max(), write, start)[2:4]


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
