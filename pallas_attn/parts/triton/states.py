"""`cache.states` for Triton kernels."""

import dataclasses

import jax
import triton
import triton.language as tl

from pallas_attn.cache.states import Start, StateSlots
from pallas_attn.parts.triton.arithmetic import find_layer, nan_where, within


@dataclasses.dataclass(frozen=True)
class SlotsSpec:
    """What is static about a call's slots."""

    num_layers: int
    num_slots: int
    columns: int
    keeps_each: bool


def describe_slots(slots: StateSlots, pool: jax.Array) -> SlotsSpec:
    """Describes a call's slots."""
    num_slots = pool.shape[len(slots.layer)]
    return SlotsSpec(len(pool), num_slots, slots.indices.shape[1], slots.keeps_each)


@triton.jit
def is_slot(index: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Says whether `index` is in the pool."""
    return within(index, 0, spec.num_slots)


@triton.jit
def find_start(slots: StateSlots, request: tl.tensor, spec: tl.constexpr) -> Start:
    """Looks up one request's start. Its `layer` is that layer's first slot, as int64."""
    layer, sound = find_layer(slots.layer, spec.num_layers)
    column = 0
    if slots.num_accepted is not None:
        column = tl.load(slots.num_accepted + request) - 1
        sound &= within(column, 0, spec.columns)
    slot = tl.load(slots.indices + request * spec.columns + tl.where(sound, column, 0))
    destination = slot
    if slots.write_indices is not None:
        destination = tl.load(slots.write_indices + request)
    fresh = tl.full((), 0, tl.int32) != 0
    if slots.fresh is not None:
        fresh = tl.load(slots.fresh + request) != 0
    runs = sound & is_slot(slot, spec) & is_slot(destination, spec)
    otherwise = nan_where(sound == 0, 0.0)
    return Start(layer * spec.num_slots, slot, destination, fresh, runs, otherwise)


@triton.jit
def token_index(
    slots: StateSlots, request: tl.tensor, token: tl.tensor, start: Start, spec: tl.constexpr
) -> tl.tensor:
    """Returns a token's index."""
    index = start.slot
    if spec.columns > 1:
        index = tl.load(slots.indices + request * spec.columns + token)
    return index


@triton.jit
def filler(start: Start, index: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """Returns the output of a token with this index that does not run."""
    return tl.where(is_slot(index, spec), start.otherwise, 0.0)
