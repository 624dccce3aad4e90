"""The convolution in plain JAX."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from pallas_attn.cache.states import filler, find_starts
from pallas_attn.core.integers import offsets_in_order
from pallas_attn.ops.conv import rule
from pallas_attn.ops.conv.call import ConvOperands, ConvOptions
from pallas_attn.parts import xla_states

_Output = Callable[[Sequence[jax.Array]], jax.Array]


def convolve(
    options: ConvOptions, operands: ConvOperands, pool: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[N, C]` and the pool."""
    x = operands.x
    size = operands.num_requests
    if not size:
        return jnp.zeros_like(x), pool
    taps = list(operands.weight.T.astype(jnp.float32))
    bias = None if operands.bias is None else operands.bias.astype(jnp.float32)
    output = functools.partial(rule.output, taps=taps, bias=bias, silu=options.silu)
    if options.num_tokens is None:
        return _packed(output, operands, pool)
    if not operands.slots.has_columns:
        offsets = options.num_tokens * jnp.arange(size + 1)
        return _packed(output, operands._replace(offsets=offsets), pool)

    def step(history: jax.Array, token: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = jnp.concatenate([history, token[:, None].astype(jnp.float32)], axis=1)
        return inputs[:, 1:], output(jnp.unstack(inputs, axis=1))

    tokens = x.reshape(size, options.num_tokens, x.shape[1])
    y, pool = xla_states.scan_tokens(step, tokens, operands.slots, pool, x.dtype)
    return y.reshape(x.shape), pool


def _packed(
    output: _Output, operands: ConvOperands, pool: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, _, _, offsets, slots = operands
    kept = pool.shape[-2]
    requests = jnp.arange(operands.num_requests)
    in_order = offsets_in_order(offsets[:-1], offsets[1:], requests, len(x))
    start = find_starts(slots, pool)
    runs = start.runs & in_order
    history = xla_states.read(pool, start.layer, jnp.where(runs & ~start.fresh, start.slot, -1))

    def inputs(request: jax.Array, row: jax.Array) -> jax.Array:
        """Reads rows of x. Those before a request's first come from its history."""
        position = row - offsets[request]
        old = xla_states.take(history, request, kept + position)
        return jnp.where(position[..., None] >= 0, xla_states.take(x, row), old) if len(x) else old

    last = inputs(requests[:, None], offsets[1:, None] + jnp.arange(-kept, 0))
    pool = xla_states.write(pool, start.layer, jnp.where(runs, start.destination, -1), last)

    rows = jnp.arange(len(x))
    owner = jnp.searchsorted(offsets[1:-1], rows, side="right", method="scan_unrolled")
    y = output([inputs(owner, rows + shift) for shift in range(-kept, 1)])
    live = rows < offsets[-1]
    otherwise = jnp.where(live, filler(start, start.slot, slots, pool)[owner], 0)
    otherwise = jnp.where(in_order, otherwise, jnp.nan)
    return jax.vmap(jnp.where)(live & runs[owner], y, otherwise).astype(x.dtype), pool
