"""Cutting packed requests into chunks, on the device.

A request is cut from its own first token, so its chunks do not depend on its neighbours. A long
batch is taken in rounds, which bound the scratch. A round has the chunks that start in its rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_attn.cache.states import Start, StateSlots, filler, find_starts
from pallas_attn.core.integers import cdiv, offsets_in_order

CHUNK = 64


class Packing(NamedTuple):
    """The B requests of a call, and then its spare rows, as one that does not run."""

    first_row: jax.Array
    length: jax.Array
    start: Start

    @property
    def is_single(self) -> jax.Array:
        """Which requests have one token, and so go to the decode kernel."""
        return self.start.runs & (self.length == 1)


class ChunkTable(NamedTuple):
    """A round's chunks. Inside a kernel these are references."""

    count: Any  # []
    origin: Any  # []: the row at which the round's scratch starts.
    first_row: Any
    length: Any
    runs: Any
    filler: Any  # The output of a chunk that does not run.


class RequestTable(NamedTuple):
    """What each request does in a round. Inside a kernel these are references."""

    origin: Any
    layer: tuple[Any, ...]
    first_row: Any
    length: Any
    first_chunk: Any
    source: Any  # The slot to start from, or -1 for zeros.
    destination: Any  # The slot to store in, or -1 if there is nothing to do.


def find_packing(slots: StateSlots, pool: jax.Array, offsets: jax.Array, num_rows: int) -> Packing:
    """Looks up every request. If the offsets are out of order, all rows are spare and give NaN."""
    in_order = offsets_in_order(offsets[:-1], offsets[1:], jnp.arange(len(offsets) - 1), num_rows)
    first_row = jnp.where(in_order, offsets, 0)
    start = find_starts(slots, pool)
    start = Start(
        start.layer,
        slot=jnp.append(start.slot, -1),
        destination=jnp.append(start.destination, -1),
        fresh=jnp.append(start.fresh, False),
        runs=jnp.append(start.runs & in_order, False),
        otherwise=jnp.append(
            filler(start, start.slot, slots, pool), jnp.where(in_order, 0, jnp.nan)
        ),
    )
    return Packing(first_row, jnp.diff(first_row, append=num_rows), start)


def most_chunks(num_requests: int, round_rows: int) -> int:
    """Returns a bound on the chunks of a round. Each request, and the spare rows, may add one."""
    return min(round_rows // CHUNK + num_requests + 1, round_rows)


def plan_round(
    packing: Packing, origin: jax.Array, round_rows: int
) -> tuple[ChunkTable, RequestTable]:
    """Plans the round that has `round_rows` rows from `origin` on."""
    start = packing.start

    def tokens_before(row: jax.Array) -> jax.Array:
        """Counts each request's tokens in the chunks that start before a row."""
        chunks = cdiv(jnp.maximum(row - packing.first_row, 0), CHUNK)
        return jnp.minimum(chunks * CHUNK, packing.length)

    done = tokens_before(origin)
    first_row = packing.first_row + done
    length = jnp.where(packing.is_single, 0, tokens_before(origin + round_rows) - done)
    counts = cdiv(length, CHUNK)
    ends = jnp.cumsum(counts)
    first_chunk = ends - counts

    index = jnp.arange(most_chunks(len(length) - 1, round_rows))
    owner = (ends[:-1] <= index[:, None]).sum(1)
    skipped = (index - first_chunk[owner]) * CHUNK
    chunks = ChunkTable(
        count=ends[-1],
        origin=origin,
        first_row=first_row[owner] + skipped,
        length=jnp.minimum(length[owner] - skipped, CHUNK),
        runs=start.runs[owner],
        filler=start.otherwise[owner],
    )

    only_writes = (packing.length == 0) & start.always_writes & (origin == 0)
    active = start.runs & ((length > 0) | only_writes)
    source = jnp.where(done > 0, start.destination, jnp.where(start.fresh, -1, start.slot))
    destination = jnp.where(active, start.destination, -1)
    requests = RequestTable(
        origin, start.layer, first_row, length, first_chunk, source, destination
    )
    return chunks, requests
