"""What a run was measured on."""

import datetime
import importlib.metadata
import platform
import re
from typing import Any

import jax

import pallas_attn as pa


def describe() -> dict[str, Any]:
    """Returns the fields that head a file of results."""
    device, date = jax.devices()[0].device_kind, datetime.date.today().isoformat()
    return {"device": device, "date": date, "versions": versions()}


def versions() -> dict[str, str]:
    """Returns the versions of everything that affects the times."""
    found = {"pallas_attn": pa.__version__, "python": platform.python_version()}
    for package in importlib.metadata.distributions():
        if re.fullmatch(
            r"jax|jaxlib|jax.triton|fla.core|flashinfer.python|triton"
            r"|nvidia.(cudnn|cuda.runtime)(.cu\d+)?",
            package.name,
        ):
            found.setdefault(package.name, package.version)  # The first is the one imported.
    return dict(sorted(found.items()))
