"""Where each cache layout keeps a token."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.cache import ds_mla
from pallas_attn.core import checks
from pallas_attn.core.integers import divide

Layout = Literal["NHD", "HND", "heads_first", "interleaved", "vectorized"]
LAYOUTS: tuple[str, ...] = get_args(Layout)
Side = Literal["k", "v"]

# The axes of one layer of each pool. "a/x" and "a%x" are the two halves of an axis that is cut
# into 16-byte vectors of x elements.
_AXES = {
    "NHD": ("page", "token", "head", "channel"),
    "HND": ("page", "head", "token", "channel"),
    "heads_first": ("head", "page", "token", "channel"),
    "interleaved": ("page", "token", "head", "channel"),
    "vectorized": ("page", "head", "channel/x", "token", "channel%x"),
    "latent": ("page", "token", "channel"),  # That of a `LatentCache`, whose one pool has one head.
}
PLAIN_V = ("page", "head", "channel", "token")
TRANSPOSED_V = ("page", "head", "token/x", "channel", "token%x")


def check_layout(layout: str) -> None:
    """Requires the name of a layout."""
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, LAYOUTS))}, got {layout!r}.")


def key_axes(layout: Layout) -> tuple[str, ...]:
    """Returns the axes of one layer of the key pool."""
    return _AXES[layout]


@dataclasses.dataclass(frozen=True)
class Stride:
    """Index i of an axis lies `i // vector * outer + i % vector` elements along."""

    outer: int
    vector: int = 1


@dataclasses.dataclass(frozen=True)
class Strides:
    """Where a pool's elements lie, counted from its start."""

    first: int
    layer: int
    page: int
    head: int
    token: Stride
    channel: Stride


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """Everything static about a cache."""

    layout: Layout | Literal["latent"]
    dtype: np.dtype
    num_layers: int | None
    num_pages: int
    page_size: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    transposed_v: bool = False

    @property
    def is_latent(self) -> bool:
        """Whether a value is the first `value_dim` channels of its key."""
        return self.layout == "latent"

    @property
    def is_quantized(self) -> bool:
        """Whether a channel takes one byte. Only such a cache can have arrays of scales."""
        return self.dtype in checks.QUANTIZED

    @property
    def is_ds_mla(self) -> bool:
        """Whether the pool holds the bytes of that format, whose rows bring their own scales."""
        return self.dtype == jnp.uint8

    @property
    def sides(self) -> tuple[Side, ...]:
        """What a token stores. A latent's value is part of its key."""
        return ("k",) if self.is_latent else ("k", "v")

    @property
    def vector(self) -> int:
        """The x of the vectorized layout."""
        return 16 // self.dtype.itemsize

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The shape that precedes one layer's, in the pools and the scales."""
        return () if self.num_layers is None else (self.num_layers,)

    def axes(self, side: Side) -> tuple[str, ...]:
        """Returns the axes of one layer of the pool that holds `side`."""
        if self.layout == "vectorized" and side == "v":
            return TRANSPOSED_V if self.transposed_v else PLAIN_V
        return _AXES[self.layout]

    def channels(self, side: Side) -> int:
        """Returns the head size of `side`."""
        return self.head_dim if side == "k" else self.value_dim

    def stored_channels(self, side: Side) -> int:
        """Returns the elements of a row in the pool that holds `side`."""
        if self.is_ds_mla:
            return ds_mla.ROW_BYTES
        return self.head_dim if self.is_latent else self.channels(side)

    def pool_shape(self, side: Side) -> tuple[int, ...]:
        """Returns the shape of the pool that holds `side`."""
        sizes = {
            "page": self.num_pages,
            "token": self.page_size,
            "head": self.num_kv_heads * (2 if self.layout == "interleaved" else 1),
            "channel": self.stored_channels(side),
        }
        for axis in ("token", "channel"):
            sizes |= {f"{axis}/x": sizes[axis] // self.vector, f"{axis}%x": self.vector}
        return (*self.layer_shape, *(sizes[axis] for axis in self.axes(side)))

    def strides(self, side: Side) -> Strides:
        """Returns where the pool that holds `side` keeps it."""
        shape = self.pool_shape(side)[len(self.layer_shape) :]
        steps = {axis: math.prod(shape[i + 1 :]) for i, axis in enumerate(self.axes(side))}
        token, channel = (
            Stride(steps[axis]) if axis in steps else Stride(steps[f"{axis}/x"], self.vector)
            for axis in ("token", "channel")
        )
        first = 0
        head = steps.get("head", 0)
        if self.layout == "interleaved":
            first = head * (side == "v")
            head = 2 * head
        return Strides(first, math.prod(shape), steps["page"], head, token, channel)

    def scale_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Returns the shapes of a per-tensor scale, any per-head one, and a per-token one."""
        if self.is_latent:
            return self.layer_shape, (*self.layer_shape, self.num_pages, self.page_size)
        per_token = (self.num_pages, self.num_kv_heads, self.page_size)
        return tuple((*self.layer_shape, *s) for s in ((), (self.num_kv_heads,), per_token))

    def row_index(self, side: Side, page: Any, token: Any, head: Any) -> tuple[Any, ...]:
        """Indexes whole rows in one layer, with `slice(None)` for each axis of channels."""
        if self.layout == "interleaved":
            head = 2 * head + (side == "v")
        at = {"page": page, "token": token, "head": head}
        if "token/x" in self.axes(side):
            at["token/x"], at["token%x"] = divide(token, self.vector)
        return tuple(at.get(axis, slice(None)) for axis in self.axes(side))

    def row_number(self, side: Side, layer: Any, page: Any, token: Any, head: Any) -> Any:
        """Returns a row's place among all those of its pool, unless the layout is vectorized."""
        strides = self.strides(side)
        size = self.stored_channels(side)
        first = strides.first // size + layer * (strides.layer // size)
        first += head * (strides.head // size)
        return page * (strides.page // size) + token * (strides.token.outer // size) + first

    def scale_number(self, layer: Any, page: Any, token: Any, head: Any) -> Any:
        """Returns the same for a per-token scale."""
        return ((layer * self.num_pages + page) * self.num_kv_heads + head) * self.page_size + token

    def token_index(self, side: Side, page: jax.Array, token: jax.Array) -> tuple[jax.Array, ...]:
        """Indexes `[N, 1]` or `[N, Hkv]` tokens of one layer, which come out as `[N, Hkv, D]`.

        The indexed axes are always the leading ones, in order. XLA transposes the whole pool
        to serve any other gather or scatter.
        """
        head = jnp.arange(self.num_kv_heads)[None, :]
        if self.layout != "vectorized":
            return self.row_index(side, page, token, head)[:-1]
        channel = jnp.arange(self.channels(side))[None, None, :]
        at = {"page": page[..., None], "token": token[..., None], "head": head[..., None]}
        at["channel"] = channel
        for axis in ("token", "channel"):
            at[f"{axis}/x"], at[f"{axis}%x"] = divmod(at[axis], self.vector)
        return tuple(at[axis] for axis in self.axes(side))

    def scale_rank(self, scale: Any) -> int:
        """Returns 0 for a per-tensor scale, 1 for a per-head one and 3 for a per-token one."""
        rank = max(len(scale.shape) - len(self.layer_shape), 0)
        return 3 if rank and self.is_latent else rank

    def per_token(self, scale: Any) -> bool:
        """Says whether `scale`, which may be None, holds a value for each token."""
        return scale is not None and self.scale_rank(scale) == 3

    def scale_index(
        self, scale: Any, layer: Sequence[Any], head: Any, page: Any = None, token: Any = None
    ) -> tuple[Any, ...]:
        """Indexes a scale of any kind. `layer` is empty for a cache of one layer."""
        if not scale.shape:
            return ()
        per_token = (page, token) if self.is_latent else (page, head, token)
        return (*layer, *{0: (), 1: (head,), 3: per_token}[self.scale_rank(scale)])


def check_scale(name: str, scale: Any, spec: CacheSpec, *, why: str) -> None:
    """Requires None, or a scale that fits the cache."""
    if scale is None:
        return
    checks.is_array(name, scale)
    if spec.is_ds_mla:
        raise ValueError(f'{name} must be None, since rows of "fp8_ds_mla" hold their own scales.')
    if not spec.is_quantized:
        raise ValueError(
            f"{name} is for FP8 and int8 caches, but this is {spec.dtype.name}. Pass None."
        )
    checks.dtype(name, scale.dtype, (jnp.dtype(jnp.float32),))
    checks.shape(name, scale, *dict.fromkeys([(), *spec.scale_shapes()]), why=why)


def check_per_token_scales(wanted: bool, dtype: np.dtype) -> None:
    """Requires a quantised dtype of a new cache that is to have per-token scales."""
    if wanted and dtype not in checks.QUANTIZED:
        names = " or ".join(x.name for x in checks.QUANTIZED)
        raise ValueError(f"per_token_scales needs dtype {names}, got {dtype.name}.")
