"""Packed sequences, whose lengths stay on the device."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops import flash_attn as fa2
from fusedops import flash_attn_interface as fa3
from tests.support import flash_attn as reference
from tests.support.attention import FP16
from tests.support.flash_attn import offsets


def packed_inputs(target, q_rows, kv_rows):
    return [x[0] for x in target.inputs(1, q_rows, kv_rows, 2, 64, FP16, kv_heads=1)]


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (6, 3)}], ids=str)
@pytest.mark.parametrize("slack", [0, 1000])
def test_rows_after_the_last_sequence_get_zeros(target, slack, options):
    cu_q, cu_k = offsets([7, 0, 30, 5], target.device), offsets([20, 4, 11, 0], target.device)
    inputs = packed_inputs(target, 50, 41)

    def ours(q, k, v):
        q, k, v = (
            x.where(torch.arange(len(x), device=x.device)[:, None, None] < n, torch.nan)
            for x, n in ((q, 42), (k, 35), (v, 35))
        )
        return fa2.flash_attn_varlen_func(
            q, k, v, cu_q, cu_k, 30 + slack, 20 + slack, return_attn_probs=True, **options
        )

    reference.check(ours, lambda *x: reference.packed(*x, cu_q, cu_k, **options), inputs, empty=torch.inf)
    leaves = [x.requires_grad_() for x in inputs]
    out = fa2.flash_attn_varlen_func(*leaves, cu_q, cu_k, 30 + slack, 20 + slack, **options)
    dq, dk, dv = torch.autograd.grad(out, leaves, torch.ones_like(out))
    assert not (out[42:].any() or dq[42:].any() or dk[35:].any() or dv[35:].any())


@pytest.mark.parametrize("chunk", [0, 8])
@pytest.mark.parametrize("used", ["q", "k", "qk"])
def test_seqused_shortens_sequences_in_their_rows(target, used, chunk):
    cu_q, cu_k = offsets([12, 25], target.device), offsets([30, 9], target.device)
    lengths = {"q": [5, 24], "k": [17, 8]}
    options = {f"seqused_{side}": torch.tensor(lengths[side], device=target.device).int() for side in used}
    options |= {"causal": True, "attention_chunk": chunk}
    reference.check(
        lambda *x: fa3.flash_attn_varlen_func(*x, cu_q, cu_k, 25, 30, return_attn_probs=True, **options),
        lambda *x: reference.packed(*x, cu_q, cu_k, **options),
        packed_inputs(target, 40, 40),
    )


@given(st.data())
def test_any_lengths_window_and_chunk(data):
    count = data.draw(st.integers(1, 3))
    q_lens, k_lens = (data.draw(st.lists(st.integers(0, 9), min_size=count, max_size=count)) for _ in "qk")
    options = {
        "causal": data.draw(st.booleans()),
        "window_size": data.draw(st.tuples(st.integers(-1, 4), st.integers(-1, 4))),
        "attention_chunk": data.draw(st.integers(0, 5)),
    }
    for side, lengths in (("q", q_lens), ("k", k_lens)):
        if data.draw(st.booleans()):
            options[f"seqused_{side}"] = torch.tensor([data.draw(st.integers(0, n)) for n in lengths])
    spare = data.draw(st.integers(0, 2))
    q, k, v = (torch.randn(sum(n) + spare, 2, 8, dtype=torch.float64) for n in (q_lens, k_lens, k_lens))
    cu_q, cu_k = offsets(q_lens), offsets(k_lens)
    got = fa3.flash_attn_varlen_func(q, k, v, cu_q, cu_k, max(q_lens), max(k_lens), return_attn_probs=True, **options)
    torch.testing.assert_close(got, reference.packed(q, k, v, cu_q, cu_k, **options))


def test_packed_forms_and_slopes_by_sequence(device):
    qkv, cu = torch.randn(20, 3, 2, 16, device=device), offsets([6, 14], device)
    options = {"causal": True, "alibi_slopes": torch.rand(2, 2, device=device)}
    expected = functools.partial(reference.packed, cu_q=cu, cu_k=cu, **options)
    reference.check(
        lambda qkv: fa2.flash_attn_varlen_qkvpacked_func(qkv, cu, 14, return_attn_probs=True, **options),
        lambda qkv: expected(*qkv.unbind(1)),
        [qkv],
    )
    reference.check(
        lambda q, kv: fa2.flash_attn_varlen_kvpacked_func(q, kv, cu, cu, 14, 14, return_attn_probs=True, **options),
        lambda q, kv: expected(q, *kv.unbind(1)),
        [qkv[:, 0], qkv[:, 1:]],
    )


def test_a_side_without_offsets_is_a_dense_batch(device):
    q, kv, cu_k = torch.randn(2, 4, 2, 8, device=device), torch.randn(9, 2, 8, device=device), offsets([6, 3], device)
    out, lse = fa3.flash_attn_varlen_func(q, kv, kv, None, cu_k, None, 6, return_attn_probs=True)
    expected = reference.packed(q.flatten(0, 1), kv, kv, [0, 4, 8], cu_k)
    torch.testing.assert_close((out.flatten(0, 1), lse.transpose(0, 1).flatten(1)), expected)


@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (9, 0)}], ids=str)
def test_a_block_table(target, options):
    """K and V are halves of each block, as vLLM lays them out."""
    cu_q, cu_k = offsets([20, 3], target.device), offsets([40, 17], target.device)
    table = torch.tensor([[4, 0, 2], [1, 5, 0]], device=target.device).int()
    q, blocks = target.randn(23, 2, 64, dtype=FP16), target.randn(6, 2, 16, 1, 64, dtype=FP16)

    def gathered(pages):
        return torch.cat([pages[table[0].long()].flatten(0, 1)[:40], pages[table[1].long()].flatten(0, 1)[:17]])

    reference.check(
        lambda q, blocks: fa2.flash_attn_varlen_func(
            q, *blocks.unbind(1), cu_q, cu_k, 20, 40, return_attn_probs=True, block_table=table, **options
        ),
        lambda q, blocks: reference.packed(q, *map(gathered, blocks.unbind(1)), cu_q, cu_k, **options),
        [q, blocks],
        backward=False,
    )


def attend_by_lengths(qkv, lengths):
    cu = F.pad(lengths.cumsum(0), (1, 0)).int()
    return fa2.flash_attn_varlen_qkvpacked_func(qkv, cu, 32, causal=True)


def attend_to_used(qkv, lengths):
    cu = torch.arange(4, device=qkv.device).int() * 13
    return fa3.flash_attn_varlen_func(*qkv.unbind(1), cu, cu, 13, 13, lengths, lengths, attention_chunk=4)


@pytest.mark.parametrize("function, backend", [(attend_by_lengths, "inductor"), (attend_to_used, "aot_eager")])
def test_one_compiled_graph_serves_any_lengths(device, function, backend):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    qkv = torch.randn(40, 3, 2, 16, device=device, requires_grad=True)
    for step, lengths in enumerate(([13, 13, 13], [1, 0, 9])):
        lengths = torch.tensor(lengths, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = compiled(qkv, lengths), function(qkv, lengths)
        torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), qkv)) for out in results])
    if device == "cpu":
        with pytest.raises(RuntimeError, match=r"max_seqlen_q is less|seqused_q must lie"):
            compiled(qkv, torch.tensor([33, 0, 0]))


def test_each_sample_of_vmap_has_its_own_lengths():
    qkv, lengths = torch.randn(2, 40, 3, 2, 16), torch.tensor([[4, 9, 2], [30, 0, 10]])
    expected = torch.stack([attend_by_lengths(*sample) for sample in zip(qkv, lengths, strict=True)])
    torch.testing.assert_close(torch.vmap(attend_by_lengths)(qkv, lengths), expected)
    with pytest.raises(RuntimeError, match="cu_seqlens_q must start at 0, never fall, and end within"):
        torch.vmap(attend_by_lengths)(qkv, lengths + 1)


def test_a_longest_length_that_changes_does_not_recompile():
    torch.compiler.reset()
    compiled = torch.compile(fa2.flash_attn_varlen_func, fullgraph=True, backend="aot_eager", dynamic=True)
    for step, lengths in enumerate(([5, 9, 3], [11, 4, 4, 6], [21, 0, 0])):
        cu, (q, k, v) = offsets(lengths), (torch.randn(sum(lengths), 2, 8) for _ in range(3))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out = compiled(q, k, v, cu, cu, max(lengths), max(lengths))
        torch.testing.assert_close(out, reference.packed(q, k, v, cu, cu)[0])


@pytest.mark.parametrize("function", [attend_by_lengths, attend_to_used])
def test_nothing_reads_a_tensor_on_the_way_to_the_kernel(function):
    class RefuseReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), operator
            return operator(*arguments, **(options or {}))

    qkv, lengths = torch.randn(40, 3, 2, 16), torch.tensor([4, 9, 2])
    with RefuseReads():
        out = function(qkv, lengths)
    torch.testing.assert_close(out, function(qkv, lengths))


@pytest.mark.gpu
@pytest.mark.parametrize("function", [attend_by_lengths, attend_to_used])
def test_a_cuda_graph_serves_any_lengths(function):
    qkv = torch.randn(40, 3, 2, 64, device="cuda", dtype=FP16, requires_grad=True)
    lengths = torch.tensor([13, 13, 13], device="cuda")

    def step():
        out = function(qkv, lengths)
        return out.detach(), torch.autograd.grad(out, qkv, torch.ones_like(out))

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    lengths.copy_(torch.tensor([2, 0, 11]))
    graph.replay()
    torch.testing.assert_close(results, step(), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    "changed, message",
    [
        ({"max_seqlen_q": 5}, "max_seqlen_q is less than"),
        ({"max_seqlen_k": 5}, "max_seqlen_k is less than"),
        ({"max_seqlen_k": 6.0}, "max_seqlen_k must be an int"),
        ({"cu_seqlens_q": offsets([6, 5])}, "cu_seqlens_q must start at 0, never fall, and end within"),
        ({"cu_seqlens_k": torch.tensor([0, 5, 4])}, "cu_seqlens_k must start at 0"),
        ({"cu_seqlens_k": offsets([6])}, "cu_seqlens_q describes 2 sequences, but cu_seqlens_k 1"),
        ({"cu_seqlens_q": [0, 6, 10]}, "cu_seqlens_q must be an int32 or int64 tensor"),
        ({"seqused_k": torch.tensor([6, 5])}, "seqused_k must lie between"),
    ],
)
def test_errors_name_the_argument(changed, message):
    q, cu = torch.randn(10, 2, 8), offsets([6, 4])
    arguments = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "max_seqlen_q": 6, "max_seqlen_k": 6}
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        fa3.flash_attn_varlen_func(q, q, q, **arguments | changed)
