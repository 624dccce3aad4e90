"""The paged key-value cache."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_attn.cache import layouts
from pallas_attn.cache.layouts import CacheSpec, Layout
from pallas_attn.core import checks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PagedKVCache:
    """Pools of key and value pages. A pytree whose `layout` is static.

    | layout          | k and v                                                            |
    |-----------------|--------------------------------------------------------------------|
    | `"NHD"`         | `[pages, page_size, Hkv, D]`                                       |
    | `"HND"`         | `[pages, Hkv, page_size, D]`                                       |
    | `"heads_first"` | `[Hkv, pages, page_size, D]`                                       |
    | `"interleaved"` | k is `[pages, page_size, 2*Hkv, D]`, V in the odd heads; v is None |
    | `"vectorized"`  | k is `[pages, Hkv, D/x, page_size, x]`, with x elements in 16 bytes; |
    |                 | v is `[pages, Hkv, D, page_size]` or `[pages, Hkv, page_size/x, D, x]` |

    A cache of several layers has one more leading axis on every array, and each call names
    its `layer=`. Shapes are checked when the cache is used, not here, so a tree of partition
    specs can be built the same way.

    Attributes:
      k: The key pool: bfloat16, float16 or float32, or quantised to float8_e4m3fn, float8_e5m2
        or int8.
      v: The value pool, in the same dtype.
      k_scale: If quantised: a key is its stored value times this. float32, shaped `[]`,
        `[Hkv]` or `[pages, Hkv, page_size]` in every layout. None means 1.
      v_scale: The same for values. Per-token scales must not be negative.
      layout: The order of the pools' axes.
    """

    k: jax.Array
    v: jax.Array | None
    k_scale: jax.Array | None = None
    v_scale: jax.Array | None = None
    layout: Layout = dataclasses.field(default="NHD", metadata={"static": True})

    def __post_init__(self) -> None:
        layouts.check_layout(self.layout)

    @classmethod
    def zeros(
        cls,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        *,
        layout: Layout = "NHD",
        per_token_scales: bool = False,
        num_layers: int | None = None,
        value_dim: int | None = None,
    ) -> "PagedKVCache":
        """Returns an empty cache.

        Args:
          num_pages: The pages in each layer.
          page_size: Tokens per page.
          num_kv_heads: The number of key-value heads.
          head_dim: The size of a head.
          dtype: bfloat16, float16, float32, float8_e4m3fn, float8_e5m2 or int8.
          layout: The order of the pools' axes. "vectorized" gets the plain, 4-D value pool.
          per_token_scales: Gives a quantised cache scales that `append_kv` fills in.
          num_layers: Adds a leading layer axis.
          value_dim: The size of a value head, if it is not `head_dim`.

        >>> import jax.numpy as jnp, pallas_attn as pa
        >>> pa.PagedKVCache.zeros(8, 16, 2, 64, jnp.bfloat16, layout="HND").k.shape
        (8, 2, 16, 64)
        """
        layouts.check_layout(layout)
        spec = CacheSpec(
            layout=layout,
            dtype=checks.dtype_option("dtype", dtype, checks.KV_DTYPES),
            num_layers=None if num_layers is None else checks.count("num_layers", num_layers),
            num_pages=checks.count("num_pages", num_pages),
            page_size=checks.count("page_size", page_size),
            num_kv_heads=checks.count("num_kv_heads", num_kv_heads),
            head_dim=checks.count("head_dim", head_dim),
            value_dim=checks.count("value_dim", head_dim if value_dim is None else value_dim),
        )
        if layout == "interleaved" and spec.value_dim != head_dim:
            raise ValueError(
                f'value_dim must be head_dim ({head_dim}) in the "interleaved" layout, got '
                f"{value_dim}. Use another layout."
            )
        layouts.check_per_token_scales(per_token_scales, spec.dtype)
        if layout == "vectorized" and head_dim % spec.vector:
            raise ValueError(
                f"head_dim must be a multiple of {spec.vector} for a vectorized "
                f"{spec.dtype.name} cache, got {head_dim}."
            )
        k = jnp.zeros(spec.pool_shape("k"), dtype)
        v = None if layout == "interleaved" else jnp.zeros(spec.pool_shape("v"), dtype)
        k_scale, v_scale = (
            jnp.ones(spec.scale_shapes()[-1], jnp.float32) if per_token_scales else None
            for _ in "kv"
        )
        return cls(k, v, k_scale, v_scale, layout)

    @property
    def num_pages(self) -> int:
        """The number of pages in one layer."""
        return describe_paged(self).num_pages

    @property
    def page_size(self) -> int:
        """The number of tokens in a page."""
        return describe_paged(self).page_size

    @property
    def num_kv_heads(self) -> int:
        """The number of key-value heads."""
        return describe_paged(self).num_kv_heads

    @property
    def head_dim(self) -> int:
        """The size of a key head."""
        return describe_paged(self).head_dim

    @property
    def num_layers(self) -> int | None:
        """The length of the layer axis, or None if there is none."""
        return describe_paged(self).num_layers

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the pools."""
        return describe_paged(self).dtype


# Exported programs store this name and the layout's, so neither may change.
jax.export.register_pytree_node_serialization(
    PagedKVCache,
    serialized_name="pallas_attn.PagedKVCache",
    serialize_auxdata=lambda static: static[0].encode(),
    deserialize_auxdata=lambda stored: (stored.decode(),),
)


def describe_paged(cache: PagedKVCache) -> CacheSpec:
    """Checks that a cache's arrays agree, and returns what is static about it."""
    if (cache.v is None) != (cache.layout == "interleaved"):
        raise ValueError(
            'cache.v must be None in the "interleaved" layout and an array in every other, got '
            f"{type(cache.v).__name__} with layout {cache.layout!r}."
        )
    checks.is_array("cache.k", cache.k)
    if cache.v is not None:
        checks.is_array("cache.v", cache.v)
    spec = _infer_spec(cache)
    why = f"layout {cache.layout!r}, {spec.dtype.name}"
    checks.shape("cache.k", cache.k, spec.pool_shape("k"), why=why)
    if cache.v is not None:
        checks.shape("cache.v", cache.v, spec.pool_shape("v"), why=f"to match cache.k: {why}")
        checks.dtype("cache.v, like cache.k,", cache.v.dtype, (spec.dtype,))
        checks.value_dim("cache.v", cache.v, spec.value_dim)
    for name, scale in (("cache.k_scale", cache.k_scale), ("cache.v_scale", cache.v_scale)):
        layouts.check_scale(name, scale, spec, why="per tensor, per head or per token")
    return spec


def _infer_spec(cache: PagedKVCache) -> CacheSpec:
    axes = layouts.key_axes(cache.layout)
    checks.shape("cache.k", cache.k, axes, ("layer", *axes), why=f"layout {cache.layout!r}")
    checks.dtype("cache.k", cache.k.dtype, checks.KV_DTYPES)
    if not math.prod(cache.k.shape):
        raise ValueError(f"cache.k must not have an empty axis, got {list(cache.k.shape)}.")
    layered = len(cache.k.shape) > len(axes)
    sizes = dict(zip(axes, cache.k.shape[layered:], strict=True))
    values = (cache.k if cache.v is None else cache.v).shape[layered:]

    transposed_v = False
    if cache.layout == "vectorized":
        forms = (layouts.PLAIN_V, layouts.TRANSPOSED_V)
        checks.shape("cache.v", cache.v, *(("layer",) * layered + form for form in forms))
        transposed_v = len(values) == len(layouts.TRANSPOSED_V)
        head_dim = sizes["channel/x"] * sizes["channel%x"]
        value_dim = values[-2]
        if transposed_v and sizes["token"] % sizes["channel%x"]:
            raise ValueError(
                f"cache.v is transposed, which needs a page size that is a multiple of "
                f"{sizes['channel%x']}, got {sizes['token']}. Use the plain, 4-D value pool."
            )
    else:
        head_dim = sizes["channel"]
        value_dim = values[-1] if values else 0
    if cache.layout == "interleaved" and sizes["head"] % 2:
        raise ValueError(
            f'cache.k needs 2*Hkv heads in the "interleaved" layout, got {sizes["head"]}.'
        )
    return CacheSpec(
        layout=cache.layout,
        dtype=jnp.dtype(cache.k.dtype),
        num_layers=cache.k.shape[0] if layered else None,
        num_pages=sizes["page"],
        page_size=sizes["token"],
        num_kv_heads=sizes["head"] // (2 if cache.layout == "interleaved" else 1),
        head_dim=head_dim,
        value_dim=value_dim,
        transposed_v=transposed_v,
    )
