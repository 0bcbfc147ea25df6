"""Attention under `torch.func`, in forward mode, and differentiated twice."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from fusedops import memory_efficient_attention as attention
from fusedops._attention.routes import operators
from fusedops._attention.routes import reference as routes_reference
from fusedops.fmha import attn_bias as masks
from tests.support import transforms
from tests.support.attention import FP64, Target, alibi_bias, dense_bias, every_target, plain_attention
from tests.support.masks import masked_case
from tests.support.transforms import assert_transforms_alike, every_transform

CPU = Target("torch", "cpu")
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop.*fusedops::_attention_forward")


@pytest.fixture(autouse=True)
def several_row_spans(monkeypatch):
    """The plain definition then has several terms, as it has on long inputs."""
    whole = routes_reference.row_spans
    monkeypatch.setattr(
        routes_reference,
        "row_spans",
        lambda *call: [rows[start : start + 5] for rows in whole(*call) for start in range(0, len(rows), 5)],
    )


def reference(mask=None):
    return lambda q, k, v: plain_attention(q, k, v, dense_bias(mask, torch.empty(q.shape, device=q.device), k))[0]


@every_target
@every_transform
def test_every_backend(target, transform):
    inputs, mask = target.inputs(1, 9, 9, 2, 16, target.precise), masks.LowerTriangularMask()
    if not target.passes(*inputs, mask):
        pytest.skip(f"{target.backend} has no backward pass")
    with fusedops.backend(target.backend):
        assert_transforms_alike(transform, lambda q, k, v: attention(q, k, v, mask), reference(mask), inputs)


@every_transform
@pytest.mark.parametrize("kind", ["window", "packed", "cross", "padded", "paged"])
def test_masks_with_grouped_heads(transform, kind):
    mask, q_rows, kv_rows = masked_case(kind)
    inputs = CPU.inputs(1, q_rows, kv_rows, 4, 8, FP64, kv_heads=2, value_dim=6)
    assert_transforms_alike(transform, lambda q, k, v: attention(q, k, v, mask), reference(mask), inputs)


@every_transform
@pytest.mark.parametrize("bias_shape", [(2, 3, 7, 9), (1, 3, 1, 9)], ids=str)
def test_modifiers_and_the_lse(device, transform, bias_shape):
    inputs = Target("", device).inputs(2, 7, 9, 3, 8, torch.float32)
    inputs += [torch.randn(3, 1, device=device), torch.randn(bias_shape, device=device)]
    slopes = torch.rand(3, device=device)
    alibi = alibi_bias(slopes, None, *inputs[:2]).expand(2, -1, -1, -1).contiguous()

    def joined(out, lse):
        return out + lse.mT[..., None]

    def ours(q, k, v, sinks, bias):
        options = {"softcap": 2.0, "alibi_slopes": slopes, "sinks": sinks[:, 0]}
        return joined(*fusedops.memory_efficient_attention_partial(q, k, v, bias, **options))

    def exact(q, k, v, sinks, bias):
        return joined(*plain_attention(q, k, v, bias, softcap=2.0, alibi=alibi, sinks=sinks))

    assert_transforms_alike(transform, ours, exact, inputs)


@every_transform
def test_other_layouts_and_merged_parts(transform):
    def merged(q, k, v):
        halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
        outs, lses = zip(*(fusedops.memory_efficient_attention_partial(q, *half) for half in halves), strict=True)
        return fusedops.merge_attentions(outs, lses)[0]

    def sdpa(*inputs):
        return fusedops.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)

    for ours, shape in (
        (merged, (2, 6, 2, 4)),
        (sdpa, (2, 6, 2, 4)),
        (attention, (2, 6, 4)),
        (attention, (1, 6, 2, 2, 4)),
    ):
        assert_transforms_alike(transform, ours, reference(), [torch.randn(shape, dtype=FP64) for _ in "qkv"])


@every_target
@pytest.mark.parametrize("transform", [transforms.grad, transforms.jvp, transforms.gradient_penalty])
def test_dropout_keeps_its_pattern(target, transform):
    inputs = target.inputs(1, 9, 16, 2, 16, target.precise)
    if not target.passes(*inputs, p=0.3):
        pytest.skip(f"{target.backend} has no backward pass with dropout")

    def ours(q, k, v):
        torch.manual_seed(1)
        return attention(q, k, v, p=0.3)

    # With the identity for V, the output shows which weights are kept. A transform draws as it does in the test.
    identity = torch.eye(16).to(inputs[0])[None, :, None].expand(-1, -1, 2, -1).contiguous()
    with fusedops.backend(target.backend):
        shown = []
        transform(lambda q, k, v: shown.append(ours(q, k, identity).detach() != 0) or q * k[:, :9] * v[:, :9], inputs)
        kept = torch._C._functorch.get_unwrapped(shown[0]) if transform is not transforms.gradient_penalty else shown[0]
        assert 0.5 < kept.float().mean() < 0.9
        factor = kept.transpose(1, 2).double() / 0.7
        assert_transforms_alike(transform, ours, lambda q, k, v: plain_attention(q, k, v, kept=factor)[0], inputs)


def test_vmap_follows_its_randomness():
    q = torch.randn(1, 9, 2, 8).expand(2, -1, -1, -1, -1)

    def run(randomness):
        return torch.vmap(lambda x: attention(x, x, x, p=0.5), randomness=randomness)(q)

    assert torch.equal(*run("same"))
    assert not torch.equal(*run("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        run("error")


def test_vmap_makes_one_call(monkeypatch):
    batches, plan_for = [], operators.plan_for
    monkeypatch.setattr(
        operators, "plan_for", lambda call, options: batches.append(len(call.q)) or plan_for(call, options)
    )
    transforms.vmap_of_grad(attention, CPU.inputs(2, 9, 9, 2, 8, FP64))
    assert batches == [6, 6]


def test_forward_mode_needs_linear_memory(monkeypatch):
    monkeypatch.undo()

    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            result = operator(*arguments, **options or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Largest() as largest:
        transforms.jvp(attention, CPU.inputs(1, 3000, 3000, 1, 8, torch.float32))
    assert 3000 * 8 < largest.elements < 3000 * 3000 // 8


@pytest.mark.parametrize("transform", [transforms.grad, transforms.vmap_of_grad, transforms.jvp])
def test_compiled(transform):
    torch._dynamo.reset()
    inputs = CPU.inputs(2, 7, 9, 2, 8, FP64)
    function = {
        transforms.grad: lambda f: torch.func.grad(lambda q: f(q, *inputs[1:]).sin().sum()),
        transforms.vmap_of_grad: lambda f: torch.vmap(
            torch.func.grad(lambda q: f(q[None], inputs[1][:1], inputs[2][:1]).sin().sum())
        ),
        transforms.jvp: lambda f: lambda q: torch.func.jvp(lambda q: f(q, *inputs[1:]), (q,), (q.cos(),))[1],
    }[transform]
    got = torch.compile(function(attention), backend="aot_eager")(inputs[0])
    torch.testing.assert_close(got, function(reference())(inputs[0]))
