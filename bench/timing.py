"""Timing a compiled call with a cold L2 cache."""

import dataclasses
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROTATION_BYTES = 256 * 2**20
REPEATS = 30
_TRIALS = 5  # Calls that decide whether a setting is the fastest.
_CPP_TYPES = re.compile("[<(]|(?<=[a-z])I[LN]")  # Where they start in a name, plain or mangled.
_TOLERANCE = 1e-2  # Relative L2 error of a request or a packed token. bfloat16 rounding gives 3e-3.


@dataclasses.dataclass(frozen=True)
class Timing:
    """Microseconds: a call's median and median absolute deviation, and its kernels' by name."""

    us: float
    mad: float
    kernels: dict[str, float]

    @classmethod
    def of(cls, calls: list[float], kernels: dict[str, float]) -> "Timing":
        """Sums up the times of some calls."""
        median = statistics.median(calls)
        mad = statistics.median(abs(us - median) for us in calls)
        return cls(round(median, 2), round(mad, 2), kernels)


class _Rotation:
    """Calls a function on copies of its input in turn, and keeps the results."""

    def __init__(self, compiled: Any, copies: Iterator[Any]) -> None:
        self.results: list[jax.Array] = []
        self._compiled, self._copies = compiled, copies

    def __call__(self) -> jax.Array:
        self.results.append(self._compiled(next(self._copies)))
        return self.results[-1]

    # JAX's profiler would jit this object, unless it has a jitted function's attributes.
    lower = trace = __call__


def _copy(argument: Any) -> Any:
    return jax.tree.map(jnp.copy, argument)


def _copies(argument: Any, count: int) -> Iterator[Any]:
    copies = [argument, *(_copy(argument) for _ in range(count - 1))]
    return itertools.cycle(jax.block_until_ready(copies))


def time_on_gpu(
    compiled: Any, argument: Any, live_bytes: int, *, consumes: bool = False, repeats: int = REPEATS
) -> tuple[Timing, list[Any]]:
    """Adds up the time that the GPU spends in a call's kernels. Returns every result too.

    A call that `consumes` its argument gets a new copy each time.
    """
    count = -(-_ROTATION_BYTES // live_bytes)
    # The profiler makes one call more than it times.
    copies = _copies(_copy(argument), count + repeats + 1) if consumes else _copies(argument, count)
    for _ in range(count):  # After these, the next copy has left L2.
        jax.block_until_ready(compiled(next(copies)))
    return _profile(_Rotation(compiled, copies), repeats)


def _profile(rotation: _Rotation, repeats: int) -> tuple[Timing, list[Any]]:
    from jax.experimental.mosaic.gpu import profiler

    # JAX 0.11 detaches CUPTI after each measurement by default, which is slow.
    options: dict[str, Any] = {"finalize": False} if jax.__version_info__ < (0, 12) else {}
    cupti: Any = profiler.Cupti(**options)
    _, runs = cupti.measure(rotation, aggregate=False, iterations=repeats)()
    kernels: dict[str, float] = {}
    for launches in zip(*runs, strict=True):
        name = _CPP_TYPES.split(launches[0][0].removeprefix("void "))[0]
        us = 1e3 * statistics.median(ms for _, ms in launches)
        kernels[name] = round(kernels.get(name, 0) + us, 2)
    return Timing.of([1e3 * sum(ms for _, ms in run) for run in runs], kernels), rotation.results


def try_settings(
    runs: Mapping[str, Any], argument: Any, live_bytes: int, check: Callable[[Any], str | None]
) -> dict[str, float | str]:
    """Returns each setting's time over a few calls, or what `check` or the call had against it."""
    copies = _copies(argument, -(-_ROTATION_BYTES // live_bytes))
    found: dict[str, float | str] = {}
    for name, run in runs.items():
        try:
            taken, results = _profile(_Rotation(run, copies), _TRIALS)
        except Exception as error:
            found[name] = refusal(error)
        else:
            found[name] = check(results[-1:]) or taken.us
    return found


def refusal(error: Exception) -> str:
    """Says in one line why a peer did not run."""
    return f"refused: {(str(error) or repr(error)).splitlines()[0]}"


def time_on_cpu(
    compiled: Any, argument: Any, live_bytes: int, *, consumes: bool = False, repeats: int = REPEATS
) -> tuple[Timing, list[Any]]:
    """Takes wall-clock time, with a warm cache."""
    results, seconds = [], []
    for _ in range(min(repeats, 5)):
        own = jax.block_until_ready(_copy(argument)) if consumes else argument
        start = time.perf_counter()
        results.append(jax.block_until_ready(compiled(own)))
        seconds.append(time.perf_counter() - start)
    return Timing.of([1e6 * x for x in seconds], {}), results


@jax.jit
def _error(got: jax.Array, want: jax.Array) -> jax.Array:
    difference, want = (x.reshape(len(want), -1) for x in (got.astype(want.dtype) - want, want))
    return (jnp.linalg.norm(difference, axis=1) / jnp.linalg.norm(want, axis=1)).max()


def fault(results: Iterable[Any], want: Any, tolerance: float = _TOLERANCE) -> str | None:
    """Says what is wrong with the timed results, if anything. Each is a pytree like `want`."""
    for result in results:
        errors = jax.tree.leaves(jax.tree.map(_error, result, want))
        if not (error := float(np.max(errors))) <= tolerance:
            return f"gave a wrong result: relative error {error:.3g} > {tolerance}"
    return None
