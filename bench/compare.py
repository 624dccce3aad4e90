"""Judges a change by two files of results. The exit status is 0 if it should be kept."""

import argparse
import json
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from bench import report

LEAST_GAIN = 0.005  # In the geometric mean of the times.
MOST_LOSS = 0.03  # In any one case.
MOST_NOISE = 0.03  # The median absolute deviation of any time, over its median.


class Change(NamedTuple):
    """One case, before and after."""

    label: str
    before: float
    after: float
    noise: float

    @property
    def ratio(self) -> float:
        """Below 1 if the case became faster."""
        return self.after / self.before


def objections(changes: Sequence[Change]) -> list[str]:
    """Returns every reason not to keep a change."""
    found = []
    if _mean_ratio(changes) > 1 - LEAST_GAIN:
        found.append(f"The geometric mean gains less than {LEAST_GAIN:.1%}.")
    for change in changes:
        if change.ratio > 1 + MOST_LOSS:
            found.append(f"{change.label} loses {change.ratio - 1:.1%}.")
        if change.noise >= MOST_NOISE:
            found.append(f"{change.label} deviates by {change.noise:.1%}. Measure it again.")
    return found


def _mean_ratio(changes: Sequence[Change]) -> float:
    return statistics.geometric_mean(change.ratio for change in changes)


def _read(path: pathlib.Path, column: str) -> tuple[str, dict[str, Any]]:
    """Returns a run's device, and each case's time and deviation, which may be None."""
    try:
        run = json.loads(path.read_text())
        times = {report.label(row): row["times"].get(column) for row in run["rows"]}
        return run["device"], {label: (x["us"], x.get("mad")) for label, x in times.items() if x}
    except (OSError, ValueError, LookupError, TypeError) as error:
        fix = f"Write it with python -m bench --out {path}."
        raise ValueError(f"{path} holds no results to compare ({error!r}). {fix}") from None


def main(argv: Sequence[str]) -> int:
    """Runs the command line."""
    parser = argparse.ArgumentParser(prog="python -m bench compare", description=__doc__)
    parser.add_argument("before", type=pathlib.Path, help="the results without the change")
    parser.add_argument("after", type=pathlib.Path, help="the results with it")
    parser.add_argument("--column", default="ours", help='what to compare, as "backend=triton"')
    args = parser.parse_args(argv)
    try:
        (old_device, old), (device, new) = (
            _read(x, args.column) for x in (args.before, args.after)
        )
    except ValueError as error:
        parser.error(str(error))
    if device != old_device:
        parser.error(f"The runs are from {old_device} and {device}. Make both on one card.")
    changes = [
        Change(label, old[label][0], us, max(mad / us, old[label][1] / old[label][0]))
        for label, (us, mad) in new.items()
        if label in old and None not in (mad, old[label][1])
    ]
    if not changes:
        parser.error(f"No case has the column {args.column!r} in both runs, with its deviation.")

    cells = [(*x[:3], f"{x.ratio - 1:+.1%}", f"{x.noise:.1%}") for x in changes]
    headers = ("case", "before", "after", "time", "deviation")
    print(tabulate(cells, headers, tablefmt="github", disable_numparse=True))
    print(f"\nThe geometric mean of the times changes by {_mean_ratio(changes) - 1:+.1%}.")
    if left_out := len(old | new) - len(changes):
        print(f"Cases left out, since a run lacks their time or deviation: {left_out}.")
    against = objections(changes)
    print(*against, "Do not keep the change." if against else "Keep the change.", sep="\n")
    return int(bool(against))
