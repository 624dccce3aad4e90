"""Installs the project as a user would, from a wheel and from a git URL, and runs its self-check.

It works in a temporary folder, on the working tree as git would commit it.
"""

import os
import pathlib
import subprocess
import sys
import tempfile
import zipfile

ROOT = pathlib.Path(__file__).resolve().parents[1]
PACKAGE = "pallas_attn"


def run(*command: str | pathlib.Path, cwd: pathlib.Path) -> str:
    """Returns what a command prints, and stops if it fails. It cannot import the checkout."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nFailed: {' '.join(map(str, command))}")
    return done.stdout


def commit_working_tree(repository: pathlib.Path) -> set[str]:
    """Makes a repository of one commit, and returns the package's files."""
    repository.mkdir()
    git = "git", "-c", "user.name=check", "-c", "user.email=check@example.invalid"
    run(*git, "init", cwd=repository)
    run(*git, "--work-tree", ROOT, "add", "--all", cwd=repository)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Check", cwd=repository)
    run(*git, "reset", "--hard", cwd=repository)
    return set(run(*git, "ls-files", PACKAGE, cwd=repository).splitlines())


def check_contents(wheel: pathlib.Path, sources: set[str]) -> None:
    """Requires the package's own files, its metadata, and nothing else."""
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    if files != sources:
        sys.exit(f"The wheel lacks {sorted(sources - files)}, and adds {sorted(files - sources)}.")
    print(f"{wheel.name} holds the {len(files)} files of {PACKAGE}/ and no others.")


def main() -> None:
    """Runs the check with this Python."""
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name).resolve()
        repository, python = folder / "repository", folder / "venv/bin/python"
        sources = commit_working_tree(repository)
        run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
        (wheel,) = folder.glob("*.whl")
        check_contents(wheel, sources)

        pip = sys.executable, "-m", "pip", "--python", python
        run(*pip, "install", "--no-compile", wheel, cwd=folder)
        verdict = run(python, "-m", PACKAGE, cwd=folder).splitlines()[-1]
        print(f"Installed from the wheel: {verdict}", flush=True)

        run(*pip, "uninstall", "--yes", PACKAGE, cwd=folder)
        run(*pip, "install", "--no-compile", f"git+{repository.as_uri()}", cwd=folder)
        run(python, "-m", PACKAGE, "--help", cwd=folder)  # pip built the same wheel.
        print("Installed from a git URL: it starts.", flush=True)


if __name__ == "__main__":
    main()
