import pytest
import torch

import fusedops
from fusedops.fmha import attn_bias as masks
from fusedops.tree_attention import (
    TreeAttnMetadata,
    construct_full_tree_choices,
    construct_tree_choices,
    get_full_tree_size,
    tree_attention,
)
from tests.support.attention import FP16, Target, assert_close_to_plain, every_target, plain_attention

CHOICES = [(1, 0), (0,), (0, 1), (1,), (0, 0)]


def test_the_tables_of_a_tree():
    tree = TreeAttnMetadata.from_tree_choices(CHOICES, FP16)
    assert tree.tree_choices == [(0,), (1,), (0, 0), (0, 1), (1, 0)] and tree.attention_bias.dtype == FP16
    visible = [row.exp().nonzero().flatten().tolist() for row in tree.attention_bias]
    assert visible == [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5]]
    expected = {
        "tree_indices": [0, 1, 2, 3, 4, 3],
        "retrieval_indices": [[0, 1, 3], [0, 1, 4], [0, 2, 5]],
        "tree_seq_position_ids": [0, 1, 1, 2, 2, 2],
        "parent_node_indices": [0, 0, 1, 1, 2],
        "child_node_indices": [[0, 1], [2, 3], [4, 4], [0, 0], [0, 0], [0, 0]],
        "num_children_per_node": [2, 2, 1, 0, 0, 0],
        "candidate_idx": [0, 1, 0, 1, 0],
        "num_nodes_per_level": [1, 2, 3],
    }
    assert {name: getattr(tree, name).tolist() for name in expected} == expected
    assert [x.tolist() for x in tree.num_children_per_node_at_level] == [[2], [2, 1], [0, 0, 0]]
    assert (tree.path_lengths, tree.subtree_sizes) == ([3, 3, 3], [1, 3, 6])
    assert TreeAttnMetadata.from_tree_choices(CHOICES[1:]).retrieval_indices.tolist()[0] == [0, 2, -1]
    assert TreeAttnMetadata.from_tree_choices([]).attention_bias.tolist() == [[0]]
    cached = TreeAttnMetadata.from_tree_choices_cached
    assert cached(tuple(CHOICES)) is cached(tuple(CHOICES))
    with pytest.raises(ValueError, match="but not its parent"):
        TreeAttnMetadata.from_tree_choices([(0, 0)])


def test_full_trees():
    assert construct_tree_choices([2, 1]) == [(0,), (1,), (0, 0), (1, 0)]
    assert len(construct_full_tree_choices(2, 3)) + 1 == get_full_tree_size(3, 3) == 13


def by_definition(q, spec_k, spec_v, cache_k, cache_v, bias, lengths):
    prefix = torch.zeros(len(q), *[1] * (q.ndim - 3), q.shape[1], cache_k.shape[1], device=q.device)
    for b, length in enumerate(lengths):
        prefix[b, ..., length:] = -torch.inf
    whole = torch.cat([prefix, bias.float().expand(*prefix.shape[:-1], -1)], -1)
    return plain_attention(q, torch.cat([cache_k, spec_k], 1), torch.cat([cache_v, spec_v], 1), whole)[0]


def check(out, inputs, bias, lengths):
    exact, plain = (by_definition(*(x.to(dtype) for x in inputs), bias, lengths) for dtype in (torch.float64, FP16))
    assert out.dtype == FP16
    assert_close_to_plain("out", out, exact, plain, 3)


@every_target
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("heads", [(2,), (1, 2)], ids=str)
def test_one_softmax_over_the_cache_and_the_tree(target, heads, paged):
    """The queries are the tree's last four nodes."""
    bias, lengths = TreeAttnMetadata.from_tree_choices(CHOICES, FP16, target.device).attention_bias[2:], [20, 0]
    q = target.randn(2, 4, *heads, 64, dtype=FP16)
    keys = [target.randn(2, n, *heads[:-1], 1, 64, dtype=FP16).expand(2, n, *heads, 64) for n in (6, 6, 32, 32)]
    mask, caches = masks.BlockDiagonalPaddedKeysMask.from_seqlens([4, 4], 32, lengths), keys[2:]
    if paged:
        table = torch.tensor([[3, 2], [1, 0]], device=target.device).int()
        mask = mask.make_paged(table, 16, masks.PagedBlockDiagonalPaddedKeysMask)
        caches = [x.reshape(4, 16, *heads, 64).flip(0).flatten(0, 1)[None] for x in caches]
    with fusedops.backend(target.backend, "torch"):
        check(tree_attention(q, *keys[:2], *caches, bias, mask), (q, *keys), bias, lengths)


def test_an_fp8_cache(device):
    q, spec_k, spec_v = Target("", device).inputs(2, 6, 6, 2, 64, FP16)
    codes = torch.randn(2, 2, 16, 2, 64, device=device).to(torch.float8_e4m3fn)
    coefficients = torch.rand(2, 2, 16, 2, 2, device=device).half()
    real = (codes.float() * coefficients[..., :1] + coefficients[..., 1:]).half()
    bias = TreeAttnMetadata.from_tree_choices(CHOICES, FP16, device).attention_bias
    mask = masks.BlockDiagonalPaddedKeysMask.from_seqlens([6, 6], 16, [9, 16])
    arguments = (q, spec_k, spec_v, *codes.view(torch.uint8), bias, mask)
    out = tree_attention(*arguments, quantized_kv_scales=coefficients.view(torch.int32)[..., 0].unbind())
    check(out, (q, spec_k, spec_v, *real), bias, [9, 16])
    with pytest.raises(ValueError, match="quantized_kv_scales is needed"):
        tree_attention(*arguments)
    with pytest.raises(AssertionError, match="spec_attn_bias must have a row for each of 5"):
        tree_attention(q[:, 1:], *arguments[1:])
