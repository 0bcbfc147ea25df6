"""Whole steps of transformers models on the wall clock, against the same model on `sdpa`. The weights are random."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops.integrations.transformers import register

from .results import Row
from .timing import wall_us_in_turns

Inputs = dict[str, Any]

_IMPLEMENTATIONS = {"auto": "fusedops", "sdpa": "sdpa"}
_DOCUMENTS = (2100, 300, 1500, 77, 900, 1800, 415, 1100)
_NEW_TOKENS = 24


class Model(NamedTuple):
    kind: str
    head: str
    settings: dict[str, Any]

    def build(self, device: str, dtype: torch.dtype) -> Any:
        import transformers

        config = transformers.AutoConfig.for_model(self.kind, **self.settings)
        with torch.device(device):
            return getattr(transformers, self.head).from_config(config, attn_implementation="sdpa", dtype=dtype)


def _decoder(kind: str, width: int, hidden: int, layers: int, heads: tuple[int, int, int], **more: Any) -> Model:
    """The vocabulary is small, so that the loss does not hide the attention."""
    settings = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers, "vocab_size": 32000}
    settings |= dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return Model(kind, "AutoModelForCausalLM", settings | {"pad_token_id": 0, **more})


LLAMA = _decoder("llama", 2048, 8192, layers=16, heads=(32, 8, 64), max_position_embeddings=16384)
GEMMA_3 = _decoder("gemma3_text", 1152, 6912, layers=26, heads=(4, 1, 256), sliding_window=512)
GEMMA_2 = _decoder("gemma2", 2304, 9216, layers=8, heads=(8, 4, 256), sliding_window=4096)
BERT = Model("bert", "AutoModelForMaskedLM", {})
VIT = Model(
    "vit",
    "AutoModelForImageClassification",
    {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24},
)
T5 = Model(
    "t5",
    "AutoModelForSeq2SeqLM",
    {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0},
)


def tokens(batch: int, length: int, padding: str = "") -> Inputs:
    lengths = torch.randint(length // 4 if padding else length, length + 1, (batch, 1))
    lengths[0] = length
    real = torch.arange(length) < lengths
    real = real.flip(1) if padding == "left" else real
    return {"input_ids": torch.randint(3, 250, real.shape) * real, "attention_mask": real.long()}


def documents(lengths: Sequence[int]) -> Inputs:
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {"input_ids": torch.randint(3, 250, positions.shape), "position_ids": positions}


def train(model: Any, inputs: Inputs) -> Tensor:
    """Without an optimiser."""
    labels = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if labels is None:
        labels = inputs["pixel_values"].new_zeros(len(inputs["pixel_values"]), dtype=torch.long)
    loss = model(**inputs, labels=labels, **({"use_cache": False} if model.can_generate() else {})).loss
    loss.backward()
    model.zero_grad()
    return loss


@torch.no_grad()
def infer(model: Any, inputs: Inputs) -> Tensor:
    return model(**inputs).logits


def generate(model: Any, inputs: Inputs) -> Tensor:
    return model.generate(**inputs, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, do_sample=False)


_compiled = functools.cache(torch.compile)


def compiled_train(model: Any, inputs: Inputs) -> Tensor:
    return train(_compiled(model), inputs)


def compiled_generate(model: Any, inputs: Inputs) -> Tensor:
    """With a static cache, transformers compiles each step of decoding and replays it as a CUDA graph."""
    return generate(model, inputs | {"cache_implementation": "static"})


class Case(NamedTuple):
    title: str
    model: Model
    step: Callable[[Any, Inputs], Tensor]
    inputs: Callable[[], Inputs]
    rounds: int = 5


CASES = [
    Case("Llama 1B, training, 4x2048 padded", LLAMA, train, lambda: tokens(4, 2048, "right")),
    Case("Llama 1B, training, 8192 packed", LLAMA, train, lambda: documents(_DOCUMENTS)),
    Case("Llama 1B, training, 2x4096", LLAMA, train, lambda: tokens(2, 4096)),
    Case("Llama 1B, generate, 1x512", LLAMA, generate, lambda: tokens(1, 512)),
    Case("Llama 1B, generate, 16x1024 left-padded", LLAMA, generate, lambda: tokens(16, 1024, "left")),
    Case("BERT-base, inference, 32x128 padded", BERT, infer, lambda: tokens(32, 128, "right"), rounds=41),
    Case("BERT-base, training, 32x512 padded", BERT, train, lambda: tokens(32, 512, "right"), rounds=15),
    Case("ViT-L, training, 64 images", VIT, train, lambda: {"pixel_values": torch.randn(64, 3, 224, 224)}, rounds=9),
    Case("Gemma-3 1B, training, 2x4096", GEMMA_3, train, lambda: tokens(2, 4096)),
    Case("Gemma-2, 8 layers, training, 1x8192", GEMMA_2, train, lambda: tokens(1, 8192)),
    Case(
        "T5-base, training, 16x512 padded to 16x128",
        T5,
        train,
        lambda: tokens(16, 512, "right") | {"decoder_input_ids": tokens(16, 128)["input_ids"]},
    ),
]


COMPILED = [
    Case("Llama 1B, compiled training, 4x2048 padded", LLAMA, compiled_train, lambda: tokens(4, 2048, "right")),
    Case("Llama 1B, compiled training, 8192 packed", LLAMA, compiled_train, lambda: documents(_DOCUMENTS)),
    Case("Llama 1B, compiled generate, 1x512", LLAMA, compiled_generate, lambda: tokens(1, 512), 15),
    Case("Llama 1B, compiled generate, 16x1024 padded", LLAMA, compiled_generate, lambda: tokens(16, 1024, "left"), 9),
]


def _check(case: Case, model: Any, inputs: Inputs) -> None:
    logits = []
    for implementation in _IMPLEMENTATIONS.values():
        model.set_attn_implementation(implementation)
        everywhere = infer(model.eval(), inputs | ({"use_cache": False} if model.can_generate() else {})).float()
        padded = "attention_mask" in inputs and "decoder_input_ids" not in inputs
        logits.append(everywhere[inputs["attention_mask"].bool()] if padded else everywhere)
    ours, theirs = logits
    if not (error := (ours - theirs).norm() / theirs.norm()) < 0.1:  # both are rounded to bf16 in every layer
        raise AssertionError(f"the logits of {case.title} differ from sdpa's by {error:.2g}")


def rows(cases: Sequence[Case] = CASES, device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> Iterator[Row]:
    """One model serves both implementations, in turns."""
    register()
    built: tuple[Model, Any] | None = None
    for case in cases:
        torch.manual_seed(0)
        if built is None or built[0] is not case.model:
            built = case.model, case.model.build(device, dtype)
        model = built[1]
        inputs = {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in case.inputs().items()}
        _check(case, model, inputs)
        step = functools.partial(case.step, model.train(case.step in (train, compiled_train)), inputs)
        switches = {name: functools.partial(model.set_attn_implementation, x) for name, x in _IMPLEMENTATIONS.items()}
        yield Row("step", case.title, wall_us_in_turns(step, switches, case.rounds, device))
