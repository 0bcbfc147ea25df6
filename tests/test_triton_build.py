import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("target", [("cuda", "80"), ("cuda", "90"), ("hip", "gfx942")], ids="-".join)
def test_kernels_compile_for(target):
    pytest.importorskip("triton")
    command, environment = (
        [sys.executable, "-m", "tests.triton_targets", *target],
        os.environ | {"TRITON_INTERPRET": "0"},
    )
    compiled = subprocess.check_output(command, cwd=Path(__file__).parent.parent, env=environment, text=True)
    assert set(compiled.split()) == {
        "invert",
        "add",
        "add_backward",
        "sum_rows",
        "select",
        "select_backward",
        "gate",
        "rope",
    }
