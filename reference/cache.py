"""Paged pools in one plain form, and their conversion to and from each layout."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Pool:
    """Keys or values, as `[pages, page_size, Hkv, D]` stored numbers and their scale.

    The scale is None, `[]`, `[Hkv]` or `[pages, Hkv, page_size]`. With `dequantized`, the numbers
    are already the products of a format whose scales differ along a row. Those cannot wait until
    after a matmul, so a plain low-precision version rounds such numbers to its dtype.
    """

    stored: np.ndarray
    scale: np.ndarray | None = None
    dequantized: bool = False

    def tokens(self, pages: np.ndarray, positions: np.ndarray, rounding: Any = None) -> np.ndarray:
        """Returns the real `[positions, Hkv, D]` values of the request that owns `pages`."""
        page_size = self.stored.shape[1]
        page, offset = pages[positions // page_size], positions % page_size
        values = self.stored[page, offset].astype(np.float64)
        if self.dequantized:
            return values.astype(rounding or np.float64).astype(np.float64)
        if self.scale is None:
            return values
        scale = self.scale[page, :, offset] if self.scale.ndim == 3 else self.scale
        return values * np.asarray(scale, np.float64)[..., None]


def latent_values(keys: Pool, value_dim: int) -> Pool:
    """Returns the values of a latent cache: the first channels of its one head of keys."""
    return dataclasses.replace(keys, stored=keys.stored[..., :value_dim])


def to_latent(keys: Pool, values: Pool) -> tuple[np.ndarray, int, np.ndarray | None]:
    """Returns a latent cache's rows, `value_dim` and scale, which have no axis of heads."""
    per_token = keys.scale is not None and keys.scale.ndim == 3
    scale = np.squeeze(keys.scale, 1) if per_token else keys.scale  # type: ignore[arg-type]
    return keys.stored.squeeze(2), values.stored.shape[-1], scale


def to_layout(
    k: np.ndarray, v: np.ndarray, layout: str, *, transposed_v: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """Rearranges `[pages, page_size, Hkv, D]` pools into `layout`."""
    pages, page_size, heads, _ = k.shape
    if layout == "interleaved":
        return np.stack([k, v], axis=3).reshape(pages, page_size, 2 * heads, -1), None
    if layout == "vectorized":
        x = 16 // k.itemsize
        k = k.reshape(pages, page_size, heads, -1, x).transpose(0, 2, 3, 1, 4)
        if transposed_v:
            return k, v.reshape(pages, page_size // x, x, heads, -1).transpose(0, 3, 1, 4, 2)
        return k, v.transpose(0, 2, 3, 1)
    order = {"NHD": (0, 1, 2, 3), "HND": (0, 2, 1, 3), "heads_first": (2, 0, 1, 3)}[layout]
    return k.transpose(order), v.transpose(order)


def from_layout(k: np.ndarray, v: np.ndarray | None, layout: str) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `to_layout`."""
    if v is None:
        return k[:, :, 0::2], k[:, :, 1::2]
    if layout == "vectorized":
        pages, heads, _, page_size, _ = k.shape
        v = v.transpose(0, 2, 4, 1, 3) if v.ndim == 5 else v.transpose(0, 3, 1, 2)
        shape = (pages, page_size, heads, -1)
        return k.transpose(0, 3, 1, 2, 4).reshape(shape), v.reshape(shape)
    order = {"NHD": (0, 1, 2, 3), "HND": (0, 2, 1, 3), "heads_first": (1, 2, 0, 3)}[layout]
    return k.transpose(order), v.transpose(order)
