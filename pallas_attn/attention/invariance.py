"""What `invariant=True` asks of a call, whichever function makes it.

A row's bits are those of its own arithmetic. So each back end gives all three functions one size
of tile, counts tiles from a request's first key, and lets a tile that a row does not see change
nothing. A kernel that splits does so at fixed keys, and adds the parts with `softmax.fold`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_attn.attention.call import Operands, Options
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core import backends
from pallas_attn.core.backends import Backend

_MOST_CHANNELS = 256


def refuse(given: dict[str, bool]) -> None:
    """Raises for the first of these arguments that an invariant call was given."""
    if names := [name for name, is_given in given.items() if is_given]:
        raise ValueError(
            f"invariant=True cannot go with {names[0]}, which changes the order of a row's sums. "
            "Leave one of them out."
        )


def unsupported(options: Options) -> str | None:
    """Says why no kernel can keep the promise on these keys, or returns None."""
    spec = options.spec
    if options.invariant and (spec.is_latent or spec.head_dim > _MOST_CHANNELS):
        return f"with invariant=True it needs ordinary heads of at most {_MOST_CHANNELS} channels"
    return None


def pin_backend(
    name: str, backend: Backend | None, rules: backends.Rules, options: Options, operands: Operands
) -> Backend | None:
    """Returns what to take for `backend`, so that the default is the same in all three functions.

    Dtypes and head sizes choose it. If a page size or a layout could, sampler and trainer might
    take different back ends unnoticed.
    """
    if not options.invariant:
        return backend
    _check_dtype(options.spec)
    if backend is not None:
        return backend
    reasons = backends.ask(rules, *_plainest_call(options, operands))
    usual = backends.choose(name, None, options.target, reasons, warn=False)
    if usual == "xla":
        return None
    if reason := rules[usual].unsupported(options, operands):
        raise NotImplementedError(
            f"With invariant=True, such heads take the {usual} back end, which cannot serve this "
            f"{name} call: {reason}. Change that, or pass another backend to every call."
        )
    return usual


def _check_dtype(spec: CacheSpec) -> None:
    if spec.dtype.itemsize == 1:
        raise ValueError(
            f"invariant=True needs keys and values of 16 or 32 bits, got {spec.dtype.name}. Use a "
            "bfloat16 cache. For equal bits in any batch of paged_decode alone, pass split_size."
        )


def _plainest_call(options: Options, operands: Operands) -> tuple[Options, Operands]:
    """Returns a call of one token on one page, with these dtypes and heads."""
    spec = dataclasses.replace(options.spec, layout="NHD", page_size=16, transposed_v=False)
    q: Any = jax.ShapeDtypeStruct((1, 1, *operands.q.shape[-2:]), operands.q.dtype)
    table = jax.ShapeDtypeStruct((1, 1), jnp.int32)
    return dataclasses.replace(options, spec=spec), operands._replace(q=q, page_table=table)
