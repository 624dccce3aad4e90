"""Checks on array values. They read arrays back to the host, so they are for debugging."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_attn.attention import call, masks
from pallas_attn.cache.pools import Cache, describe
from pallas_attn.cache.states import SlotArguments, check_drafts
from pallas_attn.core import checks
from pallas_attn.ops.kda import arguments


def _on_host(name: str, value: ArrayLike, *forms: checks.Axes) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{name} is traced, so its values cannot be checked. Call this outside jax.jit, "
            "or through jax.debug.callback."
        )
    with jax.ensure_compile_time_eval():
        array = checks.integers(name, value, *forms)
    return np.asarray(array, np.int64)


def check_page_table(
    cache: Cache,
    page_table: ArrayLike,
    kv_lens: ArrayLike,
    *,
    q_len: int = 1,
    cu_q_lens: ArrayLike | None = None,
    window: int | None = None,
    key_ranges: call.KeyRanges | None = None,
) -> None:
    """Raises `ValueError` if attention would need a page that the table does not give it.

    It finds negative lengths, lengths past the table and page ids outside the pool. Entries
    past a length, left of the window or outside `key_ranges` may hold anything. For
    `paged_prefill`, pass its `cu_q_lens` in place of `q_len`. Either decides the shape of
    `key_ranges`.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> cache = pa.PagedKVCache.zeros(4, 16, 1, 64, jnp.bfloat16)
    >>> pa.check_page_table(cache, [[3, -1]], [17])
    Traceback (most recent call last):
    ValueError: page_table[0, 1] is -1, but kv_lens[0] = 17 needs a page in [0, 4) there.
    """
    spec = describe(cache)
    table = _on_host("page_table", page_table, ("B", "max_pages"))
    lens = _on_host("kv_lens", kv_lens, (len(table),))
    capacity = table.shape[1] * spec.page_size
    for row in np.flatnonzero((lens < 0) | (lens > capacity)):
        raise ValueError(
            f"kv_lens[{row}] is {lens[row]}, but must be in [0, {capacity}]: page_table has "
            f"{table.shape[1]} pages of {spec.page_size} tokens for each request."
        )
    q_len = checks.count("q_len", q_len)
    window = checks.optional_count("window", window)
    offsets = np.arange(len(table) + 1) * q_len
    tokens: list[checks.Axes] = [(len(table), q_len)]
    if q_len == 1:
        tokens.append((len(table),))
    if cu_q_lens is not None:
        if q_len != 1:
            raise ValueError("q_len and cu_q_lens each count the new tokens. Pass only one.")
        offsets = _on_host("cu_q_lens", cu_q_lens, (len(table) + 1,))
        tokens = [("N",)]
    q_lens = np.diff(offsets)
    with jax.ensure_compile_time_eval():
        mask = call.check_key_ranges(key_ranges, window, *tokens)
        first = np.asarray(masks.first_key(jnp.asarray(lens), jnp.asarray(q_lens), window))
    starts = np.arange(table.shape[1]) * spec.page_size
    live = (starts + spec.page_size > first[:, None]) & (starts < lens[:, None])
    live &= q_lens[:, None] > 0
    if mask is not None:
        live &= _pages_in(mask, offsets, lens, starts, spec.page_size)
    for row, column in np.argwhere(live & ((table < 0) | (table >= spec.num_pages))):
        raise ValueError(
            f"page_table[{row}, {column}] is {table[row, column]}, but kv_lens[{row}] = "
            f"{lens[row]} needs a page in [0, {spec.num_pages}) there."
        )


def _pages_in(
    mask: masks.Mask, offsets: np.ndarray, lens: np.ndarray, page_starts: np.ndarray, page_size: int
) -> np.ndarray:
    """Says which entries of the table hold a key of some query's range."""
    starts = _on_host("key_ranges", mask.start).ravel()
    stops = _on_host("key_ranges", mask.stop).ravel()
    _check_offsets("cu_q_lens", offsets, min(len(starts), len(stops)))
    needed = np.zeros((len(lens), len(page_starts)), bool)
    for request, (first, end) in enumerate(itertools.pairwise(offsets)):
        page_stops = np.minimum(page_starts + page_size, lens[request])
        for start, stop in zip(starts[first:end], stops[first:end], strict=True):
            needed[request] |= np.maximum(page_starts, start) < np.minimum(page_stops, stop)
    return needed


def check_offsets(offsets: ArrayLike, num_tokens: int) -> None:
    """Raises `ValueError` unless `offsets` can mark the requests among so many packed tokens.

    It is for `cu_q_lens`, `cu_kv_lens` and `cu_lens`. They must start at 0, never fall, and not
    pass `num_tokens`.

    >>> import pallas_attn as pa
    >>> pa.check_offsets([0, 5, 9, 0], 16)
    Traceback (most recent call last):
    ValueError: offsets[3] is 0, but must be in [9, 16]. Pad offsets by repeating the last.
    """
    offsets = _on_host("offsets", offsets, ("B + 1",))
    num_tokens = checks.count("num_tokens", _on_host("num_tokens", num_tokens, ()).item(), least=0)
    _check_offsets("offsets", offsets, num_tokens)


def _check_offsets(name: str, offsets: np.ndarray, num_tokens: int) -> None:
    if not len(offsets) or offsets[0]:
        raise ValueError(f"{name} must start with 0, got {offsets[:3].tolist()}.")
    for i in np.flatnonzero((np.diff(offsets) < 0) | (offsets[1:] > num_tokens)):
        raise ValueError(
            f"{name}[{i + 1}] is {offsets[i + 1]}, but must be in [{offsets[i]}, {num_tokens}]. "
            "Pad offsets by repeating the last."
        )


def check_slots(cache: Cache, slots: ArrayLike) -> None:
    """Raises `ValueError` if `append_kv` would write a slot twice, or skip one past the pool.

    Negative slots are padding, and pass.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> pa.check_slots(pa.PagedKVCache.zeros(4, 16, 1, 64, jnp.bfloat16), [7, -1, -1, 7])
    Traceback (most recent call last):
    ValueError: slots holds 7 more than once, at [0, 3]. Give each its own slot.
    """
    spec = describe(cache)
    _check_distinct("slots", _on_host("slots", slots, ("N",)), spec.num_pages * spec.page_size)


def check_state_indices(
    state: ArrayLike,
    state_indices: ArrayLike,
    *,
    num_accepted: ArrayLike | None = None,
    write_indices: ArrayLike | None = None,
) -> None:
    """Raises `ValueError` if a KDA call would race on a slot, or take a live token for padding.

    Negative indices are padding, and pass. It also finds indices past the pool, and requests with
    live tokens whose `num_accepted` picks no slot to start from. Indices that pass for KDA's
    `state` also serve a `causal_conv` pool with as many slots.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> pa.check_state_indices(jnp.zeros((8, 1, 64, 64)), [5, -1, -1, 5])
    Traceback (most recent call last):
    ValueError: state_indices holds 5 more than once, at [0, 3]. Give each its own slot.
    """
    num_slots = arguments.check_pool(state, "vk").state.shape[-4]
    slots = _on_host("state_indices", state_indices, ("B",), ("B", "T"))
    with jax.ensure_compile_time_eval():
        given = SlotArguments(slots, num_accepted, None, write_indices)
        check_drafts(given, len(slots), 1, "state", None)
    if write_indices is None:
        _check_distinct("state_indices", slots, num_slots)
    else:
        _check_in_pool("state_indices", slots, num_slots)
    sources = slots if slots.ndim == 1 else _find_sources(slots, num_accepted)
    if write_indices is not None:
        _check_forks(sources, _on_host("write_indices", write_indices), num_slots)


def _find_sources(slots: np.ndarray, num_accepted: ArrayLike | None) -> np.ndarray:
    """Returns the slot that each row of `slots` starts from, or -1 if it is all padding."""
    accepted = np.ones(len(slots), int)
    if num_accepted is not None:
        accepted = _on_host("num_accepted", num_accepted)
    sources = np.full(len(slots), -1)
    for row in np.flatnonzero((slots >= 0).any(axis=1)):
        if not 1 <= accepted[row] <= slots.shape[1]:
            raise ValueError(
                f"num_accepted[{row}] is {accepted[row]}, but must be in [1, {slots.shape[1]}]."
            )
        sources[row] = slots[row, accepted[row] - 1]
        if sources[row] < 0:
            raise ValueError(
                f"state_indices[{row}, {accepted[row] - 1}] is padding, but the request starts "
                "there and has live tokens. Keep the slot of its last accepted token in place."
            )
    return sources


def _check_forks(sources: np.ndarray, destinations: np.ndarray, num_slots: int) -> None:
    _check_distinct("write_indices", destinations, num_slots)
    for row in np.flatnonzero((sources < 0) != (destinations < 0)):
        raise ValueError(
            f"Request {row} starts from slot {sources[row]} and write_indices[{row}] is "
            f"{destinations[row]}, so it is padding. Give it two slots, or -1 for both."
        )
    for reader in np.flatnonzero(np.isin(sources, destinations) & (sources != destinations)):
        if sources[reader] >= 0:
            (writer,) = np.flatnonzero(destinations == sources[reader])
            raise ValueError(
                f"write_indices[{writer}] is {sources[reader]}, the slot that request {reader} "
                "starts from. Write to a slot that no other request reads."
            )


def _check_in_pool(name: str, slots: np.ndarray, size: int) -> None:
    for at in np.argwhere(slots >= size):
        raise ValueError(
            f"{name}{at.tolist()} is {slots[*at]}, past the pool's {size} slots. Pad with -1."
        )


def _check_distinct(name: str, slots: np.ndarray, size: int) -> None:
    _check_in_pool(name, slots, size)
    values, counts = np.unique(slots[slots >= 0], return_counts=True)
    for slot in values[counts > 1]:
        places = np.argwhere(slots == slot).squeeze().tolist()
        raise ValueError(
            f"{name} holds {slot} more than once, at {places}. Give each its own slot."
        )
