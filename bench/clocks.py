"""The two clocks: how long a chain of calls takes, and for how much of that the GPU is busy.

Contenders take turns in a shuffled order, so that none pays for a card that another has heated.
"""

import collections
import pathlib
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

_CHAIN_ROUNDS = 9
_BUSY_ROUNDS = 3
_TRIES = 20  # Of one round. On a host with every core busy, one try in six fails.
_MARGIN_SECONDS = 1e-3  # The profiler lines up the GPU's clock with the host's to well within this.
_TURN = "turn of "
_CPP_TYPES = re.compile("[<(]|(?<=[a-z])I[LN]")  # Where they start in a name, plain or mangled.


class Event(NamedTuple):
    """A kernel or a copy on the GPU, or a span on the host. Times are in microseconds."""

    name: str
    start: float
    end: float


class Busy(NamedTuple):
    """Microseconds for each call: in every round, and by kernel in the last."""

    rounds: list[float]
    kernels: dict[str, float]


def median_and_deviation(times: list[float]) -> tuple[float, float]:
    """Returns the median, and the median distance from it."""
    median = statistics.median(times)
    return round(median, 2), round(statistics.median(abs(x - median) for x in times), 2)


def _turns(names: Iterable[str], rounds: int) -> Iterator[str]:
    order = list(names)
    shuffler = random.Random(0)
    for _ in range(rounds):
        yield from shuffler.sample(order, len(order))


def replay_times(
    replays: Mapping[str, Callable[[int], Any]], rounds: int = _CHAIN_ROUNDS
) -> dict[str, list[float]]:
    """Returns the microseconds that one more queued replay takes, by the wall clock, in each round.

    Each function runs so many replays, and waits. The difference between three and one leaves out
    the time to start the first and to wake the host after the last.
    """
    times: dict[str, list[float]] = {name: [] for name in replays}
    for name in _turns(replays, rounds):
        replays[name](2)  # Records CUDA graphs, and brings the card to this load's clock speed.
        times[name].append(1e6 * _seconds_of_one_more(name, replays[name]))
    return times


def _seconds_of_one_more(name: str, replay: Callable[[int], Any]) -> float:
    """Tries again if the host stalled, so that one replay took as long as three."""
    for _ in range(_TRIES):
        one = _seconds(replay, 1)
        three = _seconds(replay, 3)
        if three > one:
            return (three - one) / 2
    raise RuntimeError(
        f"Three replays of {name} took no longer than one, in {_TRIES} tries. Stop the host's "
        "other work, and check that a replay waits for its result."
    )


def _seconds(replay: Callable[[int], Any], times: int) -> float:
    start = time.perf_counter()
    replay(times)
    return time.perf_counter() - start


def busy_times(runs: Mapping[str, Callable[[], int]]) -> dict[str, Busy]:
    """Profiles each function, which makes some calls, waits for them and returns their number."""
    calls = {name: run() for name, run in runs.items()}

    def take_turns() -> None:
        for name in _turns(runs, _BUSY_ROUNDS):
            runs[name]()
            time.sleep(_MARGIN_SECONDS)
            with jax.profiler.TraceAnnotation(_TURN + name):
                time.sleep(_MARGIN_SECONDS)
                runs[name]()
                time.sleep(_MARGIN_SECONDS)
            time.sleep(_MARGIN_SECONDS)

    on_gpu, turns = profile(take_turns)
    found = {}
    for name in runs:
        own = [turn for turn in turns if turn.name == _TURN + name]
        rounds = [[x for x in on_gpu if turn.start <= x.start < turn.end] for turn in own]
        if len(counts := {len(events) for events in rounds}) != 1 or 0 in counts:
            raise RuntimeError(f"The profiler lost some of {name}'s kernels: it saw {counts}.")
        times = [busy_time(events) / calls[name] for events in rounds]
        found[name] = Busy(times, _by_kernel(rounds[-1], calls[name]))
    return found


def busy_time(events: Iterable[Event]) -> float:
    """Returns the time in which at least one event runs."""
    total = 0.0
    covered = float("-inf")
    for event in sorted(events, key=lambda event: event.start):
        total += max(event.end - max(event.start, covered), 0)
        covered = max(covered, event.end)
    return total


def _by_kernel(events: list[Event], calls: int) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for event in events:
        name = _CPP_TYPES.split(event.name.removeprefix("void "))[0]
        totals[re.sub(r"([._]\d+)+$", "", name)] += event.end - event.start  # XLA numbers its own.
    return {name: round(total / calls, 2) for name, total in totals.items()}


def profile(run: Callable[[], Any]) -> tuple[list[Event], list[Event]]:
    """Returns the kernels and copies of `run()` in order, and the host's annotated spans."""
    options = jax.profiler.ProfileOptions()
    options.host_tracer_level = 1
    options.python_tracer_level = 0
    options.enable_hlo_proto = False  # Or each trace would hold every loaded program.
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(run())
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path))
    gpu = planes.find_plane_with_name("/device:GPU:0")
    host: Any = planes.find_plane_with_name("/host:CPU")
    if gpu is None:
        raise RuntimeError("The profiler saw nothing on the GPU. Check that JAX can load CUPTI.")
    streams = [line for line in gpu.lines if line.name.startswith("Stream")]
    return _events(streams), _events(host.lines)


def _events(lines: Iterable[Any]) -> list[Event]:
    found = (Event(x.name, x.start_ns / 1e3, x.end_ns / 1e3) for line in lines for x in line.events)
    return sorted(found, key=lambda event: event.start)
