"""A KDA call as the back ends receive it."""

import dataclasses
from typing import Any, NamedTuple

from pallas_attn.cache.states import StateSlots
from pallas_attn.core.backends import Target
from pallas_attn.ops.kda.rule import Activations, Parameters, Raw

TRAIN_WITH = "the KDA recurrence written as a jax.lax.scan over the tokens"


@dataclasses.dataclass(frozen=True)
class Heads:
    """H, HV, K and V."""

    num_k_heads: int
    num_v_heads: int
    k_dim: int
    v_dim: int

    @property
    def group(self) -> int:
        """The number of value heads that share a key head."""
        return self.num_v_heads // self.num_k_heads


@dataclasses.dataclass(frozen=True)
class KdaOptions:
    """The static part of a call.

    Attributes:
      k_axis: Which of a head's two state axes is K.
      packed: Whether q, k and v are one array, in which they follow each other along a row.
    """

    heads: Heads
    activations: Activations
    k_axis: int
    packed: bool
    target: Target

    @property
    def first_columns(self) -> tuple[int, int, int]:
        """Where q, k and v start in their rows."""
        width = self.heads.num_k_heads * self.heads.k_dim * self.packed
        return 0, width, 2 * width


class KdaOperands(NamedTuple):
    """The arrays of a call, but for the pool. Inside a kernel they are references."""

    tokens: Raw  # Decode: [B, T, ...]. Prefill: [N, ...]. q, k and v have a row for each token.
    parameters: Parameters  # With a leading HV axis, but for the scale.
    slots: StateSlots
    # None, or [B]: the row of each request's tokens, when decode serves part of a packed batch.
    # Then only the requests that run write their output.
    rows: Any = None

    @property
    def num_requests(self) -> int:
        """B."""
        return int(self.slots.indices.shape[0])

    @property
    def num_tokens(self) -> int:
        """Decode's T."""
        return int(self.tokens.b.shape[1])

    @property
    def per_head(self) -> bool:
        """Whether a head has one decay, as in Gated DeltaNet."""
        return bool(len(self.parameters.dt_bias.shape) == 1)
