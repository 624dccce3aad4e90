"""Prefill in Mosaic GPU: one kernel plans, one attends, and a third merges any split items.

All are dependent launches. A batch with no lengths is planned while tracing: see `mosaic_static`.

Grid: one persistent CTA on each SM. Each draws its work from a dynamic tile scheduler.

Timeline: one to three consumers, of 64 query rows each, share every tile of keys.

    producer     announce a split, copy K0 V0 K1 V1 ..., draw a ticket, announce the next ...
    converter        quantised or vectorized: K0 V0, K1 V1 ...
    consumer 0   load Q   S0  softmax  P0 V0   S1  softmax  P1 V1  ...  store
    consumer 1   load Q       S0  softmax  P0 V0   S1  softmax  P1 V1  ...  store

They meet at rings, whose writer signals `filled` and awaits `freed`: those of the tiles, and one
for the splits. `parts.mosaic.loops` shows how a consumer also overlaps its own steps. Values of
512 channels take one consumer and its follower: see `parts.mosaic.wide`. Under `key_ranges`, the
kernel may hold several such programs, and runs one: see `mosaic_ranges`. Under `invariant` no item
is split: see `mosaic_segments`.

Shared memory, of 227 KiB: 128 KiB of K and V tiles, or 96 to 192 with a cap, a short window or a
converter, and 8 KiB of Q for each consumer and 64 channels. Keys of 192 take 160, and a latent 120
to 140.

Registers, of 512: 128 to 256 for each consumer and 32 to 80 for the producer. See `mosaic_config`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention.call import Operands, Options, Results, operand_dtype
from pallas_attn.attention.masks import max_live_keys
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.prefill.mosaic_config import MosaicPrefillConfig, most_items
from pallas_attn.ops.prefill.mosaic_cta import PrefillCta, end_marker
from pallas_attn.ops.prefill.mosaic_merge import merge_partials
from pallas_attn.ops.prefill.mosaic_plan import tabulate
from pallas_attn.ops.prefill.mosaic_ranges import choose_by_sample, prefetch_ranges
from pallas_attn.ops.prefill.mosaic_schedule import MIN_SPLIT_TILES, Plan, PrefillSchedule
from pallas_attn.ops.prefill.mosaic_segments import SegmentedCta
from pallas_attn.ops.prefill.mosaic_source import declare_source
from pallas_attn.ops.prefill.mosaic_static import plan_beforehand
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch
from pallas_attn.parts.mosaic import wide
from pallas_attn.parts.mosaic.config import WGMMA_M
from pallas_attn.parts.mosaic.launch import ROLE, launch_in_place, run_roles
from pallas_attn.parts.mosaic.ring import Ring, swizzled


def prefill(
    static: tuple[Options, MosaicPrefillConfig, PrefillBatch], operands: Operands, lengths: Lengths
) -> tuple[jax.Array, Any]:
    """Returns the output, and the log-sum-exp or None."""
    options, config, batch = static
    schedule = _schedule(options, config, batch, operands, lengths)
    if jax.tree.leaves(lengths):
        plan = Plan(tabulate(schedule, lengths, options.target))
    else:
        plan, splits_any = plan_beforehand(schedule, knows_tiles=operands.mask is None)
        plan = jax.tree.map(jnp.asarray, plan)
        schedule = dataclasses.replace(schedule, may_split=splits_any)
    results, table = _attend(options, config, schedule, operands, lengths, plan)
    if not schedule.may_split:
        return results.out, results.lse
    return merge_partials(options, schedule, table, results, operands.sinks)


def _schedule(
    options: Options,
    config: MosaicPrefillConfig,
    batch: PrefillBatch,
    operands: Operands,
    lengths: Lengths,
) -> PrefillSchedule:
    # Whole causal sequences have items of every length, which even the workers out unsplit.
    own_keys = lengths.kv_lens is None and lengths.cu_kv_lens is None
    triangles = batch.causal and own_keys and batch.max_q_len == batch.max_kv_len
    most_keys = max_live_keys(batch.max_kv_len, config.block_q, batch.width)
    is_long = ceil_div(most_keys, config.block_kv) >= 2 * MIN_SPLIT_TILES
    may_split = is_long and not triangles and not options.invariant
    num_workers = options.target.num_sms
    if not may_split:
        num_workers = min(num_workers, most_items(config, options, operands, batch))
    return PrefillSchedule(
        batch,
        num_kv_heads=options.spec.num_kv_heads,
        group=operands.q.shape[1] // options.spec.num_kv_heads,
        block_q=config.block_q,
        block_kv=config.block_kv,
        num_workers=num_workers,
        may_split=may_split,
        alignment=config.alignment or config.block_kv,
    )


def _attend(
    options: Options,
    config: MosaicPrefillConfig,
    schedule: PrefillSchedule,
    operands: Operands,
    lengths: Lengths,
    plan: Plan,
) -> tuple[Results, jax.Array]:
    spec = options.spec
    batch = schedule.batch
    starts_anywhere = lengths.cu_q_lens is not None or batch.skips_left_padding
    aligned = not starts_anywhere and max(batch.max_kv_len, 1) % 8 == 0
    has_segments = config.segment_keys is not None and batch.max_kv_len > config.segment_keys
    configs = config, *config.for_short_ranges
    sources = {x: declare_source(options, operands, x, aligned=aligned) for x in configs}
    interpret = options.target.interpret

    def prefill(inputs: Any, outputs: Any, scratch: Any) -> None:
        refs, lengths_gmem, fixed_plan = inputs
        results, counting_plan = outputs
        q_smem, buffers, splits, mail = scratch

        def run(config: MosaicPrefillConfig, buffers: Any) -> None:
            cta = (SegmentedCta if has_segments else PrefillCta)(
                options=options,
                config=config,
                schedule=dataclasses.replace(schedule, block_kv=config.block_kv),
                refs=refs,
                lengths_gmem=lengths_gmem,
                plan_gmem=fixed_plan or counting_plan,
                results=results,
                source=sources[config].open(refs, buffers),
                q_smem=q_smem,
                splits=splits,
                mail=mail,
                block=0 if config.wide else lax.axis_index(ROLE),
            )
            run_roles(cta, config.registers)

        def allocate_and_run(config: MosaicPrefillConfig) -> None:
            """Only one program runs, so the tiles of all lie in the same shared memory."""
            body = functools.partial(run, config)
            pl.run_scoped(body, sources[config].buffers, collective_axes=ROLE)

        prefetch_ranges(refs.mask, interpret=interpret)
        if not config.for_short_ranges:
            return run(config, buffers)
        sampled = refs.mask, lengths_gmem, schedule.group
        choice = choose_by_sample(configs, *sampled, interpret=interpret)
        # With the first config last, ptxas serialises the WGMMAs.
        lax.switch(choice, [functools.partial(allocate_and_run, x) for x in configs])

    q = operands.q.reshape(-1, spec.head_dim)
    partial_rows = (schedule.num_partials, schedule.block_q) if schedule.may_split else None
    if has_segments:
        partial_rows = schedule.num_workers, schedule.block_q
    results = Results.declare(options, q, partial_rows)
    num_roles = config.num_consumers - 1 + len(config.registers.by_role)
    q_dtype = operand_dtype(spec, q.dtype)
    words = len(jax.tree.leaves(end_marker(operands))) + 1  # The last is the ticket's.
    splits = plgpu.SMEM((2 + config.looks_ahead, words), jnp.int32)
    fixed_plan, counting_plan = (None, plan) if plan.successors is None else (plan, None)
    results, counting_plan = launch_in_place(
        prefill,
        (operands._replace(q=q, cache=sources[config].cache), lengths, fixed_plan),
        (jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), results), counting_plan),
        scratch=(
            swizzled((config.num_consumers, WGMMA_M, spec.head_dim), q_dtype),
            None if config.for_short_ranges else sources[config].buffers,
            Ring.declare(splits, consumers=num_roles - 1),
            wide.Mail.declare(config.block_kv, q_dtype) if config.wide else None,
        ),
        grid={"worker": schedule.num_workers},
        num_roles=num_roles,
        starts_early=True,
        target=options.target,
    )
    return results, (fixed_plan or counting_plan).table
