"""Records whole groups in bench/results. One pool of processes compiles them all."""

import argparse
import itertools
import re
import time
from collections.abc import Sequence

import jax

from bench import compiling, groups, machine, report, runner, tables


def _card(device: str) -> str:
    """Returns "h100" for "NVIDIA H100 80GB HBM3"."""
    model = re.search(r"\w*\d\w*", device)
    return (model[0] if model else device).lower()


def main(argv: Sequence[str]) -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(prog="python -m bench record", description=__doc__)
    every = list(groups.GROUPS)
    parser.add_argument("--groups", nargs="+", choices=every, default=every, help="by default, all")
    names = list(dict.fromkeys(parser.parse_args(argv).groups))
    if jax.default_backend() != "gpu":
        parser.error("A record needs a GPU. Without one, python -m bench runs small cases.")
    head = machine.describe()
    if not machine.is_clean(head["commit"]):
        parser.error("A record names its commit. Commit your changes first.")

    start = time.monotonic()
    machine.load_kernels()
    cases = [case for name in names for case in groups.GROUPS[name]]
    rows = iter(runner.run(cases, compiling.compile_all(cases)))
    seconds = round(time.monotonic() - start)

    for name in names:
        own = list(itertools.islice(rows, len(groups.GROUPS[name])))
        path = report.path(name, _card(head["device"]))
        tables.save(head | {"group": name, "baseline": None, "seconds": seconds, "rows": own}, path)
        print(f"Wrote {path}")
