"""The mask functions that the tests of FlexAttention share."""

import torch


def causal(b, h, q, k):
    return q >= k


def documents(length, device, cuts=(70, 71, 190, 320)):
    ids = (torch.arange(length, device=device)[:, None] >= torch.tensor(cuts, device=device)).sum(1)
    return lambda b, h, q, k: (ids[q] == ids[k]) & (q >= k)


def neighbours(b, h, q, k):
    return ((q // 20 - k // 20).abs() <= 2) & ((q % 20 - k % 20).abs() <= 3)


PATTERNS = {
    "causal": lambda *_: causal,
    "documents": documents,
    "sinks and window": lambda *_: lambda b, h, q, k: (q >= k) & ((q - k < 70) | (k < 4)),
    "neighbours": lambda *_: neighbours,
    "by entry and head": lambda *_: lambda b, h, q, k: (q // 64 + k // 64 * (h + 1) + b) % 3 != 0,
    "rows that see nothing": lambda *_: lambda b, h, q, k: (q % 150 > 80) & (k > q - 20),
    "nothing": lambda *_: lambda b, h, q, k: q < 0,
}


def small(target, shape):
    """Triton's interpreter is slow."""
    return (
        shape._replace(batch=1, q_len=min(shape.q_len, 150), kv_len=min(shape.kv_len, 170))
        if target.interpreted
        else shape
    )
