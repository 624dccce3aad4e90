"""Convolution problems built to be hostile: shuffled slots, and NaN in all that must not matter."""

import dataclasses

import jax
import numpy as np

import pallas_attn as pa
import reference
from tests.support.problems import BF16
from tests.support.states import assert_served, draft_slots, packed_slots, poison


@dataclasses.dataclass(frozen=True)
class Conv:
    """A call on `[B, T, C]` inputs, or with `cu_lens` on `[N, C]`."""

    x: np.ndarray
    weight: np.ndarray
    bias: np.ndarray | None
    pool: np.ndarray
    activation: str | None
    slots: np.ndarray
    cu_lens: np.ndarray | None = None
    num_accepted: np.ndarray | None = None
    fresh: np.ndarray | None = None
    write_indices: np.ndarray | None = None

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def requests(self):
        offsets = (
            self.x.shape[1] * np.arange(len(self.x) + 1) if self.cu_lens is None else self.cu_lens
        )
        return reference.Requests(
            offsets, self.slots, self.num_accepted, self.fresh, self.write_indices
        )

    def call(self, backend):
        """Returns a function of (history, arrays), the history and the arrays."""
        arrays = dict(vars(self))
        pool, activation = arrays.pop("pool"), arrays.pop("activation")
        arrays["state_indices"] = arrays.pop("slots")
        if self.x.ndim == 3 and self.x.shape[1] == 1:  # The usual form, with no T axis.
            arrays["x"] = self.x[:, 0]

        def step(history, arrays):
            return pa.causal_conv(history=history, **arrays, activation=activation, backend=backend)

        return step, pool, arrays

    def run(self, backend):
        step, *args = self.call(backend)
        return self.tidy(jax.jit(step)(*args))

    def tidy(self, results):
        out, pool = jax.device_get(results)
        return out.reshape(self.x.shape), pool

    def assert_solved(self, out, pool, backend=None):
        """Every back end has the same plain version."""
        assert (out.dtype, pool.dtype) == (self.x.dtype, self.pool.dtype)
        channels = len(self.weight)
        rows, weight = self.x.reshape(-1, channels), self.weight.reshape(channels, -1)
        call = rows, weight, self.pool, self.requests, self.bias, self.activation
        want, plain = (reference.causal_conv(*call, dtype) for dtype in (np.float64, np.float32))
        assert_served((out.reshape(rows.shape), pool), want, plain, self.requests, self.pool)

    def check(self, backend):
        results = self.run(backend)
        self.assert_solved(*results)
        return results


def _draw(
    leading,
    num_slots,
    picks,
    *,
    channels=128,
    width=4,
    bias=False,
    activation="silu",
    dtype=BF16,
    weight_dtype=BF16,
    pool_dtype=None,
):
    normal = np.random.default_rng(0).standard_normal
    problem = Conv(
        x=normal((*leading, channels)).astype(dtype),
        weight=normal((channels, 1, width) if bias else (channels, width)).astype(weight_dtype),
        bias=normal(channels).astype(weight_dtype) if bias else None,
        pool=normal((num_slots, width - 1, channels)).astype(pool_dtype or dtype),
        activation=activation,
        **picks,
    )
    poison([problem.x], leading, problem.pool, problem.requests)
    return problem


def make_conv(slots=None, *, lens=None, tokens=None, num_slots=8, spare=3, **keywords):
    """With `lens` the requests are packed, and `spare` rows follow the last."""
    if lens is None:
        leading, picks = draft_slots(slots, tokens, keywords)
        return _draw(leading, num_slots, picks, **keywords)
    num_slots, picks = packed_slots(lens, slots, keywords)
    return _draw((sum(lens) + spare,), num_slots, picks, **keywords)
