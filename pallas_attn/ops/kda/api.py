"""`kda_packed_decode` and `kda_decode`: check a call and hand it to a back end."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.cache.states import SlotArguments, StateSlots, check_drafts
from pallas_attn.core import backends, boundary
from pallas_attn.core.backends import Backend
from pallas_attn.ops.kda import arguments, mosaic_config, triton_config, xla
from pallas_attn.ops.kda.arguments import KdaKeywords, Projections, StateLayout, StatePool
from pallas_attn.ops.kda.call import TRAIN_WITH, KdaOperands, KdaOptions

_RULES: backends.Rules = {"mosaic": mosaic_config, "triton": triton_config}


def kda_packed_decode(
    mixed_qkv: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike,
    state_indices: ArrayLike,
    *,
    A_log: ArrayLike,
    dt_bias: ArrayLike,
    num_k_heads: int | None = None,
    num_accepted: ArrayLike | None = None,
    fresh: ArrayLike | None = None,
    write_indices: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    allow_neg_eigval: bool = False,
    state_layout: StateLayout = "vk",
    layer: ArrayLike | None = None,
    backend: Backend | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Advances each request's recurrent state by its new tokens: KDA, or Gated DeltaNet.

    For each token and value head, in float32, with a K x V state S:

        S = exp(g)[:, None] * S
        S = S + outer(k, beta * (v - k @ S))
        out = (scale * q) @ S

    Donate `state` under `jax.jit` to update it in place. For T tokens per request, give
    `mixed_qkv`, `a` and `b` a T axis after B. The output gets one too.

    Args:
      mixed_qkv: `[B, 2*H*K + HV*V]`: all heads of q, then of k, then of v. Value head n uses key
        head `n // (HV // H)`. HV, K and V come from `state`, and H from the width.
      a: The raw gate: `[B, HV, K]` for KDA, or `[B, HV]` for Gated DeltaNet.
      b: `[B, HV]`, the raw write strength: `beta = sigmoid(b)`.
      state: The pool, float32 or bfloat16: `[slots, HV, V, K]`, or see `state_layout`.
      state_indices: `[B]`, each request's slot. Or `[B, T]` or wider, to keep the state after each
        token in its own slot. Any index outside the pool, such as -1, marks padding: it changes no
        slot and its output is 0. No request may write a slot that another uses;
        `check_state_indices` tests that.
      A_log: `[HV]` or `[1, 1, HV, 1]`. The log-decay is `g = -exp(A_log) * softplus(a + dt_bias)`.
      dt_bias: `[HV, K]` or `[HV]`, like one token of `a`. It may be flat.
      num_k_heads: H. Pass it if rows end in other columns, which could look like more heads.
      num_accepted: `[B]`, if the indices have columns. A request starts from the slot in column
        `num_accepted - 1`; by default, column 0.
      fresh: `[B]` booleans. A fresh request starts from zeros, whatever its slot holds.
      write_indices: `[B]`. Each request then stores its last state there, and nowhere else.
      scale: Multiplies q; `K ** -0.5` by default. A number or a scalar array.
      l2norm: Whether to divide each head of q and k by `sqrt(sum(x * x) + 1e-6)` first.
      lower_bound: Selects the gate `g = lower_bound * sigmoid(exp(A_log) * (a + dt_bias))`.
      softplus_beta: The c of `softplus(x) = log(1 + exp(c * x)) / c`.
      softplus_threshold: Where `c * x` passes this, `softplus(x)` is x.
      allow_neg_eigval: Whether to double beta.
      state_layout: "vk", or "kv" for a pool of `[slots, HV, K, V]`.
      layer: The layer to update, if `state` has a leading layer axis. It may be traced.
      backend: "mosaic", "triton", "xla", or None for the fastest that can serve the call.

    Returns:
      The output `[B, HV, V]` in the dtype of `mixed_qkv`, and the updated pool.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> mixed_qkv, gates = jnp.ones((2, 3 * 64), jnp.bfloat16), jnp.zeros((2, 1))
    >>> state, head = jnp.zeros((4, 1, 64, 64)), {"A_log": [0.0], "dt_bias": [0.0]}
    >>> out, state = pa.kda_packed_decode(mixed_qkv, gates, gates, state, [3, -1], **head)
    >>> out[:, 0, 0].tolist(), state.any(axis=(1, 2, 3)).tolist()
    ([0.0625, 0.0], [False, False, False, True])
    """
    pool = arguments.check_pool(state, state_layout)
    projections = arguments.check_packed(pool, mixed_qkv, num_k_heads, ("B",), ("B", "T"))
    given = SlotArguments(state_indices, num_accepted, fresh, write_indices, layer)
    slots = _check_slots(pool, projections, given)
    keywords = KdaKeywords(
        A_log,
        dt_bias,
        scale,
        l2norm,
        lower_bound,
        softplus_beta,
        softplus_threshold,
        allow_neg_eigval,
    )
    options, operands = arguments.check_call(pool, projections, a, b, slots, keywords)
    chosen = backends.choose(
        "kda_packed_decode", backend, options.target, backends.ask(_RULES, options)
    )
    return _decode(chosen, backend, options, operands, pool.state)


def kda_decode(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike,
    state_indices: ArrayLike,
    *,
    A_log: ArrayLike,
    dt_bias: ArrayLike,
    num_accepted: ArrayLike | None = None,
    fresh: ArrayLike | None = None,
    write_indices: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    l2norm: bool = True,
    lower_bound: float | None = None,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    allow_neg_eigval: bool = False,
    state_layout: StateLayout = "vk",
    layer: ArrayLike | None = None,
    backend: Backend | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`kda_packed_decode` on separate q, k and v. In the kernel it gives the same bits.

    Args:
      q: `[B, H, K]`, or `[B, T, H, K]` for T tokens per request.
      k: Shaped like q.
      v: `[B, HV, V]` or `[B, T, HV, V]`.

    The other arguments are those of `kda_packed_decode`.

    Returns:
      The output, with the shape and dtype of v, and the updated pool.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> x, gates = jnp.ones((1, 2, 1, 64)), jnp.zeros((1, 2, 1))  # One request of two tokens.
    >>> state, head = jnp.zeros((4, 1, 64, 64)), {"A_log": [0.0], "dt_bias": [0.0]}
    >>> out, state = pa.kda_decode(x, x, x, gates, gates, state, [[0, 2]], **head)
    >>> [round(value, 4) for value in state[:, 0, 0, 0].tolist()]  # A slot for each token.
    [0.0625, 0.0, 0.0781, 0.0]
    """
    pool = arguments.check_pool(state, state_layout)
    projections = arguments.check_split(pool, q, k, v, ("B",), ("B", "T"))
    given = SlotArguments(state_indices, num_accepted, fresh, write_indices, layer)
    slots = _check_slots(pool, projections, given)
    keywords = KdaKeywords(
        A_log,
        dt_bias,
        scale,
        l2norm,
        lower_bound,
        softplus_beta,
        softplus_threshold,
        allow_neg_eigval,
    )
    options, operands = arguments.check_call(pool, projections, a, b, slots, keywords)
    chosen = backends.choose("kda_decode", backend, options.target, backends.ask(_RULES, options))
    return _decode(chosen, backend, options, operands, pool.state)


def _check_slots(pool: StatePool, projections: Projections, given: SlotArguments) -> StateSlots:
    size, num_tokens = (*projections.leading, 1)[:2]
    return check_drafts(given, size, num_tokens, "state", pool.num_layers)


def _decode(
    chosen: Backend,
    asked: Backend | None,
    options: KdaOptions,
    operands: KdaOperands,
    state: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    shape = (*operands.tokens.b.shape, options.heads.v_dim)
    if not operands.num_requests:
        return jnp.zeros(shape, operands.tokens.v.dtype), state
    if operands.tokens.b.ndim == 2:
        operands = operands._replace(tokens=jax.tree.map(lambda x: x[:, None], operands.tokens))
    if chosen == "xla" or not operands.num_tokens:
        out, state = boundary.call(xla.decode, options, operands, state, train_with=TRAIN_WITH)
    else:
        config = backends.configure(asked, _RULES[chosen].choose(options, operands, state))
        kernel = backends.load(chosen, beside=__name__).decode
        static = options, config
        out, state = boundary.call(kernel, static, operands, state, train_with=TRAIN_WITH)
    return out.reshape(shape), state
