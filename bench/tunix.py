"""A case of the version 3 ragged call, beside the vLLM kernels that Tunix runs on a GPU."""

import dataclasses
import functools
import importlib
import importlib.util
import sys
from typing import Any

import jax
import jax.numpy as jnp

import pallas_attn as pa
from bench.case import Contender, count
from bench.data import normal
from bench.prefill import Prefill


def load(name: str) -> Any:
    """Imports one of Tunix's modules. Its `__init__` is not run, since that needs an older JAX."""
    spec = importlib.util.find_spec("tunix")
    assert spec is not None
    sys.modules.setdefault("tunix", importlib.util.module_from_spec(spec))
    return importlib.import_module(f"tunix.models.{name}")


def _mend_jax_triton() -> None:
    """jax-triton 0.4.1 has a rule for dead code that JAX 0.12.1 cannot call. The default serves."""
    from jax._src.interpreters import partial_eval
    from jax_triton import triton_lib

    partial_eval.dce_rules.pop(triton_lib.triton_kernel_call_p, None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedStep(Prefill):
    """Writing the new tokens and attending. `decode_only` is the flag that both contenders take."""

    decode_only: bool = False
    workload = "ragged step"

    @property
    def work(self) -> str:
        """Such as "64 decodes of 4096 keys"."""
        queries, keys = self.requests[0]
        if queries > 1:
            return super().work
        return (
            f"{count(len(self.requests), 'decode')} of {keys} keys" + ", flagged" * self.decode_only
        )

    def inputs(self) -> Any:
        """Returns the pool, and the other arguments."""
        q, cache, table, lens, offsets = super().inputs()
        k, v = (normal(seed, (len(q), *cache.k.shape[2:]), self.dtype) for seed in (5, 6))
        batch = lens, table.ravel(), offsets, jnp.int32([0, 0, len(lens)])
        return jnp.stack([cache.k, cache.v], axis=3), (q, k, v, *batch)

    def reference(self, inputs: Any) -> Any:
        """The XLA back end."""
        pool, (q, *others) = inputs
        step = functools.partial(pa.compat.ragged_paged_attention_v3, backend="xla")
        out, pool = self._run(step, pool, (q.astype(jnp.float32), *others))
        return out, pool.astype(jnp.float32)

    def contenders(self) -> dict[str, Contender | str]:
        """Tunix need not be installed."""

        def ours(*args: Any, **options: Any) -> Any:
            return pa.compat.ragged_paged_attention_v3(*args, **options)

        def theirs(*args: Any, **options: Any) -> Any:
            _mend_jax_triton()
            return load("paged_attention_vllm_gpu").paged_attention(*args, **options)

        peer: Contender | str = "needs a GPU and google-tunix"
        if jax.default_backend() == "gpu" and importlib.util.find_spec("tunix"):
            peer = Contender(functools.partial(self._run, theirs), role="peer", in_place=True)
        return {"ours": Contender(functools.partial(self._run, ours), in_place=True), "Tunix": peer}

    def _run(self, step: Any, pool: jax.Array, arguments: Any) -> Any:
        options = {"sm_scale": self.head_dim**-0.5, "decode_only": self.decode_only}
        return step(*arguments[:3], pool, *arguments[3:], **options)
