import pytest
import torch

import fusedops


@pytest.fixture(
    params=[
        ("torch", "cpu"),
        pytest.param(("torch", "cuda"), marks=pytest.mark.gpu),
        pytest.param(("hopper", "cuda"), marks=pytest.mark.hopper),
        pytest.param(("cusparselt", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def on(request):
    """A device, with one backend forced."""
    name, device = request.param
    if name == "cusparselt" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with sparse tensor cores")
    with fusedops.backend(name):
        yield device


@pytest.fixture(
    params=[
        pytest.param(("torch", "cpu"), id="torch"),
        pytest.param(("hopper", "cpu"), id="emulated", marks=pytest.mark.emulated),
        pytest.param(("hopper", "cuda"), id="hopper", marks=pytest.mark.hopper),
        pytest.param(("cusparselt", "cuda"), id="cusparselt", marks=pytest.mark.gpu),
    ]
)
def on_any(request):
    """As `on`, with the kernels in the emulator too."""
    name, device = request.param
    with fusedops.backend(name):
        yield device
