"""Cases of a hybrid layer: chunked prefill, the convolution, and a whole decode step."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_attn as pa
from bench import fla, jla
from bench.case import Contender, count, each_backend
from bench.data import normal
from bench.kda import Batch, Inputs, Kda, Result, packed

_WIDTH = 4  # Of the convolution.


def _offsets(lens: Any) -> jax.Array:
    """A server's are no constants, so XLA must not fold these."""
    return lax.optimization_barrier(jnp.asarray(np.cumsum([0, *lens])))


def _prefill(state: jax.Array, batch: Batch, lens: Any, **options: Any) -> Result:
    """Runs `kda_packed_prefill` on a batch's tokens, laid end to end."""
    qkv, a, b = (x.reshape(-1, *x.shape[2:]) for x in (batch.qkv, batch.a, batch.b))
    options |= {"A_log": batch.A_log, "dt_bias": batch.dt_bias}
    return pa.kda_packed_prefill(qkv, a, b, state, batch.slots, _offsets(lens), **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KdaPrefill(Kda):
    """A case of `kda_packed_prefill`."""

    @property
    def workload(self) -> str:
        """Each kind of decay has its own table."""
        return "Gated DeltaNet prefill" if self.per_head else "KDA prefill"

    def contenders(self) -> dict[str, Contender | str]:
        """Ours, FLA and jax-linear-attention."""

        def without_pool(inputs: Inputs) -> tuple[jax.Array, fla.Activated]:
            state, batch = self.split(inputs)
            return state[self.slots()].mT, fla.activate(batch, self.lower_bound)

        def ours(backend: Any) -> Contender:
            lens = [self.tokens] * self.size
            return self.in_place(
                functools.partial(
                    _prefill, lens=lens, lower_bound=self.lower_bound, backend=backend
                )
            )

        peer = functools.partial(
            Contender, unpack=lambda result: (result[0], result[1].mT), role="peer"
        )
        run_fla = fla.only_setting(fla.prefill, lower_bound=self.lower_bound)
        return {
            **each_backend(ours),
            "FLA": fla.obstacle() or peer(run_fla, without_pool, in_pytorch=True),
            "JLA": jla.obstacle() or peer(jla.prefill, without_pool),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedBatch(Kda):
    """`size - 1` requests of one token, and then a prompt, with so many `tokens` in all."""

    workload = "KDA mixed batch"

    @property
    def work(self) -> str:
        """Such as "953 requests of 1 token and 1 of 7239"."""
        return f"{count(self.size - 1, 'request')} of 1 token and 1 of {self._lens[-1]}"

    @property
    def leading(self) -> tuple[int, int]:
        """All tokens are in one row."""
        return 1, self.tokens

    @property
    def _lens(self) -> list[int]:
        return [1] * (self.size - 1) + [self.tokens - self.size + 1]

    def reference(self, inputs: Inputs) -> Result:
        """The XLA back end in float32."""
        state, batch = inputs
        out, state = _prefill(state, batch._replace(qkv=batch.qkv.astype(jnp.float32)), self._lens)
        return out, state[batch.slots]

    def contenders(self) -> dict[str, Contender | str]:
        """One call, and a decode call beside a prefill call."""
        cut = self.size - 1

        def divide(inputs: Inputs) -> tuple[jax.Array, tuple[Batch, Batch]]:
            state, batch = inputs
            tokens = {"qkv": batch.qkv, "a": batch.a, "b": batch.b}
            first = {name: x[0, :cut] for name, x in tokens.items()}
            rest = {name: x[:, cut:] for name, x in tokens.items()}
            singles = batch._replace(**first, slots=batch.slots[:cut])
            prompt = batch._replace(**rest, slots=batch.slots[cut:])
            return state, (singles, prompt)

        def apart(state: jax.Array, batches: tuple[Batch, Batch]) -> tuple[Any, jax.Array]:
            first, state = packed(state, batches[0])
            second, state = _prefill(state, batches[1], self._lens[-1:])
            return (first, second), state

        def join(result: Any) -> Result:
            return jnp.concatenate(result[0]), result[1][self.slots()]

        return {
            "ours": self.in_place(functools.partial(_prefill, lens=self._lens)),
            "two calls": Contender(apart, divide, join, in_place=True),
        }


class _ConvBatch(NamedTuple):
    x: jax.Array
    weight: jax.Array
    slots: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedConv(Kda):
    """A case of `causal_conv`, on the rows that these heads take."""

    workload = "convolution"

    @property
    def memory(self) -> str:
        """The inputs that a slot holds."""
        return f"width {_WIDTH}, bf16"

    @property
    def live_bytes(self) -> int:
        """The bytes of the inputs."""
        return 2 * self.size * self.tokens * self.channels

    def inputs(self) -> Any:
        """Returns the pool and a batch."""
        x = normal(0, (self.size * self.tokens, self.channels), jnp.bfloat16)
        history, weight = _conv_parameters(self)
        return history, _ConvBatch(x, weight, jnp.asarray(self.slots()))

    def reference(self, inputs: Any) -> Result:
        """The XLA back end, with a float32 output."""
        history, batch = inputs
        out, history = self._run(history, batch._replace(x=batch.x.astype(jnp.float32)), "xla")
        return out, history[batch.slots].astype(jnp.float32)

    def contenders(self) -> dict[str, Contender | str]:
        """Each back end, and a plain copy of the inputs."""
        return {
            **each_backend(lambda x: self.in_place(functools.partial(self._run, backend=x))),
            "copy": Contender(lambda inputs: -inputs[1].x, role="floor"),
        }

    def _run(self, history: jax.Array, batch: _ConvBatch, backend: Any) -> Result:
        offsets = _offsets([self.tokens] * self.size)
        return pa.causal_conv(
            batch.x, batch.weight, history, batch.slots, cu_lens=offsets, backend=backend
        )


def _conv_parameters(case: Kda) -> tuple[jax.Array, jax.Array]:
    """Returns a pool and the weights."""
    history = normal(5, (case.size, _WIDTH - 1, case.channels), jnp.bfloat16)
    return history, normal(6, (case.channels, 1, _WIDTH), jnp.bfloat16) / 2


class _LayerBatch(NamedTuple):
    kda: Batch
    weight: jax.Array
    z: jax.Array
    gain: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeLayer(Kda):
    """The convolution, KDA decode, and the gated norm in plain JAX."""

    workload = "KDA decode layer"

    def inputs(self) -> Any:
        """Returns both pools, and a batch."""
        state, batch = super().inputs()
        history, weight = _conv_parameters(self)
        z = normal(7, (*self.leading, self.heads[1], self.head_dim), jnp.bfloat16)
        return (history, state), _LayerBatch(
            batch, weight, z, normal(8, z.shape[-1:], jnp.bfloat16)
        )

    def reference(self, inputs: Any) -> Any:
        """The XLA back end."""
        results = self._unpack(_layer(*inputs, backend="xla", conv_backend="xla"))
        return jax.tree.map(lambda x: x.astype(jnp.float32), results)

    def contenders(self) -> dict[str, Contender | str]:
        """Ours, the same with the convolution in XLA, and a plain update of the pools."""

        def ours(backend: Any, conv_backend: Any) -> Contender:
            run = functools.partial(_layer, backend=backend, conv_backend=conv_backend)
            return Contender(run, unpack=self._unpack, in_place=True)

        def copy(pools: Any, _: Any) -> Any:
            return None, (pools[0], -pools[1])

        return {
            "ours": ours(None, None),
            "backend=triton": ours("triton", "triton"),
            "conv in XLA": ours(None, "xla"),
            "copy": Contender(copy, role="floor", in_place=True),
        }

    def _unpack(self, result: Any) -> Any:
        out, pools = result
        return out, *(pool[self.slots()] for pool in pools)


def _layer(pools: Any, batch: _LayerBatch, *, backend: Any, conv_backend: Any) -> Any:
    history, state = pools
    kda = batch.kda
    qkv, history = pa.causal_conv(kda.qkv, batch.weight, history, kda.slots, backend=conv_backend)
    out, state = packed(state, kda._replace(qkv=qkv), backend=backend)
    wide = out.astype(jnp.float32)
    normed = wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)
    gate = jax.nn.sigmoid(batch.z.astype(jnp.float32))
    gain = batch.gain.astype(jnp.float32).reshape(1, 1, 1, -1)
    return (normed * gain * gate).astype(out.dtype), (history, state)
