"""Serves prompts to a Llama-style model with continuous batching, and streams the answers.

    python -m examples.serve "What is the capital of France?" "Name three planets."
    python -m examples.serve --fp8 --pages 12    # So few pages that requests have to wait.
    python -m examples.serve --random-weights    # Needs no download and no extra.

All answers are written at once, and printed in order. engine.py has the loop.
"""

import argparse
import pathlib
import sys
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp

if not __package__:  # Run as a file.
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

from examples import checkpoint, llama
from examples.checkpoint import positive
from examples.engine import Engine, Request

PAGE_SIZE = 16
SYSTEM = (
    "You are a helpful assistant. Answer in plain words and in a sentence or two. If you do not "
    "know the answer, say so instead of guessing."
)
PROMPTS = [
    "What is the capital of France?",
    "Name three planets.",
    "Why is the sky blue?",
    "Give me one tip for growing tomatoes on a balcony.",
    "What does a compiler do?",
    "Which animal is the largest?",
]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Reads the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    checkpoint.add_arguments(parser)
    parser.add_argument("--system", default=SYSTEM, help="the prefix that all requests share")
    parser.add_argument("--max-new-tokens", type=positive, default=40)
    parser.add_argument("--max-requests", type=positive, default=4, help="in the batch at once")
    parser.add_argument("--max-tokens", type=positive, default=64, help="in one step")
    parser.add_argument("--max-length", type=positive, default=8192, help="of one request")
    parser.add_argument("--pages", type=positive, default=64, help=f"of {PAGE_SIZE} tokens each")
    parser.add_argument("--fp8", action="store_true", help="keep the cache in FP8")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    args = parse(argv)
    config, weights, tokenizer = checkpoint.from_arguments(args)
    dtype = jnp.float8_e4m3fn if args.fp8 else jnp.bfloat16
    cache = llama.empty_cache(config, args.pages, PAGE_SIZE, dtype)
    start = time.perf_counter()
    limits = {name: vars(args)[name] for name in ("max_requests", "max_tokens", "max_length")}
    engine = Engine(config, weights, cache, **limits)
    ready = time.perf_counter()

    requests = [Request(tokenizer.chat(args.system, x), args.max_new_tokens) for x in args.prompts]
    for prompt, request in zip(args.prompts, requests, strict=True):
        try:
            engine.submit(request)
        except ValueError as error:
            raise SystemExit(f"Cannot serve {prompt[:40]!r}. {error}") from None
    for prompt, request in zip(args.prompts, requests, strict=True):
        print(f"> {prompt}")
        show, shown = tokenizer.stream(), 0
        while not request.done or shown < len(request.answer):
            if shown == len(request.answer):
                engine.step()
            print(*map(show, request.answer[shown:]), sep="", end="", flush=True)
            shown = len(request.answer)
        print("\n")

    seconds, stats = time.perf_counter() - ready, engine.stats
    print(
        f"{stats['written']} new tokens in {seconds:.2f} s on {jax.devices()[0].device_kind}: "
        f"{stats['written'] / seconds:.1f} tokens/s, after {ready - start:.1f} s of warm-up.\n"
        f"{stats['steps']} steps fed {stats['fed']} tokens, and shared pages saved "
        f"{stats['shared']}. In {stats['short of pages']} steps, a request waited for pages."
    )


if __name__ == "__main__":
    main()
