"""Selecting for a few rows at a time. A kernel stores every rank before it picks the best."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_attn.core.integers import ceil_div
from pallas_attn.core.rounds import Take, in_rounds
from pallas_attn.ops.select.call import SelectOperands, SelectOptions

MOST_ROWS = 512  # Each CTA adds up the counts of all a round's rows, in registers.
RANKS_AT_ONCE = 8192  # A row of ranks is a multiple of this, so that every load stays inside.

# Of a round's ranks and results. With its queries, that stays within 512 MiB.
_MOST_BYTES = 448 * 2**20


def padded_capacity(options: SelectOptions) -> int:
    """Returns the length of a row of ranks."""
    return ceil_div(options.capacity, RANKS_AT_ONCE) * RANKS_AT_ONCE


def rows_per_round(options: SelectOptions, size: int) -> int:
    """Returns a round's rows, or 0 if there is no room for one. Rounds are about equal."""
    most = min(_MOST_BYTES // (4 * (padded_capacity(options) + options.top_k)), MOST_ROWS)
    return ceil_div(size, ceil_div(size, most)) if most and size else most


def unsupported(options: SelectOptions) -> str | None:
    """Says why no kernel can take a call, or returns None."""
    if options.spec.is_ds_mla:
        return 'it needs index keys in the "plain" format'
    if not rows_per_round(options, 1):
        return f"page_table spans {options.capacity} tokens, too many for its scratch memory"
    return None


def select(
    static: tuple[Callable[..., jax.Array], SelectOptions, Any], operands: SelectOperands
) -> jax.Array:
    """Runs a kernel's `select` on each round."""
    kernel, options, config = static
    size = len(operands.counts)
    step = rows_per_round(options, size)
    if step < size and operands.request_ids is None:  # A round's part of the table would be a copy.
        operands = operands._replace(request_ids=jnp.arange(size))
    indexer, *by_row = operands

    def run(take: Take) -> jax.Array:
        some = SelectOperands(indexer._replace(q=take(indexer.q)), *take(by_row))
        return kernel((options, config), some)

    return in_rounds(run, size, step)
