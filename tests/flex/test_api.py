"""The interface: PyTorch's meaning, errors, functions that we cannot compile, and other ways to call it."""

import inspect
import warnings

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch
from torch.utils.flop_counter import FlopCounterMode

import fusedops
from fusedops import create_block_mask, flex_attention
from fusedops._attention.call import Saved
from fusedops._attention.plans import planning
from fusedops._attention.routes import operators
from tests.support.flex import gradients, inputs, plain_flex, visible_under
from tests.support.flex_patterns import causal, documents


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_the_signatures_are_pytorchs(name):
    ours, theirs = (
        list(inspect.signature(getattr(module, name)).parameters.values()) for module in (fusedops, pytorch)
    )
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [(p.name, p.kind, p.default) for p in theirs]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_it_agrees_with_pytorchs(device):
    q, k, v = (x.detach() for x in inputs(device, heads=4))
    slopes = torch.rand(4, device=device)
    mask = pytorch.create_block_mask(pytorch.or_masks(causal, lambda b, h, q, k: k < 9), 2, None, 70, 70, device, 32)
    arguments = (q, k[:, :2], v[:, :2], lambda s, b, h, q, k: s + slopes[h] * (k - q) + b, mask, 0.3, True)
    ours, theirs = (
        attention(*arguments, return_aux=pytorch.AuxRequest(lse=True))
        for attention in (flex_attention, pytorch.flex_attention)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(flex_attention(*arguments, return_lse=True)[1], ours[1].lse)


@pytest.mark.parametrize("heads_first", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_the_output_has_the_layout_of_the_query_and_may_be_changed_in_place(device, heads_first, masked):
    q = inputs(device, dtype=torch.bfloat16)[0]
    q = q if heads_first else q.transpose(1, 2).contiguous().transpose(1, 2)
    out = flex_attention(q, q, q, block_mask=create_block_mask(causal, 1, 1, 70, 70, device) if masked else None)
    assert out.stride() == q.stride()
    assert out.mul_(2).requires_grad


def test_keys_may_be_shared_by_the_batch_or_expanded_over_heads(device):
    q, k, v = leaves = inputs(device)
    mask = create_block_mask(causal, 2, None, 70, 70, device)
    k, v = k[:1, :1].expand(1, 2, -1, -1), v[:1, :1].expand(1, 2, -1, -1)
    wanted = plain_flex(q, k, v, visible=visible_under(mask, (2, 2, 70, 70)))[0]
    got = gradients(flex_attention(q, k, v, block_mask=mask), leaves)
    torch.testing.assert_close(got, gradients(wanted, leaves), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sizes", [(0, 2, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0)], ids=str)
def test_empty_calls(device, sizes):
    batch, heads, q_len, kv_len = sizes
    q, k = (torch.randn(batch, heads, n, 16, device=device, requires_grad=True) for n in (q_len, kv_len))
    weight = torch.ones((), device=device, requires_grad=True)
    mask = create_block_mask(causal, None, None, q_len, kv_len, device)
    out, lse = flex_attention(q, k, k, lambda s, *_: s * weight, mask, return_lse=True)
    assert out.shape == q.shape and not out.any() and (lse == -torch.inf).all()
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), (q, k, weight)))


def test_autocast(device):
    with torch.autocast(device, torch.bfloat16):
        assert flex_attention(*inputs(device), lambda s, *_: s * 2).dtype == torch.bfloat16


SHORT = torch.zeros(50)
MISTAKES = {
    "block_mask was made for 64 queries": lambda q: {"block_mask": create_block_mask(causal, 1, 1, 64, 70, "cpu")},
    r"must have shape \[2 or 1, 2 or 1": lambda q: {"block_mask": create_block_mask(causal, 1, 3, 70, 70, "cpu")},
    "block_mask must be a BlockMask": lambda q: {"block_mask": q},
    "needs enable_gqa": lambda q: {"key": q[:, :1], "value": q[:, :1]},
    "different head sizes": lambda q: {"key": q[..., :8]},
    "the same batch size, heads and length": lambda q: {"value": q[:, :, :9]},
    r"\[batch, heads, length, dim\]": lambda q: {"query": q[0]},
    "one dtype": lambda q: {"key": q.double(), "score_mod": lambda s, *_: s},
    "score_mod must be a function": lambda q: {"score_mod": 1},
    "score_mod: branches on an index": lambda q: {"score_mod": lambda s, b, h, q, k: s if q > k else -s},
    "score_mod: must return a scalar": lambda q: {"score_mod": lambda *_: None},
    "score_mod: indexes dimension 0 .* by the key": lambda q: {"score_mod": lambda s, b, h, q, k: s + SHORT[k]},
    "score_mod: divides an integer by zero": lambda q: {"score_mod": lambda s, b, h, q, k: s + q // 0},
    "not both": lambda q: {"return_lse": True, "return_aux": pytorch.AuxRequest()},
    "scale must be finite": lambda q: {"scale": torch.inf},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    q = inputs()[0]
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        flex_attention(**{"query": q, "key": q, "value": q} | MISTAKES[message](q))


def test_mistakes_in_a_mask_function():
    with pytest.raises(ValueError, match="mask_mod: must return a boolean"):
        create_block_mask(lambda b, h, q, k: q - k, 1, 1, 9, 9, "cpu")
    with pytest.raises(RuntimeError, match="mask_mod indexes a captured tensor out of range"):
        create_block_mask(lambda b, h, q, k: SHORT[q + k] == 0, 1, 1, 40, 40, "cpu")
    with pytest.raises(ValueError, match="BLOCK_SIZE must lie"):
        create_block_mask(causal, 1, 1, 9, 9, "cpu", 0)


def test_an_operation_that_we_cannot_compile_is_named_and_served(device):
    leaves = [*inputs(device), torch.randn(70, 3, device=device, requires_grad=True)]
    points, layer = leaves[3], 0

    def score_mod(s, b, h, q, k):
        return s + (points[q] * points[k]).sum(-1) + torch.lgamma(s.abs() + 1 + layer)

    wanted = gradients(plain_flex(*leaves[:3], score_mod)[0], leaves)
    with pytest.warns(RuntimeWarning, match="score_mod uses .*, which our kernels cannot compile"):
        out = flex_attention(*leaves[:3], score_mod)
    layer = 5  # the backward pass must still see what the forward pass did
    torch.testing.assert_close(gradients(out, leaves), wanted, atol=2e-3, rtol=1e-3)
    with fusedops.backend("triton"), pytest.raises(ValueError, match="score_mod uses lgamma"):
        flex_attention(*leaves[:3], lambda s, *_: torch.lgamma(s))
    with fusedops.backend("torch"), warnings.catch_warnings():
        warnings.simplefilter("error")
        flex_attention(*leaves[:3], score_mod)
    assert (
        "cannot compile score_mod, which uses lgamma"
        in str(fusedops.flex.explain(*leaves[:3], lambda s, *_: torch.lgamma(s)))
        or device == "cpu"
    )


def test_a_mask_function_that_we_cannot_compile(device):
    leaves, sinks = inputs(device), torch.tensor([3, 40], device=device)
    with pytest.warns(RuntimeWarning, match="mask_mod uses"):
        mask = create_block_mask(lambda b, h, q, k: ((k - sinks).prod() == 0) | (q == k), 1, 1, 70, 70, device, 64)
        got = gradients(flex_attention(*leaves, block_mask=mask), leaves)
    visible = torch.eye(70, dtype=torch.bool, device=device).index_fill(1, sinks, True)
    torch.testing.assert_close(got, gradients(plain_flex(*leaves, visible=visible)[0], leaves), atol=1e-4, rtol=1e-4)


def test_changing_a_captured_tensor_before_the_backward_pass_is_an_error():
    bias = torch.randn(70)
    out = flex_attention(*inputs(), lambda s, b, h, q, k: s + bias[k])
    bias += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_mask_from_inference_mode_serves_training():
    with torch.inference_mode():
        mask = create_block_mask(documents(70, "cpu", (30,)), 1, 1, 70, 70, "cpu")
    leaves = inputs()
    wanted = plain_flex(*leaves, visible=visible_under(mask, (2, 2, 70, 70)))[0]
    got = gradients(flex_attention(*leaves, block_mask=mask), leaves)
    torch.testing.assert_close(got, gradients(wanted, leaves), atol=1e-4, rtol=1e-4)


def with_table(q, k, v, table):
    mask = create_block_mask(causal, 1, 1, q.shape[2], q.shape[2], q.device)
    return flex_attention(q, k, v, lambda s, b, h, q, k: s.tanh() * table[h, (q - k) % 3], mask, return_lse=True)


def test_first_and_second_derivatives():
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 2, 4, 3)] * 3 + [(2, 3)]]
    assert torch.autograd.gradcheck(with_table, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(with_table, leaves, fast_mode=True)


def test_vmap_and_grad():
    q, tables = torch.randn(3, 1, 2, 9, 4), torch.randn(3, 2, 3)
    each = torch.func.grad(lambda q, table: with_table(q, q, q, table)[0].square().sum(), (0, 1))
    for n, got in enumerate(zip(*torch.vmap(each)(q, tables), strict=True)):
        leaves = [x[n].clone().requires_grad_() for x in (q, tables)]
        torch.testing.assert_close(got, gradients(with_table(*[leaves[0]] * 3, leaves[1])[0], leaves)[1:])


def test_meta_tensors_and_counting():
    with FlopCounterMode(display=False) as counter:
        out, _ = with_table(*inputs("meta"), torch.zeros(2, 3, device="meta"))
    assert out.shape == (2, 2, 70, 16) and counter.get_total_flops() == 4 * out.numel() * 70


def test_the_torch_backend_never_holds_all_the_scores():
    largest = 0

    class Watch(fusedops._runtime.torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            nonlocal largest
            result = function(*arguments, **options or {})
            largest = max(largest, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    q, weight = torch.randn(1, 1, 4096, 8), torch.ones(1, requires_grad=True)
    request = fusedops.flex._api._request(q, q, q, lambda s, *_: s * weight, None, None, False)
    call, options = fusedops.flex._functions.call_of(request)
    call = operators.lowered(call.with_operands(*(x.transpose(1, 2) for x in call.operands)), options)
    plan = planning.plan_for(call, options)
    with Watch(), torch.no_grad():
        out, lse, _, softmax_stats = plan.forward.run(call)
        plan.backward(Saved(call, out, lse, out, softmax_stats=softmax_stats))
    assert 4096 < largest <= 4096**2 // 16


def test_tiles_as_text_and_as_a_plot():
    mask = create_block_mask(causal, None, None, 192, 192, "cpu")
    assert fusedops.flex.format_tiles(mask).splitlines() == [
        "▒··",
        "█▒·",
        "██▒",
        "3 full, 3 partial and 3 empty tiles of 64 x 64",
    ]
    assert fusedops.flex.format_tiles(mask, width=2).splitlines()[:2] == ["▒·", "█▒"]
    figure = pytest.importorskip("matplotlib.figure").Figure()
    assert fusedops.flex.plot_tiles(mask, axes=figure.subplots()).images[0].get_array().shape == (3, 3)
