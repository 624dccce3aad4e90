"""The latent cache of multi-head latent attention (MLA)."""

import dataclasses
import json
import math
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_attn.cache import ds_mla, layouts
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.core import checks

Format = Literal["plain", "fp8_ds_mla"]

_DTYPES = {"plain": checks.KV_DTYPES, "fp8_ds_mla": (jnp.dtype(jnp.uint8),)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LatentCache:
    """One KV head, stored once: a row is a token's key, and its first channels are the value.

    It is a pytree whose `value_dim` and `format` are static. A cache of several layers has one
    more leading axis on both arrays, and each call names its `layer=`. Shapes are checked when the
    cache is used, not here, so a tree of partition specs can be built the same way.

    Attributes:
      rows: `[pages, page_size, W]`, in any dtype of a `PagedKVCache`. A row is the
        latent, and then the rotary part of the key.
      value_dim: The size of the latent, such as 512 of DeepSeek's 576. None means all of a row.
      scale: If quantised: a row is its stored value times this. float32, shaped `[]` or
        `[pages, page_size]`. None means 1. Per-token scales must not be negative.
      format: How a row is stored. "plain" is one number for each channel. With "fp8_ds_mla",
        `rows` is uint8 `[pages, page_size, 656]`, as vLLM holds DeepSeek V3.2's cache. Such a
        row has 576 channels and its own scales. Pass `value_dim=512` with it.
    """

    rows: jax.Array
    value_dim: int | None = dataclasses.field(default=None, metadata={"static": True})
    scale: jax.Array | None = None
    format: Format = dataclasses.field(default="plain", metadata={"static": True})

    def __post_init__(self) -> None:
        if self.value_dim is not None:
            object.__setattr__(self, "value_dim", checks.count("value_dim", self.value_dim))
        _check_format(self.format)

    @classmethod
    def zeros(
        cls,
        num_pages: int,
        page_size: int,
        width: int,
        dtype: DTypeLike,
        *,
        value_dim: int | None = None,
        per_token_scales: bool = False,
        num_layers: int | None = None,
        format: Format = "plain",
    ) -> "LatentCache":
        """Returns an empty cache.

        Args:
          num_pages: The pages in each layer.
          page_size: Tokens per page.
          width: The channels of a row: `kv_lora_rank + qk_rope_head_dim`.
          dtype: bfloat16, float16, float32, float8_e4m3fn, float8_e5m2 or int8. For
            "fp8_ds_mla" it is uint8, and the width 576.
          value_dim: Those that are the value, `kv_lora_rank`. By default, all.
          per_token_scales: Gives a quantised cache scales that `append_latent` fills in.
          num_layers: Adds a leading layer axis.
          format: How a row is stored.

        >>> import jax.numpy as jnp, pallas_attn as pa
        >>> pa.LatentCache.zeros(8, 64, 576, jnp.bfloat16, value_dim=512).rows.shape
        (8, 64, 576)
        """
        _check_format(format)
        dtype = checks.dtype_option(f'dtype, with format="{format}",', dtype, _DTYPES[format])
        layouts.check_per_token_scales(per_token_scales, dtype)
        layers = () if num_layers is None else (checks.count("num_layers", num_layers),)
        pages = checks.count("num_pages", num_pages), checks.count("page_size", page_size)
        width = checks.count("width", width)
        if value_dim is not None:
            _check_value_dim(checks.count("value_dim", value_dim), width)
        if format == "fp8_ds_mla" and width != ds_mla.WIDTH:
            raise ValueError(
                f'width must be {ds_mla.WIDTH} with format="fp8_ds_mla", got {width}. It counts '
                f"the channels of a row, which take {ds_mla.ROW_BYTES} bytes."
            )
        stored = ds_mla.ROW_BYTES if format == "fp8_ds_mla" else width
        rows = jnp.zeros((*layers, *pages, stored), dtype)
        scale = jnp.ones(rows.shape[:-1], jnp.float32) if per_token_scales else None
        return cls(rows, value_dim, scale, format)

    @property
    def num_pages(self) -> int:
        """The number of pages in one layer."""
        return describe_latent(self).num_pages

    @property
    def page_size(self) -> int:
        """The number of tokens in a page."""
        return describe_latent(self).page_size

    @property
    def width(self) -> int:
        """The channels of a row, and so of a query head."""
        return describe_latent(self).head_dim

    @property
    def num_layers(self) -> int | None:
        """The length of the layer axis, or None if there is none."""
        return describe_latent(self).num_layers

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the pool."""
        return describe_latent(self).dtype


# Exported programs store this name and the static fields, so neither may change.
jax.export.register_pytree_node_serialization(
    LatentCache,
    serialized_name="pallas_attn.LatentCache",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
)


def describe_latent(cache: LatentCache) -> CacheSpec:
    """Checks that a cache's arrays agree, and returns what is static about it."""
    rows = cache.rows
    checks.is_array("cache.rows", rows)
    _check_dtype(rows.dtype, cache.format)
    is_ds_mla = cache.format == "fp8_ds_mla"
    axes = ("pages", "page_size", ds_mla.ROW_BYTES if is_ds_mla else "W")
    checks.shape("cache.rows", rows, axes, ("layer", *axes), why="it has no axis of heads")
    if not math.prod(rows.shape):
        raise ValueError(f"cache.rows must not have an empty axis, got {list(rows.shape)}.")
    *layers, num_pages, page_size, stored = rows.shape
    width = ds_mla.WIDTH if is_ds_mla else stored
    spec = CacheSpec(
        layout="latent",
        dtype=jnp.dtype(rows.dtype),
        num_layers=layers[0] if layers else None,
        num_pages=num_pages,
        page_size=page_size,
        num_kv_heads=1,
        head_dim=width,
        value_dim=cache.value_dim or width,
    )
    _check_value_dim(spec.value_dim, width)
    layouts.check_scale("cache.scale", cache.scale, spec, why="per tensor or per token")
    return spec


def _check_format(format: str) -> None:
    if format not in get_args(Format):
        raise ValueError(f'format must be "plain" or "fp8_ds_mla", got {format!r}.')


def _check_dtype(dtype: np.dtype, format: Format) -> None:
    if format == "plain" and dtype == jnp.uint8:
        raise ValueError(
            f"cache.rows is uint8. If its rows are DeepSeek's {ds_mla.ROW_BYTES} bytes, pass "
            'format="fp8_ds_mla". If they are FP8 numbers, pass rows.view(jnp.float8_e4m3fn).'
        )
    if format == "fp8_ds_mla" and dtype != jnp.uint8:
        raise ValueError(
            f'cache.rows must have dtype uint8 with format="fp8_ds_mla", got {dtype.name}. '
            "Pass rows.view(jnp.uint8), which keeps the bytes."
        )
    checks.dtype("cache.rows", dtype, _DTYPES[format])


def _check_value_dim(value_dim: int, width: int) -> None:
    if value_dim > width:
        raise ValueError(
            f"value_dim must be at most the {width} channels of a row, whose first ones are the "
            f"value, got {value_dim}. Pass the model's kv_lora_rank."
        )
