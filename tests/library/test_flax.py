"""`flax_attention` inside Flax's modules, against those modules with their own attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_attn.compat import flax_attention, mask_rows
from tests.support.machine import compiled_backends
from tests.support.problems import BF16, FP32, as_float

linen, nnx = pytest.importorskip("flax.linen"), pytest.importorskip("flax.nnx")
pytestmark = pytest.mark.usefixtures("default_numerics", "true_float32")

S = 40
X = np.random.default_rng(0).standard_normal((3, S, 128), FP32)
CAUSAL, EVERY = np.tri(S, dtype=bool), np.ones((3, S), bool)
RIGHT = np.arange(S) < np.array([[S], [17], [0]])
LEFT = RIGHT[:, ::-1]


def padding(queries, keys):
    return queries[:, None, :, None] & keys[:, None, None, :]


MASKS = {
    "all": padding(EVERY, EVERY),
    "causal": padding(EVERY, EVERY) & CAUSAL,
    "right padding": padding(RIGHT, RIGHT),
    "padded keys": padding(EVERY, LEFT),
    "causal, left padding": padding(LEFT, LEFT) & CAUSAL,
    "causal, right padding": padding(RIGHT, RIGHT) & CAUSAL,
    "causal, padded keys": padding(EVERY, RIGHT) & CAUSAL,
    "causal after a prefix": padding(EVERY, EVERY) & np.tri(S, k=9, dtype=bool),
    "window": padding(EVERY, EVERY) & CAUSAL & ~np.tri(S, k=-9, dtype=bool),
    "packed": padding(EVERY, EVERY) & (np.arange(S) // 7 == np.arange(S)[:, None] // 7),
    "first keys and a window": padding(RIGHT, EVERY) & ((np.arange(S) < 2) | np.eye(S, dtype=bool)),
    "random": np.random.default_rng(0).random((3, 1, S, S)) < 0.1,
}


def heads(seed, *shape):
    return np.random.default_rng(seed).standard_normal((*shape, 2, 64)).astype(BF16)


@functools.cache
def jitted(backend):
    return jax.jit(functools.partial(flax_attention, backend=backend), static_argnames="is_causal")


@compiled_backends
def test_masks_match_flax(backend):
    q, k, v = (heads(seed, 3, S) for seed in range(3))
    own = jax.jit(functools.partial(linen.dot_product_attention, dtype=FP32))
    for name, mask in MASKS.items():
        want = np.where(mask.any(axis=3)[:, 0, :, None, None], own(q, k, v, mask=mask), 0)
        with jax.default_matmul_precision(None):
            got = jitted(backend)(q, k, v, mask=mask)
        assert got.dtype == BF16
        np.testing.assert_allclose(
            as_float(got), want, atol=2**-7 * np.abs(want).max(), err_msg=name
        )


@compiled_backends
@pytest.mark.filterwarnings("ignore::pallas_attn.FallbackWarning")
def test_gradients_match_flax_whatever_is_dead(backend, monkeypatch):
    """Rows with gaps go in blocks of 7, of which the last overlaps."""
    monkeypatch.setattr(mask_rows, "_ELEMENTS_AT_ONCE", 7 * 3 * 2 * S)
    arrays = [heads(seed, 3, S) for seed in range(4)]

    @jax.jit(static_argnums=0)
    def gradients(attend, mask, q, k, v, d_out):
        return jax.vjp(functools.partial(attend, mask=mask), q, k, v)[1](d_out)

    ours = functools.partial(flax_attention, backend=backend)
    for name, mask in MASKS.items():
        rows, keys = (mask.any(axis=x)[:, 0, :, None, None] for x in (3, 2))
        pairs = list(zip((rows, keys, keys, rows), map(np.float32, arrays), strict=True))
        wanted = gradients(linen.dot_product_attention, mask, *(live * x for live, x in pairs))
        with jax.default_matmul_precision(None):
            found = gradients(ours, mask, *(np.where(*x, np.nan).astype(BF16) for x in pairs))
        for got, want in zip(found, wanted, strict=True):
            limit = 2**-7 * np.abs(want).max()
            np.testing.assert_allclose(as_float(got), want, atol=limit, err_msg=name)


@pytest.mark.parametrize(("batch", "q_len"), [((), S), ((2, 2), 7)])
def test_is_causal_aligns_as_in_flax(batch, q_len):
    q, k = heads(0, *batch, q_len).astype(FP32), heads(1, *batch, S).astype(FP32)
    want = jax.jit(functools.partial(nnx.dot_product_attention, is_causal=True))(q, k, k)
    np.testing.assert_allclose(jitted("xla")(q, k, k, is_causal=True), want, atol=1e-5)


def test_x64_takes_a_float64_mask():
    q = heads(0, 3, S)
    with jax.enable_x64():
        lowered = jitted("xla").lower(q, q, q, mask=np.tri(S))
    assert lowered.out_info.dtype == BF16


OURS = functools.partial(flax_attention, backend="xla")


def test_linen_module_decodes_as_with_its_own_attention():
    own = linen.MultiHeadDotProductAttention(2, decode=True)
    ours = own.clone(attention_fn=OURS)
    variables = jax.jit(own.init)(jax.random.key(0), X)

    @jax.jit(static_argnums=0)
    def decode(module):
        def step(cache, x):
            out, new = module.apply(variables | cache, x[:, None], mutable="cache")
            return new, out

        return jax.lax.scan(step, {"cache": variables["cache"]}, X.swapaxes(0, 1)[:5])[1]

    np.testing.assert_allclose(decode(ours), decode(own), atol=1e-5)


def test_nnx_module_with_grouped_queries_and_its_gradient():
    @jax.jit(static_argnums=0)
    def run(attention_fn):
        shape = {"num_heads": 2, "num_kv_heads": 1, "in_features": 128, "dropout_rate": 0.5}
        module = nnx.MultiHeadAttention(**shape, attention_fn=attention_fn, rngs=nnx.Rngs(0))
        layer = functools.partial(module, decode=False, deterministic=True, is_causal=True)
        out, pull_back = jax.vjp(layer, X)
        return out, *pull_back(X)

    for got, want in zip(run(OURS), run(nnx.dot_product_attention), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


@compiled_backends
def test_packed_segments_under_jit(backend):
    segments = jnp.array([1, 1, 1, 2, 2, 2])
    mask = linen.make_attention_mask(segments, segments, jnp.equal) * linen.make_causal_mask(
        segments
    )
    v = np.broadcast_to(np.arange(1, 7)[:, None, None], (6, 1, 64)).astype(BF16)
    out = jitted(backend)(np.zeros_like(v), v, v, mask=mask)
    assert as_float(out)[:, 0, 0].tolist() == [1, 1.5, 2, 4, 4.5, 5]


def test_a_mask_for_each_head_in_several_steps_and_batch_axes(monkeypatch):
    """Rows 9 to 30 differ between the heads. The slower path takes them four at a time."""
    monkeypatch.setattr(mask_rows, "_ELEMENTS_AT_ONCE", 4 * (4 * 2 * S))
    q, k, v = (heads(seed, 2, 2, S).astype(FP32) for seed in range(3))
    mask = np.tile(CAUSAL, (2, 1, 2, 1, 1))
    mask[1, 0, 1, 9:31, :5] = False
    want = jax.jit(linen.dot_product_attention)(q, k, v, mask=mask)
    np.testing.assert_allclose(OURS(q, k, v, mask=mask), want, atol=1e-5)
    with pytest.raises(ValueError, match=r"mask must broadcast to \[2, 2, 2, 40, 40\]"):
        flax_attention(q, q, q, mask=RIGHT)


def test_one_range_for_each_row_stays_in_the_kernel():
    mask = np.eye(S, dtype=bool)
    rows = mask_rows.MaskRows(jnp.asarray(mask[None]), (), S, is_causal=False)
    assert [x.tolist() for x in rows.ranges(S)] == [
        [[*range(S)]],
        [[*range(1, S + 1)]],
        [[True] * S],
    ]


def test_is_causal_with_one_query_warns():
    q, k = heads(0, 1), heads(1, S)
    with pytest.warns(UserWarning, match="only key 0 of 40. To decode, pass is_causal=False"):
        out = OURS(q, k, k, is_causal=True)
    np.testing.assert_array_equal(out, k[:1])


@pytest.mark.parametrize(
    ("name", "built", "called"),
    [
        ("dropout_rate", {"dropout_rate": 0.1}, {"deterministic": False}),
        ("sow_weights", {}, {"sow_weights": True}),
        ("qk_attn_weights_einsum", {"qk_attn_weights_einsum_cls": lambda: jnp.einsum}, {}),
        ("bias", {"attention_fn": functools.partial(flax_attention, bias=X)}, {}),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(name, built, called):
    module = linen.MultiHeadDotProductAttention(2, **{"attention_fn": flax_attention} | built)
    keys = dict.fromkeys(["params", "dropout"], jax.random.key(0))
    with pytest.raises(NotImplementedError, match=name):
        jax.eval_shape(lambda: module.init(keys, X, **called))
