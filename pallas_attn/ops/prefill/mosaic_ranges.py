"""What Mosaic prefill does with `key_ranges` before its warpgroups take their roles.

A tile's size is static and the ranges are traced. So a kernel may hold a program for each of a few
configs, and picks one from a sample of the ranges. Every CTA takes the same sample, since an
item's splits must agree on its tiles. A poor sample costs only time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_attn.attention.masks import Mask
from pallas_attn.core.integers import cdiv, ceil_div, divide
from pallas_attn.ops.prefill.mosaic_config import MOST_SHORT_WINDOW, MosaicPrefillConfig
from pallas_attn.ops.prefill.requests import Lengths
from pallas_attn.parts.mosaic.lanes import sum_in_warp
from pallas_attn.parts.mosaic.launch import ROLE
from pallas_attn.parts.mosaic.registers import ACROSS_LANES, iota
from pallas_attn.parts.mosaic.rows import gather_rows, prefetch_all

_MOST_PREFETCHED_TOKENS = 2**14  # A longer call is not bound by latency.
_SAMPLES = 32  # One for each lane of a warp.
_GOLDEN_SECTION = 0.618034
_LAST_SAMPLED_KEY = 2**25  # Sums over the samples then stay within int32.
_MOST_SHORT_KEYS = MOST_SHORT_WINDOW + 256  # An item's tiles reach past one query's window.


def prefetch_ranges(mask_gmem: Mask | None, *, interpret: bool) -> None:
    """Calls any ranges into L2, while the producers read the plan."""
    for ref in jax.tree.leaves(mask_gmem):
        if ref.size <= _MOST_PREFETCHED_TOKENS:
            is_first = lax.axis_index("worker") + lax.axis_index(ROLE) == 0
            pl.when(is_first)(functools.partial(prefetch_all, ref, interpret=interpret))


def choose_by_sample(
    configs: Sequence[MosaicPrefillConfig],
    mask_gmem: Mask,
    lengths_gmem: Lengths,
    group: int,
    *,
    interpret: bool,
) -> jax.Array:
    """Returns the number of the config whose tiles cover the sampled items with the fewest keys.

    Long ranges always get the first. On short ones, the later of two equals wins.
    """
    read = functools.partial(gather_rows, layout=ACROSS_LANES, interpret=interpret)
    num_tokens = mask_gmem.start.shape[0]
    first, last = _sample_blocks(num_tokens, ceil_div(configs[0].block_q, group))
    is_live = functools.partial(_is_live, lengths_gmem, num_tokens, read)
    counts = is_live(first) & is_live(last)
    start = jnp.clip(read(mask_gmem.start, first), 0, _LAST_SAMPLED_KEY)
    stop = jnp.clip(read(mask_gmem.stop, last), 0, _LAST_SAMPLED_KEY)

    def total(x: jax.Array) -> jax.Array:
        return sum_in_warp(jnp.where(counts, x, 0), interpret=interpret)

    def covered_keys(config: MosaicPrefillConfig) -> jax.Array:
        first_key = start - lax.rem(start, config.alignment or config.block_kv)
        keys = jnp.maximum(stop - first_key, 0)
        return total(cdiv(keys, config.block_kv) * config.block_kv)

    choice = jnp.int32(0)
    long_from = total(0 * start + _MOST_SHORT_KEYS)
    fewest = covered_keys(configs[0])
    for number, config in enumerate(configs[1:], start=1):
        keys = covered_keys(config)
        choice = jnp.where((keys <= fewest) & (keys < long_from), number, choice)
        fewest = jnp.minimum(keys, fewest)
    return choice


def _sample_blocks(num_tokens: int, block_tokens: int) -> tuple[jax.Array, jax.Array]:
    """Returns the first and the last token of blocks from all over a call.

    They lie a golden section apart. Equal steps would meet each chunk of a mask at the same place.
    """
    turns = (iota((_SAMPLES,), 0, ACROSS_LANES) + 1).astype(jnp.float32) * _GOLDEN_SECTION
    fractions = turns - turns.astype(jnp.int32).astype(jnp.float32)
    blocks = (fractions * ceil_div(num_tokens, block_tokens)).astype(jnp.int32)
    first = blocks * block_tokens
    return first, jnp.minimum(first + block_tokens, num_tokens) - 1


def _is_live(
    lengths_gmem: Lengths, num_tokens: int, read: Callable[..., Any], tokens: jax.Array
) -> jax.Array:
    """Says which tokens are not padding, whose ranges must change no bit of the result."""
    if (offsets_gmem := lengths_gmem.cu_q_lens) is not None:
        return tokens < offsets_gmem[offsets_gmem.shape[0] - 1]
    if (lens_gmem := lengths_gmem.q_lens) is not None:
        requests, places = divide(tokens, num_tokens // lens_gmem.shape[0])
        return places < read(lens_gmem, requests)
    return tokens < num_tokens
