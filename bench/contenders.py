"""The implementations that are timed on each case."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp

import pallas_attn as pa
from bench.workloads import Case, Inputs

_MAX_GATHER_BYTES = 4 * 2**30


@dataclasses.dataclass(frozen=True)
class Contender:
    """`run(prepare(inputs))`, of which only `run` is timed."""

    run: Callable[[Any], jax.Array]
    prepare: Callable[[Inputs], Any] = lambda inputs: inputs
    attends: bool = True
    is_peer: bool = False  # A peer's failure is reported. Any other stops the benchmark.


def contenders(case: Case, *, on_gpu: bool) -> dict[str, Contender | str]:
    """Returns each column's contender, or the reason why it cannot run this case."""
    found: dict[str, Contender | str] = {"ours": Contender(_ours), "planned": Contender(_planned)}
    if case.workload in ("uneven", "depth"):
        for n in (1, 8):
            found[f"num_splits={n}"] = Contender(functools.partial(_ours, num_splits=n))
    if case.table_tokens:
        return found

    if on_gpu and case.live_bytes <= _MAX_GATHER_BYTES:
        found["backend=xla"] = Contender(functools.partial(_ours, backend="xla"))
    no_cudnn = "needs a GPU" if not on_gpu else "takes no FP8 cache" if case.fp8 else None
    found["cuDNN paged"] = no_cudnn or Contender(_cudnn_paged, _with_q_lens, is_peer=True)
    found["cuDNN dense"] = no_cudnn or Contender(_cudnn_dense, _gather, is_peer=True)
    padded = 4 * len(case.lens) * int(case.lens.max()) * case.heads[1] * case.head_dim
    too_large = f"would gather {padded / 2**30:.0f} GiB" if padded > _MAX_GATHER_BYTES else None
    found["XLA gather"] = too_large or Contender(_xla_gather, is_peer=True)
    found["read"] = Contender(_read, functools.partial(_words, case.live_bytes), attends=False)
    return found


def expected(inputs: Inputs) -> jax.Array:
    """The float32 result that every contender is checked against."""
    return pa.paged_decode(inputs.q.astype(jnp.float32), *inputs[1:], backend="xla")


def _ours(inputs: Inputs, **options: Any) -> jax.Array:
    return pa.paged_decode(*inputs, **options)


def _planned(inputs: Inputs) -> jax.Array:
    q, cache, table, lens = inputs
    plan = pa.plan_decode(lens, cache, num_q_heads=q.shape[2], q_len=q.shape[1])
    return pa.paged_decode(q, cache, table, plan)


def _gather(inputs: Inputs) -> tuple[jax.Array, ...]:
    """Returns q, dense keys, dense values and the lengths."""
    q, cache, table, lens = inputs

    def dense(pool: Any, scale: jax.Array | None) -> jax.Array:
        pages = pool[table].astype(q.dtype)
        if scale is not None:
            pages = (pages * scale[table].swapaxes(2, 3)[..., None]).astype(q.dtype)
        return pages.reshape(len(q), -1, *pool.shape[2:])

    return q, dense(cache.k, cache.k_scale), dense(cache.v, cache.v_scale), lens


def _xla_gather(inputs: Inputs) -> jax.Array:
    q, k, v, lens = _gather(inputs)
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bthgd,bshd->bthgs", grouped, k, preferred_element_type=jnp.float32)
    last = lens[:, None] - q.shape[1] + jnp.arange(q.shape[1])
    visible = jnp.arange(k.shape[1]) <= last[:, :, None, None, None]
    weights = jax.nn.softmax(scores * q.shape[3] ** -0.5, where=visible)
    return jnp.einsum("bthgs,bshd->bthgd", weights.astype(q.dtype), v).reshape(q.shape)


def _cudnn_dense(dense: tuple[jax.Array, ...]) -> jax.Array:
    """Reads keys that are already contiguous and of one length: the easiest form of the job."""
    q, k, v, _ = dense
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")


def _with_q_lens(inputs: Inputs) -> tuple[Inputs, jax.Array]:
    return inputs, jnp.ones_like(inputs.kv_lens)


def _cudnn_paged(prepared: tuple[Inputs, jax.Array]) -> Any:
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    (q, cache, table, lens), q_lens = prepared
    table, v = table[:, None, :, None], cast(jax.Array, cache.v)
    scale, mask = q.shape[3] ** -0.5, cudnn.MaskType.PADDING
    return cudnn.paged_attention(
        q, cache.k, v, q_lens, lens, table, table, scale=scale, mask_type=mask
    )


def _words(num_bytes: int, _: Inputs) -> jax.Array:
    return jax.random.bits(jax.random.key(0, impl="rbg"), (max(num_bytes // 4096, 1), 1024))


def _read(words: jax.Array) -> jax.Array:
    return words.max(axis=1)
