"""`kda_packed_prefill` and `kda_prefill`: check a call and hand it to a back end."""

import jax
from jax.typing import ArrayLike

from pallas_attn.cache.states import SlotArguments, check_cu_lens, check_requests
from pallas_attn.core import backends, boundary
from pallas_attn.core.backends import Backend
from pallas_attn.ops.kda import arguments, xla_prefill
from pallas_attn.ops.kda.arguments import KdaKeywords, StateLayout
from pallas_attn.ops.kda.call import TRAIN_WITH, KdaOperands, KdaOptions
from pallas_attn.ops.kda.chunked import mosaic_config, rounds, triton_config
from pallas_attn.ops.kda.chunked.config import keeps_float32

_RULES: backends.Rules = {"mosaic": mosaic_config, "triton": triton_config}


def kda_packed_prefill(
    mixed_qkv: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike,
    state_indices: ArrayLike,
    cu_lens: ArrayLike,
    *,
    A_log: ArrayLike,
    dt_bias: ArrayLike,
    num_k_heads: int | None = None,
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
    """Runs packed prompts through the recurrence in chunks, and leaves the states for decode.

    On a GPU, 16-bit inputs are multiplied on the tensor cores, and the state stays float32.
    float32 inputs and `backend="xla"` are float32 throughout.

    Rows past `cu_lens[-1]`, and those of a request whose index is padding, give 0. Offsets that
    are out of order give NaN throughout and change no slot; `check_offsets` finds the cause.

    Args:
      mixed_qkv: `[N, 2*H*K + HV*V]`, the requests' tokens one after another.
      a: `[N, HV, K]` for KDA, or `[N, HV]` for Gated DeltaNet.
      b: `[N, HV]`.
      state_indices: `[B]`. Each request starts from its slot and leaves its last state there.
      cu_lens: `[B + 1]`, from 0. Request r has tokens `cu_lens[r]` up to `cu_lens[r + 1]`.

    The other arguments are those of `kda_packed_decode`.

    Returns:
      The output `[N, HV, V]` in the dtype of `mixed_qkv`, and the updated pool.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> mixed_qkv, gates = jnp.ones((3, 3 * 64)), jnp.zeros((3, 1))  # Two tokens, and one.
    >>> state, head = jnp.zeros((3, 1, 64, 64)), {"A_log": [0.0], "dt_bias": [0.0]}
    >>> batch = mixed_qkv, gates, gates, state, [0, 0], [0, 2, 3]  # Both fork slot 0.
    >>> out, state = pa.kda_packed_prefill(*batch, write_indices=[2, 1], **head)
    >>> [round(value, 4) for value in state[:, 0, 0, 0].tolist()]
    [0.0, 0.0625, 0.0781]
    """
    pool = arguments.check_pool(state, state_layout)
    projections = arguments.check_packed(pool, mixed_qkv, num_k_heads, ("N",))
    given = SlotArguments(state_indices, None, fresh, write_indices, layer)
    slots = check_requests(given, "state", pool.num_layers)
    offsets = check_cu_lens(cu_lens, slots)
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
    reasons = backends.ask(_RULES, options, operands)
    warn = not keeps_float32(operands)  # Such inputs ask for XLA, so that is no fall-back.
    chosen = backends.choose("kda_packed_prefill", backend, options.target, reasons, warn=warn)
    return _prefill(chosen, backend, options, operands, pool.state, offsets)


def kda_prefill(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    state: ArrayLike,
    state_indices: ArrayLike,
    cu_lens: ArrayLike,
    *,
    A_log: ArrayLike,
    dt_bias: ArrayLike,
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
    """`kda_packed_prefill` on separate q, k and v. In the kernels it gives the same bits.

    It never gives a `FallbackWarning`. To be sure of a kernel, name the back end.

    Args:
      q: `[N, H, K]`, the requests' tokens one after another.
      k: Shaped like q.
      v: `[N, HV, V]`.

    The other arguments are those of `kda_packed_prefill`.

    Returns:
      The output, with the shape and dtype of v, and the updated pool.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> x, gates = jnp.ones((3, 1, 64)), jnp.zeros((3, 1))  # Prompts of two tokens and of one.
    >>> state, head = jnp.full((2, 1, 64, 64), jnp.nan), {"A_log": [0.0], "dt_bias": [0.0]}
    >>> batch = x, x, x, gates, gates, state, [1, 0], [0, 2, 3]
    >>> out, state = pa.kda_prefill(*batch, fresh=[True, True], **head)
    >>> [round(value, 4) for value in state[:, 0, 0, 0].tolist()]
    [0.0625, 0.0781]
    """
    pool = arguments.check_pool(state, state_layout)
    projections = arguments.check_split(pool, q, k, v, ("N",))
    given = SlotArguments(state_indices, None, fresh, write_indices, layer)
    slots = check_requests(given, "state", pool.num_layers)
    offsets = check_cu_lens(cu_lens, slots)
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
    reasons = backends.ask(_RULES, options, operands)
    chosen = backends.choose("kda_prefill", backend, options.target, reasons, warn=False)
    return _prefill(chosen, backend, options, operands, pool.state, offsets)


def _prefill(
    chosen: Backend,
    asked: Backend | None,
    options: KdaOptions,
    operands: KdaOperands,
    state: jax.Array,
    offsets: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    arrays = operands, state, offsets
    if chosen != "xla" and operands.num_requests and operands.tokens.b.size:
        config = backends.configure(asked, _RULES[chosen].choose(options, operands, state))
        kernels = backends.load(chosen, beside=rounds.__name__).KERNELS
        static = options, config, kernels
        return boundary.call(rounds.prefill, static, *arrays, train_with=TRAIN_WITH)
    config = backends.configure(asked if chosen == "xla" else None, xla_prefill.choose(options))
    return boundary.call(xla_prefill.prefill, (options, config), *arrays, train_with=TRAIN_WITH)
