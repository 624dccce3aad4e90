"""Compiles the Triton kernels for GPUs that are not at hand: `python -m tests.compile.triton`.

It fails if a launch's buffers do not line up with its kernel's parameters, if a kernel needs more
shared memory than its card has or reads a vectorized pool narrowly, or if `--ptxas` refuses one.
It needs the extra `[triton]`, and no CUDA plugin.
"""

import argparse
import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import triton
from jax._src.lib import gpu_triton

# jax-triton 0.3.1 imports only if the CUDA plugin has put these names here.
with mock.patch.multiple(
    gpu_triton, create=True, get_compute_capability=None, get_serialized_metadata=None
):
    import jax_triton

from pallas_attn.core import backends
from pallas_attn.core.backends import Target
from pallas_attn.parts.triton import launch
from tests.compile import cases
from tests.compile.triton_buffers import misplaced
from tests.support.machine import H100

VERSIONS = (
    f"JAX {jax.__version__}, jax-triton {jax_triton.__version__}, Triton {triton.__version__}"
)

# The KiB that a block may have, from the vendors' documents and not from the code under test.
CARDS = {
    "sm_80": (Target("A100", "8.0", 108), 163),
    "sm_86": (Target("A10", "8.6", 72), 99),
    "sm_90": (H100, 227),
    "sm_100": (Target("B200", "10.0", 148), 227),
    "sm_120": (Target("RTX 5090", "12.0", 170), 99),
    "gfx950": (Target("MI355X", "gfx950", 256), 160),
}

NARROW_LOAD = re.compile(r"ld\.global\.b(8|16)\b")  # In PTX, and so on NVIDIA's cards.


class Kernel(NamedTuple):
    shared_kib: float
    code: str
    misplaced: list[str]


@contextlib.contextmanager
def without_plugin(target):
    """Stands in for the CUDA plugin, and yields the mock that is handed each compiled kernel."""
    call = mock.Mock(**{"return_value.to_proto.return_value": b""})
    plugin = {
        "TritonKernel": lambda *fields: fields,
        "TritonKernelCall": call,
        "create_array_parameter": mock.Mock(),
        "get_arch_details": lambda _: target.compute_capability,
        "get_compute_capability": lambda _: 0,
    }
    with mock.patch.multiple(gpu_triton, create=True, **plugin):
        yield call


def compile_for(target, function, args):
    """Returns a call's lowered program, and its kernels in the order of their launches."""
    platform = "cuda" if target.cuda_capability else "rocm"
    spy = mock.patch.object(launch.Launch, "run", autospec=True, side_effect=launch.Launch.run)
    jax.clear_caches()  # Or a launch that was traced before would not be seen.
    kernels = []
    with backends.tracing_for(target), without_plugin(target) as call:
        with spy as run:
            traced = jax.jit(functools.partial(function, backend="triton")).trace(*args)
        program = traced.lower(lowering_platforms=(platform,))
        for launched, lowered in zip(run.call_args_list, list(call.call_args_list), strict=True):
            shared_bytes, code, ttir = lowered.args[0][3:6]
            faults = misplaced(*launched.args, platform, ttir)
            kernels.append(Kernel(shared_bytes / 1024, str(code), faults))
    return program, kernels


def refusals(ptxas, ptx):
    """Assembles a kernel as JAX would, and returns what ptxas says if it fails."""
    card = re.search(r"(?m)^\.target (\w+)", ptx)[1]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(ptx)
        file.flush()
        command = [ptxas, f"--gpu-name={card}", "--output-file", os.devnull, file.name]
        done = subprocess.run(command, capture_output=True, text=True)
    return [done.stderr.strip()] if done.returncode else []


def notices_swapped_outputs(target):
    """Plants the fault in which KDA's output and pool change places."""
    entry = launch._entry
    with mock.patch.object(launch, "_entry", lambda *args: entry(*args[:-2], args[-1], args[-2])):
        _, (kernel,) = compile_for(target, *cases.TRITON["KDA"])
    return len(kernel.misplaced) == 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="*", default=list(CARDS))
    parser.add_argument("--ptxas", help="assemble NVIDIA's kernels with this program")
    parser.add_argument(
        "--every-config", action="store_true", help="add each that the rule chooses"
    )
    cases.add_part_flag(parser)
    args = parser.parse_args()
    failed = False
    for card in args.cards:
        target, limit = CARDS[card]
        calls = cases.TRITON | (cases.triton_attention(target) if args.every_config else {})
        for name, call in list(calls.items())[args.part]:
            _, kernels = compile_for(target, *call)
            faults = [fault for kernel in kernels for fault in kernel.misplaced]
            if max(kernel.shared_kib for kernel in kernels) > limit:
                faults.append("TOO LARGE")
            if "vectorized" in name and NARROW_LOAD.search(kernels[0].code):
                faults.append("NARROW LOADS")
            if args.ptxas and target.cuda_capability:
                faults += [x for kernel in kernels for x in refusals(args.ptxas, kernel.code)]
            sizes = " and ".join(f"{kernel.shared_kib:.0f}" for kernel in kernels)
            row = f"{VERSIONS}, {card}, {name}: {sizes} of {limit} KiB"
            print(row, *faults, sep="\n  ", flush=True)
            failed |= bool(faults)
    if not notices_swapped_outputs(target):
        sys.exit("The check of the buffers missed a planted fault.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
