"""The table of selections that every back end must get right."""

import itertools

import numpy as np

from tests.support.problems import BF16, E5M2, FP8, FP16, FP32, INT8, INT32_MAX, picker


def case(counts, top_k, **problem):
    return {"counts": counts, "top_k": top_k, **problem}


_DEEPSEEK = {"heads": 64, "width": 128, "scales": "token", "q_dtype": FP8, "page_size": 64}

# Every kernel takes these. They are small enough for the interpreters.
CASES = {
    "deepseek": case([200, 0, 9, 70], 9, **_DEEPSEEK),
    "chunks_and_bad_requests": case(
        [129, 130, 131, 50, 4, 90, -3, 90],
        5,
        request_ids=[1, 1, 1, -1, 0, 0, 0, INT32_MAX],
        heads=20,
        page_size=3,
        weights=None,
    ),
}

# The Mosaic kernel refuses these, with a reason that holds the given words.
BEYOND_MOSAIC = {
    "float32": (case([100, 7], 8, dtype=FP32), "float32"),
    "size_80": (case([100, 7], 8, width=80, scales="tensor", weights=BF16), "not 80"),
}

_KINDS = (
    {},
    {"dtype": FP16},
    {"q_dtype": FP8},
    {"scales": "token"},
    {"scales": "token", "q_dtype": FP8},
    {"scales": "tensor", "q_dtype": FP16, "quantized": INT8},
    {"scales": "none", "q_dtype": E5M2, "quantized": E5M2},
)


def _drawn_cases():
    """Every head size with every kind of cache, and the other options drawn at random."""
    rng = np.random.default_rng(0)
    pick = picker(rng)
    heads = itertools.cycle((4, 64, 16, 32, 5, 48, 8, 24))
    for i, (width, kind) in enumerate(itertools.product((64, 128, 256), _KINDS)):
        lens = rng.lognormal(8, 1.3, 6).astype(int).clip(0, 20000)
        request_ids = None
        if i % 2:
            new = rng.integers(1, 20, len(lens))
            request_ids = np.repeat(np.arange(len(lens)), new)
            lens = np.concatenate([n + np.arange(t) for n, t in zip(lens, new, strict=True)])
        problem = {
            "request_ids": request_ids,
            "heads": next(heads),
            "width": width,
            "page_size": pick(1, 16, 64, 784),
            "weights": pick(None, BF16, FP32, FP32),
            "seed": i,
        }
        yield f"drawn_{i}", case(lens, pick(1, 100, 512, 2048, 4096), **problem | kind)


GPU_CASES = dict(_drawn_cases()) | {
    "around_each_size": case(
        [n + d for n in (2048, 8192, 32768) for d in (-1, 0, 1)], 2048, request_ids=[0] * 9
    ),
    "in_parts": case([200_000, 70_000, 32_769, 3000, 100, 0], 2048, **_DEEPSEEK),
    "a_million": case([2**20 - 5], 4096, scales="token", page_size=64),
    "in_rounds": case(np.arange(1100) + 2000, 2048, request_ids=[0] * 1100, **_DEEPSEEK),
    "decode_in_rounds": case(np.arange(601) % 300, 100),
}
