"""Paged and sparse decode in Mosaic GPU: an attention kernel, and a merge kernel if it may split.

Both are dependent launches.

Grid: (worker, KV head, block of query rows). The CTAs are persistent, one on each SM.

Timeline: a CTA's warpgroups all walk their worker's splits and tiles in the same order.

    producer    look up pages, copy K0 V0 K1 V1, then K2 V2 ... as stages fall free
    converter        FP8 or vectorized: K0 V0, K1 V1 ...
    consumer    load Q    S0  softmax  P0 V0    S1  softmax  P1 V1  ...  store, load the next Q

They meet only at rings, whose writer signals `filled` and awaits `freed`. So the producer runs
ahead across requests. In sparse decode each row is a request as long as its selection, and the
producer gathers and converts the tiles itself. With 64 rows of 512 values, a follower takes half of
the consumer's output: see `parts.mosaic.wide`.

Shared memory, of 227 KiB: two stages each of K and V take 64 KiB, or 128 for 16-bit heads of 256.
A converter adds 64 KiB of tiles, or up to 128 with overlap. Q takes up to 32. A latent of 576 takes
136 to 144 for two stages and up to 72 for Q, and a head of 512 takes 128 for one stage. A CTA that
needs under 114 is padded to that, so that no second one joins it.

Registers, of 512: 256 each for the consumer and producer, or with a converter 256, 80 and 168. See
`mosaic_config` for a wide CTA's.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.attention import masks
from pallas_attn.attention.call import Operands, Options, Results, operand_dtype
from pallas_attn.attention.softmax import State
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core.integers import cdiv, ceil_div
from pallas_attn.ops.decode import splitting
from pallas_attn.ops.decode.mosaic_config import MosaicDecodeConfig, next_starts_early
from pallas_attn.ops.decode.mosaic_merge import merge_partials
from pallas_attn.ops.decode.mosaic_plan import tabulate
from pallas_attn.ops.decode.schedule import DecodeSchedule, DecodeSplit, StreamK, Tables
from pallas_attn.parts.mosaic import epilogue, loops, pages, registers, selected, swap_ab, wide
from pallas_attn.parts.mosaic.consumer import Consumer, SoFar
from pallas_attn.parts.mosaic.converter import convert
from pallas_attn.parts.mosaic.launch import (
    await_previous_kernel,
    declare_padding,
    launch,
    let_next_kernel_start,
    run_roles,
)
from pallas_attn.parts.mosaic.mask import Mask, RangeMask, SelectionMask
from pallas_attn.parts.mosaic.packed import Packed
from pallas_attn.parts.mosaic.pages import PageSource
from pallas_attn.parts.mosaic.ring import swizzled
from pallas_attn.parts.mosaic.rows import prefetch_all, prefetch_rows, read_in_each_warp
from pallas_attn.parts.mosaic.selected import SelectedSource
from pallas_attn.parts.mosaic.source import TileSource
from pallas_attn.parts.mosaic.stream import Slab, Stream, StreamBuffers, Tile, cut_into_slabs

Carry = TypeVar("Carry")

_MOST_PREFETCHED_ENTRIES = 2**14  # A batch with a larger table is seldom bound by latency.


def decode(
    static: tuple[Options, MosaicDecodeConfig, DecodeSchedule], operands: Operands, tables: Tables
) -> tuple[jax.Array, Any]:
    """Returns the output, and the log-sum-exp or None."""
    options, config, schedule = static
    if isinstance(schedule, StreamK) and tables.group_rooms is None:
        tables = tabulate((schedule, options.target), tables.kv_lens)
    results = _attend(options, config, schedule, operands, tables)
    if results.partials is None:
        return results.out, results.lse
    return merge_partials(
        options,
        schedule,
        tables,
        results,
        operands.sinks,
        num_q_heads=operands.q.shape[2],
        next_starts_early=next_starts_early(options, operands),
    )


def _attend(
    options: Options,
    config: MosaicDecodeConfig,
    schedule: DecodeSchedule,
    operands: Operands,
    tables: Tables,
) -> Results:
    spec = options.spec
    size, q_len, num_q_heads, head_dim = operands.q.shape
    rows = q_len * num_q_heads
    row_blocks = ceil_div(rows // spec.num_kv_heads, config.block_q)
    q_tile = swizzled((config.block_q, head_dim), operand_dtype(spec, operands.q.dtype))
    slabs = cut_into_slabs(spec, wide=config.wide)
    buffers = _declare_stream(spec, config, operands, slabs)
    swaps = swap_ab.declare(q_tile, config.block_kv, spec.value_dim) if config.swap_ab else None
    mail = wide.Mail.declare(config.block_kv, q_tile.dtype) if config.wide else None
    shares = config.registers(converts=buffers.converted is not None)

    def paged_decode(inputs: tuple[Operands, Tables], results: Results, scratch: Any) -> None:
        refs, tables = inputs
        _start(refs, tables, interpret=options.target.interpret)
        if config.merge_starts_early(row_blocks):  # Only now, since the merge reads the lengths.
            let_next_kernel_start(interpret=options.target.interpret)
        q_smem, swaps, mail, buffers, _ = scratch
        cta = _DecodeCta(
            options=options,
            config=config,
            schedule=schedule,
            num_q_heads=num_q_heads,
            refs=refs,
            tables=tables,
            results=results,
            source=_open_source(options, config, refs, Stream(slabs, buffers)),
            q_smem=q_smem,
            swaps=swaps,
            mail=mail,
        )
        run_roles(cta, shares)

    q = operands.q.reshape(size, rows, head_dim)
    grid = {"worker": schedule.num_workers, "head": spec.num_kv_heads, "rows": row_blocks}
    scratch = q_tile, swaps, mail, buffers
    is_one_wave = math.prod(grid.values()) <= options.target.num_sms
    padding = declare_padding(scratch) if is_one_wave else None
    return launch(
        paged_decode,
        (operands._replace(q=q, cache=pages.as_copied(spec, operands.cache)), tables),
        outputs=_declare_results(options, config, schedule, q),
        scratch=(*scratch, padding),
        grid=grid,
        num_roles=len(shares.by_role),
        target=options.target,
    )


def _start(refs: Operands, tables: Tables, *, interpret: bool) -> None:
    """Awaits the kernel before. Meanwhile, what leads to the first tile is called into L2."""
    is_first = sum(map(lax.axis_index, ("worker", "head", "rows"))) == 0
    for ref in (tables.kv_lens, refs.page_table):
        if ref is not None and ref.size <= _MOST_PREFETCHED_ENTRIES:
            pl.when(is_first)(functools.partial(prefetch_all, ref, interpret=interpret))
    await_previous_kernel(interpret=interpret)


def _declare_results(
    options: Options, config: MosaicDecodeConfig, schedule: DecodeSchedule, q: jax.Array
) -> Results:
    if schedule.split_bound == 1:
        return Results.declare(options, q, None)
    results: Any = Results.declare(options, q, (schedule.num_partials, q.shape[1]))
    # In float32, a wide CTA's partial result is larger than a tile. float16 has three bits more
    # than a bfloat16 output needs, and gains 11% on 16 requests of 4096 keys with 128 heads.
    if config.wide and options.spec.is_latent and q.dtype == jnp.bfloat16:
        partials = results.partials._replace(acc=Packed.declare(results.partials.acc))
        return results._replace(partials=partials)
    return results


def _declare_stream(
    spec: CacheSpec, config: MosaicDecodeConfig, operands: Operands, slabs: tuple[Slab, ...]
) -> StreamBuffers:
    tiles = spec, operands.cache, slabs, config.block_kv
    if operands.selection:
        dtype = operand_dtype(spec, operands.q.dtype)
        return selected.declare(*tiles, dtype, num_stages=config.num_stages)
    return pages.declare(
        *tiles, num_stages=config.num_stages, converted_stages=config.converted_stages
    )


def _open_source(
    options: Options, config: MosaicDecodeConfig, refs: Operands, stream: Stream
) -> TileSource:
    interpret = options.target.interpret
    layer = tuple(ref[()] for ref in refs.layer)
    head = options.spec, refs.cache, refs.page_table, layer, lax.axis_index("head"), stream
    if refs.selection:
        return SelectedSource(*head, selection_gmem=refs.selection, interpret=interpret)
    if config.prefetch and not interpret:  # Every block of rows reads the same tiles.
        return PageSource(*head, prefetches=lax.axis_index("rows") == 0)
    return PageSource(*head)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DecodeCta:
    """One CTA of the attention kernel, with a method for each warpgroup."""

    options: Options
    config: MosaicDecodeConfig
    schedule: DecodeSchedule
    num_q_heads: int
    refs: Operands
    tables: Tables
    results: Results
    source: TileSource
    q_smem: Any
    swaps: swap_ab.SwapBuffers | None
    mail: Any  # A wide CTA's, or None.

    def producer(self) -> None:
        def load(split: DecodeSplit, step: jax.Array) -> None:
            if self.config.wide:
                pl.when(step > 0)(lambda: self._prefetch_queries(split))
            start = functools.partial(cast(PageSource, self.source).load, split.request)
            self._for_each_tile(split, step, lambda tile, _: start(tile), None)

        def gather(split: DecodeSplit, step: jax.Array) -> None:
            source = cast(SelectedSource, self.source)
            found = source.look_up(split.request, self._tile(split, step, 0))
            self._for_each_tile(split, step, functools.partial(source.gather, split.request), found)

        self.source.close(self._for_each_split(gather if self.refs.selection else load))

    def converter(self) -> None:
        take = functools.partial(convert, self._stream, interpret=self.options.target.interpret)

        def visit(split: DecodeSplit, step: jax.Array) -> None:
            self._for_each_tile(split, step, lambda tile, _: take(tile), None)

        steps = self._for_each_split(visit)
        for ring in self._stream.operands:
            ring.close(steps)

    def consumer(self) -> None:
        config = self.config
        kind: type[Consumer] = Consumer
        take_tiles: Any = loops.overlapped if config.overlap else loops.in_turn
        fields: Any = {"source": self.source, "q_smem": self.q_smem, "fused": config.overlap}
        if config.swap_ab:
            kind = swap_ab.SwapABConsumer
            fields |= {"buffers": self.swaps}
        elif config.wide:
            kind = wide.Leader
            take_tiles = wide.lead
            fields |= {"mail": self.mail, "fused": True}
        tokens, rows = self._rows(kind.layout.reduce(1))

        def attend(split: DecodeSplit, step: jax.Array) -> None:
            refs = self.refs._replace(q=self.refs.q.at[split.request])
            consumer = kind.open(self.options, refs, rows, mask=self._mask(split, tokens), **fields)
            count = self._tiles(split)[1]

            def some_keys() -> tuple[SoFar, Any]:
                so_far = take_tiles(consumer, functools.partial(self._tile, split, step), count)
                return so_far, self.source.had_bad_page(step, step + count - 1)

            so_far, bad_page = lax.cond(count > 0, some_keys, lambda: (consumer.start(), False))
            bad_page |= split.kv_len > self._capacity
            self._store(split, consumer.finalize(so_far, bad_page), rows, kind.layout)

        self._for_each_split(attend)
        if config.wide:
            self.mail.close()

    def follower(self) -> None:
        def follow(split: DecodeSplit, step: jax.Array) -> None:
            tiles = functools.partial(self._tile, split, step)
            state = wide.follow(self._stream, self.mail, tiles, self._tiles(split)[1])
            _, rows = self._rows(registers.PER_ROW)
            self._store(split, state, rows, registers.WGMMA, wide.FOLLOWER_CHANNEL)

        self.mail.open()
        self._for_each_split(follow)

    @property
    def _stream(self) -> Stream:
        return self.source.stream

    def _rows(self, layout: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the token of each of this CTA's rows, and its row in a request, or -1."""
        group = self.num_q_heads // self.options.spec.num_kv_heads
        block_q = self.config.block_q
        index = registers.iota((block_q,), 0, layout) + lax.axis_index("rows") * block_q
        tokens = lax.div(index, group)
        heads = self.source.head * group + lax.rem(index, group)
        exists = tokens < self.schedule.batch.q_len
        return tokens, jnp.where(exists, tokens * self.num_q_heads + heads, -1)

    def _prefetch_queries(self, split: DecodeSplit) -> None:
        """Gains 4% where a CTA has many short requests, since its tensor cores wait for these."""
        layout = registers.vector_layout(self.config.block_q)
        _, rows = self._rows(layout)
        q_gmem = self.refs.q.at[split.request]
        prefetch_rows(q_gmem, rows, layout, interpret=self.options.target.interpret)

    def _mask(self, split: DecodeSplit, tokens: jax.Array) -> Mask:
        if self.refs.selection:
            return SelectionMask(self._stream)
        q_len = self.schedule.batch.q_len

        def visible(token: jax.Array | int) -> tuple[jax.Array, jax.Array]:
            start, stop = masks.visible_keys(split.kv_len, q_len, token, self.options.window)
            return jnp.maximum(start, split.start), jnp.minimum(stop, split.stop)

        return RangeMask(visible(tokens), unmasked=(visible(q_len - 1)[0], visible(0)[1]))

    def _store(
        self, split: DecodeSplit, state: State, rows: jax.Array, layout: Any, first_channel: int = 0
    ) -> None:
        *finished, partials = self.results
        where: Any = {"first_channel": first_channel, "interpret": self.options.target.interpret}

        def whole() -> None:
            out, lse = (None if ref is None else ref.at[split.request] for ref in finished)
            epilogue.store_result(out, lse, rows, state, self.refs.sinks, layout, **where)

        def part(partials: State) -> None:
            epilogue.store_partial(partials, split.partial, rows, state, layout, **where)

        if partials is None:
            return whole()
        lax.cond(split.partial < 0, whole, functools.partial(part, partials))

    @property
    def _capacity(self) -> int:
        return splitting.max_keys(self.options, self.refs)

    def _tiles(self, split: DecodeSplit) -> tuple[jax.Array, jax.Array]:
        first = lax.div(split.start, self.config.block_kv)
        count = cdiv(split.stop, self.config.block_kv) - first
        return first, jnp.where(split.start < split.stop, count, 0)

    def _for_each_split(self, run: Callable[[DecodeSplit, jax.Array], None]) -> jax.Array:
        """Calls `run` with each split and its first step. Returns the number of steps."""

        def visit(split: DecodeSplit, step: jax.Array) -> jax.Array:
            split = split._replace(stop=jnp.minimum(split.stop, self._capacity))
            run(split, step)
            return step + self._tiles(split)[1]

        worker = lax.axis_index("worker")
        read_all = functools.partial(read_in_each_warp, interpret=self.options.target.interpret)
        return self.schedule.for_each_split(self.tables, worker, visit, jnp.int32(0), read_all)

    def _for_each_tile(
        self, split: DecodeSplit, step: jax.Array, run: Callable[[Tile, Carry], Carry], carry: Carry
    ) -> Carry:
        def visit(i: jax.Array, carry: Carry) -> Carry:
            return run(self._tile(split, step, i), carry)

        return lax.fori_loop(0, self._tiles(split)[1], visit, carry)

    def _tile(self, split: DecodeSplit, step: jax.Array, i: jax.Array | int) -> Tile:
        origin = (self._tiles(split)[0] + i) * self.config.block_kv
        return Tile(step + i, origin, self.config.block_kv, split.start, split.stop)
