"""`prune_linears` with its default method, which updates the kept weights."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fusedops import sp24
from fusedops.sparse24._layers import calibration, second_order
from tests.support import sparse24_models as models

pytestmark = pytest.mark.filterwarnings("ignore:.*weights of products")


def correlated(tokens, channels, device="cpu"):
    return (
        torch.randn(tokens, 6, device=device) @ torch.randn(6, channels, device=device)
        + torch.randn(tokens, channels, device=device) / 2
    )


def by_least_squares(row, moments):
    """Group by group, tries each pair, and refits all weights from that group on."""
    moments = moments / moments.diagonal().mean() + 0.01 * torch.eye(len(row))
    for first in range(0, len(row), 4):
        candidates = []
        for pair in map(list, itertools.combinations(range(first, first + 4), 2)):
            free = [column for column in range(first, len(row)) if column not in pair]
            change = torch.zeros_like(row)
            change[pair] = -row[pair]
            change[free] = torch.linalg.solve(moments[free][:, free], moments[free][:, pair] @ row[pair])
            candidates.append((change @ moments @ change, row + change))
        row = min(candidates, key=lambda each: each[0])[1]
    return row


def test_each_group_takes_the_best_pair_and_refit(monkeypatch):
    monkeypatch.setattr(second_order, "_PANEL", 8)
    x, matrix = correlated(50, 20).double(), torch.randn(5, 20, dtype=torch.float64)
    pruned, keep = second_order.prune(matrix, x.t() @ x, transposable=False)
    assert_close(pruned, torch.stack([by_least_squares(row, x.t() @ x) for row in matrix]))
    assert torch.equal(keep, pruned != 0)


@pytest.mark.parametrize("transposable", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_loses_less_than_ranking_alone(device, transposable, dtype):
    layer, x = nn.Linear(150, 22, device=device, dtype=dtype), correlated(600, 150, device).to(dtype)
    errors = {}
    for method in ("sparsegpt", "wanda"):
        pruned = sp24.prune_linears(copy.deepcopy(layer), x[:500].split(100), transposable=transposable, method=method)
        errors[method] = (pruned(x[500:]) - layer(x[500:])).float().norm()
        assert pruned._is_transposable == transposable and not pruned.weight[~pruned.fixed_mask].any()
    assert errors["sparsegpt"] < 0.7 * errors["wanda"]


class WithSkips(nn.Module):
    """Each block also feeds the ones after the next."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(models.mlp(8, 12, 8) for _ in range(5))

    def forward(self, x):
        earlier = [x]
        for block in self.blocks:
            earlier.append(block(sum(earlier)))
        return earlier[-1]


class Repeating(WithSkips):
    def forward(self, x):
        for block in (*self.blocks, *self.blocks):
            x = block(x).add_(x)
        return x


def deep_llama():
    config = models.llama().config
    config.num_hidden_layers = 6
    return type(models.llama())(config).eval()


@pytest.mark.parametrize("build", [deep_llama, models.t5, WithSkips, Repeating])
def test_skipping_finished_blocks_changes_nothing(monkeypatch, build):
    model = build()
    batches = torch.randint(50, (3, 2, 30)) if hasattr(model, "config") else torch.randn(3, 40, 8)
    quick = sp24.prune_linears(copy.deepcopy(model), list(batches))
    monkeypatch.setattr(calibration.BlockByBlock, "_skipping_is_exact", lambda *_: False)
    assert_close(quick.state_dict(), sp24.prune_linears(model, list(batches)).state_dict(), rtol=0, atol=0)
    assert not any("forward" in vars(module) or module._forward_hooks for module in quick.modules())


def test_later_blocks_see_pruned_inputs():
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), correlated(99, 16)
    last = copy.deepcopy(model[3])
    sp24.prune_linears(model, [x])
    assert_close(model[3].weight, sp24.prune_linears(last, [model[:3](x).detach()]).weight)


def test_a_block_runs_a_fixed_number_of_times_for_each_batch():
    model, calls = deep_llama(), []
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(None))
    sp24.prune_linears(model, list(torch.randint(50, (10, 1, 20))))
    assert len(calls) <= 3 * 10 + 7


def test_a_bad_method_is_named():
    with pytest.raises(ValueError, match="method"):
        sp24.prune_linears(nn.Linear(4, 4), [torch.ones(4)], method="best")
