"""Which back end takes a call, and what a user hears when none of the kernels does."""

import dataclasses
import functools
import os
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import backends, needs
from pallas_attn.core.backends import Target
from scripts import support_table
from tests.library.calls import Q, decode, packed, paged, sparse
from tests.support import call_shapes
from tests.support.machine import H100, ON_GPU, needs_mosaic
from tests.support.problems import BF16, FP8, FP16, FP32, make_problem

L4, MI355X, T4 = Target("L4", "8.9", 58), Target("MI355X", "gfx950", 256), Target("T4", "7.5", 40)


def install(monkeypatch, jax_triton, triton):
    """Makes these the installed versions."""
    bridge = types.SimpleNamespace(
        __version__=jax_triton, __version_info__=tuple(map(int, jax_triton.split(".")))
    )
    monkeypatch.setitem(sys.modules, "jax_triton", bridge)
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__=triton))
    monkeypatch.setattr(needs, "missing", lambda part: None)


def default(target, function, args):
    with backends.tracing_for(target):
        return backends.choose("", None, target, support_table.unsupported(function, *args))


@needs_mosaic
@pytest.mark.usefixtures("without_triton")
def test_the_default_is_the_fastest_kernel_that_is_installed(monkeypatch):
    paged, odd = (call_shapes.decode(2, 1, (8, 2), size, 16, BF16, FP8) for size in (64, 80))
    selected = call_shapes.sparse(2, (8, 2), 64, 1, BF16, BF16)
    assert [default(H100, *call) for call in (paged, selected)] == ["mosaic", "mosaic"]
    install(monkeypatch, "0.4.1", "3.9.0")
    assert [default(H100, *x) for x in (paged, odd, selected)] == ["mosaic", "triton", "mosaic"]
    assert [default(target, *paged) for target in (L4, MI355X)] == ["triton", "triton"]


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(
    ("target", "q", "reason"),
    [(L4, Q, "Hopper GPU .* L4|needs JAX 0.11.0"), (H100, Q.astype(FP16), "cache in q's dtype")],
)
def test_fallback_on_a_gpu_warns_once_and_a_forced_kernel_raises(target, q, reason):
    extra = r"pallas_attn\[triton\]"
    with backends.tracing_for(target):
        with pytest.warns(pa.FallbackWarning, match=f"({reason}).*({extra})") as caught:
            _ = decode(q), decode(q), decode(q, backend="xla")
        assert [warning.filename for warning in caught] == [sys.modules[decode.__module__].__file__]
        with pytest.raises(NotImplementedError, match=reason):
            decode(q, backend="mosaic")
        with pytest.raises(NotImplementedError, match=extra):
            decode(q, backend="triton")


@pytest.mark.usefixtures("without_triton")
def test_each_fallback_warning_points_at_the_caller():
    with backends.tracing_for(H100), pytest.warns(pa.FallbackWarning, match="float32") as caught:
        jax.eval_shape(lambda: [call(Q.astype(FP32)) for call in (packed, paged, sparse)])
    assert [warning.filename for warning in caught] == [sys.modules[paged.__module__].__file__] * 3


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(
    ("target", "versions", "reason"),
    [
        (T4, ("0.4.1", "3.9.0"), "Ampere GPU or newer, and this is T4"),
        (Target("RX 7900", "gfx1100", 48), ("0.4.1", "3.9.0"), r"64 lanes, .* \(gfx1100\)"),
        (Target("RX 9070", "gfx1201", 32), ("0.4.1", "3.9.0"), "needs a CDNA GPU"),
        (L4, ("0.4.1", "3.6.0"), "this is jax-triton 0.4.1 with Triton 3.6.0"),
        (L4, ("0.3.1", "3.9.0"), "this is jax-triton 0.3.1 with Triton 3.9.0"),
        (Target("cpu", None, 4), ("0.4.1", "3.9.0"), "it needs a GPU"),
    ],
)
def test_triton_declines_a_machine_by_name(target, versions, reason, monkeypatch):
    install(monkeypatch, *versions)
    with backends.tracing_for(target), pytest.raises(NotImplementedError, match=reason):
        decode(backend="triton")


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (call_shapes.decode(1, 1, (1, 1), 512, 16, FP32, FP32), "at most 256 .* float32, not 512"),
        (call_shapes.prefill(8, (1, 1), 576), "at most 512 .* bfloat16, not 576"),
        (call_shapes.kda(1, 1, (2048, 64), "vk", FP32), "at most 1024, not 2048 and 64"),
    ],
)
def test_triton_declines_a_shape_by_name(call, reason):
    with pytest.raises(NotImplementedError, match=reason):
        jax.eval_shape(functools.partial(call[0], backend="triton"), *call[1])


def test_mosaic_declines_an_interpreter_that_cannot_run_it():
    old = dataclasses.replace(H100, compute_capability=None, can_interpret=False)
    with backends.tracing_for(old), pytest.raises(NotImplementedError, match="needs JAX"):
        decode(backend="mosaic")


@pytest.mark.parametrize("keys", [BF16, FP16, FP8])
@pytest.mark.parametrize("backend", [None, "triton"])
def test_float32_queries_warn_once_of_leaving_the_tensor_cores(keys, backend, monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    if backends.unavailable("triton", L4):
        pytest.skip("It needs Triton")
    calls = [
        call_shapes.decode(2, 1, (8, 2), 64, 16, FP32, keys, backend=backend),
        call_shapes.paged_prefill((8, 2), 64, 16, FP32, keys, backend=backend),
        call_shapes.sparse(2, (8, 2), 64, 16, FP32, keys, backend=backend),
    ]
    advice = rf"not on the tensor cores.* q.astype\(jnp.{'float16' if keys == FP16 else 'bfloat16'}"
    for function, args in calls:
        backends._warned.clear()
        with backends.tracing_for(L4), pytest.warns(UserWarning, match=advice) as caught:
            jax.eval_shape(lambda *x, f=function: [f(*x), f(*x)], *args)
        assert [(x.category, x.filename) for x in caught] == [(UserWarning, __file__)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("q", "keys", "backend"), [(FP32, FP32, None), (BF16, FP8, None), (FP32, BF16, "xla")]
)
def test_no_other_call_warns_of_its_dtypes(q, keys, backend, monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    if backends.unavailable("triton", L4):
        pytest.skip("It needs Triton")
    function, args = call_shapes.decode(2, 1, (8, 2), 64, 16, q, keys, backend=backend)
    with backends.tracing_for(L4):
        assert jax.eval_shape(function, *args).dtype == q


@pytest.mark.skipif(ON_GPU or not Target.can_interpret, reason="It needs the stock interpreter")
def test_interpreted_mosaic_finishes_with_fewer_threads_than_warpgroups():
    """A user's process has none of the suite's extra devices. This kernel has three warpgroups."""
    code = (
        "from tests.support.problems import make_problem;"
        "lens = [130, 1, 0, 257, 300, 5, 128, 77, 200];"
        "make_problem(lens, head_dim=256, page_size=128, scales='token').check('mosaic')"
    )
    one_thread = os.environ | {"PJRT_NPROC": "1", "JAX_NUM_CPU_DEVICES": "1"}
    root = support_table.PAGE.parents[1]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=one_thread, check=True, timeout=200)


def test_importing_the_package_loads_no_triton():
    code = "import sys, pallas_attn; assert not {'triton', 'jax_triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=support_table.PAGE.parents[1], check=True)


def test_a_triton_kernel_names_the_same_file_in_every_process(triton):
    """The name is in the compiled code, and so in the key of JAX's compilation cache."""
    code = (
        "import jax; from pallas_attn.parts.triton import launch, arithmetic;"
        "tree = jax.tree.structure(0);"
        "kernel = launch._entry(arithmetic.clip, 0, tree, tree, 'in0', 'out0');"
        "print(kernel.fn.__code__.co_filename)"
    )
    run = functools.partial(subprocess.check_output, cwd=support_table.PAGE.parents[1], text=True)
    first, second = (
        run([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": x}) for x in "12"
    )
    assert first.startswith("<clip ")
    assert first == second


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("folder", [None, "mine"])
def test_looking_for_triton_leaves_its_cache_folder_alone(folder, tmp_path, monkeypatch):
    (tmp_path / "jax_triton.py").write_text(
        "import os; os.environ['TRITON_CACHE_DIR'] = ''; raise ImportError('reached')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "jax_triton")
    monkeypatch.setattr(os, "environ", {"TRITON_CACHE_DIR": folder} if folder else {})
    assert "reached" in backends.unavailable("triton", L4)
    assert os.environ.get("TRITON_CACHE_DIR") == folder


@pytest.mark.parametrize("converts", [True, False], ids=["in hardware", "by bits"])
def test_triton_widens_every_fp8_number_exactly(triton, converts, monkeypatch):
    """Each of the 256 values is the only key's, so the output is that value, or NaN."""
    if converts and ON_GPU and not backends.current_target().converts_fp8:
        pytest.skip("This card has no FP8 conversion")
    monkeypatch.setattr(Target, "converts_fp8", converts)
    jax.clear_caches()  # The property is no part of a jit's key.
    values = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32)
    problem = make_problem([1], head_dim=256, scales="none", dtype=FP16, v=lambda *_: values)
    out, _ = problem.decode(triton)
    jax.clear_caches()
    np.testing.assert_array_equal(np.float32(out[0, 0, 0]), values)


_NUMBERING_ROWS = {
    "append": call_shapes.append(8, 576, call_shapes.DS_MLA, "latent"),
    "select": call_shapes.select(2, 4, 64, BF16, BF16),
    "sparse": call_shapes.sparse(2, (8, 1), (576, 512), 16, BF16, BF16, layout="latent"),
}


@needs_mosaic
@pytest.mark.parametrize("name", _NUMBERING_ROWS)
def test_mosaic_declines_a_pool_whose_rows_it_cannot_number(name):
    function, args = _NUMBERING_ROWS[name]

    def config_for(num_pages):
        def resized(cache):
            rows = call_shapes.spec((num_pages, 2**16, cache.rows.shape[-1]), cache.rows.dtype)
            return dataclasses.replace(cache, rows=rows)

        with backends.tracing_for(H100):
            large = [resized(x) if isinstance(x, pa.LatentCache) else x for x in args]
            return call_shapes.config_of("mosaic", function, large)

    assert config_for(2**15 - 1)
    with pytest.raises(NotImplementedError, match=f"under 2.31 rows, not {2**31}"):
        config_for(2**15)
