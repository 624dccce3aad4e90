"""Samples answers to a batch of prompts with a Llama-style model, as an RL rollout does.

    python -m examples.generate "What is the capital of France?" "Name three planets."
    python -m examples.generate --samples 8 --temperature 0.8 "Name a colour."
    python -m examples.generate --random-weights    # Needs no download and no extra.

It is one program. Each prompt is prefilled once, and forked into its samples. Then a
`lax.while_loop` writes them all: it takes pages as they grow, reads the prompts' pages once for
each group, and frees the pages of those that end.
"""

import argparse
import pathlib
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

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


class Sample(NamedTuple):
    """One answer, with its end-of-text token if it came to one."""

    tokens: list[int]
    logprobs: list[float]  # The model's own, before the temperature.
    out_of_pages: bool  # Whether that cut it short.


class _Sizes(NamedTuple):
    samples: int
    max_new_tokens: int
    num_pages: int
    max_pages: int


class _Answers(NamedTuple):
    """What the rows have written so far."""

    tokens: jax.Array
    logprobs: jax.Array
    counts: jax.Array
    out_of_pages: jax.Array


class _State(NamedTuple):
    step: jax.Array
    running: jax.Array
    logits: jax.Array
    answers: _Answers
    pages: pa.PageAllocator
    cache: pa.PagedKVCache


def rollout(
    config: llama.Config,
    weights: Weights,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    *,
    samples: int = 1,
    temperature: float = 1.0,
    seed: int = 0,
    num_pages: int | None = None,
) -> list[list[Sample]]:
    """Returns each prompt's samples. By default, the pool has room for the longest answers."""
    if not temperature >= 0:
        raise ValueError(f"temperature must be 0 or more, got {temperature}.")
    lens = np.array([len(prompt) for prompt in prompts])
    spans = -(-(lens + max_new_tokens - 1) // PAGE_SIZE)
    shared = lens // PAGE_SIZE
    to_start = int(shared.sum() + samples * np.count_nonzero(lens % PAGE_SIZE))
    num_pages = num_pages or int(shared.sum() + samples * (spans - shared).sum())
    if num_pages < to_start:
        raise ValueError(f"The prompts need {to_start} pages, and the pool has {num_pages}.")

    sizes = _Sizes(samples, max_new_tokens, num_pages, int(spans.max()))
    packed = np.concatenate(prompts), np.cumsum([0, *lens])
    answers = _run(config, sizes, weights, *packed, temperature, jax.random.key(seed))
    rows = [
        Sample(tokens[:count].tolist(), logprobs[:count].tolist(), bool(out_of_pages))
        for tokens, logprobs, count, out_of_pages in zip(*jax.device_get(answers), strict=True)
    ]
    return [rows[first : first + samples] for first in range(0, len(rows), samples)]


def generate(
    config: llama.Config, weights: Weights, prompts: Sequence[list[int]], max_new_tokens: int
) -> list[list[int]]:
    """Returns the likeliest tokens to follow each prompt, up to the end-of-text token."""
    groups = rollout(config, weights, prompts, max_new_tokens, temperature=0)
    return [_text(config, sample) for (sample,) in groups]


def _text(config: llama.Config, sample: Sample) -> list[int]:
    return [token for token in sample.tokens if token not in np.ravel(config.eos_token_id)]


@jax.jit(static_argnames=("config", "sizes"))
def _run(
    config: llama.Config,
    sizes: _Sizes,
    weights: Weights,
    prompts: jax.Array,
    cu_lens: jax.Array,
    temperature: jax.Array,
    key: jax.Array,
) -> _Answers:
    prompt_lens = jnp.repeat(jnp.diff(cu_lens), sizes.samples)
    rows = jnp.arange(len(prompt_lens))

    def write(state: _State) -> _State:
        step, running, logits, answers, pages, cache = state
        noise = jax.random.gumbel(jax.random.fold_in(key, step), logits.shape)
        token = (logits + temperature * noise).argmax(axis=1)  # A draw from softmax(logits / T).
        answers = answers._replace(
            tokens=answers.tokens.at[:, step].set(token),
            logprobs=answers.logprobs.at[:, step].set(llama.logprobs(config, logits, token)),
            counts=answers.counts + running,
        )
        running &= ~jnp.isin(token, jnp.array(config.eos_token_id, jnp.int32))
        running &= step + 1 < sizes.max_new_tokens

        kv_lens = prompt_lens + step + 1
        pages, ok = pages.release(~running).reserve(jnp.where(running, kv_lens, 0))
        answers = answers._replace(out_of_pages=answers.out_of_pages | ~ok)
        running &= ok
        batch = pages.table, token, jnp.where(running, kv_lens, 0)
        shares = not config.invariant
        logits, cache = llama.step(config, weights, cache, *batch, shares_prefixes=shares)
        return _State(step + 1, running, logits, answers, pages, cache)

    shape = len(rows), sizes.max_new_tokens
    nobody = jnp.zeros(len(rows), bool)
    answers = _Answers(jnp.zeros(shape, int), jnp.zeros(shape), jnp.zeros_like(rows), nobody)
    logits, pages, cache = _prefill_and_fork(config, sizes, weights, prompts, cu_lens)
    start = _State(jnp.int32(0), ~nobody, logits, answers, pages, cache)
    return lax.while_loop(lambda state: state.running.any(), write, start).answers


def _prefill_and_fork(
    config: llama.Config, sizes: _Sizes, weights: Weights, prompts: jax.Array, cu_lens: jax.Array
) -> tuple[jax.Array, pa.PageAllocator, pa.PagedKVCache]:
    """A prompt goes into its group's first row, and the others fork from that. All of it fits."""
    lens = jnp.repeat(jnp.diff(cu_lens), sizes.samples)
    rows = jnp.arange(len(lens))
    firsts = rows - rows % sizes.samples
    cache = llama.empty_cache(config, sizes.num_pages, PAGE_SIZE, jnp.bfloat16)
    pages = pa.PageAllocator.empty(sizes.num_pages, PAGE_SIZE, len(rows), sizes.max_pages)

    pages, _ = pages.reserve(jnp.where(rows == firsts, lens, 0))
    table = pages.table[:: sizes.samples]
    logits, cache = llama.prefill(config, weights, cache, table, prompts, cu_lens)
    pages, src, dst, _ = pages.fork(jnp.where(rows == firsts, -1, firsts), lens)
    return jnp.repeat(logits, sizes.samples, axis=0), pages, pa.copy_slots(cache, src, dst)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Reads the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=["What is the capital of France?"])
    checkpoint.add_arguments(parser)
    parser.add_argument("--max-new-tokens", type=checkpoint.positive, default=40)
    parser.add_argument("--samples", type=checkpoint.positive, default=1, help="for each prompt")
    parser.add_argument("--temperature", type=float, help="0 for one sample, and 1 for more")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pages", type=checkpoint.positive, help=f"of {PAGE_SIZE} tokens each")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    args = parse(argv)
    config, weights, tokenizer = checkpoint.from_arguments(args)
    prompts = [tokenizer.chat(checkpoint.SYSTEM, prompt) for prompt in args.prompts]
    temperature = float(args.samples > 1) if args.temperature is None else args.temperature
    options = {"samples": args.samples, "seed": args.seed, "num_pages": args.pages}
    start = time.perf_counter()
    try:
        groups = rollout(
            config, weights, prompts, args.max_new_tokens, temperature=temperature, **options
        )
    except ValueError as error:
        raise SystemExit(str(error)) from None
    seconds = time.perf_counter() - start

    for prompt, group in zip(args.prompts, groups, strict=True):
        print(f"> {prompt}")
        for sample in group:
            text = "".join(map(tokenizer.stream(), _text(config, sample)))
            cut = ", out of pages" * sample.out_of_pages
            print(f"{text}\n[log-probability {sum(sample.logprobs):.1f}{cut}]\n")
    written = sum(len(_text(config, sample)) for group in groups for sample in group)
    device = jax.devices()[0].device_kind
    print(f"{written} new tokens in {seconds:.1f} s on {device}, with compilation.")


if __name__ == "__main__":
    main()
