"""What cannot keep the promise of equal bits is refused by name."""

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core import backends
from tests.library.calls import CACHE, LENS, POOL, TABLE, decode, dense, paged, plan
from tests.support import call_shapes
from tests.support.machine import H100, lower_for_hopper, needs_mosaic
from tests.support.problems import BF16, FP8

REFUSED = {
    "tree_mask": lambda **x: decode(tree_mask=np.ones((2, 1, 1), bool), **x),
    "num_splits": lambda **x: decode(num_splits=1, **x),
    "split_size": lambda **x: decode(split_size=2048, **x),
    "shares prefixes": lambda **x: decode(table=None, lens=plan(LENS, page_table=TABLE), **x),
    "got float8_e4m3fn": lambda **x: decode(
        cache=jax.tree.map(lambda x: x.astype(FP8), CACHE), **x
    ),
    "got int8": lambda **x: dense(k=np.int8(POOL[:1]), v=np.int8(POOL[:1]), **x),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_change_the_bits_is_refused(words):
    with pytest.raises(ValueError, match=f"invariant=True .*{words}"):
        REFUSED[words](invariant=True)


@pytest.mark.parametrize("call", [decode, dense, paged])
def test_it_must_be_a_bool(call):
    with pytest.raises(ValueError, match="invariant"):
        call(invariant="yes")


@needs_mosaic
@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ((2, 1, (4, 2), 64, 8), "page_size that is a multiple of 16"),
        ((2, 65, (4, 2), 64, 16), "paged_prefill takes more"),
        ((1, 64, (512, 2), 256, 1024), "page_table of up to 63488 tokens"),
    ],
)
def test_decode_does_not_take_another_back_end_than_prefill_unasked(shape, words):
    function, args = call_shapes.decode(*shape, BF16, BF16, invariant=True)
    with pytest.raises(NotImplementedError, match=f"take the mosaic back end.*{words}"):
        lower_for_hopper(function, *args)


@needs_mosaic
def test_a_latent_takes_xla_as_its_rows_do_in_prefill(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())
    shape = (2, 1, (4, 1), (576, 512), 16, BF16, BF16, "latent")
    function, args = call_shapes.decode(*shape, invariant=True)
    with pytest.warns(pa.FallbackWarning, match="ordinary heads of at most 256"):
        assert "mosaic_gpu" not in lower_for_hopper(function, *args)


@pytest.mark.parametrize("kernel", [pytest.param("mosaic", marks=needs_mosaic), "triton"])
@pytest.mark.parametrize("head_dim", [64, 128, (192, 128), 256])
def test_every_call_of_a_kernel_has_one_tile_and_one_segment(kernel, head_dim, monkeypatch):
    """With no GPU to compare bits on, this notices a tuning rule that forgets the promise."""
    monkeypatch.setattr(backends, "unavailable", lambda *_: None)
    calls = [call_shapes.masked(call_shapes.prefill(8192, (32, 4), head_dim, invariant=True))]
    for options in ({}, {"window": 128}, {"soft_cap": 50.0}):
        options |= {"invariant": True}
        calls += [call_shapes.prefill(n, (8, 8), head_dim, **options) for n in (1, 8192)]
        for layout in ("NHD", "HND" if head_dim == (192, 128) else "vectorized"):
            cache = (32, 4), head_dim, 16, BF16, BF16, layout
            calls += [call_shapes.decode(2, n, *cache, **options) for n in (1, 16)]
            calls.append(call_shapes.paged_prefill(*cache, **options))
    with backends.tracing_for(H100):
        configs = [call_shapes.config_of(kernel, *call) for call in calls]
    assert len({(x.block_kv, x.segment_keys) for x in configs}) == 1
    assert not any(getattr(x, "alignment", None) or getattr(x, "swap_ab", False) for x in configs)
