import pytest
import torch

import fusedops
from tests.support.attention import EMULATED, HOPPER, Target

_TRITON = Target("triton", "cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(
    params=[
        pytest.param(Target("torch", "cpu"), id="torch"),
        pytest.param(_TRITON, id="triton"),
        pytest.param(EMULATED, id="emulated", marks=pytest.mark.emulated),
        pytest.param(HOPPER, id="hopper", marks=pytest.mark.hopper),
        pytest.param(Target("torch", "cuda"), id="torch-cuda", marks=pytest.mark.gpu),
    ]
)
def target(request):
    """Forces a backend. Triton takes what `hopper` declines, and the steps on a cache."""
    names = ("hopper", "triton") if request.param.backend == "hopper" else (request.param.backend,)
    with fusedops.backend(*names):
        yield request.param
