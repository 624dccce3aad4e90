"""A chunk's rows in global memory, which start anywhere and may be fewer than 64."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.ops.kda.call import KdaOptions
from pallas_attn.ops.kda.chunked.plan import CHUNK
from pallas_attn.ops.kda.rule import Raw
from pallas_attn.parts.mosaic.registers import iota
from pallas_attn.parts.mosaic.rows import gather_rows, scatter_rows

_ALIGNMENT = 8  # Elements. Rows are read 16 bytes at a time.


def as_matrices(tokens: Raw) -> Raw:
    """Gives each array two axes, and copies those whose rows TMA cannot address."""

    def fit(x: jax.Array) -> jax.Array:
        rows, width = x.shape
        return jnp.pad(x, ((0, max(CHUNK - rows, 0)), (0, -width % _ALIGNMENT)))

    q, k, v, a, b = (x.reshape(len(x), -1) for x in tokens)
    return Raw(fit(q), fit(k), fit(v), a, b)


def head_columns(options: KdaOptions, tokens_gmem: Raw, head: jax.Array) -> tuple[Any, Any, Any]:
    """Returns the columns of q, k and v that a value head reads."""
    heads = options.heads
    first_q, first_k, first_v = options.first_columns
    key = lax.div(head, heads.group) * heads.k_dim
    return (
        tokens_gmem.q.at[:, pl.ds(first_q + key, heads.k_dim)],
        tokens_gmem.k.at[:, pl.ds(first_k + key, heads.k_dim)],
        tokens_gmem.v.at[:, pl.ds(first_v + head * heads.v_dim, heads.v_dim)],
    )


@dataclasses.dataclass(frozen=True)
class ChunkRows:
    """`length` rows from `first` on. `layout` is always that of the `[64, n]` values."""

    first: jax.Array
    length: jax.Array
    interpret: bool

    def live(self, layout: Any) -> jax.Array:
        """Says which of the 64 rows exist."""
        return _index(layout) < self.length

    def _clamped(self, index: jax.Array) -> jax.Array:
        return self.first + jnp.minimum(index, self.length - 1)

    def load(self, ref: Any, layout: Any) -> jax.Array:
        """Returns the rows. The last stands in for those that do not exist."""
        return gather_rows(ref, self._clamped(_index(layout)), layout, interpret=self.interpret)

    def load_column(self, ref: Any, column: jax.Array, layout: Any) -> jax.Array:
        """Likewise returns one number of each row."""
        flat = self._clamped(_index(layout)) * ref.shape[1] + column
        return gather_rows(ref, flat, layout.reduce(1), interpret=self.interpret)

    def store(self, ref: Any, values: jax.Array, layout: Any) -> None:
        """Stores the rows that exist."""
        rows = jnp.where(self.live(layout), self.first + _index(layout), -1)

        def one_by_one() -> None:
            scatter_rows(ref, rows, values, layout, interpret=self.interpret)

        def at_once() -> None:
            ref[pl.ds(self.first, CHUNK)] = values

        if self.interpret and ref.shape[0] >= CHUNK:  # There, each row takes a millisecond.
            lax.cond(self.length == CHUNK, at_once, one_by_one)
        else:
            one_by_one()


def _index(layout: Any) -> jax.Array:
    return iota((CHUNK,), 0, layout.reduce(1))
