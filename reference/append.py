"""Writing tokens into a pool, and quantising them if it is FP8."""

import ml_dtypes
import numpy as np

from reference.cache import Pool

_FP8_MAX = 448.0


def append(pool: Pool, tokens: np.ndarray, slots: np.ndarray) -> Pool:
    """Returns a pool with `[N, Hkv, D]` tokens in those of their slots that it has."""
    num_pages, page_size, _, _ = pool.stored.shape
    live = (slots >= 0) & (slots < num_pages * page_size)
    page, offset = divmod(slots[live], page_size)
    real = tokens[live].astype(np.float64)

    scale = pool.scale
    if scale is not None and scale.ndim == 3:
        largest = np.where(np.isinf(real), 0, np.abs(real)).max(axis=-1)
        scale = scale.copy()
        scale[page, :, offset] = np.maximum(largest / _FP8_MAX, 2.0**-64)
    if scale is not None:
        divisor = (scale[page, :, offset] if scale.ndim == 3 else scale)[..., None]
        with np.errstate(all="ignore"):
            real = np.where(real == 0, real, real / divisor)
    if pool.stored.dtype == ml_dtypes.float8_e4m3fn:
        real = real.clip(-_FP8_MAX, _FP8_MAX)

    stored = pool.stored.copy()
    stored[page, offset] = real
    return Pool(stored, scale)
