"""Steps on a cache, and their definition one sequence at a time."""

import torch

from fusedops import flash_attn_interface as fa3
from tests.support import flash_attn as reference
from tests.support.attention import FP16, assert_close_to_plain
from tests.support.flash_attn import rotated

CHANGED_BY_A_STEP = ("k_cache", "v_cache")


def by_definition(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    page_table=None,
    rotary_seqlens=None,
    rotary_interleaved=True,
    cu_seqlens_q=None,
    cu_seqlens_k_new=None,
    max_seqlen_q=None,
    dtype=torch.float64,
    **options,
):
    """Changes the caches, and returns each sequence's output and LSE."""
    results = []
    for b in range(len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1):
        slot = b if cache_batch_idx is None else int(cache_batch_idx[b])
        pages = torch.tensor([slot]) if page_table is None else page_table[slot].long().cpu()
        places = pages.repeat_interleave(k_cache.shape[1]), torch.arange(k_cache.shape[1]).repeat(len(pages))
        end = len(places[0]) if cache_seqlens is None else cache_seqlens
        end = end if isinstance(end, int) else int(end[b])
        queries = q[b] if cu_seqlens_q is None else q[cu_seqlens_q[b] : cu_seqlens_q[b + 1]]
        if k is not None:
            new = b if cu_seqlens_k_new is None else slice(*cu_seqlens_k_new[b : b + 2])
            keys = k[new]
            if rotary_cos is not None:
                first = end if rotary_seqlens is None else int(rotary_seqlens[b])
                advance = bool({"causal", "window_size", "attention_chunk"} & set(options))
                tables = rotary_cos, rotary_sin
                keys = rotated(keys, *tables, first + torch.arange(len(keys)), rotary_interleaved)
                queries = rotated(queries, *tables, first + advance * torch.arange(len(queries)), rotary_interleaved)
            written = tuple(x[end : end + len(keys)] for x in places)
            k_cache[written], v_cache[written] = keys, v[new]
            end += len(keys)
        live = tuple(x[0 if cache_leftpad is None else cache_leftpad[b] : end] for x in places)
        results.append(
            reference.one_sequence(*(x.to(dtype) for x in (queries, k_cache[live], v_cache[live])), **options)
        )
    return results


def check(arguments, function=fa3.flash_attn_with_kvcache):
    def copy():
        return {name: x.clone() if name in CHANGED_BY_A_STEP else x for name, x in arguments.items()}

    written, q = copy(), arguments["q"]
    exact, plain = by_definition(**written), by_definition(**copy(), dtype=q.dtype)
    constants = {name: x.clone() for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    out, lse = function(**arguments, return_softmax_lse=True)[:2]
    for name, before in constants.items():
        expected = written[name] if name in CHANGED_BY_A_STEP else before
        torch.testing.assert_close(arguments[name], expected, msg=lambda text, name=name: f"{name}: {text}")

    if q.ndim == 4:
        out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    exact_out, plain_out = (torch.cat([result[0] for result in results]) for results in (exact, plain))
    rows = len(exact_out)
    assert_close_to_plain("out", out[:rows], exact_out, plain_out, 3)
    torch.testing.assert_close(lse[:, :rows].double(), torch.cat([x[1] for x in exact], 1), atol=2e-3, rtol=0)
    assert not out[rows:].any()


def step(target, new=1, slots=2, length=48, pairs=0, **more):
    """Two sequences. Lists become tensors of indices."""
    arguments = {
        "q": target.randn(2, new or 1, 4, 64, dtype=FP16),
        "k_cache": target.randn(slots, length, 2, 64, dtype=FP16),
        "v_cache": target.randn(slots, length, 2, 64, dtype=FP16),
    }
    if new:
        arguments["k"], arguments["v"] = target.randn(2, 2, new, 2, 64, dtype=FP16)
    if pairs:
        arguments["rotary_cos"], arguments["rotary_sin"] = reference.tables(64, pairs, FP16, target.device)
    arguments |= {"cache_seqlens": [30, 7]} | more
    return {
        name: torch.tensor(x, device=target.device).int() if isinstance(x, list) else x for name, x in arguments.items()
    }


PAGES = {"slots": 6, "length": 16, "page_table": [[4, 0, 2], [1, 5, 3]]}
CASES = {
    "reading": {"new": 0},
    "the whole cache": {"new": 0, "cache_seqlens": None},
    "one length for all": {"cache_seqlens": 11, "pairs": 32},
    "into an empty and up to a full slot": {"new": 3, "cache_seqlens": [0, 45], "causal": True},
    "spare slots": {"slots": 3},
    "rotary, causal": {"new": 3, "pairs": 32, "causal": True},
    "rotary, windowed, in halves": {"new": 3, "pairs": 24, "window_size": (5, 1), "rotary_interleaved": False},
    "rotary, with queries at one position": {"new": 3, "pairs": 8},
    "rotary at other positions": {"pairs": 16, "rotary_seqlens": [3, 60]},
    "chosen slots": {"slots": 4, "cache_batch_idx": [3, 1], "pairs": 32},
    "a shared slot": {"new": 0, "cache_batch_idx": [1, 1]},
    "left padding": {"new": 2, "cache_leftpad": [9, 7], "pairs": 32, "causal": True},
    "left padding in chosen slots": {"slots": 3, "cache_batch_idx": [2, 0], "cache_leftpad": [9, 2]},
    "pages": {**PAGES, "new": 4, "pairs": 32, "causal": True},
    "pages, left padding and a window": {**PAGES, "new": 4, "cache_leftpad": [17, 1], "window_size": (9, 0)},
    "chosen rows of a page table": {**PAGES, "cache_batch_idx": [1, 0]},
    "chunks": {"new": 4, "pairs": 32, "attention_chunk": 16, "causal": True},
    "chunks in pages": {**PAGES, "new": 4, "attention_chunk": 8},
}
