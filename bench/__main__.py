"""Times the kernels beside FlashInfer, cuDNN, FLA and a floor.

`python -m bench compare` judges a change by the results, and `python -m bench record` keeps them.
"""

import argparse
import dataclasses
import io
import json
import pathlib
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence

import jax

try:
    from bench import compare, compiling, record, runner, tables
except ImportError as error:
    raise SystemExit(f'{error}. Run pip install ".[bench]".') from None

from bench import groups, machine
from bench.case import Case


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--group", choices=groups.GROUPS, help="the cases to run; by default, headline")
    add("--only", nargs="+", help='run the cases of any group that contain one of these, as "FP8"')
    add("--columns", nargs="+", help='time these, as "ours" or "backend=triton"')
    add("--baseline", metavar="COMMIT", help="time that commit's library too, in the same run")
    add("--out", type=pathlib.Path, default="build/bench.json", help="JSON to write")
    add("--update", action="store_true", help="also run the cases that --out holds again")
    return parser


def _select(args: argparse.Namespace, *, on_gpu: bool) -> list[Case]:
    """Returns the cases to run, or raises ValueError."""
    every = [case for group in groups.GROUPS.values() for case in group] if on_gpu else groups.SMALL
    cases = every
    if on_gpu and (args.group or not args.only):
        cases = groups.GROUPS[args.group or "headline"]

    if args.only:
        labels = "".join(f"\n  {case.label}" for case in cases)
        cases = [case for case in cases if any(words in case.label for words in args.only)]
        if not cases:
            raise ValueError(f"--only {args.only!r} matches none of:{labels}")

    if args.update:
        if not args.out.is_file():
            raise ValueError(f"--update needs an earlier run, and {args.out} does not exist.")
        earlier = set(map(tables.label, json.loads(args.out.read_text())["rows"]))
        if gone := earlier - {case.label for case in every}:
            raise ValueError(
                f"--update cannot run {min(gone)!r} of {args.out} here. Choose another --out."
            )
        cases = [*cases, *(case for case in every if case.label in earlier)]

    if args.columns:
        known = {name for case in cases for name in case.contenders()}
        if unknown := set(args.columns) - known:
            raise ValueError(f"--columns {sorted(unknown)} are not among {sorted(known)}.")
        cases = [dataclasses.replace(case, columns=tuple(args.columns)) for case in cases]

    first: dict[str, Case] = {}  # Two groups may share a case.
    for case in cases:
        first.setdefault(case.label, case)
    return list(first.values())


def _check_out(commit: str, folder: pathlib.Path) -> None:
    """Puts a commit's library into a folder, or raises ValueError."""
    command = ["git", "archive", commit, "pallas_attn"]
    archive = subprocess.run(command, cwd=machine.ROOT, capture_output=True)
    if archive.returncode:
        raise ValueError(f"--baseline must be a commit of this checkout, as HEAD, got {commit!r}.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    argv = sys.argv[1:] if argv is None else list(argv)
    if argv[:1] == ["compare"]:
        sys.exit(compare.main(argv[1:]))
    if argv[:1] == ["record"]:
        return record.main(argv[1:])
    parser = _parser()
    args = parser.parse_args(argv)
    start = time.monotonic()

    on_gpu = jax.default_backend() == "gpu"
    if on_gpu:
        machine.load_kernels()
    else:
        print("No GPU: running small cases on the XLA back end. These times say nothing of a GPU.")

    with tempfile.TemporaryDirectory() as folder:
        try:
            cases = _select(args, on_gpu=on_gpu)
            if args.baseline:
                _check_out(args.baseline, pathlib.Path(folder))
        except ValueError as error:
            parser.error(str(error))
        args.out.parent.mkdir(parents=True, exist_ok=True)
        programs = compiling.compile_all(cases, pathlib.Path(folder) if args.baseline else None)
    rows = runner.run(cases, programs)

    results = machine.describe() | {
        "group": next((name for name, group in groups.GROUPS.items() if group == cases), None),
        "baseline": args.baseline,
        "seconds": round(time.monotonic() - start),
        "rows": rows,
    }
    tables.save(results, args.out)
    print(f"\n{tables.render(results)}\nWrote {args.out}")


if __name__ == "__main__":
    main()
