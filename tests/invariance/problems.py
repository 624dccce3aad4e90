"""A few sequences, whose rows can be asked for in every way that `invariant=True` covers."""

import dataclasses
import functools

import jax
import numpy as np

import pallas_attn as pa
import reference
from reference.judge import assert_matches
from tests.prefill.problems import offsets_of
from tests.support.problems import BF16, assert_same_bits, of_logits


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Each method makes one kind of call, and requires the bits of `whole`."""

    q: list[np.ndarray]
    k: list[np.ndarray]
    v: list[np.ndarray]
    chunk: int | None  # If given, a query sees only its own run of so many keys, by `key_ranges`.
    options: dict

    @property
    def lens(self):
        return np.int32([len(x) for x in self.q])

    def _call(self, function, *arrays, positions, shift=0, **keywords):
        if self.chunk:
            starts = positions // self.chunk * self.chunk
            keywords["key_ranges"] = starts + shift, positions + 1 + shift
        keywords |= self.options
        return jax.device_get(function(*arrays, **keywords, invariant=True, return_lse=True))

    @functools.cached_property
    def whole(self):
        """Each sequence's output and LSE from packed `prefill`."""
        offsets = offsets_of(self.lens)
        arrays = map(np.concatenate, (self.q, self.k, self.v))
        positions = np.concatenate([np.arange(n) for n in self.lens])
        found = self._call(pa.prefill, *arrays, positions=positions, cu_q_lens=offsets)
        return list(zip(*(np.split(x, offsets[1:-1]) for x in found), strict=True))

    def _assert_same(self, found, b, rows):
        assert_same_bits(tuple(found), tuple(x[rows] for x in self.whole[b]))

    def assert_right(self):
        """Judges the longest sequence's last rows, since equal bits could be equally wrong."""
        b = self.lens.argmax()
        positions = np.arange(self.lens[b])[-64:]
        ranges = None
        if self.chunk:
            ranges = np.stack([positions // self.chunk * self.chunk, positions + 1], axis=1)
        window = self.options.get("window")
        visible = reference.visible_keys(positions, self.lens[b], window=window, key_ranges=ranges)

        def oracle(rounding):
            arrays = self.q[b][positions], self.k[b], self.v[b], visible
            found = reference.attention(*arrays, **of_logits(self.options), rounding=rounding)
            return tuple(x[None] for x in found)

        assert_matches(*(x[None, positions] for x in self.whole[b]), oracle)

    def alone(self, b):
        arrays = (x[b][None] for x in (self.q, self.k, self.v))
        found = self._call(pa.prefill, *arrays, positions=np.arange(self.lens[b])[None])
        self._assert_same((x[0] for x in found), b, slice(None))

    def padded(self, rng):
        """A dense batch with padding on both sides, as a trainer has its prompts and answers."""
        starts = rng.integers(200, size=len(self.lens), dtype=np.int32)
        stops = starts + self.lens
        size = stops.max() + 8 - stops.max() % 8
        arrays = (
            np.stack([_within(x, start, size) for x, start in zip(parts, starts, strict=True)])
            for parts in (self.q, self.k, self.v)
        )
        places = {"positions": np.arange(size) - starts[:, None], "shift": starts[:, None]}
        lengths = {"q_lens": stops, "kv_lens": stops, "kv_starts": starts}
        found = self._call(pa.prefill, *arrays, **places, **lengths)
        for b, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            self._assert_same((x[b, start:stop] for x in found), b, slice(None))

    def cache(self, rng, page_size, layout="NHD"):
        """Returns a cache of shuffled pages, and its table."""
        pages = -(-self.lens // page_size)
        table = np.full((len(pages), pages.max() + 1), -1, np.int32)
        order = rng.permutation(pages.sum())
        table[np.arange(table.shape[1]) < pages[:, None]] = order

        def pool(parts):
            whole = [_within(x, 0, n * page_size) for x, n in zip(parts, pages, strict=True)]
            return np.concatenate(whole).reshape(-1, page_size, *parts[0].shape[1:])[
                order.argsort()
            ]

        pools = reference.to_layout(pool(self.k), pool(self.v), layout)
        return pa.PagedKVCache(*jax.device_put(pools), layout=layout), table

    def in_chunks(self, rng, cache, table, *, size, tokens):
        """`paged_prefill` of so many requests, each a random run of a random sequence."""
        ids = rng.integers(len(self.lens), size=size)
        stops = self._stops(rng, ids, least=1)
        counts = np.minimum(rng.choice([1, *rng.integers(tokens // size, size=3)], size), stops)
        runs = [np.arange(stop - count, stop) for stop, count in zip(stops, counts, strict=True)]
        q = _within(
            np.concatenate([self.q[b][x] for b, x in zip(ids, runs, strict=True)]), 0, tokens
        )
        positions = np.resize(np.concatenate(runs), tokens)
        offsets = offsets_of(counts)
        arrays = q, cache, table[ids], stops, offsets
        found = self._call(pa.paged_prefill, *arrays, positions=positions)
        for b, run, first in zip(ids, runs, offsets, strict=False):
            self._assert_same((x[first : first + len(run)] for x in found), b, run)

    def decoded(self, rng, cache, table, *, size, tokens, planned=False):
        """`paged_decode` likewise, with so many tokens each."""
        ids = rng.choice(np.flatnonzero(self.lens >= tokens), size)
        lens = self._stops(rng, ids, least=tokens)
        runs = lens[:, None] - tokens + np.arange(tokens)
        q = np.stack([self.q[b][run] for b, run in zip(ids, runs, strict=True)])
        if planned and not self.chunk:
            shape = {"num_q_heads": q.shape[2], "q_len": tokens}
            lens = pa.plan_decode(lens, cache, **shape, window=self.options.get("window"))
        found = self._call(pa.paged_decode, q, cache, table[ids], lens, positions=runs)
        for i, (b, run) in enumerate(zip(ids, runs, strict=True)):
            self._assert_same((x[i] for x in found), b, run)

    def _stops(self, rng, ids, least):
        """A third end anywhere, a third with their sequence, and a third by a power of two."""
        lens = self.lens[ids]
        near_edge = 2 ** rng.integers(6, 13, len(ids)) + rng.integers(-1, 3, len(ids))
        stops = np.choose(rng.integers(3, size=len(ids)), [rng.integers(lens), lens, near_edge])
        return stops.clip(least, lens).astype(np.int32)


def _within(x, start, size):
    """Returns tokens among so many, of which the others hold NaN."""
    whole = np.full((size, *x.shape[1:]), np.nan, x.dtype)
    whole[start : start + len(x)] = x
    return whole


def make_sequences(
    rng, lens, *, heads=(4, 1), sizes=(64, 64), dtype=BF16, chunk=None, huge=False, **options
):
    """With `huge`, every few queries have logits in the thousands, beside others that have not."""

    def normal(count, size):
        return [rng.standard_normal((n, count, size), np.float32) for n in lens]

    q = [
        x * rng.choice([2, 2, 30, 2000] if huge else [2], (*x.shape[:2], 1))
        for x in normal(heads[0], sizes[0])
    ]
    arrays = q, normal(heads[1], sizes[0]), normal(heads[1], sizes[1])
    return Sequences(*([x.astype(dtype) for x in parts] for parts in arrays), chunk, options)
