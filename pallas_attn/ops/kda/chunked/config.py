"""What the chunked kernels of both back ends need of a call, and share of a config."""

import dataclasses
import itertools

import jax.numpy as jnp

from pallas_attn.core.integers import ceil_div
from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.ops.kda.chunked.plan import most_chunks
from pallas_attn.ops.kda.chunked.summary import SummaryFormat

_MOST_SCRATCH_BYTES = 640 * 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChunkedConfig:
    """A call's scratch, and its decode kernel.

    Attributes:
      round_rows: The rows whose chunks are summarised at once.
      decode: The config for requests of one token.
    """

    form: SummaryFormat
    round_rows: int
    decode: object


def keeps_float32(operands: KdaOperands) -> bool:
    """Says whether the caller's dtypes ask for float32 arithmetic."""
    return any(x.dtype == jnp.float32 for x in operands.tokens[:3])


def unsupported_inputs(options: KdaOptions, operands: KdaOperands) -> str | None:
    """Says why no chunked kernel can take a call, or returns None."""
    dtypes = [x.dtype.name for x in operands.tokens[:3]]
    if keeps_float32(operands) or len(set(dtypes)) > 1:
        return f"it needs q, k and v all in bfloat16 or all in float16, not {', '.join(dtypes)}"
    if not options.activations.l2norm:
        return "it needs l2norm=True, which keeps its products within float16"
    return None


def round_rows(form: SummaryFormat, operands: KdaOperands) -> int:
    """Returns the rows of the fewest equal rounds whose scratch is within bounds."""
    num_rows = max(len(operands.tokens.b), 1)

    def fits(rows: int) -> bool:
        scratch = form.declare(rows, most_chunks(operands.num_requests, rows), jnp.float16)
        return rows == 1 or sum(x.size * x.dtype.itemsize for x in scratch) <= _MOST_SCRATCH_BYTES

    return next(filter(fits, (ceil_div(num_rows, rounds) for rounds in itertools.count(1))))
