"""Appending in Triton: one launch, which updates the pools and their scales in place.

Grid: a CTA for each block of tokens and KV head.

Timeline: load the slots, K and V, quantise them if need be, and store them by strides.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from pallas_attn.cache import ds_mla
from pallas_attn.cache.layouts import CacheSpec, Side
from pallas_attn.cache.pools import Pools
from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.append import rule
from pallas_attn.ops.append.call import AppendOperands, AppendOptions, Written
from pallas_attn.ops.append.triton_config import TritonAppendConfig
from pallas_attn.parts.triton import keys
from pallas_attn.parts.triton.arithmetic import INF, find_layer, nan_where
from pallas_attn.parts.triton.keys import Source
from pallas_attn.parts.triton.launch import Launch
from pallas_attn.parts.triton.spec import PoolSpec, describe_pool

_LEAST_SCALE = tl.constexpr(rule.LEAST_SCALE)
_LATENT = tl.constexpr(ds_mla.LATENT)
_ROTARY = tl.constexpr(ds_mla.ROTARY)
_GROUP = tl.constexpr(ds_mla.GROUP)
_SCALES_BYTE = tl.constexpr(ds_mla.SCALES_BYTE)
_ROTARY_BYTE = tl.constexpr(ds_mla.ROTARY_BYTE)
_CARRY_ABOVE_LARGEST = tl.constexpr(ds_mla.CARRY_ABOVE_LARGEST)
_LEAST_EXPONENT = tl.constexpr(ds_mla.LEAST_EXPONENT)


@dataclasses.dataclass(frozen=True)
class _Format:
    """A quantised dtype. int8 has only the limits."""

    least: float
    largest: float
    mantissa_bits: int = 0
    least_exponent: int = 0  # Of a normal number.

    @classmethod
    def of(cls, dtype: np.dtype) -> "_Format":
        if dtype == jnp.int8:
            return cls(*rule.limits(dtype))
        info = jnp.finfo(dtype)
        return cls(*rule.limits(dtype), info.nmant, info.minexp)


@dataclasses.dataclass(frozen=True)
class _AppendKernel:
    spec: CacheSpec
    config: TritonAppendConfig
    k: PoolSpec
    v: PoolSpec
    num_tokens: int

    @property
    def format(self) -> _Format:
        return _Format.of(jnp.dtype(jnp.float8_e4m3fn) if self.spec.is_ds_mla else self.spec.dtype)


class _Places(NamedTuple):
    """Where a block of tokens goes."""

    page: Any
    token: Any
    live: Any


def append(
    static: tuple[AppendOptions, TritonAppendConfig], operands: AppendOperands, cache: Written
) -> Written:
    """Returns the arrays with the tokens written."""
    options, config = static
    spec = options.spec
    scales = cache.scales | operands.divisors
    k, v = (describe_pool(spec, side, scales.get(side)) for side in ("k", "v"))
    kernel = _AppendKernel(spec, config, k, v, len(operands.slots))
    num_ctas = ceil_div(kernel.num_tokens, config.block_tokens) * spec.num_kv_heads
    launch = Launch(append_tokens, kernel, num_ctas, options.target)

    # Some GPUs have no FP8 type, so the kernel makes the bytes itself.
    stored_as = jnp.uint8 if spec.is_quantized else spec.dtype
    pools = jax.tree.map(lambda pool: pool.view(stored_as), cache.pools)
    inputs = _as_pools(operands.tokens, operands.divisors), operands.slots, operands.layer
    written = launch(inputs, _as_pools(pools, cache.scales))
    return Written(
        {side: getattr(written, side).view(spec.dtype) for side in cache.pools},
        {side: getattr(written, f"{side}_scale") for side in cache.scales},
    )


def _as_pools(rows: dict[Side, Any], scales: dict[Side, Any]) -> Pools:
    """Triton has no dictionaries."""
    return Pools(rows["k"], rows.get("v"), scales.get("k"), scales.get("v"))


@triton.jit
def append_tokens(inputs: tl.tuple, cache: Pools, static: tl.constexpr) -> None:
    """The kernel."""
    new, slots, layer = inputs
    spec: tl.constexpr = static.spec
    head = tl.program_id(0) % spec.num_kv_heads
    first_token = tl.program_id(0) // spec.num_kv_heads * static.config.block_tokens
    tokens = first_token + tl.arange(0, static.config.block_tokens)
    rows = tl.minimum(tokens, static.num_tokens - 1) * spec.num_kv_heads + head

    slot = tl.load(slots + tokens, tokens < static.num_tokens, -1)
    if not spec.is_ds_mla:
        k = _load(new.k, rows, static.k)
    if new.v is not None:
        v = _load(new.v, rows, static.v)
    layer, sound = find_layer(layer, spec.num_layers)

    page = slot // spec.page_size
    live = sound & (slot >= 0) & (page < spec.num_pages)
    places = _Places(page.to(tl.int64), (slot % spec.page_size).to(tl.int64), live)
    source = Source(0, 0, head.to(tl.int64), layer, sound)
    if spec.is_ds_mla:
        _append_ds_mla(new.k + rows.to(tl.int64) * spec.head_dim, cache.k, layer, places, static)
    else:
        _store(k, cache.k, cache.k_scale, new.k_scale, source, places, static.k, static)
    if new.v is not None:
        pool = cache.k if cache.v is None else cache.v
        _store(v, pool, cache.v_scale, new.v_scale, source, places, static.v, static)


@triton.jit
def _load(pointer: tl.tensor, rows: tl.tensor, pool: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, pool.block)[None, :]
    pointers = pointer + rows.to(tl.int64)[:, None] * pool.channels + channels
    return tl.load(pointers, channels < pool.channels, 0)


@triton.jit
def _store(
    rows: tl.tensor,
    pointer: tl.tensor,
    scales: tl.tensor,
    divisors: tl.tensor,
    source: Source,
    places: _Places,
    pool: tl.constexpr,
    static: tl.constexpr,
) -> None:
    if rows.dtype != pointer.dtype.element_ty:
        rows = rows.to(tl.float32)
    if scales is not None:
        own = _token_scales(rows, static.format)
        first = keys.first_scale(source, places.page, static)
        tl.store(scales + first + places.token, own, places.live)
        rows = tl.where(rows == 0, rows, rows / own[:, None])
    elif divisors is not None:
        rows = tl.where(rows == 0, rows, rows / keys.head_scale(divisors, source, pool, static))
    if pointer.dtype.element_ty == tl.uint8:
        rows = _quantize(rows, static.format)

    strides: tl.constexpr = pool.strides
    channels = tl.arange(0, pool.block)
    pointer += strides.first + source.layer * strides.layer + source.head * strides.head
    down = places.page * strides.page + keys.offsets(places.token, strides.token)
    pointers = pointer + (down[:, None] + keys.offsets(channels, strides.channel)[None, :])
    mask = places.live[:, None] & (channels < pool.channels)[None, :]
    tl.store(pointers, rows.to(pointer.dtype.element_ty), mask)


@triton.jit
def _append_ds_mla(
    new: tl.tensor, pool: tl.tensor, layer: tl.tensor, places: _Places, static: tl.constexpr
) -> None:
    """Stores `ds_mla.encode` of the rows that start at the `new` addresses."""
    strides: tl.constexpr = static.k.strides
    down = layer * strides.layer + places.page * strides.page + places.token * strides.token.outer
    rows = (pool + down)[:, None]
    live = places.live[:, None]
    groups = tl.arange(0, _LATENT // _GROUP)[None, :]
    channels = groups[:, :, None] * _GROUP + tl.arange(0, _GROUP)[None, None, :]
    latent = tl.load(new[:, None, None] + channels).to(tl.float32)
    in_rotary = tl.arange(0, _ROTARY)[None, :]
    rotary = tl.load(new[:, None] + _LATENT + in_rotary).to(tl.float32)

    largest = tl.max(tl.where(tl.abs(latent) < INF, tl.abs(latent), 0.0), axis=2)
    bits = largest.to(tl.int32, bitcast=True)
    exponent = tl.maximum(((bits + _CARRY_ABOVE_LARGEST) >> 23) - 8, _LEAST_EXPONENT)
    inverses = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    stored = _quantize(latent * inverses[:, :, None], static.format)
    tl.store(rows[:, :, None] + channels, stored.to(tl.uint8), live[:, :, None])
    tl.store(keys.field(rows + _SCALES_BYTE, tl.int32) + groups, exponent << 23, live)
    tl.store(keys.field(rows + _ROTARY_BYTE, tl.bfloat16) + in_rotary, rotary.to(tl.bfloat16), live)


@triton.jit
def _token_scales(rows: tl.tensor, to: tl.constexpr) -> tl.tensor:
    """`rule.token_scales`. Sizes are compared as integers, since `tl.max` would drop a NaN."""
    sizes = tl.where(tl.abs(rows) == INF, 0.0, tl.abs(rows))
    largest = tl.max(sizes.to(tl.int32, bitcast=True), axis=1).to(tl.float32, bitcast=True)
    return nan_where(largest != largest, tl.maximum(largest * (1 / to.largest), _LEAST_SCALE))


@triton.jit
def _quantize(rows: tl.tensor, to: tl.constexpr) -> tl.tensor:
    """Returns the bytes of `rule.quantize`."""
    if to.mantissa_bits == 0:
        saturated = tl.minimum(tl.maximum(rows, to.least), to.largest)
        stored = tl.where(rows != rows, 0, _in_steps(saturated, 0))
    else:
        size = tl.minimum(tl.abs(rows), to.largest)
        bits = size.to(tl.int32, bitcast=True)
        dropped: tl.constexpr = 23 - to.mantissa_bits
        rounded = (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped
        normal = rounded - ((126 + to.least_exponent) << to.mantissa_bits)
        subnormal = _in_steps(size, to.least_exponent - to.mantissa_bits)
        sign = rows.to(tl.int32, bitcast=True) >> 24 & 0x80
        stored = sign | tl.where(size < 2.0**to.least_exponent, subnormal, normal)
        stored = tl.where(rows != rows, 0x7F, stored)
    return stored


@triton.jit
def _in_steps(x: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    """Returns the lowest byte of the nearest integer to `x / 2^exponent`, with ties to even."""
    return (x + 1.5 * 2.0 ** (23 + exponent)).to(tl.int32, bitcast=True) & 0xFF
