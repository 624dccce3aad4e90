"""Sparse problems: every kind of invalid index, and poison in each token that no row selects."""

import dataclasses
import functools

import jax
import numpy as np

import pallas_attn as pa
import reference
from reference import Pool
from reference.judge import assert_matches
from tests.support.problems import BF16, INT32_MAX, make_cache, make_pools, make_queries, of_logits


@dataclasses.dataclass(frozen=True)
class Sparse:
    q: np.ndarray
    keys: Pool
    values: Pool
    table: np.ndarray
    indices: np.ndarray
    request_ids: np.ndarray | None
    layout: str
    transposed_v: bool

    @property
    def requests(self):
        return np.arange(len(self.q)) if self.request_ids is None else self.request_ids

    @property
    def args(self):
        cache = make_cache(self.keys, self.values, self.layout, self.transposed_v)
        return jax.device_put((self.q, cache, self.table, self.indices, self.request_ids))

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def only(self, *rows):
        rows = list(rows)
        return self.replace(
            q=self.q[rows], indices=self.indices[rows], request_ids=self.requests[rows]
        )

    def function(self, backend, **options):
        return functools.partial(pa.sparse_decode, return_lse=True, backend=backend, **options)

    def run(self, backend, *, variant=lambda f: f, **options):
        return jax.device_get(variant(self.function(backend, **options))(*self.args))

    def assert_solved(self, out, lse, **options):
        arrays = (self.q, self.keys, self.values, self.table, self.indices, self.requests)
        assert (out.dtype, lse.dtype) == (self.q.dtype, np.float32)
        oracle = functools.partial(reference.sparse_decode, *arrays, **of_logits(options))
        assert_matches(out, lse, oracle)

    def check(self, backend, **options):
        out, lse = self.run(backend, **options)
        self.assert_solved(out, lse, **options)
        return out, lse


def make_sparse(
    lens,
    selection,
    *,
    request_ids=None,
    invalid=0.2,
    heads=(4, 1),
    head_dim=64,
    dtype=BF16,
    layout="NHD",
    transposed_v=False,
    poison=np.nan,
    seed=0,
    q=None,
    by_head=False,
    **pools,
):
    """`selection` is the indices, or a width to draw them for, with an `invalid` share."""
    rng, lens = np.random.default_rng(seed), np.asarray(lens, np.int32)
    pools["latent"] = layout == "latent"
    keys, values, table = make_pools(
        rng, 0 * lens, lens, heads[1], head_dim, dtype, poison=poison, **pools
    )
    num_pages, page_size = keys.stored.shape[:2]
    table[table == 0] = num_pages  # Page 0 is in the pool, and so would be attended.
    if request_ids is not None:
        request_ids = np.asarray(request_ids, np.int32)
    requests = np.arange(len(lens)) if request_ids is None else request_ids
    own = requests.clip(0, len(lens) - 1)
    if isinstance(selection, int):
        shape, end = (len(requests), selection * heads[1] ** by_head), table.shape[1] * page_size
        drawn = rng.integers(0, np.maximum(lens[own, None], 1), shape)
        wrong = rng.choice([-1, -1, -page_size, -INT32_MAX - 1, end - 1, end, INT32_MAX], shape)
        selection = np.where(rng.random(shape) < invalid, wrong, drawn)
    indices = np.asarray(selection, np.int32)
    if by_head:
        indices = indices.reshape(len(requests), heads[1], -1)

    dead = np.ones((num_pages, page_size, heads[1]), bool)
    for request, lists in zip(own[own == requests], indices[own == requests], strict=True):
        for head, row in enumerate(np.broadcast_to(lists, (heads[1], lists.shape[-1]))):
            chosen = row[(row >= 0) & (row < lens[request])]
            dead[table[request, chosen // page_size], chosen % page_size, head] = False
    for pool in (keys, values):
        pool.stored[dead] = np.float32(poison).astype(pool.stored.dtype)
        if np.ndim(pool.scale) == 3:
            pool.scale.swapaxes(1, 2)[dead] = poison
    q = make_queries(rng, (len(requests), heads[0], head_dim), dtype, q)
    return Sparse(q, keys, values, table, indices, request_ids, layout, transposed_v)
