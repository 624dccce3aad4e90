"""The inputs on which sparse attention is known to go wrong, and its JAX transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_attn as pa
from tests.decode.sparse_problems import make_sparse
from tests.support.machine import compiled_backends, mosaic_on_gpu
from tests.support.problems import FP16, INT32_MAX, as_float, assert_same_bits, ramp_values


def test_a_repeat_counts_each_time_and_an_invalid_index_not_at_all(backend):
    """With q = 0 and V[t] = t + 1, a row gives its mean value, and the log of its count."""
    rows = [[0, 3, 3, -1], [-1, -9, 5, 7], [1, INT32_MAX, 16, 1], [-1, 48, -1, -1], [2, 2, 2, 2]]
    problem = make_sparse([8], rows, request_ids=[0, 0, 0, 0, 1], q=0.0, v=ramp_values)
    problem.q[3:] = np.nan  # Rows with no key may be padding.
    out, lse = problem.run(backend)
    np.testing.assert_array_equal(as_float(out[:, 0, 0]), [3, 7, 2, 0, 0])
    np.testing.assert_allclose(lse[:, 0], [*np.log([3, 2, 2]), -np.inf, -np.inf], atol=1e-6)


@pytest.mark.parametrize("scales", [None, "token"])
def test_unselected_memory_changes_no_bit(backend, scales):
    """The first split and the last have no valid index at all."""
    selection = np.full((1, 140), -1)
    selection[0, 70:120:2] = np.arange(25) * 3
    problems = [make_sparse([100], selection, scales=scales, poison=x) for x in (0.0, np.nan)]
    assert_same_bits(*(problem.check(backend, split_size=64) for problem in problems))


@pytest.mark.parametrize("empty", ["rows", "indices", "table"])
def test_an_empty_axis_gives_empty_rows(empty):
    q, cache, table, indices, ids = make_sparse([20], 5, request_ids=[0, 0]).args
    args = {
        "rows": (q[:0], cache, table, indices[:0], ids[:0]),
        "indices": (q, cache, table, indices[:, :0], ids),
        "table": (q, cache, table[:0], indices, ids),
    }[empty]
    out, lse = pa.sparse_decode(*args, return_lse=True)
    assert_same_bits((out, lse), (0 * abs(args[0]), np.full(args[0].shape[:2], -np.inf, "f")))


def test_selecting_every_token_is_paged_decode():
    problem = make_sparse([50], [np.arange(50)[::-1]], dtype=np.float32)
    q, cache, table, _, _ = problem.args
    problem.assert_solved(*jax.device_get(pa.paged_decode(q, cache, table, [50], return_lse=True)))


@mosaic_on_gpu
def test_split_size_gives_the_same_bits_in_any_batch(backend):
    problem = make_sparse([300, 40], 130, request_ids=[1, 0, 0])
    together = problem.check(backend, split_size=64)
    assert_same_bits(problem.only(2).run(backend, split_size=64), [x[2:] for x in together])


@mosaic_on_gpu
def test_layer_is_read_in_place(backend):
    problems = [
        make_sparse([40], 20, scales=("head", "token"), heads=(2, 2), seed=s) for s in (0, 1)
    ]
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *(p.args[1] for p in problems))
    q, _, *rest = problems[1].args
    decode = jax.jit(lambda layer: problems[1].function(backend, layer=layer)(q, stacked, *rest))
    problems[1].assert_solved(*jax.device_get(decode(1)))
    for bad in (-1, 2):
        assert np.isnan(as_float(decode(bad)[0])).all()


@compiled_backends
def test_new_selections_replay_with_no_compile_and_no_transfer(backend):
    """Eight calls in a row form a command buffer on a GPU, and a scan slices its selections."""
    chex.clear_trace_counter()
    problem = make_sparse([900, 700], 600, invalid=0.1, poison=1.0)
    q, cache, table, _, _ = problem.args

    @jax.jit
    @chex.assert_max_traces(n=1)
    def decode(q, cache, table, selections):
        def one(_, selection):
            return None, problem.function(backend)(q, cache, table, *selection)

        return lax.scan(one, None, selections, unroll=8)[1]

    for seed in range(3):
        rng = np.random.default_rng(seed)
        indices, ids = rng.integers(-300, 700, (16, 2, 600)), rng.integers(-1, 2, (16, 2))
        selections = jax.device_put((np.int32(indices), np.int32(ids)))
        with jax.transfer_guard_device_to_host("disallow"):
            out, lse = jax.block_until_ready(decode(q, cache, table, selections))
        for i in (0, 7, 15):
            now = problem.replace(indices=indices[i], request_ids=ids[i])
            now.assert_solved(np.asarray(out[i]), np.asarray(lse[i]))


@compiled_backends
def test_shard_map_over_heads_under_x64(backend):
    problem = make_sparse([300, 20], 150, heads=(8, 2), request_ids=[1, 0, 0])
    heads, pool = jax.P(None, "tp"), jax.P(None, None, "tp")
    decode = jax.shard_map(
        problem.function(backend),
        mesh=jax.sharding.Mesh(jax.devices()[:2], ("tp",)),
        in_specs=(heads, pa.PagedKVCache(pool, pool), jax.P(), jax.P(), jax.P()),
        out_specs=heads,
    )
    q, cache, *integers = jax.device_get(problem.args)
    with jax.enable_x64():
        problem.assert_solved(*jax.device_get(jax.jit(decode)(q, cache, *map(np.int64, integers))))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 200])
@pytest.mark.parametrize("scales", [None, "token"])
def test_1000_repeats_give_equal_bits(kernel, rows, scales):
    shape = {"heads": (6, 1), "head_dim": 256, "page_size": 784, "dtype": FP16, "scales": scales}
    problem = make_sparse([8192] * 2, 2051, request_ids=np.arange(rows) % 2, **shape)
    want, args = jax.device_put(problem.check(kernel)), problem.args

    @jax.jit
    def differs(args, want):
        results = problem.function(kernel)(*args)
        return sum((x != y).sum() for x, y in zip(results, want, strict=True))

    assert not any(jax.device_get([differs(args, want) for _ in range(1000)]))


@pytest.mark.gpu
def test_70000_rows(kernel):
    few = make_sparse([300, 5], 70, request_ids=[0, 1, -1, 0, 1])
    out, lse = few.only(*list(range(5)) * 14000).run(kernel)
    few.assert_solved(out[:5], lse[:5])
    assert_same_bits((out, lse), (np.tile(out[:5], (14000, 1, 1)), np.tile(lse[:5], (14000, 1))))


@pytest.mark.gpu
@pytest.mark.parametrize("scales", [None, "token"])
@pytest.mark.parametrize("head_dim", [128, 256])
def test_split_size_gives_the_same_bits_in_a_large_batch(backend, head_dim, scales):
    problem = make_sparse([3000], 1300, request_ids=[0] * 150, head_dim=head_dim, scales=scales)
    together = problem.run(backend, split_size=128)
    assert_same_bits(problem.only(77).check(backend, split_size=128), [x[77:78] for x in together])


def test_xla_can_count_the_blocks_of_a_selection():
    """On a GPU, each turn of any other loop waits for the host, which nearly doubles the time."""
    problem = make_sparse([300], 2100, request_ids=[0])
    program = jax.jit(problem.function("xla")).lower(*problem.args).compile().as_text()
    assert program.count("known_trip_count") == program.count(" while(") > 0
