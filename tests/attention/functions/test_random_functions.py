"""Random mask and score functions, from the whole vocabulary, against the same Python on float64."""

import random

import pytest
import torch
import torch.nn.functional as F

import fusedops
from tests.support.flex import ON_GPU, OWN_KERNELS, TORCH, Shape, check, every_target, positions

# `i` stands for an integer, `c` for a condition, `x` for a float and `n` for a small positive number. Floats stay of
# moderate size and smooth, so that rounding them moves the result little.
GRAMMAR = {
    "i": [
        *("{i} + {i}", "{i} - {i}", "{i} * {n}", "{i} // {n}", "{i} % {n}", "{i} // -{n}", "{i} % -{n}", "-{i}"),
        *("abs({i})", "{n} - {i}", "{i} & {i}", "{i} | {n}", "{i} ^ {i}", "~{i}", "{i} >> 2", "{i} << 3", "{i}.sign()"),
        *("torch.minimum({i}, {i})", "torch.max({i}, {i})", "{i}.clamp(-{n}, {n})", "torch.where({c}, {i}, {n})"),
        *("torch.div({i}, {n}, rounding_mode='trunc')", "torch.fmod({i}, {n})", "{i} // (abs({i}) + 1)", "{c}.long()"),
        *("{i} * 2654435761 % 1000", "({i} % 7) ** 2", "2 ** ({i} % 5)", "({i} % 200).to(torch.uint8).long()"),
        *("ids[k]", "ids[q].int() + q", "ids[{i} % {n}]", "ids[-1 - q]", "({i} / 4).floor().long()"),
    ],
    "c": [
        *("{i} < {i}", "{i} >= {i}", "{i} % 3 == {i} % 2", "{i} != {i}", "{i} <= {n}", "{n} > {i}", "{c} & {c}"),
        *("{c} | {c}", "{c} ^ {c}", "~{c}", "torch.logical_and({c}, {i})", "flags[b, k]", "{i} * 0.5 > {i}"),
    ],
    "x": [
        *("{x} + {x}", "{x} - {x}", "{x} * {x}.tanh()", "{x} / ({x}.square() + 1)", "-{x}", "{x} * 0.7", "1.5 - {x}"),
        *("torch.sin({x})", "({i} * 0.37).cos() * {x}", "{x}.sigmoid()", "{x}.erf()", "{x}.atan()", "F.silu({x})"),
        *("{x}.tanh().exp()", "{x}.tanh().exp2()", "{x}.tanh().expm1()", "({x} ** 2 + 1).log()", "F.gelu({x})"),
        *("({x} ** 2 + 2).log2()", "({x} ** 2 + 2).log10()", "({x} ** 2).log1p()", "({x} ** 2 + 1).sqrt()"),
        *(
            "({x} ** 2 + 1).rsqrt()",
            "({x} ** 2 + 1) ** 0.3",
            "1.3 ** {x}.tanh()",
            "F.softplus({x})",
            "{x}.tanh().sinh()",
        ),
        *("F.logsigmoid({x})", "torch.where({c}, {x}, {x})", "{x}.masked_fill({c}, -2.0)", "{x} + {x}.detach()"),
        *("table[h, {i} % 9]", "table[h, -1] * {x}", "torch.maximum(table[h, q % 9], table[0, k % 9]).clamp(-1, 1)"),
        *(
            "table[h, k % 9].abs() % 0.3",
            "F.relu(table[h, q % 9])",
            "{x} + ({i} % 5) / 2",
            "{x}.double().sin().float()",
        ),
    ],
}
LEAVES = {"i": ["q", "k", "q - k", "q + b", "k + h"], "c": ["q >= k", "k < 50"], "x": ["s", "s * 0.5"]}
SHAPE = Shape(2, 2, 70, 90)


def expression(kind, depth, rng):
    if kind == "n":
        return str(rng.randint(1, 40))
    text = rng.choice(GRAMMAR[kind] if depth else LEAVES[kind])
    while "{" in text:
        start = text.index("{")
        text = text[:start] + expression(text[start + 1], depth - 1, rng) + text[start + 3 :]
    return f"({text})"


def function(arguments, body, device):
    torch.manual_seed(0)
    captured = {
        "ids": torch.randint(-5, 9, (SHAPE.kv_len,)).to(device),
        "flags": (torch.rand(SHAPE.batch, SHAPE.kv_len) < 0.5).to(device),
        "table": torch.randn(SHAPE.heads, 9).to(device).requires_grad_(),
    }
    print(body)
    return eval(f"lambda {arguments}: {body}", {"torch": torch, "F": F, **captured}), captured["table"]


def every_rule(kind, rng, join):
    """Each rule of the grammar once."""
    leaves = {name: expression(name, 0, rng) for name in "icxn"}
    return join.join(f"({rule.format(**leaves)})" for rule in GRAMMAR[kind])


@every_target
@pytest.mark.parametrize("seed", range(40))
def test_random_functions(target, seed):
    if seed >= {"torch": 40, "triton": 6 if ON_GPU else 2, "hopper": 24 if ON_GPU else 1}[target.backend]:
        pytest.skip("each function compiles kernels of its own")
    rng = random.Random(seed)
    mask_mod, _ = function("b, h, q, k", expression("c", 3, rng), target.device)
    score_mod, table = function("s, b, h, q, k", f"s + {expression('x', 3, rng)}", target.device)
    mask = SHAPE.block_mask(target, mask_mod, BLOCK_SIZE=rng.choice([64, 128]))
    check(target, *SHAPE.inputs(target, torch.float16), score_mod, mask, learned=[table])


@every_target
def test_every_operation_on_floats(target):
    body = f"({every_rule('x', random.Random(0), ' + ')}) / 8"
    score_mod, table = function("s, b, h, q, k", body, target.device)
    check(target, *SHAPE._replace(batch=1).inputs(target, torch.float16), score_mod, learned=[table])


@every_target
def test_every_operation_on_integers(target):
    rng = random.Random(1)
    leaves = ("(q - k)", "(k + h)", "(q * b - 9)")
    parts = [rule.replace("{i}", leaves[0], 1).format(i=rng.choice(leaves), n=7, c="(q < k)") for rule in GRAMMAR["i"]]
    mask_mod, _ = function("b, h, q, k", f"({' + '.join(f'({part})' for part in parts)}) % 3 == 0", target.device)
    check(target, *SHAPE.inputs(target), block_mask=SHAPE.block_mask(target, mask_mod))


@pytest.mark.parametrize("target", [TORCH, OWN_KERNELS])
@pytest.mark.parametrize("seed", range(4))
def test_random_masks_score_by_score(target, seed):
    rng = random.Random(seed)
    mask_mod, _ = function("b, h, q, k", " ^ ".join(expression("c", 3, rng) for _ in range(3)), target.device)
    sizes = (2, 2, 9, 11)
    with fusedops.backend(target.backend):
        blocks = fusedops.create_block_mask(mask_mod, *sizes, target.device, 1).to_dense()
    assert torch.equal(blocks.bool(), mask_mod(*positions(sizes, target.device)))
