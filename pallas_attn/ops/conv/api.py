"""`causal_conv`: checks a call and hands it to a back end."""

import math
from typing import Literal

import jax
from jax.typing import ArrayLike

from pallas_attn.cache.states import SlotArguments, check_cu_lens, check_drafts, check_requests
from pallas_attn.core import backends, boundary, checks
from pallas_attn.core.backends import Backend
from pallas_attn.ops.conv import mosaic_config, triton_config, xla
from pallas_attn.ops.conv.call import ConvOperands, ConvOptions

_RULES: backends.Rules = {"mosaic": mosaic_config, "triton": triton_config}
_TRAIN_WITH = "jax.lax.conv_general_dilated, with a feature group for each channel"
_WIDTHS = (2, 3, 4)


def causal_conv(
    x: ArrayLike,
    weight: ArrayLike,
    history: ArrayLike,
    state_indices: ArrayLike,
    *,
    cu_lens: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: Literal["silu"] | None = "silu",
    fresh: ArrayLike | None = None,
    num_accepted: ArrayLike | None = None,
    write_indices: ArrayLike | None = None,
    layer: ArrayLike | None = None,
    backend: Backend | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The short convolution before KDA: each channel, over a request's last few tokens.

    With a width of 4, in float32 and with one rounding:

        y[t] = silu(sum(weight[:, i] * x[t - 3 + i] for i in range(4)) + bias)

    Inputs from before the call come from the request's slot. Donate `history` under `jax.jit` to
    update it in place. Slots and padding follow the rules of `kda_packed_decode`, and offsets
    those of `kda_packed_prefill`, so one set of indices serves both pools.

    Args:
      x: `[B, C]`, `[B, T, C]`, or with `cu_lens` the packed `[N, C]`.
      weight: `[C, width]` or `[C, 1, width]`, for a width of 2 to 4. The last tap meets the token.
      history: The pool `[slots, width - 1, C]` of raw inputs, oldest first. Give it x's dtype.
      state_indices: `[B]`, each request's slot. Or, with no `cu_lens`, `[B, T]` or wider, to keep
        the history after each token in its own slot.
      cu_lens: `[B + 1]`, from 0. Request r has tokens `cu_lens[r]` up to `cu_lens[r + 1]`.
      bias: `[C]`.
      activation: "silu" or None.
      fresh: `[B]` booleans. A fresh request's history is zeros, whatever its slot holds.
      num_accepted: `[B]`, if the indices have columns. A request starts from the slot in column
        `num_accepted - 1`; by default, column 0.
      write_indices: `[B]`. Each request then stores its last inputs there, and nowhere else.
      layer: The layer to update, if `history` has a leading layer axis. It may be traced.
      backend: "mosaic", "triton", "xla", or None for the fastest that can serve the call.

    Returns:
      The output, with the shape and dtype of x, and the updated pool.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> x, weight = jnp.arange(1.0, 5.0)[:, None], jnp.array([[100.0, 10.0, 1.0]])
    >>> batch = {"state_indices": [1, 0], "cu_lens": [0, 3, 4], "activation": None}
    >>> y, history = pa.causal_conv(x, weight, jnp.zeros((2, 2, 1)), **batch)
    >>> y[:, 0].tolist(), history[..., 0].tolist()
    ([1.0, 12.0, 123.0, 4.0], [[0.0, 4.0], [2.0, 3.0]])
    """
    x = checks.floats("x", x)
    forms = [("B", "C"), ("B", "T", "C")] if cu_lens is None else [("N", "C")]
    checks.shape("x", x, *forms, why="" if cu_lens is None else "packed, since cu_lens is given")
    *leading, channels = x.shape
    weight, bias = _check_taps(weight, bias, channels)
    pool = _check_history(history, weight)
    if not (activation is None or (isinstance(activation, str) and activation == "silu")):
        raise ValueError(f'activation must be "silu" or None, got {activation!r}.')

    given = SlotArguments(state_indices, num_accepted, fresh, write_indices, layer)
    num_layers = len(pool) if pool.ndim == 4 else None
    num_tokens = offsets = None
    if cu_lens is None:
        num_tokens = math.prod(leading[1:])
        slots = check_drafts(given, len(x), num_tokens, "history", num_layers)
    else:
        slots = check_requests(given, "history", num_layers)
        offsets = check_cu_lens(cu_lens, slots)

    options = ConvOptions(num_tokens, activation is not None, backends.current_target())
    operands = ConvOperands(x.reshape(math.prod(leading), channels), weight, bias, offsets, slots)
    chosen = backends.choose("causal_conv", backend, options.target, backends.ask(_RULES, operands))
    if chosen == "xla" or not (x.size and operands.num_requests):
        y, pool = boundary.call(xla.convolve, options, operands, pool, train_with=_TRAIN_WITH)
    else:
        config = backends.configure(backend, _RULES[chosen].choose(options, operands))
        kernel = backends.load(chosen, beside=__name__).convolve
        y, pool = boundary.call(kernel, (options, config), operands, pool, train_with=_TRAIN_WITH)
    return y.reshape(x.shape), pool


def _check_taps(
    weight: ArrayLike, bias: ArrayLike | None, channels: int
) -> tuple[jax.Array, jax.Array | None]:
    why = "C is the last axis of x"
    weight = checks.parameter("weight", weight)
    checks.shape("weight", weight, (channels, "width"), (channels, 1, "width"), why=why)
    if (width := weight.shape[-1]) not in _WIDTHS:
        raise ValueError(f"weight must have a width, its last axis, of 2, 3 or 4, got {width}.")
    if bias is not None:
        bias = checks.parameter("bias", bias)
        checks.shape("bias", bias, (channels,), why=why)
    return weight.reshape(channels, width), bias


def _check_history(history: ArrayLike, weight: jax.Array) -> jax.Array:
    channels, width = weight.shape
    pool = checks.floats("history", history)
    form = ("slots", width - 1, channels)
    checks.shape("history", pool, form, ("layers", *form), why="width - 1 inputs, of C channels")
    if not pool.size:
        raise ValueError(f"history must have no empty axis, got shape {list(pool.shape)}.")
    return pool
