"""What only a GPU can show of KDA: huge pools, launches, repeatability and time."""

import functools
import time
import timeit

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench import checking, groups, kda
from tests.kda.cases import DRAFTS
from tests.kda.problems import make_decode, make_prompts
from tests.support import gpu_clock
from tests.support.machine import KERNELS
from tests.support.problems import BF16, FP32, assert_same_bits
from tests.support.states import assert_far_slots_serve, assert_repeats_agree

pytestmark = pytest.mark.gpu

layouts = pytest.mark.parametrize("layout", ["vk", "kv"])


def crowd(size, tokens=1, **keywords):
    slots = np.random.default_rng(0).permutation(size * tokens).reshape(size, tokens)
    keywords = {"heads": (4, 8), "dims": (128, 128)} | keywords
    return make_decode(slots if tokens > 1 else slots[:, 0], num_slots=slots.size, **keywords)


@layouts
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize(
    "case",
    [
        {"slots": [3, -1], "extra_columns": 3, "state_dtype": BF16, "parameter_dtype": BF16},
        DRAFTS | {"per_head": True, "lower_bound": -5.0, "scale": np.array(2, FP32)},
    ],
    ids=["one token", "drafts"],
)
def test_one_launch_and_no_temporary(kernel, case, packed, layout):
    call = make_decode(**case, layout=layout).call(kernel, packed=packed)
    assert gpu_clock.only_launch(*call).startswith("kda_decode")


def test_clock_sees_the_copy_of_a_pool_that_is_not_donated(kernel):
    step, *args = crowd(8).call(kernel)
    run = functools.partial(jax.jit(step), *jax.device_put(args))
    jax.block_until_ready(run())
    copy, launch = gpu_clock.events(run)
    assert copy.name == "MemcpyD2D"
    assert launch.name.startswith("kda_decode")


@layouts
@pytest.mark.parametrize("tokens", [1, 4])
def test_1000_repeats_give_equal_bits(kernel, layout, tokens):
    problem = crowd(70, tokens, layout=layout)
    problem.check(kernel)
    assert_repeats_agree(problem, kernel)


@pytest.mark.parametrize("per_head", [False, True])
def test_1000_repeats_of_prefill_give_equal_bits(kernel, per_head):
    lens = [700, 1, 65, 0, 3] * 8
    problem = make_prompts(lens, heads=(4, 8), dims=(128, 128), per_head=per_head)
    problem.check(kernel)
    assert_repeats_agree(problem, kernel)


@layouts
@pytest.mark.parametrize(
    "options", [{}, {"dims": (256, 64), "per_head": True}, {"dims": (64, 256)}], ids=str
)
def test_bits_depend_on_neither_the_batch_nor_the_tokens_per_call(kernel, layout, options):
    """The batches take each size of tile, and grids of changing size in one process."""
    problem = crowd(40, 3, layout=layout, dtype=FP32, **options)
    out, pool = problem.run(kernel)
    for size in (2, 12, 3, 40):
        part = problem.take(slice(size), slots=problem.slots[:size, 0])
        for t in range(3):
            now, state = part.take(slice(None), slice(t, t + 1)).run(kernel)
            want = out[:size, t], pool[problem.slots[:size, t]]
            assert_same_bits((now[:, 0], state[part.slots]), want)
            part = part.replace(pool=state)


@pytest.mark.alone
@pytest.mark.parametrize(
    ("backend", "layout", "dtype"),
    [
        *((name, *kind) for name in KERNELS for kind in (("vk", FP32), ("kv", BF16))),
        ("xla", "vk", BF16),
        ("xla", "kv", BF16),
    ],
)
@pytest.mark.parametrize("form", ["decode", "prefill"])
def test_slot_past_element_2_to_the_31(form, backend, layout, dtype):
    keywords = {"dims": (128, 128), "layout": layout, "state_dtype": dtype}
    make = make_prompts if form == "prefill" else make_decode
    assert_far_slots_serve(make([7, 1], **keywords), backend)


def test_70000_requests(kernel):
    few = make_decode([0, 1, -1, 3, 4], heads=(1, 1), num_slots=5)
    out, pool = few.check(kernel)
    slots = np.where(np.tile(few.slots, 14000) < 0, -1, np.arange(70000))
    many = few.take(np.arange(70000) % 5, slots=slots, pool=np.tile(few.pool, (14000, 1, 1, 1)))
    assert_same_bits(many.run(kernel), tuple(np.tile(x, (14000, 1, 1, 1)) for x in (out, pool)))


def test_prefill_of_8192_tokens_tracks_float64():
    problem = make_prompts([8192, 100], heads=(1, 2), dims=(128, 128), dtype=FP32)
    problem.gate.dt_bias[0] = -12  # One head forgets almost nothing.
    problem.check("xla")


@pytest.mark.alone
@pytest.mark.parametrize("size", [1, 8, 64])
def test_pool_64_times_larger_takes_the_same_time(kernel, size):
    """The requests and their slots are the same."""
    step, state, arrays = crowd(size, heads=(8, 16)).call(kernel)
    arrays = jax.device_put(arrays)

    def microseconds(times):
        return gpu_clock.microseconds_in_place(step, jnp.tile(state, (times, 1, 1, 1)), arrays)

    small, large = microseconds(1), microseconds(64)
    print(f"{size} requests took {small} us, and {large} us in a pool 64 times larger")
    assert large < small + 0.5


@pytest.mark.alone
def test_prefill_is_10_times_faster_than_a_scan():
    case = groups.LONG_KDA_PROMPT
    inputs = case.inputs()
    want = jax.jit(case.reference)(inputs)
    scan = case.in_place(functools.partial(kda.packed, backend="xla"))
    contenders = {"ours": case.contenders()["ours"], "token scan": scan}

    def microseconds(name):
        contender = contenders[name]
        run = functools.partial(jax.jit(contender.run), *contender.prepare(inputs))
        assert checking.fault([contender.unpack(run())], want) is None
        on_gpu = gpu_clock.microseconds(run, repeats=1)
        seconds = timeit.repeat(lambda: jax.block_until_ready(run()), number=1)
        print(f"{name} took {on_gpu} us on the GPU, and {1e6 * min(seconds):.0f} by the wall clock")
        return on_gpu  # The wall clock depends on the host.

    assert microseconds("token scan") > 10 * microseconds("ours")


@pytest.mark.alone
def test_requests_of_one_token_cost_what_decode_does():
    case = groups.MIXED_KDA_BATCH
    inputs = case.inputs()

    def microseconds(contender):
        state, batch = contender.prepare(inputs)
        return gpu_clock.microseconds_in_place(contender.run, jnp.copy(state), batch)

    together, apart = map(microseconds, case.contenders().values())
    print(f"{case.work} took {together} us in one call, and {apart} in two")
    assert together < 1.1 * apart


@pytest.mark.alone
def test_32_layers_compile_in_under_10_seconds(kernel):
    step, *args = crowd(8).call(kernel)

    def layers(state, arrays):
        return functools.reduce(lambda x, _: step(x[1], arrays), range(32), (None, state))

    start = time.perf_counter()
    jax.jit(layers).lower(*args).compile()
    print(f"32 layers of KDA decode compiled in {(seconds := time.perf_counter() - start):.1f} s")
    assert seconds < 10
