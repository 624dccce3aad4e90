"""Calls of version 3 ragged paged attention, from seeds. Tunix's results on them are recorded."""

import jax.numpy as jnp
import numpy as np

JUNK = 2_000_000
_MIXED = [(1, 40), (0, 9), (20, 35), (3, 3)]

# The keywords of `make_step`, and those of the call.
STEPS = {
    "mixed": ({}, {}),
    "window_and_cap": ({}, {"sliding_window": 7, "soft_cap": 2.0, "mask_value": -1e30}),
    "not_causal": ({}, {"use_causal_mask": False}),
    "not_causal_window": ({}, {"use_causal_mask": False, "sliding_window": 7}),
    "read_only": ({}, {"update_kv_cache": False}),
    "decode": ({"requests": [(1, 40), (0, 9), (1, 1), (1, 33)]}, {"sliding_window": 20}),
    "padded_fp8": (
        {"dtype": jnp.float8_e4m3fn, "kv_heads": 1, "width": 128},
        {"k_scale": 0.5, "v_scale": 4.0},
    ),
}


def make_step(requests=_MIXED, dtype=jnp.bfloat16, kv_heads=2, width=64):
    """Returns the positional arguments, with two spare tokens and two spare requests."""
    rng = np.random.default_rng(0)
    q_lens, kv_lens = np.int32(requests).T
    size, tokens, pack = len(requests), q_lens.sum() + 2, 4 // np.dtype(dtype).itemsize
    q = rng.standard_normal((tokens, 2 * kv_heads, 64)).astype(jnp.bfloat16)
    k, v = rng.standard_normal((2, tokens, kv_heads, 64)).astype(dtype)
    pool = np.zeros((3 * size, 16, 2 * kv_heads + -2 * kv_heads % pack, width), dtype)
    pool[:, :, : 2 * kv_heads, :64] = rng.standard_normal((3 * size, 16, 2 * kv_heads, 64))
    table = np.append(rng.permutation(3 * size), [0] * 6)
    lens, offsets = (np.append(x, [JUNK] * 2) for x in (kv_lens, np.cumsum([0, *q_lens])))
    batch = map(np.int32, (lens, table, offsets, [1, 1, size]))
    return q, k, v, pool.reshape(len(pool), 16, -1, pack, width), *batch
