import os
import subprocess
import sys

import pytest

from tests.support import ROOT

ATTENTION = {"attention_forward", "attention_dq", "attention_dkv", "merge_parts"}
OTHERS = {"invert", "add", "add_backward", "sum_rows", "select", "select_backward", "gate", "rope"}
OTHERS |= {"elect", "mark", "clear", "scatter", "rotate", "append", "check_sequences"}
LISTS = {"listed_scores", "row_products", "listed_gradients", "sum_listed", "add_to_listed", "index_scores"}


@pytest.mark.parametrize("arch", ["80", "86", "90", "100", "120", "gfx942"])
def test_kernels_compile_for(arch):
    pytest.importorskip("triton")
    if arch in ("80", "120") and not os.environ.get("COMPILE_ALL_SIZES"):
        pytest.skip("slow, and like sm86 and sm100; set COMPILE_ALL_SIZES=1 after a change to a kernel")
    others = arch in ("80", "90", "gfx942")
    target = ["cuda" if arch.isdigit() else "hip", arch, *["--indexing"] * others]
    compiled = subprocess.check_output(
        [sys.executable, "-m", "tests.support.triton_targets", *target],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
        text=True,
    )
    with_fp8 = {"quantize_rows"} if arch in ("90", "100", "120") else set()
    flexible = {"flex_forward", "flex_dkv", "flex_dq"} if arch == "86" else set()
    lists = LISTS if arch in ("86", "90") else set()
    assert set(compiled.split()) == (ATTENTION | OTHERS if others else ATTENTION) | with_fp8 | flexible | lists
