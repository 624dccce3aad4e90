"""Writing a softmax's state out: as a result, or as a partial one that a merge will finish."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention import softmax
from pallas_attn.attention.softmax import State
from pallas_attn.parts.mosaic.packed import UNIT_CHANNELS, Packed, pack
from pallas_attn.parts.mosaic.registers import WGMMA, spread
from pallas_attn.parts.mosaic.rows import gather_rows, scatter_rows


def store_result(
    out_gmem: Any,
    lse_gmem: Any,
    rows: jax.Array,
    state: State,
    sinks_gmem: Any,
    layout: Any = WGMMA,
    *,
    first_channel: int = 0,
    interpret: bool,
) -> None:
    """Finishes a state into the given (token, head) rows, skipping negative ones.

    The state may hold only some channels. That with the first also writes what a row has one of.
    """
    sinks = None
    if sinks_gmem is not None:
        heads = lax.rem(jnp.maximum(rows, 0), sinks_gmem.shape[0])
        sinks = gather_rows(sinks_gmem, heads, layout.reduce(1), interpret=interpret)
    out, lse = softmax.finish(state, sinks, functools.partial(spread, layout))
    out = out.astype(out_gmem.dtype)
    scatter_rows(out_gmem, rows, out, layout, first_channel=first_channel, interpret=interpret)
    if lse_gmem is not None and first_channel == 0:
        scatter_rows(lse_gmem, rows, lse, layout.reduce(1), interpret=interpret)


def store_partial(
    partials_gmem: Any,
    partial: Any,
    rows: jax.Array,
    state: State,
    layout: Any = WGMMA,
    *,
    first_channel: int = 0,
    interpret: bool,
) -> None:
    """Leaves a state in the given rows of a partial result, in the same way.

    If `partial` is `...`, the rows count through all partial results.
    """
    scatter = functools.partial(scatter_rows, interpret=interpret)
    acc_gmem: Any = partials_gmem.acc
    acc = state.acc
    if isinstance(acc_gmem, Packed):
        acc_gmem, units_gmem = acc_gmem
        acc, units = pack(acc)
        units_gmem = units_gmem.at[first_channel // UNIT_CHANNELS, partial]
        scatter(units_gmem, rows, units, layout.reduce(1))
    scatter(acc_gmem.at[partial], rows, acc, layout, first_channel=first_channel)
    if first_channel == 0:
        scatter(partials_gmem.row_max.at[partial], rows, state.row_max, layout.reduce(1))
        scatter(partials_gmem.row_sum.at[partial], rows, state.row_sum, layout.reduce(1))
