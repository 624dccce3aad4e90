"""The cases of decode on shared prefixes, and of making its plan."""

import dataclasses
import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from bench import attention, cascade, floors
from bench.case import Contender, count
from bench.data import normal
from bench.decode import Decode, Inputs, for_flashinfer


def shared_table(
    groups: int, members: int, prefix: int, own: np.ndarray, width: int = 0
) -> jax.Array:
    """Returns a table whose groups are adjacent rows. Sizes are in pages, and `own` is by row."""
    parts = attention.shuffled_table(np.array([*[prefix] * groups, *own]))
    prefixes = jnp.repeat(parts[:groups, :prefix], members, axis=0)
    table = jnp.hstack([prefixes, parts[groups:, : own.max()]])
    return jnp.pad(table, ((0, 0), (0, max(width - table.shape[1], 0))))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SharedDecode(Decode):
    """A case of `paged_decode` on a plan that holds the table. Making the plan is not timed.

    Attributes:
      members: The requests of each group.
      prefix: The keys that a group shares, in whole pages. They count in `lens`.
    """

    members: int = 1
    prefix: int = 0

    @property
    def groups(self) -> int:
        """Their number."""
        return len(self.lens) // self.members

    @property
    def workload(self) -> str:
        """See `Case`."""
        return "shared prefixes"

    @property
    def work(self) -> str:
        """Such as "8 groups of 16 on 4096 shared keys and 256 own"."""
        if not self.prefix:
            return f"nothing shared, {super().work}"
        groups = f"{count(self.groups, 'group')} of {self.members}"
        return f"{groups} on {self.prefix} shared keys and {self.lens[0] - self.prefix} own"

    @property
    def live_bytes(self) -> int:
        """Each prefix counts once."""
        return (sum(self.lens) - (len(self.lens) - self.groups) * self.prefix) * self.token_bytes

    @property
    def flops(self) -> None:
        """The floor is the read."""

    def table(self) -> tuple[jax.Array, int]:
        """Returns the page table, and the number of pages that it names."""
        prefix = self.prefix // self.page_size
        own = -(-np.array(self.lens) // self.page_size) - prefix
        width = self.table_tokens // self.page_size
        table = shared_table(self.groups, self.members, prefix, own, width)
        return table, int(self.groups * prefix + own.sum())

    def inputs(self) -> Inputs:
        """The pool holds the live pages and no others."""
        table, num_pages = self.table()
        q = normal(0, (len(self.lens), self.q_len, self.heads[0], self.head_dim), self.dtype)
        return Inputs(q, self.random_cache(num_pages, self.page_size), table, jnp.int32(self.lens))

    def plan(self, cache: Any, table: jax.Array, lens: jax.Array) -> pa.DecodePlan:
        """Returns the plan."""
        shape: Any = {"num_q_heads": self.heads[0], "q_len": self.q_len}
        return pa.plan_decode(lens, cache, **shape, page_table=table)

    def contenders(self) -> dict[str, Contender | str]:
        """Ours with and without sharing, FlashInfer's cascade, and a plain read."""
        plain = super().contenders()

        def planned(inputs: Inputs) -> tuple[Any, ...]:
            return inputs.q, inputs.cache, None, self.plan(*inputs[1:])

        def run(arguments: tuple[Any, ...], backend: Any = None) -> jax.Array:
            return pa.paged_decode(*arguments, **self.options, backend=backend)

        def in_triton(inputs: Inputs) -> tuple[Any, ...]:
            with _without_mosaic():  # Or each call would list the splits again.
                return planned(inputs)

        found = {
            "ours": Contender(run, planned),
            "unshared": plain["ours"],
            "backend=triton": Contender(functools.partial(run, backend="triton"), in_triton),
            "unshared triton": plain["backend=triton"],
            "read": floors.read(self.live_bytes),
        }
        if self.prefix and not (self.scales or self.latent):
            found["FlashInfer"] = cascade.contender(
                self.members, self.prefix, for_flashinfer, self._unpack
            )
        return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class Planning(SharedDecode):
    """A case of `plan_decode` with a page table. A plan is checked against XLA's."""

    @property
    def workload(self) -> str:
        """See `Case`."""
        return "finding shared prefixes"

    @property
    def work(self) -> str:
        """See `Case`."""
        return f"{super().work}, page table for {self.table_tokens}"

    @property
    def live_bytes(self) -> int:
        """The whole table."""
        return 4 * len(self.lens) * self.table_tokens // self.page_size

    def inputs(self) -> Any:
        """A plan reads no key."""
        return self.table()[0], jnp.int32(self.lens)

    def reference(self, inputs: Any) -> jax.Array:
        """See `Case`."""
        return self._in_xla(inputs).astype(jnp.float32)

    def contenders(self) -> dict[str, Contender | str]:
        """The planner of Hopper, and that of other GPUs."""
        return {"ours": Contender(self._splits), "in XLA": Contender(self._in_xla, is_slow=True)}

    def _splits(self, inputs: Any) -> Any:
        """Returns the plan's last table, which depends on all of its work."""
        from pallas_attn.ops.decode.split_list import ListedSplit  # An older baseline has none.

        cache = jax.eval_shape(lambda: self.random_cache(1, self.page_size))
        return jax.tree.leaves(self.plan(cache, *inputs))[-1].reshape(-1, len(ListedSplit._fields))

    def _in_xla(self, inputs: Any) -> Any:
        with mock.patch("pallas_attn.ops.decode.stages.has_kernels", return_value=False):
            return self._splits(inputs)


def _without_mosaic() -> Any:
    return mock.patch("pallas_attn.core.backends._mosaic_unavailable", return_value="left out")
