"""Reading a call's mask inside a kernel, and walking the runs of keys that its ranges make."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.masks import NO_KEY, Mask, Run, find_run
from pallas_attn.core.integers import ceil_div
from pallas_attn.parts.mosaic.registers import ACROSS_LANES, iota
from pallas_attn.parts.mosaic.rows import gather_rows

Carry = TypeVar("Carry")


def read_mask(mask_gmem: Mask, tokens: jax.Array, layout: Any, *, interpret: bool) -> Mask:
    """Returns the mask of some tokens, which are counted through all requests.

    What a tree holds for each request stays in global memory.
    """
    read = functools.partial(gather_rows, rows=tokens, layout=layout, interpret=interpret)
    start_gmem, stop_gmem, drafts = mask_gmem
    if drafts is not None:
        drafts = drafts._replace(hidden=tuple(map(read, drafts.hidden)))
    return Mask(read(start_gmem), read(stop_gmem), drafts)


def for_each_run(
    mask_of: Callable[[jax.Array, Any], Mask],
    first_row: jax.Array,
    block_q: int,
    group: int,
    visit: Callable[[Run, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Folds `visit` over the runs of a block of rows, of which each token has a `group`.

    `mask_of` takes a request's tokens and their layout. Each warp finds the runs by itself.
    """
    most_tokens = ceil_div(block_q, group) + (block_q % group > 0)

    def step(state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        first_key, carry = state
        numbers = iota((ceil_div(most_tokens, 32) * 32,), 0, ACROSS_LANES)
        last_token = lax.div(first_row + (block_q - 1), group)
        tokens = jnp.minimum(numbers + lax.div(first_row, group), last_token)
        run = find_run(mask_of(tokens, ACROSS_LANES), first_key)
        return run.following, visit(run, carry)

    return lax.while_loop(lambda state: state[0] <= NO_KEY, step, (jnp.int32(0), carry))[1]
