"""The limits and tuning rule of Triton's attention. Nothing here needs Triton to be installed."""

import dataclasses
from dataclasses import replace
from typing import ClassVar

import numpy as np

from pallas_attn.attention import invariance
from pallas_attn.attention.call import Operands, Options, operand_dtype, scale_overflows
from pallas_attn.cache import ds_mla
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core.integers import ceil_div, padded

_INVARIANT_ROWS = 64

# What is halved to make a config fit, in this order, and how far.
_SHRINKING = (
    ("prefetch", 1),
    ("block_kv", 32),
    ("block_q", 64),
    ("block_kv", 16),
    ("block_q", 16),
    ("prefetch", 0),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TritonAttentionConfig:
    """A CTA's shape, in decode and prefill alike. It affects speed and rounding only.

    Attributes:
      block_q: The query rows of a CTA.
      block_kv: The keys in a tile.
      num_warps: The warps of a CTA.
      ctas_per_sm: The CTAs that an SM runs at once.
      prefetch: The tiles of K, and of V, that load while an earlier one is attended.
    """

    block_q: int
    block_kv: int
    num_warps: int
    ctas_per_sm: int
    prefetch: int = 2

    split_cost: ClassVar[int] = 0  # Its CTAs add up the lengths with no regard to one.
    segment_keys: ClassVar[None] = None  # Under `invariant`, nothing is split.

    def __post_init__(self) -> None:
        for name in ("block_q", "block_kv", "num_warps"):
            if (size := getattr(self, name)) != padded(size, least=1):
                raise ValueError(f"{name} must be a power of two, got {size}.")


def unsupported_attention(options: Options, operands: Operands) -> str | None:
    """Says why the main loop cannot take these queries and keys, or returns None."""
    dtype = operand_dtype(options.spec, operands.q.dtype)
    if options.spec.is_ds_mla and options.spec.value_dim != ds_mla.LATENT:
        return f'it needs value_dim=512 with "fp8_ds_mla", not {options.spec.value_dim}'
    size = max(_tile_widths(options.spec))
    if size > (most := 1024 // dtype.itemsize):  # Small tiles of such rows fit any card.
        return f"it needs a head size of at most {most} to multiply in {dtype.name}, not {size}"
    return invariance.unsupported(options) or scale_overflows(options)


def _tile_widths(spec: CacheSpec) -> tuple[int, int]:
    """Returns the channels of the two loads of a tile: K and V, or a latent and its rotary key."""
    if spec.is_latent:
        return spec.value_dim, spec.head_dim - spec.value_dim
    return spec.head_dim, spec.value_dim


def choose_attention(options: Options, operands: Operands, rows: int) -> TritonAttentionConfig:
    """Returns the config for requests with about so many query rows for each KV head."""
    dtype = operand_dtype(options.spec, operands.q.dtype)
    if options.invariant:  # One config for any rows, in the layout that needs the most room.
        options = replace(options, spec=replace(options.spec, layout="vectorized"))
        rows = _INVARIANT_ROWS
    if operands.selection is None:
        return _shrink_to_fit(_fastest_on_h100(options, dtype, rows, sparse=False), options, dtype)

    # A selection's splits are short, and filling a pipeline delays their first tile.
    config = replace(_fastest_on_h100(options, dtype, rows, sparse=True), prefetch=1)
    config = _shrink_to_fit(config, options, dtype)
    num_rows, *_, width = operands.selection.indices.shape
    tiles = num_rows * options.spec.num_kv_heads * ceil_div(width, config.block_kv)
    one_tile_each = tiles <= config.ctas_per_sm * options.target.num_sms
    return replace(config, prefetch=0) if one_tile_each else config


def _fastest_on_h100(
    options: Options, dtype: np.dtype, rows: int, *, sparse: bool
) -> TritonAttentionConfig:
    spec = options.spec
    size = padded(max(_tile_widths(spec)), 64)

    if dtype.itemsize == 4:  # No tensor cores, so rows cost time even when they are padding.
        block_q = min(padded(rows, 8), 4096 // size)
        return TritonAttentionConfig(
            block_q=block_q, block_kv=32, num_warps=4, ctas_per_sm=2, prefetch=1
        )

    if spec.is_latent and size == 512:  # Blocks of 32 rows spill, and take half as long again.
        return TritonAttentionConfig(
            block_q=16, block_kv=32, num_warps=4, ctas_per_sm=2, prefetch=1
        )

    if rows > 32 and size <= 256:  # Bound by arithmetic.
        if rows <= 64 or size == 64:  # A third CTA on an SM gains nothing on FP8 with 64 rows.
            return TritonAttentionConfig(block_q=64, block_kv=64, num_warps=4, ctas_per_sm=2)
        config = TritonAttentionConfig(block_q=128, block_kv=64, num_warps=8, ctas_per_sm=1)
        has_room = size == 128 and converts_aside(config, options)  # FP8 tiles are half as large.
        return replace(config, block_kv=128) if has_room else config

    if spec.is_quantized and size <= 128:  # A CTA of one warp converts with no barriers.
        return TritonAttentionConfig(block_q=16, block_kv=4096 // size, num_warps=1, ctas_per_sm=8)
    if spec.is_quantized and size == 256:
        return TritonAttentionConfig(block_q=16, block_kv=64, num_warps=4, ctas_per_sm=2)

    return TritonAttentionConfig(  # Bound by memory: tiles of 16 KiB.
        block_q=min(padded(rows), 32 if size <= 256 else 16),
        block_kv=8192 // size,
        num_warps=4,
        ctas_per_sm=3 if sparse else 2,
    )


def _shrink_to_fit(
    config: TritonAttentionConfig, options: Options, dtype: np.dtype
) -> TritonAttentionConfig:
    room = options.target.shared_bytes
    for field, least in _SHRINKING:
        while _shared_bytes(config, options, dtype) > room and getattr(config, field) > least:
            config = replace(config, **{field: getattr(config, field) // 2})
    ctas_that_fit = max(room // _shared_bytes(config, options, dtype), 1)
    return replace(
        config,
        num_warps=min(config.num_warps, max(config.block_q // 16, 4)),
        ctas_per_sm=min(config.ctas_per_sm, ctas_that_fit),
    )


def converts_aside(config: TritonAttentionConfig, options: Options) -> bool:
    """Whether bytes are converted into a buffer of its own, which Hopper's tall matmuls read."""
    tall = options.target.cuda_capability == 90 and config.block_q >= 64
    return tall and options.spec.is_quantized


def _shared_bytes(config: TritonAttentionConfig, options: Options, dtype: np.dtype) -> int:
    """Estimates what Triton allocates. `tests/compile/triton.py` checks that the result fits."""
    spec = options.spec
    widths = sum(padded(width) for width in _tile_widths(spec) if width)
    keys = widths if spec.is_latent else padded(spec.head_dim)
    values = padded(spec.value_dim)
    tile = config.block_kv * widths
    # Tall matmuls, and AMD's, read shared memory while the next tile loads.
    direct = config.block_q >= 64 or options.target.cuda_capability is None
    in_use = direct and not converts_aside(config, options)
    stored = max(config.prefetch + in_use, 1) * tile * spec.dtype.itemsize
    # Elements that change on their way to a matmul are stored a second time.
    if spec.is_ds_mla or (spec.dtype != dtype and (direct or dtype.itemsize == 4)):
        changed = tile
    else:
        changed = config.block_kv * values * (spec.layout == "vectorized")
    rows = config.block_q * (keys + config.block_kv)
    return stored + (changed + rows) * dtype.itemsize + 2048
