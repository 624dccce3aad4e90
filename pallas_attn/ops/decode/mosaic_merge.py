"""The second launch of Mosaic decode: it finishes the requests that were split.

Grid: a few CTAs for each merge job. A request's result is cut into patches, which the CTAs of all
its jobs share. The more splits it has, the more jobs, and the smaller its patches.

Timeline: this is a dependent launch, so one warpgroup may find its job while attention runs. The
lengths are safe to read, since attention has awaited whatever wrote them. A CTA with no patch exits
at once, and makes room. The others await attention, and for each patch load up to 16 partial
results at once, add and store.

Budget: up to 96 registers of loads in flight, and 4 KiB of shared memory for a row's four warps.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.attention import softmax
from pallas_attn.attention.call import Options, Results
from pallas_attn.attention.softmax import State
from pallas_attn.attention.splits import MergeJob
from pallas_attn.core.integers import divide, within
from pallas_attn.ops.decode.schedule import DecodeSchedule, SplitKV
from pallas_attn.ops.decode.split_list import SplitList
from pallas_attn.parts.mosaic import config
from pallas_attn.parts.mosaic.launch import (
    await_previous_kernel,
    launch_in_place,
    let_next_kernel_start,
)
from pallas_attn.parts.mosaic.merge import MAX_BATCH, RowBlock, declare_warp_states, fold_by_warps
from pallas_attn.parts.mosaic.packed import UNIT_CHANNELS, Packed
from pallas_attn.parts.mosaic.rows import read_in_each_warp
from pallas_attn.parts.mosaic.versions import store_small

# Wide rows make megabytes of partial results. For up to so many splits a patch has so many bytes,
# so that a CTA has 32 KiB of loads in flight.
_WIDE_PATCHES = ((4, 8192), (MAX_BATCH, 2048))
_LEAST_CHANNELS = 128


@dataclasses.dataclass(frozen=True)
class _Patches:
    """How requests are merged.

    Attributes:
      tiers: For up to so many splits, the shape of a patch.
      one_row: The patch of a request with more splits than a thread loads at once.
      least_peers: The jobs that such a request needs to be merged in those.
      ctas_per_job: The CTAs of each job.
    """

    tiers: tuple[tuple[int, RowBlock], ...]
    one_row: RowBlock
    least_peers: int
    ctas_per_job: int


def _narrow_patches(
    schedule: DecodeSchedule | SplitList, rows: int, heads: int, options: Options
) -> _Patches:
    """The time is all latency, so each patch gets a CTA."""
    value_dim = options.spec.value_dim
    block_rows = config.merge_rows(schedule.num_merge_jobs * rows, heads, options.target)
    if isinstance(schedule, SplitKV) and schedule.split_size and not options.invariant:
        block_rows = 1  # The order of the sums must not depend on the batch.
    return _Patches(
        tiers=(
            (schedule.split_bound, RowBlock(block_rows, value_dim, in_order=options.invariant)),
        ),
        one_row=RowBlock(1, value_dim),
        least_peers=block_rows,
        ctas_per_job=rows // block_rows,
    )


def _wide_patches(
    schedule: DecodeSchedule | SplitList, rows: int, heads: int, options: Options, *, packed: bool
) -> _Patches:
    """One wave of CTAs takes the patches in turns."""

    def patch(num_bytes: int) -> RowBlock:
        elements = num_bytes // (2 if packed else 4)
        most_rows = elements // _LEAST_CHANNELS
        block_rows = max(n for n in config.MERGE_ROWS if heads % n == 0 and n <= most_rows)
        return RowBlock(block_rows, min(elements // block_rows, UNIT_CHANNELS), packed)

    ctas_per_sm = 3 if packed else 2  # Their registers allow no more.
    share = ctas_per_sm * options.target.num_sms // schedule.num_merge_jobs
    most_patches = rows * config.WIDE_VALUES // _LEAST_CHANNELS
    return _Patches(
        tiers=tuple((most, patch(num_bytes)) for most, num_bytes in _WIDE_PATCHES),
        one_row=RowBlock(1, _LEAST_CHANNELS),
        least_peers=1,
        ctas_per_job=max(min(share, most_patches), 1),
    )


def merge_partials(
    options: Options,
    schedule: DecodeSchedule | SplitList,
    tables: Any,
    results: Results,
    sinks: jax.Array | None,
    num_q_heads: int,
    *,
    next_starts_early: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the output and log-sum-exp, with the split requests written in among the others."""
    _, rows, value_dim = results.out.shape
    if value_dim < config.WIDE_VALUES:
        patches = _narrow_patches(schedule, rows, num_q_heads, options)
    else:
        packed = isinstance(cast(State, results.partials).acc, Packed)
        patches = _wide_patches(schedule, rows, num_q_heads, options, packed=packed)
    ctas_per_job = patches.ctas_per_job
    read_all = functools.partial(read_in_each_warp, interpret=options.target.interpret)
    await_attention = functools.partial(await_previous_kernel, interpret=options.target.interpret)

    def merge_splits(inputs: Any, outputs: tuple[Any, Any], warps_smem: State) -> None:
        tables, partials_gmem, sinks_gmem = inputs
        if next_starts_early:
            let_next_kernel_start(interpret=options.target.interpret)
        number, place = divide(lax.axis_index("cta"), ctas_per_job)
        job = schedule.merge_job(tables, number, read_all)
        results_gmem = Results(*outputs, partials_gmem)
        merge = _Merge(job, results_gmem, sinks_gmem, warps_smem, await_attention)
        share = job.rank * ctas_per_job + place, job.peers * ctas_per_job

        most_by_threads: Any = schedule.split_bound
        if schedule.split_bound > MAX_BATCH and not options.invariant:
            has_ctas = job.peers >= patches.least_peers
            most_by_threads = jnp.where(has_ctas, MAX_BATCH, schedule.split_bound)
            by_warps = functools.partial(merge.by_warps, schedule.split_bound)
            share_out = functools.partial(merge.share_out, by_warps, patches.one_row, *share)
            pl.when(job.num_splits > most_by_threads)(share_out)

        fewest = 2
        for most, block in patches.tiers:
            most = min(most, schedule.split_bound)
            if fewest <= most:
                in_tier = within(job.num_splits, fewest, jnp.minimum(most, most_by_threads) + 1)
                by_threads = functools.partial(merge.by_threads, block, most)
                pl.when(in_tier)(functools.partial(merge.share_out, by_threads, block, *share))
            fewest = most + 1
        pl.when(lax.axis_index("cta") == 0)(await_attention)

    return launch_in_place(
        merge_splits,
        (tables, results.partials, sinks),
        (results.out, results.lse),
        scratch=declare_warp_states(patches.one_row.head_dim),
        grid={"cta": schedule.num_merge_jobs * ctas_per_job},  # A second axis ends at 65535.
        target=options.target,
    )


def _some_channels(acc_gmem: Any, channels: Any) -> Any:
    if not isinstance(acc_gmem, Packed):
        return acc_gmem.at[:, :, channels]
    values, units = acc_gmem
    return Packed(values.at[:, :, channels], units.at[lax.div(channels.start, UNIT_CHANNELS)])


@dataclasses.dataclass(frozen=True)
class _Merge:
    """One request's merge, seen from one of its CTAs."""

    job: MergeJob
    results_gmem: Any
    sinks_gmem: Any
    warps_smem: State
    await_attention: Callable[[], None]

    def share_out(self, fold: Any, block: RowBlock, rank: jax.Array, peers: Any) -> None:
        """Merges every `peers`-th patch from number `rank` on. `fold` gives a patch's state."""
        out_gmem, _, partials_gmem = self.results_gmem
        _, rows, value_dim = out_gmem.shape
        across = value_dim // block.head_dim

        def merge(patch: jax.Array) -> jax.Array:
            pl.when(patch > rank)(plgpu.commit_smem)  # Every warp is done with `warps_smem`.
            down, column = divide(patch, across)
            channels = pl.ds(column * block.head_dim, block.head_dim)
            parts_gmem = partials_gmem._replace(acc=_some_channels(partials_gmem.acc, channels))
            self.await_attention()
            state = fold(parts_gmem, down * block.rows)
            self._store(block, down * block.rows, channels, state, with_lse=column == 0)
            return patch + peers

        lax.while_loop(lambda patch: patch < rows // block.rows * across, merge, rank)

    def by_threads(self, block: RowBlock, most: int, parts_gmem: State, row: jax.Array) -> State:
        """Each thread adds up all the parts of its elements."""

        def read(part: jax.Array) -> State:
            return block.load_state(parts_gmem, self.job.first_partial + part, block.index(row))

        return block.fold(read, self.job.num_splits, most)

    def by_warps(self, most: int, parts_gmem: State, row: jax.Array) -> State:
        """Each warp adds up a quarter of the parts."""
        job = self.job
        return fold_by_warps(
            parts_gmem, row, job.first_partial, job.num_splits, most, self.warps_smem
        )

    def _store(
        self, block: RowBlock, row: jax.Array, channels: Any, state: State, *, with_lse: jax.Array
    ) -> None:
        out_gmem, lse_gmem, _ = self.results_gmem
        rows = self.job.request, block.index(row)
        sinks = None
        if self.sinks_gmem is not None:
            heads = block.index(lax.rem(row, self.sinks_gmem.shape[0]))
            sinks = block.load(self.sinks_gmem.at[heads])
        out, lse = softmax.finish(state, sinks, block.spread)
        store_small(out_gmem.at[*rows, channels], out.astype(out_gmem.dtype))
        if lse_gmem is not None:
            pl.when(with_lse)(lambda: store_small(lse_gmem.at[rows], lse))
