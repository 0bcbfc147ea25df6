"""Compiles the Triton kernels for a GPU that need not be there: `python -m tests.triton_targets cuda 90`."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusedops
from fusedops._runtime import triton_choice, triton_launch
from fusedops.indexing._backends import fused


class AbsentDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def launches():
    for length, width in ((1, 1), (28, 1536), (600, 1536)):
        x, index = torch.zeros(length, 2, width, dtype=torch.bfloat16), torch.arange(length)
        scaling = x[0, 0] if length < 100 else None
        source, indices = None if scaling is None else x, [index, index.int()]
        fused.plan_add(x, index, x, scaling)(x, index, x, scaling, 1.0)
        fused.plan_add_backward(x, index, source, scaling, x.dtype)(x, index, source, scaling, 1.0, x.dtype)
        sources = [x[:, 0], x[:, 1].float()]
        out = fused.plan_select(sources, indices)(sources, indices)
        fused.plan_select_backward(out, indices, [length] * 2, [width] * 2)(out, indices)
    with fusedops.backend("triton"):
        fusedops.SwiGLU(8, 24)(torch.ones(3, 8)).sum().backward()
        mask = fusedops.fmha.attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([2], 2, [2], device="cpu")
        for adjacents, positions in ((True, "seqpos"), (False, "first_seqpos")):
            fusedops.rope_padded(
                *torch.ones(5, 1, 2, 4, 96).half(),
                mask,
                adjacents=adjacents,
                **{positions: torch.arange(1 + adjacents)},
            )


if __name__ == "__main__":
    backend, arch = sys.argv[1:]
    triton.runtime.driver.set_active(
        AbsentDriver(GPUTarget(backend, int(arch) if arch.isdigit() else arch, 64 if backend == "hip" else 32))
    )
    triton_launch._start = lambda kernel, grid, arguments, constants: print(
        kernel.warmup(*arguments, grid=grid, **constants).name
    )
    triton_choice.objections = lambda *_: []
    fused._can_overlap = lambda _: arch == "90"
    launches()
