"""A back end declines when a name that it needs is gone, and the library itself needs few."""

import ast
import functools
import importlib.util
import pathlib
import pkgutil
import subprocess
import sys

import jax
import pytest

from pallas_attn.core import backends, needs
from pallas_attn.core.backends import Target
from tests.support import call_shapes
from tests.support.machine import H100, needs_mosaic
from tests.support.problems import BF16

ROOT = pathlib.Path(__file__).parents[2]
UNSTABLE = ("jax.experimental.", "jax._src.", "jaxlib.", "triton.", "jax_triton.")
DECODE = call_shapes.decode(2, 1, (8, 2), 64, 16, BF16, BF16)


def names_used_in(path):
    """Yields each dotted name that a file takes from an unstable module, with its keywords."""
    nodes, imported = list(ast.walk(ast.parse(path.read_text()))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {x.asname or x.name: prefix + x.name for x in node.names}

    def dotted(node):
        if isinstance(node, ast.Attribute):
            return f"{dotted(node.value)}.{node.attr}"
        return imported.get(node.id, "") if isinstance(node, ast.Name) else ""

    for node in nodes:
        is_call = isinstance(node, ast.Call)
        if (name := dotted(node.func if is_call else node)).startswith(UNSTABLE):
            yield name, {x.arg for x in node.keywords if x.arg} if is_call else set()


def listed():
    found = {}
    for module, entries in (x for modules in needs.NAMES.values() for x in modules.items()):
        for name, *keywords in (entry.split(":") for entry in entries.split()):
            found.setdefault(f"{module}.{name}", set()).update(keywords)
    return found


@needs_mosaic
def test_every_unstable_name_in_the_source_is_listed():
    pytest.importorskip("triton")
    names, checked = listed(), 0
    for path in ROOT.glob("pallas_attn/**/*.py"):
        for name, keywords in names_used_in(path):
            checked += 1
            assert any(f"{x}.".startswith(f"{name}.") for x in names), f"{path.name}: {name}"
            # The two versions of jax-triton take different keywords, which `launch.py` probes.
            probed = name == "jax_triton.triton_call"
            if keywords - names.get(name, set()) and not probed:
                assert not needs.has_signature(pkgutil.resolve_name(name)), f"{path.name}: {name}"
    assert checked > 500


@pytest.fixture
def fresh_probes(monkeypatch):
    monkeypatch.setattr(needs, "missing", needs.missing.__wrapped__)
    monkeypatch.setattr(backends, "_warned", set())


@pytest.fixture
def both_kernels(fresh_probes):
    if any(backends.unavailable(kernel, H100) for kernel in backends.KERNELS):
        pytest.skip("It needs Mosaic and Triton")


def remove(monkeypatch, dotted):
    """Lazy modules answer for a deleted name, so this takes their `__getattr__` too."""
    owner, _, name = dotted.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    monkeypatch.delattr(pkgutil.resolve_name(owner), "__getattr__", raising=False)


def served_by(function, args):
    with backends.tracing_for(H100):
        text = str(jax.make_jaxpr(lambda *args: function(*args))(*args))
    if "mpmd_map" in text:
        return "mosaic"
    return "triton" if "triton_kernel_call" in text or "pure_callback" in text else "xla"


@pytest.mark.usefixtures("both_kernels")
@pytest.mark.parametrize(
    "name",
    [
        "jax.experimental.pallas.mosaic_gpu.warp_map",
        "jax.experimental.mosaic.gpu.utils.shfl_bfly",  # Only lowering would reach this one.
        "jaxlib.mlir.dialects.nvvm.vote_sync",
    ],
)
def test_triton_serves_when_mosaic_lacks_a_name(name, monkeypatch):
    assert served_by(*DECODE) == "mosaic"
    remove(monkeypatch, name)
    assert served_by(*DECODE) == "triton"
    with pytest.raises(NotImplementedError, match=f"needs {name},"):
        served_by(functools.partial(DECODE[0], backend="mosaic"), DECODE[1])


@pytest.mark.usefixtures("both_kernels")
def test_mosaic_serves_when_triton_lacks_a_name(monkeypatch):
    remove(monkeypatch, "triton.language.cumsum")
    assert served_by(*DECODE) == "mosaic"
    with pytest.raises(NotImplementedError, match=r"needs triton\.language\.cumsum,"):
        served_by(functools.partial(DECODE[0], backend="triton"), DECODE[1])


@pytest.mark.usefixtures("both_kernels")
def test_xla_serves_with_both_reasons_when_both_lack_one(monkeypatch):
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.load", lambda ref, layout=None: None)
    monkeypatch.setitem(sys.modules, "triton.language", None)
    reasons = r"load\(optimized=\), which .* lacks.* triton.language, which does not import"
    with pytest.warns(backends.FallbackWarning, match=reasons):
        assert served_by(*DECODE) == "xla"


@pytest.mark.usefixtures("both_kernels")
def test_a_name_for_amd_or_the_interpreter_stops_nothing_else(monkeypatch):
    cpu, amd = Target("cpu", None, 4, can_interpret=True), Target("MI300X", "gfx942", 304)
    assert backends.unavailable("triton", amd) is None
    remove(monkeypatch, "triton.backends.amd.compiler.HIPBackend.make_llir")
    monkeypatch.setitem(sys.modules, "jax._src.pallas.mosaic.interpret.thread_map", None)
    assert "make_llir" in backends.unavailable("triton", amd)
    assert "thread_map" in backends.unavailable("mosaic", cpu)
    assert [backends.unavailable(kernel, H100) for kernel in backends.KERNELS] == [None, None]


def test_the_library_runs_without_the_names_that_jax_will_delete():
    """jax-triton does rest on one, so it must decline."""
    code = """
from jax.interpreters import batching
for name in ("primitive_batchers", "axis_primitive_batchers"):
    vars(batching).pop(name, None)
import jax, jax.numpy as jnp, pallas_attn as pa
from pallas_attn.core import backends
slots = jax.vmap(lambda at: pa.token_slots([[5]], [0], at, page_size=16))(jnp.array([[1], [2]]))
assert slots.tolist() == [[81], [82]]
print(backends.unavailable("triton", backends.Target("L4", "8.9", 58)))
"""
    command = [sys.executable, "-W", "error::DeprecationWarning:pallas_attn", "-c", code]
    reason = subprocess.check_output(command, cwd=ROOT, text=True)
    if importlib.util.find_spec("jax_triton"):
        assert "primitive_batchers" in reason
