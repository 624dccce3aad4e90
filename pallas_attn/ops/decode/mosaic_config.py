"""The limits and tuning rule of Mosaic decode. Gains are in kernel time, on an H100 or H200."""

import dataclasses

from pallas_attn.attention.call import Operands, Options
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.decode import splitting
from pallas_attn.ops.decode.masking import MAX_DRAFTS
from pallas_attn.ops.decode.sharing import SharingConfig
from pallas_attn.parts.mosaic.config import (
    SEGMENT_KEYS,
    WGMMA_M,
    WIDE_VALUES,
    Registers,
    invariant_tile,
    needs_converter,
    unsupported_attention,
)

READS_PLAN_TABLES = True
PERSISTENT = True  # One wave of CTAs serves any batch.

# Two warpgroups can each have the most registers. With more, the others must give some up.
_PLAIN = Registers(consumer=256, producer=256)
_WITH_CONVERTER = Registers(consumer=256, producer=80, converter=168)
_TWO_CONSUMERS = Registers(consumer=232, producer=40)
_WIDE = Registers(consumer=240, follower=184, producer=80)
_WIDE_AND_CONVERTING = Registers(consumer=216, follower=160, producer=128)
_WIDE_WITH_CONVERTER = Registers(consumer=240, follower=160, producer=48, converter=64)

# Swap-AB with 4 or 8 rows gains 21 to 29% on FP8 at head sizes 64 and 128 (48 x 4096 keys), and up
# to 7% in 16 bits. With 32 rows it loses up to 16%.
_MOST_SWAPPED_ROWS = 16

# On FP8 at head size 64 that is 256 keys. It gains 21% on 128 keys with pages of 64, and 13% with
# pages of 16.
_TILE_BYTES = 2**14


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicDecodeConfig:
    """A CTA's shape. It affects speed and rounding only.

    Attributes:
      block_q: Its query rows. Fewer than 64 select swap-AB, and 128 two consumers.
      block_kv: The keys in a tile.
      quantized: Whether the cache holds bytes.
      overlap: Whether the consumer overlaps its softmax with its own matmul.
      wide: Whether a follower takes half of the consumer's output.
      num_stages: The tiles in flight. Three or four are up to 17% slower.
      converted_stages: The tiles that shared memory holds behind a converter.
      prefetch: Whether one more tile is called into L2.
      copies_queries: Whether a wide CTA's producer gathers the queries too.
      split_cost: See `DecodeBatch`.
      ctas_per_sm: The CTAs that an SM runs at once.
      segment_keys: Under `invariant`, requests are cut at its multiples.
    """

    block_q: int
    block_kv: int
    quantized: bool
    overlap: bool = False
    wide: bool = False
    num_stages: int = 2
    converted_stages: int = 1
    prefetch: bool = False
    copies_queries: bool = False
    split_cost: int = 0
    ctas_per_sm: int = 1
    segment_keys: int | None = None

    def __post_init__(self) -> None:
        if self.block_q not in (*range(8, WGMMA_M + 1, 8), 2 * WGMMA_M):
            raise ValueError(
                f"block_q must be a multiple of 8 up to 64, or 128, got {self.block_q}."
            )
        if self.block_kv not in (32, 64, 128, 256):
            raise ValueError(f"block_kv must be 32, 64, 128 or 256, got {self.block_kv}.")
        if self.overlap and (self.swap_ab or not self.quantized):
            raise ValueError("overlap needs block_q=64 and a quantised cache. Set it to False.")
        if self.overlap and self.converted_stages < 2:
            raise ValueError("overlap holds two tiles of V, so converted_stages must be 2.")

    @property
    def swap_ab(self) -> bool:
        """Whether the queries swap places with the keys in each matmul."""
        return self.block_q < WGMMA_M

    @property
    def num_consumers(self) -> int:
        """The warpgroups that attend to each tile. Each has 64 of the rows."""
        return ceil_div(self.block_q, WGMMA_M)

    def merge_starts_early(self, row_blocks: int) -> bool:
        """Says whether the merge starts while attention runs.

        Beside it, wide CTAs that share their tiles with other blocks of rows lose up to 4%.
        """
        return not self.wide or row_blocks == 1

    def registers(self, *, converts: bool) -> Registers:
        """Returns each warpgroup's share, in a CTA with or without a converter's warpgroup."""
        if self.wide and self.quantized:
            return _WIDE_WITH_CONVERTER if converts else _WIDE_AND_CONVERTING
        if self.wide:
            return _WIDE
        if self.num_consumers > 1:
            return _TWO_CONSUMERS
        return _WITH_CONVERTER if converts else _PLAIN


def unsupported(options: Options, operands: Operands) -> str | None:
    """Says why the kernel cannot take a call, or returns None."""
    reason = unsupported_attention(options, operands) or splitting.too_large(options, operands)
    if reason is None and (q_len := operands.q.shape[1]) > MAX_DRAFTS:
        most = f"at most {MAX_DRAFTS} query tokens per request"
        return f"it takes {most}, not {q_len}; paged_prefill takes more"
    if reason is None and options.invariant:
        most_keys = splitting.most_keys_in_splits(options, operands, SEGMENT_KEYS)
        if splitting.max_keys(options, operands) > most_keys:
            return (
                f"with invariant=True these queries need a page_table of up to {most_keys} tokens"
            )
    return reason


def choose(options: Options, operands: Operands) -> MosaicDecodeConfig:
    """Returns the config of a call."""
    spec = options.spec
    rows = splitting.group_rows(options, operands)
    if options.invariant:
        return _like_prefill(spec, rows)
    if operands.selection is None:
        return choose_paged(spec, rows)
    config = _for_gathering(spec, rows)
    # Otherwise the consumer must convert the queries, or give them the scale's sign.
    as_they_are = not spec.is_quantized and operands.scale is None and options.scale > 0
    return dataclasses.replace(config, copies_queries=config.wide and as_they_are)


def choose_sharing(options: Options, operands: Operands) -> SharingConfig:
    """Returns the configs of a call whose plan has groups."""
    spec = options.spec
    own = choose(options, operands)
    group = choose_paged(spec, WGMMA_M)
    rows = operands.q.shape[0] * splitting.group_rows(options, operands)
    if rows > 2 * WGMMA_M and _fits_two_consumers(spec):
        # On 128 requests with one prefix, a second consumer gains 21%, and the longer tile 16%.
        own = dataclasses.replace(own, block_kv=128)
        return SharingConfig(own, dataclasses.replace(own, block_q=2 * WGMMA_M), one_launch=True)
    # A swap-AB consumer cannot take a wide CTA's stream, and one of 64 rows no tile of 256 keys.
    # The converted tiles of a large vectorized head leave no room for both their queries.
    is_full = spec.layout == "vectorized" and spec.head_dim > 128
    if own.swap_ab and (group.wide or group.block_kv < own.block_kv or is_full):
        return SharingConfig(own, group)
    return SharingConfig(own, dataclasses.replace(own, block_q=WGMMA_M), one_launch=True)


def choose_paged(spec: CacheSpec, rows: int) -> MosaicDecodeConfig:
    """Returns the config for so many query rows to a KV head. The planner asks for any cache."""
    return _for_gathering(spec, rows) if spec.is_ds_mla else _for_pages(spec, rows)


def _like_prefill(spec: CacheSpec, rows: int) -> MosaicDecodeConfig:
    """Swap-AB sums in another order, so even one row takes a consumer of 64."""
    config = _for_pages(spec, max(rows, WGMMA_M))
    return dataclasses.replace(config, block_kv=invariant_tile(spec), segment_keys=SEGMENT_KEYS)


def _for_gathering(spec: CacheSpec, rows: int) -> MosaicDecodeConfig:
    """The producer converts bytes as it gathers them, and holds two tiles if its registers allow.

    Their loads pass through L1, which is what shared memory leaves. So a third stage loses 40%.
    """
    quantized = spec.dtype.itemsize == 1
    has_one_stage = spec.value_dim == WIDE_VALUES and not spec.is_latent
    most_rows = _most_swapped_rows(spec) if quantized and has_one_stage else WGMMA_M
    config = _for_pages(spec, min(rows, most_rows))
    return dataclasses.replace(
        config,
        block_kv=min(config.block_kv, 128),
        quantized=quantized,
        num_stages=1 if has_one_stage else 2,
        prefetch=quantized and (config.wide or has_one_stage),
    )


def _for_pages(spec: CacheSpec, rows: int) -> MosaicDecodeConfig:
    if spec.value_dim == WIDE_VALUES:
        return _for_wide_values(spec, rows)
    quantized = spec.is_quantized
    keys = max(_TILE_BYTES // (spec.head_dim * spec.dtype.itemsize), splitting.SHORT_TILE)
    keys = min(2 ** (keys.bit_length() - 1), 256)
    if rows <= _MOST_SWAPPED_ROWS:
        return MosaicDecodeConfig(block_q=8 * ceil_div(rows, 8), block_kv=keys, quantized=quantized)
    if rows > WGMMA_M and _fits_two_consumers(spec):
        return MosaicDecodeConfig(block_q=2 * WGMMA_M, block_kv=128, quantized=False)
    # Only bytes arrive faster than 64 rows take them. On 200 x 200000 keys, overlap gains 4%, and
    # the fused exponent that comes with it 5%.
    overlap = quantized and spec.head_dim <= 128 and not spec.is_latent
    return MosaicDecodeConfig(
        block_q=WGMMA_M,
        block_kv=min(keys, 128),  # S and P must fit in registers beside O.
        quantized=quantized,
        overlap=overlap,
        converted_stages=2 if overlap else 1,
    )


def next_starts_early(options: Options, operands: Operands) -> bool:
    """Says whether the merge lets a dependent launch start before it ends, which gains 0.3 us.

    With several blocks of rows, attention that starts beside a merge loses 1 to 3%.
    """
    return splitting.group_rows(options, operands) <= WGMMA_M


def _fits_two_consumers(spec: CacheSpec) -> bool:
    return spec.head_dim <= 128 and not needs_converter(spec)


def _most_swapped_rows(spec: CacheSpec) -> int:
    """With wide values. Quantised tiles of K and V, and their copies, leave room for few."""
    return 8 if spec.is_quantized and not spec.is_latent else _MOST_SWAPPED_ROWS


def _for_wide_values(spec: CacheSpec, rows: int) -> MosaicDecodeConfig:
    """Shared memory holds two 16-bit tiles of a latent, or one each of K and V."""
    quantized = spec.is_quantized
    stages = 2 if spec.is_latent else 1
    if rows <= _most_swapped_rows(spec):
        block_q = 8 * ceil_div(rows, 8)
        config = MosaicDecodeConfig(block_q=block_q, block_kv=64, quantized=quantized, split_cost=2)
        if not quantized:
            return dataclasses.replace(config, num_stages=stages)
        # With L2 as its second stage, this gains 11% on two FP8 tiles and one converted one.
        return dataclasses.replace(config, num_stages=1, converted_stages=stages, prefetch=True)

    config = MosaicDecodeConfig(
        block_q=WGMMA_M, block_kv=64, quantized=quantized, wide=True, split_cost=8
    )
    if quantized:
        return config if spec.is_latent else dataclasses.replace(config, block_kv=32)
    # Two blocks of rows take a tile as fast as memory gives it, and gain 6% by a prefetch.
    # One block loses 6%, and four lose 1%.
    return dataclasses.replace(config, num_stages=stages, prefetch=WGMMA_M < rows <= 2 * WGMMA_M)
