"""Hands a checked prefill call to its back end. A sharded one gets here once for each shape."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_attn.attention import call
from pallas_attn.attention.call import Operands, Options
from pallas_attn.attention.masks import Mask
from pallas_attn.cache.pools import Pools, describe, pools_of
from pallas_attn.core import backends, boundary, gradients, partitioning
from pallas_attn.core.backends import Backend
from pallas_attn.core.integers import MAX_TOKENS
from pallas_attn.ops.prefill import arguments, mosaic_config, triton_config, xla
from pallas_attn.ops.prefill.arguments import Choices, Fixed, Primals
from pallas_attn.ops.prefill.backward import dispatch as backward
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch

RULES: backends.Rules = {"mosaic": mosaic_config, "triton": triton_config}


def paged(choices: Choices, operands: Operands, lengths: Lengths) -> Any:
    """Returns the result of `paged_prefill`."""
    options = choices.options
    size, width = operands.page_table.shape
    capacity = min(width * options.spec.page_size, MAX_TOKENS)
    batch = PrefillBatch(size, len(operands.q), capacity, choices.causal, options.window)
    return _run(choices, operands, lengths, batch)


def contiguous(choices: Choices, primals: Primals, fixed: Fixed) -> Any:
    """Returns the result of `prefill`, which has gradients."""
    scale = gradients.refusing(fixed.scale, train_with="a fixed scale, and q times the learned one")
    return gradients.call(_PASSES, choices, primals, fixed._replace(scale=scale))


def dense_gradients(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    results: Any,
    d_out: jax.Array,
    backend: Backend | None,
    *,
    causal: bool = True,
    key_ranges: Any = None,
) -> Any:
    """Returns those of q, k and v, for an adapter that has kept what `prefill` gave it."""
    spec = describe(arguments.one_page_like(k, v))
    target = backends.current_target()
    options = Options(spec, target, None, spec.head_dim**-0.5, soft_cap=None, return_lse=False)
    reasons = backends.ask(RULES, options, Operands(q, Pools(k, v), None, (), None, None))
    choices = Choices(
        backends.choose("prefill", backend, target, reasons), backend, options, causal
    )
    fixed = Fixed(Lengths(), key_ranges and Mask(*key_ranges), scale=None)
    return _backward(choices, Primals(q, k, v, None), fixed, results, d_out)[:3]


def _labels(primals: Primals, fixed: Fixed, *by_row: Any) -> partitioning.Labels:
    """Only a dense batch can be sharded. `by_row` holds arrays that are shaped like results."""
    if primals.q.ndim != 4 or not primals.q.size:
        return ()
    texts = "b.h.", "b.k.", "b.k.", "h", "b", "b.", ""
    of_rows = (("b.h."[: x.ndim], x) for x in jax.tree.leaves(by_row))
    return partitioning.label(*zip(texts, (*primals, *fixed), strict=True), *of_rows)


def _plain(choices: Choices, primals: Primals, fixed: Fixed) -> Any:
    return boundary.call(_contiguous, choices, primals, fixed, labels=_labels(primals, fixed))


def _forward(choices: Choices, primals: Primals, fixed: Fixed) -> tuple[Any, Any]:
    with_lse = dataclasses.replace(choices.options, return_lse=True)
    results = _plain(choices._replace(options=with_lse), primals, fixed)
    return results if choices.options.return_lse else results[0], results


def _backward(
    choices: Choices, primals: Primals, fixed: Fixed, results: Any, cotangent: Any
) -> Primals:
    cotangents = cotangent if choices.options.return_lse else (cotangent, None)
    arrays = primals, fixed, results, cotangents
    return boundary.call_backward(backward.gradients, choices, *arrays, labels=_labels(*arrays))


_PASSES = gradients.Passes(_plain, _forward, _backward)


def _contiguous(choices: Choices, primals: Primals, fixed: Fixed) -> Any:
    q, k, v, sinks = primals
    lengths, mask, scale = fixed
    batch = arguments.describe_batch(choices, q, k, fixed)
    if choices.options.invariant and lengths.kv_starts is not None:
        batch = dataclasses.replace(batch, skips_left_padding=True)
        padding = jnp.maximum(lengths.kv_starts, 0)[:, None]
        mask = jax.tree.map(lambda x: jnp.maximum(x, padding) - padding, mask)
    cache = arguments.as_one_page(k, v)
    options = dataclasses.replace(choices.options, spec=describe(cache))
    operands = Operands(q, pools_of(cache), None, (), scale, sinks, mask=mask)
    return _run(choices._replace(options=options), operands, lengths, batch)


def _run(choices: Choices, operands: Operands, lengths: Lengths, batch: PrefillBatch) -> Any:
    chosen, asked, options, _ = choices
    q = operands.q
    rows = q.shape[:-1]
    operands = operands._replace(q=call.shaped(q, math.prod(rows[:-1]), *q.shape[-2:]))
    if not q.size or not batch.size:
        out = jnp.zeros((*rows, options.spec.value_dim), q.dtype)
        lse = jnp.full(rows, -jnp.inf, jnp.float32)
    elif chosen == "xla":
        out, lse = call.run(xla.prefill, (options, batch), q, operands, lengths)
    else:
        config = backends.configure(asked, RULES[chosen].choose(options, operands, batch))
        kernel = backends.load(chosen, beside=__name__).prefill
        out, lse = call.run(kernel, (options, config, batch), q, operands, lengths)
    return (out, lse) if options.return_lse else out
