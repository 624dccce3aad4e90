"""Batches whose requests share pages, and the calls on them that every back end must get right."""

import dataclasses
import itertools

import numpy as np

from tests.decode.cases import case, sinks
from tests.support.problems import (
    BF16,
    FP16,
    FP32,
    INT32_MAX,
    first_keys,
    make_problem,
    picker,
)


def share(table, groups, page_size):
    """Gives each group's members its first member's pages, up to so many tokens."""
    table = table.copy()
    for members, tokens in groups:
        table[list(members), : tokens // page_size] = table[members[0], : tokens // page_size]
    return table


def make_shared(lens, groups, *, window=None, page_size=16, q_len=1, seed=0, **problem):
    """`groups` are pairs of members and tokens, outermost first. All rows have the same junk."""
    problem = make_problem(lens, page_size=page_size, q_len=q_len, seed=seed, **problem)
    table = share(problem.table, groups, page_size)
    live = np.zeros(problem.keys.stored.shape[:2], bool)
    junk = np.random.default_rng(seed).choice([-1, 0, INT32_MAX], table.shape[1])
    firsts = first_keys(problem.lens, q_len, window)
    for row, first, stop in zip(table, firsts, problem.lens, strict=True):
        columns, offsets = np.divmod(np.arange(first, stop), page_size)
        live[row[columns], offsets] = True
        row[:] = np.where(np.isin(np.arange(len(row)), columns), row, junk)

    def poisoned(pool):
        stored = pool.stored.copy()
        stored[~live] = np.float32(np.nan).astype(stored.dtype)
        return dataclasses.replace(pool, stored=stored)

    pools = {"keys": poisoned(problem.keys), "values": poisoned(problem.values)}
    return problem.replace(table=table, window=window, **pools)


def shared(lens, *groups, call=None, **problem):
    plan = {"plan": {"page_table": True} | (call or {}).get("plan", {})}
    return case(lens, groups=groups, call=(call or {}) | plan, **{"page_size": 64} | problem)


_LATENT = {"layout": "latent", "head_dim": 576, "value_dim": 512}

# With the `eager_sharing` fixture each has groups, and is small enough for the interpreters.
CASES = {
    "scattered_group": shared(
        [330, 0, 320, 70, 410, 321], ((0, 2, 4, 5), 320), head_dim=128, call={"sinks": sinks(4)}
    ),
    "two_consumers": shared(
        [390, 385, 384, 400, 440, 384, 520, 385, 384],
        (range(9), 384),
        heads=(16, 1),
        head_dim=128,
        page_size=128,
    ),
    "two_levels": shared(
        [520, 530, 512, 513, 550, 525, 140],
        (range(7), 128),
        ((0, 2, 4), 512),
        ((1, 3, 5), 512),
        heads=(2, 1),
        head_dim=128,
        page_size=128,
    ),
    "window_ends_inside_the_prefix": shared(
        [434, 426, 429, 435],
        (range(4), 384),
        heads=(1, 1),
        head_dim=128,
        q_len=3,
        window=344,
        call={"soft_cap": 8.0},
    ),
    "new_tokens_inside_the_prefix_fp8": shared(
        [512, 512, 450, 385],
        (range(4), 512),
        heads=(2, 2),
        head_dim=128,
        q_len=2,
        layout="HND",
        scales="token",
        page_size=128,
    ),
    "latent": shared([280, 256, 257, 270], (range(4), 256), heads=(4, 1), **_LATENT),
}


def _drawn_batch(rng, members):
    """Returns shuffled lengths and groups: a common start, two prompts, loners and idle rows."""
    pick = picker(rng)
    system = pick(0, 300, 768)
    lens, groups = [], []
    for size in (members, 3):
        prompt = pick(1536, 1700)
        groups.append((range(len(lens), len(lens) + size), prompt))
        lens += [prompt + pick(0, 1, 30, 200) for _ in range(size)]
    groups.insert(0, (range(len(lens)), system))
    lens += [0, 5, 900, 0]
    rows = rng.permutation(len(lens))
    return np.array(lens)[np.argsort(rows)], *((rows[list(x)], tokens) for x, tokens in groups)


def _drawn_cases():
    """Every head size and kind of cache, with the layouts in turn and other options at random."""
    rng = np.random.default_rng(0)
    pick = picker(rng)
    layouts = itertools.cycle(("NHD", "HND", "vectorized", "heads_first", "interleaved"))
    heads = [{"head_dim": size} for size in (64, 128, 128, 256, 512)]
    heads.append({"head_dim": 192, "value_dim": 128, "layout": "HND"})
    heads.append({"head_dim": 128, "layout": "vectorized", "transposed_v": True})
    heads += [_LATENT, _LATENT, _LATENT | {"head_dim": 320, "value_dim": 256}]
    kinds = itertools.product(heads, (None, "token", None))
    for i, (head, scales) in enumerate(kinds):
        problem = {"layout": "NHD" if head["head_dim"] == 512 else next(layouts)} | head
        kv_heads = 1 if problem["layout"] == "latent" else pick(1, 2)
        group, q_len = ((4, 1), (7, 1), (4, 3), (16, 1), (1, 2), (20, 1), (3, 1))[i % 7]
        call = {"soft_cap": pick(None, None, 30.0), "sinks": pick(None, sinks(kv_heads * group))}
        yield (
            f"drawn_{i}",
            shared(
                *_drawn_batch(rng, members=19 if head["head_dim"] <= 128 else 7),
                heads=(kv_heads * group, kv_heads),
                q_len=q_len,
                scales=scales,
                dtype=pick(BF16, FP16),
                page_size=pick(16, 16, 48, 64, 256),
                window=pick(None, None, 1400),
                seed=i,
                call=call | {"plan": pick({}, {}, {"num_workers": 3}, {"max_splits": 2})},
                **problem,
            ),
        )


GPU_CASES = dict(_drawn_cases()) | {
    "300_requests": shared(
        [520 + i % 90 for i in range(300)], *((range(i, 300, 3), 512) for i in range(3))
    ),
    "planned_in_xla": shared(
        [512, 530, 0] * 171, ([i for i in range(513) if i % 3 < 2], 512), heads=(2, 1)
    ),
    "one_long_prefix": shared([10001] * 12 + [9], (range(12), 10000), page_size=16),
}
BEYOND_MOSAIC = {
    "float32": shared([800, 770, 768], (range(3), 768), dtype=FP32, heads=(2, 1)),
    "pages_of_3": shared([800, 770, 768], (range(3), 768), page_size=3, head_dim=80),
}
