"""KDA prefill in plain JAX: the chunked algorithm, over packed requests.

Each request is cut into chunks from its own first token, and all chunks are laid in one line. A
group of them is summarised at once, and then the state passes through that group chunk by chunk.
Groups bound the memory, and those past the last request are skipped.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_attn.cache.states import Start, filler, find_starts
from pallas_attn.core.integers import cdiv, ceil_div, offsets_in_order
from pallas_attn.ops.kda import spans, xla
from pallas_attn.ops.kda.call import KdaOperands, KdaOptions
from pallas_attn.ops.kda.chunked.plan import CHUNK
from pallas_attn.ops.kda.rule import Token
from pallas_attn.ops.kda.spans import matmul
from pallas_attn.parts import xla_states

_MOST_CHUNKS = 64  # In a group.
_MOST_ELEMENTS = 2**25  # In a group's chunks, counting a square state for each head of each.

# XLA turns the scatter of a single state into a slice update. On a GPU, it then transposes the
# whole pool to suit that state, and back.
_FEWEST_STATES = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class XlaKdaPrefillConfig:
    """`group_chunks` is the most chunks that are summarised at once."""

    group_chunks: int


def choose(options: KdaOptions) -> XlaKdaPrefillConfig:
    """Returns the largest groups that bound the memory."""
    heads = options.heads
    fit = _MOST_ELEMENTS // (heads.num_v_heads * max(heads.k_dim, heads.v_dim, CHUNK) ** 2)
    return XlaKdaPrefillConfig(group_chunks=max(min(fit, _MOST_CHUNKS), 1))


class _Chunks(NamedTuple):
    """Chunks. Spare ones, past the last request, have no tokens."""

    request: jax.Array
    first_row: jax.Array
    length: jax.Array
    opens: jax.Array  # Whether this is its request's first chunk.
    closes: jax.Array  # Whether it is the last.


class _Progress(NamedTuple):
    out: jax.Array  # [N + CHUNK, HV, V]. A chunk writes whole, and the next overwrites its excess.
    pool: jax.Array
    state: jax.Array  # [HV, K, V], after the last chunk so far.


def prefill(
    static: tuple[KdaOptions, XlaKdaPrefillConfig],
    operands: KdaOperands,
    pool: jax.Array,
    offsets: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output `[N, HV, V]` and the pool."""
    options, config = static
    heads = options.heads
    num_rows = len(operands.tokens.b)
    size = operands.num_requests
    head_shape = heads.num_v_heads, heads.v_dim
    out = jnp.zeros((num_rows + CHUNK, *head_shape), operands.tokens.v.dtype)
    if not size:
        return out[:num_rows], pool
    if not num_rows:  # There is nothing to gather from, but slots are still cleared or copied.
        tokens = jax.tree.map(lambda x: jnp.zeros((1, *x.shape[1:]), x.dtype), operands.tokens)
        operands = operands._replace(tokens=tokens)

    start = find_starts(operands.slots, pool)
    in_order = offsets_in_order(offsets[:-1], offsets[1:], jnp.arange(size), num_rows)
    lens = jnp.where(in_order, jnp.diff(offsets), 0)
    counts = jnp.maximum(cdiv(lens, CHUNK), start.always_writes)
    counts = jnp.where(start.runs & in_order, counts, 0)
    most_chunks = max(num_rows - 1, 0) // CHUNK + size
    chunks = _find_chunks(_groups(config, most_chunks), counts, offsets, num_rows)

    def add_group(i: jax.Array, progress: _Progress) -> _Progress:
        group = _Chunks(*(x[i] for x in chunks))
        return _run_group(options, operands, start, group, progress)

    progress = _Progress(out, pool, jnp.zeros((heads.num_v_heads, heads.k_dim, heads.v_dim)))
    num_groups = cdiv(counts.sum(), chunks.request.shape[1])
    out, pool, _ = lax.fori_loop(0, num_groups, add_group, progress)

    request = jnp.repeat(jnp.arange(size), lens, total_repeat_length=num_rows)
    live = jnp.arange(num_rows) < offsets[-1]
    fillers = filler(start, start.slot, operands.slots, pool)
    ran = live & start.runs[request] & in_order
    otherwise = jnp.where(in_order, jnp.where(live, fillers[request], 0), jnp.nan)
    return jax.vmap(jnp.where)(ran, out[:num_rows], otherwise.astype(out.dtype)), pool


def _groups(config: XlaKdaPrefillConfig, most_chunks: int) -> jax.Array:
    """Returns the numbers of the chunks, with a row for each of the fewest groups that fit."""
    groups = ceil_div(most_chunks, config.group_chunks)
    return jnp.arange(groups * ceil_div(most_chunks, groups)).reshape(groups, -1)


def _find_chunks(index: jax.Array, counts: jax.Array, offsets: jax.Array, end: int) -> _Chunks:
    request = jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=index.size)[index]
    ends = jnp.cumsum(counts)
    number = index - (ends - counts)[request]
    real = index < ends[-1]
    first_row = jnp.where(real, offsets[request] + number * CHUNK, end)
    length = jnp.where(real, jnp.minimum(offsets[request + 1] - first_row, CHUNK), 0)
    return _Chunks(request, first_row, length, real & (number == 0), index == ends[request] - 1)


def _run_group(
    options: KdaOptions,
    operands: KdaOperands,
    start: Start,
    chunks: _Chunks,
    progress: _Progress,
) -> _Progress:
    # Each request in the group has a float32 state at hand, so a chunk only has to name its own.
    which = jnp.cumsum(chunks.opens) - chunks.opens[0]

    def slots(among: jax.Array, where: jax.Array) -> jax.Array:
        none = jnp.full(max(min(len(among), len(which)), _FEWEST_STATES), -1)
        return none.at[which].max(jnp.where(where, among[chunks.request], -1))

    def keys_first(states: jax.Array) -> jax.Array:  # Its own inverse.
        return states.mT if options.k_axis else states

    resumes = chunks.opens & ~start.fresh[chunks.request]
    states = keys_first(xla_states.read(progress.pool, start.layer, slots(start.slot, resumes)))
    states = states.at[0].set(jnp.where(chunks.opens[0], states[0], progress.state))
    tokens = _gather(options, operands, chunks)
    states, out = _scan(tokens, which, chunks.first_row, states, progress.out)
    destinations = slots(start.destination, chunks.closes)
    pool = xla_states.write(progress.pool, start.layer, destinations, keys_first(states))
    return _Progress(out, pool, states[which[-1]])


def _gather(options: KdaOptions, operands: KdaOperands, chunks: _Chunks) -> Token:
    """Returns `[chunks, HV, CHUNK, ...]` tokens. Those past a request's end change no state."""
    live = (jnp.arange(CHUNK) < chunks.length[:, None]).ravel()
    rows = jnp.where(live, (chunks.first_row[:, None] + jnp.arange(CHUNK)).ravel(), -1)
    raw = jax.tree.map(lambda x: xla_states.take(x, rows), operands.tokens)
    tokens = xla.activate(options, raw, operands.parameters)
    # A key of zeros writes nothing, but a gate of zeros would still decay.
    tokens = tokens._replace(decay=jax.vmap(jnp.where, (0, 0, None))(live, tokens.decay, 1))
    tokens = jax.tree.map(lambda x: x.reshape(-1, CHUNK, *x.shape[1:]).swapaxes(1, 2), tokens)
    return lax.optimization_barrier(tokens)  # Or XLA repeats the activations in each of their uses.


def _scan(
    tokens: Token, which: jax.Array, first_rows: jax.Array, states: jax.Array, out: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Takes chunk c through `states[which[c]]`, and writes its output from `first_rows[c]`."""
    *runs, _, k_dim = tokens.k.shape
    span = spans.summarise(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tokens))
    span = jax.tree.map(lambda x: x.reshape(*runs, *x.shape[1:]), span)
    # The next state above the outputs is linear in the state, so a step needs one matmul.
    mix = matmul(jnp.concatenate([span.k_out, span.scores.mT], axis=-1).mT, span.inverse)
    terms = span.decay, span.q_in, matmul(mix, span.k_in), matmul(mix, tokens.v)

    def step(
        carry: tuple[jax.Array, jax.Array], chunk: tuple[jax.Array, ...]
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        states, out = carry
        i, row, decay, q_in, erased, written = chunk
        kept = jnp.concatenate([jnp.eye(k_dim) * decay, q_in], axis=1) - erased
        state = lax.dynamic_index_in_dim(states, i, keepdims=False, allow_negative_indices=False)
        state, rows = jnp.split(matmul(kept, state) + written, [k_dim], axis=1)
        rows = rows.swapaxes(0, 1).astype(out.dtype)
        return (_put(states, state[None], i), _put(out, rows, row)), None

    return lax.scan(step, (states, out), (which, first_rows, *terms))[0]


def _put(array: jax.Array, part: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(array, part, start, 0, allow_negative_indices=False)
