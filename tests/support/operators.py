"""One call of every public operator, at any size.

Each case takes `(new, n)`. `new(*shape)` makes a random tensor, and `n` is a length of 8 or more. It returns a function
and its arguments. The function gives a tensor, and builds all that is not a tensor from its arguments.
"""

import torch

import fusedops
from fusedops import flash_attn as fa2
from fusedops import flash_attn_interface as fa3
from fusedops import sparse24, tree_attention
from fusedops.flash_attn import bert_padding
from fusedops.flash_attn.layers.rotary import apply_rotary_emb
from fusedops.fmha import attn_bias as masks

CASES = {}
WITHOUT_GRADIENT = set()


def case(function):
    CASES[function.__name__] = function
    return function


def inference_case(function):
    WITHOUT_GRADIENT.add(function.__name__)
    return case(function)


def operands(new, n, batch=1):
    return [new(batch, n, 2, 64) for _ in range(3)]


def heads_first(new, n):
    return [new(1, 2, n, 64) for _ in range(3)]


def integers(like, *values):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


@case
def attention(new, n):
    return fusedops.memory_efficient_attention, operands(new, n)


@case
def attention_with_modifiers(new, n):
    def call(q, k, v, bias, sinks, slopes):
        return fusedops.memory_efficient_attention(q, k, v, bias, softcap=9.0, sinks=sinks, alibi_slopes=slopes)

    return call, [*operands(new, n), new(1, 2, n, n), new(2), new(2).detach().float()]


@case
def sparse_attention(new, n):
    q, k, v = operands(new, n)
    return fusedops.sparse_attention, [q, k, v, integers(q, 2, -1, 0).repeat(1, n, 1)]


@case
def selection(new, n):
    def call(index_q, index_k, weights, q, k):
        indices = fusedops.select_keys(index_q, index_k, weights, 4)
        return fusedops.selection_loss(index_q, index_k, weights, q, k, indices, reduction="none")

    return call, [new(1, n, 2, 32), new(1, n, 32), new(1, n, 2), *(x.detach() for x in operands(new, n)[:2])]


@case
def packed_attention(new, n):
    q, k, v = operands(new, n)
    mask = masks.BlockDiagonalCausalMask.from_seqlens([3, n - 3], device=q.device)
    return fusedops.memory_efficient_attention, [q, k, v, mask]


@inference_case
def paged_attention(new, n):
    q, k, v = new(1, 1, 2, 64), new(1, 16 * n, 2, 64), new(1, 16 * n, 2, 64)
    mask = masks.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1], [n], integers(q, range(n)), 16)
    return fusedops.memory_efficient_attention_forward, [q, k, v, mask]


@inference_case
def attention_by_passes(new, n):
    def call(q, k, v):
        out, lse = fusedops.memory_efficient_attention_forward_requires_grad(q, k, v)
        return fusedops.memory_efficient_attention_backward(out, out, lse, q, k, v)[0]

    return call, operands(new, n)


@case
def merged_attention(new, n):
    def call(q, k, v):
        parts = [fusedops.memory_efficient_attention_partial(q, *each) for each in ((k, v), (v, k))]
        return fusedops.merge_attentions(*zip(*parts, strict=True))[0]

    return call, operands(new, n)


@inference_case
def fp8_attention(new, n):
    return lambda *x: fusedops.memory_efficient_attention(*fusedops.quantize_fp8(*x)), operands(new, n)


@inference_case
def int8_attention(new, n):
    return lambda *x: fusedops.memory_efficient_attention(*fusedops.quantize_int8(*x)), operands(new, n)


@case
def sdpa(new, n):
    q, k, v = heads_first(new, n)
    return fusedops.scaled_dot_product_attention, [q, k, v, torch.ones(n, n, dtype=torch.bool, device=q.device).tril()]


@case
def flex(new, n):
    def call(q, k, v, table, ids):
        mask = fusedops.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, n, n, q.device)
        return fusedops.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[j], mask)

    q, k, v = heads_first(new, n)
    return call, [q, k, v, new(n), torch.arange(n, device=q.device) // 5]


@case
def flex_from_lists(new, n):
    def call(q, k, v, blocks):
        mask = fusedops.flex.block_mask_from_lists(blocks, seq_lengths=(n, n))
        return fusedops.flex_attention(q, k, v, block_mask=mask)

    q, k, v = heads_first(new, n)
    return call, [q, k, v, torch.zeros(1, 1, -(-n // 128), 1, dtype=torch.int32, device=q.device)]


@case
def flash_dense(new, n):
    return lambda *x: fa2.flash_attn_func(*x, causal=True), operands(new, n)


@case
def flash_varlen(new, n):
    qkv = new(n, 3, 2, 64)
    return lambda qkv, starts: fa2.flash_attn_varlen_qkvpacked_func(qkv, starts, n), [qkv, integers(qkv, 0, 3, n)]


@case
def flash_3_varlen(new, n):
    def call(q, k, v, starts, used):
        return fa3.flash_attn_varlen_func(q, k, v, starts, starts, n, n, seqused_k=used)

    q, k, v = (new(n, 2, 64) for _ in range(3))
    return call, [q, k, v, integers(q, 0, 3, n), integers(q, 2, 4)]


@inference_case
def cache_step(new, n):
    def call(q, k, v, k_cache, v_cache, cos, sin, lengths):
        return fa2.flash_attn_with_kvcache(q, k_cache.clone(), v_cache.clone(), k, v, cos, sin, lengths)

    q, k, v = operands(new, 1, batch=2)
    return call, [q, k, v, new(2, n, 2, 64), new(2, n, 2, 64), new(n, 16), new(n, 16), integers(q, 3, n - 1)]


@case
def rotary(new, n):
    return apply_rotary_emb, [new(1, n, 2, 64), new(n, 16).detach(), new(n, 16).detach()]


@inference_case
def rope_padded(new, n):
    def call(q, k, v, k_cache, v_cache, mask):
        return fusedops.rope_padded(q, k, v, k_cache.clone(), v_cache.clone(), mask)

    q, k, v = operands(new, 1)
    mask = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1], n, [n], device=q.device)
    return call, [q, k, v, new(1, n, 2, 64), new(1, n, 2, 64), mask]


@inference_case
def tree(new, n):
    q, k, v = operands(new, 3)
    bias = tree_attention.TreeAttnMetadata.from_tree_choices([(0,), (1,)], q.dtype, q.device).attention_bias
    prefix = masks.BlockDiagonalPaddedKeysMask.from_seqlens([3], n, [n - 1], device=q.device)
    return tree_attention.tree_attention, [q, k, v, new(1, n, 2, 64), new(1, n, 2, 64), bias, prefix]


@case
def pad_input(new, n):
    x = new(4, 16)
    return lambda x, rows: bert_padding.pad_input(x, rows, 1, n), [x, integers(x, 0, 1, 5, 7).long()]


@case
def scaled_index_add(new, n):
    x = new(n, 3, 40)
    arguments = [x, integers(x, 5, 0).long(), new(2, 3, 40), new(40)]
    return lambda x, *rest: fusedops.scaled_index_add(x.clone(), *rest), arguments


@case
def index_select_cat(new, n):
    x = new(n, 40)
    return lambda x, index: fusedops.index_select_cat([x], [index]), [x, integers(x, 5, 0).long()]


@case
def swiglu(new, n):
    return fusedops.swiglu, [new(n, 16), new(32, 16), new(32), new(32, 16), new(32), new(16, 32), new(16)]


@case
def rms_norm(new, n):
    x = new(n, 16)
    return fusedops.RMSNorm(16).to(x), [x]


@case
def masked_matmul(new, n):
    return fusedops.masked_matmul, [new(n, 16), new(16, 8), new(n, 8)]


@case
def unbind(new, n):
    def call(x):
        parts = fusedops.unbind(x, 1)
        view = fusedops.stack_or_none(parts, 1)
        return 2 * (torch.stack(parts, 1) if view is None else view)

    return call, [new(n, 3, 8)]


@case
def sparse_product(new, n):
    def call(weight, x):
        return torch.nn.functional.linear(x, fusedops.sparsify24(weight, gradient="24dense"))

    return call, [new(8 * n, 128), new(64, 128)]


@case
def sparsify_like(new, n):
    def call(x, y):
        return fusedops.sparsify24_like(y, fusedops.sparsify24_ste(x), gradient="24dense", out_dense=True)

    return call, [new(8 * n, 128), new(8 * n, 128)]


@case
def sparse_linear(new, n):
    x = new(8 * n, 128)
    return fusedops.Sparse24Linear(128, 256).to(x), [x]


@case
def reused_weights(new, n):
    def call(x):
        with fusedops.reuse_pruned_weights(layer):
            return layer(layer(x))

    x = new(8 * n, 128)
    layer = fusedops.Sparse24Linear(128, 128).to(x)
    return call, [x]


@case
def sparse_mlp(new, n):
    x = new(8 * n, 128)
    return sparse24.Sparse24MLP(128, 256, gated=True, activation="silu").to(x), [x]


@case
def sparse_activations(new, n):
    x = new(8 * n, 128)
    return sparse24.Sparse24MLP(128, 256, sparse="activations").to(x), [x]


@case
def frozen_linear(new, n):
    x = new(n, 128)
    return sparse24.freeze(fusedops.sparsify_linears(torch.nn.Sequential(torch.nn.Linear(128, 256).to(x)))), [x]


@case
def frozen_fp8_linear(new, n):
    x = new(n, 128)
    return sparse24.freeze(torch.nn.Sequential(fusedops.Sparse24Linear(128, 256).to(x)), fp8=True), [x]


def build(name, n, device):
    """Returns the function and its arguments."""

    def new(*shape):
        x = torch.randn(shape, device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
        return x.requires_grad_(name not in WITHOUT_GRADIENT)

    return CASES[name](new, n)
