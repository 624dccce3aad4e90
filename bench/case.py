"""What every timed case has."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from bench.timing import REPEATS


@dataclasses.dataclass(frozen=True)
class Contender:
    """`unpack(run(prepare(inputs)))`, of which only `run` is timed."""

    run: Callable[..., Any]
    prepare: Callable[[Any], Any] = lambda inputs: inputs
    unpack: Callable[[Any], Any] = lambda result: result
    is_floor: bool = False  # A floor does an easier job of the same size, and is not checked.
    is_peer: bool = False  # A peer's failure is reported. Any other stops the benchmark.
    is_jax: bool = True  # If not, `run` is called as it is, and waits for its own kernels.
    in_place: bool = False  # `run` takes a pool, which it uses up, and one more argument.
    repeats: int = REPEATS


@dataclasses.dataclass(frozen=True)
class Case(abc.ABC):
    """One row of the results.

    Attributes:
      recorded: The fastest accurate peer and its microseconds, from a separate run on an H100
        80GB HBM3 with its splits tuned for the case. docs/performance.md gives the versions.
      target: The time that this project aims for on that card.
    """

    workload: str
    name: str
    heads: tuple[int, int]
    head_dim: int
    page_size: int | None
    _: dataclasses.KW_ONLY
    recorded: tuple[str, float] | None = None
    target: float | None = None

    @property
    def label(self) -> str:
        """A name that no other case has."""
        return f"{self.workload} {self.name}" + f", pages of {self.page_size}" * bool(
            self.page_size
        )

    @property
    def flops(self) -> int | None:
        """The multiplies and adds on visible keys, if they are what binds the case."""
        return None

    @property
    @abc.abstractmethod
    def live_bytes(self) -> int:
        """The bytes that attention must read."""

    @abc.abstractmethod
    def inputs(self) -> Any:
        """Returns random data, on shuffled pages."""

    @abc.abstractmethod
    def reference(self) -> Callable[[Any], Any]:
        """Returns the float32 function that every contender is checked against."""

    @abc.abstractmethod
    def contenders(self, *, on_gpu: bool) -> dict[str, Contender | str]:
        """Returns each column's contender, or the reason why it cannot run this case."""


def shuffled_table(pages: np.ndarray, width: int = 0) -> jax.Array:
    """Returns a page table that deals a pool out to requests with so many pages each."""
    table = np.zeros((len(pages), max(pages.max(), width)), np.int32)
    used = np.arange(table.shape[1]) < pages[:, None]
    table[used] = np.random.default_rng(0).permutation(pages.sum())
    return jnp.asarray(table)


def gather(cache: pa.PagedKVCache, table: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Returns dense keys and values, with any per-token scales applied."""

    def dense(pool: Any, scale: jax.Array | None) -> jax.Array:
        pages = pool[table].astype(dtype)
        if scale is not None:
            pages = (pages * scale[table].swapaxes(2, 3)[..., None]).astype(dtype)
        return pages.reshape(len(table), -1, *pool.shape[2:])

    return dense(cache.k, cache.k_scale), dense(cache.v, cache.v_scale)


def cudnn_dense(dense: tuple[jax.Array, ...], **options: Any) -> jax.Array:
    """Runs cuDNN on the first three arrays: q, and keys and values that are already contiguous."""
    q, k, v = dense[:3]
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)


@jax.jit(static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Returns unit-normal data."""
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.float32).astype(dtype)
