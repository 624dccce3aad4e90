"""DeepSeek V3.2's rows of 656 bytes."""

import ml_dtypes
import numpy as np

_ROW = np.dtype(
    [
        ("latent", ml_dtypes.float8_e4m3fn, (4, 128)),
        ("scales", np.float32, (4,)),
        ("rotary", ml_dtypes.bfloat16, (64,)),
    ]
)


def encode(rows: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    """Returns the bytes of `[..., 576]` rows, with vLLM's scales or the given `[..., 4]`."""
    groups = rows[..., :512].astype(np.float64).reshape(*rows.shape[:-1], 4, 128)
    if scales is None:
        largest = np.abs(np.nan_to_num(groups, posinf=0, neginf=0)).max(axis=-1)
        scales = 2 ** np.ceil(np.log2(np.maximum(largest / 448, 1e-4)))
    stored = np.empty(rows.shape[:-1], _ROW)
    stored["scales"] = scales
    stored["latent"] = (groups / stored["scales"][..., None]).clip(-448, 448)
    stored["rotary"] = rows[..., 512:]
    return stored[..., None].view(np.uint8)


def decode(stored: np.ndarray) -> np.ndarray:
    """Returns the real `[..., 576]` channels of `[..., 656]` bytes."""
    rows = np.ascontiguousarray(stored).view(_ROW)[..., 0]
    latent = rows["latent"].astype(np.float64) * rows["scales"][..., None]
    parts = latent.reshape(*rows.shape, 512), rows["rotary"].astype(np.float64)
    return np.concatenate(parts, axis=-1)
