"""A Llama-style model in plain JAX, whose attention runs through a paged cache."""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

import pallas_attn as pa
from examples import layers
from examples.layers import Shapes, Weights, linear, rms_norm

Attend = Callable[[jax.Array, pa.PagedKVCache, jax.Array | int], jax.Array]  # q, cache, layer.
_Mix = Callable[..., tuple[jax.Array, Any]]  # q, k, v, cache, layer. It returns a cache too.

_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_SERVED = {
    "model_type": ["llama"],
    "hidden_act": ["silu"],
    "rope_type": ["default", "llama3"],
    **dict.fromkeys(["attention_bias", "mlp_bias", "quantization_config"], (False,)),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json that matter here. The default sizes are SmolLM2-135M's."""

    vocab_size: int = 49152
    hidden_size: int = 576
    intermediate_size: int = 1536
    num_hidden_layers: int = 30
    num_attention_heads: int = 9
    num_key_value_heads: int = 3
    rms_norm_eps: float = 1e-6
    rope_theta: float = 100000.0
    eos_token_id: int | tuple[int, ...] = 2
    head_dim: int = 0  # By default, the heads divide hidden_size among them.
    tie_word_embeddings: bool = True
    llama3_rope: tuple[float, ...] | None = None  # The fields of _LLAMA3.

    # No checkpoint has these. They give a sampler and a trainer the same bits.
    invariant: bool = False  # For attention,
    block_rows: int | None = None  # and for all else: see `layers.in_blocks`.

    def __post_init__(self) -> None:
        if not self.head_dim:
            object.__setattr__(self, "head_dim", self.hidden_size // self.num_attention_heads)

    @property
    def outer_shapes(self) -> Shapes:
        """The shape of each weight outside the layers."""
        table = (self.vocab_size, self.hidden_size)
        head = {} if self.tie_word_embeddings else {"lm_head": table}
        return {"embed": table, "norm": (self.hidden_size,), **head}

    @property
    def layer_shapes(self) -> Shapes:
        """The shape of each weight in a layer, by its name in the checkpoint."""
        width = self.hidden_size
        q, kv = (n * self.head_dim for n in (self.num_attention_heads, self.num_key_value_heads))
        return {
            "input_layernorm": (width,),
            "self_attn.q_proj": (q, width),
            "self_attn.k_proj": (kv, width),
            "self_attn.v_proj": (kv, width),
            "self_attn.o_proj": (width, q),
            **layers.mlp_shapes(width, self.intermediate_size),
        }


def read_config(folder: pathlib.Path) -> Config:
    """Reads a checkpoint's settings, and refuses a model that this file would compute wrongly."""
    import transformers

    try:
        fields = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
        generation = transformers.GenerationConfig()
        if (folder / "generation_config.json").exists():
            generation = transformers.GenerationConfig.from_pretrained(folder)
    except Exception as error:  # Its errors share no other base class.
        raise SystemExit(f"Cannot read the settings in {folder}: {error}") from None
    fields |= fields.get("rope_parameters") or {}
    for name, values in _SERVED.items():
        if (fields.get(name) or values[0]) not in values:
            wanted = " or ".join(map(str, values))
            raise SystemExit(f"This example needs {name} = {wanted}, got {fields[name]}.")
    if fields["rope_type"] == "llama3":
        fields["llama3_rope"] = tuple(fields[name] for name in _LLAMA3)
    fields["eos_token_id"] = _all_of(fields["eos_token_id"], generation.eos_token_id)
    return Config(
        **{f.name: fields[f.name] for f in dataclasses.fields(Config) if f.name in fields}
    )


def _all_of(*ids: int | list[int] | None) -> int | tuple[int, ...]:
    """A chat model may list its end-of-turn token in only one of its two files."""
    found = sorted({int(token) for x in ids if x is not None for token in np.ravel(x)})
    return found[0] if len(found) == 1 else tuple(found)


def load(folder: pathlib.Path, dtype: DTypeLike = jnp.bfloat16) -> tuple[Config, Weights]:
    """Reads a checkpoint in Hugging Face's format, and stacks its layers."""
    from safetensors.numpy import load_file

    config = read_config(folder)
    tensors: dict[str, np.ndarray] = {}
    for file in sorted(folder.glob("model*.safetensors")):
        tensors |= load_file(file)

    def read(name: str) -> np.ndarray:
        if f"{name}.weight" not in tensors:
            raise SystemExit(f"No model*.safetensors in {folder} has {name}.weight.")
        return tensors.pop(f"{name}.weight").astype(dtype, copy=False)

    def stacked(name: str) -> np.ndarray:
        return np.stack([read(f"model.layers.{i}.{name}") for i in range(config.num_hidden_layers)])

    names = {"embed": "model.embed_tokens", "norm": "model.norm", "lm_head": "lm_head"}
    weights: Weights = {name: read(names[name]) for name in config.outer_shapes}
    weights["layers"] = {name: stacked(name) for name in config.layer_shapes}
    return config, jax.device_put(weights)


def random_weights(config: Config, dtype: DTypeLike = jnp.bfloat16) -> Weights:
    """Returns weights that need no download, and write nonsense."""
    rng = np.random.RandomState(0)
    stacked = layers.draw(rng, config.layer_shapes, dtype, config.num_hidden_layers)
    return layers.draw(rng, config.outer_shapes, dtype) | {"layers": stacked}


def empty_cache(
    config: Config, num_pages: int, page_size: int, dtype: DTypeLike
) -> pa.PagedKVCache:
    """Returns one cache for all layers. An FP8 one needs no calibration."""
    shape = num_pages, page_size, config.num_key_value_heads, config.head_dim
    fp8 = jnp.dtype(dtype) == jnp.float8_e4m3fn
    return pa.PagedKVCache.zeros(
        *shape, dtype, per_token_scales=fp8, num_layers=config.num_hidden_layers
    )


def prefill(
    config: Config,
    weights: Weights,
    cache: pa.PagedKVCache,
    page_table: jax.Array,
    tokens: jax.Array,
    cu_lens: jax.Array,
    kv_lens: jax.Array | None = None,
) -> tuple[jax.Array, pa.PagedKVCache]:
    """Feeds each request its next tokens, packed. Returns the next logits and the cache.

    `kv_lens` count those tokens. By default they are whole prompts.
    """
    kv_lens = jnp.diff(cu_lens) if kv_lens is None else kv_lens
    requests, positions = pa.token_positions(kv_lens, cu_lens, num_tokens=len(tokens))
    slots = pa.token_slots(page_table, requests, positions, page_size=cache.page_size)

    def attend(q: jax.Array, cache: pa.PagedKVCache, layer: jax.Array | int) -> jax.Array:
        batch = page_table, kv_lens, cu_lens
        return pa.paged_prefill(q, cache, *batch, invariant=config.invariant, layer=layer)

    x, cache = _forward(config, weights, cache, tokens, positions, _appending(slots, attend))
    return _logits(config, weights, x[cu_lens[1:] - 1]), cache


def step(
    config: Config,
    weights: Weights,
    cache: pa.PagedKVCache,
    page_table: jax.Array,
    tokens: jax.Array,
    kv_lens: jax.Array,
    attend: Attend | None = None,
    *,
    shares_prefixes: bool = False,
) -> tuple[jax.Array, pa.PagedKVCache]:
    """Feeds each request one token, its `kv_lens`-th. Returns the next logits and the cache.

    A request of length 0 is idle: it writes nothing and reads nothing. `attend` replaces the
    attention, for comparisons. With `shares_prefixes`, pages that requests have in common are read
    once.
    """
    requests, positions = jnp.arange(len(tokens)), kv_lens - 1
    slots = pa.token_slots(page_table, requests, positions, page_size=cache.page_size)
    in_plan, in_call = (page_table, None) if shares_prefixes else (None, page_table)
    heads = config.num_attention_heads
    plan = pa.plan_decode(kv_lens, cache, num_q_heads=heads, page_table=in_plan)

    def decode(q: jax.Array, cache: pa.PagedKVCache, layer: jax.Array | int) -> jax.Array:
        return pa.paged_decode(q, cache, in_call, plan, invariant=config.invariant, layer=layer)

    mix = _appending(slots, attend or decode)
    x, cache = _forward(config, weights, cache, tokens, positions, mix)
    return _logits(config, weights, x), cache


def score(config: Config, weights: Weights, tokens: jax.Array, cu_lens: jax.Array) -> jax.Array:
    """Returns the logits that follow every token of packed sequences, as a trainer needs them."""
    _, positions = pa.token_positions(jnp.diff(cu_lens), cu_lens, num_tokens=len(tokens))

    def mix(q: jax.Array, k: jax.Array, v: jax.Array, *_: Any) -> tuple[jax.Array, None]:
        k, v = (x.astype(jnp.bfloat16) for x in (k, v))  # As the sampler's cache holds them.
        return pa.prefill(q, k, v, cu_q_lens=cu_lens, invariant=config.invariant), None

    x, _ = _forward(config, weights, None, tokens, positions, mix)
    return _logits(config, weights, x)


def logprobs(config: Config, logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns the log-probability of one token for each row of logits."""
    of_all = layers.in_blocks(jax.nn.log_softmax, config.block_rows, logits)
    return of_all[jnp.arange(len(tokens)), tokens]


def _appending(slots: jax.Array, attend: Attend) -> _Mix:
    """Leaves the new keys and values in `slots`, and then attends to the cache."""

    def mix(q: jax.Array, k: jax.Array, v: jax.Array, cache: Any, layer: Any) -> Any:
        cache = pa.append_kv(cache, k, v, slots, layer=layer)
        return attend(q, cache, layer), cache

    return mix


def _forward(
    config: Config, weights: Weights, cache: Any, tokens: jax.Array, positions: jax.Array, mix: _Mix
) -> tuple[jax.Array, Any]:
    """Runs tokens through every layer.

    Stacked layers go through `lax.scan`, and a list of them is unrolled. Either way the whole cache
    is handed from layer to layer and indexed by `layer=`, so it is never copied.
    """
    angles = positions[:, None, None] * _frequencies(config)

    def project(w: Weights, x: jax.Array, angles: jax.Array) -> tuple[jax.Array, ...]:
        h = rms_norm(x, w["input_layernorm"], config.rms_norm_eps)
        heads = (len(x), -1, config.head_dim)
        q, k, v = (linear(h, w[f"self_attn.{name}_proj"]).reshape(heads) for name in "qkv")
        return layers.rotate(q, angles).astype(weights["embed"].dtype), layers.rotate(k, angles), v

    def finish(w: Weights, x: jax.Array, attended: jax.Array) -> jax.Array:
        x += linear(attended.reshape(len(x), -1), w["self_attn.o_proj"])
        return x + layers.mlp(x, w, config.rms_norm_eps)

    def layer(carry: tuple[jax.Array, Any], numbered: tuple[Any, Weights]) -> tuple[Any, None]:
        (x, cache), (index, w) = carry, numbered
        q, k, v = layers.in_blocks(functools.partial(project, w), config.block_rows, x, angles)
        attended, cache = mix(q, k, v, cache, index)
        x = layers.in_blocks(functools.partial(finish, w), config.block_rows, x, attended)
        return (x, cache), None

    carry = weights["embed"][tokens].astype(jnp.float32), cache
    if not isinstance(weights["layers"], list):
        return lax.scan(layer, carry, (jnp.arange(config.num_hidden_layers), weights["layers"]))[0]
    for numbered in enumerate(weights["layers"]):
        carry, _ = layer(carry, numbered)
    return carry


def _logits(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    head = weights["embed" if config.tie_word_embeddings else "lm_head"]

    def project(x: jax.Array) -> jax.Array:
        return linear(rms_norm(x, weights["norm"], config.rms_norm_eps), head)

    return layers.in_blocks(project, config.block_rows, x)


def _frequencies(config: Config) -> np.ndarray:
    frequencies = layers.rotary_frequencies(config.rope_theta, config.head_dim)
    if config.llama3_rope:  # It slows the channels that turn only a few times in the context.
        factor, low, high, context = config.llama3_rope
        frequencies *= np.interp(frequencies * context / (2 * np.pi), [low, high], [1 / factor, 1])
    return frequencies.astype(np.float32)
