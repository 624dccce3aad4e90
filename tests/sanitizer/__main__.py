"""Runs tests on a Hopper GPU under a tool of NVIDIA's compute-sanitizer, and lists what it finds.

It first runs kernels with planted faults, and fails if the tool misses one.
"""

import argparse
import os
import subprocess
import sys
import tempfile

from tests.sanitizer.findings import count_findings

# For each tool, the kernels of planted.py and what it must say of them.
PLANTED = {
    "memcheck": {
        "read_past_an_argument": "Invalid __global__ read",
        "write_past_an_intermediate": "Invalid __global__ write",
    },
    "racecheck": {"swap_rows_with_no_barrier": "hazard detected"},
}

OPTIONS = {
    "memcheck": (
        "--padding=4096",  # Or an overrun could land in the next array.
        "--kernel-name-exclude=kns=scatter",  # XLA's idle threads load an index too, and drop it.
    ),
    "racecheck": ("--racecheck-report=hazard",),  # The default report leaves out the planted race.
}
_EVERY_REPORT_BRIEFLY = "--print-limit=0", "--show-backtrace=no", "--report-api-errors=no"

# memcheck knows the bounds of allocations alone, so each array must be one, and no larger.
_XLA_FLAGS = (
    "--xla_gpu_experimental_vmm_disabled=true",  # Or each is rounded up to megabytes.
    "--xla_multiheap_size_constraint_per_heap=1",  # Or a program's intermediates share one.
)
ENVIRONMENT = os.environ | {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
    "XLA_FLAGS": " ".join([*_XLA_FLAGS, os.environ.get("XLA_FLAGS", "")]),
    "TF_CPP_MIN_LOG_LEVEL": "2",  # XLA warns of each array that outgrows a heap of one byte.
}


def sanitize(tool, *module_and_args, **keywords):
    """Runs a Python module under a tool. Returns the ended process, and the findings."""
    with tempfile.NamedTemporaryFile("r") as log:
        options = [f"--tool={tool}", f"--log-file={log.name}", *_EVERY_REPORT_BRIEFLY]
        program = [sys.executable, "-m", *module_and_args]
        command = ["compute-sanitizer", *options, *OPTIONS[tool], *program]
        process = subprocess.run(command, env=ENVIRONMENT, **keywords)
        return process, count_findings(log)


def check_planted_faults(tool):
    for fault, report in PLANTED[tool].items():
        process, findings = sanitize(tool, "tests.sanitizer.planted", fault, stderr=subprocess.PIPE)
        if not any(report in x.what and not x.is_harmless for x in findings):
            sys.exit(f"{process.stderr.decode()}{tool} missed {fault}. It found {list(findings)}.")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sanitizer", description=__doc__)
    parser.add_argument("tool", choices=PLANTED)
    parser.add_argument("pytest_args", nargs=argparse.REMAINDER)
    args = parser.parse_args()

    check_planted_faults(args.tool)
    tests, findings = sanitize(args.tool, "pytest", *args.pytest_args)
    faults = {x: count for x, count in findings.items() if not x.is_harmless}
    for fault, count in faults.items():
        print(f"{count} times: {fault.what}", *fault.places, sep="\n  ")
    print(f"{args.tool} found {len(faults)} faults.")
    sys.exit(tests.returncode or bool(faults))


if __name__ == "__main__":
    main()
