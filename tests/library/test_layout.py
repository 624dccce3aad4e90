"""The package's layers, and its names."""

import ast
import collections
import importlib
import pathlib
import sys

import pytest

import pallas_attn as pa
from tests.support.machine import needs_mosaic

PACKAGE = pathlib.Path(pa.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
}

# From the top. A part imports from itself and from lower rows, and never from its own row.
LAYERS = [
    ["__main__"],
    ["self_check"],
    ["__init__"],
    ["compat"],
    ["context_parallel", "debug"],
    [f"ops.{folder.name}" for folder in (PACKAGE / "ops").glob("[a-z]*/")],
    ["parts.mosaic", "parts.triton", "parts.xla", "parts.xla_states"],
    ["attention"],
    ["cache"],
    ["core"],
]
DEPTHS = {part: depth for depth, row in enumerate(LAYERS) for part in row}


def part_of(dotted):
    found = (part for part in DEPTHS if f"{dotted}.".startswith(f"pallas_attn.{part}."))
    return next(found, "__init__")


def imports_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def wrong_imports(module, source):
    own = part_of(module)
    used = {part_of(name) for name in imports_in(source) if name.split(".")[0] == "pallas_attn"}
    return sorted(part for part in used - {own} if DEPTHS[part] <= DEPTHS[own])


def test_imports_run_down_the_layers():
    unplaced = {module for module in SOURCES if part_of(module) == "__init__"}
    assert all(module.endswith(".__init__") for module in unplaced), "Add a new part to LAYERS."
    assert not {x: wrong for x, source in SOURCES.items() if (wrong := wrong_imports(x, source))}


@pytest.mark.parametrize(
    ("module", "source", "part"),
    [
        ("ops.prefill.api", "from pallas_attn.ops.decode import plan", "ops.decode"),
        ("cache.paged", "def f():\n  from pallas_attn import attention", "attention"),
        ("core.checks", "import pallas_attn as pa", "__init__"),
    ],
)
def test_an_import_that_runs_up_or_across_is_found(module, source, part):
    assert wrong_imports(f"pallas_attn.{module}", source) == [part]


@needs_mosaic
def test_every_submodule_can_be_reached_by_its_path():
    """A function with its module's name would hide that module."""
    pytest.importorskip("jax_triton", exc_type=ImportError)
    for path in SOURCES:
        name = path.removesuffix(".__init__")
        module = importlib.import_module(name)
        parent, _, child = name.rpartition(".")
        assert not parent or getattr(sys.modules[parent], child) is module


def test_no_two_classes_share_a_name():
    owners = collections.defaultdict(list)
    for module, source in SOURCES.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ClassDef):
                owners[node.name].append(module)
    assert "PagedKVCache" in owners
    assert not {name: modules for name, modules in owners.items() if len(modules) > 1}
