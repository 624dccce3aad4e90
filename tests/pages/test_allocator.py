"""`PageAllocator` against a plain Python one."""

import collections
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from reference.allocator import Allocator
from tests.support.problems import INT32_MAX, assert_same_bits


def assert_agree(pages, model):
    assert pages.table.tolist() == model.table
    assert pages.num_free == len(model.free)


def copied(src, dst):
    assert ((src < 0) == (dst < 0)).all()
    return [pair for pair in zip(src.tolist(), dst.tolist(), strict=True) if pair[0] >= 0]


@pytest.mark.parametrize(
    ("sizes", "steps"), [((14, 4, 6, 5), 600), ((9, 1, 3, 12), 300), ((200, 3, 131, 4), 40)]
)
def test_random_sequences_match_the_model(sizes, steps):
    """The model has no counts, so it can neither lose a page nor give one out twice."""
    num_pages, page_size, size, width = sizes
    rng = np.random.default_rng(size)
    pages = pa.PageAllocator.empty(*sizes)
    model = Allocator(num_pages, page_size, width, [[] for _ in range(size)])
    seen = collections.Counter()
    for _ in range(steps):
        lens = rng.integers(-1, width * page_size + 3, size)
        lens[rng.random(size) < 0.02] = INT32_MAX
        chosen = rng.random(size) < 0.3
        match action := rng.choice(["reserve", "fork", "fork", "release", "slide"]):
            case "reserve":
                pages, ok = pages.reserve(lens * chosen)
                served = model.reserve((lens * chosen).tolist())
            case "fork":
                parents = np.where(chosen, rng.integers(0, size + 1, size), -1)
                pages, src, dst, ok = pages.fork(parents, lens // 2)
                moves, served = model.fork(parents.tolist(), (lens // 2).tolist())
                assert copied(src, dst) == moves
                seen["copy"] += len(moves) or page_size == 1
            case _:
                before = lens // 2 if action == "slide" else None
                pages = pages.release(chosen, before=before)
                model.release(chosen, before)
                ok, served = np.zeros(0), []
        assert ok.tolist() == served
        assert_agree(pages, model)
        held = [page for row in model.rows for page in row if page >= 0]
        seen.update({action: not all(served), "shared": len(held) > len(set(held))})
    assert all(seen[event] for event in ("reserve", "fork", "copy", "shared")), seen
    assert pages.release(np.ones(size, bool)).num_free == num_pages


def test_a_row_that_does_not_fit_changes_nothing_and_blocks_no_other():
    pages, _ = pa.PageAllocator.empty(6, 16, 4, 4).reserve([17, 0, 0, 0])
    same, ok = pages.reserve([65, 0, INT32_MAX, -5])
    assert ok.tolist() == [False, True, False, True]
    assert_same_bits(same, pages)
    pages, ok = pages.reserve([17, 48, 32, 16])
    assert ok.tolist() == [True, True, False, True]
    same, src, dst, ok = pages.fork([1, -1, 0, 2], [40, 0, 17, 1])
    assert (ok.tolist(), copied(src, dst)) == ([False, True, False, False], [])
    assert_same_bits(same, pages)


def test_a_sliding_window_runs_for_ever_in_a_few_pages():
    def step(pages, length):
        lens = jnp.full(2, length)
        return pages.release(jnp.ones(2, bool), before=lens - 20).reserve(lens)

    start = pa.PageAllocator.empty(8, 8, 2, 40)
    with jax.transfer_guard_device_to_host("disallow"):
        pages, ok = jax.lax.scan(step, start, jnp.arange(1, 321))
    assert ok.all()
    assert ((pages.table >= 0) == (np.arange(40) >= 37)[None]).all()


def test_it_is_alike_under_x64_and_shard_map():
    def run(lens):
        pages, _ = pa.PageAllocator.empty(9, 4, 2, 3).reserve(lens)
        pages, src, dst, ok = pages.fork(jnp.array([-1, 0]), lens[::-1])
        return pages.release(lens > 6).table, src, dst, ok, pages.num_free[None]

    lens = np.array([7, 3, 5, 12])
    want = [np.concatenate(x) for x in zip(run(lens[:2]), run(lens[2:]), strict=True)]
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    with jax.enable_x64():
        sharded = jax.shard_map(run, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        assert_same_bits(jax.jit(sharded)(lens), want)


def test_it_can_be_pickled_and_exported():
    pytest.importorskip("flatbuffers")
    pages, _ = pa.PageAllocator.empty(6, 16, 2, 4).reserve([17, 1])
    stored = pickle.dumps(pages)
    assert b"pallas_attn.cache.allocator" not in stored
    grow = jax.jit(lambda pages: pages.reserve([40, 1]))
    exported = jax.export.deserialize(jax.export.export(grow)(pages).serialize())
    assert_same_bits(exported.call(pickle.loads(stored)), grow(pages))


def test_nothing_in_it_grows_faster_than_the_pool_and_the_table():
    def largest_array(scale):
        pages = jax.eval_shape(lambda: pa.PageAllocator.empty(2**12 * scale, 16, 8 * scale, 64))
        lens = jax.ShapeDtypeStruct((8 * scale,), jnp.int32)
        lowered = jax.jit(lambda x, n: x.reserve(n)[0].fork(n, n)[0].release(n > 0)).lower(
            pages, lens
        )
        shapes = re.findall(r"tensor<([\dx]+)x[a-z]", lowered.as_text())
        return max(np.prod([int(n) for n in shape.split("x")]) for shape in shapes)

    assert largest_array(1024) <= 16 * largest_array(64)


PAGES = pa.PageAllocator.empty(4, 16, 2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pa.PageAllocator.empty(0, 16, 2, 2), "num_pages must be an integer of at least 1"),
        (
            lambda: pa.PageAllocator.empty(2**28, 16, 2, 2),
            r"num_pages \* page_size must be at most",
        ),
        (lambda: PAGES.reserve([1, 2, 3]), r"kv_lens must .*\[2\].*one for each row"),
        (lambda: PAGES.fork([0.0, 1.0], [1, 1]), "parents must have an integer dtype"),
        (lambda: PAGES.release([1, 0]), "rows must be a boolean mask"),
        (lambda: PAGES.release([True]), r"rows must .*\[2\]"),
        (lambda: PAGES.release([True, False], before=3), r"before must .*\[2\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
