"""A CTA of Mosaic decode that also takes the splits of groups, which share a prefix.

The queries of a block of members are the rows of one or two consumers. They come from the same
stream as a request's own splits, so the producer runs ahead from one kind into the other:

    consumer 0   a group's rows 0..63     a request's rows, as in any decode
    consumer 1   a group's rows 64..127   hands the tiles straight back

Every member sees every key of a shared tile. So those need no mask, and have no dead values that
one consumer would have to clear for both.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.attention.softmax import State
from pallas_attn.core.integers import divide
from pallas_attn.ops.decode.mosaic_config import MosaicDecodeConfig
from pallas_attn.ops.decode.mosaic_cta import DecodeCta, Queries, Visit
from pallas_attn.ops.decode.split_list import ListedSplit, SplitList
from pallas_attn.parts.mosaic import epilogue, loops, registers, wide
from pallas_attn.parts.mosaic.config import WGMMA_M
from pallas_attn.parts.mosaic.launch import ROLE
from pallas_attn.parts.mosaic.mask import NoMask
from pallas_attn.parts.mosaic.rows import gather_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupCta(DecodeCta):
    """A CTA whose `config` is for a request's own splits, if its launch has any."""

    schedule: SplitList
    group_config: MosaicDecodeConfig
    group_q_smem: Any  # [consumers, 64, D]

    @property
    def _block(self) -> Any:
        """Which 64 rows of a group this warpgroup works on."""
        return lax.axis_index(ROLE) if self.group_config.num_consumers > 1 else 0

    @property
    def _member_rows(self) -> int:
        return self.refs.q.shape[1] // self.options.spec.num_kv_heads

    def consumer(self) -> None:
        """Attends to every split in which it has rows."""
        self._for_each_by_line(
            own=self._or_skip(lambda split, step: self._attender()(split, step)),
            shared=self._or_skip(self._attend_group),
        )
        if self.mail is not None:
            self.mail.close()

    def follower(self) -> None:
        """Adds the second half of every split's values."""

        def follow_group(split: Any, step: jax.Array) -> None:
            self._store_group(split, self._follow(split, step), wide.FOLLOWER_CHANNEL)

        self.mail.open()
        self._for_each_by_line(own=self._follow_request, shared=follow_group)

    def _for_each_by_line(self, **runs: Visit) -> None:
        counting = {line: self._counting(run) for line, run in runs.items()}
        worker = lax.axis_index("worker")
        self.schedule.for_each_by_line(self.tables, worker, counting, jnp.int32(0))

    def _or_skip(self, attend: Visit) -> Visit:
        def attend_or_skip(split: Any, step: jax.Array) -> None:
            tiles = functools.partial(self._tile, split, step)
            lax.cond(
                self._block * WGMMA_M < split.members * self._member_rows,
                lambda: attend(split, step),
                lambda: loops.skip(self._stream, tiles, self._tiles(split)[1]),
            )

        return attend_or_skip if self.group_config.num_consumers > 1 else attend

    def _attend_group(self, split: Any, step: jax.Array) -> None:
        rows = self._group_rows(split, "request")
        queries = Queries(self.refs.q, rows, self.group_q_smem.at[self._block])
        self._store_group(split, self._attend(self.group_config, queries, NoMask(), split, step))

    def _store_group(self, split: ListedSplit, state: State, first_channel: int = 0) -> None:
        rows = self._group_rows(split, "partial", split.piece)
        where: Any = {"first_channel": first_channel, "interpret": self.options.target.interpret}
        epilogue.store_partial(self.results.partials, ..., rows, state, **where)

    def _group_rows(self, split: ListedSplit, field: str, offset: Any = 0) -> jax.Array:
        """Returns this warpgroup's rows, or -1, in an array that its members' `field` indexes."""
        index = registers.iota((WGMMA_M,), 0, registers.PER_ROW) + self._block * WGMMA_M
        member, index = divide(index, self._member_rows)
        entry = split.first_member + jnp.minimum(member, split.members - 1)
        where = entry * len(ListedSplit._fields) + ListedSplit._fields.index(field)
        interpret = self.options.target.interpret
        outer = gather_rows(self.tables, where, registers.PER_ROW, interpret=interpret) + offset
        rows = outer * self.refs.q.shape[1] + self._locate(index)[1]
        return jnp.where(member < split.members, rows, -1)
