"""Results as Markdown. `python -m bench.report` writes the current run into the docs."""

import json
import pathlib
from typing import Any

from tabulate import tabulate

from bench import case
from scripts import marks

ROOT = pathlib.Path(__file__).parents[1]
CURRENT = ROOT / "bench/results/h100.json"

_PAGED_PEERS = ("FlashInfer", "cuDNN paged", "XLA gather")
_PEERS = (*_PAGED_PEERS, "cuDNN dense", "FLA", "FLA vk", "FLA kv")
_HEADLINES = {
    ("prefill", "dense 4096", None): "Prefill 4096 tokens, head size 64",
    ("prefill", "dense 8192, heads 32/8, D 128", None): "Prefill 8192, head size 128",
    ("prefill", "4096 over 32768", 64): "Prefill 4096 over 32768 paged keys",
    ("decode", "1 x 1024", 16): "Decode 1 request of 1024 keys, bf16",
    ("decode", "1 x 32768", 16): "Decode 1 of 32768, bf16",
    ("decode", "64 x 4096", 16): "Decode 64 of 4096, bf16",
    ("decode", "256 x 1024", 16): "Decode 256 of 1024, bf16",
    ("uneven", "200003 + 199 x 257", 128): "Decode 1 of 200003 beside 199 of 257, FP8",
    ("depth", "1 x 16384", 64): "Decode 1 of 16384, fp16, head size 256",
    ("sparse", "1 x 2051 of 8192", 784): "Sparse decode, 1 row of 2051 keys",
    ("sparse", "16 x 2051 of 8192", 784): "Sparse decode, 16 rows",
    ("KDA decode", "1, heads 32/32", None): "KDA decode, 1 request",
    ("KDA decode", "128, heads 32/32", None): "KDA decode, 128 requests",
    ("KDA prefill", "1 x 8192", None): "KDA prefill 8192, in XLA",
}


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
        table = tabulate(
            cells, headers="keys", tablefmt="github", disable_numparse=True, missingval="-"
        )
        parts += [f"### {workload[0].upper()}{workload[1:]}", table]
        reasons = {(name, why): None for row in rows for name, why in row["not_run"].items()}
        if reasons:
            parts.append(" ".join(f"Not run: {name} {why.rstrip('.')}." for name, why in reasons))
    return "\n\n".join(parts) + "\n"


def _best_peer(row: dict[str, Any], names: tuple[str, ...]) -> tuple[float, str] | None:
    """Returns the time and name of the fastest among `names`."""
    peers = [(row["times"][name]["us"], name) for name in names if name in row["times"]]
    return min(peers, default=None)


def _cells(row: dict[str, Any], *, paged: bool) -> dict[str, str]:
    times = {name: timing["us"] for name, timing in row["times"].items()}
    cells = {"case": row["case"]} | ({"page": str(row["page_size"] or "-")} if paged else {})
    for name, us in times.items():
        cells[name] = f"{us:.1f}" + (f" ({row['flops'] / us / 1e6:.0f})" if row["flops"] else "")
    if row["target_us"]:
        cells["target"] = f"{row['target_us']:g}"
    if "ours" in times and (best := _best_peer(row, _PEERS)):
        cells["speed-up"] = f"{best[0] / times['ours']:.2f}x"
    return cells


def headline(results: dict[str, Any]) -> str:
    """Returns the README's table: a few cases, each beside the best peer that does the same job."""
    cells = []
    for row in results["rows"]:
        name = _HEADLINES.get(key(row))
        if name and (best := _best_peer(row, _PAGED_PEERS if row["page_size"] else _PEERS)):
            us, peer = best
            cells.append((name, f"{row['times']['ours']['us']:.1f}", f"{us:.1f}", peer))
    headers = ("Case", "pallas_attn", "Best peer", "Which")
    return tabulate(cells, headers, tablefmt="github", disable_numparse=True) + "\n"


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
