"""Reading a call's mask inside a kernel, and finding the runs of keys that its ranges make."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.masks import Mask
from pallas_attn.core.integers import ceil_div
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


def least_over_rows(
    mask_of: Callable[[jax.Array, Any], Mask],
    first_row: jax.Array,
    block_q: int,
    group: int,
    *,
    interpret: bool,
) -> Callable[..., tuple[jax.Array, ...]]:
    """Returns the `least` that finds runs in a block of rows, of which each token has a `group`.

    `mask_of` takes a request's tokens and their layout. Each warp finds the minima by itself, 32
    tokens at a time. With a loop over those, ptxas would spill in the consumers' main loop.
    """
    first_token = lax.div(first_row, group)
    last_token = lax.div(first_row + (block_q - 1), group)
    most_tokens = ceil_div(block_q, group) + (block_q % group > 0)

    def least(of: Callable[[Mask], tuple[jax.Array, ...]]) -> tuple[jax.Array, ...]:
        minima = []
        for skipped in range(0, most_tokens, _LANES):
            tokens = iota((_LANES,), 0, ACROSS_LANES) + (first_token + skipped)
            found = of(mask_of(jnp.minimum(tokens, last_token), ACROSS_LANES))
            minima.append([lanes.least_in_warp(x, interpret=interpret) for x in found])
        return tuple(functools.reduce(jnp.minimum, x) for x in zip(*minima, strict=True))

    return least
