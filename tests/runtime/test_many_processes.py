"""Processes that share one kernel cache, and one that meets ever new shapes."""

import gc
import os
import signal
import subprocess
import sys
import zlib

import pytest
import torch

import fusedops
from fusedops._attention.backends.hopper.schedule import TABLE
from fusedops._runtime import compiler
from tests.support import ROOT

# Forking after the imports keeps eight processes cheap. Each prints the checksum of the kernel that it got.
PROGRAM = """
import os, pathlib, resource, signal, sys, zlib
import tests  # so that it loads the same NVRTC as its parent
from fusedops._runtime import compiler
from fusedops._attention.backends.hopper.schedule import TABLE

def child(fault):
    if fault == "killed":
        pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    if fault == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    if fault == "read-only" and os.getuid() == 0:
        compiler.cache_key(TABLE), compiler.compile_variant(TABLE), os.setuid(65534)
    os.write(1, b"%d " % zlib.crc32(compiler.cached_cubin(TABLE)))
    os._exit(0)

for stage in sys.argv[1:]:
    folder = pathlib.Path(os.environ["FUSEDOPS_CACHE_DIR"])
    if stage == "truncate":
        for entry in folder.glob("*-cubin"):
            os.truncate(entry, 500)
        continue
    folder.chmod(0o555 if stage == "read-only" else 0o755)
    for pid in [os.fork() or child(stage) for _ in range(8 if stage == "together" else 1)]:
        os.waitpid(pid, 0)
    print(len(list(folder.glob("*-cubin"))), flush=True)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork")
def test_every_fault_of_the_cache_ends_in_the_right_kernel(nvrtc, tmp_path):
    right = str(zlib.crc32(compiler.compile_variant(TABLE)[0]))
    stages = ["killed", "full", "read-only", "together", "truncate", "together"]
    environment = os.environ | {"FUSEDOPS_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, *stages], env=environment, cwd=ROOT, text=True)
    assert [line.split() for line in printed.splitlines()] == [
        ["0"],
        [right, "0"],
        [right, "0"],
        *[[*[right] * 8, "1"]] * 2,
    ]
    assert next(tmp_path.glob("*-cubin")).stat().st_size > 500


def test_a_hundred_thousand_shapes_leave_memory_bounded():
    def blocks_after(lengths):
        for length in lengths:
            q, k = torch.empty(0, length, 1, 8), torch.empty(0, 3, 1, 8)
            fusedops.memory_efficient_attention(q, k, k)
        gc.collect()
        return sys.getallocatedblocks()

    early = blocks_after(range(5000))
    assert blocks_after(range(5000, 100_000)) < early + 5000
