"""The cache's layouts, and where tokens go."""

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.support.problems import BF16, FP8, INT32_MAX, assert_same_bits


@pytest.mark.parametrize(
    ("layout", "k_shape", "v_shape"),
    [
        ("NHD", (5, 16, 3, 64), (5, 16, 3, 64)),
        ("HND", (5, 3, 16, 64), (5, 3, 16, 64)),
        ("heads_first", (3, 5, 16, 64), (3, 5, 16, 64)),
        ("interleaved", (5, 16, 6, 64), None),
        ("vectorized", (5, 3, 4, 16, 16), (5, 3, 64, 16)),
    ],
)
@pytest.mark.parametrize("layers", [None, 2])
def test_layouts_keep_their_shapes(layout, k_shape, v_shape, layers):
    """Users store caches, so these shapes never change."""
    options = {"layout": layout, "per_token_scales": True, "num_layers": layers}
    cache, lead = pa.PagedKVCache.zeros(5, 16, 3, 64, FP8, **options), (2,) if layers else ()
    assert cache.k.shape == lead + k_shape
    assert cache.v is None if v_shape is None else cache.v.shape == lead + v_shape
    assert cache.k_scale.shape == cache.v_scale.shape == (*lead, 5, 3, 16)
    described = (cache.num_pages, cache.page_size, cache.num_kv_heads, cache.head_dim)
    assert (*described, cache.num_layers, cache.dtype) == (5, 16, 3, 64, layers, FP8)


def test_token_slots():
    table = np.array([[4, 0, -1], [7, INT32_MAX, 2]])
    asked = {
        (0, 0): 64,
        (0, 31): 15,
        (1, 47): 47,
        (0, 32): -1,  # No page.
        (1, 16): -1,  # A page whose slots would wrap.
        (1, 48): -1,  # Past the table.
        (1, -1): -1,
        (-1, 0): -1,
        (2, 0): -1,
    }
    slots = pa.token_slots(table, *np.array(list(asked)).T, page_size=16)
    assert (slots.dtype, slots.tolist()) == (jnp.int32, list(asked.values()))


def test_no_tokens_and_no_requests(backend):
    cache, none = pa.PagedKVCache.zeros(2, 16, 1, 64, BF16), np.zeros(0, int)
    table, new = np.zeros((0, 3), int), np.zeros((0, 1, 64), BF16)
    slots = pa.token_slots(table, none, none, page_size=16)
    assert_same_bits(pa.append_kv(cache, new, new, slots, backend=backend), cache)
    plan = pa.plan_decode(none, cache, num_q_heads=1)
    out, lse = pa.paged_decode(new, cache, table, plan, return_lse=True, backend=backend)
    assert (out.shape, lse.shape) == ((0, 1, 64), (0, 1))


def test_values_may_have_their_own_size():
    cache = pa.PagedKVCache.zeros(5, 16, 3, 192, BF16, value_dim=128)
    assert (cache.k.shape, cache.v.shape) == ((5, 16, 3, 192), (5, 16, 3, 128))


@pytest.mark.parametrize(
    ("lens", "offsets", "requests", "positions"),
    [
        ([0, 9, 5, 40], [0, 0, 3, 3, 4], [1, 1, 1, 3, -1], [6, 7, 8, 39, -1]),
        ([1, -INT32_MAX], [0, 2, 5], [0, 0, 1, 1, 1], [-1, 0, -3, -2, -1]),
        ([], [0], [-1] * 5, [-1] * 5),
        *(([9, 9], bad, [-1] * 5, [-1] * 5) for bad in ([1, 2, 3], [0, 3, 2], [0, 3, 6])),
    ],
)
def test_token_positions(lens, offsets, requests, positions):
    found = pa.token_positions(np.int32(lens), offsets, num_tokens=5)
    assert [x.tolist() for x in found] == [requests, positions]
