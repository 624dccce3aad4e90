"""What decode works out from `key_ranges` or `tree_mask` before it attends."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_attn.attention.masks import NO_KEY, WORD_BITS, Drafts, Mask
from pallas_attn.core import checks
from pallas_attn.core.integers import MAX_TOKENS

MAX_DRAFTS = 2 * WORD_BITS


def check_tree(tree_mask: ArrayLike, size: int, q_len: int) -> jax.Array:
    """Returns the tree of a call."""
    if q_len > MAX_DRAFTS:
        raise ValueError(
            f"tree_mask takes at most {MAX_DRAFTS} drafts for each request, and q has {q_len}. "
            "Prune the tree."
        )
    tree = checks.booleans(
        "tree_mask", tree_mask, fix="Convert a matrix of 0 and 1 with .astype(bool)"
    )
    why = "over the drafts alone, since all see the context"
    checks.shape("tree_mask", tree, (size, q_len, q_len), why=why)
    return tree


def of_tree(window: int | None, tree: jax.Array, kv_lens: jax.Array) -> Mask:
    """Returns a tree's mask. A draft's depth is the number of other drafts that it sees."""
    size, q_len, _ = tree.shape
    lens = jnp.clip(kv_lens, 0, MAX_TOKENS)
    first = lens - q_len
    start = jnp.zeros((size, q_len), jnp.int32)
    if window is not None:
        depth = (tree & ~jnp.eye(q_len, dtype=bool)).sum(axis=2)
        tree &= depth[:, :, None] - depth[:, None, :] < window
        start = jnp.maximum(first[:, None] + jnp.minimum(depth + 1 - window, 0), 0)
    drafts = Drafts(first, hidden=_pack(~tree), unseen=_pack(~tree.any(axis=1)))
    return Mask(start, jnp.broadcast_to(lens[:, None], start.shape), drafts)


def _pack(flags: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the last axis as words, lowest bit first."""
    count = flags.shape[-1]
    bits = flags.astype(jnp.int32) << lax.rem(jnp.arange(count), WORD_BITS)
    return tuple(bits[..., i : i + WORD_BITS].sum(axis=-1) for i in range(0, count, WORD_BITS))


def spans(mask: Mask) -> tuple[jax.Array, jax.Array]:
    """Returns the first key that each request's tokens see, and the end of the last; or 0 and 0."""
    sees_any = mask.start < mask.stop
    stops = jnp.where(sees_any, mask.stop, 0).max(axis=1)
    starts = jnp.where(sees_any, mask.start, NO_KEY).min(axis=1)
    return jnp.minimum(starts, stops), stops


def to_schedule(unit: int, mask: Mask, kv_lens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns origins at multiples of `unit`, and lengths from there that cover the ranges.

    A schedule on those lengths shares out only the keys that are seen.
    """
    starts, stops = spans(mask.clip(0, jnp.minimum(kv_lens, MAX_TOKENS)[:, None]))
    origins = starts // unit * unit
    return origins, stops - origins
