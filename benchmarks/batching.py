"""transformers' `generate_batch` on the wall clock, with prompts of very different lengths. The weights are random."""

from __future__ import annotations

import random
import time
from collections.abc import Iterator

import torch

from fusedops.integrations.transformers import register

from . import models
from .results import Row

_generator = random.Random(0)
PROMPTS = tuple(min(8 + int(_generator.lognormvariate(6, 1.4)), 8000) for _ in range(48))


def rows(
    model: models.Model = models.LLAMA, lengths: tuple[int, ...] = PROMPTS, new_tokens: int = 64, device: str = "cuda"
) -> Iterator[Row]:
    """The second batch is timed, on a manager that stays. Its prompts are new, so no prefix is cached."""
    import transformers

    register()
    settings = transformers.GenerationConfig(
        max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    blocks = 2 * sum(1 + (length + new_tokens) // 256 for length in lengths)
    us = {}
    for name, implementation in {"auto": "fusedops", "sdpa": "sdpa"}.items():
        built = model.build(device, torch.bfloat16).eval()
        built.set_attn_implementation(implementation)
        batching = transformers.ContinuousBatchingConfig(num_blocks=blocks, max_batch_tokens=2048)
        for _ in range(2):
            prompts = [torch.randint(3, 250, (length,)).tolist() for length in lengths]
            started = time.perf_counter()
            outputs = built.generate_batch(prompts, settings, batching, progress_bar=False, persistent_manager=True)
            us[name] = (time.perf_counter() - started) * 1e6
            assert [len(each.generated_tokens) for each in outputs.values()] == [new_tokens] * len(prompts)
        built.destroy_cached_continuous_batching_manager()
    rates = " against ".join(f"{len(lengths) * new_tokens / taken * 1e6:.0f}" for taken in us.values())
    title = f"{len(lengths)} prompts of {min(lengths)} to {max(lengths)} tokens: {rates} new tokens a second"
    yield Row("step", title, us)
