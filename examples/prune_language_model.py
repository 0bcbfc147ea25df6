"""Prunes a pretrained language model to 2:4, fine-tunes it, freezes it, saves it, loads it and generates.

The text is the Python language reference, which ships with Python. It needs transformers, which downloads the model.
"""

from __future__ import annotations

import argparse
import copy
import math
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusedops import sparse24


def read_text(tokenizer: Any, options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Batches for training and for validation. Repeated paragraphs count once, and the last tenth is held out."""
    paragraphs = dict.fromkeys(" ".join(text.split()) for text in "\n\n".join(topics.values()).split("\n\n"))
    tokens = tokenizer("\n".join(paragraphs), return_tensors="pt", verbose=False).input_ids[0].to(options.device)

    def batches(part: Tensor) -> Tensor:
        rows = part.unfold(0, options.length, options.length)
        whole_batches = len(rows) // options.batch
        order = torch.randperm(len(rows))[: whole_batches * options.batch]
        return rows[order].view(whole_batches, options.batch, options.length)

    end_of_training = len(tokens) * 9 // 10
    return batches(tokens[:end_of_training]), batches(tokens[end_of_training:])


@torch.no_grad()
def measure(stage: str, model: Any, held_out: Tensor) -> None:
    model.eval()
    with sparse24.reuse_pruned_weights(model):
        model(held_out[0])  # compiles any kernels
        torch.get_device_module(held_out.device).synchronize()
        started = time.perf_counter()
        losses = [model(batch, labels=batch).loss.item() for batch in held_out]
        seconds = time.perf_counter() - started
    perplexity = math.exp(sum(losses) / len(losses))
    megabytes = sum(x.nbytes for x in (*model.parameters(), *model.buffers())) / 1e6
    print(f"{stage:<18} perplexity {perplexity:9.1f} {megabytes:7.1f} MB {held_out.numel() / seconds:9.0f} tokens/s")


def fine_tune(model: Any, training: Tensor, steps: int) -> None:
    """The parameters are float32 meanwhile, and a GPU computes in the model's dtype."""
    dtype = model.dtype
    model.float().train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(steps):
        batch = training[step % len(training)]
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.to(dtype)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=50, help="of fine-tuning")
    parser.add_argument("--batch", type=int, default=4, help="sequences in a batch")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--batches", type=int, default=8, help="for calibration, and for validation")
    parser.add_argument("--new-tokens", type=int, default=20)
    parser.add_argument(
        "--control", action="store_true", help="also fine-tune the dense model, and try simpler pruning"
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    model.to(options.device)
    training, held_out = read_text(tokenizer, options)
    held_out = held_out[: options.batches]

    def in_blocks(name: str, layer: torch.nn.Module) -> bool:
        return name != "lm_head"

    measure("dense", model, held_out)
    if options.control:
        control = copy.deepcopy(model)
        fine_tune(control, training, options.steps)
        measure("dense, fine-tuned", control, held_out)
        del control
    calibration = list(training[: options.batches])
    if options.control:
        measure("by magnitude", sparse24.sparsify_linears(copy.deepcopy(model), in_blocks), held_out)
        ranked = sparse24.prune_linears(copy.deepcopy(model), calibration, in_blocks, method="wanda")
        measure("by input norms", ranked, held_out)
        del ranked

    sparse24.prune_linears(model, calibration, in_blocks)
    measure("pruned", model, held_out)
    fine_tune(model, training, options.steps)
    measure("fine-tuned", model, held_out)
    sparse24.freeze(model)
    measure("frozen", model, held_out)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        print(f"The folder has {sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6:.1f} MB.")
        model = sparse24.from_pretrained(folder).to(options.device)
    measure("loaded", model, held_out)
    print(sparse24.report(model))

    prompt = tokenizer("A class definition", return_tensors="pt").to(options.device)
    tokens = model.generate(**prompt, max_new_tokens=options.new_tokens, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
