"""The device that calls are traced for, and the choice of a back end on it."""

import contextlib
import contextvars
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Literal, get_args

import jax

Backend = Literal["mosaic", "xla"]


class FallbackWarning(UserWarning):
    """A call on a GPU runs in XLA, which is many times slower than a kernel."""


@dataclasses.dataclass(frozen=True)
class Target:
    """What a call is traced for. It is part of each inner jit's key.

    Attributes:
      kind: The device's name.
      compute_capability: Such as "9.0", or None when the device is not a GPU.
      num_cores: The number of streaming multiprocessors.
      can_interpret: Whether this JAX's interpreter runs the kernels.
    """

    kind: str
    compute_capability: str | None
    num_cores: int
    can_interpret: bool = jax.__version_info__ >= (0, 12)

    @property
    def interpret(self) -> bool:
        """Whether kernels run in Pallas's interpreter. Such a call cannot be lowered for CUDA."""
        return self.compute_capability is None


_forced: contextvars.ContextVar[Target | None] = contextvars.ContextVar("target", default=None)
_warned: set[str] = set()


def current_target() -> Target:
    """Describes JAX's default device."""
    if forced := _forced.get():
        return forced
    device = jax.config.jax_default_device
    if not isinstance(device, jax.Device):
        device = jax.local_devices(backend=device)[0]
    if device.platform != "gpu":
        # Blocks take turns in the interpreter. A few are enough to exercise the splitting.
        return Target(device.device_kind, None, num_cores=4)
    return Target(device.device_kind, str(device.compute_capability), device.core_count)


@contextlib.contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    """Traces calls for `target`, so that they can be lowered on a machine without one."""
    token = _forced.set(target)
    try:
        yield
    finally:
        _forced.reset(token)


def mosaic_obstacle(target: Target) -> str | None:
    """Says why no Mosaic kernel can run on `target`, or returns None."""
    if jax.__version_info__ < (0, 11, 2):
        return f"it needs JAX 0.11.2 or newer, on Python 3.12 or newer; this is {jax.__version__}"
    if target.interpret:
        return None if target.can_interpret else "with no GPU it needs JAX 0.12's interpreter"
    if target.compute_capability != "9.0":
        return f"it needs a Hopper GPU (H100, H200), and this is {target.kind}"
    return None


def choose(name: str, backend: Backend | None, target: Target, unfit: str | None) -> Backend:
    """Picks the back end for function `name`.

    `unfit` says why the Mosaic kernel cannot take this call's shapes, if it cannot.
    """
    if backend is not None and backend not in get_args(Backend):
        raise ValueError(f'backend must be "mosaic", "xla" or None, got {backend!r}.')
    if backend == "xla" or (backend is None and target.interpret):
        return "xla"
    reason = unfit or mosaic_obstacle(target)
    if reason is None:
        return "mosaic"
    message = f"The mosaic back end cannot serve this {name} call: {reason}."
    if backend == "mosaic":
        raise NotImplementedError(f'{message} Use backend="xla" or None.')
    if message not in _warned:
        advice = 'Using XLA, which is slower. Pass backend="xla" to silence this.'
        warnings.warn(f"{message} {advice}", FallbackWarning, stacklevel=3)
        _warned.add(message)
    return "xla"
