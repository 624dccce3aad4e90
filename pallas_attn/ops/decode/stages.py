"""A planner's stages, which run unchanged in XLA and as Mosaic kernels.

A stage is a scalar program that makes one record of a table, and may reduce over whole earlier
tables to do so. XLA maps it over all records. A kernel gives each record a CTA.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core import backends, boundary

Record = TypeVar("Record", bound=tuple[Any, ...])  # A named tuple of int32.

_MOST_REQUESTS_IN_KERNELS = 512  # A kernel holds whole tables in registers.
_PAIRS_AT_ONCE = 2**24  # Of records. XLA may store a number for each.


@dataclasses.dataclass(frozen=True)
class Stages:
    """Runs stages in XLA, and is their view of arrays. A kernel overrides all but `read`."""

    def run(self, stage: Callable[..., Any], count: int, *arrays: jax.Array) -> jax.Array:
        """Returns the flat table of `stage(self, *arrays, i)`, for so many values of i."""
        make = functools.partial(stage, self, *arrays)
        records = lax.map(make, jnp.arange(count), batch_size=_PAIRS_AT_ONCE // count)
        return jnp.stack(records, axis=1).ravel()

    def numbers(self, count: int) -> jax.Array:
        """Returns a vector of numbers from 0. It may run past the count."""
        return jnp.arange(count)

    def take(self, array: Any, index: jax.Array) -> jax.Array:
        """Returns one element of a flat array, or a vector of them. Past its end, the last."""
        return array.at[index].get(mode="clip")

    def least(self, of: Callable[[jax.Array], jax.Array], start: Any, stop: Any, most: int) -> Any:
        """Returns the minimum of a function, over at least `[start, stop)` of `most` numbers."""
        return of(jnp.arange(most)).min()

    def read(self, kind: type[Record], table: Any, index: jax.Array) -> Record:
        """Returns one record of a table, or vectors of their fields. Past its end, the last."""
        width = len(kind._fields)  # type: ignore[attr-defined]
        first = jnp.minimum(index, table.shape[0] // width - 1) * width
        return kind(*(self.take(table, first + i) for i in range(width)))


def has_kernels(target: backends.Target) -> bool:
    """Says whether planners run as Mosaic kernels. The interpreter would be too slow."""
    return not (target.interpret or backends.unavailable("mosaic", target))


def call(program: Callable[..., jax.Array], static: Any, *arrays: Any) -> jax.Array:
    """Returns `program(static, stages, *arrays)`, with the stages that suit `static.batch`."""
    target = backends.current_target()
    portable = _run, (program, static, Stages())
    if static.batch.size > _MOST_REQUESTS_IN_KERNELS or not has_kernels(target):
        return boundary.call(*portable, *arrays)
    stages = backends.load("mosaic", beside=__name__).KernelStages(target)
    return boundary.call(_run, (program, static, stages), *arrays, portable=portable)


def _run(call: tuple[Any, ...], *arrays: jax.Array) -> jax.Array:
    program, *static = call
    return program(*static, *arrays)
