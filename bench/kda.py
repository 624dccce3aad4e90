"""Cases of KDA decode, and the implementations that are timed on them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from bench import fla
from bench.case import Case, Contender, count, dtype_name, each_backend
from bench.data import normal

Result = tuple[jax.Array, jax.Array]


class Batch(NamedTuple):
    """Everything but the pool. Tokens are `[B, T, ...]`."""

    qkv: Any  # One packed array, or q, k and v.
    a: jax.Array
    b: jax.Array
    slots: jax.Array
    A_log: jax.Array
    dt_bias: jax.Array


Inputs = tuple[jax.Array, Batch]  # The pool is "vk".


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kda(Case):
    """`size` requests of so many `tokens`. K and V are both `head_dim`.

    Attributes:
      per_head: Whether a head has one decay, as in Gated DeltaNet.
      drafts: Whether each token's state is kept.
    """

    size: int
    tokens: int = 1
    state_dtype: Any = jnp.float32
    per_head: bool = False
    drafts: bool = False
    lower_bound: float | None = None

    @property
    def work(self) -> str:
        """Such as "32 requests of 4 tokens"."""
        words = f"{count(self.size, 'request')} of {count(self.tokens, 'token')}"
        if self.drafts:
            words += ", keeping each token's state"
        if self.lower_bound:
            words += ", bounded gate"
        return f"{words}, Gated DeltaNet" if self.per_head else words

    @property
    def memory(self) -> str:
        """Such as "float32 states"."""
        return f"{dtype_name(self.state_dtype)} states"

    @property
    def live_bytes(self) -> int:
        """The bytes of states and of bf16 tokens that must be read."""
        h, hv = self.heads
        dim = self.head_dim
        token_bytes = 2 * (2 * h * dim + hv * (dim + 1 + (1 if self.per_head else dim)))
        state_bytes = hv * dim * dim * jnp.dtype(self.state_dtype).itemsize
        return self.size * state_bytes + math.prod(self.leading) * token_bytes

    @property
    def leading(self) -> tuple[int, int]:
        """The axes that count tokens."""
        return self.size, self.tokens

    @property
    def channels(self) -> int:
        """The width of a packed row."""
        return (2 * self.heads[0] + self.heads[1]) * self.head_dim

    def inputs(self) -> Inputs:
        """Decays run from almost 1 to almost 0."""
        _, hv = self.heads
        dim = self.head_dim
        leading = self.leading
        gates = (hv,) if self.per_head else (hv, dim)
        batch = Batch(
            qkv=normal(0, (*leading, self.channels), jnp.bfloat16),
            a=normal(1, (*leading, *gates), jnp.bfloat16),
            b=normal(2, (*leading, hv), jnp.bfloat16),
            slots=jnp.asarray(self.slots()),
            A_log=jnp.log(jnp.linspace(1, 16, hv)),
            dt_bias=2 * normal(3, gates, jnp.float32) - 4,
        )
        return normal(4, (batch.slots.size, hv, dim, dim), self.state_dtype), batch

    def reference(self, inputs: Inputs) -> Result:
        """The XLA back end, token by token, with a float32 output."""
        state, batch = inputs
        wide = batch._replace(qkv=batch.qkv.astype(jnp.float32))
        out, state = packed(state, wide, lower_bound=self.lower_bound, backend="xla")
        return out, state[batch.slots].astype(jnp.float32)

    def split(self, inputs: Inputs) -> Inputs:
        """Cuts the packed rows into q, k and v."""
        (state, batch), (h, hv) = inputs, self.heads
        parts = jnp.split(batch.qkv, [h * self.head_dim, 2 * h * self.head_dim], axis=2)
        qkv = [x.reshape(*x.shape[:2], n, -1) for x, n in zip(parts, (h, h, hv), strict=True)]
        return state, batch._replace(qkv=qkv)

    def slots(self) -> np.ndarray:
        """Returns the shuffled slots in use."""
        shape = (self.size, self.tokens) if self.drafts else (self.size,)
        return np.random.default_rng(0).permutation(math.prod(shape)).reshape(shape)

    def in_place(
        self,
        run: Callable[..., Any],
        convert: Callable[[Inputs], Any] = lambda inputs: inputs,
        layout: str = "vk",
        **fields: Any,
    ) -> Contender:
        """Returns a contender that takes converted inputs, with the pool in `layout`."""

        def turn(state: jax.Array) -> jax.Array:
            return state if layout == "vk" else state.mT

        def prepare(inputs: Inputs) -> Any:
            return convert((turn(inputs[0]), inputs[1]))

        def unpack(result: Result) -> Result:
            return result[0], turn(result[1][self.slots()])

        return Contender(run, prepare, unpack, in_place=True, **fields)

    def for_fla(self, inputs: Inputs) -> tuple[jax.Array, fla.Activated]:
        """Splits the rows and activates the gates, with a log-decay for each channel."""
        state, batch = self.split(inputs)
        active = fla.activate(batch, self.lower_bound)
        g = active.g.reshape(*batch.b.shape, -1).astype(batch.a.dtype)
        return state, active._replace(g=jnp.broadcast_to(g, (*batch.b.shape, self.head_dim)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class KdaDecode(Kda):
    """A case of `kda_packed_decode`."""

    workload = "KDA decode"

    def contenders(self) -> dict[str, Contender | str]:
        """Ours in several forms, FLA in each layout, and a plain update of the same states."""
        found: dict[str, Contender | str] = {
            **each_backend(lambda x: self.in_place(functools.partial(packed, backend=x))),
            "kv": self.in_place(functools.partial(packed, state_layout="kv"), layout="kv"),
            "split in call": self.in_place(lambda *inputs: _separate(*self.split(inputs))),
            "pre-split": self.in_place(_separate, self.split),
        }
        for layout in ("vk", "kv"):
            run = fla.only_setting(fla.decode, layout=layout)
            peer = self.in_place(run, self.for_fla, layout, role="peer", in_pytorch=True)
            found[f"FLA {layout}"] = fla.obstacle() or peer
        if not self.drafts:
            found["copy"] = self.in_place(lambda state, _: (None, -state), role="floor")
        return found


def _gate(batch: Batch) -> dict[str, Any]:
    return {"A_log": batch.A_log, "dt_bias": batch.dt_bias}


def packed(state: jax.Array, batch: Batch, **options: Any) -> Result:
    """Runs `kda_packed_decode`."""
    options |= _gate(batch)
    return pa.kda_packed_decode(batch.qkv, batch.a, batch.b, state, batch.slots, **options)


def _separate(state: jax.Array, batch: Batch) -> Result:
    q, k, v = batch.qkv
    return pa.kda_decode(q, k, v, batch.a, batch.b, state, batch.slots, **_gate(batch))
