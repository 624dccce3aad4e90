"""One row of the self-check."""

import dataclasses
from collections.abc import Callable
from typing import Any

BF16_LIMIT = 2.0**-7  # Of the error, relative to the largest value.


@dataclasses.dataclass(frozen=True)
class Check:
    """`read(run(*args))` should give `want`: an array, or a tuple of them.

    Attributes:
      has_kernel: Whether `run` also takes `backend=`.
      donated: The place in `args` of a pool that is updated in place.
    """

    name: str
    run: Callable[..., Any]
    args: tuple[Any, ...]
    want: Any
    limit: float
    has_kernel: bool = False
    read: Callable[[Any], Any] = lambda result: result
    donated: int | None = None
