"""The cases of KDA's contract suite, as keywords for `make_decode` and `make_prompts`."""

import itertools

import numpy as np

from tests.support.problems import BF16, FP16, FP32, INT32_MAX, picker
from tests.support.states import DRAFTS_ELSEWHERE, FEWER_DRAFTS, FORKS, PACKED_FORKS

PADDED = [5, -1, 0, 8]  # Of 8 slots. The last two hold NaN, which -1 and a clamped 8 would read.
DRAFTS = {"slots": [[3, 0, 6], [-1, -1, -1], [1, 4, 2]], "num_accepted": [3, 1, 2]}

DECODE = {
    "kimi_linear": {"slots": PADDED, "heads": (1, 1), "dims": (128, 128)},
    "ling_in_kv": {"slots": PADDED, "layout": "kv", "lower_bound": -5.0, "dims": (128, 64)},
    "gated_deltanet": {"slots": [2], "heads": (2, 6), "per_head": True, "state_dtype": BF16},
    "wide_rows": {"slots": [7, 1], "extra_columns": 131, "dims": (256, 64), "dtype": FP16},
    "unnormalised_float32": {
        "slots": [INT32_MAX, 1, -INT32_MAX],
        "heads": (1, 1),
        "dims": (64, 256),
        "dtype": FP32,
        "l2norm": False,
        "scale": np.array(0.3, FP32),
        "softplus_beta": 0.5,
        "softplus_threshold": 0.25,
    },
    "last_of_three_tokens": {"slots": [4, -1], "tokens": 3, "scale": 1.0, "parameter_dtype": BF16},
    "speculation": DRAFTS | {"heads": (1, 1)},
    "padded_drafts_in_kv": {
        "slots": [[3, -1, 6], [-1, 5, 7], [1, 8, 8]],
        "heads": (1, 1),
        "layout": "kv",
        "per_head": True,
        "lower_bound": -1.0,
        "state_dtype": BF16,
    },
    "forks": FORKS | {"heads": (1, 1), "allow_neg_eigval": True},
    "fewer_drafts": FEWER_DRAFTS | {"heads": (1, 1)},
    "drafts_into_another_slot": DRAFTS_ELSEWHERE | {"heads": (1, 1)},
}

# In float32, and so for XLA alone.
FLOAT32_PREFILL = {
    "around_each_chunk": {"lens": [3, 67, 1, 63, 64, 0, 65, 128, 129], "dims": (32, 16)},
    "unnormalised": {
        "lens": [150],
        "heads": (2, 6),
        "dims": (32, 16),
        "per_head": True,
        "l2norm": False,
        "softplus_beta": 0.5,
        "softplus_threshold": 0.25,
        "spare": 0,
    },
}

PREFILL = {
    "kimi_linear": {"lens": [3, 130], "heads": (1, 1), "dims": (128, 128), "spare": 0},
    "fresh_and_padded_in_kv": {
        "lens": [66, 4, 0, 1, 0, 1, 1],
        "slots": [0, -1, 3, 5, 2, 9, 6],
        "fresh": [1, 1, 1, 0, 0, 0, 1],
        "heads": (1, 1),
        "layout": "kv",
        "lower_bound": -5.0,
        "state_dtype": BF16,
        "extra_columns": 3,
    },
    "gated_deltanet": {
        "lens": [5, 129],
        "heads": (1, 2),
        "dims": (128, 64),
        "per_head": True,
        "scale": np.array(0.3, FP32),
    },
    "forks_in_float16": PACKED_FORKS
    | {"heads": (1, 1), "per_head": True, "dtype": FP16, "allow_neg_eigval": True},
}

_EDGES = {"lens": [3, 67, 1, 63, 64, 0, 65, 128, 129, 2, 700], "heads": (2, 4)}
_LARGE_PREFILL = {
    "edges": _EDGES | {"dims": (128, 128)},
    "edges_per_head": _EDGES | {"dims": (128, 128), "per_head": True},
    "more_requests_than_lanes": {"lens": [70, 0, 1, 9] * 40, "heads": (1, 3), "per_head": True},
    "fewer_rows_than_a_chunk": {"lens": [2, 7], "spare": 0},
}


def _drawn_cases():
    """Every pair of sizes in each layout, with the other options drawn at random."""
    rng = np.random.default_rng(0)
    pick = picker(rng)

    sizes = itertools.product((64, 128, 256), repeat=2)
    for i, (dims, layout, size) in enumerate(itertools.product(sizes, ("vk", "kv"), (2, 9, 40))):
        tokens, key_heads = pick(1, 1, 2, 5), pick(1, 2, 3)
        slots = rng.permutation(size * tokens + 3)[3:].reshape(size, tokens)
        slots[1:][rng.random((size - 1, tokens)) < 0.15] = -1
        shared = {
            "heads": (key_heads, key_heads * pick(1, 2, 3) if size < 40 else key_heads * 4),
            "dims": dims,
            "layout": layout,
            "per_head": pick(False, False, True),
            "dtype": pick(BF16, BF16, FP16, FP32),
            "state_dtype": pick(FP32, FP32, BF16),
            "parameter_dtype": pick(FP32, BF16),
            "l2norm": pick(True, True, False),
            "allow_neg_eigval": i % 5 == 0,
            "scale": pick(None, 0.5, np.array(2, FP32)),
            "seed": i,
        } | pick({}, {"lower_bound": -5.0}, {"softplus_beta": 2.0, "softplus_threshold": 1.0})
        accepted = rng.integers(1, tokens + 1, size)
        decode = pick({"slots": slots[:, 0]}, {"slots": slots, "num_accepted": accepted})
        decode |= {"tokens": tokens, "num_slots": slots.size + 3, "extra_columns": pick(0, 1, 64)}
        lens = rng.lognormal(3.5, 1.5, min(size, 18)).astype(int).clip(0, 500).tolist()
        prefill = {"lens": lens, "fresh": rng.random(len(lens)) < 0.5, "l2norm": True}
        prefill |= {
            "dtype": FP16 if shared["dtype"] == FP16 else BF16,
            "extra_columns": decode["extra_columns"],
        }
        yield f"drawn_{i}", shared | decode, shared | prefill


_DRAWN = list(_drawn_cases())
GPU_DECODE = {name: case for name, case, _ in _DRAWN}
GPU_PREFILL = _LARGE_PREFILL | {
    name: case for name, _, case in _DRAWN[::2] if case["dims"][0] < 256
}
