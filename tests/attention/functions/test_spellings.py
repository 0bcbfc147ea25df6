"""Casts, in-place operations, aliases and short rows mean in a score function what they mean on PyTorch's tensors."""

import functools
import itertools
import random

import numpy
import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops._attention.functions.tracing import trace
from tests.support.flex import Shape, every_target

DTYPES = {
    "bool": ("bool", "BoolTensor", "bool"),
    "uint8": ("byte", "ByteTensor", None),
    "int8": ("char", "CharTensor", None),
    "int16": ("short", "ShortTensor", None),
    "int32": ("int", "IntTensor", None),
    "int64": ("long", "LongTensor", "int"),
    "float16": ("half", "HalfTensor", None),
    "bfloat16": ("bfloat16", "BFloat16Tensor", None),
    "float32": ("float", "FloatTensor", None),
    "float64": ("double", "DoubleTensor", "float"),
}
"""For each dtype: its method, its legacy class and Python's type."""


def casts(dtype):
    method, legacy, builtin = DTYPES[dtype]
    like = f"torch.ones((), dtype=torch.{dtype})"
    yield from (f".to(torch.{dtype})", f".to(dtype=torch.{dtype})", f".to(s.device, torch.{dtype})", f".{method}()")
    yield from (
        f".type(torch.{dtype})",
        f".type('torch.{legacy}')",
        f".type(torch.{legacy})",
        f".type(dtype=torch.{dtype})",
    )
    yield from (f".to({like})", f".type_as({like})", f".to(q.{method}())", f".to(torch.{dtype}, copy=True)")
    yield from (f".to({builtin})", f".to(dtype={builtin})") if builtin else ()


MAYBE_ALIASES = [
    *("x", "+x", "x ** 1", "x * 1", "x.floor()", "x.ceil()", "x.round()", "x.trunc()", "x.abs()", "x.clone()"),
    *("x.detach()", "x.contiguous()", "x.to(x.dtype)", "x.to(x.dtype, copy=True)", "x.to(x.device)", "x.float()"),
    *("x.long()", "x.type_as(x)", "x.clamp(min=-99)", "x.unsqueeze(0).squeeze(0)", "torch.where(q >= 0, x, x)"),
]
CHANGES = [
    *("t += 1", "t -= 2", "t *= 3", "t %= 4", "t **= 2", "t.add_(2, alpha=3)", "t.mul_(2)", "t.neg_()", "t.abs_()"),
    *("t.clamp_(1, 3)", "t.clamp_min_(2)", "F.relu(t, inplace=True)", "F.relu(t, True)", "torch.relu_(t)", "t.zero_()"),
    *("t.fill_(2)", "t.copy_(q)", "t.masked_fill_(q > k, 1)", "t += 1; t += t"),
]
TRACED = [
    "return s + (k / 3).to(int) + (k % 5).to(bool) + (k / 2).type('torch.LongTensor')",
    "F.relu(s, inplace=True); return s",
    "t = s ** 1; t += 1; u = k.floor(); u *= 3; return s + k + t * u / 9",
    "return s * numpy.float32(0.5) + (k % numpy.int64(3))",
    "return s + torch.dot(rows[q], rows[k])",
    "return s + (rows[q] * rows[k]).sum(-1) + picks[k].amax() / 4 - rows[q].mean()",
    "return torch.where((picks[q] == k.unsqueeze(0)).any(), s, s - 3)",
    "with torch.no_grad(): t = s * 2\n    return s + t",
]
SHAPE = Shape(1, 1, 7, 9, 16)


def function(body, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    rows, picks = torch.randn(9, 4, generator=generator), torch.randint(9, (9, 3), generator=generator)
    names = {"torch": torch, "F": F, "numpy": numpy, "rows": rows.to(device), "picks": picks.to(device)}
    exec(f"def score_mod(s, b, h, q, k):\n    {body}", names)
    return names["score_mod"]


def one_score_at_a_time(score_mod, q, k, v):
    scores = (q @ k.mT)[0, 0] / 4
    places = itertools.product(range(1), range(1), *map(range, scores.shape))
    changed = [score_mod(scores[place[2:]].clone(), *map(torch.tensor, place)).to(q.dtype) for place in places]
    return torch.stack(changed).view(scores.shape).softmax(-1) @ v


def assert_means_the_same(body):
    """Where PyTorch itself refuses the function, any result or error will do."""
    inputs = [torch.randn(1, 1, length, 16, requires_grad=True) for length in (7, 9, 9)]
    try:
        expected = one_score_at_a_time(function(body), *inputs)
        wanted = torch.autograd.grad(expected.square().sum(), inputs, materialize_grads=True)
    except RuntimeError:
        return False
    out = fusedops.flex_attention(*inputs, function(body))
    got = torch.autograd.grad(out.square().sum(), inputs, materialize_grads=True)
    torch.testing.assert_close((out, got), (expected, wanted), atol=1e-3, rtol=1e-3, msg=lambda x: f"{body}\n{x}")
    return True


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_spelling_of_a_cast(dtype):
    for cast in casts(dtype):
        body = f"return s + (k * 7.3 % 3.01 + k % 2 * 97){cast} % 4 + (k * 53){cast} % 3"
        assert assert_means_the_same(body)
        trace(function(body), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("alias", MAYBE_ALIASES)
def test_a_change_in_place_reaches_aliases_and_nothing_else(alias):
    rng = random.Random(alias)
    bodies = [
        f"x = {source}; t = {alias}; {change}; return s + (x + 2 * t) / 9"
        for source in ("s", "s * 2", "k - 3")
        for change in rng.sample(CHANGES, 7)
    ]
    assert sum(map(assert_means_the_same, bodies)) >= 7


@pytest.mark.parametrize("body", TRACED)
def test_these_are_right_and_compile(body):
    assert assert_means_the_same(body)
    trace(function(body), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("cut", ["s.detach()", "s.data", "(s * 2).detach().mul_(2)"])
def test_a_function_that_pytorch_runs_keeps_its_cuts_of_the_gradient(cut):
    assert assert_means_the_same(f"return s + torch.lgamma({cut}.abs() + 1)")


def test_an_out_argument_is_refused():
    with pytest.raises(RuntimeError, match="out="):
        fusedops.flex_attention(*torch.ones(3, 1, 1, 4, 8), function("t = s * 2; torch.add(t, 1, out=t); return t"))


@every_target
def test_the_kernels_follow_casts_and_rows(target):
    def chained(device):
        functions = [function(body, device) for body in (TRACED[0], TRACED[1], *TRACED[4:7])]
        return lambda s, *place: functools.reduce(lambda s, each: each(s * 1, *place), functions, s) / 8

    q, k, v = SHAPE.inputs(target, torch.float16)
    expected = one_score_at_a_time(chained("cpu"), *(x.cpu().double() for x in (q, k, v)))
    with fusedops.backend(target.backend):
        out = fusedops.flex_attention(q, k, v, chained(target.device))
    torch.testing.assert_close(out.cpu().double(), expected, atol=4e-3, rtol=4e-3)
