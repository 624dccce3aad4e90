"""Compiles each of Mosaic's configs for an H100 with no GPU: `python -m tests.compile.mosaic`.

It fails on a spill, a serialised WGMMA, an in-place kernel that XLA has fused, a launch too many,
too much scratch, or a gathered batch. It also plants a spill and a fusion, and fails if it would
miss them.

It needs jax-cuda13-plugin and jax-cuda13-pjrt at JAX's version, and nvidia-cuda-nvcc. It is not a
pytest module because it sets up JAX's environment before importing it.
"""

import argparse
import collections
import functools
import os
import pathlib
import re
import sys
import tempfile
from unittest import mock

os.environ.update(JAX_PLATFORMS="cpu", MOSAIC_GPU_DUMP_PTXAS="1")

import jax
import nvidia
from jax.experimental import topologies

from pallas_attn.core import backends
from pallas_attn.parts.mosaic import launch
from pallas_attn.parts.mosaic.config import Registers
from tests.compile import cases
from tests.support import call_shapes
from tests.support.machine import H100

H100_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 threads_per_warp: 32
  threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 80000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
}"""

# The pass that fuses in-place kernels. JAX 0.11.0 has it off by default.
WITH_FUSION = {"xla_gpu_enable_dynamic_slice_fusion": True}


def compile_with_log(lowered):
    """Returns the program, and the log that ptxas prints. A dump folder is far slower."""
    sys.stdout.flush()
    stdout = os.dup(1)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 1)
        try:
            compiled = lowered.compile(WITH_FUSION)
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        log.seek(0)
        return compiled, log.read()


def faults_in(log, may_spill=0):
    """Returns the lines of a ptxas log that report lost performance."""
    spills = re.finditer(r".*\b(\d+) bytes spill stores.*", log)
    too_many = [found[0] for found in spills if int(found[1]) > may_spill]
    return too_many + re.findall(r".*Potential Performance Loss.*", log)


def fused_in_place_kernels(hlo):
    """XLA's dynamic-slice fusion gives such a kernel an output buffer that is not its input."""
    fusions = re.findall(r"(?ms)^%dynamic.slice.fusion.*?^}", hlo)
    return ["an in-place kernel was fused" for x in fusions if "output_to_operand_aliasing" in x]


def other_work(hlo):
    """Lists the operations of a program, beside one kernel, that cost a launch or a copy."""
    entry = hlo[hlo.index("\nENTRY ") :]
    found = collections.Counter(re.findall(r"(?m)^ .* = .*?[)}\]] ([a-z-]+)\(%", entry))
    found["custom-call"] -= 1
    free = ("bitcast", "tuple", "get-tuple-element")
    return [f"{count} more {op}" for op, count in found.items() if count and op not in free]


@functools.cache
def h100():
    # A system ptxas would win over the one that users get with jax[cuda13].
    toolkit = next(p for root in nvidia.__path__ for p in pathlib.Path(root).glob("cu13"))
    os.environ.update(CUDA_HOME=str(toolkit), PATH=f"{toolkit / 'bin'}:{os.environ['PATH']}")
    gpu = topologies.get_topology_desc(platform="cuda", target_config=H100_CONFIG, topology="1x1x1")
    return jax.NamedSharding(jax.sharding.Mesh(gpu.devices, ("x",)), jax.P())


def lower(function, args, backend, donated):
    args = jax.tree.map(lambda x: call_shapes.spec(x.shape, x.dtype, sharding=h100()), args)
    program = jax.jit(functools.partial(function, backend=backend), donate_argnums=donated)
    with backends.tracing_for(H100):
        return program.lower(*args)


def check(function, args, *, backend="mosaic", single_launch=False, may_spill=0):
    """Compiles a call. Returns each kernel's registers, and the faults."""
    compiled, log = compile_with_log(lower(function, args, backend, 0 if single_launch else None))
    hlo = compiled.as_text()
    registers = re.findall(r"Used (\d+) registers", log)
    faults = faults_in(log, may_spill) + fused_in_place_kernels(hlo)
    return registers, faults + (other_work(hlo) if single_launch else [])


def scratch_faults():
    """Holds KDA prefill of 32 heads to its bounds on temporary memory. The pool has 2048 MiB."""
    faults = []
    for backend, size, tokens, limit in (
        ("mosaic", 1, 8192, 400),
        ("mosaic", 954, 8192, 400),
        ("mosaic", 1024, 2**19, 1024),
        ("xla", 1, 64, 100),
    ):
        function, args = call_shapes.kda_prefill(size, tokens, (32, 32), (128, 128))
        compiled, _ = compile_with_log(lower(function, args, backend, donated=0))
        used = compiled.memory_analysis().temp_size_in_bytes / 2**20
        call = f"KDA prefill in {backend} of {size} requests, {tokens} tokens"
        print(f"{call}: {used:.0f} of {limit} MiB")
        faults += [f"{call} takes too much memory"] * (used > limit)
    return faults


def sharding_faults():
    """Holds dense prefill on four GPUs to one shard's rows each, with no exchange."""
    gpus = topologies.get_topology_desc(
        platform="cuda", target_config=H100_CONFIG, topology="1x1x4"
    )
    mesh = jax.make_mesh(
        (2, 2), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2, devices=gpus.devices
    )
    by_batch_and_head = jax.NamedSharding(mesh, jax.P("x", None, "y"))
    function, args = call_shapes.prefill(512, (8, 2), 64)
    args = [call_shapes.spec(x.shape, x.dtype, sharding=by_batch_and_head) for x in args]
    with backends.tracing_for(H100):
        hlo = compile_with_log(jax.jit(function).lower(*args))[0].as_text()
    is_sharded = re.search(r"= bf16\[2048,64\].*mosaic_gpu", hlo) and "all-gather" not in hlo
    return [] if is_sharded else ["A sharded dense batch was gathered."]


def notices_a_spill():
    """Leaves a consumer too few registers for its accumulators."""
    starved = call_shapes.variant("mosaic", registers=Registers(consumer=160, producer=40))
    call = call_shapes.prefill(256, (2, 2), 256)
    _, faults = check(*call, backend=starved)
    return any("spill" in fault for fault in faults)


def notices_a_fusion():
    """Takes away the barrier that keeps XLA from fusing an in-place kernel."""
    jax.clear_caches()
    with mock.patch.object(launch, "shield", lambda tree: tree):
        _, faults = check(*cases.mosaic()["decode, stacked"])
    jax.clear_caches()
    return any("fused" in fault for fault in faults)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='take the calls that contain this, as "D 128"')
    cases.add_part_flag(parser)
    args = parser.parse_args()
    calls = {name: call for name, call in cases.mosaic().items() if args.only in name}
    is_whole = args.part.step == 1
    if not calls:
        parser.error(f"--only {args.only!r} matches none of {list(cases.mosaic())}.")

    failed = False
    for name, call in list(calls.items())[args.part]:
        limits = {
            "single_launch": name in cases.SINGLE_LAUNCHES,
            "may_spill": cases.SPILLS.get(name, 0),
        }
        registers, faults = check(*call, **limits)
        faults += [] if registers else ["ptxas left no log"]
        row = f"JAX {jax.__version__}, {name}: {' and '.join(registers)} registers"
        print(row, *faults, sep="\n  ", flush=True)
        failed |= bool(faults)
    if is_whole and any("KDA prefill" in name for name in calls) and (faults := scratch_faults()):
        sys.exit("\n".join(faults))
    if is_whole and not args.only and (faults := sharding_faults()):
        sys.exit("\n".join(faults))
    if not notices_a_spill():
        sys.exit("The check missed a planted spill.")
    if not notices_a_fusion():
        sys.exit("The check missed a planted fusion.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
