"""The cases of the convolution's contract suite, as keywords for `make_conv`."""

import itertools

from tests.support.problems import BF16, FP16, FP32, INT32_MAX
from tests.support.states import DRAFTS_ELSEWHERE, FEWER_DRAFTS, FORKS, PACKED_FORKS

CASES = {
    "decode": {"slots": [5, -1, 0, 8, INT32_MAX], "channels": 384},
    "decode_forks": FORKS | {"width": 2, "dtype": FP32, "activation": None},
    "last_of_35_tokens": {"slots": [4, -1], "tokens": 35, "width": 3, "bias": True},
    "padded_drafts": {"slots": [[3, -1, 6], [-1, 5, 7], [1, 8, 8]], "dtype": FP16},
    "fewer_drafts": FEWER_DRAFTS | {"pool_dtype": FP32},
    "drafts_into_another_slot": DRAFTS_ELSEWHERE | {"fresh": [0, 1]},
    "packed": {
        "lens": [3, 33, 1, 0, 2, 0, 4],
        "slots": [0, 7, 3, 5, 2, 6, -1],
        "fresh": [0, 1, 0, 1, 0, 0, 0],
        "bias": True,
        "weight_dtype": FP32,
    },
    "packed_forks": PACKED_FORKS | {"lens": [2, 0, 1, 5, 2], "spare": 0},
}


def _large_cases():
    """Each size of a thread's share, with each width."""
    forms = itertools.cycle(
        [
            {"lens": [3, 67, 1, 31, 32, 0, 33, 2, 700] * 33, "spare": 70},
            {"slots": [[3, 0, 6], [-1, -1, -1], [1, 4, 2]], "num_accepted": [3, 1, 2]},
            {"lens": [1000, 5], "fresh": [0, 1], "bias": True},
            {"slots": [2, 7, -1], "tokens": 100},
            {"slots": [2, 7, -1]},
        ]
    )
    dtypes = itertools.cycle([(BF16, BF16), (BF16, FP32), (FP16, FP16), (FP32, FP32)])
    for channels, width in itertools.product((384, 768, 1536, 2048, 12288), (2, 3, 4)):
        sizes = {"channels": channels, "width": width}
        types = dict(zip(("dtype", "weight_dtype"), next(dtypes), strict=True))
        yield f"{channels}_by_{width}", next(forms) | sizes | types


GPU_CASES = dict(_large_cases())
