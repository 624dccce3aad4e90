"""Problems built to be hostile: shuffled pages, and poison in all dead memory."""

import dataclasses
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
import reference
from reference import Pool, ds_mla
from reference.judge import assert_matches

BF16, FP16, FP32, FP8 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
E5M2, INT8 = jnp.float8_e5m2, jnp.int8
INT32_MAX = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Problem:
    q: np.ndarray
    keys: Pool
    values: Pool
    table: np.ndarray
    lens: np.ndarray
    window: int | None
    layout: str
    transposed_v: bool
    key_ranges: np.ndarray | None = None  # [B, T, 2]
    tree_mask: np.ndarray | None = None

    @property
    def cache(self):
        return make_cache(self.keys, self.values, self.layout, self.transposed_v)

    @property
    def args(self):
        return jnp.asarray(self.q), self.cache, jnp.asarray(self.table), jnp.asarray(self.lens)

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def only(self, *requests):
        rows = list(requests)
        fields = {x: getattr(self, x) for x in ("q", "table", "lens", "key_ranges", "tree_mask")}
        return self.replace(**{name: x[rows] for name, x in fields.items() if x is not None})

    def plan(self, cache, table, lens, page_table=False, **options):
        """With `page_table=True`, the plan holds the table."""
        shape = {"num_q_heads": self.q.shape[2], "q_len": self.q.shape[1], "window": self.window}
        held = table if page_table else None
        return pa.plan_decode(lens, cache, **shape, page_table=held, **options)

    def decode(self, backend, *, plan=None, variant=lambda f: f, **options):
        """Returns (out, lse) in NumPy. `plan` holds keywords for the method of that name."""

        def step(q, cache, table, lens, mask):
            if plan is not None:
                lens = self.plan(cache, table, lens, **plan)
                table = None if plan.get("page_table") else table
            return pa.paged_decode(
                q,
                cache,
                table,
                lens,
                window=self.window,
                return_lse=True,
                backend=backend,
                **mask,
                **options,
            )

        mask = {"key_ranges": as_pair(self.key_ranges), "tree_mask": self.tree_mask}
        mask = {name: x for name, x in mask.items() if x is not None}
        return jax.device_get(variant(step)(*self.args, mask))

    def assert_solved(self, out, lse, **options):
        arrays, logits = (self.q, self.keys, self.values, self.table, self.lens), of_logits(options)
        mask = {"window": self.window, "key_ranges": self.key_ranges, "tree_mask": self.tree_mask}
        oracle = functools.partial(reference.paged_decode, *arrays, **mask, **logits)
        assert out.dtype == self.q.dtype
        assert lse is None or lse.dtype == np.float32
        assert_matches(out, lse, oracle)

    def check(self, backend, **options):
        out, lse = self.decode(backend, **options)
        self.assert_solved(out, lse, **options)
        return out, lse


@dataclasses.dataclass(frozen=True, kw_only=True)
class DsMlaPool(Pool):
    """The real numbers of rows in "fp8_ds_mla", and the scales under which they are exact."""

    group_scales: np.ndarray

    @classmethod
    def of(cls, real, rng=None):
        """With `rng`, the scales are not vLLM's powers of two."""
        stored = ds_mla.encode(real)
        scales = np.ascontiguousarray(stored[..., 512:528]).view(np.float32)
        if rng is not None:
            scales = scales * rng.uniform(1, 8, scales.shape).astype(np.float32)
        real = ds_mla.decode(ds_mla.encode(real, scales))
        return cls(real, dequantized=True, group_scales=scales)

    def rows(self):
        scales = np.where(np.isnan(self.stored[..., :4]), np.nan, self.group_scales)
        return ds_mla.encode(self.stored, scales).squeeze(2)


def make_problem(
    lens,
    *,
    heads=(4, 1),
    head_dim=64,
    q_len=1,
    dtype=BF16,
    layout="NHD",
    transposed_v=False,
    window=None,
    seed=0,
    q=None,
    q_dtype=None,
    **pools,
):
    """Builds a problem with random data, or with the given `q`. `pools` go to `make_pools`."""
    rng, lens = np.random.default_rng(seed), np.asarray(lens, np.int32)
    first = first_keys(lens, q_len, window)
    pools["latent"] = layout == "latent"
    keys, values, table = make_pools(rng, first, lens, heads[1], head_dim, dtype, **pools)
    q = make_queries(rng, (len(lens), q_len, heads[0], head_dim), q_dtype or dtype, q)
    return Problem(q, keys, values, table, lens, window, layout, transposed_v)


def as_pair(ranges):
    return None if ranges is None else (ranges[..., 0], ranges[..., 1])


def picker(rng):
    """Returns a function that draws one of its arguments."""
    return lambda *options: options[rng.integers(len(options))]


def of_logits(options):
    """Returns the options of a call that its oracle takes too."""
    return {name: options[name] for name in options.keys() & {"scale", "soft_cap", "sinks"}}


def make_cache(keys, values, layout="NHD", transposed_v=False):
    if isinstance(keys, DsMlaPool):
        return pa.LatentCache(jnp.asarray(keys.rows()), 512, format="fp8_ds_mla")
    if layout == "latent":
        cache = reference.to_latent(keys, values)
        return jax.tree.map(jnp.asarray, pa.LatentCache(*cache))
    pools = reference.to_layout(keys.stored, values.stored, layout, transposed_v=transposed_v)
    return jax.tree.map(jnp.asarray, pa.PagedKVCache(*pools, keys.scale, values.scale, layout))


def first_keys(lens, q_lens, window):
    return np.maximum(lens - q_lens + 1 - (window or INT32_MAX // 2), 0)


def make_queries(rng, shape, dtype, q=None):
    return np.broadcast_to(2 * rng.standard_normal(shape) if q is None else q, shape).astype(dtype)


def make_pools(
    rng,
    first,
    lens,
    kv_heads,
    head_dim,
    dtype,
    *,
    value_dim=None,
    page_size=16,
    scales=None,
    quantized=FP8,
    poison=np.nan,
    spare_columns=2,
    k=None,
    v=None,
    latent=False,
):
    """Returns keys, values and a page table in which only `[first, lens)` is alive.

    `scales` makes the cache `quantized`, and names the kind of K's and V's scale: "none", "tensor",
    "head" or "token". `k` and `v` map (rng, positions, shape) to real values. With `latent`,
    the values are the first channels of the keys, and so `v` fills those too if no `k` is given.
    A latent's `scales` may also be "ds_mla" or "any ds_mla", for that format.
    """
    live = [np.arange(start, stop) for start, stop in zip(first, lens, strict=True)]
    columns = [np.unique(positions // page_size) for positions in live]

    # The first and last pages stay dead, since that is where clamped indices land.
    num_pages = sum(map(len, columns)) + 3
    free = iter(rng.permutation(np.arange(1, num_pages - 1)))
    width = max(-(-lens.max() // page_size) + spare_columns, 1)
    table = rng.choice([-1, 0, INT32_MAX], (len(lens), width)).astype(np.int32)
    for row, used in zip(table, columns, strict=True):
        row[used] = [next(free) for _ in used]
    positions = np.concatenate(live)
    pages = table[np.repeat(np.arange(len(lens)), list(map(len, live))), positions // page_size]

    def pool(make, dim, kind, gain):
        shape = (len(positions), kv_heads, dim)
        real = np.broadcast_to((make or _normal)(rng, positions, shape), shape)
        scale = _scale(kind, real, gain, rng, largest_of(quantized))
        stored = np.empty((num_pages, page_size, kv_heads, dim), quantized if kind else dtype)
        unscaled = real if scale is None else real / scale[..., None]
        is_int8 = stored.dtype == INT8
        stored[:] = -128 if is_int8 else np.float32(poison).astype(stored.dtype)
        unscaled = np.rint(unscaled).clip(-128, 127) if is_int8 else unscaled
        stored[pages, positions % page_size] = unscaled
        if kind == "token":
            per_token, scale = scale, np.full((num_pages, kv_heads, page_size), poison, np.float32)
            scale[pages, :, positions % page_size] = per_token
        return Pool(stored, scale)

    if scales in ("ds_mla", "any ds_mla"):
        dtype = np.float32
        real = pool(k or v, head_dim, None, 1).stored
        keys = DsMlaPool.of(real, None if scales == "ds_mla" else rng)
        return keys, reference.latent_values(keys, value_dim), table
    if latent:
        keys = pool(k or v, head_dim, scales, 0.25)
        return keys, reference.latent_values(keys, value_dim or head_dim), table
    k_kind, v_kind = (scales, scales) if not isinstance(scales, tuple) else scales
    keys, values = pool(k, head_dim, k_kind, 0.25), pool(v, value_dim or head_dim, v_kind, 0.5)
    return keys, values, table


def _normal(rng, positions, shape):
    return rng.standard_normal(shape, np.float32)


def largest_of(dtype):
    return float((jnp.iinfo if dtype == INT8 else jnp.finfo)(dtype).max)


def _scale(kind, real, gain, rng, largest):
    if kind == "tensor":
        return np.array(gain, np.float32)
    if kind == "head":
        return (gain * rng.uniform(0.1, 2, real.shape[1])).astype(np.float32)
    if kind == "token":
        loose = rng.uniform(1, 8, real.shape[:2])
        return (np.abs(real).max(axis=-1, initial=0) / largest * loose + 1e-36).astype(np.float32)
    return None


def ramp(lens, **keywords):
    """q = 0 and V[t] = t + 1: the output is the mean visible value, and the LSE ln(count)."""
    return make_problem(lens, q=0.0, v=ramp_values, **keywords)


def ramp_values(rng, positions, shape):
    return positions[:, None, None] + 1.0


def hugely_negative_keys(rng, positions, shape):
    """For q = 128, the logits are -262144, plus 0, 1 or 2."""
    k = np.full(shape, -256.0)
    k[..., 0] = (positions % 3)[:, None] / 16
    k[..., 1] = -512
    return k


def real_activations():
    """SmolLM2's own q, k and v, each with a leading axis of three layers."""
    with np.load(pathlib.Path(__file__).parents[1] / "fixtures/smollm2.npz") as file:
        return [file[name].view(BF16) for name in "qkv"]


def as_float(x):
    return np.asarray(x, np.float64)


def assert_same_bits(got, want):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_array_equal(x.view(f"u{x.itemsize}"), y.view(f"u{y.itemsize}"))
