"""The KDA cases, and the implementations that are timed on them."""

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
from bench.case import Case, Contender, forced, normal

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


@dataclasses.dataclass(frozen=True)
class Kda(Case):
    """A batch of equally long requests. `heads` is (H, HV), and `head_dim` is K.

    Attributes:
      pool: The pool's slots for each that is used.
      drafts: Whether each token's state is kept.
    """

    size: int
    tokens: int = 1
    value_dim: int = 128
    pool: int = 1
    state_dtype: Any = jnp.float32
    per_head: bool = False
    lower_bound: float | None = None
    drafts: bool = False

    @property
    def live_bytes(self) -> int:
        """The bytes of states and of bf16 tokens that must be read."""
        (h, hv), k, v = self.heads, self.head_dim, self.value_dim
        token = 2 * (2 * h * k + hv * (v + 1 + (1 if self.per_head else k)))
        return self.size * (hv * k * v * jnp.dtype(self.state_dtype).itemsize + self.tokens * token)

    def inputs(self) -> Inputs:
        """Decays run from almost 1 to almost 0."""
        (h, hv), k, v = self.heads, self.head_dim, self.value_dim
        leading, gates = (self.size, self.tokens), (hv,) if self.per_head else (hv, k)
        widths = (2 * h * k + hv * v,), gates, (hv,)
        qkv, a, b = (normal(i, (*leading, *x), jnp.bfloat16) for i, x in enumerate(widths))
        parameters = jnp.log(jnp.linspace(1, 16, hv)), 2 * normal(3, gates, jnp.float32) - 4
        batch = Batch(qkv, a, b, jnp.asarray(self.slots()), *parameters)
        return normal(4, (batch.slots.size * self.pool, hv, v, k), self.state_dtype), batch

    def reference(self) -> Callable[[Inputs], Result]:
        """The XLA back end, token by token, with a float32 output."""

        def in_float32(inputs: Inputs) -> Result:
            state, batch = inputs
            wide = batch._replace(qkv=batch.qkv.astype(jnp.float32))
            out, state = self.packed(state, wide, backend="xla")
            return out, state[batch.slots].astype(jnp.float32)

        return in_float32

    def options(self, batch: Batch) -> dict[str, Any]:
        """Returns the keywords of every KDA call."""
        return {"A_log": batch.A_log, "dt_bias": batch.dt_bias, "lower_bound": self.lower_bound}

    def packed(self, state: jax.Array, batch: Batch, **options: Any) -> Result:
        """Runs `kda_packed_decode`."""
        options |= self.options(batch)
        return pa.kda_packed_decode(batch.qkv, batch.a, batch.b, state, batch.slots, **options)

    def split(self, inputs: Inputs) -> Inputs:
        """Cuts the packed rows into q, k and v."""
        (state, batch), (h, hv) = inputs, self.heads
        parts = jnp.split(batch.qkv, [h * self.head_dim, 2 * h * self.head_dim], axis=2)
        qkv = [x.reshape(*x.shape[:2], n, -1) for x, n in zip(parts, (h, h, hv), strict=True)]
        return state, batch._replace(qkv=qkv)

    def slots(self) -> np.ndarray:
        """Returns the shuffled slots in use."""
        shape = (self.size, self.tokens) if self.drafts else (self.size,)
        order = np.random.default_rng(0).permutation(math.prod(shape) * self.pool)
        return order[: math.prod(shape)].reshape(shape)

    def in_place(
        self,
        run: Callable[..., Result],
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
        """Splits the rows and activates the gates."""
        state, batch = self.split(inputs)
        return state, fla.activate(batch, self.lower_bound)


@dataclasses.dataclass(frozen=True)
class Decode(Kda):
    """A case of `kda_packed_decode`."""

    def contenders(self, *, on_gpu: bool) -> dict[str, Contender | str]:
        """Ours in several forms, FLA in each layout, and a plain update of the same states."""

        def separate(state: jax.Array, batch: Batch) -> Result:
            q, k, v = batch.qkv
            return pa.kda_decode(
                q, k, v, batch.a, batch.b, state, batch.slots, **self.options(batch)
            )

        found: dict[str, Contender | str] = {
            "ours": self.in_place(self.packed),
            "kv": self.in_place(functools.partial(self.packed, state_layout="kv"), layout="kv"),
        }
        if on_gpu:
            found |= forced(
                lambda name: self.in_place(functools.partial(self.packed, backend=name)),
                "triton",
                tune_xla=self.pool == 1,
            )
        if self.pool > 1:
            return found
        found["split in call"] = self.in_place(lambda *inputs: separate(*self.split(inputs)))
        found["pre-split"] = self.in_place(separate, self.split)
        for layout in ("vk", "kv"):
            run = functools.partial(fla.decode, layout=layout)
            peer = self.in_place(run, self.for_fla, layout, is_peer=True, is_jax=False)
            found[f"FLA {layout}"] = fla.obstacle(on_gpu=on_gpu) or peer
        if not self.drafts:
            found["copy"] = self.in_place(lambda state, _: (state[:0], -state), is_floor=True)
        return found


@dataclasses.dataclass(frozen=True)
class Prefill(Kda):
    """A case of `kda_prefill`."""

    def contenders(self, *, on_gpu: bool) -> dict[str, Contender | str]:
        """Ours, a scan of XLA's decode step over the tokens, and FLA."""

        def ours(state: jax.Array, batch: Batch) -> Result:
            q, k, v, a, b = (x.reshape(-1, *x.shape[2:]) for x in (*batch.qkv, batch.a, batch.b))
            # A server's offsets are not constants.
            offsets = jax.lax.optimization_barrier(self.tokens * jnp.arange(self.size + 1))
            options = self.options(batch)
            out, state = pa.kda_prefill(q, k, v, a, b, state, batch.slots, offsets, **options)
            return out.reshape(batch.qkv[2].shape), state

        def without_pool(inputs: Inputs) -> tuple[jax.Array, fla.Activated]:
            return self.for_fla((inputs[0][self.slots()].mT, inputs[1]))

        peer = Contender(
            lambda inputs: fla.prefill(*inputs, bounded=self.lower_bound is not None),
            without_pool,
            lambda result: (result[0], result[1].mT),
            is_peer=True,
            is_jax=False,
        )
        return {
            "ours": self.in_place(ours, self.split),
            "token scan": self.in_place(functools.partial(self.packed, backend="xla"), repeats=3),
            "FLA": fla.obstacle(on_gpu=on_gpu) or peer,
        }


def _decode(heads: tuple[int, int], size: int, target: float | None = None) -> Decode:
    name = f"{size}, heads {heads[0]}/{heads[1]}"
    return Decode("KDA decode", name, heads, 128, None, size, target=target)


def _other(name: str, size: int = 32, **fields: Any) -> Decode:
    case = Decode("Other KDA decode", f"{size}, {name}", (32, 32), 128, None, size)
    return dataclasses.replace(case, **fields)


def _prefill(name: str, size: int = 1, **fields: Any) -> Prefill:
    case = Prefill("KDA prefill", name, (32, 32), 128, None, size, 8192 // size)
    return dataclasses.replace(case, **fields)


_TARGETS = {1: 3.4, 8: 12.6, 32: 46.5, 128: 182}
LONG_PROMPT = _prefill("1 x 8192")

CASES: list[Case] = [
    *(_decode((32, 32), 2**n, _TARGETS.get(2**n)) for n in range(8)),
    *(_decode(heads, size) for heads in ((64, 64), (8, 16), (16, 32)) for size in _TARGETS),
    _other("pool of 64", 1, pool=64),
    _other("pool of 512", 8, pool=64),
    _other("bounded gate", lower_bound=-5.0),
    _other("Gated DeltaNet, heads 16/32", heads=(16, 32), per_head=True),
    _other("bf16 pool", state_dtype=jnp.bfloat16),
    _other("4 tokens", tokens=4),
    _other("4 tokens, a slot each", tokens=4, drafts=True),
    _other("K 64, V 256", head_dim=64, value_dim=256),
    _other("K 256, V 64", head_dim=256, value_dim=64),
    LONG_PROMPT,
    _prefill("1 x 8192, bounded gate", lower_bound=-5.0),
    _prefill("8 x 1024", 8),
    _prefill("64 x 128", 64),
]

# For a machine with no GPU.
SMALL_CASES: list[Case] = [
    _decode((8, 16), 2),
    Prefill("KDA prefill", "2 x 100, heads 2/2", (2, 2), 128, None, 2, 100),
]
