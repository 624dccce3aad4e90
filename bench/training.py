"""Cases of prefill's forward and backward pass together, and of `invariant=True`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_attn as pa
from bench import attention, floors
from bench.case import Contender
from bench.data import normal
from bench.decode import Decode
from bench.prefill import Prefill


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training(Prefill):
    """Whole prompts of one length: the output, and the gradients of q, k and v."""

    workload = "forward and backward"

    @property
    def flops(self) -> int:
        """Counts two matmuls forwards and the five that are needed backwards."""
        both_sizes = self.head_dim + self.value_size
        return super().flops // both_sizes * (3 * both_sizes + self.head_dim)

    def inputs(self) -> Any:
        """Returns dense q, k and v, and the output's cotangent."""
        tokens = len(self.requests), self.requests[0][0]
        heads = self.heads[0], self.heads[1], self.heads[1], self.heads[0]
        sizes = self.head_dim, self.head_dim, self.value_size, self.value_size
        shapes = enumerate(zip(heads, sizes, strict=True))
        return tuple(normal(seed, (*tokens, *shape), self.dtype) for seed, shape in shapes)

    def reference(self, inputs: Any) -> Any:
        """The XLA back end."""
        return self._ours(tuple(x.astype(jnp.float32) for x in inputs), backend="xla")

    def contenders(self) -> dict[str, Contender | str]:
        """JAX's call of cuDNN takes no cap, and no values that are narrower than the keys."""
        found: dict[str, Contender | str] = {**attention.ours(self._ours)}
        if not (self.soft_cap or self.value_dim):
            window = self.window and (self.window - 1, 0)
            cudnn = functools.partial(_cudnn, is_causal=True, local_window_size=window)
            found["cuDNN dense"] = attention.cudnn(functools.partial(_both_passes, cudnn))
        return found | {"matmul": floors.matmul(self.flops)}

    def _ours(self, inputs: Any, **options: Any) -> Any:
        return _both_passes(functools.partial(pa.prefill, **self.options, **options), inputs)


def _cudnn(*arrays: jax.Array, **options: Any) -> jax.Array:
    return attention.cudnn_dense(arrays, **options)


def _both_passes(attend: Callable[..., jax.Array], inputs: Any) -> tuple[jax.Array, ...]:
    *primals, d_out = inputs
    out, pull_back = jax.vjp(attend, *primals)
    return out, *pull_back(d_out)


def _beside_invariant(found: dict[str, Contender | str]) -> dict[str, Contender | str]:
    """Adds each kernel's column with `invariant=True`."""
    for name, default in (("invariant", "ours"), ("invariant triton", "backend=triton")):
        contender: Any = found[default]
        run = functools.partial(contender.run, invariant=True)
        found[name] = dataclasses.replace(contender, run=run)
    return found


@dataclasses.dataclass(frozen=True, kw_only=True)
class InvariantPrefill(Prefill):
    """Prefill by default, and with `invariant=True`."""

    workload = "invariant prefill"

    def contenders(self) -> dict[str, Contender | str]:
        """Those of prefill, and two more."""
        return _beside_invariant(super().contenders())


@dataclasses.dataclass(frozen=True, kw_only=True)
class InvariantDecode(Decode):
    """Decode likewise."""

    workload = "invariant decode"

    def contenders(self) -> dict[str, Contender | str]:
        """Those of decode, and two more."""
        return _beside_invariant(super().contenders())
