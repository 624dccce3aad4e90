"""`invariant=True`: a row's bits in all three functions, under seeded random cuts and batches."""

import numpy as np
import pytest

from tests.decode.cases import sinks
from tests.invariance.problems import make_sequences
from tests.support.call_shapes import variant
from tests.support.machine import BACKENDS, INTERPRETED, runs_mosaic
from tests.support.problems import BF16, FP16, FP32, picker

OPTIONS = {
    "plain": {},
    "huge logits": {"huge": True, "dtype": FP16, "sinks": sinks(4)},
    "window and cap": {"window": 300, "soft_cap": 30.0, "huge": True},
    "key_ranges": {"chunk": 350, "dtype": FP32},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_xla_gives_the_same_bits_in_every_form(name):
    rng = np.random.default_rng(0)
    sequences = make_sequences(rng, [700, 5, 260], **OPTIONS[name], backend="xla")
    sequences.assert_right()
    sequences.alone(1)
    sequences.padded(rng)
    sequences.in_chunks(rng, *sequences.cache(rng, 7), size=5, tokens=300)
    sequences.decoded(rng, *sequences.cache(rng, 64, "HND"), size=9, tokens=1)
    sequences.decoded(rng, *sequences.cache(rng, 16), size=3, tokens=18, planned=True)


@runs_mosaic
@pytest.mark.skipif(not INTERPRETED, reason="A GPU has time for whole segments")
def test_mosaic_folds_short_segments_to_the_right_result():
    """The interpreter's sums are not a GPU's, so only that can judge the bits."""
    short = variant("mosaic", segment_keys=128)
    make_sequences(np.random.default_rng(0), [270], heads=(1, 1), backend=short).assert_right()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
def test_kernel_gives_the_same_bits_across_one_segments_end(kernel, size):
    """The drawn calls are too large for the sanitizer's racecheck."""
    rng = np.random.default_rng(0)
    sequences = make_sequences(rng, [2200, 2060], heads=(2, 1), sizes=(size, size), backend=kernel)
    sequences.assert_right()
    cache = sequences.cache(rng, 64)
    sequences.in_chunks(rng, *cache, size=6, tokens=300)
    sequences.decoded(rng, *cache, size=9, tokens=1)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("backend", BACKENDS)
def test_drawn_calls_give_the_same_bits(backend, seed):
    rng = np.random.default_rng(seed)
    pick = picker(rng)
    sizes = [(64, 64), (128, 128), (256, 256), pick((192, 128), (128, 128))][seed % 4]
    heads = pick((4, 4), (8, 2), (7, 1), (32, 2))
    mask = [{}, {"window": pick(100, 2500)}, {}, {"chunk": 3000}][seed // 4]
    dtype = FP32 if backend != "mosaic" and seed % 5 == 0 else pick(BF16, FP16)
    logits = {"soft_cap": pick(None, None, 50.0, 5.0), "sinks": pick(None, sinks(heads[0]))}
    lens = [rng.integers(4200, 7000), *rng.integers(1, 2500, 2), 1]
    shape = {"heads": heads, "sizes": sizes, "dtype": dtype, "huge": seed % 3 == 0}
    sequences = make_sequences(rng, lens, **shape, **mask, **logits, backend=backend)

    def cache():
        layout = pick("NHD", "HND", "NHD" if sizes[0] == 192 else "vectorized")
        odd = 48 if backend == "mosaic" or layout == "vectorized" else 5
        return sequences.cache(rng, pick(16, 64, 256, odd), layout)

    sequences.assert_right()
    sequences.alone(pick(0, 1))
    sequences.padded(rng)
    chunks, single, several = cache(), cache(), cache()
    size, tokens = pick(1, 9, 70), pick(2, 5, 33)
    for _ in range(4):
        sequences.in_chunks(rng, *chunks, size=6, tokens=4000)
        sequences.decoded(rng, *single, size=size, tokens=1)
        sequences.decoded(rng, *several, size=7, tokens=tokens, planned=True)
