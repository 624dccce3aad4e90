"""Layers with other masks than the causal one, through chunks and decode, against transformers."""

import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_attn as pa
from tests.support import masked_layers
from tests.support.machine import KERNELS, on_gpu
from tests.support.masked_layers import EPS, IMAGES, LAYERS, REACH, ROPE_THETA, TOKENS
from tests.support.problems import BF16, FP32

RECORDED = pathlib.Path(__file__).parents[1] / "fixtures/masked_layers.npz"
POSITIONS = np.arange(TOKENS)
DECODED = 100 + np.array([43, 44, 99])  # Llama 4's second starts a chunk.


def normalised(x):
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + EPS)


def rotated(x, *, in_pairs=False):
    half = x.shape[-1] // 2
    a, b = (
        (np.s_[..., 0::2], np.s_[..., 1::2]) if in_pairs else (np.s_[..., :half], np.s_[..., half:])
    )
    angles = POSITIONS[:, None, None] * ROPE_THETA ** (-np.arange(half) / half)
    turned = (x[a] + 1j * x[b]) * np.exp(1j * angles)
    out = np.empty_like(x)
    out[a], out[b] = turned.real, turned.imag
    return out


def gemma4(q, k, v, weights):
    q, k = (rotated(normalised(x) * weights[f"{n}_norm.weight"]) for n, x in (("q", q), ("k", k)))
    stops = POSITIONS + 1
    for start, stop in IMAGES:
        stops[start:stop] = stop
    return (q, k, normalised(v)), (POSITIONS + 1 - REACH, stops), {"scale": 1.0}


def llama4(q, k, v, weights):
    q, k = (normalised(rotated(x, in_pairs=True)) for x in (q, k))
    return (q, k, v), (POSITIONS // REACH * REACH, POSITIONS + 1), {}


def gpt_oss(q, k, v, weights):
    return (rotated(q), rotated(k), v), None, {"window": REACH, "sinks": weights["sinks"]}


@pytest.mark.parametrize("backend", ["xla", *on_gpu(*KERNELS)])
@pytest.mark.parametrize("family", [gemma4, llama4, gpt_oss])
def test_layer_matches_transformers(family, backend):
    """XLA takes float32. A kernel takes bfloat16, and may err as transformers does in that."""
    layer = LAYERS[family.__name__]
    weights = layer.weights()

    def project(name, x):
        return x @ weights[f"{name}_proj.weight"].T + weights[f"{name}_proj.bias"]

    heads = (
        project(x, masked_layers.hidden_states()).reshape(TOKENS, -1, layer.head_dim) for x in "qkv"
    )
    arrays, ranges, options = family(*heads, weights)
    q, k, v = (x.astype(FP32 if backend == "xla" else BF16) for x in arrays)
    options |= {"backend": backend}

    def ranges_of(tokens):
        return ranges and tuple(x[tokens] for x in ranges)

    @jax.jit
    def attend(q, k, v):
        table = jnp.arange(13)[None, ::-1]
        cache = pa.PagedKVCache.zeros(13, 16, *k.shape[1:], k.dtype)
        slots = pa.token_slots(table, 0 * POSITIONS, POSITIONS, page_size=16)
        cache = pa.append_kv(cache, k, v, slots, backend=backend)
        prefill = functools.partial(pa.paged_prefill, q, cache, table.repeat(2, axis=0))
        chunks = prefill([100, 200], [0, 100, 200], key_ranges=ranges_of(POSITIONS), **options)
        batch = cache, table.repeat(len(DECODED), axis=0), DECODED + 1
        return chunks, pa.paged_decode(q[DECODED], *batch, key_ranges=ranges_of(DECODED), **options)

    with np.load(RECORDED) as recorded:
        want = recorded[family.__name__]
        limit = 2e-5 if backend == "xla" else recorded[f"{family.__name__}_bfloat16_error"]
    for out, tokens in zip(attend(q, k, v), (POSITIONS, DECODED), strict=True):
        got = project("o", np.asarray(out, FP32).reshape(len(tokens), -1))
        assert np.abs(got - want[tokens]).max() <= limit
