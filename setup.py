"""Ships `csrc/` inside the package. Nothing is compiled unless FUSEDOPS_PRECOMPILE lists head sizes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithKernels(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:  # the package finds csrc/ beside itself
            return
        package = Path(self.build_lib, "fusedops").resolve()
        for stale in ("_csrc", "_cubins"):
            shutil.rmtree(package / stale, ignore_errors=True)
        shutil.copytree("csrc", package / "_csrc")
        if sizes := os.environ.get("FUSEDOPS_PRECOMPILE", "").replace(",", " ").split():
            command = [sys.executable, "-B", "-m", "fusedops.precompile", "--head-sizes", *sizes]
            subprocess.run(
                command,
                cwd=package.parent,
                env=os.environ | {"FUSEDOPS_CACHE_DIR": str(package / "_cubins")},
                check=True,
            )


setup(cmdclass={"build_py": BuildWithKernels})
