"""Steps on a cache: what is written, and what attention then sees."""

import pytest
import torch

import fusedops
from fusedops import flash_attn as fa2
from fusedops import flash_attn_interface as fa3
from fusedops._runtime import triton_launch
from tests.support import flash_attn as reference
from tests.support.attention import FP16, Target, assert_close_to_plain
from tests.support.flash_attn import offsets, rotated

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


@pytest.mark.parametrize("case", CASES)
def test_a_step(target, case):
    check(step(target, **CASES[case]))


@pytest.mark.parametrize("paged", [False, True])
def test_packed_queries_and_new_keys(target, paged):
    arguments = step(target, new=5, pairs=32, causal=True, **(PAGES if paged else {}))
    arguments |= {name: arguments[name].flatten(0, 1) for name in "qkv"}
    starts = {"cu_seqlens_q": offsets([6, 2], target.device), "cu_seqlens_k_new": offsets([6, 3], target.device)}
    check(arguments | starts | {"max_seqlen_q": 6})


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("layout", ["sliced", "heads first", "beside the values"])
def test_a_cache_is_written_through_any_view(target, layout, paged):
    arguments = step(target, new=2, pairs=32, causal=True, **(PAGES if paged else {}))
    k, v = arguments["k_cache"], arguments["v_cache"]
    if layout == "sliced":
        k, v = (torch.cat([x, x * torch.nan], 1)[:, : x.shape[1]] for x in (k, v))
    elif layout == "heads first":
        k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    else:
        k, v = torch.stack([k, v], 1).unbind(1)
    check(arguments | {"k_cache": k, "v_cache": v})


def test_flash_attention_2s_form(target):
    def with_block_table(page_table, **arguments):
        return fa2.flash_attn_with_kvcache(**arguments, block_table=page_table)

    check(step(target, new=2, pairs=16, causal=True, softcap=3.0, **PAGES), with_block_table)
    lse = fa2.flash_attn_with_kvcache(**step(target, new=0, cache_seqlens=[0, 3]), return_softmax_lse=True)[1]
    assert (lse[0] == torch.inf).all() and lse[1].isfinite().all()


def test_decoding_token_by_token_is_causal_attention(target):
    q, k, v = target.inputs(2, 5, 5, 2, 64, FP16)
    caches, slopes = q.new_zeros(2, 2, 16, 2, 64), torch.rand(2, device=q.device)
    tokens = zip(*(x.split(1, 1) for x in (q, k, v)), strict=True)
    outs = [
        fa2.flash_attn_with_kvcache(query, *caches, key, value, cache_seqlens=length, alibi_slopes=slopes)
        for length, (query, key, value) in enumerate(tokens)
    ]
    expected = reference.dense(q.float(), k.float(), v.float(), slopes, causal=True)[0]
    torch.testing.assert_close(torch.cat(outs, 1).float(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("shared", [{}, PAGES], ids=["padded", "paged"])
def test_descales_of_an_fp8_cache(device, shared):
    arguments = step(Target("", device), causal=True, **shared)
    names = ("q", "k", "v", *CHANGED_BY_A_STEP)
    codes = {name: arguments[name].to(torch.float8_e4m3fn) for name in names}
    scales = {f"{name}_descale": torch.tensor([[1, 2], [0.5, 0.25]], device=device) for name in "qkv"}
    out = fa3.flash_attn_with_kvcache(**arguments | codes | scales)
    real = {name: x.double() for name, x in codes.items()}
    by_head = scales["q_descale"].repeat_interleave(2, 1)[:, None, :, None]
    exact = by_definition(**arguments | real | {"q": real["q"] * by_head**2})
    expected = torch.stack([result[0] for result in exact]) * by_head
    assert (out - expected).norm() < (0.04 if device == "cuda" else 0.01) * expected.norm()
    assert all(torch.equal(codes[name].double(), real[name]) for name in CHANGED_BY_A_STEP)


@pytest.mark.emulated
def test_a_step_is_one_launch_before_attention(monkeypatch):
    started, start = [], triton_launch._start
    monkeypatch.setattr(
        triton_launch, "_start", lambda kernel, *x: started.append(kernel.__name__) or start(kernel, *x)
    )
    arguments = step(Target("hopper", "cpu"), pairs=32, slots=3, cache_batch_idx=[2, 0], cache_leftpad=[3, 1])
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter, which is off where there is a GPU")
    with fusedops.backend("hopper", "triton"):
        fa3.flash_attn_with_kvcache(**arguments)
    assert started == ["append"]


@pytest.mark.parametrize("case", ["left padding in chosen slots", "pages", "one length for all"])
def test_compiled(device, case):
    torch.compiler.reset()
    compiled = torch.compile(fa3.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        check(step(Target("", device), **CASES[case]), compiled)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_lengths():
    arguments = step(Target("", "cuda"), pairs=32, causal=True, **PAGES)
    fa3.flash_attn_with_kvcache(**arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = fa3.flash_attn_with_kvcache(**arguments, return_softmax_lse=True)
    for _ in range(3):
        arguments["cache_seqlens"] += 1
        check(arguments, lambda **_: graph.replay() or results)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("new", [0, 1])
def test_an_idle_row_writes_nothing_and_gives_zeros(target, new, paged):
    """transformers pads a batch with a length of -1 and pages of -1."""
    pages = PAGES | {"page_table": [[4, 0, 2], [-1, -1, -1]]} if paged else {}
    arguments = step(target, new=new, pairs=16 * new, cache_seqlens=[3, -1], **pages)
    by_row = ("q", "k", "v", "cache_seqlens", "page_table")
    alone = {name: x[:1] if name in by_row else x.clone() for name, x in arguments.items()}
    expected = fa3.flash_attn_with_kvcache(**alone)
    out = fa3.flash_attn_with_kvcache(**arguments)
    torch.testing.assert_close(out, torch.cat([expected, torch.zeros_like(expected)]))
    assert all(torch.equal(arguments[name], alone[name]) for name in CHANGED_BY_A_STEP)


def test_offsets_of_absent_new_keys_are_ignored(device):
    arguments = step(Target("", device), new=0)
    with_offsets = fa3.flash_attn_with_kvcache(**arguments, cu_seqlens_k_new=offsets([1, 1]).to(device))
    assert torch.equal(with_offsets, fa3.flash_attn_with_kvcache(**arguments))


@pytest.mark.gpu
def test_pinned_lengths_are_read_at_the_time_of_the_call():
    arguments = step(Target("", "cuda"), new=0)
    expected = fa3.flash_attn_with_kvcache(**arguments)
    lengths = arguments["cache_seqlens"] = arguments["cache_seqlens"].cpu().pin_memory()
    fa3.flash_attn_with_kvcache(**arguments)
    torch.cuda._sleep(50_000_000)
    out = fa3.flash_attn_with_kvcache(**arguments)
    lengths += 9
    assert torch.equal(out, expected)


def test_values_that_were_a_view_of_the_keys_may_stop_being_one(target):
    q, a, b = (target.randn(1, rows, 1, 576, dtype=FP16) for rows in (1, 32, 32))
    for values in (a, b, a):
        with fusedops.backend(target.backend, "torch"):
            check({"q": q, "k_cache": a, "v_cache": values[..., :512]})


def test_a_gradient_is_refused():
    arguments = step(Target("", "cpu"))
    arguments["q"].requires_grad_()
    with pytest.raises(NotImplementedError, match="has no backward"):
        fa2.flash_attn_with_kvcache(**arguments).sum().backward()


@pytest.mark.parametrize(
    "changed, message",
    [
        ({"cache_seqlens": None}, "cache_seqlens is needed"),
        ({"cache_seqlens": 48}, "come to 49, but the cache has room for 48"),
        ({"cache_seqlens": [48, 1]}, "cache_seqlens, with the new keys, must lie"),
        ({"cache_seqlens": [1, 2, 3]}, "cache_seqlens must have 2 entries"),
        ({"cache_leftpad": [0, 8]}, "between cache_leftpad and"),
        ({"cache_batch_idx": [0, 2]}, "cache_batch_idx names"),
        ({**PAGES, "page_table": [[0, 9], [1, 2]]}, "block_table.* a page outside"),
        ({**PAGES, "page_table": [[9, 1], [2, 3]]}, "block_table.* a page outside"),
        ({**PAGES, "page_table": [[-1, 1], [2, 3]]}, "block_table.* a page outside"),
        ({"slots": 1}, "k_cache holds 1 sequences"),
        ({"pairs": 33}, "rotary_cos and rotary_sin must both be"),
        ({"pairs": 8, "rotary_seqlens": [64, 0]}, "outside the rotary tables"),
        ({"pairs": 8, "new": 0}, "need the new keys"),
        ({"v": None}, "v must be a tensor"),
        ({"k": torch.zeros(2, 1, 2, 64)}, "k must be torch.float16"),
        ({"q": torch.zeros(2, 1, 3, 64).half()}, "heads of query must be a multiple"),
        ({"softmax_scale": torch.inf}, "scale must be finite"),
    ],
)
def test_an_error_leaves_the_cache_unchanged(changed, message):
    arguments = step(Target("", "cpu"), **changed)
    before = [arguments[name].clone() for name in CHANGED_BY_A_STEP]
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        fa3.flash_attn_with_kvcache(**arguments)
    assert all(torch.equal(arguments[name], x) for name, x in zip(CHANGED_BY_A_STEP, before, strict=True))
