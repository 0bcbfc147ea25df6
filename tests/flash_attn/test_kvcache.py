"""Steps on a cache: what is written, and what attention then sees."""

from unittest import mock

import pytest
import torch

import fusedops
from fusedops import flash_attn as fa2
from fusedops import flash_attn_interface as fa3
from fusedops._attention import routes
from fusedops._runtime import triton_launch
from fusedops._runtime.plan_cache import forget_plans
from tests.support import flash_attn as reference
from tests.support.attention import FP16, Target
from tests.support.cache_steps import CASES, CHANGED_BY_A_STEP, PAGES, by_definition, check, step
from tests.support.flash_attn import offsets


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
def test_a_cache_is_written_and_read_through_any_view(target, layout, paged, monkeypatch):
    arguments = step(target, new=2, pairs=32, causal=True, **(PAGES if paged else {}))
    k, v = arguments["k_cache"], arguments["v_cache"]
    if layout == "sliced":
        k, v = (torch.cat([x, x * torch.nan], 1)[:, : x.shape[1]] for x in (k, v))
    elif layout == "heads first":
        k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    else:
        k, v = torch.stack([k, v], 1).unbind(1)
    attend = mock.Mock(wraps=routes.attend)
    monkeypatch.setattr(routes, "attend", attend)
    forget_plans()
    check(arguments | {"k_cache": k, "v_cache": v})
    call = attend.call_args.args[0]
    assert (call.k.data_ptr(), call.v.data_ptr()) == (k.data_ptr(), v.data_ptr())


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
