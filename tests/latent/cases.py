"""Calls on latent caches, and on ordinary ones with the head sizes that share their kernels."""

import itertools

import numpy as np

from tests.decode.cases import case as decode_case
from tests.decode.cases import sinks
from tests.decode.sparse_cases import case as sparse_case
from tests.prefill.cases import case as prefill_case
from tests.support.problems import BF16, FP16, FP32, picker

SCALE = 0.05
WIDTHS = ((512, 64), (512, 0), (256, 64))


def latent(heads, width=WIDTHS[0], *, call=None, **problem):
    """Returns the keywords of a case on a latent cache. `width` is the latent and rotary sizes."""
    shape = {"heads": (heads, 1), "head_dim": sum(width), "value_dim": width[0], "page_size": 64}
    return {"layout": "latent", "call": {"scale": SCALE} | (call or {})} | shape | problem


_EXPANDED = {"head_dim": 192, "value_dim": 128}

# Every kernel takes these. They are small enough for the interpreters.
DECODE = {
    "12_heads": decode_case([200, 0, 17], **latent(12, page_size=16, call={"sinks": sinks(12)})),
    "20_heads_planned": decode_case(
        [330, 5], **latent(20, call={"plan": {"num_workers": 3}, "sinks": sinks(20)})
    ),
    "96_heads_fp8": decode_case([130], **latent(96, scales="token", page_size=32)),
    "16_heads_fp8": decode_case([200, 3], **latent(16, scales="token")),
    "no_rotary_part": decode_case(
        [260],
        q_len=3,
        window=150,
        dtype=FP16,
        **latent(8, (512, 0), call={"split_size": 128, "soft_cap": 5.0}),
    ),
    "latent_of_256": decode_case([150, 9], **latent(32, (256, 64), scales="tensor", page_size=48)),
    "many_pieces": decode_case([280], **latent(1, page_size=16, call={"split_size": 16})),
    "ds_mla": decode_case([130, 0], q_len=2, **latent(3, scales="any ds_mla", page_size=5)),
    "keys_of_192": decode_case([150, 9], heads=(8, 2), scales="token", **_EXPANDED),
    "heads_of_512": decode_case([150], heads=(8, 2), head_dim=512, page_size=64),
    "heads_of_512_fp8": decode_case([70], heads=(8, 1), head_dim=512, q_len=2, scales="token"),
}

PREFILL = {
    "chunks_and_decode": prefill_case(
        "paged", [(5, 200), (1, 70), (0, 9)], **latent(20, call={"sinks": sinks(20)})
    ),
    "split_fp8": prefill_case("paged", [(2, 600)], **latent(12, scales="token")),
    "latent_of_256": prefill_case(
        "paged", [(9, 150)], window=70, dtype=FP16, **latent(12, (256, 64), page_size=16)
    ),
    "keys_of_192": prefill_case("packed", [(70, 140), 3], heads=(2, 2), **_EXPANDED),
    "heads_of_512": prefill_case("dense", [(20, 140)], heads=(4, 1), head_dim=512),
}

SPARSE = {"ds_mla": sparse_case([300], 150, **latent(20, scales="ds_mla"))}

# The Mosaic kernel refuses these, with a reason that holds the given words.
BEYOND_MOSAIC = {
    "float32": (decode_case([100, 7], dtype=FP32, **latent(4, (64, 16))), "float32"),
    "odd_width": (decode_case([100, 7], **latent(5, (80, 24))), "576/512, not 104/80"),
    "pages_of_1": (decode_case([70, 5], **latent(4, page_size=1)), "page_size .* not 1"),
}

_KINDS = (None, None, "tensor", "token")
_HEADS = (1, 4, 8, 12, 16, 20, 32, 64, 96, 128)


def _drawn_options(pick, heads):
    return {"soft_cap": pick(None, None, 30.0), "sinks": pick(None, sinks(heads))}


def _drawn_shapes(pick):
    """Yields each number of heads on each kind of latent, and then the ordinary head sizes."""
    for heads, scales in itertools.product(_HEADS, (None, "token")):
        yield latent(heads, scales=scales)
    for width, scales, heads in itertools.product(WIDTHS, _KINDS[1:], (7, 40)):
        yield latent(heads, width, scales=scales)
    for sizes, scales, group in itertools.product(
        (_EXPANDED, {"head_dim": 512}), _KINDS[1:], (2, 24)
    ):
        kv_heads = pick(1, 3)
        layout = pick("NHD", "HND", "heads_first")
        yield {"heads": (group * kv_heads, kv_heads), "scales": scales, "layout": layout} | sizes


def _ds_mla_shapes():
    for heads, scales in zip(_HEADS, itertools.cycle(("ds_mla", "any ds_mla"))):
        yield latent(heads, scales=scales)


def _drawn_decode():
    rng = np.random.default_rng(0)
    pick = picker(rng)
    for i, shape in enumerate(itertools.chain(_drawn_shapes(pick), _ds_mla_shapes())):
        lens = [0, *rng.lognormal(6, 1.3, pick(1, 5, 12)).astype(int).clip(0, 5000)]
        call = pick({}, {}, {"plan": {}}, {"num_splits": 5}, {"split_size": 256})
        problem = {
            "call": shape.get("call", {}) | call | _drawn_options(pick, shape["heads"][0]),
            "dtype": pick(BF16, BF16, FP16),
            "q_len": 1 + i % 8 if i % 3 == 2 else 1,
            "page_size": pick(16, 32, 48, 64, 128, 784),
            "window": pick(None, None, None, 1, 100, 1024),
            "seed": i,
        }
        yield f"drawn_{i}", decode_case(rng.permutation(lens), **shape | problem)


def _drawn_prefill():
    rng = np.random.default_rng(1)
    pick = picker(rng)
    paged = [("paged", shape) for shape in _drawn_shapes(pick)][10:]
    contiguous = [
        (form, {"heads": (6, 2), "scales": scales} | sizes)
        for form in ("dense", "packed")
        for scales in (None, "none")
        for sizes in (_EXPANDED, {"head_dim": 512})
    ]
    for i, (form, shape) in enumerate(paged[::2] + paged[1::6] + contiguous):
        q_lens = rng.lognormal(3, 1.2, 3).astype(int).clip(0, 150)
        kv_lens = (q_lens + rng.lognormal(6, 1.3, 3).astype(int) - 30).clip(0, 3000)
        causal = pick(True, True, True, False)
        problem = {
            "call": shape.get("call", {}) | _drawn_options(pick, shape["heads"][0]),
            "dtype": pick(BF16, BF16, FP16),
            "page_size": pick(16, 32, 48, 64, 128),
            "causal": causal,
            "window": pick(None, None, 100) if causal else None,
            "spare": pick(-kv_lens.max() % 8, 1 + -kv_lens.max() % 8),
            "seed": i,
        }
        requests = [(1, 900), *zip(q_lens, kv_lens, strict=True)]
        yield f"drawn_{i}", prefill_case(form, requests, **shape | problem)


def _drawn_sparse():
    rng = np.random.default_rng(2)
    pick = picker(rng)
    shapes = list(_drawn_shapes(pick))
    for i, shape in enumerate([*shapes[:20:3], *shapes[20::2], *shapes[39::2], *_ds_mla_shapes()]):
        call = pick({}, {}, {"split_size": 256}) | _drawn_options(pick, shape["heads"][0])
        problem = {
            "call": shape.get("call", {}) | call,
            "request_ids": rng.integers(-1, 3, pick(1, 7, 7, 80 if shape["heads"][0] < 96 else 9)),
            "dtype": pick(BF16, BF16, FP16),
            "page_size": pick(1, 16, 64),
            "by_head": pick(False, True),
            "seed": i,
        }
        yield f"drawn_{i}", sparse_case([900, 2000, 30], pick(64, 300, 515), **shape | problem)


GPU_DECODE = dict(_drawn_decode()) | {
    # Each takes another line: even splits, whole requests, and the planner's tables.
    "equal_lengths": decode_case([900] * 7, **latent(128)),
    "whole_requests": decode_case([200, 190] * 66, **latent(20)),
    "tabled": decode_case([1000, *range(300)], **latent(20)),
    "tabled_and_even": decode_case([70] * 390, **latent(4)),
    "deep_merge": decode_case([9000], **latent(128, call={"sinks": sinks(128)})),
}
GPU_PREFILL = dict(_drawn_prefill())
GPU_SPARSE = dict(_drawn_sparse())
