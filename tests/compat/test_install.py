"""The shims change the interpreter, so each case has a process. The `shimmed_*.py` files run in theirs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fusedops import compat

ROOT = Path(__file__).parents[2]

DETECTION = """
import importlib.metadata, importlib.util, sys
import pytest, torch, fusedops, helper
import xformers, xformers.ops as xops, xformers.ops.fmha.attn_bias, xformers.ops.sp24, xformers._cpp_lib
from xformers.ops.fmha.attn_bias import BlockDiagonalMask
from xformers.ops.unbind import stack_or_none
from xformers.ops.rope_padded import rope_padded
from xformers.ops import SwiGLU, fmha, unbind

assert __name__ == "__main__" and sys.argv[1:] == ["--help", "-m"]
assert importlib.util.find_spec("xformers").name == "xformers" and xformers._has_cpp_library
assert importlib.metadata.version("xformers") == xformers.__version__ == xformers.version.__version__ == "0.0.35"
assert BlockDiagonalMask is fusedops.fmha.BlockDiagonalMask and unbind is fusedops.unbind and SwiGLU is fusedops.SwiGLU
assert torch.float16 in xops.MemoryEfficientAttentionFlashAttentionOp[0].SUPPORTED_DTYPES
xformers._cpp_lib._register_extensions()
assert "flash_attn" not in sys.modules and "fusedops" not in torch.nn.functional.scaled_dot_product_attention.__module__
for absent in ("import xformers.components", "from xformers.ops import cross_entropy", "import xformers.ops.info"):
    with pytest.raises(ImportError):
        exec(absent)
fusedops.compat.install()
print(xops.memory_efficient_attention(*torch.ones(3, 1, 2, 8)).sum().item())
"""

WORKERS = """
import multiprocessing, sys, xformers.ops, flash_attn

def work():
    print(xformers.ops.unbind.__name__, flash_attn.__version__)

if __name__ == "__main__":
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    worker.start(), worker.join()
"""

WITH_FLASH_ATTN_INSTALLED = """
import pytest, torch, fusedops
from transformers.utils import import_utils

import_utils.is_torch_cuda_available = lambda: True
assert not import_utils.is_flash_attn_2_available()
fusedops.compat.install("flash_attn")
assert import_utils.is_flash_attn_2_available()

import flash_attn.cute, flash_attn.ops.triton.layer_norm
assert flash_attn.flash_attn_func is fusedops.flash_attn.flash_attn_func
with pytest.raises(ImportError):
    import xformers.attn_bias_utils
"""


def python(*arguments, path=ROOT):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, {ROOT, path}))}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def run_script(folder, text, *arguments, options=()):
    (folder / "script.py").write_text(text)
    done = python("-m", "fusedops.compat", *options, folder / "script.py", *arguments)
    assert not done.returncode, done.stderr
    return done.stdout.strip()


def test_an_unmodified_script_finds_xformers(tmp_path):
    (tmp_path / "helper.py").touch()
    assert run_script(tmp_path, DETECTION, "--help", "-m") == "16.0"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_its_workers_find_it_too(tmp_path, method):
    assert run_script(tmp_path, WORKERS, method, options=["--with", "xformers,flash_attn"]) == "unbind 2.8.3"


def test_the_real_one_is_not_replaced(tmp_path):
    (tmp_path / "xformers.py").touch()
    done = python("-c", "import xformers, fusedops; fusedops.compat.install()", path=tmp_path)
    assert "RuntimeError: the real xformers is already imported" in done.stderr


def test_the_rest_of_a_real_flash_attn_stays_reachable_and_transformers_may_come_first(tmp_path):
    pytest.importorskip("transformers")
    for name in ("cute/__init__.py", "ops/triton/layer_norm.py"):
        (tmp_path / "flash_attn" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "flash_attn" / name).touch()
    done = python("-c", WITH_FLASH_ATTN_INSTALLED, path=tmp_path)
    assert not done.returncode, done.stderr


@pytest.mark.parametrize("version, found", [("2", "True False"), ("3", "False True")])
def test_one_version_of_flash_attn_alone(tmp_path, version, found):
    script = "from importlib.util import find_spec as f; print(bool(f('flash_attn')), bool(f('flash_attn_interface')))"
    assert run_script(tmp_path, script, options=["--with", f"flash_attn_{version}"]) == found


def test_an_unknown_name_installs_nothing():
    with pytest.raises(ValueError, match="there is no shim 'flash'; the known ones are xformers, flash_attn_2, "):
        compat.install("sdpa", "flash")
    assert not compat._installed


@pytest.mark.parametrize("name", ["xformers", "flash_attn", "kernels", "sageattention", "flex"])
def test_under_the_shim(name):
    cases = Path(__file__).with_name(f"shimmed_{name}.py")
    done = python("-m", "fusedops.compat", "--with", name, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases)
    assert not done.returncode, done.stdout + done.stderr
