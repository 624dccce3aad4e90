"""The decode planner."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_attn.attention.call import Operands, Options, check_groups, check_table
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.cache.pools import Cache, describe, pools_of
from pallas_attn.core import backends, boundary, checks
from pallas_attn.ops.decode import mosaic_config, sharing, splitting, stages, triton_config
from pallas_attn.ops.decode.prefixes import PrefixSearch
from pallas_attn.ops.decode.schedule import DecodeBatch, StreamK, Tables
from pallas_attn.ops.decode.sharing import SharingConfig
from pallas_attn.ops.decode.split_list import SplitList

RULES: backends.Rules = {"mosaic": mosaic_config, "triton": triton_config}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DecodePlan:
    """A batch's lengths, and the way its work is shared out. Make one with `plan_decode`.

    It is a pytree, and new lengths leave its shapes as they are. Apart from `kv_lens` its
    contents are private, and may change between releases: do not store it.
    """

    _tables: Tables
    _schedule: StreamK = dataclasses.field(metadata={"static": True})
    _heads: tuple[int, int] = dataclasses.field(metadata={"static": True})
    _num_workers: int | None = dataclasses.field(metadata={"static": True})  # If it was given.

    @property
    def kv_lens(self) -> jax.Array:
        """int32 `[B]`: the lengths that the plan was made for."""
        return self._tables.kv_lens


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SharingPlan(DecodePlan):
    """A plan that holds its page table. It has no groups if its shapes allow no saving."""

    _page_table: jax.Array
    _page_size: int = dataclasses.field(metadata={"static": True})
    _items: jax.Array | None = None  # What a `PrefixSearch` found, with so many `_levels`.
    _levels: int = dataclasses.field(default=0, metadata={"static": True})
    _splits: jax.Array | None = None  # The table of the likeliest kernel's `SplitList`.
    _splits_key: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})


def _serialize(static: tuple[Any, ...]) -> bytes:
    schedule, *others = static
    return json.dumps([dataclasses.asdict(schedule), *others]).encode()


def _deserialize(stored: bytes) -> tuple[Any, ...]:
    schedule, *others = json.loads(stored)
    schedule["batch"] = DecodeBatch(**schedule["batch"])
    return StreamK(**schedule), *(tuple(x) if isinstance(x, list) else x for x in others)


# An exported program stores these names, and the static fields of a plan that it takes or returns.
for _kind in (DecodePlan, SharingPlan):
    jax.export.register_pytree_node_serialization(
        _kind,
        serialized_name=f"pallas_attn.{_kind.__name__}",
        serialize_auxdata=_serialize,
        deserialize_auxdata=_deserialize,
    )
jax.export.register_namedtuple_serialization(Tables, serialized_name="pallas_attn.DecodeTables")


def plan_decode(
    kv_lens: ArrayLike,
    cache: Cache,
    *,
    num_q_heads: int,
    q_len: int = 1,
    window: int | None = None,
    num_workers: int | None = None,
    max_splits: int | None = None,
    page_table: ArrayLike | None = None,
) -> DecodePlan:
    """Shares a batch's keys evenly among the GPU's SMs, on the device.

    Make one plan per step and window, and pass it to every layer's `paged_decode` in place of
    the lengths. New lengths never recompile, and nothing is read back to the host.

    Args:
      kv_lens: `[B]`, each request's length with its new tokens counted.
      cache: The cache that will be read. Only its shape is used.
      num_q_heads: The number of query heads.
      q_len: The number of new tokens per request.
      window: The `window` that `paged_decode` will be given.
      num_workers: The number of shares. By default, as many as the device runs at once.
      max_splits: The most splits that one request is cut into. By default there is no limit.
        With `page_table`, it applies to each shared prefix and to the rest apart.
      page_table: `[B, max_pages]`. With it, the plan finds the requests that start with the same
        pages, in any order, and has those read once for each group where that pays. The plan then
        holds the table: pass None in its place to `paged_decode`.

    >>> import jax.numpy as jnp, pallas_attn as pa
    >>> cache = pa.PagedKVCache.zeros(64, 16, 2, 64, jnp.bfloat16)
    >>> pa.plan_decode(jnp.array([900, 3]), cache, num_q_heads=8).kv_lens.tolist()
    [900, 3]
    """
    spec = describe(cache)
    lens = checks.integers("kv_lens", kv_lens, ("B",))
    num_q_heads = checks.count("num_q_heads", num_q_heads)
    q_len = checks.count("q_len", q_len)
    check_groups("num_q_heads", num_q_heads, spec)
    window = checks.optional_count("window", window)
    workers = checks.optional_count("num_workers", num_workers)
    if workers is not None and workers > 2**15:
        raise ValueError(f"num_workers must be at most {2**15}, got {num_workers}.")
    rows = q_len * num_q_heads // spec.num_kv_heads
    config = mosaic_config.choose_paged(spec, rows)  # Only this kernel reads the tables.
    block_kv = max(config.block_kv, splitting.SHORT_TILE)  # Any config can take such tiles.
    schedule = StreamK(
        DecodeBatch(len(lens), q_len, window, block_kv, config.split_cost),
        workers or splitting.workers_per_wave(config, spec, rows, backends.current_target()),
        checks.optional_count("max_splits", max_splits),
    )
    heads = num_q_heads, spec.num_kv_heads
    if page_table is None:
        return DecodePlan(_tabulate(schedule, lens), schedule, heads, workers)
    table = check_table(page_table, len(lens), why="one row for each of kv_lens")
    plan = SharingPlan(Tables(lens), schedule, heads, workers, table, spec.page_size)
    return _with_groups(plan, cache)


def _with_groups(plan: SharingPlan, cache: Cache) -> SharingPlan:
    options, operands = _likely_call(plan, cache)
    config = _likely_config(options, operands)
    batch = plan._schedule.batch
    search = sharing.search(config, options, operands, batch, plan._num_workers) if config else None
    if config is None or search is None:
        return dataclasses.replace(plan, _tables=_tabulate(plan._schedule, plan.kv_lens))

    plan = dataclasses.replace(
        plan,
        _schedule=dataclasses.replace(plan._schedule, batch=search.batch),
        _items=stages.call(PrefixSearch.find, search, plan._page_table, plan.kv_lens),
        _levels=search.levels,
    )
    schedule = _split_list(plan, config, options, operands)
    splits = stages.call(SplitList.tabulate, schedule, plan._items)
    return dataclasses.replace(plan, _splits=splits, _splits_key=schedule.key)


def _likely_call(plan: SharingPlan, cache: Cache) -> tuple[Options, Operands]:
    """Describes a call whose queries have the cache's dtype, or 16 bits if it is quantised."""
    spec = describe(cache)
    batch = plan._schedule.batch
    dtype = spec.dtype if spec.dtype in checks.FLOATS else jnp.bfloat16
    q = jax.ShapeDtypeStruct((batch.size, batch.q_len, plan._heads[0], spec.head_dim), dtype)
    target = backends.current_target()
    options = Options(spec, target, batch.window, scale=1.0, soft_cap=None, return_lse=False)
    return options, Operands(q, pools_of(cache), plan._page_table, layer=(), scale=None, sinks=None)


def _likely_config(options: Options, operands: Operands) -> SharingConfig | None:
    """Returns the config of the kernel that would take a call. With no GPU, any can be named."""
    target = options.target
    for kernel, reason in backends.ask(RULES, options, operands).items():
        if reason is None and (target.interpret or not backends.unavailable(kernel, target)):
            return RULES[kernel].choose_sharing(options, operands)
    return None


def _split_list(
    plan: SharingPlan, config: SharingConfig, options: Options, operands: Operands
) -> SplitList:
    limits = plan._num_workers, plan._schedule.max_splits
    batch = plan._schedule.batch
    return sharing.split_list(config, options, operands, batch, plan._levels, *limits)


def _tabulate(schedule: StreamK, lens: jax.Array) -> Tables:
    target = backends.current_target()
    if not schedule.num_groups or not stages.has_kernels(target):
        return boundary.call(StreamK.tabulate, schedule, lens)
    kernel = backends.load("mosaic", beside=__name__).tabulate
    return boundary.call(kernel, (schedule, target), lens, portable=(StreamK.tabulate, schedule))


def check_plan(
    plan: DecodePlan, spec: CacheSpec, num_q_heads: int, q_len: int, window: int | None
) -> None:
    """Requires a plan that was made for a call like this one."""
    schedule = plan._schedule
    plan_q_heads, plan_kv_heads = plan._heads
    page_size = plan._page_size if isinstance(plan, SharingPlan) else spec.page_size
    for name, planned, called in (
        ("q_len", schedule.batch.q_len, q_len),
        ("window", schedule.batch.window, window),
        ("num_q_heads", plan_q_heads, num_q_heads),
        ("num_kv_heads", plan_kv_heads, spec.num_kv_heads),
        ("page_size", page_size, spec.page_size),
        ("batch size", schedule.batch.size, len(plan.kv_lens)),
    ):
        if planned != called:
            raise ValueError(
                f"The plan was made for {name} {planned}, but this call has {called}. Make "
                "another with plan_decode; under shard_map, make it inside."
            )


def table_of(page_table: ArrayLike | None, kv_lens_or_plan: Any) -> ArrayLike:
    """Returns a call's one page table: that of its plan, or else the argument."""
    if isinstance(kv_lens_or_plan, SharingPlan):
        if page_table is not None:
            raise ValueError(
                "page_table must be None, since the plan holds the table that it was made from. "
                "For another table, make another plan."
            )
        return kv_lens_or_plan._page_table
    if page_table is None:
        raise ValueError(
            "page_table is None, which needs a plan from plan_decode(..., page_table=). Pass the "
            "table to one of the two."
        )
    return page_table


def has_groups(plan: DecodePlan | None) -> bool:
    """Says whether a plan has looked for shared prefixes."""
    return isinstance(plan, SharingPlan) and plan._items is not None


def open_sharing(
    plan: Any, config: SharingConfig, options: Options, operands: Operands
) -> tuple[SharingConfig, SplitList, jax.Array]:
    """Returns what a kernel needs of a plan with groups. Splits are listed anew for another's."""
    schedule = _split_list(plan, config, options, operands)
    splits = plan._splits
    if schedule.key != plan._splits_key:
        splits = stages.call(SplitList.tabulate, schedule, plan._items)
    return config.with_tiles_up_to(schedule.batch.block_kv), schedule, splits


def open_plan(plan: DecodePlan) -> tuple[StreamK, Tables]:
    """Returns a plan's schedule and tables."""
    return plan._schedule, plan._tables


def refit_plan(plan: DecodePlan, batch: DecodeBatch, workers: int) -> StreamK:
    """Returns a plan's schedule in the tiles and workers of a kernel that needs no tables."""
    return StreamK(batch, plan._num_workers or workers, plan._schedule.max_splits)
