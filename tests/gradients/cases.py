"""The table of prefill calls whose gradients every back end must get right."""

import numpy as np

from tests.decode.cases import sinks
from tests.masks.problems import RANGES
from tests.prefill.cases import case
from tests.support.problems import BF16, FP16, FP32, picker

# A sink's gradient is one number for each head. It takes many to compare two errors fairly.
_MANY_HEADS = {"heads": (64, 2), "call": {"sinks": sinks(64)}}

CASES = {
    "dense": case("dense", [136], heads=(4, 2), spare=0),
    "not_causal": case("dense", [(20, 200)] * 2, head_dim=128, causal=False, spare=0),
    "padded": case(
        "dense",
        [(9, 150), (0, 40), (30, 20)],
        kv_starts=[135, 0, 0],
        heads=(3, 1),
        dtype=FP16,
        call={"scale": -0.2},
    ),
    "packed": case("packed", [3, 67, 1, 0, 140], heads=(2, 2), head_dim=128),
    "packed_window": case("packed", [(12, 150), (5, 7)], heads=(6, 1), head_dim=256, window=70),
    "both_sides": case("dense", [200], heads=(1, 1), causal=False, window=30),
    "keys_of_192": case("packed", [70, 9], heads=(2, 2), head_dim=192, value_dim=128),
    "capped": case("dense", [(30, 140)], call={"soft_cap": 3.0, "scale": np.array(0.2, FP32)}),
    "sinks": case("packed", [(5, 3), (4, 30)], **_MANY_HEADS),
    "scattered": case("packed", [(20, 300), 9], ranges="scattered"),
    "islands": case("dense", [(30, 400), 20], ranges="islands", kv_starts=[2, 0]),
    "split": case("dense", [(150, 100)], heads=(8, 1), causal=False, spare=0),
}

# XLA's backward pass serves these, after any back end's forward pass.
BEYOND_MOSAIC = {
    "float32": case("packed", [(40, 300), 3], dtype=FP32, window=200, call={"soft_cap": 30.0}),
    "head_of_80": case("dense", [(33, 50), 7], heads=(7, 1), head_dim=80),
    "values_wider_than_keys": case("dense", [40], head_dim=32, value_dim=96),
    "head_of_512": case("packed", [20, 5], heads=(2, 1), head_dim=512),
}


def _drawn(seed):
    rng = np.random.default_rng(seed)
    pick = picker(rng)
    head_dim, value_dim = [(64, 64), (128, 128), (192, 128), (256, 256)][seed % 4]
    heads = pick((4, 4), (8, 2), (7, 1), (10, 2), (64, 8))
    most = 300 if heads[0] == 64 else 1200
    lengths = [*rng.integers(most, size=6), 1, 63, 64, 65, 127, 128, 129, 256]
    requests = [(n := pick(*lengths), pick(n, n, pick(*lengths))) for _ in range(pick(1, 3, 5))]
    form = pick("dense", "packed")
    mask = pick(
        {},
        {"causal": False},
        {"window": pick(2, 100, 513)},
        {"window": 70, "causal": False},
        {"ranges": pick(*(name for name in RANGES if name != "own key"))},
    )
    if form == "dense" and pick(False, True):
        mask["kv_starts"] = rng.integers(150, size=len(requests) + 1)
    call = {"soft_cap": pick(None, None, 5.0, 50.0), "scale": pick(None, None, -0.07)}
    call["sinks"] = sinks(64) if heads[0] == 64 else None
    sizes = {"heads": heads, "head_dim": head_dim, "value_dim": value_dim}
    return case(form, [most // 2, *requests], dtype=pick(BF16, FP16), call=call, **sizes, **mask)


GPU_CASES = {f"drawn_{seed}": _drawn(seed) for seed in range(48)} | {
    f"many_turns_{size}": case("dense", [1024] * 3, heads=(16, 8), head_dim=size, spare=0)
    for size in (64, 128, 256)
}
