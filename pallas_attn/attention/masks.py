"""Which keys a query sees.

Every mask is one range of keys for each query. Causal masks and windows work it out from the
lengths, and `key_ranges` lists it. A tree adds a bit for each draft.

These functions take arrays in XLA, and scalars or register arrays in a Mosaic kernel.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.core.integers import MAX_TOKENS, within

WORD_BITS = 32
NO_KEY = MAX_TOKENS + 1  # Past every key, and touching none.


class Drafts(NamedTuple):
    """A tree of draft tokens. In a tuple of int32 words, bit j stands for key `first + j`."""

    first: Any  # For each request.
    hidden: tuple[Any, ...]  # For each query, the drafts that it does not see.
    unseen: tuple[Any, ...]  # For each request, those that no query sees, which are dead.


class Mask(NamedTuple):
    """Each query sees keys `[start, stop)`, apart from any drafts that are hidden from it."""

    start: Any
    stop: Any
    drafts: Any = None  # `Drafts`, or None.

    def sees(self, keys: jax.Array) -> jax.Array:
        """Says which of the keys are visible. They must broadcast with the fields."""
        seen = within(keys, self.start, self.stop)
        if self.drafts is None:
            return seen
        return seen & ~is_marked(self.drafts.hidden, keys - self.drafts.first)

    def clip(self, start: Any, stop: Any) -> "Mask":
        """Hides the keys outside `[start, stop)` too."""
        start = jnp.maximum(self.start, start)
        return self._replace(start=start, stop=jnp.minimum(self.stop, stop))


def is_marked(words: tuple[Any, ...], bit: jax.Array) -> jax.Array:
    """Says whether a bit is set. Those outside the words are not."""
    shift = bit & (WORD_BITS - 1)
    marks = (
        ((word >> shift) & 1 == 1) & (bit - shift == i * WORD_BITS) for i, word in enumerate(words)
    )
    return functools.reduce(operator.or_, marks)


class Run(NamedTuple):
    """Keys `[start, stop)`: ranges of a block's queries that overlap or touch, taken together.

    No query sees the keys between two runs, so those are dead and never read. Each query belongs
    to one run, which finishes it. Those that see nothing make up a last run, with no keys.
    """

    start: Any
    stop: Any
    unmasked_start: Any  # All of its queries see these keys.
    unmasked_stop: Any
    following: Any  # Where the next run starts. After the last, that is past `NO_KEY`.

    def holds(self, mask: Mask) -> jax.Array:
        """Says which queries belong to it."""
        return within(_with_empty_last(mask).start, self.start, self.stop + 1)


def _with_empty_last(mask: Mask) -> Mask:
    sees_any = mask.start < mask.stop
    return Mask(jnp.where(sees_any, mask.start, NO_KEY), jnp.where(sees_any, mask.stop, NO_KEY))


def find_run(least: Callable[..., tuple[jax.Array, ...]], first: jax.Array) -> Run:
    """Returns a block's first run from key `first` on.

    `least(f)` returns the minima, over the block's queries, of the arrays in `f(mask)`.
    """

    def of_remaining(mask: Mask) -> tuple[jax.Array, ...]:
        start, stop, _ = _with_empty_last(mask)
        return tuple(jnp.where(start >= first, x, NO_KEY + 1) for x in (start, stop))

    def extend(run: Run) -> Run:
        def of_joining(mask: Mask) -> tuple[jax.Array, ...]:
            start, stop, _ = _with_empty_last(mask)
            joins = within(start, first, run.stop + 1)
            later = jnp.where(start > run.stop, start, NO_KEY + 1)
            return jnp.where(joins, -stop, 0), jnp.where(joins, -start, 0), later

        stop, greatest_start, following = least(of_joining)
        return run._replace(stop=-stop, unmasked_start=-greatest_start, following=following)

    start, least_stop = least(of_remaining)
    seed = Run(start, least_stop, start, least_stop, following=start)
    return lax.while_loop(lambda run: run.following <= run.stop, extend, seed)


def narrow_run(least: Callable[..., tuple[jax.Array, ...]], run: Run) -> Run:
    """Returns a run as a few of its block's queries have it. `least` goes over those alone."""

    def of_members(mask: Mask) -> tuple[jax.Array, ...]:
        start, stop, _ = _with_empty_last(mask)
        belongs = run.holds(mask)
        lows = (jnp.where(belongs, x, NO_KEY) for x in (start, stop))
        highs = (jnp.where(belongs, -x, 0) for x in (start, stop))
        return *lows, *highs

    start, least_stop, greatest_start, stop = least(of_members)
    return Run(start, -stop, -greatest_start, least_stop, run.following)


def visible_keys(
    kv_len: jax.Array, q_len: jax.Array | int, token: jax.Array | int, window: int | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the range of keys that new token number `token` sees, aligned bottom-right."""
    stop = jnp.maximum(kv_len - (q_len - 1) + token, 0)
    return stop * 0 if window is None else jnp.maximum(stop - window, 0), stop


def both_sides(
    kv_len: jax.Array, q_len: jax.Array | int, token: jax.Array | int, window: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the same for a window that reaches as far ahead as it does back."""
    after_own = kv_len - (q_len - 1) + token
    stop = jnp.minimum(after_own, kv_len - (window - 1)) + (window - 1)  # It cannot overflow.
    return jnp.maximum(after_own, window) - window, jnp.maximum(stop, 0)


def first_key(kv_len: jax.Array, q_len: jax.Array | int, window: int | None) -> jax.Array:
    """Returns the first key that any of a request's new tokens sees."""
    return visible_keys(kv_len, q_len, 0, window)[0]


def max_live_keys(max_kv_len: int, q_len: int, window: int | None) -> int:
    """Bounds the number of keys that a request's new tokens see between them."""
    return max_kv_len if window is None else min(max_kv_len, window + q_len - 1)
