"""`paged_decode`: checks a call and hands it to a back end."""

import math
from typing import Literal, Unpack, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.attention import call, invariance
from pallas_attn.attention.masks import Mask
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.cache.pools import Cache, describe
from pallas_attn.core import backends, boundary, checks
from pallas_attn.core.backends import Backend
from pallas_attn.ops.decode import masking, rounds, sharing, splitting, xla
from pallas_attn.ops.decode import plan as plans
from pallas_attn.ops.decode.plan import RULES, DecodePlan
from pallas_attn.ops.decode.schedule import DecodeSchedule, Tables


class _DecodeKeywords(call.Keywords, total=False):
    key_ranges: call.KeyRanges | None
    tree_mask: ArrayLike | None
    num_splits: int | None
    split_size: int | None
    max_kv_len: int | None
    layer: ArrayLike | None
    invariant: bool


@overload
def paged_decode(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike | None,
    kv_lens_or_plan: ArrayLike | DecodePlan,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_DecodeKeywords],
) -> jax.Array: ...


@overload
def paged_decode(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike | None,
    kv_lens_or_plan: ArrayLike | DecodePlan,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_DecodeKeywords],
) -> tuple[jax.Array, jax.Array]: ...


def paged_decode(
    q: ArrayLike,
    cache: Cache,
    page_table: ArrayLike | None,
    kv_lens_or_plan: ArrayLike | DecodePlan,
    *,
    window: int | None = None,
    key_ranges: call.KeyRanges | None = None,
    tree_mask: ArrayLike | None = None,
    num_splits: int | None = None,
    split_size: int | None = None,
    max_kv_len: int | None = None,
    scale: ArrayLike | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    invariant: bool = False,
    return_lse: bool = False,
    backend: Backend | None = None,
    layer: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attends each request's newest tokens to its keys in a paged cache.

    A row that sees no key gives 0. Memory and table entries that no query may see can hold
    anything. A request that needs a page outside the pool or the table gives NaN, and affects
    no other; `check_page_table` finds the cause.

    Args:
      q: `[B, Hq, D]`, or `[B, T, Hq, D]` for T causal tokens per request. Query head h reads
        KV head `h // (Hq // Hkv)`.
      cache: The cache, with the new tokens already appended. With a `LatentCache`, D is its
        width and the output has its `value_dim` channels.
      page_table: `[B, max_pages]`. Row b lists request b's pages in order. None if the plan
        was made with the table, and so holds it.
      kv_lens_or_plan: `[B]` lengths that count the new tokens, or a plan made from them.
      window: Each query sees at most this many keys, its own included.
      key_ranges: `(starts, stops)`, both `[B]` or `[B, T]` like q. In place of the causal mask,
        each query sees its request's keys in `[start, stop)`. It needs lengths, not a plan.
      tree_mask: Boolean `[B, T, T]`, with T up to 64. In place of the causal mask, entry
        `[b, i, j]` says that draft i sees draft j. All see the keys before the drafts. A window
        counts from a draft's depth, which is the number of other drafts that it sees.
      num_splits: Cuts every request into this many equal parts.
      split_size: Cuts every request at the multiples of this many tokens, so that its result
        has the same bits in any batch.
      max_kv_len: A static hint of the longest length. It affects speed only.
      scale: Multiplies the scores; `D ** -0.5` by default. A number or a scalar array. A
        `LatentCache` has no default.
      soft_cap: Replaces each logit x by `soft_cap * tanh(x / soft_cap)`.
      sinks: `[Hq]` logits that join each row's denominator once, with no value.
      invariant: Whether each row has the bits that `prefill` gives it, as described there. It is
        refused beside `tree_mask`, `num_splits`, `split_size` and a plan that holds the table.
      return_lse: Whether to return the log-sum-exp too.
      backend: "mosaic", "triton", "xla", or None for the fastest that can serve the call.
      layer: The layer to read, if the cache has a layer axis. It may be traced.

    Returns:
      The output, with q's dtype and leading shape. With `return_lse`, also the natural
      log-sum-exp of each row's logits and sink: float32, shaped `out.shape[:-1]`, and -inf for
      a row with neither.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> v = jnp.broadcast_to(jnp.arange(32.0).reshape(2, 16, 1, 1), (2, 16, 1, 64))
    >>> cache = pa.PagedKVCache(v.astype(jnp.bfloat16), v.astype(jnp.bfloat16))
    >>> q = jnp.zeros((1, 4, 64), jnp.bfloat16)  # Weighs every visible key alike.
    >>> float(pa.paged_decode(q, cache, [[0, 1]], [20], window=4)[0, 0, 0])
    17.5
    """
    spec = describe(cache)
    q, table = check_queries(spec, q, plans.table_of(page_table, kv_lens_or_plan))
    size, *tokens, num_q_heads, _ = q.shape
    q_len = math.prod(tokens)
    options, operands = call.check_call(
        spec,
        call.shaped(q, size, q_len, num_q_heads, spec.head_dim),
        cache,
        table,
        window=window,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        return_lse=return_lse,
        layer=layer,
        invariant=invariant,
    )
    num_splits = checks.optional_count("num_splits", num_splits)
    split_size = checks.optional_count("split_size", split_size)
    max_kv_len = checks.optional_count("max_kv_len", max_kv_len)

    plan = kv_lens_or_plan if isinstance(kv_lens_or_plan, DecodePlan) else None
    if plan is not None:
        plans.check_plan(plan, spec, num_q_heads, q_len, options.window)
    lens = checks.integers("kv_lens", kv_lens_or_plan) if plan is None else plan.kv_lens
    checks.shape("kv_lens", lens, (size,), why="one for each request in q")
    splitters = {"a plan": plan, "num_splits": num_splits, "split_size": split_size}
    if len(given := [name for name, value in splitters.items() if value is not None]) > 1:
        raise ValueError(f"{' and '.join(given)} each decide how to split. Pass only one.")
    operands = operands._replace(mask=_mask(q, lens, plan, options.window, key_ranges, tree_mask))
    if options.invariant:
        invariance.refuse(
            {
                "tree_mask": tree_mask is not None,
                "num_splits": num_splits is not None,
                "split_size": split_size is not None,
                "a plan that shares prefixes (plan_decode's page_table)": page_table is None,
            }
        )

    backend = invariance.pin_backend("paged_decode", backend, RULES, options, operands)
    reasons = backends.ask(RULES, options, operands)
    chosen = backends.choose("paged_decode", backend, options.target, reasons)
    call.warn_of_float32(chosen, options, q)

    # A plan for one token may share that token's own key, which a tree could hide.
    has_groups = plans.has_groups(plan) and (tree_mask is None or q_len > 1)
    if not q.size:
        out = jnp.zeros((*q.shape[:-1], spec.value_dim), q.dtype)
        lse = jnp.zeros(q.shape[:-1], jnp.float32)
    elif chosen == "xla":
        out, lse = call.run(xla.decode, (options, split_size), q, operands, lens)
    elif has_groups and sharing.can_share(
        configs := RULES[chosen].choose_sharing(options, operands), options, operands
    ):
        configs = backends.configure(backend, configs)
        configs, listed, splits = plans.open_sharing(plan, configs, options, operands)
        kernel = backends.load(chosen, beside=__name__).decode_sharing
        out, lse = call.run(kernel, (options, configs, listed), q, operands, splits)
    else:
        config = backends.configure(backend, RULES[chosen].choose(options, operands))
        work = splitting.describe(config, options, operands)
        capacity = splitting.max_keys(options, operands)
        partial_bytes = splitting.partial_bytes(options, operands)
        schedule: DecodeSchedule
        tables = Tables(lens)
        if options.invariant:
            schedule = splitting.for_invariance(*work, capacity, config.segment_keys, partial_bytes)
        elif plan is not None and RULES[chosen].READS_PLAN_TABLES:
            schedule, tables = plans.open_plan(plan)
        elif plan is not None:
            schedule = plans.refit_plan(plan, *work)
        elif num_splits is not None:
            schedule = splitting.with_num_splits(*work, capacity, num_splits, partial_bytes)
        elif split_size is not None:
            schedule = splitting.with_split_size(*work, capacity, split_size, partial_bytes)
        else:
            schedule = splitting.automatic(*work, capacity, max_kv_len)
        config = splitting.with_tiles_up_to(config, schedule.batch.block_kv)
        kernel = backends.load(chosen, beside=__name__).decode
        out, lse = call.run(rounds.decode, (kernel, options, config, schedule), q, operands, tables)
    return (out, lse) if return_lse else out


def _mask(
    q: jax.Array,
    lens: jax.Array,
    plan: DecodePlan | None,
    window: int | None,
    key_ranges: call.KeyRanges | None,
    tree_mask: ArrayLike | None,
) -> Mask | None:
    if key_ranges is not None and tree_mask is not None:
        raise ValueError("key_ranges and tree_mask each replace the causal mask. Pass only one.")
    if key_ranges is not None and plan is not None:
        raise ValueError(
            "key_ranges decides which keys are read, and a plan has shared those out already. "
            "Pass page_table and kv_lens in its place."
        )
    if tree_mask is None:
        return call.check_key_ranges(key_ranges, window, q.shape[:-2])
    tree = masking.check_tree(tree_mask, len(q), math.prod(q.shape[1:-2]))
    return boundary.call(masking.of_tree, window, tree, lens)


def check_queries(
    spec: CacheSpec, q: ArrayLike, page_table: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Returns q, which may lack the axis of tokens, and its page table."""
    q = call.check_q(q, spec, ("B",), ("B", "T"))
    return q, call.check_table(page_table, len(q), why="one row for each request in q")
