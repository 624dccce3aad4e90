"""Hands the backward pass of `prefill` to a back end. A sharded one gets here for each shape."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.cache.pools import describe
from pallas_attn.core import backends
from pallas_attn.core.backends import FallbackWarning
from pallas_attn.ops.prefill import arguments
from pallas_attn.ops.prefill.arguments import Choices, Fixed, Primals
from pallas_attn.ops.prefill.backward import mosaic_config, xla
from pallas_attn.ops.prefill.backward.call import Saved, sinks_gradient


def gradients(
    choices: Choices, primals: Primals, fixed: Fixed, results: Any, cotangents: Any
) -> Primals:
    """Returns the primals' gradients, given the output and log-sum-exp, and their cotangents."""
    q, k, v, sinks = primals
    batch = arguments.describe_batch(choices, q, k, fixed)
    if not q.size or not batch.size:
        return jax.tree.map(jnp.zeros_like, primals)

    def flat(x: jax.Array) -> jax.Array:
        token_axes = q.ndim - 2
        return lax.collapse(x, 0, token_axes)

    by_token = Saved(q, k, v, None, fixed.mask, *results, *cotangents)
    saved = jax.tree.map(flat, by_token)._replace(scale=fixed.scale)
    options = dataclasses.replace(choices.options, spec=describe(arguments.one_page_like(k, v)))
    if not k.size:
        found = tuple(map(jnp.zeros_like, (q, k, v)))
    elif _has_kernels(choices):
        config = backends.configure(choices.asked, mosaic_config.choose(options, saved))
        kernels = backends.load("mosaic", beside=__name__)
        found = kernels.backward((options, config, batch), saved, fixed.lengths)
    else:
        found = xla.backward((options, batch), saved, fixed.lengths)
    dq, dk, dv = (x.reshape(like.shape) for x, like in zip(found, (q, k, v), strict=True))
    return Primals(dq, dk, dv, None if sinks is None else sinks_gradient(sinks, saved))


def _has_kernels(choices: Choices) -> bool:
    """Mosaic's backward pass follows its forward pass. On a GPU, XLA's comes with a warning."""
    options = choices.options
    reason: str | None = f"its forward pass runs in {choices.chosen}"
    if choices.chosen == "mosaic":
        reason = mosaic_config.unsupported(options)
    if reason and choices.asked != "xla" and not options.target.interpret:
        backends.warn_once(
            f"Only the mosaic back end has a backward pass, and it cannot serve this prefill call: "
            f'{reason}. Using XLA, which is slower. Pass backend="xla" to silence this.',
            FallbackWarning,
        )
    return reason is None
