"""`prune_linears` on a model of Llama 1B's size, on the wall clock. The weights and the tokens are random."""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch

from fusedops import sparse24

from . import models
from .results import Row

_BATCHES, _TOKENS = 128, 2048


def rows() -> Iterator[Row]:
    batches = list(torch.randint(3, 32000, (_BATCHES, 1, _TOKENS), device="cuda"))
    for method in ("wanda", "sparsegpt"):
        model = models.LLAMA.build("cuda", torch.bfloat16)
        torch.cuda.reset_peak_memory_stats()
        before, started = torch.cuda.memory_allocated(), time.perf_counter()
        sparse24.prune_linears(model, batches, lambda name, layer: name != "lm_head", method=method)
        torch.cuda.synchronize()
        seconds, gigabytes = time.perf_counter() - started, (torch.cuda.max_memory_allocated() - before) / 1e9
        title = f"{method}, {_BATCHES} batches of {_TOKENS} tokens, {gigabytes:.1f} GB beside the model"
        yield Row("pruning", title, {"auto": seconds * 1e6})
