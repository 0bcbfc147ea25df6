"""An engine's steps, drawn at random. The steps of one draw share their shapes, and so meet a warm plan.

`RANDOM_CALLS=0:500 pytest tests/flash_attn/test_random_steps.py` takes those seeds.
"""

import os
import random

import pytest
import torch

from fusedops import flash_attn_interface as fa3
from tests.support import flash_attn as reference
from tests.support.attention import FP16
from tests.support.cache_steps import check
from tests.support.flash_attn import offsets
from tests.support.flex import ON_GPU

SEEDS = range(*map(int, os.environ.get("RANDOM_CALLS", "0:30" if ON_GPU else "0:3").split(":")))


def shares(draw, total, parts):
    cuts = sorted(draw.randint(0, total) for _ in range(parts - 1))
    return [end - start for start, end in zip([0, *cuts], [*cuts, total], strict=True)]


def fixed_arguments(draw, target, sequences, capacity):
    """Returns the caches and the options, which stay the same from step to step."""
    kv_heads, dim = draw.choice([1, 2]), draw.choice([64, 64, 128])
    page = draw.choice([0, 1, 4, 16, 64])
    slots = (sequences * capacity // page, page) if page else (sequences, capacity)
    keys, values = target.randn(2, *slots, kv_heads, dim, dtype=FP16)
    if draw.random() < 0.3:
        keys, values = torch.stack([keys, values], 1).unbind(1)
    arguments = {"k_cache": keys, "v_cache": values}
    arguments |= draw.choice([{}, {"causal": True}, {"causal": True}, {"window_size": (draw.randint(0, 90), 0)}])
    if page:
        arguments["page_table"] = torch.randperm(slots[0], device=target.device).int().view(sequences, -1)
    return arguments


def into_a_buffer(**arguments):
    out = torch.full_like(arguments["q"], torch.nan)
    results = fa3.flash_attn_with_kvcache(**arguments, out=out)
    return out, results[1]


@pytest.mark.parametrize("seed", SEEDS)
def test_each_step_is_right(target, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    sequences, capacity, group = draw.randint(1, 5), draw.choice([64, 320]), draw.choice([1, 3, 4])
    fixed = fixed_arguments(draw, target, sequences, capacity)
    kv_heads, dim = fixed["k_cache"].shape[2:]
    is_packed, appends = draw.random() < 0.6, draw.random() < 0.6
    tokens = (draw.choice([sequences, 20, 60]),) if is_packed else (sequences, draw.choice([1, 1, 3, 18]))
    if appends and draw.random() < 0.5:
        fixed["rotary_cos"], fixed["rotary_sin"] = reference.tables(capacity, 16, FP16, target.device)
    function = draw.choice([fa3.flash_attn_with_kvcache, into_a_buffer])

    for _ in range(3):
        q, k, v = target.randn(*tokens, (group + 2) * kv_heads, dim, dtype=FP16).tensor_split(
            [group * kv_heads, (group + 1) * kv_heads], -2
        )
        new = shares(draw, tokens[0], sequences) if is_packed else [tokens[1]] * sequences
        cached = [draw.choice([0, draw.randint(0, capacity - n), capacity - n]) + n * (not appends) for n in new]
        step = {"q": q, "cache_seqlens": torch.tensor(cached, device=target.device).int()}
        if appends:
            step |= {"k": k, "v": v}
        if is_packed:
            step |= {"cu_seqlens_q": offsets(new, target.device), "max_seqlen_q": tokens[0]}
        if is_packed and appends:
            step["cu_seqlens_k_new"] = step["cu_seqlens_q"]
        check(fixed | step, function)
