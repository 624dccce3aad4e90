"""`merge_states`: checks a call and hands it to a back end."""

from typing import Any

import jax
from jax.typing import ArrayLike

from pallas_attn.core import backends, boundary, checks, gradients
from pallas_attn.core.backends import Backend
from pallas_attn.ops.merge import mosaic_config, triton_config, xla

_RULES: backends.Rules = {"mosaic": mosaic_config, "triton": triton_config}


def merge_states(
    outs: ArrayLike, lses: ArrayLike, *, backend: Backend | None = None
) -> tuple[jax.Array, jax.Array]:
    """Merges results over S disjoint sets of keys into the result over all of them.

    A part whose log-sum-exp is -inf is skipped, whatever its output holds. A row with no other
    part gives 0 and -inf. If there are sinks, give them to only one of the parts.
    `jax.grad` reaches both arguments, and gives 0 for a part that is skipped.

    Args:
      outs: `[S, ..., D]` normalised outputs: bfloat16, float16 or float32.
      lses: `[S, ...]` natural log-sum-exps, as `return_lse=True` gives them.
      backend: "mosaic", "triton", "xla", or None for the fastest that can serve the call.

    Returns:
      The output `[..., D]` in the dtype of `outs`, and the float32 log-sum-exp `[...]`.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> outs = jnp.stack([jnp.zeros(64), jnp.full(64, 4.0)])  # Over one key, and over three.
    >>> out, lse = pa.merge_states(outs, jnp.log(jnp.array([1.0, 3.0])))
    >>> round(float(out[0]), 4), round(float(jnp.exp(lse)), 4)
    (3.0, 4.0)
    """
    outs = checks.floats("outs", outs)
    lses = checks.float32("lses", lses)
    if outs.ndim < 2 or not len(outs):
        raise ValueError(f"outs must have shape [S, ..., D] with S >= 1, got {list(outs.shape)}.")
    checks.shape("lses", lses, outs.shape[:-1], why="outs without its last axis")
    target = backends.current_target()
    chosen = backends.choose("merge_states", backend, target, backends.ask(_RULES, outs))
    if chosen == "xla" or not outs.size:
        program: boundary.Program = xla.merge, None
    else:
        config = backends.configure(backend, _RULES[chosen].choose(outs, target))
        program = backends.load(chosen, beside=__name__).merge, (target, config)
    return gradients.call(_PASSES, program, (outs, lses))


def _plain(program: boundary.Program, parts: Any, _: None) -> Any:
    return boundary.call(*program, *parts)


def _forward(program: boundary.Program, parts: Any, _: None) -> tuple[Any, None]:
    return _plain(program, parts, None), None


def _backward(_: boundary.Program, parts: Any, __: None, ___: None, cotangents: Any) -> Any:
    return boundary.call_backward(xla.gradients, None, parts, cotangents)


_PASSES = gradients.Passes(_plain, _forward, _backward)
