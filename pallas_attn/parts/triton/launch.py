"""Launching a Triton kernel on pytrees."""

import collections
import dataclasses
import functools
import hashlib
import inspect
import linecache
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_attn.core import checks
from pallas_attn.core.backends import Target
from pallas_attn.core.in_place import is_new, shield, through_refs
from pallas_attn.parts.triton import ptx


@dataclasses.dataclass(frozen=True)
class Launch:
    """Runs `body(input_pointers, output_pointers, static)` on each CTA of a grid with one axis.

    Products are never fused with sums unless the body says so, so what is rounded is as written.
    """

    body: Any
    static: Hashable
    num_ctas: int
    target: Target
    num_warps: int = 4
    num_stages: int = 1

    def __call__(self, inputs: Any, outputs: Any) -> Any:
        """Returns the outputs. Each is a shape, or an array that keeps what is not written."""
        # Some GPUs have no FP8 type at all. XLA copies nothing to change a pool's type.
        inputs = jax.tree.map(
            lambda x: x.view(jnp.uint8) if x.dtype in checks.QUANTIZED else x, inputs
        )
        if all(map(is_new, jax.tree.leaves(outputs))):
            return self.run(inputs, outputs)
        return shield(self.run(shield(inputs), shield(outputs)))

    def run(self, inputs: Any, outputs: Any) -> Any:
        """Calls jax-triton, whose two versions differ in how an array is updated in place.

        Whatever a kernel's parameters are called, it is handed the custom call's operands and then
        its results. So the arrays that it updates must come before the new ones.
        """
        import jax_triton

        (arrays, input_tree), (results, output_tree) = map(jax.tree.flatten, (inputs, outputs))
        entry = functools.partial(_entry, self.body, self.static, input_tree, output_tree)
        sources = [f"in{i}" for i in range(len(arrays))]
        options: dict[str, Any] = {
            "grid": self.num_ctas,
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "compute_capability": self.target.cuda_capability,
        }

        def with_aliases() -> list[jax.Array]:
            kept = {i: x for i, x in enumerate(results) if not is_new(x)}
            sinks = [f"out{i}" for i in range(len(results))]
            return jax_triton.triton_call(
                *arrays,
                *kept.values(),
                kernel=entry(*sources, *(f"old{i}" for i in kept), *sinks),
                out_shape=results,
                input_output_aliases={len(arrays) + n: i for n, i in enumerate(kept)},
                enable_fp_fusion=False,
                **options,
            )

        def with_refs(refs: dict[int, Any], shapes: dict[int, Any]) -> dict[int, jax.Array]:
            return jax_triton.triton_call(
                *arrays,
                *refs.values(),
                kernel=entry(*sources, *(f"out{i}" for i in (*refs, *shapes))),
                out_type=shapes,
                backend_options=self._compiler_options(),
                **options,
            )

        takes_refs = "out_type" in inspect.signature(jax_triton.triton_call).parameters
        written = through_refs(with_refs, results) if takes_refs else with_aliases()
        return jax.tree.unflatten(output_tree, written)

    def _compiler_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"enable_fp_fusion": False}
        if self.target.cuda_capability is None:
            _mend_amd()
        else:
            options["ptx_version"] = ptx.version_for(self.target.cuda_capability)
        return options


@functools.cache
def _mend_amd() -> None:
    """jax-triton 0.4.1 compiles no kernel for AMD: it leaves out an entry that Triton reads."""
    from triton.backends.amd.compiler import HIPBackend

    make_llir = HIPBackend.make_llir

    def with_entry(module: Any, metadata: dict[str, Any], options: Any) -> Any:
        metadata.setdefault("num_ctas", options.num_ctas)
        return make_llir(module, metadata, options)

    HIPBackend.make_llir = staticmethod(with_entry)


@dataclasses.dataclass(frozen=True)
class _Fields:
    """A dataclass, or a tuple of them, whose parts are `tl.constexpr`, as Triton needs."""

    _of: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _constant(getattr(self._of, name))

    def __getitem__(self, index: int) -> Any:
        return _constant(self._of[index])

    def __len__(self) -> int:
        return len(self._of)


def _constant(value: Any) -> Any:
    item = value[0] if isinstance(value, tuple) and value else value
    return tl.constexpr(_Fields(value) if dataclasses.is_dataclass(item) else value)


@functools.cache
def _entry(body: Any, static: Hashable, input_tree: Any, output_tree: Any, *pointers: str) -> Any:
    """Returns a kernel that takes flat pointers, as jax-triton needs, and hands `body` its trees.

    Triton reads a kernel's source, so this writes one: `def f(in0, ...): body(Tree(in0, ...))`.
    """
    scope = {"__name__": __name__, "body": body, "static": _constant(static)}

    def spell(tree: Any) -> str:
        if tree is None or isinstance(tree, str):
            return str(tree)
        name = type(tree).__name__
        if dataclasses.is_dataclass(tree):
            fields = [f.name for f in dataclasses.fields(tree) if not f.metadata.get("static")]
            tree = collections.namedtuple(name, fields)(*(getattr(tree, f) for f in fields))
        children = "".join(f"{spell(child)}, " for child in tree)
        if type(tree) is tuple:
            return f"({children})"
        scope[name] = type(tree)
        return f"{name}({children})"

    inputs, outputs = (
        spell(tree.unflatten(f"{prefix}{i}" for i in range(tree.num_leaves)))
        for prefix, tree in (("in", input_tree), ("out", output_tree))
    )
    source = f"def {body.__name__}({', '.join(pointers)}):\n    body({inputs}, {outputs}, static)\n"
    # The name reaches the compiled code, so JAX's compilation cache needs it alike in every run.
    file = f"<{body.__name__} {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[body.__name__])
