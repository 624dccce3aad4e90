"""Times prefill, paged and sparse decode and KDA beside cuDNN, FLA, plain XLA and a floor."""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import pathlib
from collections.abc import Container, Sequence
from typing import Any

import jax

try:
    from tqdm import tqdm

    from bench import report
except ImportError as error:
    raise SystemExit(f'{error}. Run pip install ".[bench]".') from None

from bench import decode, kda, machine, prefill, sparse, timing
from bench.case import Case, Contender

_UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}


@dataclasses.dataclass(frozen=True)
class Programs:
    """A case's compiled programs. A contender that cannot run has its reason instead."""

    inputs: Any
    reference: Any
    runs: dict[str, tuple[Contender, Any] | str]


def compile_case(case: Case, on_gpu: bool, only: Container[str] | None = None) -> Programs:
    """Compiles everything first, so that nothing else uses the GPU while it is timed."""
    shapes = jax.eval_shape(case.inputs)

    def build(contender: Contender | str) -> tuple[Contender, Any] | str:
        if isinstance(contender, str):
            return contender
        try:
            return contender, _runner(contender, jax.eval_shape(contender.prepare, shapes))
        except Exception as error:
            if not contender.is_peer:
                raise
            return _refusal(error)

    contenders = case.contenders(on_gpu=on_gpu).items()
    return Programs(
        jax.jit(case.inputs).lower().compile(_UNTUNED),
        _compile(case.reference(), shapes, options=_UNTUNED),
        {name: build(found) for name, found in contenders if only is None or name in only},
    )


def _refusal(error: Exception) -> str:
    return f"refused: {(str(error) or repr(error)).splitlines()[0]}"


def _runner(contender: Contender, argument: Any) -> Any:
    """Returns the function of one argument that is timed."""
    build = functools.partial(_compile, options=None if contender.autotuned else _UNTUNED)
    if not contender.in_place:
        return build(contender.run, argument) if contender.is_jax else contender.run
    run = build(contender.run, *argument, donate=0) if contender.is_jax else contender.run
    return lambda pair: run(*pair)


_compiled: dict[Any, concurrent.futures.Future[Any]] = {}


def _compile(function: Any, *args: Any, options: Any = None, donate: int | None = None) -> Any:
    """Compiles each function once for each shape, however many threads ask."""
    mine: concurrent.futures.Future[Any] = concurrent.futures.Future()
    shared = _compiled.setdefault((function, str(args)), mine)
    if shared is mine:
        try:
            mine.set_result(jax.jit(function, donate_argnums=donate).lower(*args).compile(options))
        except Exception as error:
            mine.set_exception(error)
    return shared.result()


def run_case(case: Case, programs: Programs, on_gpu: bool) -> dict[str, Any]:
    """Times and checks each contender, and returns the case's row of the results."""
    inputs = programs.inputs()
    want = programs.reference(inputs)
    time = timing.time_on_gpu if on_gpu else timing.time_on_cpu
    times, not_run = {}, {}
    for name, run in programs.runs.items():
        if isinstance(run, str):
            not_run[name] = run
            continue
        contender, compiled = run
        how: dict[str, Any] = {"consumes": contender.in_place, "repeats": contender.repeats}
        try:
            taken, results = time(compiled, contender.prepare(inputs), case.live_bytes, **how)
        except Exception as error:
            if contender.is_jax:  # Only the others compile this late.
                raise
            not_run[name] = _refusal(error)
            continue
        if contender.is_floor or not (fault := timing.fault(map(contender.unpack, results), want)):
            times[name] = dataclasses.asdict(taken)
        elif contender.is_peer:
            not_run[name] = fault
        else:
            raise SystemExit(f"On {case.label}, {name} {fault}.")
        del results  # They may hold a pool each.
    return {
        "workload": case.workload,
        "case": case.name,
        "page_size": case.page_size,
        "bytes": case.live_bytes,
        "flops": case.flops,
        "recorded_peer": case.recorded,
        "target_us": case.target,
        "times": times,
        "not_run": not_run,
    }


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], help='run the cases that contain these, as "depth"'
    )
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
    families: Any = prefill, decode, sparse, kda
    every = [case for x in families for case in (x.CASES if on_gpu else x.SMALL_CASES)]
    if not (cases := [case for case in every if any(x in case.label for x in args.only)]):
        labels = "".join(f"\n  {case.label}" for case in every)
        parser.error(f"--only {args.only!r} matches none of:{labels}")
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
        compiling = pool.map(lambda case: compile_case(case, on_gpu), cases)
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
