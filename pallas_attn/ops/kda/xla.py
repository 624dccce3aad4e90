"""KDA decode in plain JAX, and the array forms of the rule that prefill shares."""

import jax
import jax.numpy as jnp

from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.ops.kda.rule import Parameters, Raw, Recurrence, Token
from pallas_attn.parts.xla_states import scan_tokens


def activate(options: KdaOptions, raw: Raw, parameters: Parameters) -> Token:
    """Turns `[n, ...]` rows into `[n, HV, ...]` tokens."""
    heads = options.heads

    def unpack(rows: jax.Array, first: int, count: int, size: int) -> jax.Array:
        own = rows[:, first : first + count * size].reshape(len(rows), count, size)
        return jnp.repeat(own, heads.num_v_heads // count, axis=1)

    keys = (heads.num_k_heads, heads.k_dim)
    values = (heads.num_v_heads, heads.v_dim)
    parts = zip(raw[:3], options.first_columns, (keys, keys, values), strict=True)
    q, k, v = (unpack(rows, first, *shape) for rows, first, shape in parts)
    each_head = jax.vmap(options.activations, (0, Parameters(0, 0, None)))
    return jax.vmap(each_head, (0, None))(raw._replace(q=q, k=k, v=v), parameters)


def decode(
    options: KdaOptions, operands: KdaOperands, pool: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[B, T, HV, V]` and the pool."""
    recurrence = Recurrence(options.k_axis)
    update, output = (jax.vmap(jax.vmap(f)) for f in (recurrence.update, recurrence.output))

    def step(states: jax.Array, raw: Raw) -> tuple[jax.Array, jax.Array]:
        token = activate(options, raw, operands.parameters)
        states = update(states, token)
        return states, output(states, token)

    return scan_tokens(step, operands.tokens, operands.slots, pool, operands.tokens.v.dtype)
