"""The fingerprints tell a changed kernel from a moved one."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from tests.support.machine import needs_mosaic

ROOT = pathlib.Path(__file__).parents[2]


@needs_mosaic
def test_a_moved_line_changes_no_hash_and_a_changed_one_does(tmp_path):
    pytest.importorskip("triton")
    for folder in ("pallas_attn", "reference", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    compiles = os.environ | {"TRITON_INTERPRET": "0"}

    def run():
        command = [sys.executable, "-m", "tests.compile.fingerprint", "old.json", "--only", "merge"]
        return subprocess.run(command, cwd=tmp_path, env=compiles, capture_output=True, text=True)

    assert "Wrote the hashes of 4 calls" in run().stdout
    mosaic, triton = (tmp_path / f"pallas_attn/parts/{x}/merge.py" for x in ("mosaic", "triton"))
    triton.write_text("# A new line.\n" + triton.read_text())
    mosaic.write_text(mosaic.read_text().replace("jnp.minimum(", "jnp.maximum("))
    after = run()
    assert after.returncode == 1
    assert "mosaic: merge: kernel 1 changed" in after.stdout
    assert "triton: merge: same" in after.stdout
