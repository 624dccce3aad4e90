"""The convolution and KDA under JAX's transformations, and their use of memory."""

import functools
import itertools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.conv.problems import Conv, make_conv
from tests.kda.cases import DRAFTS
from tests.kda.problems import make_decode, make_prompts
from tests.support import call_shapes
from tests.support.machine import KERNELS, ON_GPU, lower_for_hopper, needs_mosaic, on_gpu
from tests.support.problems import BF16, FP32, as_float, assert_same_bits

FORMS = ("conv", "decode", "prefill")
PACKED = {"lens": [70, 1, 9], "fresh": [0, 1, 0]}

# Each form, on each back end that is compiled here.
each_path = pytest.mark.parametrize(
    "path",
    [*itertools.product(FORMS, ["xla"]), *on_gpu(*itertools.product(FORMS, KERNELS))],
    ids=" in ".join,
)


def make(form, backend, heads=2, **keywords):
    """Returns a problem and its back end."""
    if form == "conv":
        return make_conv(**PACKED, channels=128 * heads, bias=True, pool_dtype=FP32), backend
    keywords |= {"heads": (heads, heads), "scale": np.array(0.3, FP32)}
    if form == "prefill":
        return make_prompts(**PACKED, **keywords), backend
    return make_decode(**DRAFTS, **keywords), backend


@each_path
def test_new_values_need_no_compile_and_no_transfer(path):
    chex.clear_trace_counter()
    problem, backend = make(*path)
    step = jax.jit(chex.assert_max_traces(problem.call(backend)[0], n=1))
    other = problem.replace(
        slots=np.where(problem.slots == problem.slots.flat[0], -1, problem.slots)
    )
    if problem.cu_lens is not None:
        other = other.replace(cu_lens=np.array([0, 5, 5, 40]))
    if not isinstance(problem, Conv):
        other = other.with_gate(scale=np.array(2, FP32))
    for now in (problem, other):
        _, before, arrays = now.call(backend)
        state, arrays = jax.device_put((before, arrays))
        with jax.transfer_guard_device_to_host("disallow"):
            results = jax.block_until_ready(step(state, arrays))
        now.assert_solved(*now.tidy(results), backend)
        assert_same_bits(state, before)  # It was not donated.


@each_path
def test_x64_changes_nothing(path):
    problem, backend = make(*path)
    step, state, arrays = problem.call(backend)
    want = step(state, arrays)
    name = "weight" if isinstance(problem, Conv) else "A_log"
    with jax.enable_x64():
        assert_same_bits(step(state, arrays | {name: as_float(arrays[name])}), want)


@pytest.mark.parametrize("form", FORMS)
def test_layer_picks_a_pool_and_a_bad_one_changes_none(form, backend):
    problem, _ = make(form, backend, heads=1, per_head=True)
    step, state, arrays = problem.call(backend)
    layered, step = np.stack([state + 1, state]), jax.jit(step)
    out, pools = step(layered, arrays | {"layer": np.int32(1)})
    problem.assert_solved(*problem.tidy((out, pools[1])), backend)
    assert_same_bits(pools[0], layered[0])
    for layer in (-1, 2):
        bad, pools = step(layered, arrays | {"layer": np.int32(layer)})
        np.testing.assert_array_equal(as_float(bad), np.where(as_float(out) == 0, 0, np.nan))
        assert_same_bits(pools, layered)


@each_path
@pytest.mark.parametrize("how", ["scan", "vmap", *on_gpu("unrolled", "while_loop", "layer=")])
def test_a_stack_of_layers_equals_each_alone(path, how):
    problem, backend = make(*path)
    step, state, arrays = problem.call(backend)
    name = "x" if isinstance(problem, Conv) else "b"
    states, gates = (
        np.stack([x + x.dtype.type(i) for i in range(8)]) for x in (state, arrays[name])
    )

    def layer(state, gate, **more):
        return step(state, arrays | {name: gate} | more)

    def indexed(i, carry):
        out, states = layer(carry[1], jnp.asarray(gates)[i], layer=i)
        return carry[0].at[i].set(out), states

    def layers(states, gates):
        outs = jnp.zeros_like(want[0])
        if how == "unrolled":
            return jax.tree.map(lambda *x: jnp.stack(x), *map(layer, states, gates))
        if how in ("while_loop", "layer="):
            stop = 8 if how == "layer=" else 8 + jnp.isinf(gates).sum()
            return lax.fori_loop(0, stop, indexed, (outs, states))
        if how == "scan":
            return lax.map(lambda x: layer(*x), (states, gates))
        return jax.vmap(layer)(states, gates)

    want = jax.tree.map(lambda *x: np.stack(x), *map(layer, states, gates))
    compiled = jax.jit(layers, donate_argnums=0)
    for _ in range(3):  # Later calls replay a command buffer.
        for got, x in zip(compiled(jnp.asarray(states), gates), want, strict=True):
            # XLA may fuse and round differently in a loop. The kernel may not.
            tolerance = 0 if backend in KERNELS else 4 * float(jnp.finfo(x.dtype).eps)
            atol = tolerance * np.nanmax(np.abs(as_float(x)))
            np.testing.assert_allclose(as_float(got), as_float(x), rtol=0, atol=atol)


def over_heads(problem, backend, devices):
    """The convolution's channels stand for heads."""
    if isinstance(problem, Conv):
        step, state, arrays = problem.call(backend)
        rows, pool, tokens, weights = jax.P(None, "tp"), jax.P(None, None, "tp"), "x", "weight bias"
    else:
        step, state, arrays = problem.call(backend, packed=False)
        rows, pool = jax.P(*[None] * (problem.b.ndim - 1), "tp"), jax.P(None, "tp")
        tokens, weights = "qkvab", "A_log dt_bias"
    specs = dict.fromkeys(arrays, jax.P()) | dict.fromkeys(tokens, rows)
    specs |= dict.fromkeys(weights.split(), jax.P("tp"))
    mesh = jax.sharding.Mesh(devices, ("tp",))
    sharded = jax.shard_map(step, mesh=mesh, in_specs=(pool, specs), out_specs=(rows, pool))
    return sharded, state, arrays


@each_path
def test_shard_map_over_heads(path):
    problem, backend = make(*path)
    step, *args = over_heads(problem, backend, jax.devices()[:2])
    compiled = jax.jit(step).lower(*args).compile()
    assert not re.search("all-gather|all-reduce|collective-permute", compiled.as_text())
    problem.assert_solved(*problem.tidy(compiled(*args)), backend)


@needs_mosaic
@pytest.mark.parametrize(("form", "kernels"), list(zip(FORMS, (1, 1, 3), strict=True)))
def test_sharded_layers_share_one_lowering_in_place_under_x64(form, kernels):
    step, *args = over_heads(*make(form, "mosaic", per_head=True), jax.devices("cpu")[:2])
    with jax.enable_x64():
        text = lower_for_hopper(lambda state, x: step(step(state, x)[1], x), *args)
    assert text.count("@mosaic_gpu") == kernels
    assert "output_operand_alias" in text


@each_path
@pytest.mark.parametrize("dtype", [FP32, *on_gpu(BF16)])  # A CPU widens bf16 to scatter into it.
@pytest.mark.parametrize("layout", ["vk", *on_gpu("kv")])
def test_donated_pool_is_never_copied_under_scan(path, dtype, layout):
    problem, backend = make(*path, dims=(64, 128), layout=layout)
    step, state, arrays = problem.call(backend)
    pool = jax.ShapeDtypeStruct((3, 2**26 // state[0].size, *state.shape[1:]), dtype)

    def layers(pool, arrays):
        return lax.scan(lambda x, i: step(x, arrays | {"layer": i})[::-1], pool, jnp.arange(3))

    memory = jax.jit(layers, donate_argnums=0).lower(pool, arrays).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.size * pool.dtype.itemsize
    assert memory.temp_size_in_bytes < 16 * 2**20  # One layer has about 128 MiB, or more.


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["vk", "kv"])
@pytest.mark.parametrize("tokens", [1, 50, 200])
def test_prefill_of_a_single_request_copies_no_pool(backend, layout, tokens):
    step, args = call_shapes.kda_prefill(1, tokens, (8, 8), (128, 128), layout)
    lowered = jax.jit(functools.partial(step, backend=backend), donate_argnums=0).lower(*args)
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 8


@pytest.mark.parametrize("shape", [(1, 8192), *on_gpu((2048, 8192), (16, 32768))], ids=str)
def test_prefill_in_xla_takes_under_2_gib(shape):
    step, args = call_shapes.kda_prefill(*shape, (32, 32), (128, 128))
    lowered = jax.jit(functools.partial(step, backend="xla"), donate_argnums=0).lower(*args)
    untuned = {"xla_gpu_autotune_level": 0} if ON_GPU else None
    used = lowered.compile(untuned).memory_analysis().temp_size_in_bytes
    print(f"{shape[1]} tokens in {shape[0]} requests take {used / 2**20:.0f} MiB")
    assert used < 2 * 2**30
