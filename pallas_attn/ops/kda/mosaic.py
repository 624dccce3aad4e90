"""KDA decode in Mosaic GPU: one launch, which updates the pool in place.

Grid: a CTA for each request, value head and tile of its state. CTAs share nothing that is written.

Timeline: one warpgroup loads its tile straight into registers, and meanwhile each thread activates
one channel of the token. For each token it decays, corrects and reads the tile, and then stores it.

Budget: a tile takes up to 64 registers, so that an SM holds four CTAs, or three with several
tokens. The token and the sums across warps take under 8 KiB of shared memory.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_attn.cache.states import Start, filler, find_start, is_slot
from pallas_attn.core.integers import divide
from pallas_attn.ops.kda import mosaic_tile
from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.ops.kda.mosaic_config import MosaicKdaConfig
from pallas_attn.ops.kda.mosaic_tile import StateTile, load
from pallas_attn.ops.kda.rule import Parameters, Raw
from pallas_attn.parts.mosaic import launch, registers
from pallas_attn.parts.mosaic.versions import store_small

_Fetched = tuple[Raw, jax.Array]  # A token, and its slot.


def decode(
    static: tuple[KdaOptions, MosaicKdaConfig], operands: KdaOperands, pool: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[B, T, HV, V]` and the pool."""
    options, config = static
    heads = options.heads
    tokens = operands.tokens
    block_v = config.block_v
    tiles = heads.v_dim // block_v
    num_ctas = operands.num_requests * heads.num_v_heads * tiles

    def kda_decode(inputs: KdaOperands, outputs: tuple[Any, Any], scratch: tuple[Any, Any]) -> None:
        rest, part = divide(lax.axis_index("cta"), tiles)
        request, head = divide(rest, heads.num_v_heads)
        tile = StateTile(options.k_axis, *scratch, options.target.interpret)
        row = request if inputs.rows is None else inputs.rows[request]
        _KdaCta(options, inputs, *outputs, tile, request, row, head, part * block_v, block_v).run()

    return launch.launch_in_place(
        kda_decode,
        operands,
        (jax.ShapeDtypeStruct((*tokens.b.shape, heads.v_dim), tokens.v.dtype), pool),
        scratch=mosaic_tile.declare_scratch(heads.k_dim, block_v),
        grid={"cta": num_ctas},  # A second axis ends at 65535.
        reduction_bytes=512,
        target=options.target,
    )


@dataclasses.dataclass(frozen=True)
class _KdaCta:
    options: KdaOptions
    inputs: KdaOperands
    out_gmem: Any
    pool_gmem: Any
    tile: StateTile
    request: jax.Array
    row: jax.Array
    head: jax.Array
    first_value: jax.Array
    block_v: int

    def run(self) -> None:
        a_log, dt_bias, scale = self.inputs.parameters
        parameters = Parameters(
            load(a_log.at[self.head]),
            load(dt_bias.at[self.head]),
            None if scale is None else load(scale),
        )
        raw, slot = self._fetch(0)
        start = find_start(self.inputs.slots, self.pool_gmem, self.request)
        # Left alone, the compiler would put these loads behind the wait for the slot.
        raw, parameters = lax.optimization_barrier((raw, parameters))
        lax.cond(
            start.runs,
            lambda: self._advance(start, parameters, (raw, slot)),
            lambda: self._skip(start),
        )

    def _advance(self, start: Start, parameters: Parameters, first: _Fetched) -> None:
        last = self.inputs.num_tokens - 1
        slots = self.inputs.slots

        def step(t: jax.Array, carry: tuple[jax.Array, _Fetched]) -> tuple[jax.Array, _Fetched]:
            state, (raw, slot) = carry
            following = self._fetch(jnp.minimum(t + 1, last))

            def keep(state: jax.Array) -> None:
                home = self._tile_in(start, slot if slots.keeps_each else start.destination)
                store = functools.partial(store_small, home, state.astype(home.dtype))
                pl.when(slots.keeps_each | (t == last))(store)

            def live() -> jax.Array:
                token = self.tile.share(self.options.activations(raw, parameters))
                new = self.tile.update(state, token)
                keep(new)
                self._put(t, self.tile.line_up(self.tile.output(new, token)))
                return new

            def padding() -> jax.Array:
                if not slots.keeps_each:
                    keep(state)
                self._fill(t, 0.0)
                return state

            if not slots.has_columns:
                return live(), following
            return lax.cond(is_slot(slot, slots, self.pool_gmem), live, padding), following

        state = load(self._tile_in(start, start.slot), self.tile.layout)
        if slots.fresh is not None:
            state = jnp.where(~start.fresh, state, 0.0)
        lax.fori_loop(0, last + 1, step, (state, first))

    def _skip(self, start: Start) -> None:
        if self.inputs.rows is not None:
            return

        @pl.loop(0, self.inputs.num_tokens)
        def _(t: jax.Array) -> None:
            self._fill(t, filler(start, self._slot(t), self.inputs.slots, self.pool_gmem))

    def _fetch(self, t: jax.Array | int) -> _Fetched:
        heads = self.options.heads
        first_q, first_k, first_v = self.options.first_columns
        key = lax.div(self.head, heads.group) * heads.k_dim
        value = self.head * heads.v_dim + self.first_value
        columns = Raw(
            q=pl.ds(first_q + key, heads.k_dim),
            k=pl.ds(first_k + key, heads.k_dim),
            v=pl.ds(first_v + value, self.block_v),
            a=self.head,
            b=self.head,
        )
        refs = (x.at[self.row, t, i] for x, i in zip(self.inputs.tokens, columns, strict=True))
        return Raw(*map(load, refs)), self._slot(t)

    def _slot(self, t: jax.Array | int) -> jax.Array:
        return self.inputs.slots.of_token(self.request, t)

    def _tile_in(self, start: Start, slot: jax.Array) -> Any:
        head = self.pool_gmem.at[*start.layer, slot, self.head]
        own = pl.ds(self.first_value, self.block_v)
        return head.at[own] if self.options.k_axis else head.at[:, own]

    def _put(self, t: jax.Array, out: jax.Array) -> None:
        ref = self.out_gmem.at[self.row, t, self.head, pl.ds(self.first_value, self.block_v)]
        store_small(ref, out.astype(ref.dtype))

    def _fill(self, t: jax.Array, value: jax.Array | float) -> None:
        out = jnp.full(self.block_v, value, jnp.float32)
        self._put(t, plgpu.layout_cast(out, registers.vector_layout(self.block_v)))
