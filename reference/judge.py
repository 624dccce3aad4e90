"""Decides whether a result is right, by comparing its error with a plain version's."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

# Takes `rounding=` and returns (output, log-sum-exp).
Oracle = Callable[..., tuple[np.ndarray, np.ndarray]]

_FLOAT32_EPS = float(np.finfo(np.float32).eps)


def assert_matches(out: Any, lse: Any, oracle: Oracle) -> float:
    """Raises `AssertionError` unless `out` and `lse` (or None) are as good as a plain version's.

    The largest error may be twice the plain version's and the mean 1.5 times, plus a floor:
    half a unit in the last place of the output's dtype for the largest, and eight float32 ones
    for both. Each index of the first axis is judged on its own scale, since a long request's
    outputs are much smaller than a short one's. Returns the largest error of `out`.
    """
    dtype = np.asarray(out).dtype
    (want, want_lse), (plain, plain_lse) = oracle(rounding=np.float64), oracle(rounding=dtype)
    out = np.asarray(out).astype(np.float64)
    for i in range(len(want)):
        _judge(f"out[{i}]", out[i], want[i], plain[i], float(ml_dtypes.finfo(dtype).eps), unit=0)
        if lse is not None:
            got = np.asarray(lse)[i]
            _judge(f"lse[{i}]", got, want_lse[i], plain_lse[i], _FLOAT32_EPS, unit=1)
    return float(np.abs(out - want).max())


def assert_close(name: str, got: np.ndarray, want: np.ndarray, plain: np.ndarray) -> None:
    """Holds any one array to the same rule, given the exact result and a plain version's."""
    eps = float(ml_dtypes.finfo(got.dtype).eps)
    _judge(name, got.astype(np.float64), want, plain.astype(np.float64), eps, unit=0)


def assert_selects(name: str, got: np.ndarray, scores: np.ndarray, sizes: np.ndarray) -> None:
    """Requires the positions of the best scores in rising order, and then -1.

    A score is in doubt by the same eight float32 units, of the `sizes` of its terms.
    """
    kept, padding = np.split(got, [len(scores)])
    np.testing.assert_array_equal(padding, -1, err_msg=name)
    if not np.isin(kept, np.arange(len(scores))).all() or (np.diff(kept) <= 0).any():
        raise AssertionError(f"{name} does not hold rising positions below {len(scores)}: {kept}.")
    doubt = 8 * _FLOAT32_EPS * sizes
    worst_kept = (scores + doubt)[kept].min(initial=np.inf)
    best_left = np.delete(scores - doubt, kept).max(initial=-np.inf)
    if not worst_kept >= best_left:
        raise AssertionError(f"{name} keeps a score of {worst_kept}, and not one of {best_left}.")


def _judge(
    name: str, got: np.ndarray, want: np.ndarray, plain: np.ndarray, eps: float, unit: float
) -> None:
    """`unit` is the least magnitude that errors are taken relative to."""
    if got.shape != want.shape:
        raise AssertionError(f"{name} has shape {got.shape}, not {want.shape}.")
    if np.isnan(want).any():
        raise AssertionError(f"The oracle's {name} holds NaN: the inputs are at fault.")
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite], err_msg=name)
    if not finite.any():
        return
    got, want, plain = got[finite], want[finite], plain[finite]
    error = abs(got - want)  # With np.abs, mypy takes half a minute for each line.
    plain_error = abs(plain - want)
    size = abs(want).clip(min=unit)
    limits = {
        "max": 2 * plain_error.max() + (eps / 2 + 8 * _FLOAT32_EPS) * size.max(),
        "mean": 1.5 * plain_error.mean() + 8 * _FLOAT32_EPS * size.mean(),
    }
    for measure, limit in limits.items():
        if not (found := getattr(error, measure)()) <= limit:
            raise AssertionError(f"The {measure} error of {name} is {found:.3g} > {limit:.3g}.")
