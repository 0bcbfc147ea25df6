"""Generates text from a paged cache with one CUDA graph, and compares it with a plain loop, token for token.

A small Llama-style model first learns the Python language reference, which ships with Python. It runs in
float32, so that rounding does not decide between two likely bytes. On a CPU there is no graph.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops
from fusedops.fmha.attn_bias import BlockDiagonalCausalWithOffsetPaddedKeysMask as PaddedMask
from fusedops.fmha.attn_bias import PagedBlockDiagonalCausalWithOffsetPaddedKeysMask as PagedMask

LAYERS, HEADS, KV_HEADS, DIM, PAGE, CONTEXT = 2, 4, 2, 32, 16, 128
PROMPTS = [b"The ", b"A class definition ", b"When an exception is raised"]
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = HEADS * DIM
        self.embed, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.qkv = nn.ModuleList(nn.Linear(width, (HEADS + 2 * KV_HEADS) * DIM) for _ in range(LAYERS))
        self.project = nn.ModuleList(nn.Linear(width, width) for _ in range(LAYERS))
        self.mlp = nn.ModuleList(fusedops.SwiGLU(width, 2 * width) for _ in range(LAYERS))

    def forward(self, tokens: Tensor, attend: Attend) -> Tensor:
        x = self.embed(tokens)
        for layer in range(LAYERS):
            qkv = self.qkv[layer](F.rms_norm(x, x.shape[-1:])).unflatten(2, (-1, DIM))
            x = x + self.project[layer](attend(layer, *qkv.split([HEADS, KV_HEADS, KV_HEADS], 2)).flatten(2))
            x = x + self.mlp[layer](F.rms_norm(x, x.shape[-1:]))
        return self.head(F.rms_norm(x, x.shape[-1:]))


def plain_attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    frequencies = 10000.0 ** (-torch.arange(0, DIM, 2, device=q.device) / DIM)
    turns = torch.exp(1j * torch.arange(q.shape[1], device=q.device)[:, None, None] * frequencies)
    q, k = (torch.view_as_real(torch.view_as_complex(x.unflatten(3, (-1, 2))) * turns).flatten(3) for x in (q, k))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def trained_model(device: str, steps: int) -> Model:
    torch.manual_seed(0)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()), device=device)
    model, windows = Model().to(device), text.unfold(0, CONTEXT + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (16 if device == "cpu" else 128,), device=device)]
        F.cross_entropy(model(batch[:, :-1], plain_attention).flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.requires_grad_(False)


def generate_plainly(model: Model, device: str, count: int) -> Tensor:
    rows = []
    for prompt in PROMPTS:
        tokens = torch.tensor([list(prompt)], device=device)
        for _ in range(count):
            tokens = torch.cat([tokens, model(tokens, plain_attention)[:, -1:].argmax(-1)], 1)
        rows.append(tokens[0, -count:])
    return torch.stack(rows)


def generate_from_pages(model: Model, device: str, count: int) -> Tensor:
    lengths, batch = [len(prompt) for prompt in PROMPTS], len(PROMPTS)
    table = torch.randperm(batch * CONTEXT // PAGE, dtype=torch.int32, device=device).view(batch, -1)
    caches = torch.full((LAYERS, 2, 1, batch * CONTEXT, KV_HEADS, DIM), torch.nan, device=device)

    def step_function(q_lengths: list[int], mask: PagedMask) -> Callable[[Tensor], Tensor]:
        """`rope_padded` writes to a padded cache: here a row for each new token, which then goes to its page."""
        rows = sum(q_lengths)
        one_each = PaddedMask.from_seqlens([1] * rows, 1, [1] * rows, device=device)
        sequence = torch.arange(batch).repeat_interleave(torch.tensor(q_lengths)).to(device)
        from_end = torch.cat([torch.arange(-length, 0) for length in q_lengths]).to(device)

        def step(tokens: Tensor) -> Tensor:
            positions = mask.k_seqinfo.seqlen[sequence] + from_end
            slots = table[sequence, positions // PAGE] * PAGE + positions % PAGE

            def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                new = k.new_empty(2, *k.shape)
                q = fusedops.rope_padded(q, k, v, new[0], new[1], one_each, seqpos=positions)
                caches[layer].index_copy_(2, slots, new)
                return fusedops.memory_efficient_attention(q, caches[layer, 0], caches[layer, 1], mask)

            return model(tokens[None], attend)[0].argmax(-1)

        return step

    prefill = step_function(lengths, PagedMask.from_seqlens(lengths, lengths, table, PAGE))
    tokens = prefill(torch.tensor(list(b"".join(PROMPTS)), device=device))[torch.tensor(lengths).cumsum(0) - 1]
    mask = PagedMask.from_seqlens([1] * batch, [length + 1 for length in lengths], table, PAGE)
    decode = step_function([1] * batch, mask)

    def advance() -> None:
        tokens.copy_(decode(tokens))
        mask.k_seqinfo.seqlen.add_(1)

    if device != "cpu":
        decode(tokens)  # compiles the kernels, which a capture cannot
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            advance()
    generated = [tokens.clone()]
    for _ in range(count - 1):
        advance() if device == "cpu" else graph.replay()
        generated.append(tokens.clone())
    return torch.stack(generated, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=400, help="of training")
    arguments = parser.parse_args()
    model, count = trained_model(arguments.device, arguments.steps), CONTEXT - max(map(len, PROMPTS)) - 1
    ours, plain = (
        generate(model, arguments.device, count).tolist() for generate in (generate_from_pages, generate_plainly)
    )
    for prompt, tokens in zip(PROMPTS, ours, strict=True):
        print(repr((prompt + bytes(tokens)).decode(errors="replace")))
    if ours != plain:
        raise SystemExit("the plain loop gave other tokens")
    print(f"all {len(PROMPTS) * count} tokens equal those of the plain loop")


if __name__ == "__main__":
    main()
