"""Hands a checked prefill call to its back end. A sharded one gets here once for each shape."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.attention import call
from pallas_attn.attention.call import Operands, Options
from pallas_attn.cache.pools import describe, pools_of
from pallas_attn.core import backends, boundary, partitioning
from pallas_attn.core.backends import Backend
from pallas_attn.core.integers import MAX_TOKENS
from pallas_attn.ops.prefill import arguments, mosaic_config, triton_config, xla
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch

RULES: backends.Rules = {"mosaic": mosaic_config, "triton": triton_config}


class Choices(NamedTuple):
    """What is static about a call, and the same in each of its shards."""

    chosen: Backend
    asked: Backend | None
    options: Options
    causal: bool


def paged(choices: Choices, operands: Operands, lengths: Lengths) -> Any:
    """Returns the result of `paged_prefill`."""
    size, width = operands.page_table.shape
    capacity = min(width * choices.options.spec.page_size, MAX_TOKENS)
    return _run(choices, operands, lengths, size, capacity)


def contiguous(
    choices: Choices, operands: Operands, k: jax.Array, v: jax.Array, lengths: Lengths
) -> Any:
    """Returns the result of `prefill`."""
    arrays = operands.q, (k, v), lengths, operands.mask, operands.sinks, operands.scale
    labels: partitioning.Labels = ()
    if operands.q.ndim == 4 and operands.q.size:
        labels = partitioning.label(*zip(("b.h.", "b.k.", "b", "b.", "h", ""), arrays, strict=True))
    return boundary.call(_contiguous, choices, *arrays, labels=labels)


def _contiguous(
    choices: Choices, q: jax.Array, kv: Any, lengths: Lengths, mask: Any, sinks: Any, scale: Any
) -> Any:
    k, v = kv
    cache = arguments.as_one_page(k, v)
    options = dataclasses.replace(choices.options, spec=describe(cache))
    operands = Operands(q, pools_of(cache), None, (), scale, sinks, mask=mask)
    size = len(q) if q.ndim == 4 else len(lengths.cu_q_lens) - 1
    return _run(choices._replace(options=options), operands, lengths, size, k.shape[-3])


def _run(choices: Choices, operands: Operands, lengths: Lengths, size: int, max_kv_len: int) -> Any:
    chosen, asked, options, causal = choices
    q = operands.q
    rows = q.shape[:-1]
    causal |= operands.mask is not None
    batch = PrefillBatch(size, q.shape[-3], max_kv_len, causal, options.window)
    operands = operands._replace(q=call.shaped(q, math.prod(rows[:-1]), *q.shape[-2:]))
    if not q.size or not size:
        out = jnp.zeros((*rows, options.spec.value_dim), q.dtype)
        lse = jnp.full(rows, -jnp.inf, jnp.float32)
    elif chosen == "xla":
        out, lse = call.run(xla.prefill, (options, batch), q, operands, lengths)
    else:
        config = backends.configure(asked, RULES[chosen].choose(options, operands, batch))
        kernel = backends.load(chosen, beside=__name__).prefill
        out, lse = call.run(kernel, (options, config, batch), q, operands, lengths)
    return (out, lse) if options.return_lse else out
