"""Writes the recorded runs into the docs: `python -m bench.report`."""

import collections
import json
import pathlib
import statistics
from collections.abc import Sequence
from typing import Any

from bench import chart, groups, model, rollout, tables
from bench.machine import ROOT, is_clean
from bench.tables import Race, Row
from scripts import marks

RESULTS = ROOT / "bench/results"
CHART = ROOT / "docs/speed.svg"

_LIBRARIES = ("cuDNN", "FlashInfer", "FLA", "JLA", "Tunix")
_RACED_GROUPS = ("headline", "shapes", "latent", "hybrid", "sharing", "masks", "sparse", "training")


def path(name: str, card: str = "h100") -> pathlib.Path:
    """Returns the file that records a group, "model" or "rollout"."""
    return RESULTS / f"{card}_{name}.json"


def recorded(name: str, card: str = "h100") -> dict[str, Any]:
    """Returns a group's run. It must be whole, and from a commit that anyone can check out."""
    file = path(name, card)
    results: dict[str, Any] = json.loads(file.read_text())
    if results["group"] != name or not is_clean(results["commit"]):
        raise SystemExit(
            f"{file} is not a whole run of {name} from a clean checkout. Commit, and run "
            f"python -m bench record --groups {name}."
        )
    return results


def _races(rows: Sequence[Row], clock: str, library: str = "") -> list[Race]:
    return [race for row in rows if (race := tables.race(row, clock, library))]


def _by_workload(rows: Sequence[Row]) -> dict[str, list[Row]]:
    found = collections.defaultdict(list)
    for row in rows:
        found[row["workload"]].append(row)
    return found


def _span(races: Sequence[Race]) -> str:
    speed_ups = [race.speed_up for race in races]
    return f"{min(speed_ups):.2f}x to {max(speed_ups):.2f}x"


def scoreboard(rows: Sequence[Row]) -> str:
    """Returns the README's table: each operation against each library."""
    cells = []
    for workload, own in _by_workload(rows).items():
        for library in _LIBRARIES:
            if races := _races(own, "chain", library):
                verdicts = collections.Counter(race.verdict for race in races)
                cells.append(
                    {
                        "Operation": tables.title(workload),
                        "Against": library,
                        "Wins": verdicts["faster"],
                        "Ties": verdicts["tie"],
                        "Losses": verdicts["slower"],
                        "Speed-up in a chain": _span(races),
                        "In busy time": _span(_races(own, "busy", library)),
                    }
                )
    return tables.table(cells) + "\n"


def summaries(rows: Sequence[Row]) -> str:
    """Returns a few lines for each operation, against the best peer of each case."""
    lines = []
    for workload, own in _by_workload(rows).items():
        if not (races := _races(own, "chain")):  # No peer offers it.
            continue
        chain, busy = (
            statistics.geometric_mean(race.speed_up for race in _races(own, clock))
            for clock in tables.CLOCKS
        )
        count = f"{len(races)} case{'s' * (len(races) > 1)}"
        lines.append(
            f"- **{tables.title(workload)}**, {count}: {chain:.2f}x the best peer's "
            f"speed in a chain, and {busy:.2f}x in busy time."
        )
        picks = {"Best": max, "Worst": min} if len(races) > 1 else {"Time": max}
        for name, pick in picks.items():
            race = pick(races, key=lambda race: race.speed_up)
            times = f"{race.ours:.1f} us, {race.peer} {race.theirs:.1f}"
            lines.append(f"  - {name}: {times}, on {race.case}.")
    return "\n".join(lines) + "\n"


def bars() -> list[Race]:
    """Returns what the chart shows: each headline case, from its latest run."""
    latest = {tables.label(row): row for row in _raced_rows()}
    return _races([latest[tables.label(row)] for row in recorded("headline")["rows"]], "chain")


def _raced_rows() -> list[Row]:
    return newest_rows([recorded(name) for name in _RACED_GROUPS])


def newest_rows(runs: Sequence[dict[str, Any]]) -> list[Row]:
    """Returns each case once, from the latest run that has it."""
    in_order = sorted(runs, key=lambda run: run["date"])
    newest = {tables.label(row): row for run in in_order for row in run["rows"]}
    return [row for run in runs for row in run["rows"] if newest[tables.label(row)] is row]


def _full_table(name: str, card: str) -> str:
    head = f"# The {name} group\n\n[The method](../../docs/performance.md#method) is in the docs."
    return f"{head}\n\n{tables.render(recorded(name, card), with_baseline=False)}"


def current_pages() -> dict[pathlib.Path, str]:
    """Returns each page that shows figures. Any card gets tables, and the H100 the summaries."""
    pages = {
        file.with_suffix(".md"): _full_table(name, card=file.stem.removesuffix(f"_{name}"))
        for name in groups.GROUPS
        for file in RESULTS.glob(f"*_{name}.json")
    }
    rows = _raced_rows()
    parts = [
        ("README.md", "results", scoreboard(rows)),
        ("docs/performance.md", "results", summaries(rows)),
        ("docs/performance.md", "steps", model.render(json.loads(path("model").read_text()))),
        ("docs/rollouts.md", "steps", rollout.render(json.loads(path("rollout").read_text()))),
    ]
    for name, mark, text in parts:
        page = ROOT / name
        pages[page] = marks.fill(pages.get(page) or page.read_text(), mark, text)
    return pages


if __name__ == "__main__":
    for page, text in current_pages().items():
        page.write_text(text)
    chart.draw(bars(), recorded("headline")["device"], CHART)
