"""flash-linear-attention's KDA and Gated DeltaNet kernels, called on JAX's arrays through PyTorch.

They get q, k and v already split and the gates already activated, which is their fastest form.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bench import pytorch


class Activated(NamedTuple):
    """FLA's arguments. Tokens are `[B, T, ...]`."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any
    slots: Any


def obstacle() -> str | None:
    """Says why FLA cannot run here, or returns None."""
    return pytorch.obstacle("fla", "fla-core")


def only_setting(
    kernel: Callable[..., Any], **options: Any
) -> Callable[..., dict[str, pytorch.Planner]]:
    """Returns a contender's `run`. FLA tunes itself, and has nothing to plan."""
    return lambda *_: {"autotuned": lambda: functools.partial(kernel, **options)}


def activate(batch: Any, lower_bound: float | None) -> Activated:
    """Turns a split `kda.Batch` into FLA's arguments. A gate for each channel has a's dtype."""
    q, k, v = batch.qkv
    x = (batch.a.astype(jnp.float32) + batch.dt_bias[None, None]).reshape(*batch.b.shape, -1)
    rate = jnp.exp(batch.A_log)[None, None, :, None]
    g = lower_bound * jax.nn.sigmoid(rate * x) if lower_bound else -rate * jax.nn.softplus(x)
    g = g[..., 0] if batch.a.ndim == 3 else g.astype(batch.a.dtype)
    beta = jax.nn.sigmoid(batch.b)
    # FLA reads a slot for every token. One slot in every column keeps the last state.
    slots = jnp.broadcast_to(batch.slots.reshape(len(q), -1), q.shape[:2])
    return Activated(q, k, v, g, beta, slots)


def decode(state: Any, batch: Activated, *, layout: str) -> Any:
    """Updates `state` behind JAX's back, so it must be a copy that nothing else reads."""
    kernels = importlib.import_module("fla.ops.kda.fused_recurrent")
    out, _ = kernels.fused_recurrent_kda_fwd(
        *batch[:5],
        initial_state=state,
        ssm_state_indices=batch.slots,
        state_v_first=layout == "vk",
        use_qk_l2norm_in_kernel=True,
    )
    return out, state


def prefill(inputs: tuple[Any, Activated], *, lower_bound: float | None = None) -> Any:
    """It has no pool, so the states are the requests' own, as "kv"."""
    state, batch = inputs
    if batch.g.ndim == 3:
        kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    else:
        bounded = {"safe_gate": True, "lower_bound": lower_bound} if lower_bound else {}
        kernel = functools.partial(importlib.import_module("fla.ops.kda").chunk_kda, **bounded)
    with pytorch.load().no_grad():
        results = kernel(
            *batch[:5], initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
        )
    return tuple(results)
