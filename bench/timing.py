"""Timing a compiled call with a cold L2 cache."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_ROTATION_BYTES = 256 * 2**20
REPEATS = 30
_TOLERANCE = 1e-2  # Relative L2 error of a request or a packed token. bfloat16 rounding gives 3e-3.


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median microseconds of a call, and of its kernels, added up by name."""

    us: float
    kernels: dict[str, float]


class _Rotation:
    """Calls a function on copies of its input in turn, and keeps the results."""

    def __init__(self, compiled: Any, copies: list[Any]) -> None:
        self.results: list[jax.Array] = []
        self._compiled, self._copies = compiled, itertools.cycle(copies)

    def __call__(self) -> jax.Array:
        self.results.append(self._compiled(next(self._copies)))
        return self.results[-1]

    # JAX's profiler would jit this object, unless it has a jitted function's attributes.
    lower = trace = __call__


def _copy(argument: Any) -> Any:
    return jax.tree.map(jnp.copy, argument)


def time_on_gpu(
    compiled: Any, argument: Any, live_bytes: int, *, consumes: bool = False, repeats: int = REPEATS
) -> tuple[Timing, list[Any]]:
    """Adds up the time that the GPU spends in a call's kernels. Returns every result too.

    A call that `consumes` its argument gets a new copy each time.
    """
    from jax.experimental.mosaic.gpu import profiler

    count = -(-_ROTATION_BYTES // live_bytes)
    if consumes:  # The profiler makes one call more than it times.
        copies = [_copy(argument) for _ in range(count + repeats + 1)]
    else:
        copies = [argument, *(_copy(argument) for _ in range(count - 1))]
    rotation = _Rotation(compiled, jax.block_until_ready(copies))
    jax.block_until_ready([rotation() for _ in range(count)])  # The next copy has now left L2.
    rotation.results.clear()
    # JAX 0.11 detaches CUPTI after each measurement by default, which is slow.
    options: dict[str, Any] = {"finalize": False} if jax.__version_info__ < (0, 12) else {}
    cupti: Any = profiler.Cupti(**options)
    _, runs = cupti.measure(rotation, aggregate=False, iterations=repeats)()

    def median_us(milliseconds: Any) -> float:
        return round(1e3 * float(statistics.median(milliseconds)), 2)

    kernels: dict[str, float] = {}
    for launches in zip(*runs, strict=True):
        name = launches[0][0]
        kernels[name] = round(kernels.get(name, 0) + median_us(t for _, t in launches), 2)
    return Timing(median_us(sum(t for _, t in run) for run in runs), kernels), rotation.results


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
    return Timing(round(1e6 * statistics.median(seconds), 2), {}), results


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
