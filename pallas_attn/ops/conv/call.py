"""A convolution call as the back ends receive it."""

import dataclasses
from typing import Any, NamedTuple

from pallas_attn.cache.states import StateSlots
from pallas_attn.core.backends import Target
from pallas_attn.core.integers import ceil_div


@dataclasses.dataclass(frozen=True)
class ConvOptions:
    """The static part of a call.

    Attributes:
      num_tokens: T, or None if the requests are packed.
    """

    num_tokens: int | None
    silu: bool
    target: Target


class ConvOperands(NamedTuple):
    """The arrays of a call, but for the pool. Inside a kernel they are references."""

    x: Any  # [N, C]
    weight: Any  # [C, width]
    bias: Any  # None or [C]
    offsets: Any  # None or [B + 1]
    slots: StateSlots

    @property
    def num_requests(self) -> int:
        """B."""
        return int(self.slots.indices.shape[0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvConfig:
    """A CTA's share: some channels of a piece of one request. It changes no bit of the result.

    A request's first piece alone reads its slot, and also stores its last inputs. So no CTA writes
    what another reads.

    Attributes:
      block_c: The channels.
      piece_rows: The most tokens of a piece. Unless it is a whole request, at least the history's.
      unroll: The rows that load at once.
    """

    block_c: int
    piece_rows: int
    unroll: int

    @classmethod
    def fitted(
        cls,
        options: ConvOptions,
        operands: ConvOperands,
        *,
        block_c: int,
        piece_rows: int,
        unroll: int,
    ) -> "ConvConfig":
        """Fits the pieces to short requests. Tokens with a slot each are never cut apart."""
        if tokens := options.num_tokens:
            piece_rows = tokens if operands.slots.has_columns else min(piece_rows, tokens)
        return cls(block_c=block_c, piece_rows=piece_rows, unroll=min(unroll, piece_rows))

    def num_pieces(self, options: ConvOptions, operands: ConvOperands) -> int:
        """Counts the pieces. Packed request r has those from `offsets[r] // piece_rows + r` on.

        That needs no running sum, and leaves it at least one. The spare rows are request B.
        """
        if options.num_tokens is None:
            return len(operands.x) // self.piece_rows + operands.num_requests + 1
        return operands.num_requests * ceil_div(options.num_tokens, self.piece_rows)
