"""The launches of a prefill call, on either kernel back end."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.cache.states import StateSlots
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.ops.kda.chunked import plan
from pallas_attn.ops.kda.chunked.config import ChunkedConfig

_Results = tuple[jax.Array, jax.Array]  # The output [N, HV * V], and the pool.


class ChunkedKernels(NamedTuple):
    """A back end's launches."""

    decode: Any
    summarise: Any
    scan: Any


def prefill(
    static: tuple[KdaOptions, ChunkedConfig, ChunkedKernels],
    operands: KdaOperands,
    pool: jax.Array,
    offsets: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[N, HV, V]` and the pool. Each row is written by one of the kernels."""
    options, config, kernels = static
    num_rows = len(operands.tokens.b)
    packing = plan.find_packing(operands.slots, pool, offsets, num_rows)
    num_chunks = plan.most_chunks(operands.num_requests, config.round_rows)
    scratch = config.form.declare(config.round_rows, num_chunks, operands.tokens.v.dtype)
    call = options, config, operands._replace(slots=None)  # type: ignore[arg-type]

    def run_round(number: Any, results: _Results) -> _Results:
        out, pool = results
        origin = jnp.int32(number * config.round_rows)
        chunks, requests = plan.plan_round(packing, origin, config.round_rows)
        summaries, out = kernels.summarise(*call, chunks, (scratch, out))
        return kernels.scan(*call, requests, summaries, (out, pool))

    out, pool = kernels.decode((options, config.decode), _singles(operands, packing), pool)
    results = out.reshape(num_rows, -1), pool
    rounds = ceil_div(num_rows, config.round_rows)
    out, pool = lax.fori_loop(0, rounds, run_round, results, unroll=rounds == 1)
    return out.reshape(num_rows, options.heads.num_v_heads, -1), pool


def _singles(operands: KdaOperands, packing: plan.Packing) -> KdaOperands:
    """Returns the decode call in which only the requests of one token run."""
    is_single = packing.is_single[:-1]
    slots: StateSlots = operands.slots
    return operands._replace(
        tokens=jax.tree.map(lambda x: x[:, None], operands.tokens),
        slots=slots._replace(indices=jnp.where(is_single[:, None], slots.indices, -1)),
        rows=jnp.where(is_single, packing.first_row[:-1], 0),
    )
