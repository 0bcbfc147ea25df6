"""The kernels touch no address outside their inputs, even where a copy is clipped.

Each input lies at the very start or end of a mapping, with nothing mapped around it. A fault ends its process's
CUDA context, so each case has a process of its own.
"""

import types

import pytest
import torch

import fusedops
from fusedops.fmha import attn_bias as masks
from tests.support.attention import FP16, HOPPER
from tests.support.masks import Padded, paged


def fenced(x, at_end):
    from cuda.bindings import driver

    def call(function, *arguments):
        status, *results = function(*arguments)
        assert status == driver.CUresult.CUDA_SUCCESS, (function.__name__, status)
        return results[0] if results else None

    kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (kind.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, x.get_device()
    size = x.nbytes + -x.nbytes % (2 << 20)
    start = int(call(driver.cuMemAddressReserve, 5 * size, 0, 0, 0)) + 2 * size
    call(driver.cuMemMap, start, size, 0, call(driver.cuMemCreate, size, kind, 0), 0)
    call(driver.cuMemSetAccess, start, size, [access], 1)
    interface = {"shape": (size,), "typestr": "|u1", "data": (start, False), "version": 2}
    memory = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device=x.device)
    return (memory[-x.nbytes :] if at_end else memory[: x.nbytes]).view(x.dtype).view(x.shape).copy_(x)


def calls(kind):
    """Inputs and a mask, or a bias as the fourth input."""
    if kind == "dense":
        for lengths in ((5, 7), (197, 197), (70, 700)):
            yield HOPPER.inputs(2, *lengths, 2, 72, FP16), masks.LowerTriangularMask()
        yield [*HOPPER.inputs(2, 70, 136, 2, 64, FP16), HOPPER.randn(2, 2, 70, 136, dtype=FP16)], None
    elif kind == "packed":
        for queries, keys in (([3, 1], [5, 2]), ([70, 0, 1, 200], [600, 5, 0, 64])):
            mask = masks.BlockDiagonalMask.from_seqlens(queries, keys)
            for each in (mask, mask.make_causal()):
                yield HOPPER.inputs(1, sum(queries), sum(keys), 2, 64, FP16), each
    else:
        for queries in ([1, 1, 1], [200, 17, 300]):
            mask, rows = paged(queries, [333, 17, 1024], 16, "cuda")
            if kind == "padded":
                mask, rows = Padded.from_seqlens(queries, 1024, [333, 17, 1024]), 3 * 1024
            yield HOPPER.inputs(1, sum(queries), rows, 4, 128, FP16, kv_heads=2), mask


def worker(_, kind):
    def results(inputs, mask, d_out):
        leaves = [x.requires_grad_(kind != "paged") for x in inputs[:3]]
        with fusedops.backend("hopper"):
            out = fusedops.memory_efficient_attention(*leaves, *inputs[3:] or [mask])
        return out, *(torch.autograd.grad(out, leaves, d_out) if out.requires_grad else ())

    for inputs, mask in calls(kind):
        d_out = torch.randn_like(inputs[0])
        expected = results(inputs, mask, d_out)
        for at_end in (False, True):
            got = results([fenced(x.detach(), at_end) for x in inputs], mask, fenced(d_out, at_end))
            torch.testing.assert_close(got, expected, atol=2e-3, rtol=2e-3)


@pytest.mark.hopper
@pytest.mark.parametrize("kind", ["dense", "packed", "padded", "paged"])
def test_inputs_with_nothing_mapped_around_them(kind):
    torch.multiprocessing.spawn(worker, (kind,))
