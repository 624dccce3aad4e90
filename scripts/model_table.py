"""Writes the table of model families into the docs: `python -m scripts.model_table`.

Each family lists its kinds of layer. Their calls are built here, and the library's own predicates
say which back end serves each.
"""

import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from tabulate import tabulate

import pallas_attn as pa
from scripts import marks
from scripts.support_table import unsupported

PAGE = pathlib.Path(__file__).parents[1] / "docs/models.md"

Calls = dict[str, Callable[[], Any]]  # By the name of the function.

_REQUESTS = 8
_TOKENS = 256
_PAGES = 64


def _zeros(*shape: int) -> Any:
    return jnp.zeros(shape, jnp.bfloat16)


def _ints(*shape: int) -> Any:
    return jnp.zeros(shape, jnp.int32)


def _paged_calls(
    cache: Callable[[], Any], heads: int, size: int, key_ranges: bool = False, **options: Any
) -> Calls:
    def keywords(tokens: int) -> Any:
        return options | {"key_ranges": (_ints(tokens), _ints(tokens)) if key_ranges else None}

    def decode() -> Any:
        batch = _ints(_REQUESTS, _PAGES), _ints(_REQUESTS)
        q = _zeros(_REQUESTS, heads, size)
        return pa.paged_decode(q, cache(), *batch, **keywords(_REQUESTS))

    def prefill() -> Any:
        batch = _ints(_REQUESTS, _PAGES), _ints(_REQUESTS), _ints(_REQUESTS + 1)
        return pa.paged_prefill(_zeros(_TOKENS, heads, size), cache(), *batch, **keywords(_TOKENS))

    return {"paged_decode": decode, "paged_prefill": prefill}


@dataclasses.dataclass(frozen=True)
class Grouped:
    """A layer with an ordinary cache."""

    heads: int
    kv_heads: int
    size: int
    value_size: int | None = None
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    key_ranges: bool = False

    def __str__(self) -> str:
        sizes = f"{self.size}/{self.value_size}" if self.value_size else self.size
        names = "window", "key_ranges", "soft_cap", "sinks"
        options = [f"`{name}`" for name in names if getattr(self, name)]
        return ", ".join([f"{self.heads}/{self.kv_heads} of {sizes}", *options])

    def calls(self) -> Calls:
        """Returns its calls."""
        shape = _PAGES, 16, self.kv_heads, self.size, jnp.bfloat16
        cache = functools.partial(pa.PagedKVCache.zeros, *shape, value_dim=self.value_size)
        sinks = jnp.zeros(self.heads) if self.sinks else None
        options = {"window": self.window, "soft_cap": self.soft_cap, "sinks": sinks}
        return _paged_calls(cache, self.heads, self.size, self.key_ranges, **options)


@dataclasses.dataclass(frozen=True)
class Latent:
    """A layer with a latent cache. `size` and `value_size` are those of an expanded head."""

    heads: int
    latent: int = 512
    size: int = 192
    value_size: int = 128

    def __str__(self) -> str:
        return f"{self.heads} on a latent of {self.latent}+64, or of {self.size}/{self.value_size}"

    def calls(self) -> Calls:
        """Returns its calls, absorbed and expanded."""
        width = self.latent + 64
        shape = _PAGES, 64, width, jnp.bfloat16
        cache = functools.partial(pa.LatentCache.zeros, *shape, value_dim=self.latent)

        def expanded() -> Any:
            q, v = (_zeros(1, _TOKENS, self.heads, n) for n in (self.size, self.value_size))
            return pa.prefill(q, q, v)

        return _paged_calls(cache, self.heads, width, scale=0.1) | {"prefill": expanded}


@dataclasses.dataclass(frozen=True)
class Sparse:
    """A layer that selects its tokens. It has a latent of that `size`, unless it has `kv_heads`."""

    heads: int
    size: int = 576
    kv_heads: int | None = None
    index: tuple[int, int] = (64, 128)
    top_k: int = 2048
    sinks: bool = False

    def __str__(self) -> str:
        heads = f"{self.heads} on a latent of 512+{self.size - 512}"
        if self.kv_heads:
            heads = f"{self.heads}/{self.kv_heads} of {self.size}"
        index = f"an index of {self.index[0]} of {self.index[1]}"
        return ", ".join([heads, index, *["`sinks`"] * self.sinks])

    def calls(self) -> Calls:
        """Returns its calls, which serve chunks and decode alike."""

        def select() -> Any:
            cache = pa.LatentCache.zeros(_PAGES, 64, self.index[1], jnp.bfloat16)
            rows = _ints(_REQUESTS, _PAGES), _ints(_TOKENS), _ints(_TOKENS)
            return pa.select_tokens(_zeros(_TOKENS, *self.index), cache, *rows, top_k=self.top_k)

        def attend() -> Any:
            cache: Any = pa.LatentCache(_zeros(_PAGES, 64, self.size), 512)
            if self.kv_heads:
                cache = pa.PagedKVCache.zeros(_PAGES, 16, self.kv_heads, self.size, jnp.bfloat16)
            q = _zeros(_TOKENS, self.heads, self.size)
            rows = _ints(_REQUESTS, _PAGES), _ints(_TOKENS, self.top_k), _ints(_TOKENS)
            sinks = jnp.zeros(self.heads) if self.sinks else None
            return pa.sparse_decode(q, cache, *rows, scale=0.1, sinks=sinks)

        return {"select_tokens": select, "sparse_decode": attend}


@dataclasses.dataclass(frozen=True)
class Recurrent:
    """A layer of KDA, or of Gated DeltaNet if its gate is `per_head`."""

    key_heads: int
    value_heads: int
    per_head: bool = False
    k_dim: int = 128
    v_dim: int = 128
    allow_neg_eigval: bool = False

    def __str__(self) -> str:
        kind = "Gated DeltaNet" if self.per_head else "KDA"
        sizes = f"{self.k_dim}/{self.v_dim}" if self.k_dim != self.v_dim else self.k_dim
        option = ", `allow_neg_eigval`" * self.allow_neg_eigval
        return f"{kind} {self.key_heads}/{self.value_heads} of {sizes}{option}"

    def calls(self) -> Calls:
        """Returns its calls."""
        heads = self.value_heads
        gate = (heads,) if self.per_head else (heads, self.k_dim)
        channels = 2 * self.key_heads * self.k_dim + heads * self.v_dim

        def convolve() -> Any:
            pool = _zeros(_REQUESTS, 3, channels), _ints(_REQUESTS)
            return pa.causal_conv(_zeros(_REQUESTS, channels), _zeros(channels, 1, 4), *pool)

        def recur(function: Any, rows: int, *cu_lens: Any) -> Any:
            tokens = _zeros(rows, channels), _zeros(rows, *gate), _zeros(rows, heads)
            pool = jnp.zeros((_REQUESTS, heads, self.v_dim, self.k_dim)), _ints(_REQUESTS)
            weights = {"A_log": jnp.zeros(heads), "dt_bias": jnp.zeros(gate)}
            return function(
                *tokens, *pool, *cu_lens, **weights, allow_neg_eigval=self.allow_neg_eigval
            )

        return {
            "causal_conv": convolve,
            "kda_packed_decode": lambda: recur(pa.kda_packed_decode, _REQUESTS),
            "kda_packed_prefill": lambda: recur(
                pa.kda_packed_prefill, _TOKENS, _ints(_REQUESTS + 1)
            ),
        }


FAMILIES: dict[str, list[Grouped | Latent | Sparse | Recurrent]] = {
    "Llama 3, Qwen3": [Grouped(32, 8, 128)],
    "Mistral 7B": [Grouped(32, 8, 128, window=4096)],
    "gpt-oss": [Grouped(64, 8, 64, sinks=True), Grouped(64, 8, 64, window=128, sinks=True)],
    "Gemma 2": [Grouped(8, 4, 256, soft_cap=50.0), Grouped(8, 4, 256, window=4096, soft_cap=50.0)],
    "Gemma 4": [Grouped(8, 4, 512), Grouped(8, 4, 256, window=512)],
    "Gemma 4 with images": [Grouped(8, 4, 512), Grouped(8, 4, 256, key_ranges=True)],
    "Llama 4": [Grouped(40, 8, 128), Grouped(40, 8, 128, key_ranges=True)],
    "MiMo V2 Flash": [Grouped(64, 4, 192, 128), Grouped(64, 8, 192, 128, window=129, sinks=True)],
    "DeepSeek V3, R1": [Latent(128)],
    "DeepSeek V3.2": [Sparse(128)],
    "DeepSeek V4": [Sparse(64, 512, top_k=512, sinks=True)],
    "GLM-5, Mistral Large 4": [Sparse(64, index=(32, 128))],
    "GLM-5.3 Flash (its sparse layers)": [Sparse(64, 512, index=(32, 128))],
    "Hy4": [Sparse(32, index=(16, 128), sinks=True)],
    "Qwen4 (its QSA layers)": [Sparse(16, 256, kv_heads=2, index=(16, 256), top_k=512)],
    "Kimi K2": [Latent(64)],
    "GLM (`glm4_moe_lite`)": [Latent(20, size=256, value_size=256)],
    "Mistral Small 4": [Latent(32, latent=256, size=128)],
    "Kimi Linear, Ling 3.0 Flash": [Latent(32), Recurrent(32, 32)],
    "Qwen3-Next": [Grouped(16, 2, 256), Recurrent(16, 32, per_head=True)],
    "Qwen3.5": [Grouped(16, 4, 256), Recurrent(16, 32, per_head=True)],
    "OLMo Hybrid": [
        Grouped(30, 30, 128),
        Recurrent(30, 30, per_head=True, k_dim=96, v_dim=192, allow_neg_eigval=True),
    ],
}


def calls_of(family: str) -> list[tuple[str, Callable[[], Any]]]:
    """Returns every call of a family's layers, each with its function's name."""
    return [call for layer in FAMILIES[family] for call in layer.calls().items()]


def _served_by(family: str, *kernels: str) -> str:
    """Names the back ends that a family's calls get, on a card that has the given kernels."""
    chosen = []
    for _, call in calls_of(family):
        reasons: Any = unsupported(call)
        chosen.append(next((x.title() for x in kernels if reasons[x] is None), "XLA"))
    return ", ".join(dict.fromkeys(chosen))


def render() -> str:
    """Returns the table."""
    rows = []
    for family, layers in FAMILIES.items():
        names = dict.fromkeys(f"`{name}`" for name, _ in calls_of(family))
        served = _served_by(family, "mosaic", "triton"), _served_by(family, "triton")
        rows.append((family, "; ".join(map(str, layers)), ", ".join(names), *served))
    headers = "Family", "Heads of its layers", "Calls", "On Hopper", "On other GPUs"
    return tabulate(rows, headers, tablefmt="github") + "\n"


def current_page() -> str:
    """Returns the page, with the table between its markers."""
    return marks.fill(PAGE.read_text(), "models", render())


if __name__ == "__main__":
    PAGE.write_text(current_page())
