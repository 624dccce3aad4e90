"""Compiling, timing and checking one case."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Container
from typing import Any

import jax

from bench import timing
from bench.case import UNTUNED, Case, Contender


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
            return timing.refusal(error)

    contenders = case.contenders(on_gpu=on_gpu)
    names = [name for name in case.columns or contenders if only is None or name in only]
    return Programs(
        jax.jit(case.inputs).lower().compile(UNTUNED),
        _compile(case.reference(), shapes, options=UNTUNED),
        {name: build(contenders[name]) for name in names},
    )


def _runner(contender: Contender, argument: Any) -> Any:
    """Returns the function of one argument that is timed."""
    build = functools.partial(_compile, options=contender.compiler_options)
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
    times, not_run = {}, {}
    for name, run in programs.runs.items():
        found = run if isinstance(run, str) else _measure(*run, case, inputs, want, on_gpu)
        if not isinstance(found, str):
            times[name] = found
        elif isinstance(run, str) or run[0].is_peer:
            not_run[name] = found
        else:
            raise SystemExit(f"On {case.label}, {name} {found}.")
    return {
        "workload": case.workload,
        "case": case.name,
        "page_size": case.page_size,
        "bytes": case.live_bytes,
        "flops": case.flops,
        "target_us": case.target,
        "times": times,
        "not_run": not_run,
    }


def _measure(
    contender: Contender, run: Any, case: Case, inputs: Any, want: Any, on_gpu: bool
) -> dict[str, Any] | str:
    """Returns a contender's entry in the results, or what went wrong."""

    def check(results: list[Any]) -> str | None:
        return None if contender.is_floor else timing.fault(map(contender.unpack, results), want)

    argument, tuning = jax.block_until_ready(contender.prepare(inputs)), {}
    time = timing.time_on_gpu if on_gpu else timing.time_on_cpu
    how: dict[str, Any] = {"consumes": contender.in_place, "repeats": contender.repeats}
    try:
        if contender.tunes:
            settings = run(argument)
            tried = timing.try_settings(settings, argument, case.live_bytes, check)
            if not (right := [(us, name) for name, us in tried.items() if not isinstance(us, str)]):
                return str(next(iter(tried.values())))
            _, best = min(right)
            run, tuning = settings[best], {"setting": best, "tried": tried}
        taken, results = time(run, argument, case.live_bytes, **how)
    except Exception as error:
        if contender.is_jax:  # Only the others compile this late.
            raise
        return timing.refusal(error)
    return check(results) or dataclasses.asdict(taken) | tuning
