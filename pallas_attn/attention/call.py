"""An attention call as the back ends receive it, and the checks that every such call shares."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_attn.attention import softmax
from pallas_attn.attention.masks import Mask
from pallas_attn.attention.softmax import State
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.cache.pools import Cache, Pools, check_layer, pools_of
from pallas_attn.core import backends, boundary, checks
from pallas_attn.core.backends import Backend, Target

# The kernels hold whole logits in float32. Past this scale, a score of 256 would overflow.
_LARGEST_SCALE = 2.0**120

_TRAIN_WITH = "pallas_attn.prefill, which takes the keys and values as plain arrays"

KeyRanges = tuple[ArrayLike, ArrayLike]


class Keywords(TypedDict, total=False):
    """The keywords that every attention function takes, for its overloads."""

    window: int | None
    scale: ArrayLike | None
    soft_cap: float | None
    sinks: ArrayLike | None
    backend: Backend | None


@dataclasses.dataclass(frozen=True)
class Options:
    """The static part of a call."""

    spec: CacheSpec
    target: Target
    window: int | None
    scale: float
    soft_cap: float | None
    return_lse: bool
    invariant: bool = False


class Selection(NamedTuple):
    """The keys that each row of sparse decode attends to."""

    indices: Any  # Positions: [R, Hkv, S], or [R, S] if all heads share them.
    request_ids: Any  # [R] rows of the page table, or None for each row's own number.


class Operands(NamedTuple):
    """The arrays of a call. Inside a kernel they are references to global memory."""

    q: Any  # [..., Hq, D]
    cache: Pools
    page_table: Any  # [B, max_pages], or None if the cache is one page that holds all keys.
    layer: tuple[Any, ...]  # Empty, or one scalar.
    scale: Any  # None, or a scalar that multiplies `Options.scale`.
    sinks: Any  # None or [Hq]
    selection: Any = None  # A `Selection`, in sparse decode.
    mask: Any = None  # A `Mask` shaped like q's tokens, if the lengths do not imply it.
    origins: Any = None  # [B], if a decode schedule counts each request's keys from these.


class Results(NamedTuple):
    """What an attention kernel writes. A row is one head of one token."""

    out: Any  # [..., rows, D]
    lse: Any  # [..., rows], or None
    partials: State | None  # One for each row of each split, or None

    @classmethod
    def declare(cls, options: Options, q: Any, partial_rows: tuple[int, int] | None) -> "Results":
        """Returns the types of the results for `q`. `partial_rows` is (splits, rows) or None."""

        def float32(*shape: int) -> Any:
            return jax.ShapeDtypeStruct(shape, jnp.float32)

        partials = None
        width = options.spec.value_dim
        if partial_rows is not None:
            per_row = float32(*partial_rows)
            partials = State(float32(*partial_rows, width), per_row, per_row)
        lse = float32(*q.shape[:-1]) if options.return_lse else None
        return cls(jax.ShapeDtypeStruct((*q.shape[:-1], width), q.dtype), lse, partials)


def check_call(
    spec: CacheSpec,
    q: jax.Array,
    cache: Cache,
    page_table: jax.Array | None,
    *,
    window: int | None,
    scale: ArrayLike | None,
    soft_cap: float | None,
    sinks: ArrayLike | None,
    return_lse: bool,
    layer: ArrayLike | None,
    invariant: bool = False,
) -> tuple[Options, Operands]:
    """Checks the shared keywords, and sorts a call into its static part and its arrays."""
    if spec.is_latent and scale is None:
        raise ValueError(
            "scale is needed with a LatentCache, since no shape here reveals it. The model defines "
            "it as (qk_nope_head_dim + qk_rope_head_dim) ** -0.5, times YaRN's mscale squared if "
            "it has one. DeepSeek V3's is 0.1352."
        )
    static_scale, traced_scale = checks.scale(scale, spec.head_dim**-0.5)
    sinks = check_sinks(sinks, q)
    options = Options(
        spec=spec,
        target=backends.current_target(),
        window=checks.optional_count("window", window),
        scale=static_scale,
        soft_cap=_check_cap(soft_cap),
        return_lse=checks.switch("return_lse", return_lse),
        invariant=checks.switch("invariant", invariant),
    )
    layers = check_layer(spec, layer)
    return options, Operands(q, pools_of(cache), page_table, layers, traced_scale, sinks)


def shaped(q: jax.Array, *shape: int) -> Any:
    """Stands for q in the shape that the back ends take, until `run` reshapes it."""
    return jax.ShapeDtypeStruct(shape, q.dtype)


def run(
    function: Callable[..., Any], static: Hashable, q: jax.Array, operands: Operands, *others: Any
) -> tuple[jax.Array, Any]:
    """Returns a back end's output and any log-sum-exp, with the leading shape of the caller's q.

    Reshaping behind the boundary keeps an eager call to one program.
    """
    program = function, static, operands.q.shape
    return boundary.call(
        _reshaping, program, operands._replace(q=q), *others, train_with=_TRAIN_WITH
    )


def _reshaping(program: Any, operands: Operands, *others: Any) -> tuple[jax.Array, Any]:
    function, static, shape = program
    rows = operands.q.shape[:-1]
    operands = operands._replace(q=operands.q.reshape(shape))
    if has_key_ranges(operands):
        operands = operands._replace(mask=Mask(*(x.reshape(shape[:-2]) for x in operands.mask[:2])))
    out, lse = function(static, operands, *others)
    return out.reshape(*rows, -1), None if lse is None else lse.reshape(rows)


def _check_cap(soft_cap: float | None) -> float | None:
    """Moves a cap into the range that the back ends take, which changes no float32 result."""
    if soft_cap is None:
        return None
    cap = checks.number("soft_cap", soft_cap, positive=True)
    return None if cap > softmax.IDLE_CAP else max(cap, softmax.LEAST_CAP)


def check_sinks(sinks: ArrayLike | None, q: jax.Array) -> jax.Array | None:
    """Returns the sinks of `q [..., Hq, D]` as float32."""
    if sinks is None:
        return None
    sinks = checks.float32("sinks", sinks)
    checks.shape("sinks", sinks, (q.shape[-2],), why="one for each query head")
    return sinks


def check_key_ranges(key_ranges: Any, window: int | None, *forms: checks.Axes) -> Mask | None:
    """Returns the mask that `key_ranges` spells, or None. `forms` are the query tokens' shapes."""
    if key_ranges is None:
        return None
    if window is not None:
        raise ValueError(
            "key_ranges and window each say which keys a query sees. Leave window out, and raise "
            "each start to at least the query's position + 1 - window."
        )
    if not isinstance(key_ranges, tuple | list) or len(key_ranges) != 2:
        raise ValueError(
            f"key_ranges must be a pair (starts, stops), got {type(key_ranges).__name__}. Each is "
            f"an array of shape [{', '.join(map(str, forms[0]))}]."
        )
    why = "one for each query token; see jnp.broadcast_to"
    starts, stops = key_ranges
    return Mask(
        checks.integers("The starts of key_ranges", starts, *forms, why=why),
        checks.integers("The stops of key_ranges", stops, *forms, why=why),
    )


def has_key_ranges(operands: Operands) -> bool:
    """Says whether the queries' ranges can lie anywhere, so that a block has several runs."""
    return operands.mask is not None and operands.mask.drafts is None


def check_q(q: ArrayLike, spec: CacheSpec, *forms: checks.Axes) -> jax.Array:
    """Returns queries that fit a cache. `forms` are the shapes that may precede `[Hq, D]`."""
    q = checks.floats("q", q)
    why = "the last axis is the cache's head size"
    if spec.is_latent:
        why = (
            "the last axis is a row of the cache: multiply q_nope by the key half of kv_b_proj, "
            "which gives kv_lora_rank channels, and join q_rope to them"
        )
    checks.shape("q", q, *((*form, "Hq", spec.head_dim) for form in forms), why=why)
    check_groups("The number of heads in q", q.shape[-2], spec)
    return q


def check_groups(name: str, num_q_heads: int, spec: CacheSpec) -> None:
    """Requires a whole number of query heads for each KV head."""
    if spec.is_latent:
        checks.count(name, num_q_heads)
    if not num_q_heads or num_q_heads % spec.num_kv_heads:
        raise ValueError(
            f"{name} must be a multiple of the cache's {spec.num_kv_heads} KV heads, got "
            f"{num_q_heads}. Check that the cache's layout is really {spec.layout!r}."
        )


def check_table(page_table: ArrayLike, size: int | str, *, why: str) -> jax.Array:
    """Returns the page table of `size` requests."""
    table = checks.integers("page_table", page_table, (size, "max_pages"), why=why)
    if not table.shape[1]:
        raise ValueError("page_table must have at least one column. Pad it with -1.")
    return table


def check_requests(
    size: int, page_table: ArrayLike, request_ids: ArrayLike | None
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the table, and the requests of so many rows. The table is never empty."""
    if request_ids is None:
        table = check_table(page_table, size, why="one row for each of q; or pass request_ids")
        return table, None
    table = check_table(page_table, "B", why="one row for each request")
    ids = checks.integers("request_ids", request_ids, (size,), why="one for each row of q")
    if not len(table):  # Then no row has a request.
        return jnp.full((1, 1), -1, jnp.int32), jnp.full_like(ids, -1)
    return table, ids


def operand_dtype(spec: CacheSpec, q_dtype: np.dtype) -> np.dtype:
    """Returns the dtype in which a kernel multiplies. Queries and keys convert to it exactly.

    Only rows of "fp8_ds_mla" may be rounded, once their scales have been applied in float32.
    """
    if spec.is_ds_mla:
        return q_dtype
    if spec.is_quantized and q_dtype != jnp.float32:
        return jnp.dtype(jnp.float16)
    return q_dtype if spec.dtype == q_dtype else jnp.dtype(jnp.float32)


def warn_of_float32(backend: Backend, options: Options, q: jax.Array) -> None:
    """Warns once if the dtype of q alone keeps a kernel off the tensor cores."""
    keys = options.spec.dtype
    if backend == "xla" or options.target.interpret or keys == jnp.float32:
        return
    if operand_dtype(options.spec, q.dtype) == jnp.float32:
        wanted = keys.name if keys in checks.FLOATS else "bfloat16"
        backends.warn_once(
            f"q is {q.dtype.name} and the keys are {keys.name}, so attention multiplies in float32 "
            f"and not on the tensor cores, which is slower. Pass q.astype(jnp.{wanted}); a rotary "
            "embedding often leaves q in float32.",
            UserWarning,
        )


def scale_overflows(options: Options) -> str | None:
    """Says why no kernel can take this call's scale, or returns None."""
    if abs(options.scale) > _LARGEST_SCALE:
        return f"it needs a scale within ±{_LARGEST_SCALE:.2g}, not {options.scale:g}"
    return None
