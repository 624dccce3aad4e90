"""The self-check: runs each operation on this device and compares it with plain NumPy.

Its cases reach every launch that writes in place, since new versions of JAX and jax-triton can get
those wrong with no error. Pools are donated, as in a server, and compared whole.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_attn as pa
from pallas_attn.core import backends
from pallas_attn.self_check import attention, hybrid, sparse, training
from pallas_attn.self_check.check import Check


def _checks() -> Iterator[Check]:
    yield from attention.checks()
    yield from sparse.checks()
    yield from hybrid.checks()
    yield from training.checks()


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
    return float(np.max(errors)), statistics.median(seconds)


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
    for check in _checks():
        for kernel in kernels if check.has_kernel else ():
            label, repeats = (f"{kernel}, interpreted", 1) if target.interpret else (kernel, 20)
            passed.append(_report(check, kernel, label, repeats))
        passed.append(_report(check, "xla", "xla", repeats=20))
    print("\nErrors are relative to the largest value. Times are wall-clock, with dispatch.")
    print("All checks passed." if all(passed) else f"{passed.count(False)} checks FAILED.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
