"""Keeping a batch, or heads, sharded through a call that is made outside `shard_map`.

XLA cannot look into a kernel. JAX's `custom_partitioning` tells it which axes are independent, and
lets the call be traced again on one device's shapes. All other axes are gathered.

Each operand has a label, with a letter for each axis: b for the batch, h for query heads, k for KV
heads, and a dot for any other. The first operand is q, and the results' axes are its leading ones.
A backward pass's results have the labels of its first operands, and are summed over the shards.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from pallas_attn.core import needs

Labels = tuple[str, ...]


def label(*pairs: tuple[str, Any]) -> Labels:
    """Gives each leaf of a pytree the label beside it. An axis of size 1 may broadcast."""
    return tuple(
        "".join(letter if size > 1 else "." for letter, size in zip(text, x.shape, strict=True))
        for text, tree in pairs
        for x in jax.tree.leaves(tree)
    )


def like_queries(labels: Labels, q: jax.Array, results: Sequence[Any]) -> list[Any]:
    """Returns the shardings of results that have q's batch and heads."""
    sharding = jax.typeof(q).sharding
    spec = [None if x == "." else axes for x, axes in zip(labels[0], sharding.spec, strict=True)]
    return [sharding.update(spec=jax.P(*spec[: x.ndim])) for x in results]


def with_explicit_axes(function: Callable[..., Any], shardings: list[Any]) -> Callable[..., Any]:
    """Returns a function whose results are typed as having these shardings, if any is given."""
    mesh = next((x.mesh for x in shardings if any(x.spec)), None)
    if mesh is None:
        return function
    typed = [jax.NamedSharding(mesh, x.spec) for x in shardings]
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=typed)


def without_mesh() -> Any:
    """Returns a context in which code is traced as if for one device."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def applies(context: Any) -> bool:
    """Says whether XLA will partition the program that is being lowered, in this process."""
    module = context.module_context
    axes = module.axis_context
    if not isinstance(axes, mlir.ShardingContext) or axes.num_devices == 1:
        return False
    if (
        module.lowering_parameters.for_export
        or len(context.tokens_in)
        or needs.missing("partitioning")
    ):
        return False
    is_power_of_two = axes.num_devices.bit_count() == 1
    has_shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
    return has_shardy and (is_power_of_two or bool(_mesh_sizes(context)))


def lower(
    context: Any, operands: Any, local: Callable[..., Any], labels: Labels, is_backward: bool
) -> Any:
    """Lowers a call whose every shard is `local` of that shard's operands.

    `custom_partitioning` enters only here. In a jaxpr, it would keep any program from being lowered
    for an abstract mesh, since it asks for devices. It only counts them, so one stands in for all.
    """
    from jax.experimental.custom_partitioning import custom_partitioning

    inputs, outputs = context.avals_in, context.avals_out
    by_letter = dict(zip("".join(labels), (n for x in inputs for n in x.shape), strict=True))
    result_labels = [labels[i if is_backward else 0][: x.ndim] for i, x in enumerate(outputs)]

    def partition(mesh: Any, given: Any, _: Any) -> Any:
        spec = dict(zip(labels[0], given[0].sharding.spec, strict=False))
        axes = _choose_axes(mesh, spec, by_letter)

        def sharding(text: str) -> jax.NamedSharding:
            return jax.NamedSharding(mesh, jax.P(*(axes.get(x) or None for x in text)))

        def summed(x: jax.Array, text: str) -> jax.Array:
            own = {name for letter in text for name in axes.get(letter, ())}
            others = tuple(name for name in (*axes["b"], *axes["h"]) if name not in own)
            return lax.psum(x, others)

        def on_one_shard(*operands: jax.Array) -> list[jax.Array]:
            with without_mesh():  # XLA calls this while a caller's `jax.set_mesh` still holds.
                return [*map(summed, local(*operands), result_labels)]

        return mesh, on_one_shard, [*map(sharding, result_labels)], tuple(map(sharding, labels))

    whole = custom_partitioning(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in outputs])
    whole.def_partition(partition, **_rule(labels, result_labels, by_letter))

    count = context.module_context.axis_context.num_devices
    sizes = [prime for size in _mesh_sizes(context) or [count] for prime in _primes(size)]
    mesh = jax.sharding.AbstractMesh(tuple(sizes), tuple(f"x{i}" for i in range(len(sizes))))
    axis_context = mlir.ShardingContext(count, (jax.devices()[0],) * count, mesh)
    module = context.module_context.replace(axis_context=axis_context)
    plain = [jax.core.ShapedArray(x.shape, x.dtype) for x in inputs]
    context = context.replace(module_context=module, avals_in=plain)
    return mlir.lower_fun(whole, multiple_results=True)(context, *operands)


def _mesh_sizes(context: Any) -> tuple[int, ...]:
    """Returns the shape of the mesh, or nothing if only `jax.jit`'s own arguments name it."""
    return max(tuple(x.sharding.mesh.axis_sizes) for x in context.avals_in)


def _primes(size: int) -> list[int]:
    """XLA may shard over a part of a mesh's axis. On axes of prime sizes, a spec can say that."""
    if size == 1:
        return []
    least = next(n for n in range(2, size + 1) if size % n == 0)
    return [least, *_primes(size // least)]


def _rule(labels: Labels, result_labels: Sequence[str], sizes: dict[str, int]) -> dict[str, Any]:
    """Returns the rule by which shardings spread between the operands and the results."""
    group = sizes.get("h", 1) // sizes.get("k", 1)
    is_grouped = "k" in sizes and group > 1
    factors = {"b": "b", "k": "k", "h": "(k g)" if is_grouped else "k"}
    others = (f"n{i}" for i in itertools.count())

    def spell(texts: Sequence[str]) -> str:
        return ", ".join(" ".join(factors.get(x) or next(others) for x in text) for text in texts)

    rule = {"sharding_rule": f"{spell(labels)} -> {spell(result_labels)}"}
    return rule | ({"g": group} if is_grouped else {})


def _choose_axes(mesh: Any, spec: dict[str, Any], sizes: dict[str, int]) -> dict[str, Any]:
    """Returns the mesh axes of each letter, given those of q.

    A shard has whole groups of query heads, or a part of one group.
    """

    def dividing(letter: str, size: int) -> tuple[str, ...]:
        axes = jax.tree.leaves(spec.get(letter))
        while size % math.prod(mesh.shape[name] for name in axes):
            axes.pop()
        return tuple(axes)

    num_kv_heads = sizes.get("k", 1)
    of_kv_heads = dividing("h", num_kv_heads)
    has_one_each = math.prod(mesh.shape[name] for name in of_kv_heads) == num_kv_heads
    of_heads = dividing("h", sizes.get("h", 1)) if has_one_each else of_kv_heads
    return {"b": dividing("b", sizes.get("b", 1)), "h": of_heads, "k": of_kv_heads}
