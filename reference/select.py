"""Selecting tokens by their index scores."""

import numpy as np

from reference.cache import Pool


def index_scores(
    q: np.ndarray, weights: np.ndarray, keys: Pool, pages: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Scores a request's first tokens for one row's `q [H, W]` and `weights [H]`.

    A token with no page scores -inf. Also returns the sum of the sizes of each score's terms, to
    which the error of a float32 sum is proportional.
    """
    num_pages, page_size = keys.stored.shape[:2]
    positions = np.arange(np.clip(count, 0, len(pages) * page_size))
    found = np.isin(pages[positions // page_size], np.arange(num_pages))
    k = keys.tokens(pages, positions[found])[:, 0]
    q = q.astype(np.float64)
    weights = weights.astype(np.float64)

    scores = np.full(len(positions), -np.inf)
    sizes = np.zeros(len(positions))
    scores[found] = np.maximum(k @ q.T, 0) @ weights
    sizes[found] = np.abs(k) @ (np.abs(weights) @ np.abs(q))
    return scores, sizes


def top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Returns the positions of the k best scores in rising order, and then -1.

    NaN is better than any number, and ties go to the smaller position.
    """
    order = np.lexsort((-scores, ~np.isnan(scores)))
    best = np.sort(order[:k])
    return np.pad(best, (0, k - len(best)), constant_values=-1)
