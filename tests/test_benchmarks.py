"""The tools that try kernels, which must work when a GPU is at hand."""

import os
import time

import pytest
import torch

from benchmarks import isolation, trials
from benchmarks.cases import Case
from fusedops.fmha._backends.hopper.trials import Trial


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


@pytest.mark.emulated
@pytest.mark.parametrize(
    "case, trial",
    [
        (trials.Decoding(2, 128, 4, 2, page=16), Trial(prefetch=True, by_slab=True, constant_page_size=True)),
        (trials.Dense(Case(1, 200, 2, 64), fp8=True), Trial(widens=True)),
        (trials.Dense(Case(1, 200, 2, 64, causal=True), fp8=False), Trial(reversed_keys=True)),
    ],
    ids=["decode", "fp8", "alibi"],
)
def test_each_kind_of_trial_agrees_with_the_default(case, trial):
    assert trials.variants_of([(case, trial)], "cpu") > trials.variants_of([(case, Trial())], "cpu")
    arguments = case.arguments("cpu")
    torch.testing.assert_close(*(trials.planned(arguments, x)() for x in (trial, Trial())), atol=8e-3, rtol=1.6e-2)
