"""What the first kernel leaves for the second, and the constant matrices with which it finds that.

A chunk's summary is a `spans.Span`, and is found in the same way, by joining runs of 1, 2, 4, ...
tokens. At each of those levels a token decays to or from the middle of its pair of runs. So every
factor is at most 1: no gate is too strong, and the products fit in float16. Each exponent is a sum
of log-decays, never a difference of sums, and a matrix of zeros and ones takes all at once.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.kda.call import Heads
from pallas_attn.ops.kda.chunked.plan import CHUNK

SPAN = 64  # The channels of a tile. Its rows are 128 bytes, the widest swizzle.
LEVELS = 6  # The joins that make a chunk of single tokens.

# Log-decays are summed in float16 and base 2. This unit keeps the slowest of them normal numbers.
GATE_UNIT = 2.0**-8
STRONGEST_GATE = -160.0  # A float32 state keeps nothing through it.
# Where a head has one decay, exponents are differences of sums. This keeps them good to 2^-12.
STRONGEST_HEAD_GATE = -64.0
EXPONENT_BITS = 0x7F800000  # They alone round a positive float32 down to a power of two.

# The matrices of `masks` and of `sums` that follow those of the levels.
DIAGONAL, LOWER = LEVELS, LEVELS + 1
THROUGH, AFTER = LEVELS, LEVELS + 1

_TOKEN, _OTHER = np.indices((CHUNK, CHUNK))


def masks() -> np.ndarray:
    """Returns the pairs of tokens that each level joins, then `DIAGONAL` and `LOWER`."""
    levels = [((_TOKEN ^ _OTHER) >> level == 1) & (_OTHER < _TOKEN) for level in range(LEVELS)]
    return np.array([*levels, _OTHER == _TOKEN, _OTHER <= _TOKEN], np.float16)


def sums() -> np.ndarray:
    """Returns the gates that each token sums at each level, then `THROUGH` and `AFTER` it."""

    def to_middle(level: int) -> np.ndarray:
        is_late = (_TOKEN >> level) % 2 == 1
        return (_TOKEN >> level == _OTHER >> level) & (is_late == (_OTHER <= _TOKEN))

    chosen = [*map(to_middle, range(LEVELS)), _OTHER <= _TOKEN, _OTHER > _TOKEN]
    return GATE_UNIT * np.array(chosen, np.float16)


class Summaries(NamedTuple):
    """A round's scratch. Tiles have a row for each token, so short requests waste none."""

    tiles: Any  # [HV, tiles, rows, SPAN], in the inputs' dtype.
    factors: Any  # float32 [chunks, HV, width]


@dataclasses.dataclass(frozen=True)
class SummaryFormat:
    """Where the parts of a summary lie.

    The tiles are `inverse`, `scores`, and the spans of `q_in`, `k_in` and `k_out`. The factors are
    the chunk's decay.

    Attributes:
      factored: Whether those three are left as q and k times a power of two, which rounds nothing,
        and a factor for each token. That takes one decay for each head. The factors are then those
        three, and the decay.
      raw: Whether that power is 1, so that q and k need not be stored. That takes bfloat16's range.
    """

    heads: Heads
    factored: bool
    raw: bool = False

    inverse = 0
    scores = 1
    q_in = 2

    @property
    def spans(self) -> int:
        """The tiles that K channels take."""
        return ceil_div(self.heads.k_dim, SPAN)

    @property
    def padded_keys(self) -> int:
        """The channels of those tiles."""
        return self.spans * SPAN

    @property
    def k_in(self) -> int:
        """Its first tile."""
        return self.q_in + self.spans

    @property
    def k_out(self) -> int:
        """Its first tile. If factored, it is the same k."""
        return self.k_in + (0 if self.factored else self.spans)

    @property
    def num_tiles(self) -> int:
        """The tiles that are stored."""
        return self.q_in if self.raw else self.k_out + self.spans

    @property
    def num_factors(self) -> int:
        """The factors of a chunk's head."""
        return 4 * CHUNK if self.factored else self.padded_keys

    def declare(self, round_rows: int, num_chunks: int, dtype: Any) -> Summaries:
        """Returns the shapes of a round's scratch. Its last chunk may pass the round's last row."""
        heads = self.heads.num_v_heads
        return Summaries(
            jax.ShapeDtypeStruct((heads, self.num_tiles, round_rows + CHUNK, SPAN), dtype),
            jax.ShapeDtypeStruct((num_chunks, heads, self.num_factors), jnp.float32),
        )
