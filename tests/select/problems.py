"""Selection problems: shuffled pages, and poison in every token that no row ranks."""

import dataclasses
import functools

import jax
import numpy as np

import pallas_attn as pa
import reference
from reference import Pool
from reference.judge import assert_selects
from tests.support.problems import BF16, make_cache, make_pools, make_queries


@dataclasses.dataclass(frozen=True)
class Selecting:
    q: np.ndarray
    keys: Pool
    table: np.ndarray
    counts: np.ndarray
    request_ids: np.ndarray | None
    weights: np.ndarray | None
    top_k: int

    @property
    def requests(self):
        return np.arange(len(self.q)) if self.request_ids is None else self.request_ids

    @property
    def args(self):
        cache = make_cache(self.keys, self.keys, "latent")
        arrays = self.q, cache, self.table, self.counts, self.request_ids, self.weights
        return jax.device_put(arrays)

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def only(self, rows):
        weights = None if self.weights is None else self.weights[rows]
        by_row = {"q": self.q[rows], "counts": self.counts[rows], "weights": weights}
        return self.replace(request_ids=self.requests[rows], **by_row)

    def function(self, backend, **options):
        select = functools.partial(pa.select_tokens, top_k=self.top_k, backend=backend, **options)
        return lambda *args: select(*args[:-1], weights=args[-1])

    def run(self, backend, **options):
        return np.asarray(jax.jit(self.function(backend, **options))(*self.args))

    def scores(self, row):
        request = self.requests[row]
        exists = 0 <= request < len(self.table)
        weights = np.ones(self.q.shape[1]) if self.weights is None else self.weights[row]
        pages = self.table[request if exists else 0]
        count = self.counts[row] if exists else 0
        return reference.index_scores(self.q[row], weights, self.keys, pages, count)

    def exact(self):
        """Returns the oracle's own selection, for scores that float32 does not round."""
        rows = range(len(self.q))
        return np.stack([reference.top_k(self.scores(row)[0], self.top_k) for row in rows])

    def assert_solved(self, selected):
        assert (selected.shape, selected.dtype) == ((len(self.q), self.top_k), np.int32)
        for row, own in enumerate(selected):
            assert_selects(f"Row {row}", own, *self.scores(row))

    def check(self, backend, **options):
        selected = self.run(backend, **options)
        self.assert_solved(selected)
        return selected


def make_selecting(
    counts,
    top_k,
    *,
    request_ids=None,
    heads=4,
    width=64,
    dtype=BF16,
    q_dtype=None,
    weights=np.float32,
    q=None,
    seed=0,
    **pools,
):
    """A request is as long as its largest count. `weights` is an array, a dtype or None."""
    rng, counts = np.random.default_rng(seed), np.asarray(counts, np.int32)
    requests = np.arange(len(counts))
    if request_ids is not None:
        requests = request_ids = np.asarray(request_ids, np.int32)
    size = requests[requests < 1000].max() + 1
    lens = np.array([counts[requests == b].max(initial=0) for b in range(size)])
    keys, _, table = make_pools(rng, 0 * lens, lens, 1, width, dtype, latent=True, **pools)
    q = make_queries(rng, (len(counts), heads, width), q_dtype or dtype, q)
    if isinstance(weights, type):
        weights = rng.standard_normal(q.shape[:2]).astype(weights)
    return Selecting(q, keys, table, counts, request_ids, weights, top_k)


def with_scores(scores, top_k, **options):
    """Returns a problem of one row whose tokens have these float32 scores, or their negatives.

    A key is a unit vector with the sign of its score, and its scale is the size.
    """
    scores = np.asarray(scores, np.float32)
    q = np.zeros((1, 4, 64))
    q[0, :2, 0] = 1, -1
    weights = np.array([[1, -1, 0, 0]], np.float32)
    problem = make_selecting([len(scores)], top_k, q=q, weights=weights, scales="token", **options)
    stored, scale = problem.keys.stored, problem.keys.scale
    columns, offsets = divmod(np.arange(len(scores)), stored.shape[1])
    pages = problem.table[0, columns]
    stored[pages, offsets] = 0
    stored[pages, offsets, 0, 0] = np.where(np.signbit(scores), -1.0, 1.0)
    scale[pages, 0, offsets] = np.abs(scores)
    return problem
