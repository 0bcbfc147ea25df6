"""`python -m fusedops.calibrate` finds an order, and dispatch follows it."""

import json

import pytest
import torch

import fusedops
from fusedops import calibrate
from fusedops._attention.backends import BACKENDS
from fusedops._attention.call import Kernel, Outputs
from fusedops._attention.plans import calibration
from fusedops._attention.plans.calibration import Finding
from fusedops._runtime.device import Device
from fusedops._runtime.plan_cache import forget_plans
from fusedops.calibrate import Shape, Timing

A100 = Device("cuda", 0, "A100", 80, 108, 91900)
FASTER_CUDNN = {"long-64 forward": Finding(("cudnn", "flash2")), "long-64 backward": Finding(("cutlass",), ("flash2",))}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, card):
    monkeypatch.setenv("FUSEDOPS_CACHE_DIR", str(tmp_path))
    card(A100)
    calibration.load.cache_clear()
    yield
    calibration.load.cache_clear()


def verdict(length=1024, **arguments):
    q = torch.empty(1, length, 4, 64, dtype=torch.bfloat16, device="meta")
    found = fusedops.explain(q, q, q, **arguments)
    return found.forward, found.backward, "calibrated" in str(found)


def test_dispatch_follows_the_file_for_its_own_card_and_regime(card):
    assert verdict() == ("flash2", "flash2", False)
    calibration.save(A100, FASTER_CUDNN)
    assert verdict() == ("cudnn", "cutlass", True)
    assert verdict(256) == ("flash2", "flash2", False)
    assert verdict(p=0.1)[0] == "cutlass"  # cuDNN declines this rate, and flash2 was wrong in the backward
    with fusedops.backend("flash2"):
        assert verdict()[0] == "flash2"
    forget_plans()
    card(A100._replace(name="A30"))
    assert verdict() == ("flash2", "flash2", False)


def test_backends_that_were_not_measured_keep_their_places():
    usual = ("hopper", "flash2", "triton", "cudnn", "torch")
    assert Finding(("cudnn", "flash2")).applied_to(usual) == ("hopper", "cudnn", "triton", "flash2", "torch")
    assert Finding(("flash3", "cudnn"), ("hopper", "torch")).applied_to(usual) == usual[1:]


def stored(order, number=1):
    return json.dumps({"format": number, "findings": {"long-64 forward": {"order": order, "wrong": []}}})


@pytest.mark.parametrize(
    "text", ["", "[]", "\0\xff", stored(["cudnn"])[:-9], stored(["cudnn"], 2), stored(["cudnn"] * 2), stored([[]])]
)
def test_a_damaged_file_is_ignored(text):
    calibration.save(A100, FASTER_CUDNN).write_text(text)
    with pytest.warns(RuntimeWarning, match="damaged") as caught:
        assert verdict() == verdict() == ("flash2", "flash2", False)
    assert len(caught) == 1


def test_format_1_opens():
    calibration.path(A100).write_text(stored(["cudnn", "flash2"]))
    assert verdict()[0] == "cudnn"


def test_a_file_from_other_versions_is_ignored():
    calibration.save(A100._replace(cudnn=91000), FASTER_CUDNN)
    with pytest.warns(RuntimeWarning, match="other versions"):
        assert verdict()[0] == "flash2"


def test_a_trial_checks_both_passes(card, monkeypatch):
    card(Device("cpu"))
    for shape in calibrate.SHAPES:
        trial = calibrate.Trial(shape._replace(batch=2, q_len=20, kv_len=20), torch.device("cpu"), torch.bfloat16)
        assert trial.run("torch", False).is_right and trial.run("torch", True).is_right
        assert trial.run("hopper", False) is None
    forget_plans()
    monkeypatch.setitem(
        BACKENDS["torch"].__dict__, "plan_forward", lambda _: Kernel(lambda call: Outputs(call.q, None))
    )
    assert not trial.run("torch", False).is_right


def test_the_command_orders_by_time_and_drops_wrong_results(monkeypatch, capsys):
    def run(trial, backend, backward):
        if backend == "flash4":
            raise AssertionError("no kernel")
        times = {"flash2": 300, "cutlass": 299, "triton": 1, "cudnn": 100, "hopper": 2}
        return Timing(times[backend], backend != "triton") if backend in times else None

    monkeypatch.setenv("FUSEDOPS_DISABLE", "hopper")
    monkeypatch.setattr(calibrate, "SHAPES", [Shape(1, 20, 20, 1, 8)])
    monkeypatch.setattr(calibrate.Trial, "run", run)
    monkeypatch.setattr(calibrate, "describe", lambda _: A100)
    calibrate._calibrate(torch.device("cpu"))
    assert calibration.load(A100)["short-64 backward"] == Finding(("cudnn", "flash2", "cutlass"), ("triton",))
    assert "triton WRONG, flash4 failed (AssertionError: no kernel)" in capsys.readouterr().out
    assert verdict(256) == ("cudnn", "cudnn", True)


def test_each_shape_has_a_regime_of_its_own():
    problems = [calibrate.Trial(shape, torch.device("meta"), torch.bfloat16).problem for shape in calibrate.SHAPES]
    assert len({calibration.regime(problem) for problem in problems} - {None}) == len(problems)
