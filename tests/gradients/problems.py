"""The backward pass of a prefill problem, with poison in padding and in rows that see no key."""

import dataclasses
import functools

import jax
import numpy as np

import reference
from reference.judge import assert_close
from tests.masks.problems import ranged_prefill
from tests.prefill.problems import Prefill, make_prefill
from tests.support.problems import FP32, of_logits


@dataclasses.dataclass(frozen=True)
class Backward:
    forward: Prefill
    d_out: np.ndarray  # Like the live queries, packed.
    d_lse: np.ndarray

    def visible(self, b):
        problem = self.forward
        q_len, kv_len = problem.q_lens[b], problem.kv_lens[b]
        ranges = problem.key_ranges
        return reference.visible_keys(
            np.arange(kv_len - q_len, kv_len),
            kv_len,
            kv_start=0 if problem.kv_starts is None else problem.kv_starts[b],
            causal=problem.causal,
            window=problem.window,
            key_ranges=None if ranges is None else self._by_request(ranges)[b],
        )

    def _by_request(self, x):
        return np.split(x, self.forward.offsets[1:-1])

    @property
    def arguments(self):
        """The arrays of the call, and the cotangents. A sink makes an empty row's LSE count."""
        problem = self.forward
        empty = np.concatenate([~self.visible(b).any(axis=1) for b in range(len(problem.q_lens))])
        q, d_out = problem.q.copy(), self.d_out.copy()
        q[empty] = d_out[empty] = problem.poison
        d_out, d_lse = (self._by_request(x) for x in (d_out, self.d_lse[..., None]))
        cotangents = problem.lay_out(d_out), problem.lay_out(d_lse)[..., 0]
        return problem.replace(q=q).arguments, cotangents

    def function(self, backend, sinks=None, wrap=lambda f: f, **options):
        """Returns a function of `arguments` that gives the results, and then the gradients."""

        def run(arrays, cotangents):
            def attend(primals):
                return self.forward.function(backend, **options)(arrays | primals)

            primals = {name: arrays[name] for name in "qkv"} | {"sinks": sinks}
            results, pull_back = jax.vjp(wrap(attend), primals)
            return results, *pull_back(cotangents)

        return run

    def run(self, backend, **options):
        return jax.device_get(jax.jit(self.function(backend, **options))(*self.arguments))[1]

    def assert_solved(self, found, **options):
        """Judges each request, and requires exact zeros in all that is dead."""
        problem = self.forward
        keys, values = (list(problem.tokens(x)) for x in (problem.keys, problem.values))
        q, d_out, d_lse = map(self._by_request, (problem.q, self.d_out, self.d_lse))
        rest = {name: np.array(found[name]) for name in "qkv"}
        of_sinks = np.zeros((2, problem.q.shape[1]))
        for b in np.flatnonzero(problem.q_lens):
            visible = self.visible(b)
            rows, seen = visible.any(axis=1), visible.any(axis=0)
            inputs = q[b], keys[b][seen], values[b][seen], visible[:, seen], d_out[b], d_lse[b]
            oracle = functools.partial(reference.attention_gradients, *inputs, **of_logits(options))
            want, plain = oracle(), oracle(rounding=problem.q.dtype)
            of_sinks += want[3], plain[3]
            for i, (name, live) in enumerate(zip("qkv", (rows, seen, seen), strict=True)):
                own = self._of_request(rest[name], b, problem.kv_lens if i else problem.q_lens)
                judged = (x[i] if i else x[i][live] for x in (want, plain))
                assert_close(f"d{name}[{b}]", own[live], *judged)
                own[live] = 0
        for name, x in rest.items():
            assert x.dtype == problem.q.dtype
            np.testing.assert_array_equal(x.astype(FP32), 0, err_msg=f"Dead rows of d{name}")
        if found["sinks"] is not None:
            assert_close("dsinks", found["sinks"], *of_sinks)

    def _of_request(self, x, b, lens):
        return x[b, : lens[b]] if self.forward.form == "dense" else x[lens[:b].sum() :][: lens[b]]

    def check(self, backend, **options):
        found = self.run(backend, **options)
        self.assert_solved(found, **options)
        return found


def make_backward(form, requests, *, ranges=None, **keywords):
    make = make_prefill if ranges is None else functools.partial(ranged_prefill, ranges)
    forward = make(form, requests, **keywords)
    rng = np.random.default_rng(1)
    rows = forward.q.shape[:2]
    d_out = rng.standard_normal((*rows, forward.values.stored.shape[-1])).astype(forward.q.dtype)
    return Backward(forward, d_out, 4 * rng.standard_normal(rows, FP32))
