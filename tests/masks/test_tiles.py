"""Mosaic prefill's choice of tiles under `key_ranges`. Whichever it takes must serve any ranges."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn.attention.masks import Mask
from pallas_attn.core import backends
from pallas_attn.core.backends import Variant
from pallas_attn.ops.prefill.requests import Lengths
from tests.masks.problems import RANGES, ranged_prefill
from tests.support import call_shapes
from tests.support.machine import H100, runs_mosaic
from tests.support.problems import FP16, INT32_MAX, assert_same_bits

pytestmark = runs_mosaic

_P = np.arange(8192)


def _configs(group, tokens=8192):
    call = call_shapes.masked(call_shapes.prefill(tokens, (8 * group, 8), 64))
    with backends.tracing_for(H100):
        config = call_shapes.config_of("mosaic", *call)
    return config, *config.for_short_ranges


def _choose(group, ranges, lengths=None):
    from pallas_attn.ops.prefill.mosaic_ranges import choose_by_sample
    from pallas_attn.parts.mosaic.launch import launch

    configs = _configs(group)
    target = backends.current_target()

    def choose(inputs, choice_gmem, _):
        choice_gmem[0] = choose_by_sample(configs, *inputs, group, interpret=target.interpret)

    inputs = jax.tree.map(jnp.int32, (Mask(*ranges), lengths or Lengths()))
    shape = {"outputs": jax.ShapeDtypeStruct((1,), jnp.int32), "grid": {"cta": 1}}
    (choice,) = launch(choose, inputs, **shape, target=target)
    return configs[choice]


@pytest.mark.parametrize(
    ("group", "ranges", "block_kv", "overlap"),
    [
        (8, (0 * _P, _P + 1), 128, True),
        (8, (_P - 63, _P + 1), 128, True),
        (8, (_P - 127, _P + 1), 160, False),
        (8, (_P - 511, _P + 1), 192, False),
        (8, (_P // 256 * 256, _P + 1), 128, True),
        (8, (0 * _P - INT32_MAX - 1, 0 * _P + INT32_MAX), 128, True),
        (4, (_P - 127, _P + 1), 192, False),
        (1, (_P - 64, _P + 65), 128, False),
        (1, (0 * _P, _P + 1), 128, True),
    ],
)
def test_the_sample_picks_the_tiles_that_waste_least(group, ranges, block_kv, overlap):
    chosen = _choose(group, ranges)
    assert (chosen.block_kv, chosen.overlap) == (block_kv, overlap)


@pytest.mark.parametrize(
    ("lengths", "is_live"),
    [
        (Lengths(cu_q_lens=np.int32([0, 3000])), _P < 3000),
        (Lengths(q_lens=np.int32([4000, 2000])), (_P < 4000) | ((_P >= 4096) & (_P < 6096))),
    ],
)
def test_the_sample_leaves_padding_out(lengths, is_live):
    for padding in (0, INT32_MAX):
        window = np.where(is_live, _P - 127, 0), np.where(is_live, _P + 1, padding)
        assert _choose(8, window, lengths).block_kv == 160
    assert _choose(8, window, jax.tree.map(jnp.zeros_like, lengths)).block_kv == 128


def test_a_short_call_holds_one_program():
    assert len(_configs(8, tokens=256)) == 1


def test_the_programs_of_one_kernel_share_their_warpgroups():
    config, short, _ = _configs(8)
    with pytest.raises(ValueError, match="for_short_ranges must keep"):
        dataclasses.replace(config, for_short_ranges=(dataclasses.replace(short, num_consumers=2),))


# The longest is split, and the empty ones make the call long enough to hold every program.
_REQUESTS = [1500, (1, 70), 231, (5, 0), (300, 2900), (3, 9000), *[0] * 200]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", RANGES)
@pytest.mark.parametrize(
    ("group", "form", "page_size"), [(8, "paged", 16), (4, "packed", 16), (1, "paged", 48)]
)
def test_a_kernel_of_several_programs_matches_oracle(kind, group, form, page_size):
    problem = ranged_prefill(kind, form, _REQUESTS, heads=(2 * group, 2), page_size=page_size)
    config = call_shapes.config_of(
        "mosaic", lambda x, backend: problem.function(backend)(x), [problem.arguments]
    )
    assert config.for_short_ranges
    problem.check("mosaic", variant=jax.jit, most_tokens=200)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["window of 128", "causal"])
def test_a_long_dense_call_matches_oracle_whatever_ranges_its_padding_has(kind):
    problem = ranged_prefill(kind, "dense", [2000, 701], heads=(32, 4), kv_starts=[0, 30])
    problem.check("mosaic", most_tokens=200)
    arguments = problem.arguments
    is_live = np.arange(arguments["q"].shape[1]) < problem.q_lens[:, None]
    starts, stops = arguments["key_ranges"]
    other = arguments | {"key_ranges": (starts, jnp.where(is_live, stops, INT32_MAX))}
    assert_same_bits(*(problem.function("mosaic")(x) for x in (arguments, other)))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["paged", "dense"])
@pytest.mark.parametrize(("group", "number"), [(8, 1), (3, 2), (1, 0), (1, 1)])
def test_each_program_serves_ranges_that_would_not_pick_it(form, group, number):
    forced = dataclasses.replace(_configs(group)[number], for_short_ranges=())
    backend = Variant("mosaic", lambda _: forced)
    for kind in ("causal", "reversed", "own key", "scattered", "islands", "wild"):
        problem = ranged_prefill(kind, form, _REQUESTS[1:6], heads=(group, 1), dtype=FP16)
        problem.check(backend, most_tokens=200)
