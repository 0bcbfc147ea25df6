"""Rotary embedding, and the conversions between padded and packed batches."""

import pytest
import torch

from fusedops.flash_attn import bert_padding
from fusedops.flash_attn.layers import rotary
from fusedops.flash_attn.ops.triton.rotary import apply_rotary
from tests.support.flash_attn import offsets, rotated, tables


def rotated_batch(x, cos, sin, firsts, interleaved=False):
    rows = torch.arange(x.shape[1])
    return torch.stack(
        [rotated(one, cos, sin, rows + first, interleaved) for one, first in zip(x, firsts, strict=True)]
    )


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs, firsts", [(12, 0), (5, 3), (8, [7, 2])])
def test_rotation_and_its_gradient(place, pairs, firsts, interleaved, inplace):
    x, (cos, sin) = torch.randn(2, 4, 17, 24, device=place, requires_grad=True), tables(11, pairs, torch.float32, place)
    given = firsts if isinstance(firsts, int) else torch.tensor(firsts, device=place)
    expected = rotated_batch(x, cos, sin, [firsts] * 2 if isinstance(firsts, int) else firsts, interleaved)
    for source in (x.clone(), x.detach().clone()):
        out = rotary.apply_rotary_emb(source, cos, sin, interleaved, inplace, given)
        torch.testing.assert_close((out, source), (expected, expected if inplace else x))
        if out.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(y, x, x.detach()) for y in (out, expected)))


def test_packed_rows_count_from_their_sequence(place):
    x, (cos, sin) = torch.randn(9, 2, 8, device=place), tables(8, 4, torch.float32, place)
    arguments = {"cu_seqlens": offsets([3, 0, 4], place), "seqlen_offsets": torch.tensor([5, 0, 1], device=place)}
    out = rotary.apply_rotary_emb(x, cos, sin, max_seqlen=4, **arguments)
    torch.testing.assert_close(out, torch.cat([rotated(x[:7], cos, sin, [5, 6, 7, 1, 2, 3, 4], False), x[7:]]))
    torch.testing.assert_close(apply_rotary(out, cos, sin, conjugate=True, **arguments), x)


def test_learned_tables_and_compiled_code(place):
    x, cos, sin = (
        y.requires_grad_() for y in (torch.randn(1, 3, 2, 8, device=place), *tables(3, 4, torch.float32, place))
    )
    expected = torch.autograd.grad(rotated_batch(x, cos, sin, [0]), (x, cos, sin), x.detach())
    for function in (
        rotary.apply_rotary_emb,
        torch.compile(rotary.apply_rotary_emb, fullgraph=True, backend="aot_eager"),
    ):
        torch.testing.assert_close(torch.autograd.grad(function(x, cos, sin), (x, cos, sin), x.detach()), expected)


def test_the_module_rotates_queries_and_keys_but_not_values(place):
    qkv = torch.randn(2, 5, 3, 2, 12, device=place, requires_grad=True)
    angles = torch.arange(9.0, device=place)[:, None] / 500 ** (torch.arange(4, device=place) / 4)
    q, k = (rotated_batch(qkv[:, :, part], angles.cos(), angles.sin(), [4, 4]) for part in (0, 1))
    expected, module = torch.stack([q, k, qkv[:, :, 2]], 2), rotary.RotaryEmbedding(8, 500, device=place)
    out = module(qkv.clone(), seqlen_offset=4)
    torch.testing.assert_close(*[(y, torch.autograd.grad(y, qkv, qkv.detach())) for y in (out, expected)])
    apart = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), 4)
    torch.testing.assert_close(apart, (expected[:, :, 0], expected[:, :, 1:]))
    torch.testing.assert_close(module(qkv.flatten(2, 3).clone(), None, 4, num_heads_q=2), expected.flatten(2, 3))


def test_xpos_scores_depend_on_the_distance_alone():
    qkv = rotary.RotaryEmbedding(8, scale_base=16)(torch.randn(1, 1, 3, 1, 8).repeat(1, 6, 1, 1, 1))
    scores = qkv[0, :, 0, 0] @ qkv[0, :, 1, 0].T
    torch.testing.assert_close(scores[1:, 1:], scores[:-1, :-1])
    assert not torch.allclose(qkv[0, 0, 0].norm(), qkv[0, 5, 0].norm())


def test_a_position_outside_the_tables_is_an_error():
    x, (cos, sin) = torch.randn(1, 4, 1, 8), tables(5, 4, torch.float32, "cpu")
    with pytest.raises(ValueError, match="cos has 5 positions, but x reaches 6"):
        rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=2)
    with pytest.raises(RuntimeError, match="outside the rotary tables"):
        rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=torch.tensor([2]))


def test_unpadding_and_padding(device):
    x = torch.randn(2, 4, 3, device=device, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]], device=device)
    rows, indices, cu_seqlens, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), cu_seqlens.tolist(), longest, used.tolist()) == ([1, 2, 4, 5, 6], [0, 2, 5], 3, [2, 3])
    assert cu_seqlens.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(rows, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand(x.shape).float())

    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]], device=device)
    _, _, cu_seqlens, _, used = bert_padding.unpad_input(x, mask, unused)
    assert (cu_seqlens.tolist(), used.tolist()) == ([0, 3, 6], [2, 3])
    documents = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]], device=device)
    _, indices, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(x, documents)
    assert (indices.tolist(), cu_seqlens.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotation_in_plain_pytorch(interleaved):
    x, (cos, sin) = torch.randn(2, 4, 3, 24), tables(4, 8, torch.float32, "cpu")
    expected = rotated_batch(x, cos, sin, [0, 0], interleaved)
    torch.testing.assert_close(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), expected)
