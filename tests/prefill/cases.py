"""The table of prefill calls that every back end must get right."""

import itertools

import numpy as np

from tests.decode.cases import ODD_KINDS, QUANTIZED_KINDS, VECTORIZED_KINDS, sinks
from tests.support.problems import BF16, FP16, FP32, picker


def case(form, requests, *, call=None, **problem):
    """`problem` holds keywords for make_prefill, and `call` those for Prefill.run."""
    return {"form": form, "requests": requests, **problem}, call or {}


# Every kernel takes these. They are small enough for the interpreters.
CASES = {
    "dense": case("dense", [136], heads=(4, 2), spare=0),
    "dense_not_causal": case("dense", [(20, 200)] * 2, head_dim=128, causal=False, spare=0),
    "dense_padded": case(
        "dense",
        [(9, 150), (0, 40), (30, 20), (1, 170)],
        kv_starts=[135, 0, 0, 3],
        dtype=FP16,
        call={"sinks": sinks(4), "scale": -0.2},
    ),
    "packed": case("packed", [3, 67, 1, 0, 140], heads=(2, 2), head_dim=128),
    "packed_window": case(
        "packed", [(12, 150), (5, 7)], heads=(6, 1), head_dim=256, window=70, dtype=FP16
    ),
    "packed_fp8": case("packed", [(10, 141), (3, 5)], scales="none", causal=False),
    "paged_mixed": case(
        "paged", [(1, 130), (30, 300), (0, 9), (4, 0)], heads=(7, 1), page_size=64, spare=20
    ),
    "paged_split": case(
        "paged", [(3, 700), (2, 3)], head_dim=256, page_size=128, call={"sinks": sinks(4)}
    ),
    "paged_capped": case(
        "paged",
        [(15, 300)],
        heads=(10, 2),
        layout="interleaved",
        page_size=48,
        window=150,
        call={"soft_cap": 5.0, "scale": 0.3},
    ),
    "fp8_per_head": case(
        "paged", [(40, 200)], heads=(4, 2), head_dim=128, scales="head", layout="HND", page_size=64
    ),
    "fp8_one_consumer": case("paged", [(5, 150)], head_dim=256, scales="tensor", page_size=32),
    "fp8_per_token": case(
        "paged", [(20, 500), (1, 2)], scales="token", layout="heads_first", page_size=128
    ),
    "short_window": case(
        "paged", [(30, 333), (1, 20)], heads=(8, 1), window=128, page_size=64, call={"scale": -0.1}
    ),
    "vectorized": case("paged", [(40, 100), 7], layout="vectorized", page_size=128),
}

# The Mosaic kernel refuses these, with a reason that holds the given words.
BEYOND_MOSAIC = {
    "float32": (case("dense", [(300, 310), (2, 5)], dtype=FP32, heads=(6, 2)), "float32"),
    "head_dim_80": (case("packed", [100, 3], head_dim=80), "among 64/64, .* not 80/80"),
    "unequal_head_dims": (case("packed", [50], head_dim=128, value_dim=64), "not 128/64"),
    "pages_of_1": (case("paged", [(30, 70), 5], page_size=1, window=20), "page_size .* not 1"),
}


def _drawn_cases():
    """Every head size with every kind of keys, and the other options drawn at random."""
    rng = np.random.default_rng(0)
    pick = picker(rng)

    layouts = itertools.cycle(("NHD", "HND", "heads_first", "interleaved"))
    paged = [("paged", kind) for kind in (None, None, None, "tensor", "token", ("token", "head"))]
    contiguous = list(itertools.product(("dense", "packed"), (None, None, "none")))
    for i, (dim, (form, scales)) in enumerate(
        itertools.product((64, 128, 256), paged + contiguous)
    ):
        kv_heads = pick(1, 2, 3)
        q_heads = kv_heads * (pick(1, 3, 4, 5, 6, 7, 8) if kv_heads > 1 else pick(1, 12, 71))
        count, causal = pick(2, 5, 12), pick(True, True, True, False)
        q_lens = rng.lognormal(3.5, 1.5, count).astype(int).clip(0, 600)
        kv_lens = (q_lens + rng.lognormal(6, 1.5, count).astype(int) - 30).clip(0, 6000)
        problem = {
            "heads": (q_heads, kv_heads),
            "head_dim": dim,
            "scales": scales,
            "layout": next(layouts),
            "dtype": (BF16, FP16)[i % 2],
            "page_size": pick(16, 16, 32, 48, 64, 128, 256, 784),
            "causal": causal,
            "window": pick(None, None, 1, 100, 1024) if causal else None,
            "kv_starts": pick(None, rng.integers(0, 200, count)) if form == "dense" else None,
            "spare": pick(-kv_lens.max() % 8, 1 + -kv_lens.max() % 8, 200),
            "seed": i,
        }
        call = {"soft_cap": pick(None, None, 30.0), "sinks": pick(None, sinks(q_heads))}
        requests = [(1, 1), *zip(q_lens[1:], kv_lens[1:], strict=True)]
        yield f"drawn_{i}", case(form, requests, call=call, **problem)


GPU_CASES = dict(_drawn_cases()) | {
    f"vectorized_{i}": case("paged", [(200, 2900), (1, 70), 131], heads=(6, 2), seed=i, **kind)
    for i, kind in enumerate(VECTORIZED_KINDS)
}
GPU_CASES |= {
    name: case("paged", [(200, 2900), (1, 70), 131], **kind)
    for name, kind in QUANTIZED_KINDS.items()
}
GPU_CASES |= {
    f"vectorized_capped_{size}": case(
        "paged",
        [(200, 2900), 131],
        layout="vectorized",
        head_dim=size,
        window=700,
        call={"soft_cap": 30.0},
    )
    for size in (64, 128)
}
GPU_CASES |= {
    f"short_window_{form}_{window}": case(
        form,
        [(700, 2003), (1, 70), 131, (0, 9), (2, 0)],
        heads=(2 * group, 2),
        head_dim=head_dim,
        window=window,
        page_size=page_size,
        dtype=(BF16, FP16)[group % 2],
        call={"sinks": sinks(2 * group)},
    )
    for form in ("dense", "packed", "paged")
    for head_dim, window, group, page_size in (
        (64, 1, 3, 48),
        (64, 128, 8, 16),
        (64, 1000, 1, 784),
        (64, 130, 4, 32),
        (128, 512, 4, 64),
    )
}
# With no lengths, the plan is made while tracing. These are dealt out, counted, and split.
GPU_CASES |= {
    f"static_{name}": case("dense", [request] * size, heads=(16, 2), spare=0, **problem)
    for name, request, size, problem in (
        ("short", (600, 600), 3, {}),
        ("window", (1001, 1001), 2, {"window": 128}),
        ("chunk", (40, 9000), 1, {}),
        ("many", (384, 384), 80, {}),
    )
}
GPU_BEYOND_MOSAIC = {
    f"odd_{i}": case("paged", [(200, 900), (1, 70), 131], heads=(6, 2), seed=i, **kind)
    for i, kind in enumerate(ODD_KINDS)
}
