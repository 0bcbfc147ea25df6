"""The kernels also compile cleanly with the NVRTC of PyTorch's CUDA 12 builds."""

import ctypes as C
import importlib.metadata
import os
import re

import pytest
import torch

from fusedops._attention.backends.hopper import guard
from fusedops._attention.backends.hopper.forward import fp8
from fusedops._attention.backends.hopper.variants import variants
from fusedops._runtime import compiler
from tests.support.variants import EVERYTHING, SPARSE_VARIANTS, with_extras


@pytest.fixture(scope="module")
def library():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the nvidia-cuda-nvrtc-cu12 package")
    builtins, nvrtc = (
        next(str(file.locate()) for file in files if file.name.startswith(name))
        for name in ("libnvrtc-builtins.so.12", "libnvrtc.so.12")
    )
    C.CDLL(builtins)  # NVRTC asks for it by name alone
    return C.CDLL(nvrtc)


def test_the_other_tests_keep_the_nvrtc_of_pytorch(library, nvrtc):
    if torch.version.cuda is None:
        pytest.skip("this build of PyTorch brings no NVRTC")
    assert compiler.nvrtc_version().split(".")[0] == torch.version.cuda.split(".")[0]


def strings(texts):
    return (C.c_char_p * len(texts))(*texts)


def report_of(library, variant):
    sources, program, size = compiler.sources_of(variant), C.c_void_p(), C.c_size_t()
    names, options = ([x.encode() for x in texts] for texts in (sources, (variant.target, *compiler._OPTIONS)))
    library.nvrtcCreateProgram(
        C.byref(program), variant.text().encode(), b"variant.cu", len(names), strings(sources.values()), strings(names)
    )
    status = library.nvrtcCompileProgram(program, len(options), strings(options))
    library.nvrtcGetProgramLogSize(program, C.byref(size))
    log = C.create_string_buffer(size.value)
    library.nvrtcGetProgramLog(program, log)
    library.nvrtcDestroyProgram(C.byref(program))
    assert status == 0, log.value.decode()
    return log.value.decode()


FAMILIES = {
    "attention-64": lambda: variants(torch.float16, 64, 64),
    "attention-128": lambda: variants(torch.bfloat16, 128, 128),
    "attention-256": lambda: variants(torch.bfloat16, 256, 256),
    "modifiers": lambda: [*with_extras(128, EVERYTHING), guard.variant(torch.float16, True), fp8.variant(64)],
    "sparse24": lambda: SPARSE_VARIANTS,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_no_serialised_wgmma(library, family):
    chosen = list(FAMILIES[family]())
    if not os.environ.get("COMPILE_ALL_SIZES"):  # every fourth variant of each kernel
        by_kernel = [[each for each in chosen if each.entry == entry] for entry in {each.entry for each in chosen}]
        chosen = [each for kernel in by_kernel for each in kernel[::4]]
    reports = {str(variant): report_of(library, variant) for variant in chosen}
    assert all("registers" in report for report in reports.values())
    assert not {name: found for name, report in reports.items() if (found := re.findall(r"C75\d\d|warning", report))}
