"""A bad offset, length or page is an error at every call, on every backend."""

import subprocess
import sys

import pytest
import torch

import fusedops
from fusedops._attention.backends.triton import helpers
from fusedops._attention.call import Options
from fusedops._attention.routes import inquiries
from fusedops.fmha import attn_bias as masks
from fusedops.fmha._lowering import lower
from tests.support import ROOT, bad_sequences
from tests.support.bad_sequences import CASES


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "backends", [["torch"], pytest.param(["hopper", "torch"], marks=pytest.mark.emulated)], ids=str
)
def test_on_a_cpu(name, mode, backends):
    if "hopper" in backends and mode is torch.no_grad:
        pytest.skip("the emulator is slow, and the mode makes no difference to the kernels")
    with fusedops.backend(*backends), mode():
        call = bad_sequences.prepared(name, "cpu")
        with pytest.raises(RuntimeError, match=CASES[name][2]):
            call()


ON_A_GPU = [
    *(pytest.param("hopper,triton", name, marks=pytest.mark.hopper) for name in CASES),
    *(("triton", name) for name in ("falling queries", "prefill past the padding", "a page past the cache")),
    ("flash2", "too many keys"),
    ("cutlass", "keys past the end"),
    ("torch", "decoding past the padding"),
]


@pytest.mark.gpu
@pytest.mark.parametrize("backends, name", ON_A_GPU)
def test_on_a_gpu(backends, name):
    command = [sys.executable, "-m", bad_sequences.__name__, backends, name]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert "the good call passed" in done.stdout, done.stderr
    assert done.returncode and CASES[name][2] in done.stdout + done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the assertion would end the process")
def test_tritons_check_in_its_interpreter():
    table = torch.tensor([[3, 1, -1], [0, 7, 7]], dtype=torch.int32)
    mask = masks.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1, 1], [30, 16], table, 16)
    call = lower(torch.zeros(1, 2, 1, 16), *torch.zeros(2, 1, 64, 1, 16), mask)
    check = helpers.plan_check(inquiries.problem_of(call, Options()))
    check(call.mask.seqs)  # pages that no query sees may be anything
    mask.k_seqinfo.seqlen[1] += 1
    with pytest.raises(Exception, match="a page outside the cache"):
        check(call.mask.seqs)
