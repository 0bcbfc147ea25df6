"""Writes gpt2_heads.pt or bert_heads.pt: `python tests/data/capture_heads.py gpt2`. Needs `transformers` and the hub.

A file holds q, k and v, as [tokens, 3, 4, 64], of four heads of a model that reads the start of this project's
licence: 640 tokens for GPT-2 (openai-community/gpt2, MIT licence), and 320 for BERT (google-bert/bert-base-uncased,
Apache licence 2.0). They are the heads with the largest scores, the most weight on the first key, the most on the
previous key, and the widest spread of scores in a row.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

HERE = Path(__file__).parent
MODELS = {"gpt2": ("openai-community/gpt2", 640), "bert": ("google-bert/bert-base-uncased", 320)}
PROJECTIONS = (".attn.c_attn", ".self.query", ".self.key", ".self.value")


def all_heads(name, tokens):
    model, captured = AutoModel.from_pretrained(name).eval(), []
    for path, module in model.named_modules():
        if path.endswith(PROJECTIONS):
            module.register_forward_hook(lambda module, inputs, out: captured.append(out[0]))
    text = " ".join((HERE.parent.parent / "LICENSE").read_text().split())
    with torch.no_grad():
        model(AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :tokens])
    return torch.cat(captured, 1).view(tokens, -1, 3, 12, 64).transpose(1, 2).flatten(2, 3)


def hardest(heads, causal):
    scores = torch.einsum("ihd,jhd->hij", heads[:, 0], heads[:, 1]) / 8
    scores = scores.tril() if causal else scores
    visible = scores.masked_fill(scores == 0, -torch.inf)
    weights = visible.softmax(-1)
    spread = visible.amax(-1) - scores[..., 0]
    picked = []
    for measure in (
        scores.abs().amax((1, 2)),
        weights[..., 0].mean(1),
        weights.diagonal(-1, 1, 2).mean(1),
        spread.amax(1),
    ):
        picked.append(next(head for head in measure.argsort(descending=True).tolist() if head not in picked))
    return heads[:, :, picked]


if __name__ == "__main__":
    model = sys.argv[1]
    heads = hardest(all_heads(*MODELS[model]), causal=model == "gpt2")
    torch.save(heads.half().contiguous(), HERE / f"{model}_heads.pt")
