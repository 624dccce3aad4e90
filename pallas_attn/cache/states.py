"""The pools of a hybrid layer, which hold a slot for each request: which slots a call uses.

The convolution's pool and KDA's follow the same rules. `find_start` runs in XLA and in Mosaic.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.core import checks
from pallas_attn.core.integers import within


class SlotArguments(NamedTuple):
    """The arguments that pick slots, unchecked."""

    state_indices: ArrayLike
    num_accepted: ArrayLike | None
    fresh: ArrayLike | None
    write_indices: ArrayLike | None
    layer: ArrayLike | None = None


class StateSlots(NamedTuple):
    """The same as arrays. Inside a kernel they are references."""

    indices: Any  # [B, columns]
    num_accepted: Any  # None or [B]
    fresh: Any  # None or [B]
    write_indices: Any  # None or [B]
    layer: tuple[Any, ...]  # Empty, or one scalar.

    @property
    def has_columns(self) -> bool:
        """Whether each token has an index of its own, which may mark it as padding."""
        return bool(self.indices.shape[1] > 1)

    @property
    def keeps_each(self) -> bool:
        """Whether the state after each token is stored, and not only the last."""
        return self.has_columns and self.write_indices is None

    def of_token(self, request: jax.Array, token: jax.Array | int) -> jax.Array:
        """Returns a token's index."""
        return self.indices[request, token if self.has_columns else 0]


def check_drafts(
    arguments: SlotArguments, size: int, num_tokens: int, name: str, num_layers: int | None
) -> StateSlots:
    """Checks the slots of `size` requests that each have so many tokens. `name` is the pool's."""
    indices = checks.integers("state_indices", arguments.state_indices)
    why = "a slot for each request, or for each token"
    checks.shape("state_indices", indices, (size,), (size, "T or more"), why=why)
    if indices.ndim == 1:
        return check_requests(arguments, name, num_layers)
    if indices.shape[1] < max(num_tokens, 1):
        raise ValueError(
            f"state_indices must have a column for each of the {max(num_tokens, 1)} tokens, or "
            f"more, got shape {list(indices.shape)}. To keep only the last state, pass [B]."
        )
    return _check_rest(arguments, indices, name, num_layers)


def check_requests(arguments: SlotArguments, name: str, num_layers: int | None) -> StateSlots:
    """Checks slots of which each request has one."""
    indices = checks.integers("state_indices", arguments.state_indices, ("B",))
    if arguments.num_accepted is not None:
        raise ValueError(
            "num_accepted picks a column of state_indices, which has no columns. Give it shape "
            "[B, T], or leave num_accepted out."
        )
    return _check_rest(arguments, indices[:, None], name, num_layers)


def _check_rest(
    arguments: SlotArguments, indices: jax.Array, name: str, num_layers: int | None
) -> StateSlots:
    def per_request(argument: str, convert: Any) -> jax.Array | None:
        if (value := getattr(arguments, argument)) is None:
            return None
        array = convert(argument, value)
        checks.shape(argument, array, indices.shape[:1], why="one for each request")
        return array

    return StateSlots(
        indices,
        per_request("num_accepted", checks.integers),
        per_request("fresh", checks.flags),
        per_request("write_indices", checks.integers),
        checks.layer(arguments.layer, num_layers, name, "stack the layers' pools"),
    )


def check_cu_lens(cu_lens: ArrayLike, slots: StateSlots) -> jax.Array:
    """Checks the offsets of packed requests."""
    shape = (len(slots.indices) + 1,)
    return checks.integers("cu_lens", cu_lens, shape, why="one more than state_indices")


class Start(NamedTuple):
    """Where a request's state comes from, and where its last one goes."""

    layer: tuple[jax.Array, ...]
    slot: jax.Array
    destination: jax.Array
    fresh: jax.Array  # If so, the state starts as zeros.
    runs: jax.Array  # If not, the request must not touch the pool.
    otherwise: jax.Array  # Then its output: 0 for padding, NaN for a bad layer or `num_accepted`.

    @property
    def always_writes(self) -> jax.Array:
        """Whether the pool changes even if the request has no tokens."""
        return self.fresh | (self.destination != self.slot)


def is_slot(index: jax.Array, slots: StateSlots, pool: Any) -> jax.Array:
    """Says whether `index` is in the pool. Anything else is padding."""
    return within(index, 0, pool.shape[len(slots.layer)])


def find_start(slots: StateSlots, pool: Any, request: jax.Array) -> Start:
    """Looks up one request's start."""
    layer = tuple(ref[()] for ref in slots.layer)
    sound: Any = within(layer[0], 0, pool.shape[0]) if layer else jnp.bool_(True)
    column: Any = 0
    if slots.num_accepted is not None:
        column = slots.num_accepted[request] - 1
        sound &= within(column, 0, slots.indices.shape[1])
        column = jnp.where(sound, column, 0)
    slot = slots.indices[request, column]
    destination = slot if slots.write_indices is None else slots.write_indices[request]
    fresh = jnp.bool_(False) if slots.fresh is None else slots.fresh[request]
    runs = sound & is_slot(slot, slots, pool) & is_slot(destination, slots, pool)
    return Start(layer, slot, destination, fresh, runs, jnp.where(sound, 0.0, jnp.nan))


def filler(start: Start, index: jax.Array, slots: StateSlots, pool: Any) -> jax.Array:
    """Returns the output of a token with this index, if its request does not run."""
    return jnp.where(is_slot(index, slots, pool), start.otherwise, 0.0)


def find_starts(slots: StateSlots, pool: jax.Array) -> Start:
    """`find_start` for every request. They share the layer."""
    find = functools.partial(find_start, slots, pool)
    axes = Start(None, 0, 0, 0, 0, 0)  # type: ignore[arg-type]
    return jax.vmap(find, out_axes=axes)(jnp.arange(len(slots.indices)))
