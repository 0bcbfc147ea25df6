"""Every backend with score functions, against float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest

import fusedops
from fusedops._attention.routes import operators
from tests.support.attention import BF16, FP16
from tests.support.flex import ON_GPU, Shape, check, every_target, on_own_kernels, plain_flex, visible_under
from tests.support.flex_patterns import causal, small


def parameter(target, *shape, dtype=torch.float32):
    return torch.randn(shape, device=target.device).to(dtype).requires_grad_()


def relative_bias(target, shape):
    table = parameter(target, shape.heads, 41)
    return lambda s, b, h, q, k: s + table[h, (k - q).clamp(-20, 20) + 20], [table]


def softcap_and_alibi(target, shape):
    return lambda s, b, h, q, k: 3 * torch.tanh(s / 3) - torch.exp2(-(h + 1.0)) * (q - k).abs() / 8, []


def learned_by_each_axis(target, shape):
    warmth, by_query, by_key = (
        parameter(target, shape.heads),
        parameter(target, shape.q_len),
        parameter(target, shape.kv_len),
    )
    gate = parameter(target)

    def score_mod(s, b, h, q, k):
        return s * F.softplus(warmth[h]) * by_query[q].sigmoid() + by_key[k] * gate

    return score_mod, [warmth, by_query, by_key, gate]


def dense_bias(target, shape):
    bias = parameter(target, shape.batch, shape.heads, shape.kv_len, shape.q_len, dtype=FP16)
    return lambda s, b, h, q, k: s + bias.mT[b, h, q, k], [bias]


def buckets(target, shape):
    """T5's, where the last bit of a logarithm picks the bucket."""
    table = parameter(target, 32, shape.heads)

    def score_mod(s, b, h, q, k):
        distance = (q - k).abs()
        far = 8 + (torch.log(distance.clamp(min=1).float() / 8) / math.log(100 / 8) * 8).long()
        return s + table[torch.where(distance < 8, distance, far.clamp(max=15)) + 16 * (k > q), h]

    return score_mod, [table]


def hiding(target, shape):
    return lambda s, b, h, q, k: torch.where((q > 100) & (k >= q - 30), s, -torch.inf), []


SCORES = [relative_bias, softcap_and_alibi, learned_by_each_axis, dense_bias, buckets, hiding]


@every_target
@pytest.mark.parametrize("make", SCORES, ids=lambda make: make.__name__)
def test_score_functions(target, make):
    shape = small(target, Shape(2, 2, 150, 210, kv_heads=1))
    score_mod, learned = make(target, shape)
    masks = [None, shape.block_mask(target, causal)]
    for mask in masks if ON_GPU else [masks[SCORES.index(make) % 2]]:
        check(target, *shape.inputs(target), score_mod, mask, learned=learned)


@on_own_kernels
@pytest.mark.parametrize("dim", [128, *([32, 96, 192, 256] * ON_GPU)])
def test_head_sizes(target, dim):
    shape = Shape(1, 2, 300, 300, dim)
    bias, learned = relative_bias(target, shape)

    def score_mod(s, *places):
        return bias(5 * (s / 5).tanh(), *places)

    for mask in (None, shape.block_mask(target, causal))[not ON_GPU :]:
        check(target, *shape.inputs(target), score_mod, mask, learned=learned)


@every_target
def test_a_row_of_the_lowest_finite_score_is_the_mean_of_the_values(target):
    shape = Shape(1, 1, 3, 90)
    q, k, v = (x.requires_grad_() for x in shape.inputs(target))
    bias = torch.tensor([torch.finfo(torch.float32).min, 0, 0], device=target.device)
    with fusedops.backend(target.backend):
        out = fusedops.flex_attention(q, k, v, lambda s, b, h, q, k: s + bias[q])
    torch.testing.assert_close(out[0, 0, 0].float(), v[0, 0].float().mean(0), atol=4e-3, rtol=0)
    (dv,) = torch.autograd.grad(out[0, 0, 0].sum(), v)
    torch.testing.assert_close(dv.float(), torch.full_like(dv, 1 / 90).float(), atol=0, rtol=1e-2)


@every_target
def test_a_hidden_score_may_be_nan(target):
    shape = Shape(1, 1, 100, 100)
    weight = parameter(target)
    q, k, v = (x.requires_grad_() for x in shape.inputs(target))

    def run(distance):
        def score_mod(s, b, h, q, k):
            return s * weight * distance(q - k + 1).log()

        with fusedops.backend(target.backend):
            out = fusedops.flex_attention(q, k, v, score_mod, shape.block_mask(target, causal))
        return out, *torch.autograd.grad(out.sum(), (q, k, v, weight))

    torch.testing.assert_close(run(lambda x: x), run(lambda x: x.clamp(min=1)))


@every_target
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_an_index_out_of_range_gives_nan_only_where_it_is_seen(target, dtype):
    shape, table = Shape(1, 1, 70, 70), torch.ones(40, dtype=dtype, device=target.device)
    with fusedops.backend(target.backend):
        out = fusedops.flex_attention(
            *shape.inputs(target), lambda s, b, h, q, k: s + table[q - k], shape.block_mask(target, causal)
        )
    assert out[0, 0].isnan().any(1).nonzero().flatten().tolist() == list(range(40, 70))


@every_target
def test_max_scores(target):
    shape = Shape(1, 2, 70, 150)
    inputs, mask = shape.inputs(target), shape.block_mask(target, lambda b, h, q, k: (q > 3) & (k > q))
    with fusedops.backend(target.backend):
        _, aux = fusedops.flex_attention(*inputs, block_mask=mask, return_aux=AuxRequest(max_scores=True))
    wanted = plain_flex(*(x.double() for x in inputs), visible=visible_under(mask, shape[:4]))[2]
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores.double(), wanted, atol=1e-4, rtol=0)


@every_target
def test_new_numbers_and_tensors_are_seen_and_need_no_new_program(target):
    shape, programs = Shape(1, 1, 70, 70), set()
    for width, weight, length in ((7, 0.5, 70), (1, -2.0, 70), (16, 1.0, 64)):
        shape = shape._replace(q_len=length, kv_len=length)
        table = torch.randn(width, device=target.device).to(FP16 if target.interpreted else BF16)

        def score_mod(s, b, h, q, k, width=width, weight=weight, table=table):
            return s * weight + table[(q - k) % width]

        inputs = shape.inputs(target)
        check(target, *inputs, score_mod)
        request = fusedops.flex._api._request(*inputs, score_mod, None, None, False)
        call = operators.lowered(*fusedops.flex._functions.call_of(request))
        programs.add(call.modifiers.functions.signature)
    assert len(programs) == 1


@every_target
def test_deterministic_mode_orders_or_declines_captured_gradients(target, deterministic):
    shape = Shape(1, 1, 70, 70)
    score_mod, learned = relative_bias(target, shape)
    if target.backend == "torch":
        check(target, *shape.inputs(target), score_mod, learned=learned)
    else:
        with pytest.raises(ValueError, match="in no fixed order"):
            check(target, *shape.inputs(target), score_mod, learned=learned)
