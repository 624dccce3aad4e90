"""What the cases of prefill, decode and sparse decode share: a random cache, and its pages."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from bench.case import Case, Contender, dtype_name, each_backend
from bench.data import normal

_INT8_STEPS = 32  # In one standard deviation.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention(Case):
    """A case that reads a cache.

    Attributes:
      page_size: None if K and V are dense.
      dtype: The queries', and the cache's unless that is quantised.
      scales: Those of a quantised cache, if it is one.
      quantized: Its dtype.
      vectorized: The form of V, if the cache has that layout and not "NHD".
      value_dim: The size of a value, if it is not `head_dim`.
      latent: Whether the cache is a latent one, whose values are the first channels of its keys.
      ds_mla: Whether that has the format "fp8_ds_mla".
    """

    page_size: int | None
    dtype: Any = jnp.bfloat16
    scales: Literal["per-token scales", "no scales"] | None = None
    quantized: Any = jnp.float8_e4m3fn
    vectorized: Literal["plain V", "transposed V"] | None = None
    value_dim: int | None = None
    latent: bool = False
    ds_mla: bool = False

    @property
    def shape(self) -> str:
        """Such as "16 heads on a latent of 512+64"."""
        if self.latent:
            rotary = self.head_dim - self.value_size
            return f"{self.heads[0]} heads on a latent of {self.value_size}+{rotary}"
        return super().shape + (f"/{self.value_dim}" if self.value_dim else "")

    @property
    def value_size(self) -> int:
        """The channels of a value."""
        return self.value_dim or self.head_dim

    @property
    def options(self) -> dict[str, Any]:
        """What a call needs beside its arrays. This scale keeps the logits near unit variance."""
        return {"scale": self.head_dim**-0.5} if self.latent else {}

    @property
    def memory(self) -> str:
        """Such as "bf16, pages of 16"."""
        quantized = f"{dtype_name(self.quantized)} with {self.scales}"
        parts = [quantized if self.scales else dtype_name(self.dtype)]
        if self.ds_mla:
            parts = ["rows of 656 bytes"]
        parts.append(f"pages of {self.page_size}" if self.page_size else "dense K and V")
        if self.vectorized:
            parts.append(f"vectorized layout with {self.vectorized}")
        return ", ".join(parts)

    @property
    def token_bytes(self) -> int:
        """The bytes of one token's keys, values and scales."""
        if self.ds_mla:
            return 656
        itemsize = 1 if self.scales else jnp.dtype(self.dtype).itemsize
        scale_bytes = 4 if self.scales == "per-token scales" else 0
        sizes = [self.head_dim] if self.latent else [self.head_dim, self.value_size]
        return self.heads[1] * sum(size * itemsize + scale_bytes for size in sizes)

    def random_cache(self, num_pages: int, page_size: int) -> Any:
        """Returns unit-normal keys and values, with any scales between 0.5 and 1.5."""
        dtype = jnp.dtype(self.quantized if self.scales else self.dtype)
        gain = _INT8_STEPS if dtype == jnp.int8 else 1
        has_scales = self.scales == "per-token scales"

        def scales(seed: int, *shape: int) -> jax.Array | None:
            key = jax.random.key(seed, impl="rbg")
            limits = 0.5 / gain, 1.5 / gain
            return jax.random.uniform(key, shape, jnp.float32, *limits) if has_scales else None

        if self.ds_mla:
            return _random_ds_mla(num_pages, page_size)
        if self.latent:
            rows = normal(1, (num_pages, page_size, self.head_dim), dtype, gain)
            return pa.LatentCache(rows, self.value_dim, scales(3, num_pages, page_size))

        num_heads = self.heads[1]
        zeros = functools.partial(
            pa.PagedKVCache.zeros,
            layout="vectorized" if self.vectorized else "NHD",
            value_dim=self.value_dim,
        )
        like = jax.eval_shape(lambda: zeros(num_pages, page_size, num_heads, self.head_dim, dtype))
        v_shape = like.v.shape
        if self.vectorized == "transposed V":
            vector = 16 // dtype.itemsize
            v_shape = num_pages, num_heads, page_size // vector, self.value_size, vector
        k = normal(1, like.k.shape, dtype, gain)
        v = normal(2, v_shape, dtype, gain)
        k_scale, v_scale = (scales(seed, num_pages, num_heads, page_size) for seed in (3, 4))
        return pa.PagedKVCache(k, v, k_scale, v_scale, like.layout)


def _random_ds_mla(*shape: int) -> pa.LatentCache:
    fields = (
        normal(1, (*shape, 512), jnp.float8_e4m3fn, 64),
        jnp.where(normal(2, (*shape, 4), jnp.float32) > 0, 2.0**-6, 2.0**-7),
        normal(3, (*shape, 64), jnp.bfloat16),
    )
    rows = jnp.concatenate([field.view(jnp.uint8) for field in fields], axis=2)
    return pa.LatentCache(rows, 512, format="fp8_ds_mla")


def ours(run: Callable[..., Any], *steps: Any) -> dict[str, Contender]:
    """Returns our columns for a function that takes `backend`. `steps` prepare and unpack."""
    return each_backend(lambda backend: Contender(functools.partial(run, backend=backend), *steps))


def shuffled_table(pages: np.ndarray, width: int = 0) -> jax.Array:
    """Returns a page table that deals a pool out to requests with so many pages each."""
    table = np.zeros((len(pages), max(pages.max(), width)), np.int32)
    used = np.arange(table.shape[1]) < pages[:, None]
    table[used] = np.random.default_rng(0).permutation(pages.sum())
    return jnp.asarray(table)


def gather(cache: pa.PagedKVCache, table: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Returns dense keys and values, with any per-token scales applied."""

    def dense(pool: Any, scale: jax.Array | None) -> jax.Array:
        pages = pool[table].astype(dtype)
        if scale is not None:
            pages = (pages * scale[table].swapaxes(2, 3)[..., None]).astype(dtype)
        return pages.reshape(len(table), -1, *pool.shape[2:])

    return dense(cache.k, cache.k_scale), dense(cache.v, cache.v_scale)


def cudnn(run: Callable[..., Any], *steps: Any) -> Contender | str:
    """Returns a column of cuDNN's, or why there is none. `steps` prepare and unpack."""
    if jax.default_backend() != "gpu":
        return "needs a GPU"
    return Contender(run, *steps, role="peer")


def cudnn_dense(dense: tuple[jax.Array, ...], **options: Any) -> jax.Array:
    """Runs cuDNN on the first three arrays: q, and keys and values that are already contiguous."""
    q, k, v = dense[:3]
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)


def cudnn_paged(
    q: jax.Array, k: jax.Array, v: jax.Array, table: jax.Array, q_lens: jax.Array, lens: jax.Array
) -> Any:
    """Runs cuDNN's paged attention, through JAX's private binding."""
    from jax._src.cudnn import fused_attention_stablehlo as binding

    table = table[:, None, :, None]
    options: Any = {"scale": q.shape[3] ** -0.5, "mask_type": binding.MaskType.PADDING}
    # Unlike cuDNN, this check wants exactly one page for each entry of the table.
    with mock.patch.object(binding, "check_layout"):
        return binding.paged_attention(q, k, v, q_lens, lens, table, table, **options)
