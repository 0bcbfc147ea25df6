"""Calls whose offsets, lengths or pages are wrong, after a good call with the same tensors.

`python -m tests.support.bad_sequences BACKEND CASE` makes one on a GPU, where the assertion ends the process.
"""

import sys

import torch

import fusedops
from fusedops import flash_attn as fa2
from fusedops.fmha import attn_bias as masks


def _varlen(device, spoilt, longest=300):
    q = torch.randn(600, 1, 64, device=device).half()
    starts = {side: torch.tensor([0, 200, 300, 600], dtype=torch.int32, device=device) for side in "qk"}

    def spoil():
        for side, values in spoilt.items():
            starts[side].copy_(torch.tensor(values))

    return lambda: fa2.flash_attn_varlen_func(q, q, q, starts["q"], starts["k"], longest, longest), spoil


def _padded(device, queries, length):
    q, k = (torch.randn(1, rows, 1, 64, device=device).half() for rows in (2 * queries, 512))
    mask = masks.BlockDiagonalPaddedKeysMask.from_seqlens([queries] * 2, 256, [256, 3], device=device)
    return lambda: fusedops.memory_efficient_attention(q, k, k, mask), lambda: mask.k_seqinfo.seqlen[0].fill_(length)


def _paged(device, queries, page):
    q, cache = (torch.randn(shape, device=device).half() for shape in ((1, queries, 1, 64), (4, 16, 1, 64)))
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[3, 1]], [30]))

    def call():
        return fa2.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=lengths, block_table=table)

    return call, lambda: table[0, 0].fill_(page)


def _appending(device):
    q, cache = (torch.randn(1, rows, 1, 64, device=device).half() for rows in (1, 32))
    lengths = torch.tensor([31], dtype=torch.int32, device=device)
    return lambda: fa2.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=lengths), lambda: lengths.fill_(32)


CASES = {
    "falling queries": (_varlen, [{"q": [0, 300, 200, 500]}], "cu_seqlens_q must"),
    "keys past the end": (_varlen, [{"k": [0, 300, 600, 900]}], "cu_seqlens_k must"),
    "too many queries": (_varlen, [{"q": [0, 400, 500, 600]}], "max_seqlen_q is less"),
    "too many keys": (_varlen, [{"k": [0, 400, 500, 600]}], "max_seqlen_k is less"),
    "decoding past the padding": (_padded, [1, 257], "overrun its padding"),
    "prefill past the padding": (_padded, [70, 257], "overrun its padding"),
    "a negative length": (_padded, [1, -1], "negative length"),
    "a page past the cache": (_paged, [1, 9], "a page outside the cache"),
    "a negative page": (_paged, [20, -1], "a page outside the cache"),
    "a full cache": (_appending, [], "cache_seqlens, with the new keys"),
}
"""Each has what builds the call, its arguments and the words of the error."""


def prepared(name, device):
    """Makes the good call, spoils its tensors in place, and returns the call."""
    build, arguments, _ = CASES[name]
    call, spoil = build(device, *arguments)
    assert call().isfinite().all()
    spoil()
    return call


if __name__ == "__main__":
    with fusedops.backend(*sys.argv[1].split(",")), torch.inference_mode():
        bad_call = prepared(sys.argv[2], "cuda")
        print("the good call passed", flush=True)
        bad_call()
        torch.cuda.synchronize()
