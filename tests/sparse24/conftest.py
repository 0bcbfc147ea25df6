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
