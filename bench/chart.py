"""The chart of every case that has a target."""

import json
import pathlib
from collections.abc import Sequence
from typing import NamedTuple

_COLOURS = {"faster": "#0072b2", "tie": "#8c8c8c", "slower": "#d55e00"}


class Bar(NamedTuple):
    """One case, in microseconds."""

    label: str
    ours: float
    theirs: float
    peer: str
    verdict: str  # "faster", "tie" or "slower"


def description(bars: Sequence[Bar]) -> str:
    """Returns the figures, which the file carries so that a test can see that it is current."""
    return json.dumps(bars)


def draw(bars: Sequence[Bar], title: str, path: pathlib.Path) -> None:
    """Writes an SVG file. Bars start at 1, so that a loss points left."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1 + 0.24 * len(bars)), layout="constrained")
    axes, ratios = figure.subplots(), [bar.theirs / bar.ours for bar in bars]
    for verdict, colour in _COLOURS.items():
        if rows := [i for i, bar in enumerate(bars) if bar.verdict == verdict]:
            axes.barh(rows, [ratios[i] - 1 for i in rows], left=1, color=colour, label=verdict)
    for row, (bar, ratio) in enumerate(zip(bars, ratios, strict=True)):
        text = f"  {bar.ours:.1f} us, {bar.peer} {bar.theirs:.1f}"
        axes.text(max(ratio, 1), row, text, va="center", size=8)
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars], size=9)
    axes.set(xlim=(min(*ratios, 1) - 0.05, max(ratios) * 1.3), ylim=(len(bars) - 0.4, -0.6))
    axes.set(title=title, xlabel="The best peer's time over pallas_attn's")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pallas_attn"}):
        figure.savefig(path, metadata={"Date": None, "Description": description(bars)})
