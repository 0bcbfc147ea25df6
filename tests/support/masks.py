"""The masks and arrangements of inputs that many tests run."""

import json

import torch
from hypothesis import strategies as st

from fusedops.fmha import attn_bias as masks
from tests.support import DATA

MASK_CASES = json.loads((DATA / "mask_cases.json").read_text())["cases"]


BANDS = {
    "full": None,
    "causal": masks.LowerTriangularMask(),
    "bottom-right": masks.LowerTriangularFromBottomRightMask(),
    "window": masks.LowerTriangularFromBottomRightLocalAttentionMask(100),
    "two-sided": masks.LocalAttentionFromBottomRightMask(150, 70),
}


def build(case):
    return eval(case["build"], {"torch": torch, **vars(masks)})


def cache_masks(q_lengths, padding, device):
    kv_lengths, starts = [padding, 70, 0, padding - 27], [padding + 5, 3, 9, padding // 2, 4 * padding]
    padded, gappy, pages = (q_lengths, padding, kv_lengths), (q_lengths, starts, kv_lengths), padding // 16
    table = torch.randperm(4 * pages, dtype=torch.int32).view(4, pages).to(device)
    table[2] = -1
    table[3, 0] = table[0, 0]
    return {
        "padded": masks.BlockDiagonalPaddedKeysMask.from_seqlens(*padded),
        "padded causal": masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*padded),
        "padded window": masks.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(*padded, 50),
        "padded two-sided": masks.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(*padded, 30, 4),
        "gappy": masks.BlockDiagonalGappyKeysMask.from_seqlens(*gappy),
        "gappy causal": masks.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens(*gappy),
        "paged causal": masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
            q_lengths, kv_lengths, table, 16
        ),
        "paged gappy": masks.PagedBlockDiagonalGappyKeysMask.from_seqlens(
            q_lengths, [0, 21, 5, 27], kv_lengths, table, 16
        ),
    }


def arrange(x, how):
    """The same values in another layout, with NaN all around them."""
    order, margin, step = how
    wide = [size + margin for size in x.shape[:-1]] + [x.shape[-1] * step + 2 * margin]
    storage = x.new_full([wide[d] for d in order], torch.nan).permute([order.index(d) for d in range(4)])
    return storage[: x.shape[0], : x.shape[1], : x.shape[2], margin : margin + x.shape[3] * step : step].copy_(x)


ARRANGEMENTS = st.tuples(
    st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3), (0, 2, 3, 1)]),
    st.sampled_from([0, 8, 1]),
    st.sampled_from([1, 1, 2]),
)


Padded = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask


def paged(q_lengths, kv_lengths, page, device, starts=None):
    """With junk in the unused entries. Also the rows that the cache needs."""
    width = max(kv_lengths) // page + 2
    table = torch.randperm(len(kv_lengths) * width, dtype=torch.int32).view(-1, width)
    table[torch.arange(width) * page >= torch.tensor(kv_lengths)[:, None]] = 1 << 30
    if starts:
        mask = masks.PagedBlockDiagonalGappyKeysMask.from_seqlens(
            q_lengths,
            starts,
            [end - start for start, end in zip(starts, kv_lengths, strict=True)],
            table.to(device),
            page,
        )
    else:
        mask = masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
            q_lengths, kv_lengths, table.to(device), page
        )
    return mask, table.numel() * page


def masked_case(kind):
    """The mask, and the rows of Q and of K."""
    if kind == "paged":
        mask, rows = paged([2, 7], [5, 9], 4, "cpu")
        return mask, 9, rows
    return {
        "window": (masks.LowerTriangularFromBottomRightLocalAttentionMask(3), 7, 11),
        "packed": (masks.BlockDiagonalMask.from_seqlens([4, 0, 7]).make_causal(), 11, 11),
        "cross": (masks.BlockDiagonalMask.from_seqlens([4, 2, 3], [2, 0, 8]), 9, 10),
        "padded": (masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 5], 8, [3, 7]), 7, 16),
    }[kind]
