"""Makes a virtual environment with the newest Python found, and installs this checkout in it.

It runs on any python3 from 3.8, with nothing installed.
"""

from __future__ import annotations

import argparse
import os
import pathlib
import re
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parents[1]
OLDEST = (3, 11)
# Prints the version of a released Python that can make environments, and fails on any other.
PROBE = "import ensurepip, sys; v = sys.version_info; assert v[3] == 'final'; print(*v[:3])"


def output_of(*command: str | pathlib.Path) -> str:
    """Returns what a command prints, or "" if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def find_pythons() -> dict[tuple[int, ...], pathlib.Path]:
    """Looks on PATH and under pyenv, whose shims hide the versions that are not selected."""
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT") or pathlib.Path.home() / ".pyenv")
    folders = [*map(pathlib.Path, os.get_exec_path()), *pyenv.glob("versions/3.*/bin")]
    paths = [path for folder in folders for path in folder.glob("python3*")]
    found = {}
    for path in [pathlib.Path(sys.executable), *paths]:
        if re.fullmatch(r"python(3(\.\d+)?)?", path.name) and (
            text := output_of(path, "-c", PROBE)
        ):
            found[tuple(map(int, text.split()))] = path
    return found


def cuda_extra() -> str | None:
    """Returns the extra that suits this machine's NVIDIA driver, if it has a GPU."""
    query = output_of(
        "nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"
    )
    if not (gpu := re.match(r"(\d+)[\d.]*, ([\d.]+)", query)):
        return None
    return "cuda13" if int(gpu[1]) >= 580 and float(gpu[2]) >= 7.5 else "cuda12"


def main() -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv", type=pathlib.Path)
    parser.add_argument("requirements", nargs="*", help="more for pip to install")
    parser.add_argument("--extras", default="", help='such as "dev"')
    parser.add_argument("--python", default="3", help='a version to insist on, such as "3.11"')
    args = parser.parse_args()

    python = args.venv / "bin" / "python"
    if not output_of(python, "-m", "pip", "--version"):
        wanted = tuple(map(int, args.python.split(".")))
        found = {
            v: p for v, p in find_pythons().items() if v >= OLDEST and v[: len(wanted)] == wanted
        }
        if not found:
            need = "3.11 or newer" if len(wanted) == 1 else args.python
            sys.exit(f"Found no Python {need} with the venv module, on PATH or under pyenv.")
        print(f"Making {args.venv} with Python {'.'.join(map(str, max(found)))}", flush=True)
        subprocess.run([found[max(found)], "-m", "venv", args.venv], check=True)

    cuda = cuda_extra()
    extras = ",".join(filter(None, [args.extras, cuda, cuda and "triton"]))
    project = f".[{extras}]" if extras else "."
    print(f"Installing {' '.join([project, *args.requirements])}", flush=True)
    pip = [
        python.absolute(),
        "-m",
        "pip",
        "install",
        "-qq",
        "--no-compile",
        "-c",
        "constraints.txt",
    ]
    sys.exit(subprocess.run([*pip, "-e", project, *args.requirements], cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
