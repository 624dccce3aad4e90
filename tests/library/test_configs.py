"""A kernel's config checks itself, and any variant of it can be passed in."""

import functools

import jax
import pytest

from pallas_attn.core import backends
from pallas_attn.ops.prefill import mosaic_config as prefill_rule
from pallas_attn.parts.mosaic.config import Registers
from tests.compile import cases
from tests.support import call_shapes
from tests.support.machine import H100, needs_mosaic
from tests.support.problems import BF16, FP32

pytestmark = needs_mosaic

CALLS = {
    "decode": call_shapes.decode(2, 1, (8, 2), 64, 16, BF16, BF16),
    "sparse": call_shapes.sparse(2, (8, 2), 64, 16, BF16, BF16),
    "prefill": call_shapes.prefill(256, (8, 2), 64),
    "KDA": call_shapes.kda(1, 1, (128, 128), "vk", FP32),
    "merge": call_shapes.merge(3, 16, 64),
}


def traced(family, **changes):
    function, args = CALLS[family]
    variant = call_shapes.variant("mosaic", **changes)
    with backends.tracing_for(H100):
        return str(jax.make_jaxpr(functools.partial(function, backend=variant))(*args))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("decode", {"num_stages": 3}),
        ("sparse", {"num_stages": 3}),
        ("prefill", {"overlap": False}),
        ("KDA", {"block_v": 64}),
        ("merge", {"rows": 16}),
    ],
)
def test_a_variant_reaches_the_kernel_and_no_cache_mixes_them_up(family, changes):
    chosen = traced(family)
    assert traced(family, **changes) != chosen
    assert traced(family) == chosen


@pytest.mark.parametrize(
    ("family", "changes", "says"),
    [
        ("decode", {"block_q": 12}, "block_q must be a multiple of 8"),
        ("decode", {"overlap": True}, "overlap needs block_q=64"),
        ("prefill", {"block_kv": 96}, "block_kv must be 32, 64, 128, 160, 192 or 256"),
        ("prefill", {"num_stages": 1}, "num_stages must be at least 2"),
        ("prefill", {"registers": Registers(consumer=168, producer=32)}, "at most 512"),
        ("KDA", {"block_v": 24}, "block_v must be 16, 32, 64 or 128"),
    ],
)
def test_a_config_that_would_hang_or_be_wrong_is_refused(family, changes, says):
    with pytest.raises(ValueError, match=says):
        traced(family, **changes)


@pytest.mark.parametrize(
    ("heads", "head_dim", "layout", "early_starts"),
    [
        ((8, 2), 64, "NHD", 2),
        ((128, 1), 256, "NHD", 1),
        ((64, 1), (576, 512), "latent", 2),
        ((128, 1), (576, 512), "latent", 0),
    ],
)
def test_several_row_blocks_hold_later_launches_back(heads, head_dim, layout, early_starts):
    function, args = call_shapes.decode(2, 1, heads, head_dim, 16, BF16, BF16, layout)
    with backends.tracing_for(H100):
        jaxpr = jax.make_jaxpr(functools.partial(function, backend="mosaic"))(*args)
    assert str(jaxpr).count("griddepcontrol_launch_dependents") == early_starts


def test_the_compile_check_reaches_every_prefill_config():
    tables = prefill_rule._PLAIN, prefill_rule._CAPPED, prefill_rule._CONVERTED
    tables += prefill_rule._LATENT, prefill_rule._LATENT_QUANTIZED
    reached = {
        config for _, config in cases.by_config("prefill") | cases.by_config("latent prefill")
    }
    assert {config for table in tables for config in table.values()} < reached


def test_the_compile_check_reaches_the_configs_of_vectorized_prefill():
    calls = [call for name, call in cases.mosaic().items() if "prefill, vectorized" in name]
    with backends.tracing_for(H100):
        reached = {call_shapes.config_of("mosaic", *call) for call in calls}
    assert {prefill_rule._REGROUPED, prefill_rule._REGROUPED_FOR_THREE} <= reached


def test_the_compile_check_gives_each_config_a_name_of_its_own():
    generated = [name for name in cases.mosaic() if "=" in name]
    assert len(generated) == sum(len(cases.by_config(family)) for family in cases.GRIDS)
