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
    """Returns the checkout's commit, with "-dirty" if it has changes. None if it is no checkout."""
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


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
