"""The faults that users have met in other attention libraries, tried on lists of keys."""

import pytest
import torch

import fusedops
from fusedops._attention.lists import loss, selection
from tests.support.attention import FP16, plain_attention
from tests.support.lists import as_mask, check, drawn, every_way
from tests.support.masks import arrange


def attend(way, *arguments, **options):
    """Where `hopper` declines, the next backend serves."""
    with fusedops.backend(way.backend, "torch"):
        return fusedops.sparse_attention(*arguments, **options)


def small_call(way):
    return *way.inputs(1, 3, 40, 2, 64, FP16, kv_heads=1), drawn(1, 3, 9, below=40, device=way.device)


@every_way
@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_any_finite_scale(way, scale):
    q, k, v, indices = small_call(way)
    out = attend(way, q, k, v, indices, scale=scale)
    expected, _ = plain_attention(q.float(), k.float(), v.float(), as_mask(indices, 40, 2), scale)
    torch.testing.assert_close(out.float(), expected, atol=2e-3, rtol=2e-3)


@every_way
def test_huge_entries_give_the_value(way):
    x = torch.full((1, 1, 1, 64), 60000 if way.interpreted else 133120, device=way.device).to(way.randn(1).dtype)
    assert torch.equal(attend(way, x, x, x, torch.zeros(1, 1, 2, device=way.device).int()), x)


@every_way
def test_very_low_scores(way):
    q, k, v, indices = small_call(way)
    q[..., 0], k[..., 0] = 1, -960
    check(way, q, k, v, indices, as_mask(indices, 40, 2))


@every_way
def test_nan_in_a_query_stays_in_its_row(way):
    q, k, v, indices = small_call(way)
    q[:, 2, 0] = torch.nan
    is_nan = attend(way, q, k, v, indices).isnan()
    assert is_nan[:, 2, 0].all() and is_nan.sum() == 64


@every_way
def test_no_layout_changes_a_result(way):
    *inputs, indices = small_call(way)

    def results(inputs, indices, d_out):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = attend(way, *leaves, indices)
        return out, *torch.autograd.grad(out, leaves, d_out)

    ones = torch.ones_like(inputs[0])
    expected = results(inputs, indices[:, :1].repeat(1, 3, 1), ones)
    for layout, d_out in (
        (((0, 2, 3, 1), 0, 1), ones.new_ones(()).expand_as(ones)),
        (((1, 0, 2, 3), 1, 2), ones.new_ones(ones.numel() + 1)[1:].view_as(ones)),
    ):
        got = results([arrange(x, layout) for x in inputs], indices[:, :1].expand(-1, 3, -1), d_out)
        torch.testing.assert_close(got, expected, atol=2e-3, rtol=2e-3)


@every_way
def test_only_the_sinks_need_a_gradient(way):
    q, k, v, indices = small_call(way)
    sinks = torch.randn(2, device=way.device, requires_grad=True)
    dense, _ = plain_attention(q.float(), k.float(), v.float(), as_mask(indices, 40, 2), sinks=sinks)
    grads = [torch.autograd.grad(out.sum(), sinks) for out in (attend(way, q, k, v, indices, sinks=sinks), dense)]
    torch.testing.assert_close(*grads, atol=5e-3, rtol=5e-3)


def test_the_indexers_operators_keep_their_contracts(device):
    q, k, weights = (torch.randn(2, 6, *shape, device=device) for shape in ((2, 8), (8,), (2,)))
    torch.library.opcheck(selection.select_keys, (q, k, weights, None, None, None, 3, True, 1, ""))
    indexer = [x.clone().requires_grad_() for x in (q, k[:, :, None], weights)]
    indices = drawn(2, 6, 1, 3, below=6, device=device)
    torch.library.opcheck(loss.selection_loss, (indexer, indices, 1, False, "", q, k[:, :, None], None, 0.5))
