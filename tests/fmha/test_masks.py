import copy
import pickle
import sys

import pytest
import torch

import fusedops
from fusedops.fmha import attn_bias as masks
from fusedops.fmha.attn_bias import BlockDiagonalGappyKeysMask as Gappy
from fusedops.fmha.attn_bias import BlockDiagonalMask as Packed
from fusedops.fmha.attn_bias import BlockDiagonalPaddedKeysMask as Padded
from fusedops.fmha.attn_bias import PagedBlockDiagonalGappyKeysMask as PagedGappy
from fusedops.fmha.attn_bias import PagedBlockDiagonalPaddedKeysMask as Paged
from tests.support.masks import MASK_CASES, build

TABLE = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)


def picture(dense):
    return ["".join("0" if x == -torch.inf else "1" for x in row) for row in dense.tolist()]


@pytest.mark.parametrize("case", MASK_CASES, ids=lambda case: case["name"])
def test_materialize(case):
    mask = build(case)
    widths = [case["k_len"], *([mask.block_tables.numel() * mask.page_size] if hasattr(mask, "block_tables") else [])]
    for width in widths:
        for same in (mask, mask.to("cpu"), copy.copy(mask), pickle.loads(pickle.dumps(mask))):
            dense = same.materialize((2, 3, case["q_len"], width), dtype=torch.float64)
            assert type(same) is type(mask) and dense.dtype == torch.float64 and dense.shape[:2] == (2, 3)
            assert picture(dense[1, 2]) == case["visible"]


def test_the_cases_cover_every_class():
    classes = {getattr(masks, name) for name in masks.__all__ if name.endswith(("Mask", "TensorBias"))}
    assert {type(build(case)) for case in MASK_CASES} == classes


@pytest.mark.parametrize(
    ("error", "cause", "make"),
    [
        (ValueError, "negative", lambda: Packed.from_seqlens([2, -1])),
        (AssertionError, "not a tensor", lambda: Packed.from_seqlens(torch.tensor([2]))),
        (TypeError, "q_seqlen must be a sequence of ints", lambda: Packed.from_seqlens([2.5])),
        (ValueError, "2 in q_seqlen and 1 in kv_seqlen", lambda: Packed.from_seqlens([2, 1], [3])),
        (ValueError, "32 bits", lambda: Packed.from_seqlens([2**31])),
        (ValueError, "only 1 keys", lambda: Packed.from_seqlens([2], [1]).make_causal_from_bottomright()),
        (RuntimeError, "window of 2", lambda: Packed.from_seqlens([5], [3]).make_local_attention(2)),
        (ValueError, "window_size", lambda: masks.BlockDiagonalCausalLocalAttentionMask.from_seqlens([2])),
        (ValueError, "window_size", lambda: masks.LowerTriangularFromBottomRightLocalAttentionMask(0)),
        (TypeError, "window_left must be an int", lambda: masks.LocalAttentionFromBottomRightMask(None, 0)),
        (ValueError, "window_right", lambda: Padded.from_seqlens([1], 4, [2]).make_local_attention(0, -1)),
        (AssertionError, "above the padding", lambda: Padded.from_seqlens([1], 4, [5])),
        (ValueError, "at least one", lambda: Padded.from_seqlens([], 4, [])),
        (ValueError, "past the 4 rows", lambda: Gappy.from_seqlens([1], [2, 4], [3])),
        (ValueError, "needs 2 entries", lambda: Gappy.from_seqlens([1], [2], [3])),
        (
            ValueError,
            "multiple of page_size",
            lambda: Gappy.from_seqlens([1], [0, 4], [3]).make_paged(TABLE, 3, 4, PagedGappy),
        ),
        (ValueError, "holds 4", lambda: PagedGappy.from_seqlens([1, 1], [2, 0], [3, 1], TABLE, 2)),
        (ValueError, "a row for each", lambda: Paged.from_seqlens([1] * 3, [1] * 3, TABLE, 2)),
        (ValueError, "do not cover", lambda: Paged.from_seqlens([1, 1], [1, 1], TABLE, 2).materialize((2, 6))),
        (ValueError, "describes 2", lambda: Packed.from_seqlens([2]).materialize((2, 3))),
        (ValueError, "max_seqlen", lambda: Packed.from_seqlens([2, 2]).q_seqinfo.from_seqlens_inplace([1, 3])),
        (AssertionError, "split_queries", lambda: Packed.from_seqlens([2], [3]).split(torch.zeros(1, 2))),
        (ValueError, "window_right", lambda: Packed.from_seqlens([2]).make_window(1, -1)),
        (TypeError, "cu_seqlens_q must be an int32", lambda: Packed.from_cu_seqlens([0, 2])),
        (ValueError, "cu_seqlens_k must have 3", lambda: Packed.from_cu_seqlens(torch.arange(3), torch.arange(2))),
        (NotImplementedError, "materialize", lambda: masks.AttentionBias().materialize((1, 1))),
    ],
)
def test_bad_arguments(error, cause, make):
    with pytest.raises(error, match=cause):
        make()


def test_tensor_lists_round_trip():
    tensors = [torch.randn(2, 3, 4), torch.randn(1, 0, 4), torch.randn(3, 5, 4)]
    mask, packed = Packed.from_tensor_list(tensors)
    assert packed.shape == (1, 21, 4) and mask.q_seqinfo.seqstart.device == packed.device
    torch.testing.assert_close(mask.make_causal().to("meta").split(packed), tensors)
    assert [x.shape[:2] for x in Packed.from_seqlens([1, 2], (1, 2)).split(torch.zeros(1, 3))] == [(1, 1), (1, 2)]


def test_offsets_on_the_device_are_read_at_each_call(device):
    q, offsets = torch.randn(1, 12, 2, 8, device=device), torch.tensor([0, 4, 12], device=device).int()
    mask = Packed.from_cu_seqlens(offsets, max_seqlen_q=8).make_window(2, 1)
    offsets[1:] = torch.tensor([7, 10])
    out = fusedops.memory_efficient_attention(q, q, q, mask)
    used, on_host = q[:, :10], Packed.from_seqlens([7, 3]).make_window(2, 1)
    torch.testing.assert_close(out[:, :10], fusedops.memory_efficient_attention(used, used, used, on_host))
    assert not out[:, 10:].any() and [x.shape[1] for x in mask.split(out)] == [7, 3]
    assert (mask.q_seqinfo.seqstart_py, mask.q_seqinfo.min_seqlen, mask.q_seqinfo.max_seqlen) == ([0, 7, 10], 3, 8)


def test_a_bound_below_a_length_is_an_error():
    q = torch.randn(1, 12, 2, 8)
    with pytest.raises(RuntimeError, match="max_seqlen_q is less than"):
        fusedops.memory_efficient_attention(q, q, q, Packed.from_cu_seqlens(torch.tensor([0, 4, 12]), None, 7))


def test_offsets_computed_in_a_graph_or_passed_to_an_exported_program():
    class Attend(torch.nn.Module):
        def forward(self, q, mask):
            return fusedops.memory_efficient_attention(q, q, q, mask)

    def mask_for(lengths):
        return Packed.from_cu_seqlens(torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), None, 9).make_causal()

    attend, q, first, second = Attend(), torch.randn(1, 12, 2, 8), torch.tensor([6, 6]), torch.tensor([9, 3])
    compiled = torch.compile(lambda q, lengths: attend(q, mask_for(lengths)), fullgraph=True, backend="aot_eager")
    compiled(q, first)
    exported = torch.export.export(attend, (q, mask_for(first))).module()
    expected = attend(q, Packed.from_seqlens([9, 3]).make_causal())
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close([compiled(q, second), exported(q, mask_for(second))], [expected] * 2)


def test_moving_keeps_the_class_the_sharing_and_the_original():
    class Mine(masks.BlockDiagonalCausalMask):
        pass

    mask = Mine.from_seqlens([2, 2], device="cpu")
    moved = mask.to("meta")
    assert type(moved) is Mine and moved.k_seqinfo is moved.q_seqinfo
    assert moved.q_seqinfo.seqstart.is_meta and mask.q_seqinfo.seqstart.is_cpu


def test_updates_in_place_leave_the_callers_list_alone():
    lengths = [3, 2]
    mask = Padded.from_seqlens([1, 1], 4, lengths)
    paged, tensor = mask.make_paged(TABLE, 2, Paged), mask.k_seqinfo.seqlen
    mask.k_seqinfo.from_seqlens_padded_inplace([1, 3])
    assert lengths == [3, 2] and tensor.tolist() == [1, 3] and list(mask.k_seqinfo.intervals()) == [(0, 1), (4, 7)]
    assert picture(paged.materialize((2, 8))) == ["00000010", "00111000"]


def test_unused_page_entries_are_never_read():
    for filler in (-1, 0):
        mask = Paged.from_seqlens([1], [2], torch.tensor([[0, filler]]), 2)
        assert picture(mask.materialize((1, 6))) == ["110000"]


@pytest.mark.parametrize("starts", [[1, 0], [1, 0, 99]])
def test_paged_gappy_factory(starts):
    mask = PagedGappy.from_seqlens([1, 1], starts, [2, 3], TABLE, 2)
    assert mask.k_seqinfo.seqlen_py == [3, 3] and picture(mask.materialize((2, 8))) == ["10000001", "00111000"]


def test_value_equality_of_windows():
    assert masks.LocalAttentionFromBottomRightMask(1, 2) == masks.LocalAttentionFromBottomRightMask(1, 2)
    assert len({Packed.from_seqlens([1]), Packed.from_seqlens([1])}) == 2


def test_a_subclass_with_its_own_materialize_is_obeyed(device):
    class FirstKeyOnly(masks.LowerTriangularMask):
        def materialize(self, shape, dtype=torch.float32, device="cpu"):
            return torch.zeros(shape, dtype=dtype, device=device).index_fill(
                -1, torch.arange(1, shape[-1], device=device), -torch.inf
            )

    q = torch.randn(2, 5, 3, 8, device=device)
    torch.testing.assert_close(fusedops.memory_efficient_attention(q, q, q, FirstKeyOnly()), q[:, :1].expand(q.shape))


def test_an_endless_window_is_no_window(device):
    q = torch.randn(1, 9, 2, 8, device=device, dtype=torch.float16)
    windowed = Packed.from_seqlens([4, 5]).make_local_attention(sys.maxsize)
    torch.testing.assert_close(
        *(fusedops.memory_efficient_attention(q, q, q, mask) for mask in (windowed, windowed.make_causal()))
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("mask_on", "inputs_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_mask_on_another_device_is_moved(mask_on, inputs_on):
    q, mask = (
        torch.randn(1, 9, 2, 8, device=inputs_on, dtype=torch.float16),
        Packed.from_seqlens([4, 5], device=mask_on),
    )
    torch.testing.assert_close(
        *(fusedops.memory_efficient_attention(q, q, q, each) for each in (mask, mask.to(inputs_on)))
    )
