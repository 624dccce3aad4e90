"""jax-linear-attention's Mosaic kernels for KDA and Gated DeltaNet. It need not be installed.

They get what FLA gets.
"""

import importlib
import importlib.util
from typing import Any

import jax

from bench.fla import Activated


def obstacle() -> str | None:
    """Says why it cannot run here, or returns None."""
    if jax.default_backend() != "gpu":
        return "needs a GPU"
    return None if importlib.util.find_spec("jla") else "needs jax-linear-attention"


def prefill(inputs: tuple[jax.Array, Activated]) -> Any:
    """The states are the requests' own, as "kv"."""
    state, batch = inputs
    return importlib.import_module("jla.ops").linear_attention(
        "kda" if batch.g.ndim == 4 else "gated_deltanet",
        *batch[:3],
        impl="mosaic_gpu",
        g=batch.g,
        beta=batch.beta,
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm=True,
    )
