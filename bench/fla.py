"""flash-linear-attention's KDA kernels, called on JAX's arrays through PyTorch.

They get q, k and v already split and the gates already activated, which is their fastest form.
"""

import importlib
import importlib.util
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Activated(NamedTuple):
    """FLA's arguments. Tokens are `[B, T, ...]`."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any
    slots: Any


def obstacle(*, on_gpu: bool) -> str | None:
    """Says why FLA cannot run here, or returns None."""
    if not on_gpu:
        return "needs a GPU"
    missing = [name for name in ("torch", "fla") if not importlib.util.find_spec(name)]
    return "needs PyTorch and fla-core" if missing else None


def activate(batch: Any, lower_bound: float | None) -> Activated:
    """Turns a split `kda.Batch` into FLA's arguments, with a log-decay for each channel."""
    q, k, v = batch.qkv
    x = (batch.a.astype(jnp.float32) + batch.dt_bias[None, None]).reshape(*batch.b.shape, -1)
    rate = jnp.exp(batch.A_log)[None, None, :, None]
    g = lower_bound * jax.nn.sigmoid(rate * x) if lower_bound else -rate * jax.nn.softplus(x)
    g = jnp.broadcast_to(g, (*batch.b.shape, k.shape[-1])).astype(batch.a.dtype)
    beta = jax.nn.sigmoid(batch.b)
    # FLA reads a slot for every token. One slot in every column keeps the last state.
    slots = jnp.broadcast_to(batch.slots.reshape(len(q), -1), q.shape[:2])
    return Activated(q, k, v, g, beta, slots)


def decode(state: jax.Array, batch: Activated, *, layout: str) -> Any:
    """Updates `state` behind JAX's back, so it must be a copy that nothing else reads."""
    torch = importlib.import_module("torch")
    kernels = importlib.import_module("fla.ops.kda.fused_recurrent")
    *tokens, slots = map(torch.from_dlpack, batch)
    out, _ = kernels.fused_recurrent_kda_fwd(
        *tokens,
        initial_state=torch.from_dlpack(state),
        ssm_state_indices=slots,
        state_v_first=layout == "vk",
        use_qk_l2norm_in_kernel=True,
    )
    torch.cuda.synchronize()
    return jnp.from_dlpack(out), state


def prefill(state: jax.Array, batch: Activated, *, bounded: bool) -> Any:
    """It has no pool, so `state` holds the requests' own, as "kv"."""
    torch = importlib.import_module("torch")
    with torch.no_grad():
        results = importlib.import_module("fla.ops.kda").chunk_kda(
            *map(torch.from_dlpack, batch[:5]),
            initial_state=torch.from_dlpack(state),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            safe_gate=bounded,
        )
    torch.cuda.synchronize()
    return tuple(map(jnp.from_dlpack, results))
