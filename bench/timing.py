"""Timing a compiled call with a cold L2 cache."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

_ROTATION_BYTES = 256 * 2**20
_REPEATS = 30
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


def time_on_gpu(compiled: Any, argument: Any, live_bytes: int) -> tuple[Timing, list[jax.Array]]:
    """Adds up the time that the GPU spends in a call's kernels. Returns every result too."""
    from jax.experimental.mosaic.gpu import profiler

    count = -(-_ROTATION_BYTES // live_bytes)
    copies = [argument, *(jax.tree.map(jnp.copy, argument) for _ in range(count - 1))]
    rotation = _Rotation(compiled, copies)
    jax.block_until_ready([rotation() for _ in copies])  # Each copy is now the least recently used.
    rotation.results.clear()
    # JAX 0.11 detaches CUPTI after each measurement by default, which is slow.
    options: dict[str, Any] = {"finalize": False} if jax.__version_info__ < (0, 12) else {}
    cupti: Any = profiler.Cupti(**options)
    _, runs = cupti.measure(rotation, aggregate=False, iterations=_REPEATS)()

    def median_us(milliseconds: Any) -> float:
        return round(1e3 * float(statistics.median(milliseconds)), 2)

    kernels: dict[str, float] = {}
    for launches in zip(*runs, strict=True):
        name = launches[0][0]
        kernels[name] = round(kernels.get(name, 0) + median_us(t for _, t in launches), 2)
    return Timing(median_us(sum(t for _, t in run) for run in runs), kernels), rotation.results


def time_on_cpu(compiled: Any, argument: Any, live_bytes: int) -> tuple[Timing, list[jax.Array]]:
    """Takes wall-clock time, with a warm cache."""
    results, seconds = [], []
    for _ in range(5):
        start = time.perf_counter()
        results.append(jax.block_until_ready(compiled(argument)))
        seconds.append(time.perf_counter() - start)
    return Timing(round(1e6 * statistics.median(seconds), 2), {}), results


@jax.jit
def _error(got: jax.Array, want: jax.Array) -> jax.Array:
    difference, want = (x.reshape(len(want), -1) for x in (got.astype(want.dtype) - want, want))
    return (jnp.linalg.norm(difference, axis=1) / jnp.linalg.norm(want, axis=1)).max()


def fault(results: Iterable[jax.Array], want: jax.Array) -> str | None:
    """Says what is wrong with the timed results, if anything."""
    for result in results:
        if not (error := float(_error(result, want))) <= _TOLERANCE:
            return f"gave a wrong result: relative error {error:.3g} > {_TOLERANCE}"
    return None
