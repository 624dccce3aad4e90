"""Checks on the arguments of the KDA functions, and the head counts that their shapes imply."""

import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.cache.states import StateSlots
from pallas_attn.core import backends, checks
from pallas_attn.ops.kda.call import Heads, KdaOperands, KdaOptions
from pallas_attn.ops.kda.rule import Activations, Parameters, Raw

StateLayout = Literal["vk", "kv"]


class KdaKeywords(NamedTuple):
    """The keywords that every KDA function takes, unchecked."""

    A_log: ArrayLike
    dt_bias: ArrayLike
    scale: ArrayLike | None
    l2norm: bool
    lower_bound: float | None
    softplus_beta: float
    softplus_threshold: float
    allow_neg_eigval: bool


class StatePool(NamedTuple):
    """The state, and the sizes that it fixes."""

    state: jax.Array
    layout: StateLayout
    num_v_heads: int
    k_dim: int
    v_dim: int

    @property
    def sizes(self) -> str:
        """Says where the sizes came from, since a wrong layout first shows in another argument."""
        return (
            f"state in layout {self.layout!r} has HV = {self.num_v_heads}, K = {self.k_dim} "
            f"and V = {self.v_dim}"
        )

    @property
    def num_layers(self) -> int | None:
        """The length of its layer axis, if it has one."""
        return len(self.state) if self.state.ndim == 5 else None

    def heads(self, num_k_heads: int) -> Heads:
        """Adds the one size that the state does not hold."""
        return Heads(num_k_heads, self.num_v_heads, self.k_dim, self.v_dim)


class Projections(NamedTuple):
    """q, k and v with a row for each token. If they are packed, all three are that one array."""

    heads: Heads
    rows: tuple[jax.Array, jax.Array, jax.Array]
    packed: bool

    @property
    def leading(self) -> tuple[int, ...]:
        """The axes that count tokens."""
        return self.rows[0].shape[:-1]


def check_pool(state: ArrayLike, layout: StateLayout) -> StatePool:
    """Checks `state` and `state_layout`."""
    if layout not in ("vk", "kv"):
        raise ValueError(f'state_layout must be "vk" or "kv", got {layout!r}.')
    pool = checks.floats("state", state, allowed=(jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16)))
    form = ("slots", "HV", *layout.upper())
    checks.shape("state", pool, form, ("layers", *form))
    if not pool.size:
        raise ValueError(f"state must have no empty axis, got shape {list(pool.shape)}.")
    sizes = dict(zip(layout, pool.shape[-2:], strict=True))
    return StatePool(pool, layout, pool.shape[-3], sizes["k"], sizes["v"])


def check_packed(
    pool: StatePool, mixed_qkv: ArrayLike, num_k_heads: int | None, *leading: checks.Axes
) -> Projections:
    """Checks `mixed_qkv`, and finds H from its width if it is not given."""
    rows = checks.floats("mixed_qkv", mixed_qkv)
    checks.shape("mixed_qkv", rows, *((*axes, "width") for axes in leading))
    width = rows.shape[-1]
    num_v_heads, k_dim, v_dim = pool[2:]
    if num_k_heads is None:
        found = (width - num_v_heads * v_dim) / (2 * k_dim)
        if found < 1 or found % 1 or num_v_heads % found:
            raise ValueError(
                f"mixed_qkv must be 2*H*K + HV*V wide, for an H that divides HV, but {pool.sizes}, "
                f"so its width gives H = ({width} - {num_v_heads}*{v_dim}) / (2*{k_dim}) = "
                f"{found:g}. If its rows end in other columns, pass num_k_heads."
            )
        return Projections(pool.heads(int(found)), (rows, rows, rows), packed=True)
    count = checks.count("num_k_heads", num_k_heads)
    _check_group("num_k_heads", count, pool)
    if width < (needed := 2 * count * k_dim + num_v_heads * v_dim):
        raise ValueError(
            f"mixed_qkv must be at least 2*H*K + HV*V = 2*{count}*{k_dim} + {num_v_heads}*{v_dim} "
            f"= {needed} wide, got {width}. Here H is num_k_heads, and {pool.sizes}."
        )
    return Projections(pool.heads(count), (rows, rows, rows), packed=True)


def check_split(
    pool: StatePool, q: ArrayLike, k: ArrayLike, v: ArrayLike, *leading: checks.Axes
) -> Projections:
    """Checks separate q, k and v, whose axes before the heads have one of the `leading` forms."""
    q = checks.floats("q", q)
    k = checks.floats("k", k)
    v = checks.floats("v", v)
    checks.shape("q", q, *((*axes, "H", pool.k_dim) for axes in leading), why=pool.sizes)
    *tokens, num_k_heads, _ = q.shape
    _check_group("The number of heads in q", num_k_heads, pool)
    checks.shape("k", k, q.shape, why="that of q")
    checks.shape("v", v, (*tokens, pool.num_v_heads, pool.v_dim), why=pool.sizes)
    q, k, v = (x.reshape(*tokens, x.shape[-2] * x.shape[-1]) for x in (q, k, v))
    return Projections(pool.heads(num_k_heads), (q, k, v), packed=False)


def _check_group(name: str, num_k_heads: int, pool: StatePool) -> None:
    if not num_k_heads or pool.num_v_heads % num_k_heads:
        raise ValueError(
            f"{name} must divide the state's {pool.num_v_heads} value heads, got {num_k_heads}."
        )


def check_call(
    pool: StatePool,
    projections: Projections,
    a: ArrayLike,
    b: ArrayLike,
    slots: StateSlots,
    keywords: KdaKeywords,
) -> tuple[KdaOptions, KdaOperands]:
    """Checks the gates and the shared keywords, and sorts a call into static parts and arrays."""
    per_head = (*projections.leading, pool.num_v_heads)
    a = checks.floats("a", a)
    b = checks.floats("b", b)
    checks.shape("a", a, (*per_head, pool.k_dim), per_head, why=pool.sizes)
    checks.shape("b", b, per_head, why="one for each token and value head")
    a_log, dt_bias = _check_gate_parameters(keywords, a.shape[len(projections.leading) :])

    static_scale, traced_scale = checks.scale(keywords.scale, pool.k_dim**-0.5)
    positive = functools.partial(checks.number, positive=True, optional=False)
    beta = positive("softplus_beta", keywords.softplus_beta)
    threshold = positive("softplus_threshold", keywords.softplus_threshold)
    activations = Activations(
        scale=static_scale,
        l2norm=checks.switch("l2norm", keywords.l2norm),
        lower_bound=_check_bound(keywords.lower_bound),
        softplus_beta=_clip(beta, most=1 / checks.FLOAT32_TINY),
        linear_from=_clip(threshold / beta, most=checks.FLOAT32_MAX),
        max_beta=2.0 if checks.switch("allow_neg_eigval", keywords.allow_neg_eigval) else 1.0,
    )
    k_axis = pool.layout.index("k")
    target = backends.current_target()
    tokens = Raw(*projections.rows, a, b)
    parameters = Parameters(a_log, dt_bias, traced_scale)
    return (
        KdaOptions(projections.heads, activations, k_axis, projections.packed, target),
        KdaOperands(tokens, parameters, slots),
    )


def _check_gate_parameters(
    keywords: KdaKeywords, gates: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Returns `A_log` as `[HV]`, and `dt_bias` in the shape of one token's `gates`."""
    a_log = checks.parameter("A_log", keywords.A_log)
    dt_bias = checks.parameter("dt_bias", keywords.dt_bias)
    checks.shape("A_log", a_log, gates[:1], (1, 1, gates[0], 1), why="one for each value head")
    forms = dict.fromkeys([gates, (math.prod(gates),)])
    checks.shape("dt_bias", dt_bias, *forms, why="one token of a")
    return a_log.reshape(gates[0]), dt_bias.reshape(gates)


def _check_bound(lower_bound: float | None) -> float | None:
    if lower_bound is None:
        return None
    if checks.number("lower_bound", lower_bound) >= 0:
        raise ValueError(
            f"lower_bound bounds the logarithm of a decay and must be negative, such as -5.0, got "
            f"{lower_bound!r}. None selects the softplus gate."
        )
    return checks.factor("lower_bound", lower_bound)


def _clip(positive: float, most: float) -> float:
    """Keeps a number among float32's normal ones. Past them, a gate has reached its limit."""
    return min(max(positive, checks.FLOAT32_TINY), most)
