"""What hybrid models share: their memory, a step's requests, and the library's calls on those.

A request holds pages for the attention layers, and one slot in the pools of the recurrent layers.
All are updated in place.
"""

import abc
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import pallas_attn as pa
from examples import layers
from examples.layers import Shapes, Weights, linear, rms_norm

KDA, ATTENTION = "linear_attention", "full_attention"
PAGE_SIZE = 16


class Memory(NamedTuple):
    """What the model keeps of its requests. Each array has an axis for the layers of its kind."""

    cache: Any  # A `LatentCache` or a `PagedKVCache`.
    states: jax.Array  # [layers, slots, HV, V, K]
    recent: jax.Array  # [layers, slots, width - 1, C]: the convolution's last inputs.


class Batch(NamedTuple):
    """One step's requests. An idle row has length 0 and slot -1."""

    tokens: Any  # [N], packed.
    cu_lens: Any  # [B + 1] offsets, or None to decode: then each request has N / B tokens.
    kv_lens: Any  # [B] lengths that count those tokens.
    page_table: Any  # [B, max_pages]
    state_slots: Any  # [B], or to check drafts a slot for each: [B, T].
    num_accepted: Any = None  # [B]: how many of the last drafts were kept.
    write_slots: Any = None  # [B]: where the new states go, if not in place. That forks them.

    @property
    def offsets(self) -> jax.Array:
        """`cu_lens`, in decode too."""
        if self.cu_lens is not None:
            return self.cu_lens
        return jnp.arange(0, len(self.tokens) + 1, len(self.tokens) // len(self.kv_lens))

    @property
    def fresh(self) -> jax.Array:
        """Which requests start here. Their slots may hold what an earlier request left."""
        return self.kv_lens == jnp.diff(self.offsets)

    @property
    def places(self) -> tuple[jax.Array, jax.Array]:
        """Each token's request and position."""
        return pa.token_positions(self.kv_lens, self.offsets, num_tokens=len(self.tokens))

    @property
    def cache_slots(self) -> jax.Array:
        """Where the cache keeps each token."""
        return pa.token_slots(self.page_table, *self.places, page_size=PAGE_SIZE)

    def by_request(self, x: jax.Array) -> jax.Array:
        """Turns decode's `[N, ...]` into `[B, T, ...]`."""
        return x.reshape(len(self.kv_lens), -1, *x.shape[1:])


class Step(NamedTuple):
    """What a layer works on. `layer` counts those of its own kind."""

    memory: Memory
    batch: Batch
    layer: int

    def attend(self, q: jax.Array, cache: Any, **options: Any) -> tuple[jax.Array, Memory]:
        """Attends `[N, heads, D]` queries to the cache, to which their tokens were appended."""
        batch = self.batch
        keys = cache, batch.page_table, batch.kv_lens
        if batch.cu_lens is None:
            out = pa.paged_decode(batch.by_request(q), *keys, layer=self.layer, **options)
        else:
            out = pa.paged_prefill(q, *keys, batch.cu_lens, layer=self.layer, **options)
        return out.reshape(*q.shape[:2], -1), self.memory._replace(cache=cache)

    def recur(
        self, qkv: jax.Array, a: jax.Array, b: jax.Array, taps: jax.Array, **gate: jax.Array
    ) -> tuple[jax.Array, Memory]:
        """Runs the convolution, and then the recurrence. Returns `[N, HV, V]`."""
        memory, batch, layer = self
        picks = {"state_indices": batch.state_slots, "fresh": batch.fresh, "layer": layer}
        picks["write_indices"] = batch.write_slots
        recurrence: Any
        if batch.cu_lens is None:
            recurrence = pa.kda_packed_decode
            picks["num_accepted"] = batch.num_accepted
            qkv, a, b = map(batch.by_request, (qkv, a, b))
        else:
            recurrence = pa.kda_packed_prefill
            picks["cu_lens"] = batch.cu_lens
        qkv = qkv.astype(memory.recent.dtype)  # In 16 bits, prefill gets the tensor cores.
        qkv, recent = pa.causal_conv(qkv, taps, memory.recent, **picks)
        out, states = recurrence(qkv, a, b, memory.states, **picks, **gate)
        return out.reshape(-1, *out.shape[-2:]), memory._replace(states=states, recent=recent)


@dataclasses.dataclass(frozen=True)
class Model(abc.ABC):
    """A family's sizes, under the names that transformers gives them, and its layers."""

    vocab_size: int = 256
    hidden_size: int = 128
    intermediate_size: int = 256
    layer_types: tuple[str, ...] = (KDA, KDA, ATTENTION, KDA, ATTENTION)
    linear_conv_kernel_dim: int = 4
    rms_norm_eps: float = 1e-5

    @abc.abstractmethod
    def mixer_shapes(self, kind: str) -> Shapes:
        """Returns the shape of each weight that only one kind of layer has."""

    @property
    @abc.abstractmethod
    def state_shape(self) -> tuple[int, int, int]:
        """HV, V and K."""

    @abc.abstractmethod
    def empty_cache(self, num_pages: int, dtype: DTypeLike, num_layers: int) -> Any:
        """Returns the attention layers' cache."""

    @abc.abstractmethod
    def attention(self, w: Weights, x: jax.Array, step: Step) -> tuple[jax.Array, Memory]:
        """Returns what a layer with a cache adds to its input."""

    @abc.abstractmethod
    def recurrent(self, w: Weights, x: jax.Array, step: Step) -> tuple[jax.Array, Memory]:
        """Returns what a layer with a state adds to its input."""


def random_weights(config: Model, dtype: DTypeLike = jnp.bfloat16) -> Weights:
    """Returns weights whose states forget over tens to hundreds of tokens."""
    rng = np.random.RandomState(0)
    width = config.hidden_size
    table = config.vocab_size, width
    mlp = layers.mlp_shapes(width, config.intermediate_size)

    def layer(kind: str) -> Weights:
        shapes = {"input_layernorm": (width,)} | config.mixer_shapes(kind) | mlp
        drawn = layers.draw(rng, shapes, dtype)
        return {name: x * -8 if name.endswith("dt_bias") else x for name, x in drawn.items()}

    weights = layers.draw(rng, {"embed": table, "norm": (width,), "lm_head": table}, dtype)
    return weights | {"layers": list(map(layer, config.layer_types))}


def empty_memory(config: Model, num_pages: int, num_slots: int, dtype: DTypeLike) -> Memory:
    """Returns the pools. States are float32 whatever `dtype` the others have."""
    slots = config.layer_types.count(KDA), num_slots
    channels, width = config.mixer_shapes(KDA)["conv1d"]
    return Memory(
        config.empty_cache(num_pages, dtype, config.layer_types.count(ATTENTION)),
        states=jnp.zeros((*slots, *config.state_shape)),
        recent=jnp.zeros((*slots, width - 1, channels), dtype),
    )


@functools.partial(jax.jit, static_argnames="config", donate_argnames="memory")
def forward(
    config: Model, weights: Weights, memory: Memory, batch: Batch
) -> tuple[jax.Array, Memory]:
    """Returns the logits after every token, and the memory."""
    eps = config.rms_norm_eps
    x = weights["embed"][batch.tokens].astype(jnp.float32)
    for i, (kind, w) in enumerate(zip(config.layer_types, weights["layers"], strict=True)):
        mix = config.recurrent if kind == KDA else config.attention
        step = Step(memory, batch, config.layer_types[:i].count(kind))
        mixed, memory = mix(w, rms_norm(x, w["input_layernorm"], eps), step)
        x += mixed
        x += layers.mlp(x, w, eps)
    return linear(rms_norm(x, weights["norm"], eps), weights["lm_head"]), memory
