"""The decode planner."""

import dataclasses
import json
from typing import Any

import jax
from jax.typing import ArrayLike

from pallas_attn.attention.call import check_groups
from pallas_attn.cache.layouts import CacheSpec
from pallas_attn.cache.pools import Cache, describe
from pallas_attn.core import backends, boundary, checks
from pallas_attn.ops.decode import mosaic_config, splitting
from pallas_attn.ops.decode.schedule import DecodeBatch, StreamK, Tables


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


def _serialize(static: tuple[Any, ...]) -> bytes:
    schedule, heads, num_workers = static
    return json.dumps([dataclasses.asdict(schedule), heads, num_workers]).encode()


def _deserialize(stored: bytes) -> tuple[Any, ...]:
    schedule, heads, num_workers = json.loads(stored)
    schedule["batch"] = DecodeBatch(**schedule["batch"])
    return StreamK(**schedule), tuple(heads), num_workers


# An exported program stores these names, and the static fields of a plan that it takes or returns.
jax.export.register_pytree_node_serialization(
    DecodePlan,
    serialized_name="pallas_attn.DecodePlan",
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
    return DecodePlan(
        _tabulate(schedule, lens), schedule, (num_q_heads, spec.num_kv_heads), workers
    )


def _tabulate(schedule: StreamK, lens: jax.Array) -> Tables:
    target = backends.current_target()
    if not schedule.num_groups or target.interpret or backends.unavailable("mosaic", target):
        return boundary.call(StreamK.tabulate, schedule, lens)
    kernel = backends.load("mosaic", beside=__name__).tabulate
    return boundary.call(kernel, (schedule, target), lens, portable=(StreamK.tabulate, schedule))


def check_plan(
    plan: DecodePlan, spec: CacheSpec, num_q_heads: int, q_len: int, window: int | None
) -> None:
    """Requires a plan that was made for a call like this one."""
    schedule = plan._schedule
    plan_q_heads, plan_kv_heads = plan._heads
    for name, planned, called in (
        ("q_len", schedule.batch.q_len, q_len),
        ("window", schedule.batch.window, window),
        ("num_q_heads", plan_q_heads, num_q_heads),
        ("num_kv_heads", plan_kv_heads, spec.num_kv_heads),
        ("batch size", schedule.batch.size, len(plan.kv_lens)),
    ):
        if planned != called:
            raise ValueError(
                f"The plan was made for {name} {planned}, but this call has {called}. Make "
                "another with plan_decode; under shard_map, make it inside."
            )


def open_plan(plan: DecodePlan) -> tuple[StreamK, Tables]:
    """Returns a plan's schedule and tables."""
    return plan._schedule, plan._tables


def refit_plan(plan: DecodePlan, batch: DecodeBatch, workers: int) -> StreamK:
    """Returns a plan's schedule in the tiles and workers of a kernel that needs no tables."""
    return StreamK(batch, plan._num_workers or workers, plan._schedule.max_splits)
