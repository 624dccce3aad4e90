"""The short causal convolution, one token at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from reference.states import Requests, serve


def causal_conv(
    x: np.ndarray,
    weight: np.ndarray,
    pool: np.ndarray,
    requests: Requests,
    bias: np.ndarray | None = None,
    activation: str | None = "silu",
    dtype: Any = np.float64,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the output `[N, C]` and the pool, given a `weight` of `[C, width]`."""
    x, weight, pool = (array.astype(dtype) for array in (x, weight, pool))

    def steps(rows: np.ndarray, history: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for row in rows:
            window = np.vstack([history, x[row]])
            history = window[1:]
            y = (window * weight.T).sum(axis=0) + (0 if bias is None else bias.astype(dtype))
            with np.errstate(over="ignore"):
                y = y / (1 + np.exp(-y)) if activation else y
            yield y, history

    out = np.zeros_like(x)
    serve(steps, requests, out, pool)
    return out, pool
