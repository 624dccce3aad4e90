"""The table of decode calls that every back end must get right."""

import itertools

import numpy as np

from tests.support.problems import BF16, E5M2, FP16, FP32, INT8, picker


def case(lens, *, call=None, **problem):
    """`problem` holds keywords for make_problem, and `call` those for Problem.decode."""
    return {"lens": lens, **problem}, call or {}


def sinks(heads):
    return np.linspace(-2, 6, heads, dtype=np.float32)


# Every kernel takes these. They are small enough for the interpreters.
CASES = {
    "bf16": case([300, 0, 17], heads=(8, 2), head_dim=128),
    "fp16_group_6": case([330], heads=(6, 1), head_dim=256, page_size=64, dtype=FP16),
    "hnd_group_3": case([513, 5], heads=(6, 2), layout="HND", q_len=2, page_size=48),
    "heads_first_group_5": case([70, 400], heads=(10, 2), layout="heads_first", page_size=128),
    "interleaved_group_7": case([130, 64], heads=(14, 2), layout="interleaved", q_len=3),
    "group_71": case([200], heads=(71, 1), call={"num_splits": 2, "sinks": sinks(71)}),
    "two_consumers": case([90, 4], heads=(16, 1), q_len=5, head_dim=128, page_size=32),
    "pages_of_784": case([800], head_dim=128, page_size=784, window=150, q_len=8),
    "window_planned": case([700, 30], window=333, q_len=4, page_size=64, call={"plan": {}}),
    "cap_and_scale": case([150, 9], dtype=FP16, call={"soft_cap": 5.0, "scale": 0.3}),
    "cap_far_above_the_logits": case([40], window=3, q_len=2, call={"soft_cap": 1e4}),
    "plan_of_34_requests": case(
        [400, *range(33)], page_size=128, call={"plan": {"num_workers": 7}, "sinks": sinks(4)}
    ),
    "max_splits": case([900, 1], page_size=128, call={"plan": {"max_splits": 2}}),
    "hint_too_low": case([500, 20], page_size=64, call={"max_kv_len": 16}),
    "odd_split_size": case([250, 99], window=120, q_len=2, call={"split_size": 50}),
    "many_pieces": case([290, 40], heads=(2, 1), call={"split_size": 16, "sinks": sinks(2)}),
    "fp8_unscaled": case([140], scales="none", dtype=FP16),
    "fp8_per_tensor": case([520], scales="tensor", head_dim=128, page_size=64),
    "fp8_per_head": case([100, 3], scales="head", heads=(4, 2), head_dim=256, layout="HND"),
    "fp8_per_token": case(
        [600, 0, 2], scales="token", heads=(16, 1), head_dim=128, page_size=128, q_len=4
    ),
    "fp8_small_pages": case(
        [260],
        scales="token",
        heads=(4, 2),
        layout="interleaved",
        window=140,
        call={"soft_cap": 8.0, "num_splits": 2, "sinks": sinks(4)},
    ),
    "fp8_mixed_scales": case([150], scales=("head", "token"), heads=(2, 2), page_size=32),
    "int8": case([150, 3], scales=("tensor", "token"), quantized=INT8, page_size=64),
    "e5m2": case([150, 3], scales=("token", "head"), quantized=E5M2, heads=(4, 2), page_size=64),
    "vectorized": case([100, 7], layout="vectorized", heads=(4, 2), window=42),
    "vectorized_transposed_fp8": case(
        [300], layout="vectorized", transposed_v=True, scales="token", heads=(20, 1), page_size=48
    ),
}

# The Mosaic kernel refuses these, with a reason that holds the given words.
BEYOND_MOSAIC = {
    "float32": (case([300, 0, 17], dtype=FP32, heads=(6, 2), q_len=2), "float32"),
    "float32_fp8": (case([90], dtype=FP32, scales="token"), "float32"),
    "head_dim_80": (case([100, 3], head_dim=80), "among 64/64, .* not 80/80"),
    "head_dim_96": (case([100], head_dim=96, call={"split_size": 32}), "not 96"),
    "unequal_head_dims": (case([100], head_dim=128, value_dim=64), "not 128/64"),
    "pages_of_1": (case([70, 5], page_size=1, window=20), "page_size .* not 1"),
    "pages_of_8_head_dim_512": (case([90], page_size=8, head_dim=512, dtype=FP16), "not 8"),
    "another_dtype": (case([70], q_dtype=FP16), "in q's dtype"),
    "65_tokens": (case([90, 5], q_len=65, heads=(1, 1)), "at most 64 query tokens"),
    "vectorized_512": (case([40], layout="vectorized", head_dim=512), "up to a head size of 256"),
}


def _drawn_cases():
    """Every head size, cache kind and layout together, with the other options drawn at random."""
    rng = np.random.default_rng(0)
    pick = picker(rng)

    kinds = (None, None, "tensor", "head", "token", ("token", "tensor"))
    layouts = ("NHD", "HND", "heads_first", "interleaved")
    for i, (dim, scales, layout) in enumerate(itertools.product((64, 128, 256), kinds, layouts)):
        kv_heads = pick(1, 2, 3, 8)
        q_heads = kv_heads * (pick(1, 3, 4, 5, 6, 7, 8, 16) if kv_heads > 1 else pick(12, 32, 71))
        lens = [0, *rng.lognormal(6, 1.3, pick(2, 6, 40)).astype(int).clip(0, 9000)]
        call = pick({}, {}, {"plan": {}}, {"num_splits": 5}, {"split_size": 256}) | {
            "soft_cap": pick(None, None, 30.0),
            "sinks": pick(None, sinks(q_heads)),
        }
        yield (
            f"drawn_{i}",
            case(
                rng.permutation(lens),
                heads=(q_heads, kv_heads),
                head_dim=dim,
                scales=scales,
                layout=layout,
                dtype=(BF16, FP16)[(i // 4 + i) % 2],
                q_len=1 + i % 8 if i % 3 else 1,
                page_size=pick(16, 16, 32, 48, 64, 128, 256, 784),
                window=pick(None, None, 1, 100, 1024),
                seed=i,
                call=call,
            ),
        )


def _drawn_beyond_mosaic():
    """What only Triton's kernel takes, at sizes that split, with shapes drawn at random."""
    rng = np.random.default_rng(1)
    for i, kind in enumerate(ODD_KINDS):
        lens, group = [0, *rng.integers(1, 6000, 4)], int(rng.choice([1, 5, 8, 24]))
        shape = {"heads": (2 * group, 2), "q_len": 1 + i % 3, "window": (None, 1000)[i % 2]}
        yield f"odd_{i}", case(lens, **kind, **shape, seed=i, call=({}, {}, {"plan": {}})[i % 3])


def _vectorized_kinds():
    """Both forms of V at each head size and dtype. Page sizes take turns, to meet each swizzle."""
    page_sizes = itertools.cycle((16, 32, 48, 64, 128, 256, 784))
    sizes = (64, 64), (128, 128), (192, 128), (256, 256)
    for transposed_v, scales, (head_dim, value_dim) in itertools.product(
        (False, True), (None, "token"), sizes
    ):
        kind = {"layout": "vectorized", "transposed_v": transposed_v, "scales": scales}
        yield kind | {"head_dim": head_dim, "value_dim": value_dim, "page_size": next(page_sizes)}


VECTORIZED_KINDS = list(_vectorized_kinds())
_LATENT = {"layout": "latent", "heads": (20, 1), "head_dim": 576, "value_dim": 512}
QUANTIZED_KINDS = {
    f"{dtype.__name__}_{i}": {"quantized": dtype, "heads": (8, 2)} | kind
    for dtype in (INT8, E5M2)
    for i, kind in enumerate(
        [
            {"scales": "token", "head_dim": 128},
            {"scales": "token", "head_dim": 128, "layout": "interleaved", "page_size": 64},
            {"scales": "head", "head_dim": 256, "layout": "HND", "dtype": FP16},
            {"scales": "none", "layout": "heads_first"},
            {"scales": "tensor", "layout": "vectorized", "transposed_v": True},
            {"scales": "token", "call": {"scale": 0.05}, **_LATENT},
        ]
    )
}
ODD_KINDS = [
    {"dtype": FP32, "head_dim": 256, "page_size": 64},
    {"dtype": FP32, "head_dim": 96, "layout": "vectorized", "transposed_v": True, "page_size": 4},
    {"head_dim": 80, "page_size": 2, "layout": "HND"},
    {"head_dim": 96, "page_size": 1, "scales": "token", "dtype": FP16},
    {"head_dim": 192, "value_dim": 128, "page_size": 7, "layout": "heads_first"},
    {"head_dim": 512, "page_size": 8, "layout": "interleaved"},
    {"head_dim": 20, "page_size": 32},
    {"head_dim": 128, "layout": "vectorized", "page_size": 128, "scales": "token"},
    {"head_dim": 128, "layout": "vectorized", "transposed_v": True, "scales": "head"},
    {"head_dim": 64, "layout": "vectorized", "transposed_v": True, "page_size": 64},
    {"head_dim": 64, "layout": "vectorized", "page_size": 12, "dtype": FP16},
]
GPU_CASES = dict(_drawn_cases()) | {"tabled_plan": case([4000, *range(300)], call={"plan": {}})}
GPU_CASES |= {
    f"vectorized_{i}": case([0, 5001, 70, 900], heads=(2 * (4, 16, 40)[i % 3], 2), seed=i, **kind)
    for i, kind in enumerate(VECTORIZED_KINDS)
}
GPU_CASES |= {
    name: case([0, 5001, 70, 900], q_len=1 + i % 2 * 7, **kind)
    for i, (name, kind) in enumerate(QUANTIZED_KINDS.items())
}
GPU_BEYOND_MOSAIC = dict(_drawn_beyond_mosaic()) | {
    # Hopper reorders the channels of these, padding included.
    f"tall_fp8_{k}_{v}": case(
        [700, 9], heads=(group, 1), q_len=4, head_dim=k, value_dim=v, scales="token", page_size=page
    )
    for k, v, group, page in ((96, 96, 16, 64), (192, 128, 12, 128), (128, 80, 32, 8))
}


def _long(workers, call=None, **problem):
    """With so few workers, each split takes many turns of the main loop."""
    tall = {"heads": (16, 1), "q_len": 4, "head_dim": 128, "scales": "token"}
    call = {"plan": {"num_workers": workers}} | (call or {})
    return case([0, 20001, 300, 9000], call=call, **tall | problem)


GPU_BEYOND_MOSAIC |= {
    "long_pages_of_128": _long(2, page_size=128),
    "long_cut_inside_a_tile": _long(3, page_size=256, dtype=FP16),
    "long_48_rows": _long(3, page_size=16, heads=(24, 2), layout="HND"),
    "long_every_option": _long(
        1, {"soft_cap": 8.0, "sinks": sinks(16)}, page_size=48, window=15000
    ),
    "long_padded_head": _long(2, page_size=1, head_dim=96, scales="head"),
    "long_unscaled": _long(3, page_size=64, scales="none", layout="interleaved"),
}
