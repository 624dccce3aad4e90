"""Decode and prefill under `key_ranges` and trees, with poison in every key that no query sees."""

import numpy as np

import reference
from reference import Pool
from tests.prefill.problems import make_prefill
from tests.support.problems import INT8, INT32_MAX, make_problem


def _scattered(rng, p, n):
    start = rng.integers(-5, n + 5, len(p))
    return start, start + rng.choice([-3, 0, 1, 2, 9, 70], len(p))


def _islands(rng, p, n):
    """Three short runs far apart, in no order."""
    start = rng.choice([0, n // 2, n - 9], len(p)) + rng.integers(3, size=len(p))
    return start, start + 7


def _wild(rng, p, n):
    return rng.choice([-INT32_MAX - 1, -1, 0, n // 2, n, INT32_MAX], (2, len(p)))


# Each takes a generator, the queries' positions and the request's length.
RANGES = {
    "causal": lambda rng, p, n: (0 * p, p + 1),
    "window": lambda rng, p, n: (p - 99, p + 1),
    "window of 128": lambda rng, p, n: (p - 127, p + 1),
    "both sides": lambda rng, p, n: (p - 64, p + 65),
    "chunks": lambda rng, p, n: (p // 200 * 200, p + 1),
    "blocks": lambda rng, p, n: (0 * p, (p // 32 + 1) * 32),
    "reversed": lambda rng, p, n: (p[::-1] - 150, 0 * p + n - 40),
    "own key": lambda rng, p, n: (p, p + 1),
    "scattered": _scattered,
    "islands": _islands,
    "wild": _wild,
}


def _ranges(kind, rng, q_len, kv_len):
    pair = RANGES[kind](rng, np.arange(kv_len - q_len, kv_len), kv_len)
    return np.stack(pair, axis=-1).astype(np.int32)


def random_tree(rng, size, pruned=()):
    """Parents come first, and -1 is the context. A pruned draft sees no draft, and is not seen."""
    tree = np.eye(size, dtype=bool)
    for i in range(1, size):
        if (parent := rng.choice([i - 1, rng.integers(-1, i)])) >= 0:
            tree[i] |= tree[parent]
    tree[list(pruned)] = tree[:, list(pruned)] = False
    return tree


def poison_unseen(problem, seen, *, frees_pages):
    """`seen` marks each request's keys."""
    page_size = problem.keys.stored.shape[1]
    live = np.zeros(problem.keys.stored.shape[:2], bool)
    table = problem.table.copy()
    for row, marks in zip(table, seen, strict=True):
        columns, offsets = np.divmod(np.flatnonzero(marks), page_size)
        live[row[columns], offsets] = True
        if frees_pages:
            row[~np.isin(np.arange(len(row)), columns)] = -1

    def poisoned(pool):
        stored, scale = pool.stored.copy(), pool.scale
        stored[~live] = -128 if stored.dtype == INT8 else np.float32(np.nan).astype(stored.dtype)
        if scale is not None and scale.ndim == 3:
            scale = np.where(live[:, None], scale, np.float32(np.nan))
        return Pool(stored, scale)

    return problem.replace(
        keys=poisoned(problem.keys), values=poisoned(problem.values), table=table
    )


def ranged_prefill(kind, form, requests, **keywords):
    problem = make_prefill(form, requests, **keywords)
    rng = np.random.default_rng(0)
    ranges, seen = [], []
    for b, (q_len, kv_len) in enumerate(zip(problem.q_lens, problem.kv_lens, strict=True)):
        ranges.append(_ranges(kind, rng, q_len, kv_len))
        kv_start = 0 if problem.kv_starts is None else problem.kv_starts[b]
        visible = reference.visible_keys(None, kv_len, kv_start=kv_start, key_ranges=ranges[-1])
        seen.append(visible.any(axis=0))
    problem = problem.replace(key_ranges=np.concatenate(ranges))
    return poison_unseen(problem, seen, frees_pages=True)


def ranged_decode(kind, lens, **keywords):
    problem = make_problem(lens, **keywords)
    rng = np.random.default_rng(0)
    ranges = np.stack([_ranges(kind, rng, problem.q.shape[1], n) for n in problem.lens])
    pairs = zip(problem.lens, ranges, strict=True)
    seen = [reference.visible_keys(None, n, key_ranges=own).any(axis=0) for n, own in pairs]
    return poison_unseen(problem.replace(key_ranges=ranges), seen, frees_pages=True)


def with_tree(problem, pruned=()):
    size, q_len = problem.q.shape[:2]
    rng = np.random.default_rng(0)
    trees = np.stack([random_tree(rng, q_len, pruned) for _ in range(size)])
    seen = [
        reference.visible_keys(np.arange(n - q_len, n), n, window=problem.window, tree_mask=tree)
        for n, tree in zip(problem.lens, trees, strict=True)
    ]
    seen = [visible.any(axis=0) for visible in seen]
    return poison_unseen(problem.replace(tree_mask=trees), seen, frees_pages=False)


def tree_decode(lens, pruned=(), **keywords):
    return with_tree(make_problem(lens, **keywords), pruned)
