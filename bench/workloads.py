"""The cases that are timed, and their inputs."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa


class Inputs(NamedTuple):
    """The arguments of `paged_decode`."""

    q: jax.Array
    cache: pa.PagedKVCache
    page_table: jax.Array
    kv_lens: jax.Array


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of the results.

    Attributes:
      batch: Pairs of (number of requests, their length).
      note: What sets this case apart from others of its workload and batch.
      table_tokens: The page table's width, if it is wider than the longest request.
      recorded: The fastest accurate peer and its microseconds, from a separate run on an H100
        80GB HBM3 with its splits tuned for the case. docs/performance.md gives the versions.
      target: The time that this project aims for on that card.
    """

    workload: str
    batch: tuple[tuple[int, int], ...]
    heads: tuple[int, int]
    head_dim: int
    page_size: int
    dtype: Any = jnp.bfloat16
    fp8: bool = False
    q_len: int = 1
    note: str = ""
    table_tokens: int | None = None
    recorded: tuple[str, float] | None = None
    target: float | None = None

    @property
    def name(self) -> str:
        """Such as "200003 + 7 x 257"."""
        if len(self.batch) == 1:
            return "{} x {}".format(*self.batch[0]) + (f", {self.note}" if self.note else "")
        return " + ".join(f"{n} x {size}" if n > 1 else str(size) for n, size in self.batch)

    @property
    def label(self) -> str:
        """A name that no other case has."""
        return f"{self.workload} {self.name}, pages of {self.page_size}"

    @property
    def lens(self) -> np.ndarray:
        """Each request's length."""
        return np.concatenate([np.full(n, size, np.int32) for n, size in self.batch])

    @property
    def live_bytes(self) -> int:
        """The bytes of keys, values and scales that attention must read."""
        per_head = self.head_dim + 4 if self.fp8 else self.head_dim * jnp.dtype(self.dtype).itemsize
        return 2 * int(self.lens.sum()) * self.heads[1] * per_head

    def inputs(self) -> Inputs:
        """Returns random data on shuffled pages. The pool holds the live pages and no others."""
        pages = -(-self.lens // self.page_size)
        width = max(pages.max(), (self.table_tokens or 0) // self.page_size)
        table = np.zeros((len(pages), width), np.int32)
        table[np.arange(width) < pages[:, None]] = np.random.default_rng(0).permutation(pages.sum())

        q_key, *keys = jax.random.split(jax.random.key(0, impl="rbg"), 5)
        shape = (int(pages.sum()), self.page_size, self.heads[1], self.head_dim)
        pools = [
            _pool(key, shape, jnp.float8_e4m3fn if self.fp8 else self.dtype) for key in keys[:2]
        ]
        scales = [
            jax.random.uniform(key, (shape[0], shape[2], shape[1]), jnp.float32, 0.5, 1.5)
            for key in keys[2:] * self.fp8
        ]
        q = jax.random.normal(q_key, (len(pages), self.q_len, self.heads[0], self.head_dim))
        cache = pa.PagedKVCache(*pools, *scales)
        return Inputs(q.astype(self.dtype), cache, jnp.asarray(table), jnp.asarray(self.lens))


@jax.jit(static_argnums=(1, 2))
def _pool(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.normal(key, shape, jnp.float32).astype(dtype)


def _decode(n: int, size: int, recorded: tuple[str, float], target: float) -> list[Case]:
    case = Case("decode", ((n, size),), (32, 8), 128, 16, recorded=recorded, target=target)
    wide = dataclasses.replace(
        case, workload="wide table", table_tokens=2**17, recorded=None, target=None
    )
    return [case, dataclasses.replace(case, page_size=64), wide]


def _uneven(*batch: tuple[int, int], flashinfer: float | None, target: float | None) -> Case:
    recorded = None if flashinfer is None else ("FlashInfer", flashinfer)
    return Case(
        "uneven", batch, (16, 1), 128, 128, fp8=True, q_len=4, recorded=recorded, target=target
    )


def _depth(size: int, recorded: tuple[str, float] | None, target: float | None) -> Case:
    return Case(
        "depth", ((1, size),), (24, 4), 256, 64, jnp.float16, recorded=recorded, target=target
    )


def _other(heads: tuple[int, int], head_dim: int, page_size: int, *, fp8: bool = False) -> Case:
    note = f"heads {heads[0]}/{heads[1]}, D {head_dim}, {'FP8' if fp8 else 'bf16'}"
    return Case("other shapes", ((48, 4096),), heads, head_dim, page_size, fp8=fp8, note=note)


CASES = [
    *_decode(1, 1024, ("cuDNN", 8.2), 7.0),
    *_decode(1, 32768, ("FlashInfer", 53.0), 50),
    *_decode(16, 4096, ("cuDNN", 92.2), 92),
    *_decode(64, 4096, ("FlashInfer", 357), 357),
    *_decode(256, 1024, ("FlashInfer", 360), 360),
    _uneven((1, 200003), (7, 257), flashinfer=57.4, target=36),
    _uneven((1, 200003), (199, 257), flashinfer=82.3, target=50),
    _uneven((8, 257), flashinfer=11.6, target=9.0),
    _uneven((200, 200000), flashinfer=7236, target=3900),
    _depth(256, ("JAX 0.11 kernel", 8.5), 7.0),
    _depth(1024, ("cuDNN", 10.4), 8.5),
    _depth(16384, ("FlashInfer", 33.1), 30),
    _other((64, 8), 64, 16),
    _other((28, 4), 128, 16),
    _other((64, 8), 64, 64, fp8=True),
    _other((32, 8), 128, 16, fp8=True),
    _other((16, 2), 256, 64, fp8=True),
]

# For a machine with no GPU.
SMALL_CASES = [
    Case("decode", ((4, 256),), (32, 8), 128, 16),
    _uneven((1, 2003), (7, 57), flashinfer=None, target=None),
    _depth(256, None, None),
]
