"""Attention and PyTorch's tools: the FLOP counter, export, fake tensors, `CausalBias` and nested tensors."""

import functools
import io

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fusedops
from fusedops import memory_efficient_attention as attention
from fusedops._attention.routes import operators
from fusedops.fmha import attn_bias as masks
from tests.support.attention import FP32, Target, dense_bias
from tests.support.masks import masked_case

CPU = Target("torch", "cpu")
KINDS = ["window", "packed", "cross", "padded", "paged"]


@pytest.mark.parametrize("kind", KINDS)
def test_flops_count_the_visible_pairs(kind):
    mask, q_rows, kv_rows = masked_case(kind)
    q, k, v = (x.requires_grad_() for x in CPU.inputs(1, q_rows, kv_rows, 4, 8, FP32, kv_heads=2, value_dim=6))
    pairs = 4 * int((dense_bias(mask, q, k) == 0).sum())
    with FlopCounterMode(display=False) as counter:
        out = attention(q, k, v, mask)
        assert counter.get_total_flops() == 2 * pairs * (8 + 6)
        out.sum().backward()
    assert counter.get_total_flops() == 2 * pairs * (4 * 8 + 3 * 6)


def test_flops_of_a_sparse_layer():
    layer, x = fusedops.Sparse24Linear(32, 16, bias=False), torch.randn(5, 32, requires_grad=True)
    dense = 2 * 5 * 32 * 16
    with FlopCounterMode(display=False) as counter:
        layer(x).sum().backward()
    assert counter.get_total_flops() == dense // 2 + dense // 2 + dense


class Attend(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return attention(q, k, v, mask)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_is_an_input_of_an_exported_program(kind, strict):
    mask, q_rows, kv_rows = masked_case(kind)
    inputs = (*CPU.inputs(1, q_rows, kv_rows, 2, 8, FP32), mask)
    program = torch.export.export(Attend(), inputs, strict=strict)
    torch.testing.assert_close(program.module()(*inputs), attention(*inputs))
    copy = pytree.tree_map_only(torch.Tensor, torch.clone, mask)
    torch.testing.assert_close(attention(*inputs[:3], copy), attention(*inputs))


def test_a_saved_program_takes_other_lengths():
    inputs = CPU.inputs(1, 11, 11, 2, 8, FP32)
    traced, other = (masks.BlockDiagonalCausalMask.from_seqlens(lengths) for lengths in ([4, 3, 4], [1, 10, 0]))
    program, file = torch.export.export(Attend(), (*inputs, traced)), io.BytesIO()
    program.example_inputs = None
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    torch.testing.assert_close(loaded(*inputs, other), attention(*inputs, other))


def test_fake_tensors_are_validated():
    with FakeTensorMode(), pytest.raises(ValueError, match="key"):
        attention(torch.empty(1, 9, 2, 8), torch.empty(1, 9, 2, 8), torch.empty(1, 7, 2, 8))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("lengths", [(4, 9), (6, 6)], ids=str)
def test_causal_bias(device, make, lengths):
    q, k, v = (x.transpose(1, 2) for x in Target("", device).inputs(2, *lengths, 2, 8, FP32))
    expected = F.scaled_dot_product_attention(q, k, v, make(*lengths)._materialize(torch.device(device)))
    got = fusedops.scaled_dot_product_attention(q, k, v, make(*lengths))
    assert type(got) is torch.Tensor
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kv_lengths", [[3, 1, 7], [5, 2, 4]], ids=["self", "cross"])
def test_jagged_tensors(device, is_causal, kv_lengths):
    lengths = ([3, 1, 7], kv_lengths, kv_lengths)
    leaves = [torch.randn(sum(each), 2, 8, device=device, requires_grad=True) for each in lengths]
    offsets = [torch.tensor([0, *each], device=device).cumsum(0) for each in lengths]
    nested = [
        torch.nested.nested_tensor_from_jagged(*pair).transpose(1, 2) for pair in zip(leaves, offsets, strict=True)
    ]
    out = fusedops.scaled_dot_product_attention(*nested, is_causal=is_causal)
    assert out.shape == nested[0].shape
    got = out.transpose(1, 2).values()
    sequences = zip(*(x.transpose(0, 1).split(each, 1) for x, each in zip(leaves, lengths, strict=True)), strict=True)
    expected = torch.cat([F.scaled_dot_product_attention(*each, is_causal=is_causal) for each in sequences], 1)
    torch.testing.assert_close(got, expected.transpose(0, 1))
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), leaves) for x in (got, expected)))


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_a_policy_that_lists_our_operators_runs_attention_once(monkeypatch, device, p):
    passes, plan_for = [], operators.plan_for
    monkeypatch.setattr(operators, "plan_for", lambda *arguments: passes.append(1) or plan_for(*arguments))
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 9, 2, 8), (2, 9, 9), (2,))]
    contexts = functools.partial(create_selective_checkpoint_contexts, list(fusedops.OPERATORS_TO_SAVE))

    def layer(x, bias, sinks):
        return fusedops.memory_efficient_attention(x, x, x, bias, p, sinks=sinks).sin()

    def gradients(**options):
        torch.manual_seed(1)
        out = checkpoint(layer, *leaves, use_reentrant=False, **options)
        return torch.autograd.grad(out.sum(), leaves)

    kept = gradients(context_fn=contexts)
    assert len(passes) == 1
    recomputed = gradients(context_fn=functools.partial(create_selective_checkpoint_contexts, []))
    torch.testing.assert_close(kept, recomputed)
    assert len(passes) == 3
