"""An append on a cache that is already full, so that a stray write shows."""

import dataclasses

import jax
import numpy as np

import pallas_attn as pa
import reference
from reference import Pool
from tests.support.problems import BF16, FP8, FP32, INT32_MAX, assert_same_bits, make_cache


@dataclasses.dataclass(frozen=True)
class Append:
    pools: list[Pool]  # Of K and V, or of a latent alone.
    tokens: list[np.ndarray]
    slots: np.ndarray
    layout: str
    transposed_v: bool

    @property
    def cache(self):
        return self.cache_of(self.pools)

    def cache_of(self, pools):
        return make_cache(pools[0], pools[-1], self.layout, self.transposed_v)

    def step(self, cache, tokens, slots, **options):
        if self.layout == "latent":
            return pa.append_latent(cache, tokens[0][:, 0], slots, **options)
        return pa.append_kv(cache, *tokens, slots, **options)

    def run(self, backend):
        return jax.device_get(self.step(self.cache, self.tokens, self.slots, backend=backend))

    def check(self, backend):
        """The oracle divides in float64, so a quotient at a tie may round the other way."""
        pairs = zip(self.pools, self.tokens, strict=True)
        want = self.cache_of([reference.append(*pair, self.slots) for pair in pairs])
        got = self.run(backend)
        if all(pool.scale is None for pool in self.pools):
            assert_same_bits(got, want)
        for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(jax.device_get(want)), strict=True):
            if x.itemsize == 1:
                steps = np.abs(x.view(np.int8).astype(int) - y.view(np.int8))
                assert steps.max() <= 1
                assert steps.sum() <= self.tokens[0].size / 100
            else:
                np.testing.assert_allclose(x.astype(FP32), y.astype(FP32), rtol=2**-22)
        assert_same_bits(got, self.run("xla"))


def make_append(
    count=9,
    *,
    heads=2,
    head_dim=64,
    value_dim=None,
    page_size=16,
    dtype=BF16,
    token_dtype=None,
    scales=None,
    quantized=FP8,
    layout="NHD",
    transposed_v=False,
):
    """`scales` is as in `make_pools`. The slots include the first, the last and padding."""
    rng = np.random.default_rng(0)
    num_pages = count // page_size + 2
    size = num_pages * page_size
    slots = np.append([size - 1, 0], rng.permutation(np.arange(1, size - 1)))[:count]
    slots[2::3][:4] = [-1, size, -page_size - 1, INT32_MAX][: len(slots[2::3])]

    def pool(dim, kind):
        stored = rng.standard_normal((num_pages, page_size, heads, dim), FP32)
        shapes = {"tensor": (), "head": (heads,), "token": (num_pages, heads, page_size)}
        scale = rng.uniform(0.004, 1, shapes[kind]).astype(FP32) if kind in shapes else None
        return Pool(stored.astype(quantized if kind else dtype), scale)

    dims = [head_dim] if layout == "latent" else [head_dim, value_dim or head_dim]
    kinds = scales if isinstance(scales, tuple) else (scales, scales)
    tokens = [3 * rng.standard_normal((count, heads, dim), FP32) for dim in dims]
    tokens = [x.astype(token_dtype or dtype) for x in tokens]
    return Append(list(map(pool, dims, kinds)), tokens, slots, layout, transposed_v)
