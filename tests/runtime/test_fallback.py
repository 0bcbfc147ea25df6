"""A Triton kernel that cannot be compiled lets the next backend serve, with one warning."""

import pytest
import torch

import fusedops
from fusedops._runtime import dispatch, torch_private, triton_launch, triton_support
from fusedops._runtime.device import Device
from fusedops._runtime.plan_cache import forget_plans

pytest.importorskip("triton")


def index_add(x):
    return fusedops.scaled_index_add(x.clone(), torch.tensor([0], device=x.device), x)


def select(x):
    return fusedops.index_select_cat([x[0]], [torch.tensor([2, 0], device=x.device)])


def swiglu(x):
    return fusedops.swiglu(x, x[0], None, x[0], None, x[0].T, None)


def attention(x):
    return fusedops.memory_efficient_attention(x, x, x)


def merge(x):
    return fusedops.merge_attentions([x[:, :, None]] * 2, [x[:, None, :, 0]] * 2)[0]


@pytest.mark.parametrize("operator", [index_add, select, swiglu, attention, merge])
def test_the_next_backend_serves(monkeypatch, recwarn, operator):
    def fail(*_):
        raise NotADirectoryError("the cache")

    def result_and_gradient(*backends):
        with fusedops.backend(*backends):
            out = operator(x)
            return out, torch.autograd.grad(out.square().sum(), x), operator(x.detach())

    x = torch.randn(1, 7, 24, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    forget_plans()  # a plan that has served once has no backend standing by
    monkeypatch.setattr(triton_launch, "_start", fail)
    monkeypatch.setattr(dispatch, "_warned", set())
    torch.testing.assert_close(result_and_gradient("triton", "torch"), result_and_gradient("torch"))
    (warning,) = (str(each.message) for each in recwarn if each.category is RuntimeWarning)
    assert "torch serves instead of triton" in warning and "NotADirectoryError" in warning


def test_a_pytorch_without_flash_attention_is_served_by_the_next_backend(card, monkeypatch):
    def absent(*_, **__):
        raise RuntimeError("USE_FLASH_ATTENTION was not enabled for build.")

    card(Device("cuda", 0, "A100", 80, 108))
    monkeypatch.setattr(torch_private, "flash_attention", absent)
    monkeypatch.setattr(dispatch, "_warned", set())
    x = torch.randn(1, 7, 2, 16).half()
    with fusedops.backend("torch"):
        expected = attention(x)
    with fusedops.backend("flash2", "torch"):
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        with pytest.warns(RuntimeWarning, match="torch serves instead of flash2"):
            assert torch.equal(attention(x), expected)


@pytest.mark.parametrize("operator", [index_add, select, swiglu, attention, merge])
def test_without_sources_triton_is_declined(monkeypatch, operator):
    x = torch.randn(1, 7, 24)
    expected = operator(x)
    forget_plans()
    monkeypatch.setattr(triton_support, "_lacks_sources", lambda: True)
    with fusedops.backend("triton", "torch"):
        assert torch.equal(operator(x), expected)
    with fusedops.backend("triton"), pytest.raises(ValueError, match="Python sources"):
        operator(x)
    forget_plans()
