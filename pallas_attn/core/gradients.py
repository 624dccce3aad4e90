"""Giving an operation a backward pass. Both of its passes run behind the boundary."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.core import boundary


class Passes(NamedTuple):
    """An operation's functions. Each takes its static part, its primals and its other arrays.

    Attributes:
      plain: Returns the result.
      forward: Returns the result, with the same bits, and what to save.
      backward: Also takes what was saved, and the result's cotangent. Returns the gradients.
    """

    plain: Callable[..., Any]
    forward: Callable[..., tuple[Any, Any]]
    backward: Callable[..., Any]


@functools.partial(jax.jit, static_argnums=(0, 1))
def call(passes: Passes, static: Hashable, primals: Any, others: Any = None) -> Any:
    """Returns an operation's result, which `jax.grad` follows back to the primals alone."""
    # Under `shard_map`, this cast's transpose adds up the gradients of what the shards share.
    return _call(passes, static, boundary.varying_like(primals, (primals, others)), others)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _call(passes: Passes, static: Hashable, primals: Any, others: Any) -> Any:
    return passes.plain(static, primals, others)


def _forward(passes: Passes, static: Hashable, primals: Any, others: Any) -> tuple[Any, Any]:
    result, saved = passes.forward(static, primals, others)
    return result, (primals, others, saved)


def _backward(passes: Passes, static: Hashable, residuals: Any, cotangent: Any) -> tuple[Any, None]:
    def of_real(gradient: jax.Array) -> jax.Array | None:
        return gradient if jnp.issubdtype(gradient.dtype, jnp.floating) else None

    return jax.tree.map(of_real, passes.backward(static, *residuals, cotangent)), None


_call.defvjp(_forward, _backward)


def refusing(x: Any, *, train_with: str) -> Any:
    """Returns one of the other arrays. A derivative by it is then an error, and not a silent 0."""
    return None if x is None else boundary.call(_unchanged, None, x, train_with=train_with)


def _unchanged(_: None, x: jax.Array) -> jax.Array:
    return x
