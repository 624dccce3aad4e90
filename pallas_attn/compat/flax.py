"""`prefill` as the `attention_fn` of Flax's attention modules. It does not import Flax."""

import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_attn.compat.mask_rows import MaskRows, OtherRows
from pallas_attn.core import backends, boundary, checks, gradients, partitioning
from pallas_attn.core.backends import Backend, Target
from pallas_attn.ops.prefill import dispatch
from pallas_attn.ops.prefill.api import prefill


def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    is_causal: bool = False,
    dtype: DTypeLike | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    broadcast_dropout: bool = True,
    dropout_rng: Any = None,
    precision: Any = None,
    force_fp32_for_softmax: bool = False,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    backend: Backend | None = None,
) -> jax.Array:
    """Fits `attention_fn` of `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    It takes any mask, and reads each query's range of keys off it on the device. Queries with
    gaps in their keys, or other keys for each head, take a slower path in plain XLA. A batch or
    heads that are sharded stay so, and `jax.grad` works as on `prefill`. Biases, dropout,
    `sow_weights` and custom einsums are refused.

    Args:
      query: `[..., Sq, Hq, D]`.
      key: `[..., Skv, Hkv, D]`.
      value: Like `key`.
      mask: Broadcasts to `[..., Hq, Sq, Skv]`, and is nonzero where a query sees a key.
      is_causal: Whether query i sees only keys 0 to i. That is Flax's alignment, not `prefill`'s.
      dtype: The dtype to compute in. By default, the one that the inputs promote to.
      backend: As in `prefill`.

    `precision` and `force_fp32_for_softmax` are ignored: no setting is more exact than this.

    Returns:
      `[..., Sq, Hq, D]`. A row that sees no key gives 0, where Flax averages all the values.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> v = jnp.broadcast_to(jnp.arange(4.0).reshape(4, 1, 1), (4, 1, 64))
    >>> mask = jnp.tri(4).at[:, 0].set(0)  # Causal, with one token of padding.
    >>> pa.compat.flax_attention(0 * v, v, v, mask=mask)[:, 0, 0].tolist()
    [0.0, 1.0, 1.5, 2.0]
    """
    for name, given in (
        ("bias", bias is not None),
        ("dropout_rate without deterministic=True", dropout_rate > 0 and not deterministic),
        ("module, which sow_weights=True passes", module is not None),
        ("qk_attn_weights_einsum", qk_attn_weights_einsum is not None),
        ("attn_weights_value_einsum", attn_weights_value_einsum is not None),
    ):
        if given:
            raise NotImplementedError(
                f"flax_attention does not take {name}. Leave it out, or use Flax's own function."
            )
    q, k, v = _check_inputs(query, key, value, dtype)
    *batch, q_len, heads, _ = q.shape
    kv_len = k.shape[-3]
    is_causal = checks.switch("is_causal", is_causal)
    if is_causal and q_len == 1 < kv_len:
        warnings.warn(
            f"is_causal=True aligns top-left, so this one query sees only key 0 of {kv_len}. To "
            "decode, pass is_causal=False: with decode=True, Flax's own mask hides the later keys.",
            stacklevel=2,
        )
    if mask is not None:
        mask = _check_mask(mask, (*batch, heads, q_len, kv_len))
    static = _Static(is_causal, backend, backends.current_target())
    return gradients.call(_PASSES, static, (q, k, v), mask)


def _check_inputs(query: Any, key: Any, value: Any, dtype: DTypeLike | None) -> list[jax.Array]:
    q = checks.floats("query", query)
    k = checks.floats("key", key)
    v = checks.floats("value", value)
    checks.shape("query", q, (*q.shape[:-3], "Sq", "Hq", "D"))
    checks.shape("key", k, (*q.shape[:-3], "Skv", "Hkv", q.shape[-1]), why="to match query")
    checks.shape("value", v, (*k.shape[:-1], "D"), why="to match key")
    asked = jnp.result_type(q, k, v) if dtype is None else dtype
    dtype = checks.dtype_option("dtype", asked, checks.FLOATS)
    return [x.astype(dtype) for x in (q, k, v)]


def _check_mask(mask: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    mask = jnp.asarray(mask, bool)
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(got not in (1, want) for got, want in pairs):
        raise ValueError(f"mask must broadcast to {list(shape)}, got {list(mask.shape)}.")
    return mask.reshape((1,) * (len(shape) - mask.ndim) + mask.shape)


class _Static(NamedTuple):
    is_causal: bool
    backend: Backend | None
    target: Target


def _labels(primals: Any, mask: Any, *by_row: Any) -> partitioning.Labels:
    """`by_row` holds arrays that are shaped like results."""
    q, k, v = primals
    if not q.size:
        return ()
    outer = "b".ljust(q.ndim - 3, ".") if q.ndim > 3 else ""
    pairs = (f"{outer}.h.", q), (f"{outer}.k.", (k, v)), (f"{outer}h..", mask)
    return partitioning.label(*pairs, *((f"{outer}.h."[: x.ndim], x) for x in by_row))


def _plain(static: _Static, primals: Any, mask: Any) -> jax.Array:
    return _forward(static, primals, mask, return_lse=False)[0]


def _forward(static: _Static, primals: Any, mask: Any, return_lse: bool = True) -> tuple[Any, Any]:
    labels = _labels(primals, mask)
    results = boundary.call(_attend, (static, return_lse), primals, mask, labels=labels)
    return results[0], results


def _backward(static: _Static, primals: Any, mask: Any, results: Any, d_out: jax.Array) -> Any:
    arrays = primals, mask, *results, d_out
    return boundary.call_backward(_pull_back, static, *arrays, labels=_labels(*arrays))


_PASSES = gradients.Passes(_plain, _forward, _backward)


def _attend(call: tuple[_Static, bool], primals: Any, mask: Any) -> list[jax.Array]:
    static, return_lse = call
    batch = primals[0].shape[:-3]
    q, k, v = _with_one_batch_axis(batch, *primals)
    keywords, others = _split_mask(static, q, k, mask, batch)
    keywords |= {"return_lse": return_lse, "backend": static.backend}
    with backends.tracing_for(static.target):
        found = prefill(q, k, v, **keywords)
    out, *lse = found if return_lse else (found,)
    if others is not None:
        out = others.attend(out, q, k, v)
    return [x.reshape(*batch, *x.shape[1:]) for x in (out, *lse)]


def _pull_back(static: _Static, primals: Any, mask: Any, *by_row: jax.Array) -> Any:
    batch = primals[0].shape[:-3]
    q, k, v, out, lse, d_out = _with_one_batch_axis(batch, *primals, *by_row)
    keywords, others = _split_mask(static, q, k, mask, batch)
    if others is not None:
        d_out, of_others = others.pull_back(d_out, q, k, v)
    with backends.tracing_for(static.target):
        found = dispatch.dense_gradients(q, k, v, (out, lse), d_out, static.backend, **keywords)
    if others is not None:
        found = jax.tree.map(lambda x, y: (x + y).astype(x.dtype), found, of_others)
    return jax.tree.map(lambda x, like: x.reshape(like.shape), found, primals)


def _with_one_batch_axis(batch: tuple[int, ...], *arrays: jax.Array) -> list[jax.Array]:
    return [x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in arrays]


def _split_mask(
    static: _Static, q: jax.Array, k: jax.Array, mask: Any, batch: tuple[int, ...]
) -> tuple[dict[str, Any], OtherRows | None]:
    """Returns the keywords of `prefill`, and the rows that no range describes."""
    q_len, kv_len = q.shape[1], k.shape[1]
    if not (q.size and kv_len) or (mask is None and (not static.is_causal or q_len == kv_len)):
        return {"causal": static.is_causal}, None
    if mask is None:
        stops = jnp.broadcast_to(jnp.arange(q_len) + 1, q.shape[:2])
        return {"key_ranges": (0 * stops, stops)}, None
    rows = MaskRows(mask, batch, kv_len, static.is_causal)
    starts, stops, fits = (jnp.broadcast_to(x, q.shape[:2]) for x in rows.ranges(q_len))
    return {"key_ranges": (starts, jnp.where(fits, stops, 0))}, OtherRows(rows, ~fits.all(axis=0))
