"""KDA decode in Triton: one launch, which updates the pool in place.

Grid: a CTA of one or two warps for each request, value head and tile of its state.

Timeline: the tile stays in registers for every token, and each token loads during the one before.

Budget: a tile takes 64 registers. It is `[values, runs, keys of a run]`. Triton spreads a warp's
threads along the last axis first, so short runs leave most of a sum over K inside each thread.
"""

import dataclasses

import jax
import triton
import triton.language as tl

from pallas_attn.core.integers import ceil_div, padded
from pallas_attn.ops.kda.call import Heads, KdaOperands, KdaOptions
from pallas_attn.ops.kda.rule import Raw, Token
from pallas_attn.ops.kda.triton_config import TritonKdaConfig
from pallas_attn.ops.kda.triton_rule import (
    decay_of,
    head_in,
    inverse_norm,
    log_decay,
    strength,
    whole_scale,
)
from pallas_attn.parts.triton.arithmetic import exp
from pallas_attn.parts.triton.launch import Launch
from pallas_attn.parts.triton.states import (
    SlotsSpec,
    describe_slots,
    filler,
    find_start,
    is_slot,
    token_index,
)


@dataclasses.dataclass(frozen=True)
class _KdaKernel:
    options: KdaOptions
    config: TritonKdaConfig
    widths: tuple[int, ...]  # Of the rows that hold q, k and v.
    num_tokens: int
    per_head: bool  # Whether a head has one decay.
    slots: SlotsSpec

    @property
    def heads(self) -> Heads:
        return self.options.heads

    @property
    def keys(self) -> int:
        return padded(self.heads.k_dim)

    @property
    def tiles(self) -> int:
        return ceil_div(self.heads.v_dim, self.config.block_v)


def decode(
    static: tuple[KdaOptions, TritonKdaConfig], operands: KdaOperands, pool: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[B, T, HV, V]` and the pool."""
    options, config = static
    heads = options.heads
    tokens = operands.tokens
    kernel = _KdaKernel(
        options,
        config,
        tuple(x.shape[-1] for x in tokens[:3]),
        operands.num_tokens,
        operands.per_head,
        describe_slots(operands.slots, pool),
    )
    num_ctas = operands.num_requests * heads.num_v_heads * kernel.tiles
    out = jax.ShapeDtypeStruct((*tokens.b.shape, heads.v_dim), tokens.v.dtype)
    launch = Launch(kda_decode, kernel, num_ctas, options.target, config.num_warps)
    return launch(operands, (out, pool))


@triton.jit
def kda_decode(inputs: KdaOperands, outputs: tl.tuple, static: tl.constexpr) -> None:
    """The kernel."""
    out, pool = outputs
    heads: tl.constexpr = static.heads
    part = tl.program_id(0) % static.tiles
    rest = tl.program_id(0) // static.tiles
    head = rest % heads.num_v_heads
    request = (rest // heads.num_v_heads).to(tl.int64)
    keys = tl.arange(0, static.keys)
    values = part * static.config.block_v + tl.arange(0, static.config.block_v)
    offsets, exists = _locate(values, static)
    first_row = request * static.num_tokens
    if inputs.rows is not None:
        first_row = tl.load(inputs.rows + request).to(tl.int64)
    raw = _read(inputs.tokens, first_row, head, keys, values, static)
    bias = _gate_input(inputs.parameters.dt_bias, head, keys, static).to(tl.float32)
    rate = exp(tl.load(inputs.parameters.A_log + head).to(tl.float32))
    scale = whole_scale(inputs.parameters, static.options.activations)

    slots: tl.constexpr = static.slots
    start = find_start(inputs.slots, request, slots)
    source = head_in(pool, start.layer + start.slot, head, static) + offsets
    state = tl.load(source, exists & start.runs & ~start.fresh, 0).to(tl.float32)

    for t in range(static.num_tokens):
        q, k, v, decay, beta = _activate(raw, bias, rate, scale, static.options.activations)
        ahead = first_row + tl.minimum(t + 1, static.num_tokens - 1)
        raw = _read(inputs.tokens, ahead, head, keys, values, static)
        slot = token_index(inputs.slots, request, t, start, slots)
        live = start.runs & is_slot(slot, slots)
        if slots.columns > 1:  # Padding leaves the state as it is.
            k = tl.where(live, k, 0.0)
            decay = tl.where(live, decay, 1.0)

        state *= _along_k(decay, static)
        correction = tl.where(live, beta * (v - _sum_keys(state * _along_k(k, static))), 0.0)
        state = tl.fma(_along_k(k, static), correction[:, None, None], state)
        if slots.keeps_each:
            draft = head_in(pool, start.layer + slot, head, static) + offsets
            tl.store(draft, state.to(pool.dtype.element_ty), exists & live)

        result = tl.where(live, _sum_keys(state * _along_k(q, static)), filler(start, slot, slots))
        to = out + ((first_row + t) * heads.num_v_heads + head) * heads.v_dim + values
        written = values < heads.v_dim
        if inputs.rows is not None:
            written &= live
        tl.store(to, result.to(out.dtype.element_ty), written)
    if not slots.keeps_each:
        home = head_in(pool, start.layer + start.destination, head, static) + offsets
        tl.store(home, state.to(pool.dtype.element_ty), exists & start.runs)


@triton.jit
def _locate(values: tl.tensor, static: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns where a tile's elements lie in their head's state, and which of them exist."""
    heads: tl.constexpr = static.heads
    starts = tl.arange(0, static.keys // static.config.run) * static.config.run
    k = starts[None, :, None] + tl.arange(0, static.config.run)[None, None, :]
    v = values[:, None, None]
    offsets = v * heads.k_dim + k if static.options.k_axis else k * heads.v_dim + v
    return offsets, (k < heads.k_dim) & (v < heads.v_dim)


@triton.jit
def _along_k(x: tl.tensor, static: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, (static.keys // static.config.run, static.config.run))[None, :, :]


@triton.jit
def _sum_keys(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] * tile.shape[2])), 1)


@triton.jit
def _read(
    tokens: Raw,
    row: tl.tensor,
    head: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    static: tl.constexpr,
) -> Raw:
    """Starts a token's loads. Nothing here waits for them."""
    heads: tl.constexpr = static.heads
    own = row * heads.num_v_heads + head
    return Raw(
        _projection(tokens.q, row, head // heads.group, keys, heads.k_dim, 0, static),
        _projection(tokens.k, row, head // heads.group, keys, heads.k_dim, 1, static),
        _projection(tokens.v, row, head, values, heads.v_dim, 2, static),
        _gate_input(tokens.a, own, keys, static),
        tl.load(tokens.b + own),
    )


@triton.jit
def _activate(
    raw: Raw, bias: tl.tensor, rate: tl.tensor, scale: tl.tensor, how: tl.constexpr
) -> Token:
    """`rule.Activations`."""
    q = raw.q.to(tl.float32)
    k = raw.k.to(tl.float32)
    v = raw.v.to(tl.float32)
    if how.l2norm:
        q *= inverse_norm(q, 0)
        k *= inverse_norm(k, 0)
    decay = decay_of(log_decay(raw.a.to(tl.float32) + bias, rate, how))
    return Token(q * scale, k, v, decay, strength(raw.b, how))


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
    return tl.load(tl.max_contiguous(rows + first + channels, 1), channels < size, 0)


@triton.jit
def _gate_input(
    array: tl.tensor, head: tl.tensor, keys: tl.tensor, static: tl.constexpr
) -> tl.tensor:
    """Loads a head of `a` or `dt_bias`, with a number for each key."""
    if static.per_head:
        x = tl.load(array + head + keys * 0)
    else:
        x = tl.load(array + head * static.heads.k_dim + keys, keys < static.heads.k_dim, 0)
    return x
