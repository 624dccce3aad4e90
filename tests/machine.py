"""What this machine can run, and how to trace for a GPU that it does not have."""

import jax
import pytest

from pallas_attn import backends

H100 = backends.Target("NVIDIA H100 80GB HBM3", "9.0", num_cores=132)

HAS_MOSAIC = backends.mosaic_obstacle(H100) is None
ON_HOPPER = HAS_MOSAIC and backends.current_target().compute_capability == "9.0"
INTERPRETED = HAS_MOSAIC and jax.default_backend() == "cpu"
BACKENDS = ("xla", "mosaic") if ON_HOPPER or INTERPRETED else ("xla",)

needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason="Mosaic needs JAX 0.11.2")
runs_mosaic = pytest.mark.skipif("mosaic" not in BACKENDS, reason="Mosaic cannot run here")

# For cases that the interpreter cannot run, or only slowly.
compiled_backends = pytest.mark.parametrize(
    "backend", ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)]
)


def lower_for_hopper(function, *args, **jit_options):
    """Returns the text of `function` lowered for sm_90, with or without a GPU."""
    with backends.tracing_for(H100):
        traced = jax.jit(lambda *args: function(*args), **jit_options).trace(*args)
    return traced.lower(lowering_platforms=("cuda",)).as_text()
