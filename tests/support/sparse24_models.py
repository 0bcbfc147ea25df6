"""Small models with the layers that conversion must deal with."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from fusedops import sp24
from tests.support.sparse24 import integers, mask_of, near, randn

TOKENS = torch.arange(24).view(2, 12) * 7 % 50
_LLAMA = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def mlp(*sizes, **options):
    first, hidden, last = sizes or (12, 20, 8)
    return nn.Sequential(nn.Linear(first, hidden, **options), nn.Tanh(), nn.Linear(hidden, last, **options))


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_LLAMA)).eval()


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**_LLAMA, num_local_experts=4)).eval()


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config).eval()


def mamba():
    config = transformers.MambaConfig(
        vocab_size=50, hidden_size=16, state_size=4, num_hidden_layers=1, time_step_rank=4
    )
    return transformers.MambaForCausalLM(config).eval()


@torch.no_grad()
def output(model):
    return model(TOKENS)[0]


def two_of_four(matrix):
    """With the two smallest of every four neighbours in a row set to zero."""
    groups = matrix.detach().reshape(len(matrix), -1, 4)
    return groups.scatter(-1, groups.abs().argsort(-1)[..., :2], 0).reshape(matrix.shape)


MODELS = {
    "relu": lambda prune, x, w1, w2, w3, b: F.relu(prune(x @ w1)) @ w3,
    "gelu with bias": lambda prune, x, w1, w2, w3, b: F.linear(F.gelu(prune(F.linear(x, w1.t(), b))), w3.t()),
    "gated": lambda prune, x, w1, w2, w3, b: (prune(F.silu(x @ w1)) * (x @ w2)) @ w3,
    "two uses": lambda prune, x, w1, w2, w3, b: (s := prune(x @ w1)) @ w3 + F.silu(s) @ w3,
}


def check_activations(on, model, run=lambda f: f):
    shapes = ((20, 16), (16, 40), (16, 40), (40, 8), (40,))
    leaves = [(integers(*shape, on=on) / 4).requires_grad_() for shape in shapes]
    out = run(lambda *tensors: model(sp24.sparsify24, *tensors))(*leaves)
    expected = model(lambda h: h * mask_of(sp24.sparsify24(h.detach())), *leaves)
    near(out, expected)
    incoming = randn(*out.shape, on=on)
    grads = (torch.autograd.grad(y, leaves, incoming, materialize_grads=True) for y in (out, expected))
    for grad, wanted in zip(*grads, strict=True):
        assert type(grad) is torch.Tensor
        near(grad, wanted)


FORMS = ("moving", "in rows", "fixed", "frozen", "fp8")


def in_form(model, form):
    sp24.sparsify_linears(model, algo="largest_abs_notranspose" if form == "in rows" else "largest_abs_values_greedy")
    if form == "fixed":
        sp24.fix_masks(model)
    return sp24.freeze(model, fp8=form == "fp8") if form in ("frozen", "fp8") else model
