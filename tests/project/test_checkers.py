"""The checks that judge the library can themselves fail."""

import inspect
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import reference
from tests.sanitizer.findings import Finding, count_findings
from tests.support.machine import H100, INTERPRETED, lower_for_hopper, needs_mosaic
from tests.support.problems import BF16, make_problem


def test_oracle_agrees_with_jax():
    rng = np.random.default_rng(0)
    q, (k, v) = (
        rng.standard_normal((3, 6, 8), np.float32),
        rng.standard_normal((2, 9, 2, 8), np.float32),
    )
    pools = (reference.Pool(x.reshape(3, 3, 2, 8)[::-1]) for x in (k, v))
    out, _ = reference.paged_decode(q[None], *pools, np.array([[2, 1, 0]]), [9], window=4)
    visible = np.tri(3, 9, 6, bool) & ~np.tri(3, 9, 2, bool)
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        want = jax.nn.dot_product_attention(q, k, v, mask=visible[None])
    np.testing.assert_allclose(out[0], want, atol=1e-5)


@pytest.mark.parametrize("fault", ["one_percent", "nan", "dropped_key", "lse"])
def test_judge_rejects_a_small_fault_in_a_long_request(fault):
    problem = make_problem([3, 900], q=0.3)
    out, lse = (x.copy() for x in problem.check("xla"))
    if fault == "one_percent":
        out[1] = (out[1] * 1.01).astype(BF16)
    elif fault == "nan":
        out[1, 0, 0, 0] = np.nan
    elif fault == "dropped_key":
        out, _ = problem.replace(lens=np.int32([3, 899])).decode("xla")
    else:
        lse[1] += 1e-4
    with pytest.raises(AssertionError, match=r"error of (out|lse)\[1\]"):
        problem.assert_solved(out, lse)


@needs_mosaic
def test_lowering_check_sees_an_integer_lose_its_sign():
    from pallas_attn.parts.mosaic import launch, registers

    def body(_, out_gmem, __):
        index = registers.iota((128,), 0, registers.vector_layout(128))
        out_gmem[...] = jnp.maximum(jnp.where(index < 5, -1, index), 0)

    shape = jax.ShapeDtypeStruct((128,), jnp.int32)
    with pytest.raises(AssertionError, match="array first"):
        lower_for_hopper(lambda: launch.launch(body, (), outputs=shape, grid={"x": 1}, target=H100))


@pytest.mark.skipif(not INTERPRETED, reason="Races are detected by the interpreter")
def test_race_detector_sees_a_buffer_freed_too_early(races, monkeypatch):
    from pallas_attn.parts.mosaic.ring import Ring

    take, free = Ring.take, Ring.free
    monkeypatch.setattr(Ring, "take", lambda ring, step: (take(ring, step), free(ring, step))[0])
    monkeypatch.setattr(Ring, "free", lambda ring, step: None)
    problem = make_problem([512], heads=(13, 1), head_dim=128, page_size=64)
    if jax.__version_info__ < (0, 12):
        problem.decode("mosaic", num_splits=1)
        assert races()
    else:
        with pytest.raises(Exception, match="RACE DETECTED"):
            problem.decode("mosaic", num_splits=1)


@pytest.mark.skipif(not INTERPRETED, reason="It tests the interpreter")
def test_interpreted_block_ends_only_after_its_warpgroups():
    """With no wait, JAX 0.11.2 leaves about one warpgroup in ten running."""
    from jax._src.pallas.mosaic.interpret import thread_map

    from pallas_attn.parts.mosaic.interpret import interpreter_params

    interpreter_params()
    ended = []

    def end_slowly(index):
        time.sleep(0.005)
        ended.append(int(index))

    def warpgroup(index, _):
        io_callback(end_slowly, None, index)

    block = jax.jit(lambda token: thread_map.thread_map(warpgroup, 3, token))
    for _ in range(100):
        ended.clear()
        block(np.int32(0)).block_until_ready()
        assert sorted(ended) == [0, 1, 2]


def _hazard(write, read):
    return f"""\
========= Error: Potential RAW hazard detected at __shared__ 0x680 in block (0,0,0) :
=========     Write Thread (160,0,0) at paged_decode_mosaic_gpu_kernel+0x240 in {write}
=========     Read Thread (32,0,0) at paged_decode_mosaic_gpu_kernel+0x150 in {read}
=========     Current Value : 0
""".splitlines()


def test_sanitizers_log_is_folded_and_nothing_unknown_is_dropped():
    rest = """\
========= Invalid __global__ read of size 4 bytes
=========     at loop_fusion_3+0x80
=========     by thread (108,0,0) in block (0,0,0)
=========     and is 1 bytes after the nearest allocation at 0x7f469cbfde00 of size 36 bytes
========= Error: Device not supported
========= Target application returned an error
========= ERROR SUMMARY: 4 errors"""
    log = ["========= COMPUTE-SANITIZER", *_hazard("a.py:1", "b.py:2") * 2, *rest.splitlines()]
    assert count_findings(log) == {
        Finding("Error: Potential RAW hazard detected", ("a.py:1", "b.py:2")): 2,
        Finding("Invalid __global__ read of size 4 bytes", ("loop_fusion_3",)): 1,
        Finding("Error: Device not supported", ()): 1,
    }


@needs_mosaic
def test_sanitizer_excuses_the_producers_race_on_bad_page_and_not_a_consumers():
    from pallas_attn.parts.mosaic.pages import PageSource

    producer, consumer = (
        f"pages.py:{inspect.getsourcelines(method)[1] + 1}"
        for method in (PageSource._load_share, PageSource._missed_a_page)
    )
    findings = count_findings(_hazard(producer, producer) + _hazard(producer, consumer))
    assert [x.is_harmless for x in findings] == [True, False]
    assert not Finding("Invalid __shared__ write of size 4 bytes", (producer,)).is_harmless
