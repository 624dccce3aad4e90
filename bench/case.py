"""What every timed case has. It does not import the library, which a baseline replaces."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp

UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}  # XLA does not time its own choices.

PEERS = ("FlashInfer", "cuDNN paged", "cuDNN dense", "FLA", "FLA vk", "FLA kv", "JLA", "Tunix")
FLOORS = ("read", "matmul", "copy")

# A peer's failure is reported, and any other stops the benchmark. A floor does an easier job of the
# same size, and is not checked.
Role = Literal["ours", "peer", "floor"]

_DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float8_e4m3fn": "FP8"}


@dataclasses.dataclass(frozen=True)
class Contender:
    """`unpack(run(prepare(inputs)))`, of which only `run` is timed.

    Attributes:
      prepare: None if `run` takes the inputs as they are.
      in_place: `run` takes a pool and one more argument, and returns an output and the pool.
      is_slow: A call takes milliseconds, so a chain of two is enough.
      in_pytorch: `run` takes tensors, and returns a planner for each setting worth trying. A
        planner returns the function that is timed. The fastest right one counts.
    """

    run: Callable[..., Any]
    prepare: Callable[[Any], Any] | None = None
    unpack: Callable[[Any], Any] = lambda result: result
    _: dataclasses.KW_ONLY
    role: Role = "ours"
    in_place: bool = False
    is_slow: bool = False
    in_pytorch: bool = False
    compiler_options: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case(abc.ABC):
    """One row of the results.

    Attributes:
      heads: The query heads and KV heads. In KDA, the key heads and value heads.
      target: The busy microseconds that this project aims for on an H100 80GB HBM3.
      columns: The contenders to time, of those that the case has.
    """

    heads: tuple[int, int]
    head_dim: int
    target: float | None = None
    columns: tuple[str, ...] = ("ours", *PEERS, *FLOORS)

    @property
    def name(self) -> str:
        """What tells the case from all others."""
        return f"{self.work}; {self.shape}, {self.memory}"

    @property
    def shape(self) -> str:
        """The heads, in words."""
        return f"heads {self.heads[0]}/{self.heads[1]} of {self.head_dim}"

    @property
    def label(self) -> str:
        """What `--only` looks in."""
        return f"{self.workload}: {self.name}"

    @property
    def flops(self) -> int | None:
        """The multiplies and adds on visible keys, if they are what binds the case."""
        return None

    @property
    @abc.abstractmethod
    def workload(self) -> str:
        """The operation, such as "decode"."""

    @property
    @abc.abstractmethod
    def work(self) -> str:
        """The batch, in words."""

    @property
    @abc.abstractmethod
    def memory(self) -> str:
        """How the cache or the states are stored, in words."""

    @property
    @abc.abstractmethod
    def live_bytes(self) -> int:
        """The bytes that a call must read."""

    @abc.abstractmethod
    def inputs(self) -> Any:
        """Returns random data, on shuffled pages."""

    @abc.abstractmethod
    def reference(self, inputs: Any) -> Any:
        """Returns the float32 result that every contender is checked against."""

    @abc.abstractmethod
    def contenders(self) -> dict[str, Contender | str]:
        """Returns each column's contender, or the reason why it cannot run this case."""


def count(number: int, noun: str) -> str:
    """Returns "1 request" or "2 requests"."""
    return f"{number} {noun}" + "s" * (number != 1)


def dtype_name(dtype: Any) -> str:
    """Returns a dtype as the docs write it."""
    name = jnp.dtype(dtype).name
    return _DTYPE_NAMES.get(name, name)


def each_backend(make: Callable[[Any], Contender]) -> dict[str, Contender]:
    """Returns the column "ours", and one that forces each back end.

    XLA takes long to autotune large cases, so it has a second column that goes without.
    """
    untuned = dataclasses.replace(make("xla"), is_slow=True, compiler_options=UNTUNED)
    return {
        "ours": make(None),
        "backend=mosaic": make("mosaic"),
        "backend=triton": make("triton"),
        "backend=xla": dataclasses.replace(make("xla"), is_slow=True),
        "untuned xla": untuned,
    }
