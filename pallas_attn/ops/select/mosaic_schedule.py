"""Which tokens a CTA scores. Every warp works that out from the counts, so there is no planner.

The tiles of all rows lie in one line, of which each worker takes an equal share. A row with no more
than `top_k` tokens keeps them all, and takes no room. A run is the neighbouring rows of one request
within a block. They are scored together, so a share of their room is that share of their tiles.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.integers import cdiv, within
from pallas_attn.ops.select import call
from pallas_attn.ops.select.call import SelectOperands, SelectOptions
from pallas_attn.ops.select.mosaic_config import MosaicSelectConfig
from pallas_attn.parts.mosaic import lanes
from pallas_attn.parts.mosaic.rows import read_in_each_warp


class Piece(NamedTuple):
    """Tokens `[start, stop)` of a request, for rows `[first_row, stop_row)`."""

    request: jax.Array
    first_row: jax.Array
    stop_row: jax.Array
    start: jax.Array
    stop: jax.Array


class _Run(NamedTuple):
    request: jax.Array
    first_row: jax.Array
    stop_row: jax.Array
    count: jax.Array  # type: ignore[assignment]  # The largest of its rows'.
    start: jax.Array  # Where it lies on the line.
    stop: jax.Array


def candidates_of(options: SelectOptions, refs: SelectOperands, counts: Any, requests: Any) -> Any:
    """`call.candidates` inside a kernel."""
    layer = [ref[()] for ref in refs.indexer.layer]
    return call.candidates(options, counts, requests, refs.indexer.page_table.shape[0], layer)


@dataclasses.dataclass(frozen=True)
class Line:
    """A round's rows, seen from inside a kernel."""

    options: SelectOptions
    config: MosaicSelectConfig
    refs: SelectOperands

    def for_each_piece(self, worker: jax.Array, workers: int, run: Callable[[Piece], None]) -> None:
        """Calls `run` with each of a worker's pieces."""
        block_kv = self.config.block_kv
        total = cdiv(self._read_rows()[2], block_kv).sum()
        share = cdiv(total, workers)
        end = jnp.minimum((worker + 1) * share, total)

        def visit(place: jax.Array) -> jax.Array:
            found = self._find(place)
            num_rows = found.stop_row - found.first_row
            start, stop = (lax.div(x - found.start, num_rows) * block_kv for x in (place, end))
            stop = jnp.where(end < found.stop, stop, found.count)
            run(Piece(*found[:3], start, stop))
            return found.stop

        lax.while_loop(lambda place: place < end, visit, worker * share)

    def _read_rows(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the rows, their requests and the tokens to score. Spare rows have none."""
        (size,) = self.refs.counts.shape
        how = {"interpret": self.options.target.interpret}
        rows, counts = read_in_each_warp(self.refs.counts, 0, size, **how)
        requests = rows
        if self.refs.request_ids is not None:
            _, requests = read_in_each_warp(self.refs.request_ids, 0, size, **how)
        counts = candidates_of(self.options, self.refs, counts, requests)
        is_scored = (rows < size) & (counts > self.options.top_k)
        return rows, requests, jnp.where(is_scored, counts, 0)

    def _find(self, place: jax.Array) -> _Run:
        """Returns the run at a place on the line."""
        rows, requests, counts = self._read_rows()
        tiles = cdiv(counts, self.config.block_kv)
        row = jnp.int32(0)
        if self.refs.counts.shape[0] > 1:
            starts, _ = lanes.sums_before(tiles, interpret=self.options.target.interpret)
            row = (starts + tiles <= place).astype(jnp.int32).sum()
        request = row if self.refs.request_ids is None else self.refs.request_ids[row]

        first_row = row
        stop_row = row + 1
        if (block_rows := self.config.block_rows) > 1:
            block = lax.div(row, block_rows) * block_rows
            is_apart = (requests != request) | (counts == 0)
            first_row = jnp.where(is_apart & (rows < row), rows + 1, 0).max()
            first_row = jnp.maximum(first_row, block)
            stop_row = jnp.where(is_apart & (rows > row), rows, len(rows)).min()
            stop_row = jnp.minimum(stop_row, block + block_rows)
        count = jnp.where(within(rows, first_row, stop_row), counts, 0).max()
        start, stop = (jnp.where(rows < edge, tiles, 0).sum() for edge in (first_row, stop_row))
        return _Run(request, first_row, stop_row, count, start, stop)
