"""What a run was measured on."""

import datetime
import importlib.metadata
import pathlib
import platform
import re
import subprocess
from typing import Any

import jax

import pallas_attn as pa
from pallas_attn.core import backends

ROOT = pathlib.Path(__file__).parents[1]


def describe() -> dict[str, Any]:
    """Returns the fields that head a file of results."""
    return {
        "commit": commit(),
        "device": jax.devices()[0].device_kind,
        "date": datetime.date.today().isoformat(),
        "versions": versions(),
    }


def commit() -> str | None:
    """Returns the checkout's commit, or None if it is no checkout.

    It ends in "-dirty" if more has changed than the records.
    """
    name = _git("rev-parse", "--short", "HEAD")
    changes = _git("diff", "--name-only", "HEAD", "--", ":!bench/results")
    return f"{name}-dirty" if changes else name or None


def is_clean(commit: str | None) -> bool:
    """Whether anyone can check out what a run measured."""
    return commit is not None and not commit.endswith("-dirty")


def _git(*args: str) -> str:
    return subprocess.run(["git", *args], cwd=ROOT, capture_output=True, text=True).stdout.strip()


def load_kernels() -> None:
    """Imports each back end, without which its programs do not load, or says why it cannot run."""
    for kernel in backends.KERNELS:
        if reason := backends.unavailable(kernel, backends.current_target()):
            print(f"The {kernel} back end is left out: {reason}.")


def versions() -> dict[str, str]:
    """Returns the versions of everything that affects the times."""
    found = {"pallas_attn": pa.__version__, "python": platform.python_version()}
    for package in importlib.metadata.distributions():
        if re.fullmatch(
            r"jax|jaxlib|jax.triton|fla.core|jax.linear.attention|flashinfer.python|triton"
            r"|google.tunix|nvidia.(cudnn|cuda.runtime)(.cu\d+)?",
            package.name,
        ):
            found.setdefault(package.name, package.version)  # The first is the one imported.
    return dict(sorted(found.items()))
