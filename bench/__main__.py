"""Times every kernel beside FlashInfer, cuDNN, FLA, plain XLA and a floor.

`python -m bench compare A B` judges a change by the results before and after it.
"""

import argparse
import concurrent.futures
import json
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import jax

try:
    from tqdm import tqdm

    from bench import compare, report
except ImportError as error:
    raise SystemExit(f'{error}. Run pip install ".[bench]".') from None

from bench import decode, kda, machine, off_table, prefill, sparse
from bench.runner import compile_case, run_case

FAMILIES: Any = prefill, decode, sparse, kda, off_table


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    argv = sys.argv[1:] if argv is None else list(argv)
    if argv[:1] == ["compare"]:
        sys.exit(compare.main(argv[1:]))
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help='run the cases that contain these, as "depth"'
    )
    parser.add_argument("--columns", nargs="+", help='time only these, as "ours"')
    parser.add_argument(
        "--out", type=pathlib.Path, default="build/bench.json", help="JSON to write"
    )
    parser.add_argument(
        "--update", action="store_true", help="keep the other cases of the run that --out holds"
    )
    args = parser.parse_args(argv)

    device = jax.devices()[0]
    on_gpu = device.platform == "gpu"
    if not on_gpu:
        print("No GPU: running small cases on the XLA back end. These times say nothing of a GPU.")
    every = [case for x in FAMILIES for case in (x.CASES if on_gpu else x.SMALL_CASES)]
    if not (cases := [case for case in every if any(x in case.label for x in args.only)]):
        labels = "".join(f"\n  {case.label}" for case in every)
        parser.error(f"--only {args.only!r} matches none of:{labels}")
    known = {name for case in cases for name in case.contenders(on_gpu=on_gpu)}
    if unknown := set(args.columns or ()) - known:
        parser.error(f"--columns {sorted(unknown)} are not among {sorted(known)}.")
    if args.columns and args.update:
        parser.error("--update replaces whole rows, so it cannot take --columns.")
    earlier: dict[str, Any] = {"rows": [], "versions": {}}
    if args.update:
        if not args.out.is_file():
            parser.error(f"--update needs an earlier run, and {args.out} does not exist.")
        earlier = json.loads(args.out.read_text())
        now = {"device": device.device_kind, **machine.versions()}
        for name, then in {"device": earlier["device"], **earlier["versions"]}.items():
            if now.get(name, then) != then:
                parser.error(f"--update cannot mix {name} {now[name]} with {then}. Run every case.")
    args.out.parent.mkdir(parents=True, exist_ok=True)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        compiling = pool.map(lambda case: compile_case(case, on_gpu, args.columns), cases)
        programs = list(tqdm(compiling, desc="Compiling", total=len(cases)))
    timed = tqdm(zip(cases, programs, strict=True), desc="Timing", total=len(cases))
    rows = [*earlier["rows"], *(run_case(case, compiled, on_gpu) for case, compiled in timed)]
    results = machine.describe() | {
        "clock": "CUPTI kernel time" if on_gpu else "wall clock",
        "versions": dict(sorted((earlier["versions"] | machine.versions()).items())),
        "rows": list({report.key(row): row for row in rows}.values()),
    }
    report.save(results, args.out)
    print(f"\n{report.render(results)}\nWrote {args.out}")


if __name__ == "__main__":
    main()
