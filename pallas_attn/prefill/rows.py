"""A piece's query rows inside a kernel: where they lie, and how their results are written."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.call import Results
from pallas_attn.hopper import registers
from pallas_attn.hopper.rows import scatter_rows
from pallas_attn.masks import ceil_div
from pallas_attn.prefill.requests import Padding
from pallas_attn.prefill.schedule import Piece, Schedule
from pallas_attn.prefill.tiling import ROWS


def locate(schedule: Schedule, piece: Piece, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the token of an item's rows `index`, and their row in q, or -1 if they have none."""
    group, index = schedule.group, piece.first_row + index
    tokens = lax.div(index, group)
    first = ((piece.request.q_start + tokens) * schedule.num_kv_heads + piece.head) * group
    return tokens, jnp.where(tokens < piece.request.q_len, first + lax.rem(index, group), -1)


def write_padding(
    results: Results, padding: Padding, heads: int, rank: jax.Array, peers: int, *, interpret: bool
) -> None:
    """Writes a share of the rows that belong to no request. The warpgroup is `rank` of `peers`."""
    (num_rows, head_dim), num_runs = results.out.shape, padding.live.shape[0]
    run_rows = num_rows // num_runs
    chunks = ceil_div(run_rows, ROWS)

    @pl.loop(0, lax.div(num_runs * chunks - rank + (peers - 1), peers))
    def _(i: jax.Array) -> None:
        run, chunk = lax.div(rank + i * peers, chunks), lax.rem(rank + i * peers, chunks)
        live_rows = padding.live[run] * heads

        @pl.when((chunk + 1) * ROWS > live_rows)
        def _() -> None:
            index = chunk * ROWS + registers.iota((ROWS,), 0, registers.ROWS)
            rows = jnp.where((index >= live_rows) & (index < run_rows), run * run_rows + index, -1)
            value: Any = padding.value[()]
            out = plgpu.layout_cast(jnp.full((ROWS, head_dim), value), registers.WIDE)
            out = out.astype(results.out.dtype)
            scatter_rows(results.out, rows, out, registers.WIDE, interpret=interpret)
            if results.lse is not None:
                lse = plgpu.layout_cast(jnp.full((ROWS,), value - jnp.inf), registers.ROWS)
                scatter_rows(results.lse, rows, lse, interpret=interpret)
