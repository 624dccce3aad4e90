"""`prefill` as the `attention_fn` of Flax's attention modules. It does not import Flax."""

import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_attn.core import backends, boundary, checks, partitioning
from pallas_attn.core.backends import Backend, Target
from pallas_attn.core.integers import cdiv
from pallas_attn.ops.prefill.api import prefill

# Of a mask or of scores. One that broadcasts would take quadratic memory if it were read whole.
_ELEMENTS_AT_ONCE = 2**25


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
    heads that are sharded stay so. Biases, dropout, `sow_weights` and custom einsums are refused.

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
    outer = "b".ljust(len(batch), ".") if batch else ""
    labels = partitioning.label((f"{outer}.h.", q), (f"{outer}.k.", (k, v)), (f"{outer}h..", mask))
    static = is_causal, backend, backends.current_target()
    return boundary.call(_attend, static, q, k, v, mask, labels=labels if q.size else ())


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


def _attend(
    static: tuple[bool, Backend | None, Target], q: jax.Array, k: jax.Array, v: jax.Array, mask: Any
) -> jax.Array:
    is_causal, backend, target = static
    *batch, q_len, heads, _ = q.shape
    kv_len = k.shape[-3]
    q, k, v = (x.reshape(math.prod(batch), *x.shape[-3:]) for x in (q, k, v))

    def attend(**keywords: Any) -> jax.Array:
        with backends.tracing_for(target):
            return prefill(q, k, v, backend=backend, **keywords)

    if not (q.size and kv_len) or (mask is None and (not is_causal or q_len == kv_len)):
        out = attend(causal=is_causal)
    elif mask is None:
        stops = jnp.broadcast_to(jnp.arange(q_len) + 1, q.shape[:2])
        out = attend(key_ranges=(0 * stops, stops))
    else:
        rows = _MaskRows(mask, tuple(batch), kv_len, is_causal)
        starts, stops, fits = (jnp.broadcast_to(x, q.shape[:2]) for x in rows.ranges(q_len))
        out = attend(key_ranges=(starts, jnp.where(fits, stops, 0)))
        out = _with_other_rows(out, ~fits.all(axis=0), q, k, v, rows)
    return out.reshape(*batch, q_len, heads, v.shape[-1])


class _MaskRows(NamedTuple):
    """A mask that broadcasts to `[*batch, H, Sq, Skv]`, which is read a few rows at a time."""

    mask: jax.Array
    batch: tuple[int, ...]
    kv_len: int
    is_causal: bool

    def of(self, token: jax.Array) -> jax.Array:
        """Returns the keys that a query sees, as `[B or 1, H or 1, Skv]`."""
        *outer, heads, rows, _ = self.mask.shape
        batch = self.batch if math.prod(outer) > 1 else outer
        seen = jnp.broadcast_to(self.mask[..., token % rows, :], (*batch, heads, self.kv_len))
        if self.is_causal:
            seen &= jnp.arange(self.kv_len) <= token
        return seen.reshape(-1, heads, self.kv_len)

    def ranges(self, q_len: int) -> tuple[jax.Array, ...]:
        """Returns each query's first and last keys, and whether all its heads see all between."""
        keys = jnp.arange(self.kv_len)

        def read(token: jax.Array) -> tuple[jax.Array, ...]:
            seen = self.of(token)
            start = jnp.where(seen, keys, self.kv_len).min(axis=(1, 2))
            stop = jnp.where(seen, keys + 1, 0).max(axis=(1, 2))
            return start, stop, seen.sum(axis=(1, 2)) >= (stop - start) * seen.shape[1]

        at_once = max(_ELEMENTS_AT_ONCE // jax.eval_shape(self.of, 0).size, 1)
        return tuple(x.T for x in lax.map(read, jnp.arange(q_len), batch_size=at_once))


def _with_other_rows(
    out: jax.Array, wanted: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, rows: _MaskRows
) -> jax.Array:
    """Attends in plain XLA, from the first token that is `wanted` to the last. Mostly none is."""
    size, q_len, heads, _ = q.shape
    at_once = min(max(_ELEMENTS_AT_ONCE // (size * heads * rows.kv_len), 1), q_len)
    tokens = jnp.arange(q_len)
    start = jnp.where(wanted, tokens, q_len).min()
    stop = jnp.where(wanted, tokens + 1, start).max()
    einsum = functools.partial(
        jnp.einsum, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32
    )

    def attend(step: jax.Array, out: jax.Array) -> jax.Array:
        first = jnp.minimum(start + step * at_once, q_len - at_once)
        queries = lax.dynamic_slice_in_dim(q, first, at_once, axis=1)
        queries = queries.reshape(size, at_once, k.shape[2], -1, q.shape[3])
        scores = einsum("bthgd,bshd->bthgs", queries, k) * q.shape[3] ** -0.5
        seen = jax.vmap(rows.of, out_axes=1)(first + jnp.arange(at_once))
        seen = jnp.broadcast_to(seen, (size, at_once, heads, rows.kv_len)).reshape(scores.shape)
        weights = jax.nn.softmax(scores, where=seen)
        values = jnp.where(seen.any(axis=(1, 3)).swapaxes(1, 2)[..., None], v, 0)
        found = einsum("bthgs,bshd->bthgd", weights, values).reshape(size, at_once, heads, -1)
        return lax.dynamic_update_slice_in_dim(out, found.astype(out.dtype), first, axis=1)

    return lax.fori_loop(0, cdiv(jnp.maximum(stop - start, 0), at_once), attend, out)
