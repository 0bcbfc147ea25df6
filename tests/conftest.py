import contextlib
import gc
import importlib.util
import os

import filelock
import pytest
import torch
from hypothesis import settings

import fusedops
from fusedops._attention.backends.hopper import choice, tuning
from fusedops._attention.backends.hopper.backward import plan as backward
from fusedops._attention.backends.hopper.forward import plan as forward
from fusedops._attention.plans import calibration, planning
from fusedops._runtime import compiler
from fusedops._runtime.dispatch import KernelUnavailable
from fusedops._runtime.plan_cache import forget_plans
from tests.support import emulator

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


def pytest_configure(config):
    for name in list(os.environ):
        if name.startswith("FUSEDOPS_") and name != "FUSEDOPS_CACHE_DIR":
            del os.environ[name]
    calibration._FILE_NAME = "calibration-for-tests"  # the machine's own would change what dispatch picks
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # its probes and vector headers take a minute to compile
        if importlib.util.find_spec("triton"):
            from tests.support import triton_interpreter

            triton_interpreter.adapt()


SLOW_IN_THE_EMULATOR = (
    "test_booleans[bias-by head",
    "test_booleans[bias-with sinks",
    "test_booleans[tiles-by head",
    "test_booleans[tiles-with sinks",
    "test_minus_infinity[bias-1-192",
    "test_minus_infinity[tiles-1-1",
    "test_padding_with_the_lowest_number[bias",
    "test_one_other_element_makes_it_a_bias[bias--2",
    "test_one_other_element_makes_it_a_bias[tiles-90",
    "test_a_long_call_in_blocks[264",
    "test_few_queries_on_many_keys[packed",
    *(f"test_every_shape_of_tiles[target{case}-" for case in range(4, 8)),
    "test_sizes[328",
    "test_steep_alibi[bottom-right",
    "test_hidden_keys_may_hold_nan[ragged-target4",
    "test_head_sizes[(256, 256)",
    "test_head_sizes[(20, 20)",
    "test_head_sizes[128",
    "test_score_functions[softcap_and_alibi",
    "test_score_functions[learned_by_each_axis",
    "test_score_functions[hiding",
    "test_patterns[causal",
    "test_patterns[sinks and window",
    "test_patterns[neighbours",
    "test_an_image_prefix_with_padding[True",
    "test_an_fp8_product_adds_only_the_rounding_of_its_weights[(150, 333)-window-128",
    "test_a_constant_added_to_every_key_changes_only_the_lse[False",
    "test_it_is_attention_on_the_quantised_values[full",
    "test_it_is_attention_on_the_quantised_values[bottom-right",
    "test_the_keyword[True",
    "test_widening_ahead_changes_no_bit[target1",
)
"""Each has a quicker sibling that stays. On a GPU they all run."""


def pytest_runtest_setup(item):
    slow = item.get_closest_marker("emulated") and item.name.startswith(SLOW_IN_THE_EMULATOR)
    if slow and not os.environ.get("EMULATE_HOPPER"):
        pytest.skip("slow in the emulator; set EMULATE_HOPPER=1")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("hopper") and not (
        torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    ):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def emulation(request, tmp_path_factory):
    if request.node.get_closest_marker("emulated"):
        folder = tmp_path_factory.getbasetemp()
        with emulator.hopper(folder.parent if hasattr(request.config, "workerinput") else folder):
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def share_the_card(request, tmp_path_factory):
    """Large tests take turns. A worker returns its memory after one, where PyTorch would keep it for good."""
    lock = filelock.FileLock(tmp_path_factory.getbasetemp().parent / "large.lock")
    with lock if request.node.get_closest_marker("large") else contextlib.nullcontext():
        yield
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def card(monkeypatch):
    """Makes attention plan for the given device."""
    forget_plans()
    yield lambda device: monkeypatch.setattr(planning, "describe", lambda _: device)
    forget_plans()


@pytest.fixture
def force_tiles(monkeypatch):
    """Makes Hopper's forward kernel take the given tiles."""
    forget_plans()
    yield lambda tiles: monkeypatch.setattr(forward, "forward_tiles", lambda _: tiles)
    forget_plans()


@pytest.fixture
def ragged(monkeypatch):
    """Makes Hopper take the ragged kernel and its planner wherever it can, and split keys however few they are."""
    forget_plans()
    monkeypatch.setattr(choice, "_fastest", lambda _: choice.RAGGED)
    for name in ("JOB_CLOCKS", "LATENT_JOB_CLOCKS", "MERGE_CLOCKS", "CLOCKS_PER_PARTIAL_FLOAT"):
        monkeypatch.setattr(tuning, name, 0.01)
    monkeypatch.setattr(tuning, "LEAST_INVARIANT_PART_CLOCKS", 1)
    monkeypatch.setattr(tuning, "COUNTING_CLOCKS", 1e9)
    yield
    forget_plans()


@pytest.fixture
def force_splits(monkeypatch):
    """Makes Hopper's backward split its jobs as given."""
    forget_plans()
    yield lambda splits: monkeypatch.setattr(backward, "choose_splits", lambda *_: splits)
    forget_plans()


@pytest.fixture
def nvrtc():
    try:
        compiler.nvrtc_version()
    except KernelUnavailable as error:
        pytest.skip(str(error))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(
    params=[("torch", "cpu"), pytest.param(("torch", "cuda"), marks=pytest.mark.gpu), ("triton", None)],
    ids=lambda x: "-".join(filter(None, x)),
)
def place(request):
    """A device, with `torch` or `triton` forced. Without a GPU, Triton runs in its interpreter."""
    name, where = request.param
    if name == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs the triton package")
    with fusedops.backend(name):
        yield where or ("cuda" if torch.cuda.is_available() else "cpu")
