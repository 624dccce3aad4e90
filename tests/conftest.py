"""Sets the suite up for the machine: kernels run on its GPU, or else in interpreters."""

import dataclasses
import gc
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the GPU.

import jax

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

import pytest

from pallas_attn.core import backends
from pallas_attn.ops.decode import sharing
from tests.support.machine import BACKENDS, INTERPRETED, INTERPRETS_TRITON, KERNELS, ON_GPU

if INTERPRETS_TRITON:
    from tests.support import triton_interpreter  # noqa: F401

if not ON_GPU:  # Compiling takes most of the time.
    jax.config.update("jax_disable_most_optimizations", True)
gc.set_threshold(50_000)  # Tracing makes many objects, and so many collections.


def pytest_report_header():
    kernels = f"{' and '.join(KERNELS) or 'none'}{', interpreted' * INTERPRETED}"
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; kernels: {kernels}"


def pytest_collection_modifyitems(config, items):
    if not ON_GPU:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(params=KERNELS)
def kernel(request):
    return request.param


@pytest.fixture
def triton():
    if "triton" not in KERNELS:
        pytest.skip("Triton cannot run here")
    return "triton"


@pytest.fixture
def default_numerics():
    """For code that is not the library's, and so may promote dtypes and ranks."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def true_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def eager_sharing(monkeypatch):
    """Shares prefixes even in a batch that is too small to gain by it."""
    monkeypatch.setattr(sharing, "_LEAST_SAVED_BYTES", 0)


@pytest.fixture
def without_triton(monkeypatch):
    """A machine without the extra, on which no fall-back has warned yet."""
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    monkeypatch.setattr(backends, "_triton_fault", backends._triton_fault.__wrapped__)
    monkeypatch.setattr(backends, "_warned", set())


@pytest.fixture(autouse=True)
def races():
    """Fails any test in which the interpreter saw a data race."""
    if not INTERPRETED:
        yield None
        return
    from tests.support import interpreter

    target = dataclasses.replace(
        backends.current_target(), can_interpret=True, interprets_triton=INTERPRETS_TRITON
    )
    with backends.tracing_for(target), interpreter.watching_for_races() as found:
        yield found
        assert not found(), "The interpreter found a data race."
