"""The masked calls that every back end must get right."""

import functools
import itertools

import numpy as np

from tests.decode.cases import sinks
from tests.masks.problems import RANGES, ranged_decode, ranged_prefill, tree_decode
from tests.prefill.problems import make_prefill
from tests.support.problems import FP16, INT8, make_problem, picker


def case(make, *args, call=None, **problem):
    return functools.partial(make, *args, **problem), call or {}


_LATENT = {"layout": "latent", "head_dim": 576, "value_dim": 512}

# They are small enough for the interpreters.
CASES = {
    "prefill_islands": case(ranged_prefill, "islands", "paged", [(12, 1100), (2, 0)], page_size=64),
    "prefill_dense_wild": case(
        ranged_prefill, "wild", "dense", [(9, 150), (0, 9)], kv_starts=[20, 0], heads=(2, 1)
    ),
    "prefill_packed_chunks": case(ranged_prefill, "chunks", "packed", [(20, 210), 3]),
    # Its requests are so many that Mosaic's kernel has a second program, for short ranges.
    "prefill_one_head": case(
        ranged_prefill, "both sides", "packed", [(140, 268), *[0] * 12], heads=(1, 1)
    ),
    "prefill_both_sides": case(make_prefill, "packed", [(30, 200), (9, 4)], causal=False, window=9),
    "decode_islands": case(
        ranged_decode, "islands", [400, 0], q_len=4, page_size=64, call={"sinks": sinks(4)}
    ),
    "decode_chunks": case(ranged_decode, "chunks", [930, 7], page_size=64, call={"split_size": 96}),
    "tree_across_tiles": case(
        tree_decode, [150, 20], (3, 39), q_len=40, window=5, heads=(1, 1), page_size=64
    ),
    "tree_planned": case(tree_decode, [390], q_len=9, page_size=128, call={"plan": {}}),
}

_KINDS = [
    {"head_dim": 64},
    {"head_dim": 128},
    {"head_dim": 128, "scales": "token"},
    {"head_dim": 256, "dtype": FP16, "layout": "HND"},
    {"head_dim": 192, "value_dim": 128},
    {"head_dim": 512},
    {"head_dim": 64, "scales": "token", "quantized": INT8, "layout": "interleaved"},
    {"head_dim": 128, "layout": "vectorized", "transposed_v": True},
    _LATENT,
    _LATENT | {"scales": "token"},
]


def _drawn_cases():
    """Every kind of cache under each kind of mask, with the other options drawn at random."""
    rng = np.random.default_rng(0)
    pick = picker(rng)
    ranges = itertools.cycle(RANGES)

    def drawn(make, *args, kind, call=(), **problem):
        kv_heads = 1 if kind.get("layout") == "latent" else pick(1, 2)
        heads = kv_heads * pick(1, 3, 4, 8, 20), kv_heads
        logits = {"scale": 0.06, "sinks": pick(None, sinks(heads[0]))}
        logits["soft_cap"] = pick(None, None, None, 30.0)
        shape = {"heads": heads, "page_size": pick(16, 48, 64, 256)}
        return case(make, *args, call=logits | dict(call), **shape, **kind, **problem)

    requests = [(300, 2900), (1, 70), 231, (0, 9), (5, 0), (3, 9000)]
    lens = [0, 5001, 70, 3, 1030]
    for i, kind in enumerate(_KINDS):
        yield f"paged_{i}", drawn(ranged_prefill, next(ranges), "paged", requests, kind=kind)
        splits = pick({}, {}, {"num_splits": 3}, {"split_size": 200})
        shape = {"kind": kind, "call": splits, "q_len": pick(1, 2, 5, 32)}
        yield f"decode_{i}", drawn(ranged_decode, next(ranges), lens, **shape)
        splits = pick({}, {"plan": {}}, {"split_size": 200})
        shape = {"kind": kind, "call": splits, "q_len": (3, 16, 33, 64, 7)[i % 5]}
        yield f"tree_{i}", drawn(tree_decode, lens, (1,), window=pick(None, 4, 700), **shape)
    for i, name in enumerate(RANGES):
        form = ("dense", "packed")[i % 2]
        kind = _KINDS[(0, 1, 3, 1)[i % 4]]
        yield f"{form}_{name}", drawn(ranged_prefill, name, form, requests[:5], kind=kind)
    for name, request in (("scattered", 700), ("blocks", (40, 9000)), ("window", 5000)):
        shape = {"kind": _KINDS[1], "spare": 0}
        yield f"static_{name}", drawn(ranged_prefill, name, "dense", [request] * 2, **shape)
    for i, (form, window) in enumerate(
        (("dense", 65), ("packed", 1), ("paged", 257), ("paged", 900))
    ):
        shape = {"kind": _KINDS[i], "causal": False, "window": window}
        yield f"both_sides_{window}", drawn(make_prefill, form, [*requests[:5], (40, 20)], **shape)
    for head_dim, heads in ((64, (16, 2)), (128, (6, 2))):
        shape = {"head_dim": head_dim, "heads": heads, "q_len": 50}
        yield f"tall_tree_{head_dim}", case(tree_decode, lens, (1, 49), window=300, **shape)
        yield f"tall_ranges_{head_dim}", case(ranged_decode, "scattered", lens, **shape)
    for q_len in (9, 64):
        yield f"chain_{q_len}", drawn(make_problem, lens, kind=_KINDS[1], q_len=q_len, window=900)


GPU_CASES = dict(_drawn_cases())
