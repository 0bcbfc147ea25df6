"""The tools that try kernels, which must work when a GPU is at hand."""

import os
import time

from benchmarks import isolation, tune
from fusedops._attention.backends.hopper import tiles
from fusedops._attention.backends.hopper.modifiers import Flags


def _work(jobs):
    for folder, candidate in jobs:
        if candidate == "faults":
            os._exit(1)
        if candidate == "hangs":
            time.sleep(600)
        (folder / candidate).touch()
        yield


def test_jobs_go_on_after_a_fault_and_a_hang(tmp_path, capsys):
    names = ["first", "faults", "hangs", "faults", "last"]
    isolation.run(_work, [(tmp_path, name) for name in names], patience=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "last"]
    assert [line.split(":")[0].strip() for line in capsys.readouterr().out.splitlines()] == ["faults", "hangs"]


def test_tune_names_its_candidates():
    forward = tiles.ForwardTiles(64, 64, 64, groups=3, keys=128, flags=Flags(softcap=True))
    assert "groups=3 keys=128" in tune.describe(forward) and "softcap=True" in tune.describe(forward)
    assert tune.describe(tiles.backward_passes(256, 256, short=False)).count(" + ") == 2
