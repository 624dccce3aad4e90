"""The self-check: runs each operation on this device and compares it with plain NumPy.

Its cases reach every launch that writes in place, since new versions of JAX and jax-triton can get
those wrong with no error. Pools are donated, as in a server, and compared whole.
"""

import argparse
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from pallas_attn.core import backends

_LENS, _Q_LENS, _SELECTED = (300, 37, 0), (20, 3, 0), 60
_LONG_LENS = (1100, 37, 0)  # Prefill splits the first of these, and merges it in among the others.
_Q_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 8, 2, 128, 64
_LATENT, _WIDTH, _LATENT_SCALE = 512, 576, 0.05
_BF16_LIMIT, _FP8_LIMIT = 2.0**-7, 2.0**-4  # Of the error, relative to the largest value.

_Results = tuple[np.ndarray, np.ndarray]  # The output and the log-sum-exp.


@dataclasses.dataclass(frozen=True)
class Check:
    """`read(run(*args))` should give `want`: an array, or a tuple of them.

    Attributes:
      has_kernel: Whether `run` also takes `backend=`.
      donated: The place in `args` of a pool that is updated in place.
    """

    name: str
    run: Callable[..., Any]
    args: tuple[Any, ...]
    want: Any
    limit: float
    has_kernel: bool = False
    read: Callable[[Any], Any] = lambda result: result
    donated: int | None = None


def _attention_checks() -> Iterator[Check]:
    rng = np.random.default_rng(0)
    lens = np.array(_LENS)
    width = -(-lens.max() // _PAGE_SIZE)
    table = rng.permutation(len(lens) * width).reshape(len(lens), width)
    requests = np.repeat(np.arange(len(lens)), lens)
    positions = np.concatenate([np.arange(n) for n in lens])
    pages = table[requests, positions // _PAGE_SIZE]
    offsets = positions % _PAGE_SIZE
    slots = pages * _PAGE_SIZE + offsets
    find = functools.partial(pa.token_slots, page_size=_PAGE_SIZE)
    yield Check("token_slots", find, (table, requests, positions), slots, limit=0)

    q = rng.normal(size=(len(lens), _Q_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)
    k, v = rng.normal(size=(2, len(slots), _KV_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)

    def tokens(cache: pa.PagedKVCache) -> np.ndarray:
        """Returns the real keys and values, as [2, tokens, Hkv, D]."""
        stored = np.array([cache.k, cache.v]).astype(np.float64)[:, pages, offsets]
        if cache.k_scale is None:
            return stored
        scales = np.array([cache.k_scale, cache.v_scale]).swapaxes(2, 3)[:, pages, offsets]
        return stored * scales[..., None]

    cu_q_lens = np.cumsum([0, *_Q_LENS])
    chunks = rng.normal(size=(cu_q_lens[-1], _Q_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)

    indices = rng.integers(-9, lens[:, None], (len(lens), _SELECTED))  # Negative ones are skipped.

    def chosen(b: int) -> np.ndarray:
        return np.flatnonzero(requests == b)[indices[b][indices[b] >= 0]]

    def planned(q: jax.Array, cache: pa.PagedKVCache, table: Any, lens: Any, **options: Any) -> Any:
        plan = pa.plan_decode(lens, cache, num_q_heads=_Q_HEADS)
        return pa.paged_decode(q, cache, table, plan, **options)

    for name, dtype, limit in (("bf16", jnp.bfloat16, 0), ("FP8", jnp.float8_e4m3fn, _FP8_LIMIT)):
        shape = (table.size, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM)
        cache = pa.PagedKVCache.zeros(*shape, dtype, per_token_scales=name == "FP8")
        new = (cache, k, v, slots)
        stored = np.array([k, v])
        yield Check(f"append_kv, {name}", pa.append_kv, new, stored, limit, read=tokens, donated=0)
        cache = pa.append_kv(*new)

        want = _attend_each(q, [tokens(cache)[:, requests == b] for b in range(len(lens))])
        args = (q, cache, table, lens)
        yield _attention(f"plan_decode + paged_decode, {name}", planned, args, want)
        split = functools.partial(pa.paged_decode, split_size=128)  # It cuts only one request.
        yield _attention(f"paged_decode, split, {name}", split, args, want)

        want = _attend_each(q, [tokens(cache)[:, chosen(b)] for b in range(len(lens))])
        selection = (q, cache, table, indices)
        yield _attention(f"sparse_decode, {name}", pa.sparse_decode, selection, want)

        want = _attend_chunks(chunks, tokens(cache), _LENS)
        batch = (chunks, cache, table, lens, cu_q_lens)
        yield _attention(f"paged_prefill, {name}", pa.paged_prefill, batch, want)

    yield from _latent_checks(table, slots)

    long = rng.normal(size=(2, sum(_LONG_LENS), _KV_HEADS, _HEAD_DIM)).astype(jnp.bfloat16)
    packing = {"cu_q_lens": cu_q_lens, "cu_kv_lens": np.cumsum([0, *_LONG_LENS])}
    packed: Any = functools.partial(pa.prefill, **packing)
    want = _attend_chunks(chunks, long, _LONG_LENS)
    yield _attention("prefill, packed, split", packed, (chunks, *long), want)

    outs = rng.standard_normal((4, _Q_HEADS, _HEAD_DIM), np.float32)
    lses = rng.normal(size=(4, _Q_HEADS))
    total = np.exp(lses).sum(axis=0)
    want = np.einsum("sh,shd->hd", np.exp(lses) / total, outs), np.log(total)
    yield Check("merge_states", pa.merge_states, (outs, lses), want, 1e-5, has_kernel=True)


def _latent_checks(table: np.ndarray, slots: np.ndarray) -> Iterator[Check]:
    """Mosaic has one kind of CTA for few heads, and another for many."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(len(slots), _WIDTH)).astype(jnp.bfloat16)
    cache = pa.LatentCache.zeros(table.size, _PAGE_SIZE, _WIDTH, jnp.bfloat16, value_dim=_LATENT)

    def stored(cache: pa.LatentCache) -> np.ndarray:
        return np.asarray(cache.rows).reshape(-1, _WIDTH)[slots]

    new = (cache, rows, slots)
    yield Check("append_latent", pa.append_latent, new, rows, limit=0, read=stored, donated=0)
    batch = (pa.append_latent(*new), table, np.array(_LENS))
    tokens = np.array([rows, rows])[:, :, None]

    def check(name: str, function: Any, args: tuple[Any, ...], want: _Results) -> Check:
        out, lse = want
        run = functools.partial(function, scale=_LATENT_SCALE)
        return _attention(name, run, args, (out[..., :_LATENT], lse))

    for heads in (8, 32):
        q = rng.normal(size=(len(_LENS), heads, _WIDTH)).astype(jnp.bfloat16)
        want = _attend_each(q, np.split(tokens, np.cumsum(_LENS)[:-1], axis=1), _LATENT_SCALE)
        yield check(f"paged_decode, latent, {heads} heads", pa.paged_decode, (q, *batch), want)

    cu_q_lens = np.cumsum([0, *_Q_LENS])
    q = rng.normal(size=(cu_q_lens[-1], 2, _WIDTH)).astype(jnp.bfloat16)
    want = _attend_chunks(q, tokens, _LENS, _LATENT_SCALE)
    yield check("paged_prefill, latent", pa.paged_prefill, (q, *batch, cu_q_lens), want)


def _attention(name: str, function: Any, args: tuple[Any, ...], want: _Results) -> Check:
    run = functools.partial(function, return_lse=True)
    return Check(name, run, args, want, _BF16_LIMIT, has_kernel=True)


def _kda_checks() -> Iterator[Check]:
    rng = np.random.default_rng(0)
    size = 70
    heads = 2
    q, k, v, a = rng.normal(size=(4, size, heads, _HEAD_DIM)).astype(jnp.bfloat16)
    b = rng.normal(size=(size, heads)).astype(jnp.bfloat16)
    bias = np.full(a.shape[1:], -3.0)
    pool = rng.standard_normal((4, heads, _HEAD_DIM, _HEAD_DIM), np.float32)
    state = pool[1].astype(np.float64)
    outs = []
    for token in zip(*(x.astype(np.float64) for x in (q, k, v, a + bias, b)), strict=True):
        out, state = _delta_rule(state, *token)
        outs.append((out, state))

    def check(name: str, function: Any, *args: Any, kept: dict[int, int]) -> Check:
        """`kept` says which token's state each slot gets. The other slots must not change."""
        written = pool.astype(np.float64)
        for slot, token in kept.items():
            written[slot] = outs[token][1]
        want = np.array([out for out, _ in outs[: max(kept.values()) + 1]]), written
        # With no scale, outputs are as large as the state.
        run = functools.partial(function, A_log=np.zeros(heads), dt_bias=bias, scale=1.0)
        has_kernel = function is not pa.kda_prefill
        donated = next(i for i, x in enumerate(args) if x is pool)
        return Check(name, run, args, want, _BF16_LIMIT, has_kernel, donated=donated)

    mixed = np.concatenate([x[:1].reshape(1, -1) for x in (q, k, v)], axis=1)
    packed = mixed, a[:1], b[:1], pool, np.array([1])
    yield check("kda_packed_decode", pa.kda_packed_decode, *packed, kept={1: 0})
    drafts = *(x[None, :3] for x in (q, k, v, a, b)), pool, np.array([[1, 3, 0]])
    yield check("kda_decode, 3 drafts", pa.kda_decode, *drafts, kept={1: 0, 3: 1, 0: 2})
    prompt = q, k, v, a, b, pool, np.array([1]), np.array([0, size])
    yield check("kda_prefill", pa.kda_prefill, *prompt, kept={1: size - 1})


def _delta_rule(state: np.ndarray, *token: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Takes a step on `[HV, V, K]` states with A_log = 0, where the decay is 1 - sigmoid(gate)."""
    q, k, v, gate, b = token
    q, k = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (q, k))
    state = state / (1 + np.exp(gate))[:, None]
    correction = (v - np.einsum("hvk,hk->hv", state, k)) / (1 + np.exp(-b))[:, None]
    state = state + correction[:, :, None] * k[:, None]
    return np.einsum("hvk,hk->hv", state, q), state


def _attend_chunks(
    q: np.ndarray, tokens: np.ndarray, lens: tuple[int, ...], scale: float = _HEAD_DIM**-0.5
) -> _Results:
    """Each request's last `_Q_LENS` tokens see its keys up to their own."""
    seen = [
        tokens[:, stop - length : last + 1]
        for stop, length, q_len in zip(np.cumsum(lens), lens, _Q_LENS, strict=True)
        for last in range(stop - q_len, stop)
    ]
    return _attend_each(q, seen, scale)


def _attend_each(q: np.ndarray, seen: list[np.ndarray], scale: float = _HEAD_DIM**-0.5) -> _Results:
    """Attends each token of `q` to its own `[2, keys, Hkv, D]` keys and values."""
    outs = []
    lses = []
    for query, tokens in zip(q.astype(np.float64), seen, strict=True):
        k, v = np.repeat(tokens.astype(np.float64), len(query) // tokens.shape[2], axis=2)
        logits = np.einsum("hd,shd->hs", query, k) * scale
        lses.append(np.logaddexp.reduce(logits, axis=1))
        outs.append(np.einsum("hs,shd->hd", np.exp(logits - lses[-1][:, None]), v))
    return np.array(outs), np.array(lses)


def _error(got: Any, want: np.ndarray) -> float:
    """Returns the largest error, relative to the largest value. Equal infinities have none."""
    got = np.asarray(got, np.float64).reshape(want.shape)
    want = want.astype(np.float64)
    differs = got != want
    return np.abs(got[differs] - want[differs]).max(initial=0) / np.abs(want[want > -np.inf]).max()


def _measure(check: Check, backend: str, repeats: int) -> tuple[float, float]:
    """Returns a check's error, and its time in seconds."""
    function = functools.partial(check.run, backend=backend) if check.has_kernel else check.run
    run = jax.jit(function, donate_argnums=check.donated)
    seconds = []
    for _ in range(repeats):  # The first one compiles, which a median of several leaves out.
        args = jax.block_until_ready(jax.tree.map(jnp.array, check.args))  # Copies, to donate.
        start = time.perf_counter()
        result = jax.block_until_ready(run(*args))
        seconds.append(time.perf_counter() - start)
    errors = jax.tree.leaves(jax.tree.map(_error, check.read(result), check.want))
    return np.max(errors), statistics.median(seconds)


def _report(check: Check, backend: str, label: str, repeats: int) -> bool:
    """Prints one row, and returns whether it passed."""
    row = f"{check.name:34}{label:22}"
    try:
        error, seconds = _measure(check, backend, repeats)
    except Exception as fault:  # The other rows show which back end still works.
        print(f"{row}FAILED: {type(fault).__name__}: {fault}", flush=True)
        return False
    passed = bool(error <= check.limit)
    verdict = "ok" if passed else f"FAILED: the limit is {check.limit:.1e}"
    print(f"{row}{error:8.1e}{1e3 * seconds:10.3f} ms  {verdict}", flush=True)
    return passed


def main(argv: list[str] | None = None) -> int:
    """Returns 0 if every check passes."""
    parser = argparse.ArgumentParser(prog="python -m pallas_attn", description=__doc__)
    parser.add_argument(
        "--full", action="store_true", help="with no GPU, check the kernels in an interpreter too"
    )
    args = parser.parse_args(argv)
    target = backends.current_target()
    print(f"pallas_attn {pa.__version__} with JAX {jax.__version__} on {target.kind}")
    candidates = backends.KERNELS
    if target.interpret and args.full:
        print("No GPU: calls use XLA. Any kernel below is checked in a slow interpreter.")
    elif target.interpret:
        print("No GPU: calls use XLA. With --full, the kernels are interpreted too, in minutes.")
        candidates = ()
    kernels = []
    for kernel in candidates:
        if reason := backends.unavailable(kernel, target):
            print(f"The {kernel} back end does not run here: {reason}.")
        else:
            kernels.append(kernel)
    if "triton" in kernels:
        print("With", " and ".join(f"{x} {metadata.version(x)}" for x in ("jax-triton", "triton")))
    print(f"\n{'operation':34}{'back end':22}{'error':>8}{'time':>13}")
    passed = []
    for check in (*_attention_checks(), *_kda_checks()):
        for kernel in kernels if check.has_kernel else ():
            label, repeats = (f"{kernel}, interpreted", 1) if target.interpret else (kernel, 20)
            passed.append(_report(check, kernel, label, repeats))
        passed.append(_report(check, "xla", "xla", repeats=20))
    print("\nErrors are relative to the largest value. Times are wall-clock, with dispatch.")
    print("All checks passed." if all(passed) else f"{passed.count(False)} checks FAILED.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
