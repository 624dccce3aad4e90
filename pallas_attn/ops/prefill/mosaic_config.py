"""The limits and tuning rule of Mosaic prefill."""

import dataclasses

from pallas_attn.attention.call import Operands, Options
from pallas_attn.core import checks
from pallas_attn.ops.prefill.requests import PrefillBatch, rows_per_kv_head, too_many_rows
from pallas_attn.parts.mosaic.config import WGMMA_M, Registers, unsupported_attention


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
      converted_stages: The tiles of an FP8 cache that shared memory holds in float16.
    """

    num_consumers: int
    block_kv: int
    num_stages: int
    registers: Registers
    overlap: bool = True
    converted_stages: int = 2

    def __post_init__(self) -> None:
        self.registers.check(self.num_consumers)
        if self.block_kv not in (32, 64, 128, 256):
            raise ValueError(f"block_kv must be 32, 64, 128 or 256, got {self.block_kv}.")
        if self.overlap and self.num_stages < 2 and self.registers.converter is None:
            raise ValueError("overlap holds two tiles of V, so num_stages must be at least 2.")

    @property
    def block_q(self) -> int:
        """The query rows of a CTA."""
        return self.num_consumers * WGMMA_M

    @property
    def wide(self) -> bool:
        """Whether a follower takes half of the consumer's output."""
        return self.registers.follower is not None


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
_WIDE_FP8 = dataclasses.replace(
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

# The cap's two formulas need the registers of a third consumer.
_CAPPED = _PLAIN | {
    64: MosaicPrefillConfig(num_consumers=2, block_kv=128, num_stages=4, registers=_TWO_CONSUMERS),
    128: MosaicPrefillConfig(num_consumers=2, block_kv=128, num_stages=3, registers=_TWO_CONSUMERS),
}

# The converter takes the place of a consumer.
_WITH_CONVERTER = Registers(consumer=192, producer=56, converter=72)
_FP8 = {
    64: MosaicPrefillConfig(num_consumers=2, block_kv=128, num_stages=2, registers=_WITH_CONVERTER),
    128: MosaicPrefillConfig(num_consumers=2, block_kv=64, num_stages=2, registers=_WITH_CONVERTER),
    192: MosaicPrefillConfig(num_consumers=2, block_kv=64, num_stages=2, registers=_WITH_CONVERTER),
    256: MosaicPrefillConfig(
        num_consumers=1,
        block_kv=64,
        num_stages=1,
        registers=Registers(consumer=256, producer=80, converter=168),
    ),
    512: dataclasses.replace(_WIDE_FP8, block_kv=32),
}

# These go by the latent's size. Overlap would hold each tile for two steps.
_LATENT = {256: dataclasses.replace(_HEADS_OF_256, num_stages=3, overlap=False), 512: _WIDE}
_LATENT_FP8 = {256: dataclasses.replace(_FP8[256], num_stages=2, overlap=False), 512: _WIDE_FP8}


def unsupported(options: Options, operands: Operands) -> str | None:
    """Says why the kernel cannot take a call, or returns None."""
    return unsupported_attention(options, operands) or too_many_rows(operands.q)


def choose(options: Options, operands: Operands, batch: PrefillBatch) -> MosaicPrefillConfig:
    """Returns the config of a call on `q [N, Hq, D]`."""
    spec = options.spec
    fp8 = spec.dtype == checks.FP8
    if spec.is_latent:
        config = (_LATENT_FP8 if fp8 else _LATENT)[spec.value_dim]
    else:
        config = (_FP8 if fp8 else _CAPPED if options.soft_cap else _PLAIN)[spec.head_dim]
    if most_items(config, options, operands, batch) > 2 * options.target.num_sms:
        return config
    # A deep ring hides the start of an item. At the start of a launch it delays the queries.
    return dataclasses.replace(config, num_stages=min(config.num_stages, 2))


def most_items(
    config: MosaicPrefillConfig, options: Options, operands: Operands, batch: PrefillBatch
) -> int:
    """Bounds the blocks of query rows, over all requests and KV heads."""
    rows = rows_per_kv_head(operands.q, options.spec.num_kv_heads)
    return (rows // config.block_q + batch.size) * options.spec.num_kv_heads
