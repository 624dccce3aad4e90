"""The backward pass in Mosaic GPU: one kernel for dQ, and then one for dK and dV.

Each finds the scores again, which makes seven matmuls where five would do. In return no two CTAs
add to the same result, so the bits never depend on their timing. XLA first lays the batch out: see
`mosaic_plan`. The first kernel also leaves its rows in that form for the second.

Grid: one persistent CTA on each SM. Blocks are dealt out to them, the longest first.

Timeline: two or three consumers hold 64 queries or keys each, and share tiles of the other kind.

    dQ       producer   call Q, O, dO into L2, copy K0 V0 K1 V1 ...
             consumer   load Q, O, dO, store the line    S0 dP0  dZ0  dZ0 K0    S1 dP1 ...  store
    dK, dV   producer   copy K and V, then Q0 dO0 Q1 dO1 ... with their rows' numbers
             consumer       S0 dP0  dZ0  dZ0 Q0  P0 dO0    S1 dP1 ...  store

They meet at rings, whose writer signals `filled` and awaits `freed`. A consumer takes its
exponentials while its dP runs, and the rest of its arithmetic beside the others' matmuls.

Shared memory, of 227 KiB: what a CTA holds takes 32 to 128, and its tiles 64 to 160.

Registers, of 512: 240 for each of two consumers or 160 for each of three, and 24 or 32 for the
producer. Sums and scores take 96 to 192 of a consumer's.
"""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_attn.attention.call import Options
from pallas_attn.ops.prefill.backward import mosaic_plan
from pallas_attn.ops.prefill.backward.call import Saved
from pallas_attn.ops.prefill.backward.mosaic_config import MosaicBackwardConfig, PassConfig
from pallas_attn.ops.prefill.backward.mosaic_cta import RowsInLine
from pallas_attn.ops.prefill.backward.mosaic_dkv import DkvBuffers, DkvCta
from pallas_attn.ops.prefill.backward.mosaic_dq import DqBuffers, DqCta
from pallas_attn.ops.prefill.backward.mosaic_plan import BackwardPlan
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch
from pallas_attn.parts.mosaic.launch import launch, run_roles

_like = jax.ShapeDtypeStruct


def backward(
    static: tuple[Options, MosaicBackwardConfig, PrefillBatch], saved: Saved, lengths: Lengths
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the gradients of q, k and v."""
    options, config, batch = static
    plan = mosaic_plan.plan(config, batch, saved, lengths)
    dq, line = _for_queries(options, config, plan, saved)
    return dq, *_for_keys(options, config, plan, saved, line)


def _for_queries(
    options: Options, config: MosaicBackwardConfig, plan: BackwardPlan, saved: Saved
) -> tuple[jax.Array, RowsInLine]:
    num_kv_heads = options.spec.num_kv_heads
    group = saved.q.shape[1] // num_kv_heads

    def prefill_dq(inputs: Any, outputs: Any, buffers: DqBuffers) -> None:
        plan_gmem, saved_gmem = inputs
        dq_gmem, line_gmem = outputs
        shared = options, config, plan_gmem, saved_gmem.scale, line_gmem
        cta = DqCta(*shared, saved_gmem, dq_gmem, buffers, group)
        run_roles(cta, config.dq.registers)

    by_row = saved._replace(k=None, v=None, scale=None, mask=None)
    by_row = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), by_row)
    places = num_kv_heads, len(plan.rows)
    q, d_out = (_like((*places, x.shape[-1]), x.dtype) for x in (saved.q, saved.d_out))
    per_row = _like((num_kv_heads * len(plan.rows),), jnp.float32)
    dq, line = launch(
        prefill_dq,
        (plan, by_row._replace(scale=saved.scale)),
        outputs=(_like(by_row.q.shape, saved.q.dtype), RowsInLine(q, d_out, per_row, per_row)),
        scratch=DqBuffers.declare(config, saved),
        **_persistent(options, config.dq, len(plan.dq_items.block)),
    )
    return dq.reshape(saved.q.shape), line


def _for_keys(
    options: Options,
    config: MosaicBackwardConfig,
    plan: BackwardPlan,
    saved: Saved,
    line: RowsInLine,
) -> tuple[jax.Array, jax.Array]:
    def prefill_dkv(inputs: Any, results_gmem: Any, buffers: DkvBuffers) -> None:
        plan_gmem, scale_gmem, line_gmem = inputs
        cta = DkvCta(options, config, plan_gmem, scale_gmem, line_gmem, results_gmem, buffers)
        run_roles(cta, config.dkv.registers)

    def in_splits(x: jax.Array) -> Any:
        dtype = x.dtype if config.num_splits == 1 else jnp.float32
        return _like((config.num_splits, x.size // x.shape[-1], x.shape[-1]), dtype)

    def added(splits: jax.Array, like: jax.Array) -> jax.Array:
        return sum(splits[1:], splits[0]).astype(like.dtype).reshape(like.shape)

    results = launch(
        prefill_dkv,
        (plan, saved.scale, line),
        outputs={"k": in_splits(saved.k), "v": in_splits(saved.v)},
        scratch=DkvBuffers.declare(config, saved),
        **_persistent(options, config.dkv, len(plan.dkv_items.block) * config.num_splits),
    )
    return added(results["k"], saved.k), added(results["v"], saved.v)


def _persistent(options: Options, config: PassConfig, turns_per_head: int) -> dict[str, Any]:
    """Returns the keywords of either launch."""
    num_workers = min(options.target.num_sms, turns_per_head * options.spec.num_kv_heads)
    return {
        "grid": {"worker": num_workers},
        "num_roles": config.num_consumers + 1,
        "starts_early": True,
        "target": options.target,
    }
