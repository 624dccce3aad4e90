"""What this machine can run, and how to trace for a GPU that it does not have."""

import contextlib
import importlib.util
from unittest import mock

import jax
import pytest

from pallas_attn.core import backends

H100 = backends.Target("NVIDIA H100 80GB HBM3", "9.0", num_sms=132)

HAS_MOSAIC = backends.unavailable("mosaic", H100) is None
ON_GPU = jax.default_backend() == "gpu"
ON_HOPPER = HAS_MOSAIC and backends.current_target().compute_capability == "9.0"
# interpreter.py makes the interpreter serve some versions on which users cannot have it.
INTERPRETED = HAS_MOSAIC and not ON_GPU and jax.__version_info__ >= (0, 11, 2)
INTERPRETS_TRITON = INTERPRETED and importlib.util.find_spec("triton") is not None

_RUNS = {
    "mosaic": ON_HOPPER or INTERPRETED,
    "triton": INTERPRETS_TRITON or not backends.unavailable("triton", backends.current_target()),
}
KERNELS = tuple(name for name, runs in _RUNS.items() if runs)
BACKENDS = ("xla", *KERNELS)

# This goes by the version, so that a release on which Mosaic declines fails the tests.
needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="Mosaic needs JAX 0.11.0")
runs_mosaic = pytest.mark.skipif("mosaic" not in BACKENDS, reason="Mosaic cannot run here")


def on_gpu(*values):
    """Marks parameters that the CPU suite has no time for."""
    return [pytest.param(value, marks=pytest.mark.gpu) for value in values]


def leaving_to_gpu(cases, *slow):
    """Lists the cases, and marks the given ones. With no GPU, those are only lowered."""
    return [*(name for name in cases if name not in slow), *on_gpu(*slow)]


# For cases that the interpreters cannot run, or only slowly.
compiled_backends = pytest.mark.parametrize("backend", ["xla", *on_gpu(*KERNELS)])


# For faults whose kernel the CPU suite interprets elsewhere, and has no time for again.
_MOSAIC = [name for name in KERNELS if name == "mosaic"]
mosaic_on_gpu = pytest.mark.parametrize("backend", leaving_to_gpu(BACKENDS, *_MOSAIC))
mosaic_kernel_on_gpu = pytest.mark.parametrize("kernel", leaving_to_gpu(KERNELS, *_MOSAIC))


def leaving_mosaic_to_gpu(cases, *slow):
    """Pairs each `backend` with each `name`. With no GPU, Mosaic skips the given cases."""
    pairs = [
        pytest.param(x, name, marks=[pytest.mark.gpu] * (x == "mosaic" and name in slow))
        for x in BACKENDS
        for name in cases
    ]
    return pytest.mark.parametrize(("backend", "name"), pairs)


def beyond_mosaic(backend, reason):
    """Expects Mosaic to refuse a call with the given words, and any other back end to serve it."""
    if backend == "mosaic":
        return pytest.raises(NotImplementedError, match=reason)
    return contextlib.nullcontext()


def lower_for_hopper(function, *args, **jit_options):
    """Returns the text of `function` lowered for sm_90, with or without a GPU."""
    with backends.tracing_for(H100):
        traced = jax.jit(lambda *args: function(*args), **jit_options).trace(*args)
    with _keeping_signs():
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def _keeping_signs():
    """Mosaic makes `where(array, scalar, x)` unsigned, and the interpreter does not."""
    from jax.experimental.mosaic.gpu import FragmentedArray

    select = FragmentedArray.select

    def checked(flags, on_true, on_false):
        result = select(flags, on_true, on_false)
        assert result.is_signed == on_true.is_signed, "Put the array first in this jnp.where."
        return result

    return mock.patch.object(FragmentedArray, "select", checked)
