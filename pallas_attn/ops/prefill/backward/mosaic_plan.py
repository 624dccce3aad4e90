"""Laying a batch out for Mosaic's backward pass, in XLA.

Each request's query rows, and its keys, get places in a line of their own, from a multiple of
every block and tile. So no tile holds two requests. A row is a (token, query head) pair of one KV
head. What no query or key needs is stored as 0, since a weight of 0 does not cancel a NaN.

    keys    | request 0, its padding | ... | request 1 | ...... | spare keys | ... |

The kernels then know no lengths and no kind of mask: only a range of places for each row.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.masks import Mask
from pallas_attn.core.checks import INT32_MAX
from pallas_attn.core.integers import cdiv, ceil_div, within
from pallas_attn.ops.prefill.backward.call import Saved
from pallas_attn.ops.prefill.backward.mosaic_config import MosaicBackwardConfig
from pallas_attn.ops.prefill.requests import Lengths, PrefillBatch, Requests
from pallas_attn.parts.mosaic.config import WGMMA_M


class Items(NamedTuple):
    """A kernel's blocks, with the most tiles first. Each is taken once for every KV head."""

    block: Any
    first_tile: Any
    num_tiles: Any
    is_bad: Any  # Whether its request's lengths were, so that its gradients are NaN.


class BackwardPlan(NamedTuple):
    """What the kernels read. It serves every KV head.

    Attributes:
      rows: For each place, its row of `q [N * Hq, D]` under KV head 0, or -1.
      ranges: The places of the keys that each sees, which may be none.
      unmasked: For each block of 64 rows, keys that all see which see any.
      keys: For each place, its row of `k [M * Hkv, D]` under KV head 0, or -1.
      k: `[Hkv, places, D]`, like `v`.
    """

    rows: Any
    ranges: Mask
    unmasked: Mask
    keys: Any
    k: Any
    v: Any
    dq_items: Items
    dkv_items: Items


class _LinedUp(NamedTuple):
    """Arrays of `[blocks, 1]` or `[blocks, alignment]`, apart from `first`."""

    first: jax.Array  # Each request's first place.
    owner: jax.Array
    number: jax.Array  # Within the request.
    exists: jax.Array


def plan(
    config: MosaicBackwardConfig, batch: PrefillBatch, saved: Saved, lengths: Lengths
) -> BackwardPlan:
    """Returns the plan of a call."""
    num_tokens, num_q_heads, _ = saved.q.shape
    num_keys, num_kv_heads, _ = saved.k.shape
    group = num_q_heads // num_kv_heads
    requests = _with_spare_request(batch, lengths)
    is_dense = lengths.cu_q_lens is None
    row_alignment, key_alignment = config.alignment
    rows = _line_up(requests.q_start * group, num_tokens * group, row_alignment, is_dense)
    keys = _line_up(requests.source, num_keys, key_alignment, is_dense)

    request = requests.take(rows.owner)
    token, head = jnp.divmod(rows.number, group)
    start, stop, _ = batch.mask(request, jnp.minimum(token, request.q_len - 1), saved.mask)
    sees_any = (token < request.q_len) & (start < stop)
    ranges = Mask(*(jnp.where(sees_any, keys.first[rows.owner] + x, 0) for x in (start, stop)))
    ranges = jax.tree.map(jnp.ravel, ranges)
    row_numbers = jnp.where(rows.exists, (request.q_start + token) * num_q_heads + head, -1)

    of_key = requests.take(keys.owner)
    key_tokens = of_key.source + keys.number
    if saved.mask is None:
        first_seen, _ = batch.visible(of_key, 0)
        is_seen = within(keys.number, first_seen, of_key.kv_len) & (of_key.q_len > 0)
    else:
        is_seen = _covered(ranges, keys.number.size)

    def in_line(x: jax.Array) -> jax.Array:
        tokens = x.at[key_tokens.ravel()].get(mode="clip")
        return jnp.where(is_seen.reshape(-1, 1, 1), tokens, 0).swapaxes(0, 1)

    return BackwardPlan(
        rows=row_numbers.ravel(),
        ranges=ranges,
        unmasked=_seen_by_all(ranges, WGMMA_M),
        keys=jnp.where(keys.exists, key_tokens * num_kv_heads, -1).ravel(),
        k=in_line(saved.k),
        v=in_line(saved.v),
        dq_items=_dq_items(config, ranges, request.kv_len < 0),
        dkv_items=_dkv_items(config, ranges, keys.number.size, of_key.kv_len < 0),
    )


def _with_spare_request(batch: PrefillBatch, lengths: Lengths) -> Requests:
    """In a packed batch it owns the spare tokens, or all if the offsets are out of order."""
    requests, in_order = batch.describe(lengths, jnp.arange(batch.size))
    if lengths.cu_q_lens is None:
        return requests
    last = requests.take(-1)
    spare = Requests(last.q_start + last.q_len, 0, last.source + last.kv_len, 0, 0)
    broken = Requests(0, 0, 0, 0, -1)
    joined = zip(requests, spare, broken, strict=True)
    return Requests(*(jnp.where(in_order, jnp.append(x, y), bad) for x, y, bad in joined))


def _line_up(starts: jax.Array, total: int, alignment: int, is_dense: bool) -> _LinedUp:
    """Each request owns what lies up to the next one's start."""
    size = len(starts)
    if is_dense:
        each = ceil_div(total // size, alignment)
        blocks = jnp.arange(size * each)[:, None]
        first_blocks = jnp.arange(size) * each
        owner = blocks // each
    else:  # This wastes a block for each request at most, and needs no running sum.
        blocks = jnp.arange(total // alignment + size)[:, None]
        first_blocks = starts // alignment + jnp.arange(size)
        owner = (first_blocks[1:] <= blocks).sum(axis=1, keepdims=True)
    number = (blocks - first_blocks[owner]) * alignment + jnp.arange(alignment)
    exists = number < jnp.diff(starts, append=total)[owner]
    return _LinedUp(first_blocks * alignment, owner, number, exists)


def _covered(ranges: Mask, size: int) -> jax.Array:
    """Says which of so many places lie in any range."""
    reach = jnp.zeros(size, jnp.int32).at[ranges.start].max(ranges.stop, mode="drop")
    return lax.cummax(reach) > jnp.arange(size)


def _seen_by_any(ranges: Mask, block: int) -> Mask:
    """Returns each block's first key and the end of its last, or an empty range."""
    start, stop = (x.reshape(-1, block) for x in ranges[:2])
    return Mask(jnp.where(stop > 0, start, INT32_MAX).min(axis=1), stop.max(axis=1))


def _seen_by_all(ranges: Mask, block: int) -> Mask:
    start, stop = (x.reshape(-1, block) for x in ranges[:2])
    return Mask(start.max(axis=1), jnp.where(stop > 0, stop, INT32_MAX).min(axis=1))


def _dq_items(config: MosaicBackwardConfig, ranges: Mask, is_bad: jax.Array) -> Items:
    start, stop, _ = _seen_by_any(ranges, config.block_q)
    return _longest_first(start // config.dq.tile, cdiv(stop, config.dq.tile), is_bad)


def _dkv_items(
    config: MosaicBackwardConfig, ranges: Mask, num_places: int, is_bad: jax.Array
) -> Items:
    start, stop, _ = _seen_by_any(ranges, config.dkv.tile)
    origins = jnp.arange(0, num_places, config.block_kv)[:, None]
    meets = (start < origins + config.block_kv) & (stop > origins)
    tiles = jnp.arange(len(start))
    first = jnp.where(meets, tiles, INT32_MAX).min(axis=1)
    return _longest_first(first, jnp.where(meets, tiles + 1, 0).max(axis=1), is_bad)


def _longest_first(first: jax.Array, stop: jax.Array, is_bad: jax.Array) -> Items:
    count = jnp.maximum(stop - first, 0)
    is_bad = jnp.repeat(is_bad.ravel(), len(first) // is_bad.size).astype(jnp.int32)
    order = jnp.argsort(-count)
    return Items(order, jnp.minimum(first, stop)[order], count[order], is_bad[order])
