"""Prefill problems. One set of requests can be handed over paged, packed or dense."""

import dataclasses
import functools

import jax
import numpy as np

import pallas_attn as pa
import reference
from reference import Pool
from reference.judge import assert_matches
from tests.support.problems import (
    BF16,
    as_pair,
    first_keys,
    make_cache,
    make_pools,
    make_queries,
    of_logits,
)

_JUDGED_TOGETHER = 128  # Tokens. Later ones have smaller outputs, and get tighter limits.


@dataclasses.dataclass(frozen=True)
class Prefill:
    form: str  # "paged", "packed" or "dense"
    q: np.ndarray  # The live queries, packed.
    keys: Pool
    values: Pool
    table: np.ndarray
    q_lens: np.ndarray
    kv_lens: np.ndarray
    kv_starts: np.ndarray | None
    causal: bool
    window: int | None
    layout: str
    transposed_v: bool
    spare: int  # Dead tokens at the end of q, k and v.
    poison: float
    key_ranges: np.ndarray | None = None  # [tokens, 2], like q.

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def only(self, *requests):
        rows, queries = list(requests), np.split(self.q, self.offsets[1:])
        lengths = {"q_lens": self.q_lens[rows], "kv_lens": self.kv_lens[rows]}
        q = np.concatenate([queries[row] for row in rows])
        return self.replace(q=q, table=self.table[rows], **lengths)

    @property
    def offsets(self):
        return offsets_of(self.q_lens)

    @property
    def arguments(self):
        """The arrays of the call. Lengths that the shapes imply are left out."""
        q = self.lay_out(np.split(self.q, self.offsets[1:-1]))
        queries = {"q": q}
        if self.key_ranges is not None:
            ranges = self.lay_out(np.split(self.key_ranges, self.offsets[1:-1]))
            queries["key_ranges"] = as_pair(ranges)
        if self.form == "paged":
            cache = make_cache(self.keys, self.values, self.layout, self.transposed_v)
            found = {"cache": cache, "page_table": self.table, "kv_lens": self.kv_lens}
            return jax.device_put(found | queries | {"cu_q_lens": self.offsets})
        k, v = (self.lay_out(list(self.tokens(pool))) for pool in (self.keys, self.values))
        if self.form == "packed":
            own_keys = (self.q_lens == self.kv_lens).all()
            found = {
                "cu_q_lens": self.offsets,
                "cu_kv_lens": None if own_keys else offsets_of(self.kv_lens),
            }
        else:
            found = {
                "q_lens": None if (self.q_lens == q.shape[1]).all() else self.q_lens,
                "kv_lens": None if (self.kv_lens == k.shape[1]).all() else self.kv_lens,
                "kv_starts": self.kv_starts,
            }
        return jax.device_put(found | queries | {"k": k, "v": v})

    def tokens(self, pool):
        """Yields each request's stored tokens. Those on no page come from page 0, which is dead."""
        num_pages, page_size = pool.stored.shape[:2]
        for pages, kv_len in zip(self.table, self.kv_lens, strict=True):
            pages, positions = np.where(pages < num_pages, pages.clip(0), 0), np.arange(kv_len)
            yield pool.stored[pages[positions // page_size], positions % page_size]

    def lay_out(self, parts):
        """Joins each request's tokens into a dense or packed array, with poison for padding."""

        def padded(x, length):
            fill = (0, 99) if x.ndim == 2 else self.poison  # Padding has a range too.
            poison = np.full((length - len(x), *x.shape[1:]), fill, np.float32)
            return np.concatenate([x, poison.astype(x.dtype)])

        if self.form == "dense":
            return np.stack([padded(x, max(map(len, parts)) + self.spare) for x in parts])
        return padded(np.concatenate(parts), sum(map(len, parts)) + self.spare)

    def function(self, backend, **options):
        """Returns the call, as a function of `arguments`."""
        attend = pa.paged_prefill if self.form == "paged" else pa.prefill
        mask = {"causal": self.causal, "window": self.window}
        return lambda arrays: attend(**arrays, **mask, return_lse=True, backend=backend, **options)

    def run(self, backend, *, variant=lambda f: f, **options):
        """Returns the live tokens' (out, lse), packed, once it has seen the padding empty."""
        out, lse = jax.device_get(variant(self.function(backend, **options))(self.arguments))
        ends = self.q_lens[:, None] if self.form == "dense" else len(self.q)
        live = np.arange(out.shape[-3]) < ends
        assert (out.dtype, lse.dtype) == (self.q.dtype, np.float32)
        np.testing.assert_array_equal(out[~live].astype(np.float32), 0)
        np.testing.assert_array_equal(lse[~live], -np.inf)
        return out[live], lse[live]

    def assert_solved(self, out, lse, *, most_tokens=None, **options):
        """Judges every token, or a request's first, last and `most_tokens` random ones."""
        for b, (q_len, kv_len) in enumerate(zip(self.q_lens, self.kv_lens, strict=True)):
            tokens = np.arange(q_len)
            if most_tokens and q_len > most_tokens:
                drawn = np.random.default_rng(b).choice(q_len, most_tokens)
                tokens = np.unique([0, q_len - 1, *drawn])
            for part in (
                np.array_split(tokens, -(-len(tokens) // _JUDGED_TOGETHER)) if q_len else ()
            ):
                rows = self.offsets[b] + part
                oracle = functools.partial(
                    reference.attend_request,
                    *(self.q[rows], kv_len - q_len + part, self.keys, self.values, self.table[b]),
                    kv_len=kv_len,
                    kv_start=0 if self.kv_starts is None else self.kv_starts[b],
                    causal=self.causal,
                    window=self.window,
                    key_ranges=None if self.key_ranges is None else self.key_ranges[rows],
                    **of_logits(options),
                )
                assert_matches(out[None, rows], lse[None, rows], _as_one(oracle))

    def check(self, backend, *, most_tokens=None, **options):
        out, lse = self.run(backend, **options)
        self.assert_solved(out, lse, most_tokens=most_tokens, **options)
        return out, lse


def offsets_of(lens):
    return np.concatenate([[0], np.cumsum(lens)]).astype(np.int32)


def _as_one(oracle):
    return lambda rounding: tuple(x[None] for x in oracle(rounding=rounding))


def make_prefill(
    form,
    requests,
    *,
    heads=(4, 1),
    head_dim=64,
    dtype=BF16,
    kv_starts=None,
    causal=True,
    window=None,
    layout="NHD",
    transposed_v=False,
    spare=3,
    poison=np.nan,
    seed=0,
    q=None,
    **pools,
):
    """`requests` holds pairs of (q_len, kv_len), or one number for both."""
    pairs = np.array([np.broadcast_to(request, 2) for request in requests], np.int32)
    rng, (q_lens, kv_lens) = np.random.default_rng(seed), pairs.T
    first = np.where(q_lens > 0, first_keys(kv_lens, q_lens, window), kv_lens)
    if kv_starts is not None:
        kv_starts = np.asarray(kv_starts, np.int32)
        first = np.maximum(first, kv_starts)
    pools["latent"] = layout == "latent"
    paged = make_pools(rng, first, kv_lens, heads[1], head_dim, dtype, poison=poison, **pools)
    q = make_queries(rng, (q_lens.sum(), heads[0], head_dim), dtype, q)
    lengths = (q_lens, kv_lens, kv_starts)
    return Prefill(form, q, *paged, *lengths, causal, window, layout, transposed_v, spare, poison)
