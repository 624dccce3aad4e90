"""The convolution in Mosaic GPU: one launch, which updates the pool in place.

Grid: a CTA for each piece of a request and block of channels. Threads share nothing.

Timeline: a thread keeps the taps and the last inputs of its few channels in registers, and walks
down the piece's rows, several loads at a time.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.cache.states import Start, filler, find_start, is_slot
from pallas_attn.core.integers import cdiv, ceil_div, divide, offsets_in_order
from pallas_attn.ops.conv import rule
from pallas_attn.ops.conv.call import ConvConfig, ConvOperands, ConvOptions
from pallas_attn.ops.conv.mosaic_taps import load_taps
from pallas_attn.parts.mosaic import launch
from pallas_attn.parts.mosaic.approximate import quotient
from pallas_attn.parts.mosaic.registers import ACROSS_LANES, iota, vector_layout
from pallas_attn.parts.mosaic.rows import gather_rows
from pallas_attn.parts.mosaic.versions import store_small

_MOST_OFFSETS = 256  # That a warp reads at once.

_History = list[jax.Array]  # The last inputs in float32, oldest first.


def convolve(
    static: tuple[ConvOptions, ConvConfig], operands: ConvOperands, pool: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[N, C]` and the pool."""
    options, config = static
    blocks = operands.x.shape[1] // config.block_c

    def causal_conv(inputs: ConvOperands, outputs: tuple[Any, Any], _: None) -> None:
        number, block = divide(lax.axis_index("cta"), blocks)
        channels = pl.ds(block * config.block_c, config.block_c)
        layout = vector_layout(config.block_c)
        taps = load_taps(inputs.weight.at[channels], layout, interpret=options.target.interpret)
        bias = None if inputs.bias is None else _load(inputs.bias.at[channels])
        piece = _find_piece(options, config, inputs, number)
        _ConvCta(options, config, inputs, *outputs, channels, taps, bias, piece).run()

    return launch.launch_in_place(
        causal_conv,
        operands,
        (jax.ShapeDtypeStruct(operands.x.shape, operands.x.dtype), pool),
        grid={"cta": config.num_pieces(options, operands) * blocks},
        target=options.target,
    )


class _Piece(NamedTuple):
    request: jax.Array  # B for the spare rows.
    number: Any  # Among its request's pieces.
    start: jax.Array  # Its request's rows.
    stop: jax.Array
    in_order: Any  # If not, all rows are spare.


def _find_piece(
    options: ConvOptions, config: ConvConfig, inputs: ConvOperands, number: jax.Array
) -> _Piece:
    if (tokens := options.num_tokens) is not None:
        request, number = divide(number, ceil_div(tokens, config.piece_rows))
        return _Piece(request, number, request * tokens, (request + 1) * tokens, jnp.bool_(True))

    size = inputs.num_requests
    num_rows = inputs.x.shape[0]
    step = min(ceil_div(size + 1, 32) * 32, _MOST_OFFSETS)

    def first_piece(request: jax.Array, start: jax.Array) -> jax.Array:
        return lax.div(start, config.piece_rows) + request

    def offsets_at(index: jax.Array) -> jax.Array:
        index = jnp.minimum(index, size)
        return gather_rows(inputs.offsets, index, ACROSS_LANES, interpret=options.target.interpret)

    def read_more(i: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index = iota((step,), 0, ACROSS_LANES) + i * step
        starts = offsets_at(index)
        begun = (index <= size) & (first_piece(index, starts) <= number)
        in_order = offsets_in_order(starts, offsets_at(index + 1), index, num_rows)
        return so_far[0] + begun.astype(jnp.int32).sum(), so_far[1] & in_order

    none = jnp.int32(0), jnp.bool_(True)
    begun, in_order = lax.fori_loop(0, ceil_div(size + 1, step), read_more, none)
    request = jnp.where(in_order, begun - 1, size)
    start = jnp.where(in_order, inputs.offsets[request], 0)
    stop = jnp.where(request < size, inputs.offsets[jnp.minimum(request + 1, size)], num_rows)
    number -= jnp.where(in_order, first_piece(request, start), 0)
    return _Piece(request, number, start, stop, in_order)


def _load(ref: Any) -> jax.Array:
    return plgpu.load(ref, layout=vector_layout(ref.shape[0]), optimized=False)


@dataclasses.dataclass(frozen=True)
class _ConvCta:
    options: ConvOptions
    config: ConvConfig
    inputs: ConvOperands
    out_gmem: Any
    pool_gmem: Any
    channels: Any
    taps: list[jax.Array]
    bias: jax.Array | None
    piece: _Piece

    def run(self) -> None:
        slots = self.inputs.slots
        is_request = self.piece.request < self.inputs.num_requests
        request = jnp.where(is_request, self.piece.request, 0)
        start = find_start(slots, self.pool_gmem, request)

        def skip() -> None:
            spare = jnp.where(self.piece.in_order, 0.0, jnp.nan)

            @pl.loop(self._first_row, self._last_row + 1)
            def _(row: jax.Array) -> None:
                index = slots.of_token(request, row - self.piece.start)
                self._fill(
                    row, jnp.where(is_request, filler(start, index, slots, self.pool_gmem), spare)
                )

        advance = self._advance_drafts if slots.has_columns else self._advance
        lax.cond(start.runs & is_request, functools.partial(advance, start), skip)

    @property
    def _first_row(self) -> jax.Array:
        return self.piece.start + self.piece.number * self.config.piece_rows

    @property
    def _last_row(self) -> jax.Array:
        return jnp.minimum(self._first_row + self.config.piece_rows, self.piece.stop) - 1

    @property
    def _kept(self) -> int:
        return len(self.taps) - 1

    def _advance(self, start: Start) -> None:
        first, last = self._first_row, self._last_row
        unroll = self.config.unroll
        opens = self.piece.number == 0

        def add_rows(i: jax.Array, history: _History) -> _History:
            rows = [first + i * unroll + j for j in range(unroll)]
            for row, x in zip(
                rows, [self._row(jnp.minimum(row, last)) for row in rows], strict=True
            ):
                inputs = [*history, x.astype(jnp.float32)]
                pl.when(row <= last)(functools.partial(self._put, row, inputs))
                history = inputs[1:]
            return history

        def earlier_rows() -> _History:
            return [self._row(first + i).astype(jnp.float32) for i in range(-self._kept, 0)]

        @pl.when(opens | (first <= last))
        def _() -> None:
            history = lax.cond(opens, lambda: self._read(start), earlier_rows)
            pl.when(opens)(lambda: self._write(start, start.destination, self._at_end(history)))
            lax.fori_loop(0, cdiv(last + 1 - first, unroll), add_rows, history)

    def _at_end(self, history: _History) -> _History:
        """Shifts in those of the request's last rows that exist."""
        for back in range(min(self._kept, self.options.num_tokens or self._kept), 0, -1):
            row = self.piece.stop - back
            shifted = [*history[1:], self._row(jnp.maximum(row, 0)).astype(jnp.float32)]
            history = jax.tree.map(
                functools.partial(jnp.where, row >= self.piece.start), shifted, history
            )
        return history

    def _advance_drafts(self, start: Start) -> None:
        slots = self.inputs.slots

        def add_row(row: jax.Array, history: _History) -> _History:
            inputs = [*history, self._row(row).astype(jnp.float32)]
            slot = slots.of_token(self.piece.request, row - self.piece.start)

            def live() -> _History:
                self._put(row, inputs)
                if slots.keeps_each:
                    self._write(start, slot, inputs[1:])
                return inputs[1:]

            def padding() -> _History:
                self._fill(row, jnp.float32(0))
                return history

            return lax.cond(is_slot(slot, slots, self.pool_gmem), live, padding)

        history = lax.fori_loop(self.piece.start, self.piece.stop, add_row, self._read(start))
        if not slots.keeps_each:
            self._write(start, start.destination, history)

    def _row(self, row: jax.Array) -> jax.Array:
        return _load(self.inputs.x.at[row, self.channels])

    def _in_pool(self, start: Start, slot: jax.Array) -> list[Any]:
        return [self.pool_gmem.at[*start.layer, slot, i, self.channels] for i in range(self._kept)]

    def _read(self, start: Start) -> _History:
        stored = [_load(ref).astype(jnp.float32) for ref in self._in_pool(start, start.slot)]
        if self.inputs.slots.fresh is None:
            return stored
        return [jnp.where(~start.fresh, x, 0.0) for x in stored]

    def _write(self, start: Start, slot: jax.Array, history: _History) -> None:
        for ref, x in zip(self._in_pool(start, slot), history, strict=True):
            store_small(ref, x.astype(ref.dtype))

    def _put(self, row: jax.Array, inputs: list[jax.Array]) -> None:
        layout = vector_layout(self.config.block_c)
        divide = functools.partial(quotient, layout=layout, interpret=self.options.target.interpret)
        bias = None if self.bias is None else self.bias.astype(jnp.float32)
        self._store(
            row, rule.output(inputs, self.taps, bias, silu=self.options.silu, divide=divide)
        )

    def _fill(self, row: jax.Array, value: jax.Array) -> None:
        size = self.config.block_c
        self._store(row, plgpu.layout_cast(jnp.full(size, value), vector_layout(size)))

    def _store(self, row: jax.Array, y: jax.Array) -> None:
        store_small(self.out_gmem.at[row, self.channels], y.astype(self.out_gmem.dtype))
