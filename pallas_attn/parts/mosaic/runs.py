"""Reading a call's mask inside a kernel, and finding the runs of keys that its ranges make."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.masks import Mask, Run, find_run
from pallas_attn.core.checks import INT32_MAX
from pallas_attn.parts.mosaic import lanes
from pallas_attn.parts.mosaic.registers import ACROSS_LANES, iota
from pallas_attn.parts.mosaic.rows import gather_rows

_LANES = 32


def read_mask(mask_gmem: Mask, tokens: jax.Array, layout: Any, *, interpret: bool) -> Mask:
    """Returns the mask of some tokens, which are counted through all requests.

    What a tree holds for each request stays in global memory.
    """
    read = functools.partial(gather_rows, rows=tokens, layout=layout, interpret=interpret)
    start_gmem, stop_gmem, drafts = mask_gmem
    if drafts is not None:
        drafts = drafts._replace(hidden=tuple(map(read, drafts.hidden)))
    return Mask(read(start_gmem), read(stop_gmem), drafts)


def find(
    mask_of: Callable[[jax.Array, Any], Mask],
    first_token: jax.Array,
    last_token: jax.Array,
    first_key: jax.Array,
    *,
    interpret: bool,
) -> Run:
    """Returns the first run from a key on, among some of a request's tokens.

    `mask_of` takes tokens and their layout. Each warp finds the run by itself, 32 tokens at a time,
    since a producer has few registers.
    """
    steps = lax.div(last_token - first_token, _LANES) + 1

    def least(of: Callable[[Mask], tuple[jax.Array, ...]], count: int) -> tuple[jax.Array, ...]:
        def add(step: jax.Array, so_far: Any) -> Any:
            tokens = iota((_LANES,), 0, ACROSS_LANES) + (first_token + step * _LANES)
            found = of(mask_of(jnp.minimum(tokens, last_token), ACROSS_LANES))
            minima = (lanes.least_in_warp(x, interpret=interpret) for x in found)
            return tuple(map(jnp.minimum, so_far, minima))

        return lax.fori_loop(0, steps, add, (jnp.int32(INT32_MAX),) * count)

    return find_run(least, first_key)
