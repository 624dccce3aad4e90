"""Everything that is constant while an attention kernel compiles."""

import dataclasses
import math
from typing import Any

from pallas_attn.attention.call import Operands, Options, has_key_ranges, operand_dtype
from pallas_attn.cache import ds_mla
from pallas_attn.cache.layouts import CacheSpec, Side, Strides
from pallas_attn.core import checks
from pallas_attn.core.integers import padded
from pallas_attn.parts.triton.config import TritonAttentionConfig, converts_aside


@dataclasses.dataclass(frozen=True)
class PoolSpec:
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
class AttentionSpec:
    """Everything static about an attention kernel.

    A latent's key is taken in two parts, since its width is no power of two: `k`, which is also the
    value, and any `rotary` channels after it.
    """

    options: Options
    config: TritonAttentionConfig
    k: PoolSpec
    v: PoolSpec
    rotary: PoolSpec | None
    dtype: str  # That of the matmuls' operands.
    num_q_heads: int
    table_shape: tuple[int, ...]
    selected: int  # The width of a selection, or 0.
    selects_by_head: bool
    has_key_ranges: bool
    has_tree: bool

    @property
    def spec(self) -> CacheSpec:
        """The cache."""
        return self.options.spec

    @property
    def stored_dtype(self) -> str:
        """That of the pools. A kernel sees quantised ones as bytes."""
        return self.spec.dtype.name

    @property
    def group(self) -> int:
        """The query heads of one KV head."""
        return self.num_q_heads // self.spec.num_kv_heads

    @property
    def capacity(self) -> int:
        """The tokens that a row of the page table spans."""
        return min(self.table_shape[1] * self.spec.page_size, checks.INT32_MAX)

    @property
    def regroups(self) -> bool:
        """Whether channels change order. Rows under 256 bytes have no conflicts to avoid."""
        wide = min(self.k.block, self.v.block) >= 128 and self.spec.layout != "vectorized"
        return wide and self.dtype != "fp32" and converts_aside(self.config, self.options)

    @property
    def doubles_scales(self) -> bool:
        """Whether each thread copies a scale of its own, where two would copy one in turn."""
        return self.config.block_q >= 64 and 32 * self.config.num_warps > self.config.block_kv

    @property
    def num_stages(self) -> int:
        """Triton shares its stages among the loads that depend on each other."""
        return 1 + self.config.prefetch * (1 + bool(self.table_shape) + bool(self.selected))


def describe_pool(spec: CacheSpec, side: Side, scale: Any, *, in_runs: bool = False) -> PoolSpec:
    """Describes one side of a cache. `in_runs` says whether its tokens are read in order."""
    by_token = in_runs and spec.axes(side)[-1].startswith("token")
    return PoolSpec(
        spec.strides(side),
        spec.channels(side),
        scale_rank=None if scale is None else spec.scale_rank(scale),
        scale_layers=scale is not None and bool(scale.shape and spec.layer_shape),
        run=math.gcd(spec.page_size, spec.vector) if by_token else 1,
    )


def describe(options: Options, operands: Operands, config: TritonAttentionConfig) -> AttentionSpec:
    """Describes the kernel of a call."""
    spec = options.spec
    in_runs = operands.selection is None
    k = describe_pool(spec, "k", operands.cache.k_scale, in_runs=in_runs)
    v = describe_pool(spec, "v", operands.cache.v_scale, in_runs=in_runs)
    rotary = None
    if spec.is_latent and k.channels > v.channels:
        first = ds_mla.ROTARY_BYTE if spec.is_ds_mla else v.channels
        strides = dataclasses.replace(k.strides, first=first)
        rotary = dataclasses.replace(k, strides=strides, channels=k.channels - v.channels)
    dtype = operand_dtype(spec, operands.q.dtype)
    return AttentionSpec(
        options,
        config,
        v if spec.is_latent else k,
        v,
        rotary,
        {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}[dtype.name],
        num_q_heads=operands.q.shape[-2],
        table_shape=() if operands.page_table is None else operands.page_table.shape,
        selected=0 if operands.selection is None else operands.selection.indices.shape[-1],
        selects_by_head=operands.selection is not None and operands.selection.indices.ndim == 3,
        has_key_ranges=has_key_ranges(operands),
        has_tree=operands.mask is not None and not has_key_ranges(operands),
    )
