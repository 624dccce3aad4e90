"""Heads, requests or one context over several devices."""

import math
import os
import re
import socket
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import pallas_attn as pa
from scripts.make_venv import ROOT
from tests.support import sharded
from tests.support.machine import KERNELS, lower_for_hopper, needs_mosaic, on_gpu
from tests.support.problems import FP32, INT32_MAX, make_problem, of_logits

CPUS = jax.devices("cpu")
SINKS = np.linspace(-2, 6, 8, dtype=np.float32)
COLLECTIVE = r"(?:all.gather|all.reduce|all.to.all|collective.permute|reduce.scatter)"


@pytest.fixture(params=["CPUs", *on_gpu(*KERNELS)])
def where(request):
    """Devices and a back end: XLA on four CPU devices, or a kernel on the GPUs that there are."""
    if request.param == "CPUs":
        return CPUS, "xla"
    return jax.devices()[: math.gcd(jax.device_count(), 4)], request.param


def run(step, args):
    """Returns the output, and the elements in each array that devices exchange."""
    compiled = jax.jit(step).lower(*args).compile()
    types = "".join(re.findall(rf"= (.*) {COLLECTIVE}(?:-start)?\(", compiled.as_text()))
    sizes = [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", types)]
    return np.asarray(compiled(*args)[1]), sizes


@pytest.mark.parametrize("shard", [sharded.over_heads, sharded.over_requests])
def test_heads_or_requests_exchange_nothing(shard, where):
    (devices, backend), problem = where, make_problem([600, 20, 1, 77], heads=(8, 4))
    out, exchanged = run(*shard(problem, sharded.mesh_of(devices, x=len(devices)), backend))
    assert not exchanged
    problem.assert_solved(out[:, None], None)


def test_context_exchanges_only_results(where):
    (devices, backend), problem = where, make_problem([600, 50], heads=(8, 2), q_len=4, window=100)
    mesh = sharded.mesh_of(devices, x=len(devices))
    out, exchanged = run(*sharded.over_context(problem, mesh, backend, SINKS))
    assert len(devices) == 1 or max(exchanged) == out.size
    problem.assert_solved(out, None, sinks=SINKS)


@pytest.mark.parametrize("axes", [("x", "heads"), ("x", "y")])
def test_context_on_a_mesh_of_two_axes_under_x64(axes):
    problem = make_problem([300, 18], heads=(8, 2), q_len=3)
    mesh = sharded.mesh_of(CPUS, **dict.fromkeys(axes, 2))
    with jax.enable_x64():
        out, _ = run(*sharded.over_context(problem, mesh, "xla", SINKS))
    problem.assert_solved(out, None, sinks=SINKS)


@needs_mosaic
@pytest.mark.parametrize("shard", [sharded.over_heads, sharded.over_requests, sharded.over_context])
def test_sharded_kernels_lower_in_place_under_x64(shard):
    context = shard is sharded.over_context
    problem = make_problem([2000, 20], heads=(8, 2), q_len=3 if context else 1)
    step, args = shard(problem, sharded.mesh_of(CPUS, x=2), "mosaic")
    with jax.enable_x64():
        text = lower_for_hopper(step, *args)
    assert text.count("@mosaic_gpu") == 3 + context  # The append, attention, a merge, the edges.
    assert "output_operand_alias" in text
    assert set(re.findall(COLLECTIVE, text)) == ({"all_reduce"} if context else set())


def _dense(q, k, v):
    """It has every array that goes with the batch or with the heads."""
    stops = jax.lax.broadcasted_iota(np.int32, q.shape[:2], 1) + 3
    extras = {"kv_lens": np.int32([9, 5, 0, 7]), "sinks": SINKS, "scale": np.array(0.3)}
    return pa.prefill(q, k, v, key_ranges=(stops - 5, stops), **extras, return_lse=True)


def _flax(q, k, v):
    mask = np.random.default_rng(0).random((4, 8, 9, 9)) < 0.7
    return (pa.compat.flax_attention(q, k, v, mask=mask),)


@pytest.mark.parametrize(
    ("attend", "kind", "shape", "spec", "kv_heads"),
    [
        (_dense, "Auto", (2, 2), jax.P("x", None, "y"), 4),
        (_dense, "Explicit", (2, 2), jax.P("y", None, "x"), 8),
        (_dense, "Auto", (4, 1), jax.P(None, None, "x"), 2),
        (_flax, "Auto", (2, 2), jax.P("x", None, "y"), 1),
        (_flax, "Explicit", (2, 2), jax.P(("x", "y")), 2),
    ],
)
def test_a_dense_batch_and_its_heads_stay_sharded(attend, kind, shape, spec, kv_heads):
    """Where there are fewer KV heads than shards, every device starts with them all."""
    mesh = jax.make_mesh(shape, ("x", "y"), (jax.sharding.AxisType[kind],) * 2, devices=CPUS)
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((4, 9, heads, 8), FP32) for heads in (8, kv_heads, kv_heads)]
    kv_spec = spec if kv_heads > 2 else jax.P(spec[0])
    args = jax.device_put(arrays, [jax.NamedSharding(mesh, x) for x in (spec, kv_spec, kv_spec)])
    with jax.default_device(CPUS[0]):
        compiled = jax.jit(attend).lower(*args).compile()
        wanted = jax.jit(attend)(*arrays)
    assert not re.findall(rf" {COLLECTIVE}(?:-start)?\(", compiled.as_text())
    for got, want in zip(compiled(*args), wanted, strict=True):
        assert got.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), got.ndim)
        np.testing.assert_allclose(got, want, atol=2e-6)


def test_dense_prefill_is_sharded_by_jit_s_arguments_and_exports_for_an_abstract_mesh():
    mesh = sharded.mesh_of(CPUS, x=4)
    q = jax.ShapeDtypeStruct((4, 9, 2, 8), FP32)

    def jitted(mesh):
        by_batch = jax.NamedSharding(mesh, jax.P("x"))
        return jax.jit(lambda q: pa.prefill(q, q, q, backend="xla"), in_shardings=by_batch)

    assert "all-gather" not in jitted(mesh).lower(q).compile().as_text()
    assert jax.export.export(jitted(mesh.abstract_mesh), platforms=["cpu"])(q).nr_devices == 4


def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    # gRPC would send even loopback traffic to a proxy.
    environment = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    how = {"cwd": ROOT, "env": environment | {"JAX_PLATFORMS": "cpu"}, "text": True}
    command = [sys.executable, "-m", "tests.support.two_processes", address]
    processes = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **how)
        for rank in "01"
    ]
    try:
        for process in processes:
            output, _ = process.communicate(timeout=120)
            assert (process.returncode, output.count("is right")) == (0, 3), output
    finally:
        for process in processes:
            process.kill()


def test_shard_map_notices_a_wrong_out_specs():
    q, cache, table, lens = make_problem([40, 20]).args
    decode = jax.shard_map(
        lambda q: pa.paged_decode(q, cache, table, lens),
        mesh=sharded.mesh_of(CPUS, x=2),
        in_specs=jax.P(None, None, "x"),
        out_specs=jax.P(),
    )
    with pytest.raises(ValueError, match="out_specs"):
        jax.eval_shape(decode, q)


def test_sharded_cache_outside_shard_map_warns():
    q, cache, table, lens = jax.device_get(make_problem([40, 20], heads=(8, 2)).args)
    heads = jax.P(None, None, "x")

    def decode(q, cache):
        return pa.paged_decode(q, cache, table, lens, backend="xla")

    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=CPUS[:2])), warnings.catch_warnings():
        warnings.simplefilter("error")
        jax.eval_shape(decode, *jax.device_put((q, cache), jax.P()))
        inside = jax.shard_map(decode, in_specs=heads, out_specs=heads)
        jax.eval_shape(inside, *jax.device_put((q, cache), heads))
        with pytest.warns(UserWarning, match=r"gather its bfloat16\[8,16,2@x,64\]"):
            jax.eval_shape(decode, q, jax.device_put(cache, heads))


@pytest.mark.parametrize("name", ["q", "kv_lens", "sinks"])
def test_context_refuses_what_differs_among_shards(name):
    q, cache, table, lens = make_problem([40, 20], heads=(8, 2)).args
    arrays = {"q": q, "kv_lens": lens, "sinks": SINKS}

    def decode(own):
        given = arrays | {name: own[0]}
        return pa.context_parallel_decode(cache=cache, page_table=table, axis_name="x", **given)

    specs = {"in_specs": jax.P("x"), "out_specs": jax.P()}
    decode = jax.shard_map(decode, mesh=sharded.mesh_of(CPUS, x=2), **specs)
    with pytest.raises(ValueError, match=f"{name} must be the same on every shard"):
        jax.eval_shape(decode, np.stack([arrays[name]] * 2))


def decode_in_shards(problem, backend, shards, **options):
    """vmap stands in for the devices, so that the kernels run on any number of shards."""

    def decode(cache, table, q, lens):
        keywords = {"window": problem.window, "return_lse": True, "backend": backend, **options}
        return pa.context_parallel_decode(q, cache, table, lens, axis_name="x", **keywords)

    decode = jax.jit(jax.vmap(decode, (0, 0, None, None), None, axis_name="x"))
    parts = sharded.deal_out(problem, shards, options.get("stripe_pages", 1))
    return jax.device_get(decode(*parts, problem.q, problem.lens))


# Pages of 16 in turns of 48 tokens, with every length in the first two turns and then some.
EVERY_LENGTH = [*range(100), 143, 144, 145, 400]
LATENT = {"layout": "latent", "heads": (8, 1), "head_dim": 576, "value_dim": 512}
CONTEXTS = {
    "one token": ({}, {}),
    "tokens, window": ({"q_len": 4, "window": 37}, {"sinks": SINKS}),
    "window under the tokens": ({"q_len": 6, "window": 2}, {}),
    "contiguous": ({"q_len": 3, "window": 150}, {"stripe_pages": 9, "sinks": SINKS}),
    "FP8, stripes": ({"q_len": 2, "scales": "token", "layout": "HND"}, {"stripe_pages": 2}),
    "latent": ({"q_len": 3, "window": 100, **LATENT}, {"scale": 0.05, "sinks": SINKS}),
    "FP8 latent": ({"scales": "token", **LATENT}, {"scale": 0.05}),
    "tokens": ({"q_len": 5}, {"sinks": SINKS}),
    "window": ({"window": 20}, {"soft_cap": 5.0, "scale": 0.2}),
    "more tokens than a page": ({"q_len": 20, "window": 50}, {}),
}


@pytest.mark.parametrize("backend", ["xla", *on_gpu(*KERNELS)])
@pytest.mark.parametrize("name", [*list(CONTEXTS)[:6], *on_gpu(*list(CONTEXTS)[6:])])
def test_context_matches_oracle(name, backend):
    shape, options = CONTEXTS[name]
    problem = make_problem(EVERY_LENGTH, **{"heads": (8, 2)} | shape)
    problem.assert_solved(*decode_in_shards(problem, backend, 3, **options), **of_logits(options))


def test_context_counts_each_visible_key_once():
    """With q = 0 the LSE is the log of the count. In stripes, a shard has the longest edges."""
    problem = make_problem(range(40), q=0.0, q_len=4, window=7, page_size=2, dtype=FP32)
    _, lse = decode_in_shards(problem, "xla", 3, stripe_pages=3)
    want = np.clip(problem.lens[:, None] - np.arange(4)[::-1], 0, 7)
    np.testing.assert_allclose(np.exp(lse[..., 0]), want, atol=1e-5)


@pytest.mark.parametrize("backend", ["xla", *on_gpu(*KERNELS)])
def test_context_gives_nan_to_the_request_at_fault(backend):
    problem = make_problem([65, 65, 65, 65, 65, 65, 0], q_len=2, window=40)
    table, lens = problem.table.copy(), problem.lens.copy()
    table[0, 1], table[1, 2], table[2, 4] = -1, 999, -1  # The first edge, middle and last edge.
    lens[3], lens[4], lens[6] = 129, INT32_MAX, -INT32_MAX
    out, lse = decode_in_shards(problem.replace(table=table, lens=lens), backend, 2)
    assert np.isnan(out[:5].astype(FP32)).all()
    assert np.isnan(lse[:5]).all()
    problem.only(5, 6).assert_solved(out[5:], lse[5:])


@pytest.mark.parametrize("stripe_pages", [1, 2])
def test_each_token_has_a_slot_on_one_shard(stripe_pages):
    table, positions = np.arange(12)[None] + 20, np.arange(-2, 50)

    def find(own):
        options = {"page_size": 4, "axis_name": "x", "stripe_pages": stripe_pages}
        return pa.context_parallel_slots(own, 0 * positions, positions, **options)

    tables = table.reshape(-1, 3, stripe_pages).swapaxes(0, 1).reshape(3, 1, 4)
    slots = np.sort(jax.vmap(find, axis_name="x")(tables), axis=0)
    assert (slots[:2] == -1).all()
    assert slots[2].tolist() == [-1, -1, *range(80, 128), -1, -1]
