"""The `xformers` shim and diffusers. The shim changes the interpreter, so each case has a process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fusedops.integrations.diffusers import AttnProcessor

ROOT = Path(__file__).parents[2]
needs_diffusers = pytest.mark.skipif(not importlib.util.find_spec("diffusers"), reason="needs diffusers")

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
for absent in ("import xformers.profiler", "from xformers.ops import cross_entropy", "import xformers.ops.info"):
    with pytest.raises(ImportError):
        exec(absent)
fusedops.compat.install()
print(xops.memory_efficient_attention(*torch.ones(3, 1, 2, 8)).sum().item())
"""

WORKERS = """
import multiprocessing, sys, xformers.ops

def work():
    print(xformers.ops.unbind.__name__)

if __name__ == "__main__":
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    worker.start(), worker.join()
"""

THROUGH_THE_SHIM = """
import diffusers, torch, xformers.ops
from tests.integrations.test_compat import unet

calls, attention = [], xformers.ops.memory_efficient_attention
xformers.ops.memory_efficient_attention = lambda *x, **y: calls.append(1) or attention(*x, **y)
model, inputs = unet("cpu")
expected = model(**inputs).sample
model.set_attn_processor(diffusers.models.attention_processor.XFormersAttnProcessor())
torch.testing.assert_close(model(**inputs).sample, expected, atol=1e-4, rtol=1e-4)
assert calls

flux = diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, 16, 2, 32, 32, axes_dims_rope=(4, 4, 8))
inputs = [torch.randn(shape) for shape in ((1, 16, 4), (1, 7, 32), (1, 32), (1,), (16, 3), (7, 3))]
expected = flux(*inputs).sample
calls.clear()
flux.set_attention_backend("xformers")
torch.testing.assert_close(flux(*inputs).sample, expected, atol=1e-4, rtol=1e-4)
print(len(calls))
"""


def python(*arguments, path=ROOT):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, {ROOT, path}))}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


def run_script(folder, text, *arguments):
    (folder / "script.py").write_text(text)
    done = python("-m", "fusedops.compat", folder / "script.py", *arguments)
    assert not done.returncode, done.stderr
    return done.stdout.strip()


def test_an_unmodified_script_finds_xformers(tmp_path):
    (tmp_path / "helper.py").touch()
    assert run_script(tmp_path, DETECTION, "--help", "-m") == "16.0"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_its_workers_find_it_too(tmp_path, method):
    assert run_script(tmp_path, WORKERS, method) == "unbind"


def test_the_real_one_is_not_replaced(tmp_path):
    (tmp_path / "xformers.py").touch()
    done = python("-c", "import xformers, fusedops; fusedops.compat.install()", path=tmp_path)
    assert "RuntimeError: the real xformers is already imported" in done.stderr


@needs_diffusers
def test_the_xformers_backend_of_diffusers(tmp_path):
    assert run_script(tmp_path, THROUGH_THE_SHIM) == "2"


def unet(device):
    import diffusers

    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = diffusers.UNet2DConditionModel(
        8, block_out_channels=(32, 32), layers_per_block=1, cross_attention_dim=24, **blocks
    )
    inputs = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor(5),
        "encoder_hidden_states": torch.randn(2, 7, 24),
    }
    inputs["encoder_attention_mask"] = torch.arange(7) < torch.tensor([[7], [3]])
    return model.to(device).eval(), {name: x.to(device) for name, x in inputs.items()}


def dit(device):
    import diffusers

    model = diffusers.PixArtTransformer2DModel(
        2, 8, 4, 8, 1, cross_attention_dim=16, sample_size=8, caption_channels=24
    )
    inputs = {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([5, 9]),
        "encoder_hidden_states": torch.randn(2, 7, 24),
    }
    inputs["encoder_attention_mask"] = torch.arange(7) < torch.tensor([[7], [3]])
    return model.to(device).eval(), {name: x.to(device) for name, x in inputs.items()}


@needs_diffusers
@pytest.mark.parametrize("build", [unet, dit])
def test_the_processor(device, build):
    model, inputs = build(device)

    def run():
        out = model(**inputs).sample
        return out, torch.autograd.grad(out.square().mean(), next(model.parameters()))

    expected = run()
    model.set_attn_processor(AttnProcessor())
    torch.testing.assert_close(run(), expected, atol=2e-3 if device == "cuda" else 1e-4, rtol=1e-3)
