"""Takes one policy-gradient step on a rollout's samples, with the sampler's own log-probabilities.

    python -m examples.policy_gradient "Name a colour." "Name three planets."
    python -m examples.policy_gradient --random-weights    # Needs no download and no extra.

The sampler decodes from a paged cache. The trainer runs `prefill` under `jax.grad`, on each prompt
and answer whole. It counts the log-probabilities on which they agree to the bit, in three settings.
"""

import argparse
import dataclasses
import pathlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

if not __package__:  # Run as a file.
    sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))

from examples import checkpoint, generate, llama
from examples.layers import Weights

SETTINGS: dict[str, dict[str, Any]] = {
    "By default": {},
    "With invariant attention": {"invariant": True},
    "With all else in blocks of 64 rows too": {"invariant": True, "block_rows": 64},
}


class Episodes(NamedTuple):
    """Each sample after its prompt, packed. The last three have an entry for each sampled token."""

    tokens: Any
    cu_lens: Any
    places: Any  # In `tokens`.
    logprobs: Any  # The sampler's.
    advantages: Any


def collect(
    config: llama.Config, weights: Weights, prompts: Sequence[list[int]], length: int, samples: int
) -> Episodes:
    """Samples answers. This reward favours tokens with low numbers, which are the common ones."""
    groups = generate.rollout(config, weights, prompts, length, samples=samples)
    tokens: list[int] = []
    cu_lens = [0]
    places: list[int] = []
    logprobs: list[float] = []
    advantages: list[float] = []
    for prompt, group in zip(prompts, groups, strict=True):
        rewards = np.array([-np.mean(sample.tokens) for sample in group])
        for sample, reward in zip(group, rewards, strict=True):
            tokens += prompt + sample.tokens
            cu_lens.append(len(tokens))
            places += range(len(tokens) - len(sample.tokens), len(tokens))
            logprobs += sample.logprobs
            advantages += [(reward - rewards.mean()) / (rewards.std() or 1)] * len(sample.tokens)
    return Episodes(*map(jnp.array, (tokens, cu_lens, places, logprobs, advantages)))


@jax.jit(static_argnames="config")
def train(
    config: llama.Config, weights: Weights, episodes: Episodes, learning_rate: float
) -> tuple[Weights, jax.Array, jax.Array]:
    """Returns the weights after a step, and the objective and log-probabilities before it."""

    def objective(weights: Weights) -> tuple[jax.Array, jax.Array]:
        logits = llama.score(config, weights, episodes.tokens, episodes.cu_lens)
        places = episodes.places
        logprobs = llama.logprobs(config, logits[places - 1], episodes.tokens[places])
        ratios = jnp.exp(logprobs - episodes.logprobs)  # Exactly 1 where the two agree.
        return (ratios * episodes.advantages).mean(), logprobs

    (value, logprobs), slopes = jax.value_and_grad(objective, has_aux=True)(weights)
    weights = jax.tree.map(lambda w, slope: w + learning_rate * slope, weights, slopes)
    return weights, value, logprobs


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=["Name a colour.", "Tell me a story."])
    checkpoint.add_arguments(parser)
    parser.add_argument("--max-new-tokens", type=checkpoint.positive, default=150)
    parser.add_argument("--samples", type=checkpoint.positive, default=8, help="for each prompt")
    parser.add_argument("--learning-rate", type=float, default=0.01)
    args = parser.parse_args(argv)
    plain, weights, tokenizer = checkpoint.from_arguments(args)
    prompts = [tokenizer.chat(checkpoint.SYSTEM, prompt) for prompt in args.prompts]

    device = jax.devices()[0].device_kind
    print(f"Log-probabilities that the sampler and the trainer share, on {device}:")
    for name, setting in SETTINGS.items():
        config = dataclasses.replace(plain, **setting)
        episodes = collect(config, weights, prompts, args.max_new_tokens, args.samples)
        stepped, before, logprobs = train(config, weights, episodes, args.learning_rate)
        gaps = np.abs(logprobs - episodes.logprobs)
        print(f"{name}: {(gaps == 0).sum()} of {gaps.size}, at most {gaps.max():.2g} apart")
    _, after, _ = train(config, stepped, episodes, args.learning_rate)
    print(f"One step took the objective from {before:.4f} to {after:.4f}.")


if __name__ == "__main__":
    main()
