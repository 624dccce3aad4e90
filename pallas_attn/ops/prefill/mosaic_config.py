"""The limits and tuning rule of Mosaic prefill."""

import dataclasses

from pallas_attn.attention.call import Operands, Options
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.prefill.requests import PrefillBatch, rows_per_kv_head, too_many_rows
from pallas_attn.parts.mosaic.config import (
    SEGMENT_KEYS,
    WGMMA_KEYS,
    WGMMA_M,
    Registers,
    needs_converter,
    unsupported_attention,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicPrefillConfig:
    """A CTA's shape. It affects speed and rounding only.

    Attributes:
      num_consumers: The warpgroups that attend, with 64 rows each. They share each tile of keys.
      block_kv: The keys in a tile.
      num_stages: The tiles that shared memory holds.
      registers: Each warpgroup's share.
      overlap: Whether a consumer overlaps its softmax with its own matmul. It then holds S, P and
        O at once.
      converted_stages: The tiles that shared memory holds behind a converter.
      alignment: If given, an item's tiles start at its first key, rounded down to such a multiple.
      looks_ahead: Whether a consumer loads an item's queries while it stores the item before.
      skips_tiles: Under `key_ranges`, whether a consumer takes only the tiles that its rows see.
      for_short_ranges: Configs with other tiles, which the kernel takes if they suit the ranges.
      segment_keys: Under `invariant`, the softmax restarts at its multiples.
    """

    num_consumers: int
    block_kv: int
    num_stages: int
    registers: Registers
    overlap: bool = True
    converted_stages: int = 2
    alignment: int | None = None
    looks_ahead: bool = False
    skips_tiles: bool = False
    for_short_ranges: tuple["MosaicPrefillConfig", ...] = ()
    segment_keys: int | None = None

    def __post_init__(self) -> None:
        self.registers.check(self.num_consumers)
        if self.block_kv not in (32, 64, 128, 160, 192, 256):
            raise ValueError(f"block_kv must be 32, 64, 128, 160, 192 or 256, got {self.block_kv}.")
        if self.block_kv in (160, 192) and (self.alignment != 16 or self.overlap):
            raise ValueError("Tiles of 160 or 192 keys need alignment=16 and overlap=False.")
        if self.overlap and self.num_stages < 2 and self.registers.converter is None:
            raise ValueError("overlap holds two tiles of V, so num_stages must be at least 2.")
        if self.looks_ahead and self.registers.converter is not None:
            raise ValueError("looks_ahead keeps no scale for each row, so it takes no converter.")
        if any(_cta_of(other) != _cta_of(self) for other in self.for_short_ranges):
            raise ValueError("for_short_ranges must keep the warpgroups and looks_ahead.")

    @property
    def block_q(self) -> int:
        """The query rows of a CTA."""
        return self.num_consumers * WGMMA_M

    @property
    def stored_keys(self) -> int:
        """The keys that are copied for a tile. Past one WGMMA's, they fill whole ones."""
        return self.block_kv + (-self.block_kv % WGMMA_KEYS if self.block_kv > WGMMA_KEYS else 0)

    @property
    def wide(self) -> bool:
        """Whether a follower takes half of the consumer's output."""
        return self.registers.follower is not None


def _cta_of(config: MosaicPrefillConfig) -> tuple[int, Registers, bool]:
    return config.num_consumers, config.registers, config.looks_ahead


_THREE_CONSUMERS = Registers(consumer=160, producer=32)
_HEADS_OF_256 = MosaicPrefillConfig(  # O alone takes 128 registers.
    num_consumers=2, block_kv=64, num_stages=2, registers=Registers(consumer=232, producer=40)
)
_TWO_CONSUMERS = Registers(consumer=224, producer=56)
_KEYS_OF_192 = MosaicPrefillConfig(
    num_consumers=2, block_kv=128, num_stages=2, registers=_TWO_CONSUMERS
)
_WIDE = MosaicPrefillConfig(
    num_consumers=1,
    block_kv=64,
    num_stages=2,
    registers=Registers(consumer=240, follower=184, producer=80),
    overlap=False,
)
_WIDE_QUANTIZED = dataclasses.replace(
    _WIDE,
    registers=Registers(consumer=240, follower=160, producer=48, converter=64),
    converted_stages=1,
)

# Each table goes by head size. A third consumer gains more than overlap does.
_PLAIN = {
    64: MosaicPrefillConfig(
        num_consumers=3, block_kv=128, num_stages=4, registers=_THREE_CONSUMERS
    ),
    # O, S and P would take all 160 registers.
    128: MosaicPrefillConfig(
        num_consumers=3, block_kv=128, num_stages=2, registers=_THREE_CONSUMERS, overlap=False
    ),
    192: _KEYS_OF_192,
    256: _HEADS_OF_256,
    512: dataclasses.replace(_WIDE, num_stages=1),
}

MOST_SHORT_WINDOW = 1024

# The cap's two formulas need the registers of a third consumer.
_CAPPED = _PLAIN | {
    64: MosaicPrefillConfig(num_consumers=2, block_kv=128, num_stages=4, registers=_TWO_CONSUMERS),
    128: MosaicPrefillConfig(
        num_consumers=2, block_kv=128, num_stages=3, registers=_TWO_CONSUMERS, overlap=False
    ),
}

# The converter takes the place of a consumer.
_WITH_CONVERTER = Registers(consumer=192, producer=56, converter=72)
_CONVERTED = {
    64: MosaicPrefillConfig(num_consumers=2, block_kv=128, num_stages=2, registers=_WITH_CONVERTER),
    128: MosaicPrefillConfig(num_consumers=2, block_kv=64, num_stages=2, registers=_WITH_CONVERTER),
    192: MosaicPrefillConfig(num_consumers=2, block_kv=64, num_stages=2, registers=_WITH_CONVERTER),
    256: MosaicPrefillConfig(
        num_consumers=1,
        block_kv=64,
        num_stages=1,
        registers=Registers(consumer=256, producer=80, converter=168),
    ),
    512: dataclasses.replace(_WIDE_QUANTIZED, block_kv=32),
}

# 16-bit tiles are only regrouped, which takes few registers. Without overlap, that leaves enough
# for tiles of 128 keys, and at head size 64 with no cap for a third consumer.
_REGROUPED = MosaicPrefillConfig(
    num_consumers=2,
    block_kv=128,
    num_stages=1,
    registers=Registers(consumer=208, producer=40, converter=56),
    overlap=False,
)
_REGROUPED_FOR_THREE = dataclasses.replace(
    _REGROUPED,
    num_consumers=3,
    num_stages=2,
    registers=Registers(consumer=128, producer=40, converter=56),
)

# These go by the latent's size. Overlap would hold each tile for two steps.
_LATENT = {256: dataclasses.replace(_HEADS_OF_256, num_stages=3, overlap=False), 512: _WIDE}
_LATENT_QUANTIZED = {
    256: dataclasses.replace(_CONVERTED[256], num_stages=2, overlap=False),
    512: _WIDE_QUANTIZED,
}


def unsupported(options: Options, operands: Operands) -> str | None:
    """Says why the kernel cannot take a call, or returns None."""
    if options.spec.is_ds_mla:
        return 'it reads "fp8_ds_mla" only in paged_decode and sparse_decode'
    return unsupported_attention(options, operands) or too_many_rows(operands.q)


def choose(options: Options, operands: Operands, batch: PrefillBatch) -> MosaicPrefillConfig:
    """Returns the config of a call on `q [N, Hq, D]`."""
    spec = options.spec
    group = operands.q.shape[-2] // spec.num_kv_heads
    if spec.is_latent:
        config = (_LATENT_QUANTIZED if spec.is_quantized else _LATENT)[spec.value_dim]
    elif needs_converter(spec):
        config = _with_converter(options)
    elif options.soft_cap:
        config = _CAPPED[spec.head_dim]
    elif options.invariant:  # The next two would move the tiles' edges.
        config = _PLAIN[spec.head_dim]
    elif spec.head_dim <= 128 and operands.mask is not None:
        config = _for_ranges(spec.head_dim, group)
    elif spec.head_dim <= 128 and batch.width is not None and batch.width <= MOST_SHORT_WINDOW:
        config = _for_short_window(spec.head_dim, batch.width, group)
    else:
        config = _PLAIN[spec.head_dim]
    if options.invariant:
        config = dataclasses.replace(config, segment_keys=SEGMENT_KEYS)
    waves = most_items(config, options, operands, batch) / options.target.num_sms
    if waves <= 3:  # Sampling the ranges takes 1.5 us, which so short a call would not win back.
        config = dataclasses.replace(config, for_short_ranges=())
    if waves > 2:
        return config
    # A deep ring hides the start of an item. At the start of a launch it delays the queries.
    return dataclasses.replace(config, num_stages=min(config.num_stages, 2))


def _with_converter(options: Options) -> MosaicPrefillConfig:
    spec = options.spec
    if spec.is_quantized or spec.head_dim > 128:
        return _CONVERTED[spec.head_dim]
    return _REGROUPED_FOR_THREE if spec.head_dim == 64 and not options.soft_cap else _REGROUPED


def _for_few_tiles(head_dim: int) -> MosaicPrefillConfig:
    """An item's tiles start where it does, and its fixed costs overlap."""
    return dataclasses.replace(_PLAIN[head_dim], alignment=16, looks_ahead=True)


def _with_larger_tiles(config: MosaicPrefillConfig) -> tuple[MosaicPrefillConfig, ...]:
    """Only at head size 64 does the output leave the registers for these."""
    return tuple(dataclasses.replace(config, block_kv=size, num_stages=3) for size in (160, 192))


def _for_ranges(head_dim: int, group: int) -> MosaicPrefillConfig:
    """An item may have any number of tiles, and this gains 10 to 20% on those with few."""
    # Only with one head in a group are the consumers' tokens far enough apart to skip tiles.
    config = dataclasses.replace(_for_few_tiles(head_dim), skips_tiles=group == 1)
    if head_dim > 64:
        return config
    in_turn = dataclasses.replace(config, overlap=False)
    others = (in_turn,) if group == 1 else _with_larger_tiles(in_turn)
    return dataclasses.replace(config, for_short_ranges=others)


def _for_short_window(head_dim: int, window: int, group: int) -> MosaicPrefillConfig:
    """Takes the tiles that cover an item with the fewest keys, and the larger of two equals."""
    config = dataclasses.replace(_for_few_tiles(head_dim), overlap=False)
    if head_dim > 64:
        return config
    keys = window + ceil_div(config.block_q, group) + 8  # Half the alignment lies before them.
    largest_first = reversed(_with_larger_tiles(config))
    return min(largest_first, key=lambda x: ceil_div(keys, x.block_kv) * x.block_kv)


def most_items(
    config: MosaicPrefillConfig, options: Options, operands: Operands, batch: PrefillBatch
) -> int:
    """Bounds the blocks of query rows, over all requests and KV heads."""
    rows = rows_per_kv_head(operands.q, options.spec.num_kv_heads)
    return (rows // config.block_q + batch.size) * options.spec.num_kv_heads
