"""The device that calls are traced for, and the choice of a back end on it."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, TypeVar, get_args

import jax

from pallas_attn.core import needs

Backend = Literal["mosaic", "triton", "xla"]
KERNELS: tuple[Backend, ...] = ("mosaic", "triton")

# Why each kernel cannot take a call's shapes, or None if it can. The fastest comes first.
Reasons = Mapping[Backend, str | None]

# Each kernel's config module, which loads without Mosaic or Triton. The fastest comes first.
# `unsupported(*call)` gives its reason, and `choose(*call)` its config.
Rules = Mapping[Backend, Any]
Config = TypeVar("Config")

# The KiB of shared memory that one CTA may have. Any other NVIDIA card has 99, and AMD card 64.
_SHARED_KIB = {"8.0": 163, "8.7": 163, "9.0": 227, "10.0": 227, "10.3": 227, "gfx950": 160}
_TRITON_CACHE = "TRITON_CACHE_DIR"


class FallbackWarning(UserWarning):
    """A call on a GPU runs in XLA, which is many times slower than a kernel."""


@dataclasses.dataclass(frozen=True)
class Variant:
    """A back end with another config than its rule's. Tests and sweeps pass one as `backend=`."""

    backend: Backend
    tune: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class Target:
    """What a call is traced for. It is part of each inner jit's key.

    Attributes:
      kind: The device's name.
      compute_capability: Such as "9.0" or "gfx950", or None when the device is not a GPU.
      num_sms: The number of streaming multiprocessors (SMs).
      can_interpret: Whether this JAX's interpreter runs the Mosaic kernels.
      interprets_triton: Whether Triton's launches lead to its interpreter, as only tests arrange.
    """

    kind: str
    compute_capability: str | None
    num_sms: int
    can_interpret: bool = jax.__version_info__ >= (0, 12, 1)
    interprets_triton: bool = False

    @property
    def interpret(self) -> bool:
        """Whether kernels run in Pallas's interpreter. Such a call cannot be lowered for CUDA."""
        return self.compute_capability is None

    @property
    def cuda_capability(self) -> int | None:
        """Such as 90, or None when the device is not an NVIDIA GPU."""
        digits = (self.compute_capability or "").replace(".", "")
        return int(digits) if digits.isdigit() else None

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one CTA may have."""
        otherwise = 99 if self.cuda_capability else 64
        return 1024 * _SHARED_KIB.get(self.compute_capability or "", otherwise)

    @property
    def converts_fp8(self) -> bool:
        """Whether the hardware turns float8_e4m3fn into float16."""
        return (self.cuda_capability or 0) >= 89 or self.compute_capability == "gfx950"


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
        # CTAs take turns in the interpreter. A few are enough to exercise the splitting.
        return Target(device.device_kind, None, num_sms=4)
    return Target(device.device_kind, str(device.compute_capability), device.core_count)


@contextlib.contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    """Traces calls for `target`, so that they can be lowered on a machine without one."""
    token = _forced.set(target)
    try:
        yield
    finally:
        _forced.reset(token)


def unavailable(kernel: Backend, target: Target) -> str | None:
    """Says why no kernel of this back end can run on `target` as installed, or returns None."""
    return _mosaic_unavailable(target) if kernel == "mosaic" else _triton_unavailable(target)


def _mosaic_unavailable(target: Target) -> str | None:
    if jax.__version_info__ < (0, 11):
        return f"it needs JAX 0.11.0 or newer, on Python 3.12 or newer; this is {jax.__version__}"
    if not target.interpret:
        return wrong_gpu("mosaic", target) or needs.missing("mosaic")
    if not target.can_interpret:
        return f"with no GPU it needs JAX 0.12.1 or newer; this is {jax.__version__}"
    return needs.missing("mosaic") or needs.missing("interpreter")


def _triton_unavailable(target: Target) -> str | None:
    if target.interpret:
        return None if target.interprets_triton else "it needs a GPU"
    reason = wrong_gpu("triton", target) or _triton_fault() or needs.missing("triton")
    return reason or (None if target.cuda_capability else needs.missing("rocm"))


def wrong_gpu(kernel: Backend, target: Target) -> str | None:
    """Says why a back end does not serve a GPU, or returns None."""
    if kernel == "mosaic" and target.compute_capability != "9.0":
        return f"it needs a Hopper GPU (H100, H200), and this is {target.kind}"
    if target.cuda_capability is not None and target.cuda_capability < 80:
        return f"it needs an Ampere GPU or newer, and this is {target.kind}"
    if target.cuda_capability is None and not str(target.compute_capability).startswith("gfx9"):
        return (
            "on AMD it needs a CDNA GPU (MI300, MI355), since jaxlib launches only warps of 64 "
            f"lanes, and this is {target.kind} ({target.compute_capability})"
        )
    return None


@functools.cache
def _triton_fault() -> str | None:
    """Says what is wrong with the installed Triton, if anything."""
    fix = 'it needs the extra "pallas_attn[triton]"'
    cache_folder = os.environ.get(_TRITON_CACHE)
    try:
        bridge, triton = map(importlib.import_module, ("jax_triton", "triton"))
    except (ImportError, AttributeError) as error:  # The second, if it uses a name that is gone.
        return f"{fix} ({error})"
    finally:  # Importing jax-triton clears this, which breaks Triton for PyTorch in this process.
        os.environ.pop(_TRITON_CACHE, None)
        if cache_folder is not None:
            os.environ[_TRITON_CACHE] = cache_folder
    ours = bridge.__version_info__
    theirs = tuple(map(int, triton.__version__.split(".")[:2]))
    if (ours >= (0, 4) and theirs >= (3, 7)) or (ours[:3] == (0, 3, 1) and theirs == (3, 6)):
        return None
    return (
        "it needs jax-triton 0.4 or newer with Triton 3.7 or newer, or jax-triton 0.3.1 with "
        f"Triton 3.6, and this is jax-triton {bridge.__version__} with Triton "
        f'{triton.__version__}. With JAX 0.10, run pip install "triton==3.6.*"'
    )


def load(backend: Backend, *, beside: str) -> Any:
    """Imports a back end's module only now, since Mosaic and Triton do not load everywhere.

    `beside` is the name of a module in the same folder.
    """
    return importlib.import_module(f"..{backend}", beside)


def ask(rules: Rules, *call: Any) -> Reasons:
    """Returns each kernel's reason not to take a call."""
    return {kernel: rule.unsupported(*call) for kernel, rule in rules.items()}


def configure(backend: Backend | Variant | None, config: Config) -> Config:
    """Returns the config that a rule chose, unless the caller asked for a variant of it."""
    return backend.tune(config) if isinstance(backend, Variant) else config


def choose(
    name: str,
    backend: Backend | Variant | None,
    target: Target,
    unsupported: Reasons,
    *,
    warn: bool = True,
) -> Backend:
    """Picks the back end for function `name`. `warn` says whether to warn of a fall-back to XLA."""
    if isinstance(backend, Variant):
        backend = backend.backend
    if backend is not None and backend not in get_args(Backend):
        raise ValueError(f'backend must be "mosaic", "triton", "xla" or None, got {backend!r}.')
    if backend == "xla" or (backend is None and target.interpret):
        return "xla"
    refusals = []
    for kernel in unsupported if backend is None else [backend]:
        if (reason := unsupported[kernel] or unavailable(kernel, target)) is None:
            return kernel
        refusals.append(f"The {kernel} back end cannot serve this {name} call: {reason}.")
    message = " ".join(refusals)
    if backend is not None:
        raise NotImplementedError(f'{message} Use backend="xla" or None.')
    advice = 'Using XLA, which is slower. Pass backend="xla" to silence this.'
    if warn:
        warn_once(f"{message} {advice}", FallbackWarning)
    return "xla"


def warn_once(message: str, category: type[Warning]) -> None:
    """Warns the caller of the public function whose helper calls this."""
    if message not in _warned:
        warnings.warn(message, category, stacklevel=4)
        _warned.add(message)
