"""Cases with no target of their own, which check that the tuning rules hold for other shapes."""

import itertools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from bench import decode, kda, prefill, sparse
from bench.case import Case

_HEADS = ((28, 4), 128), ((64, 8), 64), ((16, 2), 256)  # With their size.
_BATCHES = 3, 48, 130
_MEAN_CONTEXT = 4096
_PROMPT_TOKENS = 8192  # In a whole batch.
_PAGE = 16


def _log_normal(size: int, mean: float) -> list[int]:
    """Returns lengths whose logarithms have a standard deviation of 1."""
    draws = np.random.default_rng(size).lognormal(size=size)
    return np.ceil(draws * (mean / draws.mean())).astype(int).tolist()


def _cases(heads: tuple[int, int], head_dim: int, size: int) -> Iterator[Case]:
    def shape(workload: str) -> tuple[str, str, tuple[int, int], int, int]:
        name = f"{size}, heads {heads[0]}/{heads[1]}, D {head_dim}"
        return f"off-table {workload}", name, heads, head_dim, _PAGE

    contexts = tuple((1, n) for n in _log_normal(size, _MEAN_CONTEXT))
    prompts = tuple((n, n) for n in _log_normal(size, _PROMPT_TOKENS / size))
    both = "ours", "FlashInfer"
    yield prefill.Prefill(*shape("prefill"), prompts, columns=(*both, "cuDNN dense", "matmul"))
    yield decode.Decode(*shape("decode"), contexts, columns=(*both, "cuDNN paged", "read"))
    yield decode.Decode(*shape("FP8 decode"), contexts, fp8=True, columns=(*both, "read"))
    yield sparse.Sparse(*shape("sparse"), size, 2048, 8192, jnp.bfloat16, columns=(*both, "read"))
    name, columns = f"{size}, heads {heads[1]}/{heads[0]}", ("ours", "FLA vk", "FLA kv", "copy")
    yield kda.Decode("off-table KDA", name, heads[::-1], 128, None, size, columns=columns)


CASES = [case for x, size in itertools.product(_HEADS, _BATCHES) for case in _cases(*x, size)]
SMALL_CASES: list[Case] = []
