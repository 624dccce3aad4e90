"""KDA problems built to be hostile: shuffled slots, and NaN in unused slots and padding tokens."""

import dataclasses
import functools

import jax
import numpy as np

import pallas_attn as pa
import reference
from tests.support.problems import BF16, FP32
from tests.support.states import assert_served, draft_slots, packed_slots, poison


@dataclasses.dataclass(frozen=True)
class Kda:
    """A decode call with tokens `[B, T, ...]`, or with `cu_lens` a prefill one with `[N, ...]`."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    a: np.ndarray
    b: np.ndarray
    pool: np.ndarray  # [slots, HV, K, V], whatever the layout.
    slots: np.ndarray
    gate: reference.Gate
    layout: str
    num_accepted: np.ndarray | None = None
    cu_lens: np.ndarray | None = None
    fresh: np.ndarray | None = None
    write_indices: np.ndarray | None = None
    extra_columns: int = 0

    @property
    def tokens(self):
        return self.q, self.k, self.v, self.a, self.b

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_gate(self, **changes):
        return self.replace(gate=dataclasses.replace(self.gate, **changes))

    def take(self, *index, **changes):
        """Indexes the tokens."""
        return self.replace(**{name: getattr(self, name)[index] for name in "qkvab"}, **changes)

    def laid_out(self, pool):
        """Converts a pool between this problem's layout and "kv", either way."""
        return np.ascontiguousarray(pool.swapaxes(-1, -2)) if self.layout == "vk" else pool

    def call(self, backend, *, packed=True):
        """Returns a function of (state, arrays), the state and the arrays."""
        arrays = dict(zip("qkvab", self.tokens, strict=True))
        static = dataclasses.asdict(self.gate) | {"state_layout": self.layout, "backend": backend}
        leading = self.b.shape[:-1]
        if packed:
            rows = [x.reshape(*leading, x.shape[-2] * x.shape[-1]) for x in map(arrays.pop, "qkv")]
            rows.append(np.full((*leading, self.extra_columns), np.nan, self.v.dtype))
            arrays["mixed_qkv"] = np.concatenate(rows, axis=-1)
            static["num_k_heads"] = self.q.shape[-2] if self.extra_columns else None
        if self.cu_lens is not None:
            function = pa.kda_packed_prefill if packed else pa.kda_prefill
            arrays["cu_lens"] = self.cu_lens
        else:
            function = pa.kda_packed_decode if packed else pa.kda_decode
            if leading[1] == 1 and self.slots.ndim == 1:  # The usual form, with no T axis.
                arrays = {name: x[:, 0] for name, x in arrays.items()}
            arrays["num_accepted"] = self.num_accepted
        arrays |= {"fresh": self.fresh, "write_indices": self.write_indices}
        arrays["state_indices"] = self.slots
        arrays |= {x: static.pop(x) for x in list(static) if isinstance(static[x], np.ndarray)}

        def step(state, arrays):
            return function(state=state, **arrays, **static)

        return step, self.laid_out(self.pool), arrays

    def run(self, backend, *, packed=True, variant=lambda f: f):
        """Returns the output and the pool, shaped like `v` and `pool`."""
        step, *args = self.call(backend, packed=packed)
        return self.tidy(variant(step)(*args))

    def tidy(self, results):
        out, state = jax.device_get(results)
        return out.reshape(self.v.shape), self.laid_out(state)

    @property
    def requests(self):
        offsets = (
            self.b.shape[1] * np.arange(len(self.b) + 1) if self.cu_lens is None else self.cu_lens
        )
        picks = self.slots, self.num_accepted, self.fresh, self.write_indices
        return reference.Requests(offsets, *picks)

    def oracle(self, dtype=np.float64, operands=None):
        rows = tuple(x.reshape(-1, *x.shape[self.b.ndim - 1 :]) for x in self.tokens)
        out, pool = reference.kda(rows, self.pool, self.requests, self.gate, dtype, operands)
        return out.reshape(self.v.shape), pool

    def assert_solved(self, out, pool, backend="xla"):
        """The plain version is float32, or where a kernel prefills, chunks in the inputs' dtype."""
        assert (out.dtype, pool.dtype) == (self.v.dtype, self.pool.dtype)
        chunked = self.cu_lens is not None and getattr(backend, "backend", backend) != "xla"
        plain = self.oracle(np.float32, self.v.dtype if chunked else None)
        assert_served((out, pool), self.oracle(), plain, self.requests, self.pool)

    def check(self, backend, **keywords):
        results = self.run(backend, **keywords)
        self.assert_solved(*results, backend=backend)
        return results


def _draw(
    leading,
    num_slots,
    *,
    heads=(1, 2),
    dims=(64, 64),
    per_head=False,
    layout="vk",
    dtype=BF16,
    state_dtype=FP32,
    parameter_dtype=FP32,
    seed=0,
    **options,
):
    """Decays run from almost 1 to almost 0, as in trained models."""
    rng = np.random.default_rng(seed)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    (h, hv), (k, v) = heads, dims
    gates = (hv,) if per_head else (hv, k)
    unit = 1 if options.get("l2norm", True) else k**-0.5  # Longer keys make the state diverge.
    tokens = [unit * normal((*leading, h, k)) for _ in "qk"]
    tokens += [normal((*leading, *shape)) for shape in ((hv, v), gates, (hv,))]
    parameters = np.log(rng.uniform(1, 16, hv)), rng.uniform(-8, 0, gates)
    if "lower_bound" in options:
        parameters = parameters[0] / 4, parameters[1]
    gate = reference.Gate(*(x.astype(parameter_dtype) for x in parameters), **options)
    pool = normal((num_slots, hv, k, v)).astype(state_dtype)
    return Kda(*(x.astype(dtype) for x in tokens), pool, None, gate, layout)


def make_decode(slots, *, tokens=None, num_slots=8, extra_columns=0, **keywords):
    """`slots` is `[B]` or `[B, columns]`. Only the slots to start from hold numbers."""
    shape, picks = draft_slots(slots, tokens, keywords)
    return _finish(_draw(shape, num_slots, **keywords), picks, extra_columns)


def make_prompts(lens, *, slots=None, spare=3, extra_columns=0, **keywords):
    """`spare` rows follow the last request."""
    num_slots, picks = packed_slots(lens, slots, keywords)
    return _finish(_draw((sum(lens) + spare,), num_slots, **keywords), picks, extra_columns)


def blank(problem, **values):
    """Sets every input and parameter to zero, or to the given value."""
    arrays = {x: np.full_like(getattr(problem, x), values.get(x, 0)) for x in (*"qkvab", "pool")}
    gate = {
        x: np.full_like(getattr(problem.gate, x), values.get(x, 0)) for x in ("A_log", "dt_bias")
    }
    return problem.replace(**arrays).with_gate(**gate)


def _finish(problem, picks, extra_columns):
    problem = problem.replace(**picks, extra_columns=extra_columns)
    poison(problem.tokens, problem.b.shape[:-1], problem.pool, problem.requests)
    return problem
