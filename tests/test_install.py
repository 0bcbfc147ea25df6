"""The package works outside the checkout, however it was installed."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

SCRIPT = """
import pathlib, sys, torch, fusedops
from fusedops._runtime import compiler
package = pathlib.Path(fusedops.__file__).parent
assert package.parent.name == "site" and (package / "py.typed").exists(), package
q = torch.ones(1, 3, 2, 8)
assert torch.equal(fusedops.memory_efficient_attention(q, q, q), q)
print(*compiler._sources())
"""


def run(*command, **keywords):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_install(form, tmp_path):
    source = tmp_path / "source"
    for folder in ("fusedops", "csrc"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if form == "git":
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All"],
        ):
            run("git", *command, cwd=source)
        wanted = f"git+{source.as_uri()}"
    else:
        run(sys.executable, "-m", "build", "--no-isolation", f"--{form}", "--outdir", tmp_path / "dist", source)
        (wanted,) = (tmp_path / "dist").iterdir()
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        tmp_path / "site",
        wanted,
    )
    shipped = run(sys.executable, "-c", SCRIPT, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert {path.relative_to(ROOT / "csrc").as_posix() for path in (ROOT / "csrc").rglob("*.*")} < set(shipped.split())
