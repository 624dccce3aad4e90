"""Fits the search for shared prefixes, and the list of splits, to a kernel's CTAs."""

import dataclasses
from typing import Any

from pallas_attn.attention.call import Operands, Options
from pallas_attn.core.integers import MAX_TOKENS
from pallas_attn.ops.decode import prefixes, splitting
from pallas_attn.ops.decode.prefixes import PrefixSearch
from pallas_attn.ops.decode.schedule import DecodeBatch, StreamK
from pallas_attn.ops.decode.split_list import SplitList

# For each CTA. A small batch reads a prefix in step, from L2, and sharing adds splits to merge.
_LEAST_SAVED_BYTES = 3 * 2**16
_PARTIAL_PASSES = 4  # A member's shared and own results are both written, and read again.


@dataclasses.dataclass(frozen=True)
class SharingConfig:
    """A kernel's configs for the splits of one request, and for those of a group.

    With `one_launch`, the same CTAs take both kinds. The configs then differ in their rows alone.
    """

    own: Any
    group: Any
    one_launch: bool = False

    def with_tiles_up_to(self, block_kv: int) -> "SharingConfig":
        """Returns configs whose tiles divide a plan's."""
        own, group = (splitting.with_tiles_up_to(x, block_kv) for x in (self.own, self.group))
        return dataclasses.replace(self, own=own, group=group)


def _block_members(config: SharingConfig, options: Options, operands: Operands) -> int:
    return min(config.group.block_q // splitting.group_rows(options, operands), operands.q.shape[0])


def can_share(config: SharingConfig, options: Options, operands: Operands) -> bool:
    """Says whether a CTA has room for the queries of two requests."""
    return _block_members(config, options, operands) > 1


def search(
    config: SharingConfig,
    options: Options,
    operands: Operands,
    batch: DecodeBatch,
    num_workers: int | None,
) -> PrefixSearch | None:
    """Returns the search that suits a call, or None if its shapes allow no saving."""
    spec = options.spec
    batch = dataclasses.replace(batch, block_kv=max(batch.block_kv, config.own.block_kv))
    if not can_share(config, options, operands):
        return None
    if batch.size > prefixes.MAX_BATCH or operands.page_table.size > MAX_TOKENS:
        return None
    capacity = splitting.max_keys(options, operands)
    if min(capacity, batch.window or capacity) < 2 * batch.block_kv:
        return None
    partial_bytes = splitting.partial_bytes(options, operands)
    levels = min(prefixes.MAX_LEVELS, splitting.most_splits(batch, partial_bytes) - 2)
    if levels < 1:
        return None
    channels = sum(map(spec.channels, spec.sides))
    head_bytes = batch.block_kv * channels * spec.dtype.itemsize  # Of a tile.
    _, workers = splitting.describe(config.own, options, operands)
    return PrefixSearch(
        batch,
        spec.page_size,
        operands.page_table.shape[1],
        levels,
        block_members=_block_members(config, options, operands),
        member_cost=_PARTIAL_PASSES * partial_bytes / (spec.num_kv_heads * head_bytes),
        least_saving=(num_workers or workers) * _LEAST_SAVED_BYTES // head_bytes,
    )


def split_list(
    config: SharingConfig,
    options: Options,
    operands: Operands,
    batch: DecodeBatch,
    levels: int,
    num_workers: int | None,
    max_splits: int | None,
) -> SplitList:
    """Returns the schedule of groups that nest so many `levels` deep."""

    def line(shape: splitting.CtaShape) -> StreamK:
        _, workers = splitting.describe(shape, options, operands)
        return StreamK(batch, num_workers or workers, max_splits)

    return SplitList(
        own=line(config.own),
        shared=line(config.group),
        levels=levels,
        block_members=_block_members(config, options, operands),
    )
