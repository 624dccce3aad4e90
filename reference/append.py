"""Writing tokens into a pool, and quantising them if it holds bytes."""

import numpy as np

from reference.cache import Pool

_LIMITS = {"float8_e4m3fn": (-448, 448), "float8_e5m2": (-57344, 57344), "int8": (-128, 127)}


def append(pool: Pool, tokens: np.ndarray, slots: np.ndarray) -> Pool:
    """Returns a pool with `[N, Hkv, D]` tokens in those of their slots that it has."""
    num_pages, page_size, _, _ = pool.stored.shape
    live = (slots >= 0) & (slots < num_pages * page_size)
    page, offset = divmod(slots[live], page_size)
    real = tokens[live].astype(np.float64)

    least, most = _LIMITS.get(pool.stored.dtype.name, (-np.inf, np.inf))
    scale = pool.scale
    if scale is not None and scale.ndim == 3:
        largest = np.where(np.isinf(real), 0, np.abs(real)).max(axis=-1)
        scale = scale.copy()
        scale[page, :, offset] = np.maximum(largest / most, 2.0**-64)
    if scale is not None:
        divisor = (scale[page, :, offset] if scale.ndim == 3 else scale)[..., None]
        with np.errstate(all="ignore"):
            real = np.where(real == 0, real, real / divisor)
    real = real.clip(least, most)
    if pool.stored.dtype == np.int8:
        real = np.rint(np.nan_to_num(real))

    stored = pool.stored.copy()
    stored[page, offset] = real
    return Pool(stored, scale)
