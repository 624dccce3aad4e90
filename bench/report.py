"""Results as Markdown. `python -m bench.report` writes the current run into the docs."""

import collections
import json
import pathlib
import statistics
from typing import Any

from tabulate import tabulate

from bench import case, chart
from scripts import marks

ROOT = pathlib.Path(__file__).parents[1]
CURRENT = ROOT / "bench/results/h100.json"
CHART = ROOT / "docs/speed.svg"

_PEERS = ("FlashInfer", "cuDNN paged", "cuDNN dense", "XLA gather", "FLA", "FLA vk", "FLA kv")
_TIE, _TIE_US = 0.03, 0.5  # A gap under either is a tie.
_MOST_BEHIND = 1.1  # What an off-table case may take, over the best peer's time.


def key(row: dict[str, Any]) -> tuple[str, str, int | None]:
    """Returns what tells a row from all others."""
    return row["workload"], row["case"], row["page_size"]


def label(row: dict[str, Any]) -> str:
    """Returns the `Case.label` of a row."""
    return case.label(*key(row))


def save(results: dict[str, Any], path: pathlib.Path) -> None:
    """Writes a run as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def _best_xla(row: dict[str, Any]) -> float:
    return min(ms for name, ms in row["ms"].items() if name != "ours")


def render_model(results: dict[str, Any]) -> str:
    """Returns the table of whole decode steps."""
    cells = []
    for row in results["rows"]:
        times, sizes = row["ms"], row["bytes"]
        cells.append(
            {"batch": row["batch"], "layers": row["layers"]}
            | {name: f"{ms:.1f}" for name, ms in times.items()}
            | {"speed-up": f"{_best_xla(row) / times['ours']:.1f}x"}
            | {f"{name} MiB": f"{size / 2**20:.0f}" for name, size in sizes.items()}
        )
    table = tabulate(cells, headers="keys", tablefmt="github", disable_numparse=True)
    heading = f"{results['device']}, {results['date']}, JAX {results['versions']['jax']}."
    return f"{heading} Milliseconds by the wall clock.\n\n{table}\n"


def render(results: dict[str, Any]) -> str:
    """Returns a table for each workload."""
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"{results['device']}, {results['date']}. Microseconds of {results['clock']}.\n"
        f"Versions: {versions}."
    ]
    for workload in dict.fromkeys(row["workload"] for row in results["rows"]):
        rows = [row for row in results["rows"] if row["workload"] == workload]
        cells = [_cells(row, paged=any(x["page_size"] for x in rows)) for row in rows]
        seen = dict.fromkeys(name for row in cells for name in row)
        names = sorted(seen, key=lambda name: name in ("target", "speed-up"))
        lines = [[row.get(name, "-") for name in names] for row in cells]
        table = tabulate(lines, names, tablefmt="github", disable_numparse=True)
        parts += [f"### {workload[0].upper()}{workload[1:]}", table]
        reasons = {(name, why): None for row in rows for name, why in row["not_run"].items()}
        if reasons:
            parts.append(
                "Not run: " + " ".join(f"{name} {why.rstrip('.')}." for name, why in reasons)
            )
    return "\n\n".join(parts) + "\n"


def verdict(ours: float, theirs: float) -> str:
    """Returns "faster", "tie" or "slower"."""
    if abs(ours - theirs) < max(_TIE * theirs, _TIE_US):
        return "tie"
    return "faster" if ours < theirs else "slower"


def _race(row: dict[str, Any]) -> chart.Bar | None:
    """Returns our time beside the best peer's, if both ran."""
    times = {name: timing["us"] for name, timing in row["times"].items()}
    if "ours" not in times or not (peers := [name for name in _PEERS if name in times]):
        return None
    ours, peer = times["ours"], min(peers, key=times.__getitem__)
    return chart.Bar(label(row), ours, times[peer], peer, verdict(ours, times[peer]))


def _against_target(row: dict[str, Any]) -> str:
    ours, target = row["times"]["ours"]["us"], row["target_us"]
    return "met" if ours <= target else "tie" if verdict(ours, target) == "tie" else "missed"


def _cells(row: dict[str, Any], *, paged: bool) -> dict[str, str]:
    cells = {"case": row["case"]} | ({"page": str(row["page_size"] or "-")} if paged else {})
    for name, timing in row["times"].items():
        rate = f" ({row['flops'] / timing['us'] / 1e6:.0f})" if row["flops"] else ""
        kernel = timing.get("setting", "").partition(",")[0]
        cells[name] = f"{timing['us']:.1f}{rate} {kernel}".rstrip()
    if row["target_us"] and "ours" in row["times"]:
        cells["target"] = f"{row['target_us']:g} {_against_target(row)}"
    if race := _race(row):
        cells["speed-up"] = f"{race.theirs / race.ours:.2f}x"
    return cells


def bars(results: dict[str, Any]) -> list[chart.Bar]:
    """Returns what the chart shows: every case that has a target."""
    return [race for row in results["rows"] if row["target_us"] and (race := _race(row))]


def headline(results: dict[str, Any]) -> str:
    """Returns how the cases with a target fared, and those off the table, naming each loss."""
    aimed = {label(row): _against_target(row) for row in results["rows"] if row["target_us"]}
    missed = {
        label(row): f"{row['times']['ours']['us']:.1f} us, for a target of {row['target_us']:g}"
        for row in results["rows"]
        if aimed.get(label(row)) == "missed"
    }
    counts = collections.Counter(aimed.values())
    others = [row for row in results["rows"] if row["workload"].startswith("off-table")]
    races = list(filter(None, map(_race, others)))
    behind = [race for race in races if race.ours > _MOST_BEHIND * race.theirs]
    speed_ups = [race.theirs / race.ours for race in races]
    lines = [
        f"- Of {len(aimed)} cases with a target, {counts['met']} meet it, {counts['tie']} tie "
        f"with it and {counts['missed']} miss it" + (":" if missed else "."),
        *(f"  - {name}: {times}." for name, times in missed.items()),
        f"- On {len(races)} other shapes, the speed-up over the best peer is "
        f"{min(speed_ups):.2f}x to {max(speed_ups):.2f}x, with a geometric mean of "
        f"{statistics.geometric_mean(speed_ups):.2f}x.",
        *(f"  - {x.label} is {x.ours / x.theirs - 1:.0%} behind {x.peer}." for x in behind),
    ]
    return "\n".join(lines) + "\n"


def model_headline(results: dict[str, Any]) -> str:
    """Returns the README's first figures: whole steps with unrolled layers."""
    cells = [
        (f"{row['batch']} keys", f"{row['ms']['ours']:.1f} ms", f"{_best_xla(row):.1f} ms")
        for row in results["rows"]
        if row["layers"] == "unrolled"
    ]
    headers = ("Llama-3-8B-shaped decode step, H100", "pallas_attn", "Best XLA attention")
    return tabulate(cells, headers, tablefmt="github", disable_numparse=True) + "\n"


def current_pages() -> dict[pathlib.Path, str]:
    """Returns each page that shows figures, with the current run between its markers."""
    results = json.loads(CURRENT.read_text())
    steps = json.loads(CURRENT.with_stem("h100_model").read_text())
    tables = {
        "docs/performance.md": {"results": render(results), "steps": render_model(steps)},
        "README.md": {"results": headline(results), "steps": model_headline(steps)},
    }
    pages = {}
    for name, parts in tables.items():
        text = (ROOT / name).read_text()
        for mark, table in parts.items():
            text = marks.fill(text, mark, table)
        pages[ROOT / name] = text
    return pages


if __name__ == "__main__":
    for path, text in current_pages().items():
        path.write_text(text)
    run = json.loads(CURRENT.read_text())
    chart.draw(bars(run), run["device"], CHART)
