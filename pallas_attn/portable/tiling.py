"""How attention maps onto any GPU. Nothing here needs Triton to be installed."""

import dataclasses
import math

import numpy as np

from pallas_attn import checks
from pallas_attn.call import Operands, Options, operand_dtype
from pallas_attn.layouts import CacheSpec, Side, Strides


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block's shape. It affects speed and rounding only.

    Attributes:
      block_q: The query rows of a block.
      block_kv: The keys in a tile.
      depth: The tiles of K, and of V, that are on their way at once.
      num_warps: The warps of a block.
      blocks_per_core: The blocks that a core runs at once.
    """

    block_q: int
    block_kv: int
    depth: int
    num_warps: int
    blocks_per_core: int
    ahead: bool = False


@dataclasses.dataclass(frozen=True)
class Pool:
    """What is static about the keys, or the values.

    Attributes:
      strides: Where their elements lie.
      channels: The head size.
      scale_rank: `CacheSpec.scale_rank` of their scale, or None if there is none.
      scale_layers: Whether that scale has a layer axis.
      run: The neighbouring tokens that one load takes, if tokens are the innermost axis.
    """

    strides: Strides
    channels: int
    scale_rank: int | None
    scale_layers: bool
    run: int

    @property
    def block(self) -> int:
        """The head size, padded for a matmul."""
        return padded(self.channels)


@dataclasses.dataclass(frozen=True)
class Attention:
    """Everything static about an attention kernel."""

    options: Options
    tiling: Tiling
    k: Pool
    v: Pool
    dtype: str  # That of the matmuls' operands.
    num_q_heads: int
    table_shape: tuple[int, ...]
    selected: int  # The width of a selection, or 0.

    @property
    def spec(self) -> CacheSpec:
        """The cache."""
        return self.options.spec

    @property
    def group(self) -> int:
        """The query heads of one KV head."""
        return self.num_q_heads // self.spec.num_kv_heads

    @property
    def capacity(self) -> int:
        """The tokens that a row of the page table spans."""
        return min(self.table_shape[1] * self.spec.page_size, checks.INT32_MAX)

    @property
    def num_stages(self) -> int:
        """Triton shares its stages among the loads that depend on each other."""
        if self.tiling.ahead:
            return 1 + self.tiling.depth
        return 1 + self.tiling.depth * (1 + bool(self.table_shape) + bool(self.selected))


def padded(size: int, least: int = 16) -> int:
    """Rounds up to a power of two."""
    return max(1 << (size - 1).bit_length(), least)


def describe(options: Options, operands: Operands, rows: int) -> Attention:
    """Sizes a kernel whose requests have about so many query rows for each KV head."""
    spec, cache = options.spec, operands.cache

    def pool(side: Side) -> Pool:
        scale, strides = getattr(cache, f"{side}_scale"), spec.strides(side)
        by_token = spec.axes(side)[-1].startswith("token") and operands.selection is None
        return Pool(
            strides,
            spec.channels(side),
            scale_rank=None if scale is None else spec.scale_rank(scale),
            scale_layers=scale is not None and bool(scale.shape and spec.layer_shape),
            run=math.gcd(spec.page_size, spec.vector) if by_token else 1,
        )

    dtype = operand_dtype(spec, operands.q.dtype)
    return Attention(
        options,
        choose(options, dtype, rows),
        pool("k"),
        pool("v"),
        {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}[dtype.name],
        num_q_heads=operands.q.shape[-2],
        table_shape=() if operands.page_table is None else operands.page_table.shape,
        selected=0 if operands.selection is None else operands.selection.indices.shape[1],
    )


def choose(options: Options, dtype: np.dtype, rows: int) -> Tiling:
    """Takes the largest tiles that fit."""
    return Tiling(min(padded(rows), 64), 64 if dtype.itemsize == 2 else 16, 2, 4, 2)
