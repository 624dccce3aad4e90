"""Query rows inside a kernel: where a split's lie, and the writing of those in no split."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.call import Results
from pallas_attn.core.integers import cdiv, ceil_div, padded, within
from pallas_attn.ops.prefill.mosaic_schedule import PrefillSchedule, PrefillSplit
from pallas_attn.ops.prefill.requests import Lengths
from pallas_attn.parts.mosaic import registers
from pallas_attn.parts.mosaic.config import WGMMA_M
from pallas_attn.parts.mosaic.rows import prefetch_rows, scatter_rows


def locate(
    schedule: PrefillSchedule, split: PrefillSplit, index: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the token of an item's rows `index`, and their row in q, or -1 if they have none."""
    group = schedule.group
    index = split.first_row + index
    tokens = lax.div(index, group)
    first = ((split.request.q_start + tokens) * schedule.num_kv_heads + split.head) * group
    return tokens, jnp.where(tokens < split.request.q_len, first + lax.rem(index, group), -1)


def prefetch_queries(
    schedule: PrefillSchedule, split: PrefillSplit, q_gmem: Any, *, interpret: bool
) -> None:
    """Calls an item's queries into L2, while the consumers end the item before."""
    size = padded(schedule.block_q)
    layout = registers.vector_layout(min(size, 128))
    index = jnp.minimum(registers.iota((size,), 0, layout), schedule.block_q - 1)
    prefetch_rows(q_gmem, locate(schedule, split, index)[1], layout, interpret=interpret)


def write_padding(
    schedule: PrefillSchedule,
    lengths_gmem: Lengths,
    in_order: jax.Array,
    results: Results,
    rank: jax.Array,
    *,
    interpret: bool,
) -> None:
    """Consumer number `rank` of the launch: writes its share of the rows of no request.

    Those end each row of a dense batch, or the whole of a packed one.
    """
    batch = schedule.batch
    packed = lengths_gmem.cu_q_lens is not None
    heads = schedule.num_kv_heads * schedule.group
    peers = schedule.num_workers * schedule.block_q // WGMMA_M
    run_rows = batch.max_q_len * heads
    chunks = ceil_div(run_rows, WGMMA_M)

    @pl.loop(0, cdiv((1 if packed else batch.size) * chunks - rank, peers))
    def _(i: jax.Array) -> None:
        run = lax.div(rank + i * peers, chunks)
        chunk = lax.rem(rank + i * peers, chunks)
        live = lengths_gmem.cu_q_lens[batch.size] if packed else lengths_gmem.q_lens[run]
        live_rows = jnp.where(in_order, jnp.clip(live, 0, batch.max_q_len) * heads, 0)

        @pl.when((chunk + 1) * WGMMA_M > live_rows)
        def _() -> None:
            index = chunk * WGMMA_M + registers.iota((WGMMA_M,), 0, registers.PER_ROW)
            rows = jnp.where(within(index, live_rows, run_rows), run * run_rows + index, -1)
            value = jnp.where(in_order, 0.0, jnp.nan)
            for ref, fill, layout in (
                (results.out, value, registers.WIDE),
                (results.lse, value - jnp.inf, registers.PER_ROW),
            ):
                if ref is not None:
                    full = plgpu.layout_cast(jnp.full((WGMMA_M, *ref.shape[1:]), fill), layout)
                    scatter_rows(ref, rows, full.astype(ref.dtype), layout, interpret=interpret)
