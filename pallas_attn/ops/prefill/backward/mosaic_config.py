"""The limits and tuning rule of Mosaic's backward pass."""

import dataclasses
import math

from pallas_attn.attention.call import Options
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.prefill.backward.call import Saved
from pallas_attn.parts.mosaic.config import HEAD_DIMS, WGMMA_M, Registers

_MOST_SPLITS = 8
_LEAST_SPLIT_TILES = 8
_TWO_CONSUMERS = Registers(consumer=240, producer=24)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PassConfig:
    """The CTA of one of the two kernels. Each consumer holds 64 queries, or 64 keys.

    Attributes:
      tile: The keys, or query rows, that stream past them at a time.
      num_stages: The tiles that shared memory holds.
      num_consumers: The warpgroups that multiply.
      registers: Each warpgroup's share.
    """

    tile: int
    num_stages: int
    num_consumers: int = 2
    registers: Registers = _TWO_CONSUMERS

    def __post_init__(self) -> None:
        self.registers.check(self.num_consumers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MosaicBackwardConfig:
    """Both kernels' shapes. They affect speed and rounding only.

    Attributes:
      dq: The kernel that holds queries.
      dkv: The kernel that holds keys.
      one_stage_of_v: Whether the first has room for only one tile of values.
      shares_keys: Whether two consumers hold the same keys, and take dK and dV apart.
      num_splits: The CTAs that share a block of keys, and leave float32 sums for XLA to add.
    """

    dq: PassConfig
    dkv: PassConfig
    one_stage_of_v: bool = False
    shares_keys: bool = False
    num_splits: int = 1

    @property
    def block_q(self) -> int:
        """The query rows that a CTA holds."""
        return self.dq.num_consumers * WGMMA_M

    @property
    def block_kv(self) -> int:
        """The keys that a CTA holds."""
        return WGMMA_M if self.shares_keys else self.dkv.num_consumers * WGMMA_M

    @property
    def alignment(self) -> tuple[int, int]:
        """A request's rows, and its keys, are laid out from a multiple of these."""
        return math.lcm(self.block_q, self.dkv.tile), math.lcm(self.block_kv, self.dq.tile)


_SHORT_TILES = PassConfig(tile=64, num_stages=4)

# On 8192 tokens, a third consumer gains 10% of the kernel at head size 64, and 2% at 128.
_THREE_CONSUMERS = dataclasses.replace(
    _SHORT_TILES, num_consumers=3, registers=Registers(consumer=160, producer=32)
)

# By head size. Beyond 128, dK and dV do not fit one warpgroup's registers beside the scores.
_CONFIGS = {
    64: MosaicBackwardConfig(dq=_THREE_CONSUMERS, dkv=PassConfig(tile=128, num_stages=4)),
    128: MosaicBackwardConfig(dq=_THREE_CONSUMERS, dkv=_SHORT_TILES),
    192: MosaicBackwardConfig(
        dq=PassConfig(tile=64, num_stages=3), dkv=_SHORT_TILES, shares_keys=True
    ),
    256: MosaicBackwardConfig(
        dq=PassConfig(tile=64, num_stages=2),
        dkv=PassConfig(tile=64, num_stages=2),
        one_stage_of_v=True,
        shares_keys=True,
    ),
}


def unsupported(options: Options) -> str | None:
    """Says why the kernels cannot follow Mosaic's forward pass of a call, or returns None."""
    spec = options.spec
    if spec.is_quantized:
        return f"it needs k and v of 16 bits, not {spec.dtype.name}"
    if spec.head_dim not in _CONFIGS:
        return f"it needs a head size of at most {max(HEAD_DIMS)}, not {spec.head_dim}"
    return None


def choose(options: Options, saved: Saved) -> MosaicBackwardConfig:
    """Returns the config of a call. Blocks of keys are split if they are too few for the SMs."""
    config = _CONFIGS[options.spec.head_dim]
    if options.soft_cap and not config.shares_keys:  # The cap's two formulas need registers.
        config = MosaicBackwardConfig(dq=_SHORT_TILES, dkv=_SHORT_TILES)
    num_keys, num_kv_heads, _ = saved.k.shape
    items = ceil_div(num_keys, config.block_kv) * num_kv_heads
    tiles = saved.lse.size // num_kv_heads // config.dkv.tile
    splits = min(2 * options.target.num_sms // items, tiles // _LEAST_SPLIT_TILES, _MOST_SPLITS)
    return dataclasses.replace(config, num_splits=max(splits, 1))
