"""The convolution in Triton: one launch, which updates the pool in place.

Grid: a CTA for each piece of a request and block of channels.

Timeline: the taps and the last inputs stay in registers while the CTA walks down the piece's rows.
"""

# Triton has no lists, so tuples grow here.
# mypy: disable-error-code="assignment"

import dataclasses
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl

from pallas_attn.core.integers import ceil_div, padded
from pallas_attn.ops.conv.call import ConvConfig, ConvOperands, ConvOptions
from pallas_attn.parts.triton.arithmetic import logistic, nan_where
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
class _ConvKernel:
    options: ConvOptions
    config: ConvConfig
    slots: SlotsSpec
    num_requests: int
    num_rows: int
    channels: int
    width: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels, self.config.block_c)

    @property
    def offsets_at_once(self) -> int:
        return min(padded(self.num_requests + 1), 1024)


class _Block(NamedTuple):
    """A CTA's channels of row 0 of each array, and which of them exist."""

    x: Any
    out: Any
    pool: Any
    exists: Any


def convolve(
    static: tuple[ConvOptions, ConvConfig], operands: ConvOperands, pool: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[N, C]` and the pool."""
    options, config = static
    x = operands.x
    slots = describe_slots(operands.slots, pool)
    kernel = _ConvKernel(
        options, config, slots, operands.num_requests, len(x), *operands.weight.shape
    )
    num_ctas = config.num_pieces(options, operands) * kernel.blocks
    launch = Launch(causal_conv, kernel, num_ctas, options.target)
    return launch(operands, (jax.ShapeDtypeStruct(x.shape, x.dtype), pool))


@triton.jit
def causal_conv(inputs: ConvOperands, outputs: tl.tuple, static: tl.constexpr) -> None:
    """The kernel."""
    out, pool = outputs
    config: tl.constexpr = static.config
    slots: tl.constexpr = static.slots
    kept: tl.constexpr = static.width - 1
    channels = tl.program_id(0) % static.blocks * config.block_c + tl.arange(0, config.block_c)
    block = _Block(inputs.x + channels, out + channels, pool + channels, channels < static.channels)
    taps = ()
    for i in tl.static_range(static.width):
        taps += (tl.load(inputs.weight + channels * static.width + i, block.exists).to(tl.float32),)
    bias = 0.0
    if inputs.bias is not None:
        bias = tl.load(inputs.bias + channels, block.exists).to(tl.float32)

    request, number, begin, end, in_order = _find_piece(inputs.offsets, static)
    is_request = request < static.num_requests
    request = tl.where(is_request, request, 0)
    start = find_start(inputs.slots, request, slots)
    first = begin + number * config.piece_rows
    stop = tl.minimum(first + config.piece_rows, end)
    runs = start.runs & is_request
    opens = runs & (number == 0)

    history = ()
    for i in tl.static_range(kept):
        stored = _in_pool(block, start.layer + start.slot, i, static)
        old = tl.load(stored, block.exists & opens & ~start.fresh, 0).to(tl.float32)
        earlier = _row(block, first - kept + i, (number > 0) & (first < stop), static)
        history += (tl.where(opens, old, earlier),)
    tl.debug_barrier()  # A thread may store other channels than it has read.
    if slots.columns == 1:
        last = history
        for i in tl.static_range(kept):
            exists = opens & (end - kept + i >= begin)
            last = _shift(last, _row(block, end - kept + i, exists, static), exists)
        _write(block, start.layer + start.destination, last, opens, static)

    for row in range(first, stop, config.unroll):
        rows = ()
        for i in tl.static_range(config.unroll):
            rows += (_row(block, row + i, row + i < stop, static),)
        for i in tl.static_range(config.unroll):
            slot = token_index(
                inputs.slots, request, tl.minimum(row + i, stop - 1) - begin, start, slots
            )
            live = runs & is_slot(slot, slots)
            y = _output(history, rows[i], taps, bias, static.options.silu)
            otherwise = tl.where(
                is_request, filler(start, slot, slots), nan_where(in_order == 0, 0.0)
            )
            y = tl.where(live, y, otherwise).to(out.dtype.element_ty)
            tl.store(
                block.out + tl.cast(row + i, tl.int64) * static.channels,
                y,
                block.exists & (row + i < stop),
            )
            live &= row + i < stop
            history = _shift(history, rows[i], live if slots.columns > 1 else True)
            if slots.keeps_each:
                _write(block, start.layer + slot, history, live, static)
    if slots.columns > 1 and not slots.keeps_each:
        _write(block, start.layer + start.destination, history, runs, static)


@triton.jit
def _find_piece(offsets: tl.tensor, static: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns its request, its number there, that request's rows, and if offsets are in order."""
    number = tl.program_id(0) // static.blocks
    rows: tl.constexpr = static.config.piece_rows
    size: tl.constexpr = static.num_requests
    if offsets is None:
        tokens: tl.constexpr = static.options.num_tokens
        request = number // tl.cdiv(tokens, rows)
        number %= tl.cdiv(tokens, rows)
        begin = request * tokens
        end = begin + tokens
        in_order = number >= 0
    else:
        begun = 0
        faults = 0
        for first in range(0, size + 1, static.offsets_at_once):
            index = first + tl.arange(0, static.offsets_at_once)
            starts = tl.load(offsets + tl.minimum(index, size))
            stops = tl.load(offsets + tl.minimum(index + 1, size))
            begun += tl.sum(((index <= size) & (starts // rows + index <= number)).to(tl.int32))
            wrong = (stops < starts) | (stops > static.num_rows) | ((index == 0) & (starts != 0))
            faults += tl.sum(wrong.to(tl.int32))
        in_order = faults == 0
        request = tl.where(in_order, begun - 1, size)
        begin = tl.load(offsets + request, in_order, 0)
        end = tl.load(offsets + request + 1, request < size, static.num_rows)
        number -= tl.where(in_order, begin // rows + request, 0)
    return request, number, begin, end, in_order


@triton.jit
def _row(block: _Block, row: tl.tensor, exists: tl.tensor, static: tl.constexpr) -> tl.tensor:
    return tl.load(block.x + tl.cast(row, tl.int64) * static.channels, block.exists & exists, 0).to(
        tl.float32
    )


@triton.jit
def _in_pool(block: _Block, slot: tl.tensor, i: tl.constexpr, static: tl.constexpr) -> tl.tensor:
    return block.pool + (slot * (static.width - 1) + i) * static.channels


@triton.jit
def _write(
    block: _Block, slot: tl.tensor, history: tl.tuple, happens: tl.tensor, static: tl.constexpr
) -> None:
    for i in tl.static_range(len(history)):
        to = _in_pool(block, slot, i, static)
        tl.store(to, history[i].to(to.dtype.element_ty), block.exists & happens)


@triton.jit
def _shift(history: tl.tuple, x: tl.tensor, happens: tl.tensor) -> tl.tuple:
    shifted = ()
    for i in tl.static_range(1, len(history)):
        shifted += (tl.where(happens, history[i], history[i - 1]),)
    shifted += (tl.where(happens, x, history[len(history) - 1]),)
    return shifted


@triton.jit
def _output(
    history: tl.tuple, x: tl.tensor, taps: tl.tuple, bias: tl.tensor, silu: tl.constexpr
) -> tl.tensor:
    """`rule.output`."""
    total = x * taps[len(history)] + bias
    for i in tl.static_range(len(history)):
        total = tl.fma(history[i], taps[i], total)
    return total * logistic(total) if silu else total
