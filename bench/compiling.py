"""Compiles every program of a run in a pool of processes, before anything is timed.

Tracing holds Python's lock, so threads would take turns. This module must not import the library:
a process that compiles the baseline finds another copy first.
"""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable
from tqdm import tqdm

from bench import chain, checking
from bench.case import UNTUNED, Case, Contender

BASELINE = "baseline "  # Before the name of a column that another commit's library runs.

_MOST_PROCESSES = 14  # Each has a CUDA context of its own.


class Column(NamedTuple):
    """A contender's programs. One in PyTorch has only `prepare`, if that."""

    contender: Contender
    prepare: Any = None
    chain: Any = None
    single_call: Any = None  # To check a contender that keeps changing its pool in the chain.


class Programs(NamedTuple):
    """A case's programs. A contender that cannot run has its reason instead."""

    inputs: Any
    reference: Any
    columns: dict[str, Column | str]


def compile_all(cases: Sequence[Case], baseline: pathlib.Path | None = None) -> list[Programs]:
    """Returns each case's programs. `baseline` is a folder that holds another `pallas_attn`."""
    jobs: dict[tuple[Case, str | None], concurrent.futures.Future[Any]] = {}
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(_pool(None))
        baseline_pool = stack.enter_context(_pool(baseline)) if baseline else None
        for case in cases:
            jobs[case, None] = pool.submit(_compile_data, case)
            for name, contender in _chosen(case).items():
                if isinstance(contender, str):
                    continue
                jobs[case, name] = pool.submit(_compile_column, case, name)
                if baseline_pool and contender.role == "ours":
                    job = baseline_pool.submit(_compile_baseline, case, name)
                    jobs[case, BASELINE + name] = job
        finished = concurrent.futures.as_completed(jobs.values())
        for job in tqdm(finished, desc="Compiling", total=len(jobs)):
            job.result()

    def load(case: Case) -> Programs:
        columns: dict[str, Column | str] = {}
        for name, contender in _chosen(case).items():
            if isinstance(contender, str):
                columns[name] = contender
                continue
            for column in (name, BASELINE + name):
                if job := jobs.get((case, column)):
                    columns[column] = _load_column(contender, job.result())
        data = _load(jobs[case, None].result())
        return Programs(data["inputs"], data["reference"], columns)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        return list(tqdm(threads.map(load, cases), desc="Loading", total=len(cases)))


def _chosen(case: Case) -> dict[str, Contender | str]:
    contenders = case.contenders()
    return {name: contenders[name] for name in case.columns if name in contenders}


def _pool(library: pathlib.Path | None) -> concurrent.futures.Executor:
    size = min(os.cpu_count() or 1, _MOST_PROCESSES)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    return concurrent.futures.ProcessPoolExecutor(size, context, _start_process, (library,))


def _start_process(library: pathlib.Path | None) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if library:
        sys.path.insert(0, str(library))


@functools.cache
def _input_shapes(case: Case) -> Any:
    return jax.eval_shape(case.inputs)


def _compile_data(case: Case) -> dict[str, Any]:
    return {
        "inputs": _serialize(jax.jit(case.inputs).lower(), UNTUNED),
        "reference": _serialize(jax.jit(case.reference).lower(_input_shapes(case)), UNTUNED),
    }


def _compile_column(case: Case, name: str) -> dict[str, Any] | str:
    """Returns the programs by their names in `Column`, or why the contender refused."""
    contender = case.contenders()[name]
    assert isinstance(contender, Contender)
    argument = _input_shapes(case)
    programs = {}
    if contender.prepare:
        programs["prepare"] = _serialize(jax.jit(contender.prepare).lower(argument), UNTUNED)
        argument = jax.eval_shape(contender.prepare, argument)
    if contender.in_pytorch:
        return programs

    lengths = {"chain": chain.choose_length(case, contender)}
    if contender.in_place and contender.role != "floor":
        lengths["single_call"] = chain.SINGLE_CALL
    # The library says with this error that a forced back end cannot serve a call.
    may_refuse = Exception if contender.role == "peer" else NotImplementedError
    try:
        for use, length in lengths.items():
            lowered = chain.lower(contender, argument, length)
            programs[use] = _serialize(lowered, contender.compiler_options)
    except may_refuse as error:
        return checking.refusal(error)
    return programs


def _compile_baseline(case: Case, name: str) -> dict[str, Any] | str:
    """Like `_compile_column`, for an older library, which may lack a function or an argument."""
    try:
        return _compile_column(case, name)
    except (AttributeError, TypeError) as error:
        return checking.refusal(error)


def _serialize(lowered: jax.stages.Lowered, options: Any) -> Any:
    return serialize_executable.serialize(lowered.compile(options))


def _load(programs: dict[str, Any]) -> dict[str, Any]:
    load = functools.partial(
        serialize_executable.deserialize_and_load, execution_devices=jax.devices()[:1]
    )
    return {use: load(*program) for use, program in programs.items()}


def _load_column(contender: Contender, programs: dict[str, Any] | str) -> Column | str:
    return programs if isinstance(programs, str) else Column(contender, **_load(programs))
