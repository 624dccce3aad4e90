"""Paged and sparse decode in Mosaic GPU: an attention kernel, and a merge kernel if it may split.

Both are dependent launches.

Grid: (worker, KV head, block of query rows). The CTAs are persistent, one on each SM.

Timeline: a CTA's warpgroups all walk their worker's splits and tiles in the same order.

    producer    look up pages, copy K0 V0 K1 V1, then K2 V2 ... as stages fall free
    converter        quantised or vectorized: K0 V0, K1 V1 ...
    consumer    load Q    S0  softmax  P0 V0    S1  softmax  P1 V1  ...  store, load the next Q

They meet only at rings, whose writer signals `filled` and awaits `freed`. So the producer runs
ahead across requests. In sparse decode each row is a request as long as its selection. There, and
on "fp8_ds_mla", the producer gathers and converts the tiles itself: see `parts.mosaic.gathered`.
With 64 rows of 512 values, a follower takes half of the consumer's output: see `parts.mosaic.wide`.
`mosaic_groups` adds the splits of shared prefixes.

Shared memory, of 227 KiB: two stages each of K and V take 64 KiB, or 128 for 16-bit heads of 256.
A converter adds 64 KiB of tiles, or up to 128 with overlap. Q takes up to 32. A latent of 576 takes
136 to 144 for two stages and up to 72 for Q, and a head of 512 takes 128 for one stage. A CTA that
needs under 114 is padded to that, so that no second one joins it. A group's queries take up to 32
more. Over 64 rows may get two consumers, whose tiles take up to 128.

Registers, of 512: 256 each for the consumer and producer, or with a converter 256, 80 and 168. See
`mosaic_config` for a wide CTA's, and for two consumers.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.attention.call import Operands, Options, Results, operand_dtype, shaped
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.decode.mosaic_config import MosaicDecodeConfig, next_starts_early
from pallas_attn.ops.decode.mosaic_cta import DecodeCta
from pallas_attn.ops.decode.mosaic_groups import GroupCta
from pallas_attn.ops.decode.mosaic_merge import merge_partials
from pallas_attn.ops.decode.mosaic_plan import KernelStages, tabulate
from pallas_attn.ops.decode.schedule import DecodeSchedule, StreamK, Tables
from pallas_attn.ops.decode.sharing import SharingConfig
from pallas_attn.ops.decode.split_list import SplitList
from pallas_attn.parts.mosaic import gathered, pages, swap_ab, wide
from pallas_attn.parts.mosaic.config import WGMMA_M, is_gathered
from pallas_attn.parts.mosaic.gathered import ConvertingSource, GatheredSource
from pallas_attn.parts.mosaic.launch import (
    await_previous_kernel,
    declare_padding,
    launch,
    launch_in_place,
    let_next_kernel_start,
    run_roles,
)
from pallas_attn.parts.mosaic.packed import Packed
from pallas_attn.parts.mosaic.pages import PageSource
from pallas_attn.parts.mosaic.ring import swizzled
from pallas_attn.parts.mosaic.rows import prefetch_all
from pallas_attn.parts.mosaic.source import TileSource
from pallas_attn.parts.mosaic.stream import Slab, Stream, StreamBuffers, cut_into_slabs

__all__ = ["KernelStages", "decode", "decode_sharing", "tabulate"]

_MOST_PREFETCHED_ENTRIES = 2**14  # A batch with a larger table is seldom bound by latency.


def decode(
    static: tuple[Options, MosaicDecodeConfig, DecodeSchedule], operands: Operands, tables: Tables
) -> tuple[jax.Array, Any]:
    """Returns the output, and the log-sum-exp or None."""
    options, config, schedule = static
    if isinstance(schedule, StreamK) and tables.group_rooms is None:
        tables = tabulate((schedule, options.target), tables.kv_lens)
    results = _declare_results(options, config, schedule, operands)
    results = _attend(options, config, schedule, operands, tables, results)
    if results.partials is None:
        return results.out, results.lse
    return _merge(options, schedule, operands, tables, results)


def decode_sharing(
    static: tuple[Options, SharingConfig, SplitList], operands: Operands, splits: jax.Array
) -> tuple[jax.Array, Any]:
    """`decode` for a batch with groups."""
    options, configs, schedule = static
    own, group = configs.own, configs.group
    results = _declare_results(options, own, schedule, operands)
    if configs.one_launch:
        # Two consumers are bound by arithmetic. Staggered, they leave memory to other workers.
        schedule = dataclasses.replace(schedule, staggers=group.num_consumers > 1)
        results = _attend(options, own, schedule, operands, splits, results, group)
    else:
        own_line, shared_line = schedule.apart()
        results = _attend(options, own, own_line, operands, splits, results)
        partials = Results(None, None, results.partials)
        partials = _attend(options, group, shared_line, operands, splits, partials, group)
        results = results._replace(partials=partials.partials)
    return _merge(options, schedule, operands, splits, results)


def _merge(
    options: Options,
    schedule: DecodeSchedule | SplitList,
    operands: Operands,
    tables: Any,
    results: Results,
) -> tuple[jax.Array, Any]:
    return merge_partials(
        options,
        schedule,
        tables,
        results,
        operands.sinks,
        num_q_heads=operands.q.shape[2],
        next_starts_early=next_starts_early(options, operands),
    )


def _attend(
    options: Options,
    config: MosaicDecodeConfig,
    schedule: DecodeSchedule | SplitList,
    operands: Operands,
    tables: Any,
    results: Results,
    group: MosaicDecodeConfig | None = None,
) -> Results:
    """Launches attention. With a config for groups, the CTAs take their splits too."""
    spec = options.spec
    size, q_len, num_q_heads, head_dim = operands.q.shape
    rows = q_len * num_q_heads
    row_blocks = ceil_div(rows // spec.num_kv_heads, config.block_q)
    tallest = group or config
    dtype = operand_dtype(spec, operands.q.dtype)
    q_tile = swizzled((config.block_q, head_dim), dtype) if config.swap_ab or not group else None
    group_q_tiles = group and swizzled((group.num_consumers, WGMMA_M, head_dim), dtype)
    slabs = cut_into_slabs(spec, wide=config.wide)
    buffers = _declare_stream(options, tallest, operands, slabs)
    swaps = swap_ab.declare(q_tile, config.block_kv, spec.value_dim) if config.swap_ab else None
    mail = None
    if config.wide:
        mail = wide.Mail.declare(config.block_kv, dtype, frees_queries=config.copies_queries)
    shares = tallest.registers(converts=buffers.converted is not None)

    def paged_decode(inputs: tuple[Operands, Any], results: Results, scratch: Any) -> None:
        refs, tables = inputs
        q_smem, group_q_smem, swaps, mail, buffers, _ = scratch
        if is_gathered(spec, refs):
            gathered.open_rings(buffers, interpret=options.target.interpret)
        _start(refs, tables, interpret=options.target.interpret)
        if config.merge_starts_early(row_blocks):  # Only now, since the merge reads the lengths.
            let_next_kernel_start(interpret=options.target.interpret)
        stream = Stream(slabs, buffers, shares_tiles=config.num_consumers > 1)
        kind: Any = DecodeCta
        if group:
            kind = functools.partial(GroupCta, group_config=group, group_q_smem=group_q_smem)
        cta = kind(
            options=options,
            config=config,
            schedule=schedule,
            num_q_heads=num_q_heads,
            refs=refs,
            tables=tables,
            results=results,
            source=_open_source(options, config, refs, stream),
            q_smem=group_q_smem.at[0] if q_smem is None else q_smem,
            swaps=swaps,
            mail=mail,
        )
        run_roles(cta, shares)

    q = operands.q.reshape(size, rows, head_dim)
    grid = {"worker": schedule.num_workers, "head": spec.num_kv_heads, "rows": row_blocks}
    scratch = q_tile, group_q_tiles, swaps, mail, buffers
    is_one_wave = math.prod(grid.values()) <= options.target.num_sms
    padding = declare_padding(scratch) if is_one_wave else None
    return (launch_in_place if results.out is None else launch)(
        paged_decode,
        (operands._replace(q=q, cache=pages.as_copied(spec, operands.cache)), tables),
        outputs=results,
        scratch=(*scratch, padding),
        grid=grid,
        num_roles=tallest.num_consumers - 1 + len(shares.by_role),
        target=options.target,
    )


def _start(refs: Operands, tables: Any, *, interpret: bool) -> None:
    """Awaits the kernel before. Meanwhile, what leads to the first tile is called into L2."""
    is_first = sum(map(lax.axis_index, ("worker", "head", "rows"))) == 0
    for ref in (tables.kv_lens if isinstance(tables, Tables) else tables, refs.page_table):
        if ref is not None and ref.size <= _MOST_PREFETCHED_ENTRIES:
            pl.when(is_first)(functools.partial(prefetch_all, ref, interpret=interpret))
    await_previous_kernel(interpret=interpret)


def _declare_results(
    options: Options,
    config: MosaicDecodeConfig,
    schedule: DecodeSchedule | SplitList,
    operands: Operands,
) -> Results:
    size, q_len, num_q_heads, head_dim = operands.q.shape
    q = shaped(operands.q, size, q_len * num_q_heads, head_dim)
    if schedule.split_bound == 1:
        return Results.declare(options, q, None)
    results: Any = Results.declare(options, q, (schedule.num_partials, q.shape[1]))
    if isinstance(schedule, SplitList):
        return results
    # In float32, a wide CTA's partial result is larger than a tile. float16 has three bits more
    # than a bfloat16 output needs, and gains 11% on 16 requests of 4096 keys with 128 heads.
    if config.wide and options.spec.is_latent and q.dtype == jnp.bfloat16:
        partials = results.partials._replace(acc=Packed.declare(results.partials.acc))
        return results._replace(partials=partials)
    return results


def _declare_stream(
    options: Options, config: MosaicDecodeConfig, operands: Operands, slabs: tuple[Slab, ...]
) -> StreamBuffers:
    spec = options.spec
    tiles = spec, operands.cache, slabs, config.block_kv
    if is_gathered(spec, operands):
        dtype = operand_dtype(spec, operands.q.dtype)
        interpret = options.target.interpret
        return gathered.declare(*tiles, dtype, num_stages=config.num_stages, interpret=interpret)
    return pages.declare(
        *tiles,
        num_stages=config.num_stages,
        converted_stages=config.converted_stages,
        consumers=config.num_consumers,
    )


def _open_source(
    options: Options, config: MosaicDecodeConfig, refs: Operands, stream: Stream
) -> TileSource:
    interpret = options.target.interpret
    layer = tuple(ref[()] for ref in refs.layer)
    head = options.spec, refs.cache, refs.page_table, layer, lax.axis_index("head"), stream
    if is_gathered(options.spec, refs):
        kind: Any = GatheredSource
        if config.quantized:
            kind = functools.partial(ConvertingSource, prefetches=config.prefetch)
        return kind(*head, selection_gmem=refs.selection, interpret=interpret)
    if config.prefetch and not interpret:  # Every block of rows reads the same tiles.
        return PageSource(*head, prefetches=lax.axis_index("rows") == 0)
    return PageSource(*head)
