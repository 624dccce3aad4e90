"""What the example models are made of, apart from attention. Activations are float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

Weights = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Multiplies `[N, inputs]` by a checkpoint's `[outputs, inputs]`, in the weight's dtype."""
    x = x.astype(weight.dtype)
    return jnp.einsum("ni,oi->no", x, weight, preferred_element_type=jnp.float32)


def rms_norm(x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
    """Normalises the last axis."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * gain


def rotary_frequencies(theta: float, size: int) -> np.ndarray:
    """Returns the angle per token of each pair among `size` channels, in float64."""
    return theta ** (-np.arange(0, size, 2) / size)


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """The rotary embedding. It turns channel i of the first half with channel i of the second."""
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def mlp(x: jax.Array, w: Weights, eps: float) -> jax.Array:
    """Returns what the second half of a layer adds to its input."""
    h = rms_norm(x, w["post_attention_layernorm"], eps)
    gated = jax.nn.silu(linear(h, w["mlp.gate_proj"])) * linear(h, w["mlp.up_proj"])
    return linear(gated, w["mlp.down_proj"])


def in_blocks(function: Callable[..., Any], size: int | None, *arrays: jax.Array) -> Any:
    """Calls a function of independent rows on blocks of so many, or else on them all at once.

    XLA picks a matmul's and a reduction's order of sums by shape. Blocks give it one shape in any
    batch, and the barriers keep it from fusing them with what differs around them.
    """
    if size is None:
        return function(*arrays)

    @jax.checkpoint  # Otherwise `jax.grad` would save values, and so change the fusions.
    def one(block: list[jax.Array]) -> Any:
        return lax.optimization_barrier(function(*lax.optimization_barrier(block)))

    count = len(arrays[0])
    padded = (jnp.pad(x, [(0, -count % size), *[(0, 0)] * (x.ndim - 1)]) for x in arrays)
    found = lax.map(one, [x.reshape(-1, size, *x.shape[1:]) for x in padded])
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], found)


def mlp_shapes(width: int, inner: int) -> Shapes:
    """Returns the shapes of `mlp`'s weights."""
    return {
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }


def draw(rng: np.random.RandomState, shapes: Shapes, dtype: DTypeLike, *stack: int) -> Weights:
    """Returns random gains near 1 and matrices that keep a unit variance, all exact in bfloat16."""

    def one(shape: tuple[int, ...]) -> jax.Array:
        values = rng.uniform(-1, 1, (*stack, *shape))
        values = 1 + values / 2 if len(shape) == 1 else values * (3 / shape[-1]) ** 0.5
        return jnp.asarray(values.astype(np.float32).astype(jnp.bfloat16).astype(dtype))

    return {name: one(shape) for name, shape in shapes.items()}
