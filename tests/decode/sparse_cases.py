"""The table of sparse calls that every back end must get right."""

import itertools

import numpy as np

from tests.decode.cases import sinks
from tests.support.problems import BF16, FP16, FP32, INT32_MAX, picker


def case(lens, selection, *, call=None, **problem):
    """`problem` holds keywords for make_sparse, and `call` those for Sparse.run."""
    return {"lens": lens, "selection": selection, **problem}, call or {}


# Every kernel takes these. They are small enough for the interpreters.
CASES = {
    "pages_of_784": case([900], 259, heads=(6, 1), head_dim=256, page_size=784, dtype=FP16),
    "shared_and_bad_requests": case(
        [90, 0, 40],
        70,
        request_ids=[2, -1, 0, 1, 3, INT32_MAX, 2],
        page_size=1,
        call={"sinks": sinks(4)},
    ),
    "capped_in_halves": case(
        [300],
        100,
        heads=(6, 2),
        head_dim=128,
        layout="interleaved",
        page_size=3,
        call={"split_size": 50, "soft_cap": 5.0, "scale": -0.3},
    ),
    "fp8_per_token": case(
        [200, 7], 200, scales="token", heads=(4, 2), layout="heads_first", by_head=True
    ),
    "fp8_per_head": case([60], 1, invalid=0, scales="head", heads=(2, 2), layout="HND", dtype=FP16),
}

# The Mosaic kernel refuses these, with a reason that holds the given words.
BEYOND_MOSAIC = {
    "float32": (case([300, 17], 90, dtype=FP32, heads=(6, 2)), "float32"),
    "head_dim_96": (case([100], 40, head_dim=96, value_dim=80), "not 96"),
    "vectorized": (case([100, 7], 33, layout="vectorized", heads=(4, 2)), "vectorized"),
    "vectorized_transposed_fp8": (
        case(
            [100],
            50,
            heads=(2, 2),
            by_head=True,
            layout="vectorized",
            transposed_v=True,
            scales=("tensor", "token"),
        ),
        "vectorized",
    ),
}


def _drawn_cases():
    """Every head size with every kind of cache, and the other options drawn at random."""
    rng = np.random.default_rng(0)
    pick = picker(rng)

    layouts = itertools.cycle(("NHD", "HND", "heads_first", "interleaved"))
    kinds = (None, None, "tensor", "token", ("token", "head"))
    for i, (dim, scales) in enumerate(itertools.product((64, 128, 256), kinds)):
        kv_heads = pick(1, 2, 3)
        q_heads = kv_heads * (pick(1, 2, 4, 5, 7, 8) if kv_heads > 1 else pick(6, 32, 71))
        yield (
            f"drawn_{i}",
            case(
                rng.integers(1, 3000, 3),
                pick(63, 64, 65, 700, 2051),
                request_ids=rng.integers(-1, 4, pick(2, 16, 150)),
                heads=(q_heads, kv_heads),
                head_dim=dim,
                scales=scales,
                layout=next(layouts),
                dtype=(BF16, FP16)[i % 2],
                page_size=pick(1, 5, 16, 64, 784),
                by_head=i % 3 == 0,
                seed=i,
                call=pick({}, {}, {"split_size": 256})
                | {"soft_cap": pick(None, None, 30.0), "sinks": pick(None, sinks(q_heads))},
            ),
        )


GPU_CASES = dict(_drawn_cases())
