"""Results as Markdown. `python -m bench.report` writes the current run into the docs."""

import json
import pathlib
import re
from typing import Any

from tabulate import tabulate

ROOT = pathlib.Path(__file__).parents[1]
CURRENT = ROOT / "bench/results/h100.json"
PAGE = ROOT / "docs/performance.md"

_PEERS = ("cuDNN paged", "cuDNN dense", "XLA gather")


def render(results: dict[str, Any]) -> str:
    """Returns a table for each workload."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"{results['device']}, {results['date']}. Microseconds of {results['clock']}.\n"
        f"Versions: {versions}."
    ]
    for workload in dict.fromkeys(row["workload"] for row in results["rows"]):
        rows = [row for row in results["rows"] if row["workload"] == workload]
        cells = [_cells(row) for row in rows]
        table = tabulate(
            cells, headers="keys", tablefmt="github", disable_numparse=True, missingval="-"
        )
        parts += [f"### {workload.capitalize()}", table]
        reasons = {(name, why): None for row in rows for name, why in row["not_run"].items()}
        if reasons:
            parts.append(" ".join(f"Not run: {name} {why.rstrip('.')}." for name, why in reasons))
    return "\n\n".join(parts) + "\n"


def _cells(row: dict[str, Any]) -> dict[str, str]:
    times = {name: timing["us"] for name, timing in row["times"].items()}
    cells = {"case": row["case"], "page": str(row["page_size"])}
    cells |= {name: f"{us:.1f}" for name, us in times.items()}
    peers = [times[name] for name in _PEERS if name in times]
    if row["recorded_peer"]:
        name, us = row["recorded_peer"]
        cells["recorded peer"] = f"{us:g} {name}"
        peers.append(us)
    if row["target_us"]:
        cells["target"] = f"{row['target_us']:g}"
    if peers:
        cells["speed-up"] = f"{min(peers) / times['ours']:.2f}x"
    return cells


def current_page() -> str:
    """Returns the performance page with the current run between its markers."""
    tables = render(json.loads(CURRENT.read_text()))
    between = r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)"
    return re.sub(between, lambda _: tables, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
