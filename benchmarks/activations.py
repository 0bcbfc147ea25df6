"""The forward pass on a trained model's own queries, keys and values, against FlashAttention-3."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from . import peers
from .cases import Case
from .results import Row
from .serving import check_agreement
from .timing import device_us

MODEL, LAYERS = "HuggingFaceTB/SmolLM2-135M", (0, 1, 12, 25)
_BATCH, _LENGTH, _HEADS = 4, 4096, 24


@torch.no_grad()
def captured(length: int, device: str) -> dict[int, list[Tensor]]:
    """Each layer's three inputs of attention on Python's language reference, as `[1, length, heads, 64]`."""
    import transformers

    inputs: dict[int, list[Tensor]] = {}

    def noting(module: Any, *tensors: Tensor, **options: Any) -> Any:
        inputs[module.layer_idx] = [x.transpose(1, 2) for x in tensors[:3]]
        return transformers.AttentionInterface()["sdpa"](module, *tensors, **options)

    transformers.AttentionInterface.register("noting", noting)
    model: Any = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="noting", dtype=torch.bfloat16)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = tokenizer("".join(topics.values()), return_tensors="pt", truncation=True, max_length=length)
    model.to(device)(text.input_ids.to(device))
    return {layer: inputs[layer] for layer in LAYERS}


def tiled(q: Tensor, k: Tensor, v: Tensor, copies: int) -> list[Tensor]:
    """Fills the card with the model's heads. A row is held `copies` times, and the scores stay as they were."""
    heads = torch.arange(_HEADS, device=q.device) % q.shape[2]
    q, k, v = (x[:, :, heads * x.shape[2] // q.shape[2]].repeat(_BATCH, 1, 1, copies) for x in (q, k, v))
    return [q * copies**-0.5, k, v]


def _row(direction: str, title: str, inputs: list[Tensor]) -> Row:
    case = Case(_BATCH, _LENGTH, _HEADS, inputs[0].shape[3], causal=True)
    contenders = {"hopper": peers.ours(case, "hopper"), "FA3": peers.contenders(case)["FA3"]}
    calls = {name: functools.partial(attention, *inputs) for name, attention in contenders.items()}
    check_agreement(*(call() for call in calls.values()))
    return Row(direction, f"{title}, {case}", device_us(calls), case.flops)


def rows() -> Iterator[Row]:
    for layer, (q, k, v) in captured(_LENGTH, "cuda").items():
        for copies in (1, 2):
            yield _row("real", f"layer {layer}", tiled(q, k, v, copies))
    for size in (64, 128):
        q, k, v = torch.randn(3, _BATCH, _LENGTH, _HEADS, size, device="cuda", dtype=torch.bfloat16)
        yield _row("doubled", "twice the spread", [2 * q, 2 * k, v])
