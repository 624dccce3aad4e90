"""KDA decode in Triton: one launch, which updates the pool in place.

A block takes all of K and some value channels of one head of one request, and keeps them in
registers for every token. The tile's size ignores the batch, and so do a request's bits.
"""

import dataclasses

import jax
import triton
import triton.language as tl

from pallas_attn.kda import rule
from pallas_attn.kda.call import Heads, Operands, Options
from pallas_attn.kda.rule import Token
from pallas_attn.masks import ceil_div
from pallas_attn.portable.arithmetic import NAN, exp, find_layer, polynomial, within
from pallas_attn.portable.launch import Launch
from pallas_attn.portable.tiling import padded

# A tile's elements and warps, by the pool's item size. With half the bytes to move, barriers show.
_TILES = {4: (32 * 128, 4), 2: (16 * 128, 1)}

_NORM_EPSILON = tl.constexpr(rule.NORM_EPSILON)
_EXP_SERIES = tl.constexpr(rule.EXP_SERIES)
_ATANH_SERIES = tl.constexpr(rule.ATANH_SERIES)


@dataclasses.dataclass(frozen=True)
class _Static:
    options: Options
    widths: tuple[int, ...]  # Of the rows that hold q, k and v.
    num_tokens: int
    columns: int  # Of the slots.
    per_head: bool  # Whether a head has one decay.
    num_layers: int
    num_slots: int
    tile_elements: int

    @property
    def heads(self) -> Heads:
        return self.options.heads

    @property
    def keys(self) -> int:
        return padded(self.heads.k_dim)

    @property
    def values(self) -> int:
        return min(padded(self.heads.v_dim), self.tile_elements // self.keys)

    @property
    def tiles(self) -> int:
        return ceil_div(self.heads.v_dim, self.values)


def decode(options: Options, operands: Operands, pool: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[B, T, HV, V]` and the pool."""
    heads, tokens = options.heads, operands.tokens
    tile_elements, num_warps = _TILES[pool.dtype.itemsize]
    static = _Static(
        options,
        tuple(x.shape[-1] for x in tokens[:3]),
        operands.num_tokens,
        columns=operands.slots.shape[1],
        per_head=tokens.a.shape == tokens.b.shape,
        num_layers=len(pool),
        num_slots=pool.shape[-4],
        tile_elements=tile_elements,
    )
    blocks = len(tokens.b) * heads.num_v_heads * static.tiles
    out = jax.ShapeDtypeStruct((*tokens.b.shape, heads.v_dim), tokens.v.dtype)
    return Launch(kda_decode, static, blocks, options.target, num_warps)(operands, (out, pool))


@triton.jit
def kda_decode(inputs: Operands, outputs: tl.tuple, static: tl.constexpr) -> None:
    """The kernel."""
    out, pool = outputs
    heads: tl.constexpr = static.heads
    k_axis: tl.constexpr = static.options.k_axis
    part, rest = tl.program_id(0) % static.tiles, tl.program_id(0) // static.tiles
    head, request = rest % heads.num_v_heads, (rest // heads.num_v_heads).to(tl.int64)
    keys, values = tl.arange(0, static.keys), part * static.values + tl.arange(0, static.values)
    along_k, along_v = tl.expand_dims(keys, 1 - k_axis), tl.expand_dims(values, k_axis)
    exists = (along_k < heads.k_dim) & (along_v < heads.v_dim)
    offsets = along_v * heads.k_dim + along_k if k_axis else along_k * heads.v_dim + along_v

    layer, sound = find_layer(inputs.layer, static.num_layers)
    slots, column = inputs.slots + request * static.columns, 0
    if inputs.num_accepted is not None:
        column = tl.load(inputs.num_accepted + request) - 1
        sound &= within(column, 0, static.columns)
    start = tl.load(slots + tl.where(sound, column, 0))
    runs = sound & within(start, 0, static.num_slots)
    state = tl.load(_head(pool, layer, start, head, static) + offsets, exists & runs, 0)
    state = state.to(tl.float32)

    for t in range(static.num_tokens):
        row = request * static.num_tokens + t
        token = _activate(inputs, row, head, keys, values, static)
        slot = tl.load(slots + t) if static.columns > 1 else start
        live = within(slot, 0, static.num_slots)

        k = tl.expand_dims(token.k, 1 - k_axis)
        new = state * tl.expand_dims(token.decay, 1 - k_axis)
        correction = token.beta * (token.v - tl.sum(new * k, k_axis))
        new = tl.fma(k, tl.expand_dims(correction, k_axis), new)
        keeps = runs & live & ((t == static.num_tokens - 1) | (static.columns > 1))
        home = _head(pool, layer, slot, head, static) + offsets
        tl.store(home, new.to(pool.dtype.element_ty), exists & keeps)
        state = tl.where(live, new, state) if static.columns > 1 else new

        result = tl.sum(new * tl.expand_dims(token.q, 1 - k_axis), k_axis)
        result = tl.where(runs & live, result, tl.where(live & ~sound, NAN, 0.0))
        to = out + (row * heads.num_v_heads + head) * heads.v_dim + values
        tl.store(to, result.to(out.dtype.element_ty), values < heads.v_dim)


@triton.jit
def _head(
    pool: tl.tensor, layer: tl.tensor, slot: tl.tensor, head: tl.tensor, static: tl.constexpr
) -> tl.tensor:
    index = (layer * static.num_slots + slot) * static.heads.num_v_heads + head
    return pool + index * (static.heads.k_dim * static.heads.v_dim)


@triton.jit
def _activate(
    inputs: Operands,
    row: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    static: tl.constexpr,
) -> Token:
    """Loads a token, and applies `rule.Activations`."""
    heads: tl.constexpr = static.heads
    how: tl.constexpr = static.options.activations
    raw, parameters = inputs.tokens, inputs.parameters
    q = _projection(raw.q, row, head // heads.group, keys, heads.k_dim, 0, static)
    k = _projection(raw.k, row, head // heads.group, keys, heads.k_dim, 1, static)
    v = _projection(raw.v, row, head, values, heads.v_dim, 2, static)
    own = row * heads.num_v_heads + head
    if static.per_head:
        x = _load(raw.a + own + keys * 0, True) + _load(parameters.dt_bias + head, True)
    else:
        x = _load(raw.a + own * heads.k_dim + keys, keys < heads.k_dim)
        x += _load(parameters.dt_bias + head * heads.k_dim + keys, keys < heads.k_dim)
    rate = exp(_load(parameters.A_log + head, True))
    beta = _logistic(_load(raw.b + own, True))

    if how.l2norm:
        q *= tl.rsqrt(tl.sum(q * q) + _NORM_EPSILON)
        k *= tl.rsqrt(tl.sum(k * k) + _NORM_EPSILON)
    q *= how.scale if parameters.scale is None else how.scale * tl.load(parameters.scale)
    if how.lower_bound is not None:
        g = how.lower_bound * _logistic(rate * x)
    else:
        sharp = how.softplus_beta * x
        small = exp(-tl.abs(sharp))
        z = small / (2 + small)
        softplus = tl.maximum(sharp, 0) + z * polynomial(z * z, _ATANH_SERIES)
        g = -rate * tl.where(sharp > how.softplus_threshold, x, softplus / how.softplus_beta)
    return Token(q, k, v, tl.where(g > -1 / 8, polynomial(g, _EXP_SERIES), exp(g)), beta)


@triton.jit
def _projection(
    rows: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    size: tl.constexpr,
    which: tl.constexpr,
    static: tl.constexpr,
) -> tl.tensor:
    """Loads a head of q, k or v. Wide loads would let a row's alignment reorder the sums."""
    first = row * static.widths[which] + static.options.first_columns[which] + head * size
    return _load(tl.max_contiguous(rows + first + channels, 1), channels < size)


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0).to(tl.float32)


@triton.jit
def _logistic(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + exp(-x))
