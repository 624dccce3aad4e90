"""Compiles the Triton kernels for five GPUs with none at hand: `python -m tests.compile_triton`.

It fails if one needs more shared memory than its card has, or reads a vectorized pool narrowly.
It needs the extra `[triton]`, and jax-cuda13-plugin at JAX's version.
"""

import argparse
import functools
import os
import re
import sys
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax_triton
import triton
from jax._src.lib import gpu_triton

from pallas_attn import backends
from pallas_attn.backends import Target
from tests.call_shapes import decode, extras, kda, merge, paged_prefill, prefill, sparse
from tests.machine import H100
from tests.problems import BF16, FP8, FP16, FP32

VERSIONS = f"jax-triton {jax_triton.__version__}, Triton {triton.__version__}"

# The KiB that a block may have, from the vendors' documents and not from the code under test.
CARDS = {
    "sm_80": (Target("A100", "8.0", 108), 163),
    "sm_86": (Target("A10", "8.6", 72), 99),
    "sm_90": (H100, 227),
    "sm_100": (Target("B200", "10.0", 148), 227),
    "gfx950": (Target("MI355X", "gfx950", 256), 160),
}

CONFIGURATIONS = {
    "decode": decode(64, 1, (32, 8), 128, 16, BF16, BF16),
    "decode, FP8, every option": decode(200, 4, (16, 1), 128, 128, BF16, FP8, **extras(16)),
    "decode, float32, D 256": decode(1, 1, (24, 4), 256, 64, FP32, FP32),
    "sparse, D 256": sparse(16, (6, 1), 256, 784, FP16, FP16),
    "prefill, D 64": prefill(4096, (32, 4), 64),
    "paged prefill, D 96, vectorized": paged_prefill((32, 8), 96, 16, BF16, BF16, "vectorized"),
    "decode, vectorized, large pages": decode(1, 1, (8, 2), 128, 64, BF16, BF16, "vectorized"),
    "merge": merge(3, 8192, 32, 80),
    "KDA": kda(32, 4, (128, 128), "vk", FP32),
}

# Two blocks share a core only while Triton obeys a staggered loop's latencies.
TIGHTER_LIMITS = {("sm_90", "decode, FP8, every option"): 113}

NARROW_LOAD = re.compile(r"ld\.global\.b(8|16)\b")  # In PTX, and so on NVIDIA's cards.


def compile_for(target, function, args):
    """Returns the shared bytes and the code of each kernel that a call compiles."""
    kernels, make = [], gpu_triton.TritonKernel

    def record(name, num_warps, num_ctas, shared_bytes, code, *rest):
        kernels.append((shared_bytes, str(code)))
        return make(name, num_warps, num_ctas, shared_bytes, code, *rest)

    amd = {"get_arch_details": lambda _: target.compute_capability}
    amd["get_compute_capability"] = lambda _: 0
    with backends.tracing_for(target), mock.patch.multiple(gpu_triton, TritonKernel=record, **amd):
        traced = jax.jit(functools.partial(function, backend="triton")).trace(*args)
        traced.lower(lowering_platforms=("cuda" if target.cuda_capability else "rocm",))
    return kernels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", default=list(CARDS))
    failed = False
    for card in parser.parse_args().cards:
        target, room = CARDS[card]
        for name, call in CONFIGURATIONS.items():
            limit = TIGHTER_LIMITS.get((card, name), room)
            kernels = compile_for(target, *call)
            sizes = [size / 1024 for size, _ in kernels]
            too_large = max(sizes) > limit
            narrow = "vectorized" in name and bool(NARROW_LOAD.search(kernels[0][1]))
            failed |= too_large or narrow
            print(
                f"{VERSIONS}, {card}, {name}:",
                " and ".join(f"{size:.0f}" for size in sizes),
                f"of {limit} KiB" + ": TOO LARGE" * too_large + ": NARROW LOADS" * narrow,
                flush=True,
            )
    sys.exit(failed)


if __name__ == "__main__":
    main()
