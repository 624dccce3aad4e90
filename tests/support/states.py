"""What the problems of the convolution and of KDA share: slots, poison and judging."""

import jax
import jax.numpy as jnp
import numpy as np

import reference
from reference.judge import assert_close
from reference.states import serve
from tests.support.problems import assert_same_bits

# Two forks of slot 2, a fresh request, one that stays, and padding on either side.
FORKS = {
    "slots": [2, 2, 7, 4, -1, 2],
    "write_indices": [0, 5, 1, 4, 3, 8],
    "fresh": [0, 0, 1, 0, 0, 0],
}
FEWER_DRAFTS = {"slots": [[0, 1, 2]], "num_accepted": [3], "tokens": 2}
DRAFTS_ELSEWHERE = {
    "slots": [[3, 0, 6], [1, 4, -1]],
    "num_accepted": [3, 1],
    "write_indices": [7, 2],
}
# Forks with 2 tokens, none and one, a snapshot, and padding to write to.
PACKED_FORKS = {
    "lens": [2, 0, 1, 65, 2],
    "slots": [1, 1, 1, 0, 1],
    "write_indices": [2, 3, 4, 6, -1],
}


def _take_picks(slots, keywords):
    """Takes the options that pick slots out of a case's keywords."""
    kinds = {"num_accepted": int, "fresh": bool, "write_indices": int}
    picks = {
        name: np.array(keywords.pop(name), kind) for name, kind in kinds.items() if name in keywords
    }
    return picks | {"slots": np.array(slots)}


def draft_slots(slots, tokens, keywords):
    """Returns (B, T) and the picks. By default a token has each column."""
    return (len(slots), tokens or np.size(slots[0])), _take_picks(slots, keywords)


def packed_slots(lens, slots, keywords):
    """Returns the size of the pool and the picks. By default the slots are shuffled."""
    num_slots = len(lens) + 2
    if slots is None:
        slots = np.random.default_rng(0).permutation(num_slots)[2:]
    return num_slots, _take_picks(slots, keywords) | {"cu_lens": np.cumsum([0, *lens])}


def poison(tokens, leading, pool, requests: reference.Requests):
    """Puts NaN into every token and slot that the oracle does not read."""
    read = set()

    def note(rows, slot):
        read.add(int(slot) - 1)
        return [(True, slot)] * len(rows)

    live = np.zeros(np.prod(leading), bool)
    serve(note, requests, live, np.arange(len(pool)) + 1)  # A fresh request starts from 0.
    for x in tokens:
        x[~live.reshape(leading)] = np.nan
    pool[np.setdiff1d(np.arange(len(pool)), list(read))] = np.nan


def assert_served(got, want, plain, requests, before):
    """Judges each request and slot by the plain version. Other slots must keep their bits."""
    outs = [
        x if len(x) >= requests.cu_lens[-1] else np.concatenate(x) for x, _ in (got, want, plain)
    ]
    for i, rows in enumerate(np.split(np.arange(len(outs[0])), requests.cu_lens[1:])):
        assert_close(f"out[{i}]", outs[0][rows], outs[1][rows], outs[2][rows].astype(outs[0].dtype))
    for i, old in enumerate(before):
        if np.array_equal(want[1][i], old.astype(np.float64), equal_nan=True):
            assert_same_bits(got[1][i], old)
        else:
            assert_close(f"state[{i}]", got[1][i], want[1][i], plain[1][i].astype(old.dtype))


def assert_far_slots_serve(problem, backend):
    """Moves the pool past element 2^31 of a larger one."""
    step, state, arrays = problem.call(backend)
    offset = 2**31 // state[0].size + 1
    arrays["state_indices"] = problem.slots + offset
    large = jnp.pad(state, [(offset, 0)] + [(0, 0)] * (state.ndim - 1))
    out, pool = jax.jit(step, donate_argnums=0)(large, arrays)
    problem.assert_solved(*problem.tidy((out, pool[offset:])), backend)
    assert not jax.jit(lambda pool: pool[:offset].any())(pool)


def assert_repeats_agree(problem, backend):
    """A race would change the bits of some call in 1000."""
    step, *args = problem.call(backend)
    args = jax.device_put(args)

    @jax.jit
    def differs(args, want):
        pairs = zip(step(*args), want, strict=True)
        return sum((x.view(jnp.uint16) != y.view(jnp.uint16)).sum() for x, y in pairs)

    want = step(*args)
    assert not any(jax.device_get([differs(args, want) for _ in range(1000)]))
