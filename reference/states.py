"""Which slots of a hybrid layer's pool a request reads and writes."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

# Takes the rows of a request's live tokens and its first state. Yields each one's output and state.
Steps = Callable[[np.ndarray, np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]]


@dataclasses.dataclass(frozen=True)
class Requests:
    """A call's requests, named as in the library. Request r starts at row `cu_lens[r]`."""

    cu_lens: np.ndarray
    state_indices: np.ndarray  # [B] or [B, columns]
    num_accepted: np.ndarray | None = None
    fresh: np.ndarray | None = None
    write_indices: np.ndarray | None = None


def serve(steps: Steps, requests: Requests, out: np.ndarray, pool: np.ndarray) -> None:
    """Writes the live tokens' rows of `out`, and their states into `pool`."""
    before = pool.copy()
    for r, indices in enumerate(requests.state_indices):
        rows = np.arange(*requests.cu_lens[r : r + 2])
        column = 0 if requests.num_accepted is None else requests.num_accepted[r] - 1
        source = np.ravel(indices)[column]
        destination = source if requests.write_indices is None else requests.write_indices[r]
        if not (0 <= source < len(pool) and 0 <= destination < len(pool)):
            continue
        is_fresh = requests.fresh is not None and requests.fresh[r]
        state = np.zeros_like(before[source]) if is_fresh else before[source]

        own = indices[: len(rows)] if np.size(indices) > 1 else np.full(len(rows), source)
        live = (own >= 0) & (own < len(pool))
        keeps_each = np.size(indices) > 1 and requests.write_indices is None
        for row, slot, step in zip(rows[live], own[live], steps(rows[live], state), strict=True):
            out[row], state = step
            if keeps_each:
                pool[slot] = state
        if not keeps_each:
            pool[destination] = state
