"""Appending in Mosaic GPU: one launch, which updates the pools and their scales in place.

Grid: a CTA for each block of tokens and KV head. Only the lanes of one token share anything.

Timeline: a thread loads its channels of K and V and the token's slot, all at once. Then it
quantises them if the cache asks for it, and stores them.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.cache import ds_mla
from pallas_attn.cache.layouts import Side
from pallas_attn.core.integers import ceil_div, divide, within
from pallas_attn.ops.append import rule
from pallas_attn.ops.append.call import AppendOperands, AppendOptions, Written
from pallas_attn.ops.append.mosaic_config import VECTOR, MosaicAppendConfig
from pallas_attn.ops.append.mosaic_store import store_where
from pallas_attn.parts.mosaic import approximate, dequantize, registers
from pallas_attn.parts.mosaic.launch import launch_in_place
from pallas_attn.parts.mosaic.rows import gather_rows, scatter_rows


def append(
    static: tuple[AppendOptions, MosaicAppendConfig], operands: AppendOperands, cache: Written
) -> Written:
    """Returns the arrays with the tokens written."""
    options, config = static
    num_heads = options.spec.num_kv_heads

    def append_tokens(inputs: AppendOperands, outputs: Written, _: None) -> None:
        block, head = divide(lax.axis_index("cta"), num_heads)
        _AppendCta(options, config, inputs, outputs, head).run(block * config.block_tokens)

    rows = {side: x.reshape(-1, x.shape[-1]) for side, x in operands.tokens.items()}
    return launch_in_place(
        append_tokens,
        operands._replace(tokens=rows),
        cache,
        grid={"cta": ceil_div(len(operands.slots), config.block_tokens) * num_heads},
        starts_early=True,
        target=options.target,
    )


@dataclasses.dataclass(frozen=True)
class _AppendCta:
    options: AppendOptions
    config: MosaicAppendConfig
    inputs: AppendOperands
    outputs: Written
    head: jax.Array

    @property
    def _layout(self) -> Any:
        lanes = self.config.lanes
        return registers.matrix_layout(lanes * VECTOR, lanes, most_vector=VECTOR)

    def run(self, first_token: jax.Array) -> None:
        spec = self.options.spec
        interpret = self.options.target.interpret
        per_token = self._layout.reduce(1)
        (num_tokens,) = self.inputs.slots.shape

        tokens = first_token + registers.iota((self.config.block_tokens,), 0, per_token)
        safe_tokens = jnp.minimum(tokens, num_tokens - 1)
        slots = gather_rows(self.inputs.slots, safe_tokens, per_token, interpret=interpret)
        own_rows = safe_tokens * spec.num_kv_heads + self.head
        loaded = {
            side: gather_rows(ref, own_rows, self._layout, interpret=interpret)
            for side, ref in self.inputs.tokens.items()
        }

        page, offset = divide(slots, spec.page_size)
        layer = tuple(ref[()] for ref in self.inputs.layer)
        end = num_tokens
        if layer:
            end = jnp.where(within(layer[0], 0, spec.num_layers or 1), num_tokens, 0)
        live = (tokens < end) & (slots >= 0) & (page < spec.num_pages)
        if spec.is_ds_mla:
            numbers = spec.row_number("k", sum(layer), page, offset, head=0)
            return self._store_ds_mla(loaded["k"], jnp.where(live, numbers, -1))
        store = functools.partial(store_where, live, layout=self._layout, interpret=interpret)

        for side, rows in loaded.items():
            rows, scales = self._quantize(side, rows, layer)
            pool_gmem = self.outputs.pools[self.outputs.home(side)]
            store(pool_gmem, (*layer, *spec.row_index(side, page, offset, self.head)), rows)
            if scales is not None:
                scales_gmem = self.outputs.scales[side]
                index = spec.scale_index(scales_gmem, layer, self.head, page, offset)
                store(scales_gmem, index, scales)

    def _store_ds_mla(self, rows: jax.Array, numbers: jax.Array) -> None:
        """Stores `ds_mla.encode(rows)` in the pool's rows of those numbers, unless negative."""
        layout = self._layout
        interpret = self.options.target.interpret
        store = functools.partial(
            scatter_rows, self.outputs.pools["k"], numbers, interpret=interpret
        )
        for number, first in enumerate(range(0, ds_mla.LATENT, ds_mla.GROUP)):
            group = rows[:, first : first + ds_mla.GROUP].astype(jnp.float32)
            scales, inverses = ds_mla.group_scales(group)
            stored = ds_mla.quantize(group, registers.spread(layout, inverses, group))
            store(stored, layout, first_channel=first)
            store(scales, layout.reduce(1), first_channel=ds_mla.SCALES_BYTE // 4 + number)
        rotary = dequantize.recast(rows[:, ds_mla.LATENT :], jnp.bfloat16)
        store(rotary, layout, first_channel=ds_mla.ROTARY_BYTE // 2)

    def _quantize(
        self, side: Side, rows: jax.Array, layer: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns rows as the pool stores them, and any per-token scales."""
        spec = self.options.spec
        if rows.dtype == spec.dtype:
            return rows, None
        rows = rows.astype(jnp.float32)
        if not spec.is_quantized:
            return rows.astype(spec.dtype), None

        interpret = self.options.target.interpret
        as_xla = functools.partial(
            approximate.xla_quotient, layout=self._layout, interpret=interpret
        )
        scales = None
        if side in self.outputs.scales:
            scales = rule.token_scales(rows, spec.dtype)
            rows = rule.unscale(rows, registers.spread(self._layout, scales, rows), as_xla)
        elif (divisors := self.inputs.divisors.get(side)) is not None:
            safe_layer = [jnp.clip(x, 0, (spec.num_layers or 1) - 1) for x in layer]
            divisor = divisors[spec.scale_index(divisors, safe_layer, self.head)]
            rows = rule.unscale(rows, registers.full(rows.shape, divisor, self._layout), as_xla)
        return rule.quantize(rows, spec.dtype), scales
