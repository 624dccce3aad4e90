"""The self-check: runs each operation on this device and compares it with plain NumPy."""

import argparse
import dataclasses
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from pallas_attn import backends

_LENS, _Q_LENS, _SELECTED = (300, 37, 0), (20, 3, 0), 60
_Q_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 8, 2, 128, 64
_BF16_LIMIT, _FP8_LIMIT = 2.0**-7, 2.0**-4  # Of the error, relative to the largest value.


@dataclasses.dataclass(frozen=True)
class Check:
    """`run(*args)` should give `want`. If `has_kernel`, `run` also takes `backend=`."""

    name: str
    run: Callable[..., Any]
    args: tuple[Any, ...]
    want: np.ndarray
    limit: float
    has_kernel: bool = False
    read: Callable[[Any], Any] = lambda result: result


def _attention_checks() -> Iterator[Check]:
    rng, lens = np.random.default_rng(0), np.array(_LENS)
    width = -(-lens.max() // _PAGE_SIZE)
    table = rng.permutation(len(lens) * width).reshape(len(lens), width)
    requests = np.repeat(np.arange(len(lens)), lens)
    positions = np.concatenate([np.arange(n) for n in lens])
    pages, offsets = table[requests, positions // _PAGE_SIZE], positions % _PAGE_SIZE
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

    def attend_chunks(k: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Each request's last tokens see its keys up to their own."""
        new = np.flatnonzero(positions >= (lens - _Q_LENS)[requests])
        seen = (slice(i - positions[i], i + 1) for i in new)
        return np.array([_attend(x, k[s], v[s]) for x, s in zip(chunks, seen, strict=True)])

    indices = rng.integers(-9, lens[:, None], (len(lens), _SELECTED))  # Negative ones are skipped.

    def chosen(b: int) -> np.ndarray:
        return np.flatnonzero(requests == b)[indices[b][indices[b] >= 0]]

    def planned(q: jax.Array, cache: pa.PagedKVCache, table: Any, lens: Any, **options: Any) -> Any:
        plan = pa.plan_decode(lens, cache, num_q_heads=_Q_HEADS)
        return pa.paged_decode(q, cache, table, plan, **options)

    for name, dtype, limit in (("bf16", jnp.bfloat16, 0), ("FP8", jnp.float8_e4m3fn, _FP8_LIMIT)):
        shape = (table.size, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM)
        cache = pa.PagedKVCache.zeros(*shape, dtype, per_token_scales=name == "FP8")
        new = (k, v, slots)
        yield Check(
            f"append_kv, {name}", pa.append_kv, (cache, *new), np.array([k, v]), limit, read=tokens
        )
        cache = pa.append_kv(cache, *new)
        want = np.array([_attend(q[b], *tokens(cache)[:, requests == b]) for b in range(len(lens))])
        args = (q, cache, table, lens)
        yield Check(f"plan_decode + paged_decode, {name}", planned, args, want, _BF16_LIMIT, True)

        want = np.array([_attend(q[b], *tokens(cache)[:, chosen(b)]) for b in range(len(lens))])
        selection = (q, cache, table, indices)
        yield Check(f"sparse_decode, {name}", pa.sparse_decode, selection, want, _BF16_LIMIT, True)

        want = attend_chunks(*tokens(cache))
        batch = (chunks, cache, table, lens, cu_q_lens)
        yield Check(f"paged_prefill, {name}", pa.paged_prefill, batch, want, _BF16_LIMIT, True)

    packed = functools.partial(pa.prefill, cu_q_lens=cu_q_lens, cu_kv_lens=np.cumsum([0, *lens]))
    yield Check("prefill, packed", packed, (chunks, k, v), attend_chunks(k, v), _BF16_LIMIT, True)

    outs, lses = (
        rng.standard_normal((4, _Q_HEADS, _HEAD_DIM), np.float32),
        rng.normal(size=(4, _Q_HEADS)),
    )
    want = np.einsum("sh,shd->hd", np.exp(lses) / np.exp(lses).sum(axis=0), outs)
    yield Check("merge_states", pa.merge_states, (outs, lses), want, 1e-5, True, lambda r: r[0])


def _kda_checks() -> Iterator[Check]:
    rng, size, heads = np.random.default_rng(0), 70, 2
    q, k, v, a = rng.normal(size=(4, size, heads, _HEAD_DIM)).astype(jnp.bfloat16)
    b, bias = rng.normal(size=(size, heads)).astype(jnp.bfloat16), np.full(a.shape[1:], -3.0)
    pool = rng.standard_normal((2, heads, _HEAD_DIM, _HEAD_DIM), np.float32)
    state, outs = pool[1].astype(np.float64), []
    for token in zip(*(x.astype(np.float64) for x in (q, k, v, a + bias, b)), strict=True):
        out, state = _delta_rule(state, *token)
        outs.append((out, state))

    def check(name: str, function: Any, *args: Any, tokens: int, has_kernel: bool) -> Check:
        """Compares the outputs of so many tokens, followed by the state that they leave."""
        want = np.append([out for out, _ in outs[:tokens]], outs[tokens - 1][1])
        # With no scale, outputs are as large as the state, and so are held to the same limit.
        run = functools.partial(function, A_log=np.zeros(heads), dt_bias=bias, scale=1.0)
        return Check(
            name, run, args, want, _BF16_LIMIT, has_kernel, lambda r: np.append(r[0], r[1][1])
        )

    slot = np.array([1])
    mixed = np.concatenate([x[:1].reshape(1, -1) for x in (q, k, v)], axis=1)
    packed = mixed, a[:1], b[:1], pool, slot
    yield check("kda_packed_decode", pa.kda_packed_decode, *packed, tokens=1, has_kernel=True)
    drafts = *(x[None, :3] for x in (q, k, v, a, b)), pool, slot
    yield check("kda_decode, 3 tokens", pa.kda_decode, *drafts, tokens=3, has_kernel=True)
    prompt = q, k, v, a, b, pool, slot, np.array([0, size])
    yield check("kda_prefill", pa.kda_prefill, *prompt, tokens=size, has_kernel=False)


def _delta_rule(state: np.ndarray, *token: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Takes a step on `[HV, V, K]` states with A_log = 0, where the decay is 1 - sigmoid(gate)."""
    q, k, v, gate, b = token
    q, k = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (q, k))
    state = state / (1 + np.exp(gate))[:, None]
    correction = (v - np.einsum("hvk,hk->hv", state, k)) / (1 + np.exp(-b))[:, None]
    state = state + correction[:, :, None] * k[:, None]
    return np.einsum("hvk,hk->hv", state, q), state


def _attend(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    k, v = (np.repeat(x, _Q_HEADS // _KV_HEADS, axis=1) for x in (k, v))
    weights = np.exp(np.einsum("hd,shd->hs", q.astype(np.float64), k) / _HEAD_DIM**0.5)
    return np.einsum("hs,shd->hd", weights / weights.sum(axis=1, keepdims=True), v)


def _report(check: Check, backend: str, label: str, repeats: int) -> bool:
    """Prints one row, and returns whether it passed."""
    run = jax.jit(functools.partial(check.run, backend=backend) if check.has_kernel else check.run)
    args = jax.device_put(check.args)
    seconds = []
    for _ in range(repeats):  # The first one compiles, which a median of several leaves out.
        start = time.perf_counter()
        result = jax.block_until_ready(run(*args))
        seconds.append(time.perf_counter() - start)
    got, want = np.asarray(check.read(result), np.float64), check.want.astype(np.float64)
    error = np.abs(got - want).max() / np.abs(want).max()
    passed = bool(error <= check.limit)
    verdict = "ok" if passed else f"FAILED: the limit is {check.limit:.1e}"
    milliseconds = 1e3 * statistics.median(seconds)
    print(f"{check.name:34}{label:22}{error:8.1e}{milliseconds:10.3f} ms  {verdict}", flush=True)
    return passed


def main(argv: list[str] | None = None) -> int:
    """Returns 0 if every check passes."""
    argparse.ArgumentParser(prog="python -m pallas_attn", description=__doc__).parse_args(argv)
    target = backends.current_target()
    print(f"pallas_attn {pa.__version__} with JAX {jax.__version__} on {target.kind}")
    if target.interpret:
        print("No GPU: calls use XLA. Any kernel below is checked in a slow interpreter.")
    kernels = []
    for kernel in backends.KERNELS:
        if obstacle := backends.obstacle(kernel, target):
            print(f"The {kernel} back end does not run here: {obstacle}.")
        else:
            kernels.append(kernel)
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
