"""The one boundary between a user's JAX program and a back end.

Behind it, code is traced with 32-bit defaults and plain array types, whatever the caller's
x64, promotion or `shard_map` settings. Kernels need that most. Inside `shard_map`, the results of
`plgpu.kernel` would lose track of which mesh axes they vary over, and a varying ref would fail.
It also gives every operation the same `vmap` and `grad` behaviour.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pallas_attn.core import partitioning
from pallas_attn.core.partitioning import Labels

Result = TypeVar("Result")
Program = tuple[Callable[..., Any], Hashable]  # A function, and its first argument.

_ANY_ORDER = "jax.nn.dot_product_attention"  # It has the derivatives that no function here has.

_primitive = core.Primitive("pallas_attn")
_primitive.multiple_results = True


@contextlib.contextmanager
def _default_numerics() -> Iterator[None]:
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


# The jit traces and lowers an operation once, however many layers call it.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _call(
    program: Program,
    portable: Program | None,
    train_with: str,
    labels: Labels,
    is_backward: bool,
    *operands: Any,
) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    _warn_of_gathering(leaves, labels)

    def trace(function: Callable[..., Any], options: Hashable) -> tuple[Any, Any]:
        @jax.jit
        def pallas_attn(*leaves: jax.Array) -> Any:
            return function(options, *jax.tree.unflatten(tree, leaves))

        with _default_numerics():
            plain = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
            return jax.make_jaxpr(pallas_attn, return_shape=True)(*plain)

    def on_one_shard(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(call(*program, *jax.tree.unflatten(tree, leaves)))

    jaxpr, result = trace(*program)
    bind = functools.partial(
        _primitive.bind,
        jaxpr=jaxpr,
        portable=trace(*portable)[0] if portable else None,
        sharded=(on_one_shard, labels, is_backward) if labels else None,
        train_with=train_with,
    )
    shardings = []
    if is_backward:
        shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(operands[0])]
    elif labels:
        shardings = partitioning.like_queries(labels, leaves[0], jaxpr.out_avals)
    outputs = partitioning.with_explicit_axes(bind, shardings)(*leaves)
    return jax.tree.unflatten(jax.tree.structure(result), varying_like(outputs, leaves))


def varying_like(tree: Any, others: Any) -> Any:
    """Under `shard_map`, types arrays as varying over every axis that any of the others does."""
    axes = frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(others)))

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - jax.typeof(x).mat.varying))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def call(
    function: Callable[..., Result],
    options: Hashable,
    *operands: Any,
    train_with: str = _ANY_ORDER,
    portable: Program | None = None,
    labels: Labels = (),
) -> Result:
    """Returns `function(options, *operands)`. `options` is static; `operands` are pytrees.

    `train_with` is what the error of `jax.grad` offers in the function's place. A `portable`
    program replaces a kernel if the call is for the host, for export, or for XLA to partition.
    With `labels`, as in `partitioning`, the function also takes any shard of the operands.
    """
    return _call((function, options), portable, train_with, labels, False, *operands)


def call_backward(
    function: Callable[..., Result], options: Hashable, *operands: Any, labels: Labels = ()
) -> Result:
    """`call` of a function that returns its first operand's gradients, sharded as that is."""
    return _call((function, options), None, _ANY_ORDER, labels, True, *operands)


def _warn_of_gathering(operands: Sequence[jax.Array], labels: Labels) -> None:
    """Sees only a mesh's explicit axes. Tables and lengths are too small to matter."""
    for i, found in enumerate(map(jax.typeof, operands)):
        spec = found.sharding.spec
        axes = jax.tree.leaves([x for n, x in enumerate(spec) if not labels or labels[i][n] == "."])
        if found.ndim > 2 and any(found.sharding.mesh.shape[axis] > 1 for axis in axes):
            warnings.warn(
                f"pallas_attn cannot partition a call, so XLA will gather its {found.str_short()} "
                "onto every device. Make the call inside jax.shard_map.",
                stacklevel=1,
            )
            return


def _abstract_eval(*_: Any, jaxpr: Any, **__: Any) -> tuple[Any, Any]:
    return jaxpr.out_avals, jaxpr.effects


def _suits_a_kernel(module: Any) -> bool:
    """Says whether a program is to run here, on GPUs that each have their own operands."""
    if module.lowering_parameters.for_export or not set(module.platforms) <= {"cuda", "rocm"}:
        return False
    axes = module.axis_context
    if isinstance(axes, mlir.ShardingContext):
        return axes.num_devices == 1
    return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())


def _lower(context: Any, *operands: Any, jaxpr: Any, portable: Any, sharded: Any, **_: Any) -> Any:
    if sharded is not None and partitioning.applies(context):
        return partitioning.lower(context, operands, *sharded)
    if portable is not None and not _suits_a_kernel(context.module_context):
        jaxpr = portable
    plain = context.replace(avals_in=jaxpr.in_avals)
    with _default_numerics():
        outputs = mlir.lower_fun(core.jaxpr_as_fun(jaxpr), multiple_results=True)(plain, *operands)
    if plain.tokens_out is not None:  # The interpreter's callbacks are ordered effects.
        context.set_tokens_out(plain.tokens_out)
    return outputs


def _vmap(
    _: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[Any, list[int | None]]:
    """Runs the calls one after another. Unmapped operands, such as a pool, are not copied."""
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}

    def one(sliced: dict[int, jax.Array]) -> Any:
        return _primitive.bind(*(sliced.get(i, x) for i, x in enumerate(operands)), **params)

    outputs = lax.map(one, mapped) if mapped else one({})
    return outputs, [0 if mapped else None] * len(outputs)


class NoDerivativeError(NotImplementedError, ValueError):
    """A caller may catch it as either: the feature is absent, and so the call is a bad one."""


def _refuse_derivative(*_: Any, train_with: str, **__: Any) -> NoReturn:
    raise NoDerivativeError(
        "This part of pallas_attn is for inference and has no derivative. Apply "
        f"jax.lax.stop_gradient to its inputs, or train with {train_with}."
    )


_primitive.def_impl(lambda *operands, jaxpr, **_: core.jaxpr_as_fun(jaxpr)(*operands))
# JAX is making more and more of `jax.numpy` "high" primitives, such as `searchsorted`, and would
# take this one for high as well. Its own lowering lowers those inside it.
_primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_primitive.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
batching.fancy_primitive_batchers[_primitive] = _vmap
ad.primitive_jvps[_primitive] = _refuse_derivative
