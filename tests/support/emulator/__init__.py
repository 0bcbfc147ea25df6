"""Runs the `hopper` backends of attention and 2:4 on CPU tensors, with its real host code and its real kernel source.

It checks indices, layouts, masks and barrier protocols. It says nothing of speed, of memory fences, of clusters,
or of blocks that wait for later ones, since they run in turn. A kernel that passes here has still not run on a GPU.
"""

import contextlib
import ctypes as C
import functools
import shutil
import subprocess

import pytest

from fusedops._attention.plans import planning
from fusedops._runtime import driver, job_counters, launch, torch_private, tracing
from fusedops._runtime.device import Device
from fusedops._runtime.plan_cache import forget_plans
from fusedops.sparse24 import _plan as sparse_plan
from fusedops.sparse24._backends.hopper import tiles as sparse_tiles
from tests.support.emulator import build

CARD = Device("cuda", 0, "emulated", 90, multiprocessors=6)


class Kernel:
    def __init__(self, folder, variant, device):
        self.name, self.device = variant.entry, device
        self.shared_bytes = dict(variant.constants).get("SHARED_BYTES", 0)
        self.library = C.CDLL(build.library(variant, folder))
        self.function = self.library.launch
        self.function.restype = C.c_char_p

    def symbol(self, name):
        return C.addressof(C.c_int.in_dll(self.library, name)), 4


class Driver:
    def cuCtxGetCurrent(self, context):
        context._obj.value = None

    def cuTensorMapEncodeTiled(self, into, dtype, rank, address, sizes, strides, box, *options):
        sizes, strides, box = memoryview(sizes).cast("Q"), memoryview(strides).cast("Q"), memoryview(box).cast("I")
        assert address.value % 16 == 0 and all(stride % 16 == 0 for stride in strides) and max(box) <= 256
        missing = [1] * (5 - rank)
        fields = (C.c_int64 * 16)(address.value, *sizes, *missing, *strides, *missing, *box, *missing, dtype + 1)
        C.memmove(into, fields, C.sizeof(fields))

    def cuTensorMapReplaceAddress(self, into, address):
        C.memmove(into, C.byref(address), 8)

    def cuLaunchKernelEx(self, config, function, arguments, extra):
        config = config._obj
        fault = function(config.grid[0], config.block[0], config.shared_bytes, C.c_void_p(arguments[0]))
        if fault is not None and fault.startswith(b"device-side assert"):
            raise RuntimeError(fault.decode())
        assert fault is None, fault.decode()


@functools.cache
def has_compiler():
    probe = {"input": b"_Float16 x;", "capture_output": True}
    return (
        shutil.which("g++")
        and not subprocess.run(["g++", "-std=c++20", "-fsyntax-only", "-xc++", "-"], **probe).returncode
    )


@contextlib.contextmanager
def hopper(folder, card=CARD):
    """`folder` keeps the compiled kernels."""
    if not has_compiler():
        pytest.skip("emulating a GPU needs g++ 12 or later")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "describe", lambda _: card)
        patch.setattr(driver, "library", Driver)
        patch.setattr(driver, "primary_context", lambda _: C.c_void_p())
        patch.setattr(launch, "load", functools.partial(Kernel, folder))
        patch.setattr(torch_private, "current_stream", lambda _: 0)
        patch.setattr(tracing, "is_capturing", lambda _: False)
        patch.setattr(job_counters, "device_of", lambda _: "cpu")
        patch.setattr(sparse_plan, "describe", lambda _: card)
        patch.setattr(sparse_tiles, "MASKED", sparse_tiles.MASKED._replace(cluster=1))
        patch.setattr(sparse_tiles, "SPARSE", tuple(tile._replace(cluster=1) for tile in sparse_tiles.SPARSE))
        forget_plans()
        try:
            yield
        finally:
            forget_plans()
