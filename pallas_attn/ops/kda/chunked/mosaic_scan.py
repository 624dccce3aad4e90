"""The Mosaic kernel that takes each request's state through its chunks, and writes the output.

Grid: a CTA for each lane of requests, value head, and 64 or 128 value channels.

Roles: the producer copies each chunk's summary and values into a ring. A consumer keeps the state
of 64 value channels in a float32 accumulator, as `[V, K]`. So V is the M of every product, and the
left operand always comes from registers. Of a step's five products, three wait for each other.

Barriers: the ring's. After a short chunk's spare rows are cleared, the consumers meet at `cleared`.

Budget: a consumer takes up to 200 registers. A stage is 56 to 80 KiB with K of 128.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.core.integers import cdiv, divide
from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.ops.kda.chunked.mosaic_config import MosaicChunkedConfig
from pallas_attn.ops.kda.chunked.mosaic_rows import ChunkRows, as_matrices, head_columns
from pallas_attn.ops.kda.chunked.plan import CHUNK, RequestTable
from pallas_attn.ops.kda.chunked.summary import SPAN, Summaries
from pallas_attn.parts.mosaic import launch
from pallas_attn.parts.mosaic.config import Registers
from pallas_attn.parts.mosaic.exchange import meet
from pallas_attn.parts.mosaic.matmul import accumulate, matmul, read_early
from pallas_attn.parts.mosaic.registers import WGMMA, WIDE, load_per_column, spread, zeros
from pallas_attn.parts.mosaic.ring import Ring, swizzled
from pallas_attn.parts.mosaic.transposed import (
    load_tile_transposed,
    load_transposed,
    store_tile_transposed,
    store_transposed,
)
from pallas_attn.parts.mosaic.versions import RefUnion, store_small

_TILE = (CHUNK, SPAN)
_REGISTERS = Registers(consumer=232, producer=40)

_State = list[jax.Array]  # For each span of K, `[64 value channels, 64]`.


class _ScanBuffers(NamedTuple):
    ring: Ring  # A stage has a summary's tiles in their order, and then each consumer's values.
    factors: Any
    out: Any
    cleared: Any


def scan(
    options: KdaOptions,
    config: MosaicChunkedConfig,
    operands: KdaOperands,
    requests: RequestTable,
    summaries: Summaries,
    outputs: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the pool."""
    heads = options.heads
    parts = heads.v_dim // (config.num_consumers * SPAN)

    def kda_scan(inputs: Any, outputs: Any, buffers: _ScanBuffers) -> None:
        rest, part = divide(lax.axis_index("cta"), parts)
        lane, head = divide(rest, heads.num_v_heads)
        tiles_smem = landing_smem = buffers.ring.tiles_smem
        if not options.target.interpret:
            tiles_smem, landing_smem = tiles_smem
        buffers = buffers._replace(ring=buffers.ring._replace(tiles_smem=tiles_smem))
        place = lane, head, part * config.num_consumers
        cta = _ScanCta(options, config, buffers, landing_smem, *place, *inputs, *outputs)
        launch.run_roles(cta, _REGISTERS)

    return launch.launch_in_place(
        kda_scan,
        (operands._replace(tokens=as_matrices(operands.tokens)), requests, summaries),
        outputs,
        scratch=_declare(config, operands.tokens.v.dtype, options.target.interpret),
        grid={"cta": config.num_lanes * heads.num_v_heads * parts},
        num_roles=config.num_consumers + 1,
        target=options.target,
    )


def _declare(config: MosaicChunkedConfig, dtype: Any, interpret: bool) -> _ScanBuffers:
    """Copies land in a view that is not tiled, as `parts/mosaic/contiguous.py` explains."""
    form = config.form
    consumers = config.num_consumers
    shape = (config.num_stages, form.k_out + form.spans + consumers, *_TILE)
    tiles = swizzled(shape, dtype)
    copies = 2 + consumers + (2 * form.spans if form.raw else 0)
    ring = Ring.declare(tiles, arrivals=copies, consumers=consumers)
    if not interpret:
        view = plgpu.SMEM(shape, dtype, transforms=(plgpu.SwizzleTransform(128),))  # type: ignore[abstract]
        ring = ring._replace(tiles_smem=RefUnion(tiles, view))
    return _ScanBuffers(
        ring,
        factors=plgpu.SMEM((config.num_stages, form.num_factors), jnp.float32),
        out=swizzled((consumers, *_TILE), dtype),
        cleared=plgpu.Barrier(num_arrivals=consumers),
    )


@dataclasses.dataclass(frozen=True)
class _ScanCta:
    options: KdaOptions
    config: MosaicChunkedConfig
    buffers: _ScanBuffers
    landing_smem: Any
    lane: jax.Array
    head: jax.Array
    first_slice: jax.Array  # Of the head's value channels, in units of 64.
    inputs: KdaOperands
    requests: RequestTable
    summaries_gmem: Summaries
    out_gmem: Any
    pool_gmem: Any

    def _each_request(self, serve: Callable[[jax.Array, jax.Array, jax.Array], None]) -> jax.Array:
        """Calls `serve(request, first step, chunks)` for this lane's. Returns the steps in all."""
        lanes = self.config.num_lanes

        def visit(i: jax.Array, step: jax.Array) -> jax.Array:
            request = self.lane + i * lanes
            active = self.requests.destination[request] >= 0
            count = cdiv(self.requests.length[request], CHUNK)
            pl.when(active)(lambda: serve(request, step, count))
            return step + jnp.where(active, count, 0)

        num_requests = self.requests.length.shape[0] - 1
        return lax.fori_loop(0, cdiv(num_requests - self.lane, lanes), visit, jnp.int32(0))

    def producer(self) -> None:
        """Loads every chunk of this CTA's requests."""

        def serve(request: jax.Array, step: jax.Array, count: jax.Array) -> None:
            first_row = self.requests.first_row[request]
            first_chunk = self.requests.first_chunk[request]
            origin = self.requests.origin[()]

            @pl.loop(0, count)
            def _(i: jax.Array) -> None:
                self._load(step + i, first_chunk + i, first_row + i * CHUNK, origin)

        self.buffers.ring.close(self._each_request(serve))

    def _load(self, step: jax.Array, chunk: jax.Array, row: jax.Array, origin: jax.Array) -> None:
        form = self.config.form
        ring = self.buffers.ring
        _, filled = ring.reserve(step)
        stage_smem = self.landing_smem.at[ring.stage(step)]

        def copy_span(columns_gmem: Any, span: Any, tile: int) -> None:
            source = columns_gmem.at[pl.ds(row, CHUNK), pl.ds(span * SPAN, SPAN)]
            plgpu.copy_gmem_to_smem(source, stage_smem.at[tile], filled)

        tiles_gmem, factors_gmem = self.summaries_gmem
        stored = tiles_gmem.at[self.head, :, pl.ds(row - origin, CHUNK)]
        plgpu.copy_gmem_to_smem(stored, stage_smem.at[pl.ds(0, form.num_tiles)], filled)
        factors_smem = self.buffers.factors.at[ring.stage(step)]
        plgpu.copy_gmem_to_smem(factors_gmem.at[chunk, self.head], factors_smem, filled)
        q_gmem, k_gmem, v_gmem = head_columns(self.options, self.inputs.tokens, self.head)
        for i in range(form.spans if form.raw else 0):
            copy_span(q_gmem, i, form.q_in + i)
            copy_span(k_gmem, i, form.k_in + i)
        for i in range(self.config.num_consumers):
            copy_span(v_gmem, self.first_slice + i, self._first_values + i)

    @property
    def _first_values(self) -> int:
        return self.config.form.k_out + self.config.form.spans

    @property
    def _interpret(self) -> bool:
        return self.options.target.interpret

    @property
    def _own_slice(self) -> jax.Array:
        return self.first_slice + lax.axis_index(launch.ROLE)

    def consumer(self) -> None:
        """Advances 64 value channels of each request's state."""
        traced_scale = self.inputs.parameters.scale
        scale = self.options.activations.whole_scale(
            None if traced_scale is None else traced_scale[()]
        )

        def serve(request: jax.Array, step: jax.Array, count: jax.Array) -> None:
            first_row = self.requests.first_row[request]
            length = self.requests.length[request]

            def advance(i: jax.Array, state: _State) -> _State:
                done = i * CHUNK
                rows = ChunkRows(
                    first_row + done, jnp.minimum(length - done, CHUNK), self._interpret
                )
                return self._advance(step + i, rows, state, scale)

            state = lax.fori_loop(0, count, advance, self._load_state(request))
            self._store_state(request, state)

        self._each_request(serve)

    def _spans_in(self, slot: jax.Array) -> list[Any]:
        layer = (ref[()] for ref in self.requests.layer)
        head = self.pool_gmem.at[*layer, slot, self.head]
        values = pl.ds(self._own_slice * SPAN, SPAN)
        spans = [pl.ds(i * SPAN, SPAN) for i in range(self.config.form.spans)]
        return [
            head.at[values, keys] if self.options.k_axis else head.at[keys, values]
            for keys in spans
        ]

    def _load_state(self, request: jax.Array) -> _State:
        source = self.requests.source[request]

        def load(ref: Any) -> jax.Array:
            if self.options.k_axis:
                return plgpu.load(ref, layout=WGMMA, optimized=False)
            return load_transposed(ref)

        return lax.cond(
            source >= 0,
            lambda: [load(ref).astype(jnp.float32) for ref in self._spans_in(source)],
            lambda: [zeros(_TILE, WGMMA)] * self.config.form.spans,
        )

    def _store_state(self, request: jax.Array, state: _State) -> None:
        for ref, span in zip(
            self._spans_in(self.requests.destination[request]), state, strict=True
        ):
            if self.options.k_axis:
                store_small(ref, span.astype(ref.dtype))
            else:
                store_transposed(ref, span.astype(ref.dtype))

    def _advance(self, step: jax.Array, rows: ChunkRows, state: _State, scale: Any) -> _State:
        """Takes the state through one chunk. Every array here is `[value channels, ...]`."""
        form = self.config.form
        ring = self.buffers.ring
        dtype = self.out_gmem.dtype
        narrow = [span.astype(dtype) for span in state]
        tiles = ring.take(step)
        factors = _Factors(self.buffers.factors.at[ring.stage(step)], form.factored)
        pl.when(rows.length < CHUNK)(lambda: self._clear_spare_rows(tiles, rows))

        def turned(tile: int) -> Any:
            return tiles.at[tile].transpose((1, 0))

        def read_state(known_ref: Any, recalled_ref: Any) -> tuple[jax.Array, jax.Array]:
            for acc_ref, first in ((known_ref, form.k_in), (recalled_ref, form.q_in)):
                for i, span in enumerate(narrow):
                    plgpu.wgmma(acc_ref, span, turned(first + i))
            values_smem = tiles.at[self._first_values + lax.axis_index(launch.ROLE)]
            values = load_tile_transposed(values_smem, interpret=self._interpret).astype(
                jnp.float32
            )
            known = read_early(known_ref, still_running=form.spans)
            residual = values - factors.k_in(known)
            corrections = matmul(residual.astype(dtype), turned(form.inverse))
            return corrections, recalled_ref[...]

        acc = plgpu.ACC(_TILE, jnp.float32)
        corrections, recalled = pl.run_scoped(read_state, acc, acc)
        written = factors.k_out(corrections).astype(dtype)

        def update(state_refs: list[Any]) -> None:
            def with_output(out_ref: Any) -> None:
                plgpu.wgmma(out_ref, corrections.astype(dtype), turned(form.scores))
                for i, state_ref in enumerate(state_refs):
                    plgpu.wgmma(state_ref, written, tiles.at[form.k_out + i])
                out = read_early(out_ref, still_running=form.spans)
                self._write(rows, ((out + factors.q_in(recalled)) * scale).astype(dtype))

            pl.run_scoped(with_output, acc)

        state, _ = accumulate(update, factors.decay(state), None, interpret=self._interpret)
        ring.free(step)
        return state

    def _clear_spare_rows(self, tiles: Any, rows: ChunkRows) -> None:
        """They hold another request's numbers, or anything at all."""
        consumers = self.config.num_consumers
        role = lax.axis_index(launch.ROLE)

        @pl.loop(0, cdiv(tiles.shape[0] - role, consumers))
        def _(i: jax.Array) -> None:
            ref = tiles.at[role + i * consumers]
            tile = plgpu.load(ref, layout=WGMMA)
            ref[...] = jnp.where(spread(WGMMA, rows.live(WGMMA), tile), tile, 0)

        plgpu.commit_smem()
        plgpu.barrier_arrive(self.buffers.cleared)
        plgpu.barrier_wait(self.buffers.cleared)

    def _write(self, rows: ChunkRows, out: jax.Array) -> None:
        out_smem = self.buffers.out.at[lax.axis_index(launch.ROLE)]
        meet(interpret=self._interpret)
        store_tile_transposed(out_smem, out, interpret=self._interpret)
        meet(interpret=self._interpret)
        first = self.head * self.options.heads.v_dim + self._own_slice * SPAN
        rows.store(self.out_gmem.at[:, pl.ds(first, SPAN)], plgpu.load(out_smem, layout=WIDE), WIDE)


@dataclasses.dataclass(frozen=True)
class _Factors:
    """Applies a chunk's factors to the columns of a product. Only a factored summary has all."""

    smem: Any
    factored: bool

    def _apply(self, number: int, x: jax.Array) -> jax.Array:
        return x * load_per_column(WGMMA, self.smem.at[pl.ds(number * CHUNK, CHUNK)], x)

    def q_in(self, x: jax.Array) -> jax.Array:
        return self._apply(0, x) if self.factored else x

    def k_in(self, x: jax.Array) -> jax.Array:
        return self._apply(1, x) if self.factored else x

    def k_out(self, x: jax.Array) -> jax.Array:
        return self._apply(2, x) if self.factored else x

    def decay(self, state: _State) -> _State:
        if self.factored:
            whole = self.smem[4 * CHUNK - 1]
            return [span * whole for span in state]
        return [self._apply(i, span) for i, span in enumerate(state)]
