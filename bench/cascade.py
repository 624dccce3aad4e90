"""FlashInfer on shared prefixes: its cascade as shipped, and the same steps put together by hand.

It is told the groups, and plans on the host. Neither is timed.
"""

import functools
from collections.abc import Callable
from typing import Any

from bench import flashinfer, pytorch
from bench.case import Contender
from bench.flashinfer import Arrays, Batch, Kernel


def contender(
    members: int, prefix: int, prepare: Callable[[Any], Arrays], unpack: Callable[[Any], Any]
) -> Contender | str:
    """Returns the column of adjacent groups of so many `members`, which share so many keys."""

    def settings(arrays: Arrays) -> dict[str, pytorch.Planner]:
        levels = _levels(arrays, members, prefix)
        return {
            "cascade": functools.partial(_shipped, *levels),
            "FA2 by hand": functools.partial(_by_hand, *levels, "fa2"),
            "FA3 by hand": functools.partial(_by_hand, *levels, "fa3"),
            "plain": functools.partial(Batch(arrays, None).paged, "fa2"),
        }

    return flashinfer.column(settings, prepare, unpack)


def _levels(arrays: Arrays, members: int, prefix: int) -> tuple[Batch, Batch]:
    """Returns the batch of prefixes, whose queries are a group's, and that of the rest."""
    _, _, _, table, kv_lens, q_lens = arrays
    shared = arrays._replace(
        page_table=table[::members],
        kv_lens=kv_lens[::members] * 0 + prefix,
        q_lens=q_lens[::members] * members,
    )
    pages = prefix // arrays.kv.shape[2]
    own = arrays._replace(page_table=table[:, pages:], kv_lens=kv_lens - prefix)
    return Batch(shared, None, masked=False), Batch(own, None)


def _shipped(shared: Batch, own: Batch) -> Kernel:
    wrapper = own.library.MultiLevelCascadeAttentionWrapper(2, own.workspace)
    lists = zip(*((*x.page_lists(), x.last_page_lens) for x in (shared, own)), strict=True)
    wrapper.plan(*map(list, lists), *own.shape, own.page_size, q_data_type=own.arrays.q.dtype)
    return lambda x: wrapper.run(x.q, x.kv)


def _by_hand(shared: Batch, own: Batch, backend: str) -> Kernel:
    prefixes = shared.paged(backend, return_lse=True)
    rests = own.paged("fa2", return_lse=True)

    def run(x: Arrays) -> Any:
        out, lse = rests(x)
        own.library.merge_state_in_place(out, lse, *prefixes(x))
        return out

    return run
