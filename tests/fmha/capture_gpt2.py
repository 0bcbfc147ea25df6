"""Writes gpt2_heads.pt: `python tests/fmha/capture_gpt2.py`. Needs `transformers` and the model hub.

The file holds q, k and v of four heads of GPT-2 (openai-community/gpt2, MIT licence) reading the
first 640 tokens of this project's licence. They are the heads with the largest scores, the most
weight on the first key, the most on the previous key, and the widest spread of scores in a row.
"""

from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

HERE = Path(__file__).parent

if __name__ == "__main__":
    name, captured = "openai-community/gpt2", []
    model, text = AutoModel.from_pretrained(name).eval(), " ".join((HERE.parent.parent / "LICENSE").read_text().split())
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda module, inputs, out: captured.append(out[0].view(-1, 3, 12, 64)))
    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :640])
    heads = torch.cat(captured, 2)
    scores = torch.einsum("ihd,jhd->hij", heads[:, 0], heads[:, 1]).tril() / 8
    weights = scores.masked_fill(scores == 0, -torch.inf).softmax(-1)
    spread = scores.masked_fill(scores == 0, -torch.inf).amax(-1) - scores[..., 0]
    picked = []
    for measure in (
        scores.abs().amax((1, 2)),
        weights[..., 0].mean(1),
        weights.diagonal(-1, 1, 2).mean(1),
        spread.amax(1),
    ):
        picked.append(next(head for head in measure.argsort(descending=True).tolist() if head not in picked))
    torch.save(heads[:, :, picked].half().contiguous(), HERE / "gpt2_heads.pt")
