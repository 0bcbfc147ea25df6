"""Compiles the Triton kernels for a GPU that need not be there: `python -m tests.support.triton_targets cuda 90`.

It fails if a kernel needs more shared memory than that GPU has. With `--all` it covers the whole tile table.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import fusedops
from fusedops._attention.backends.triton import helpers, lists, tiles
from fusedops._attention.cache import triton as cache_triton
from fusedops._attention.cache.step import CacheStep, Rotary
from fusedops._attention.call import Call, Options
from fusedops._attention.lists.passes import KeySums
from fusedops._attention.plans import planning
from fusedops._attention.routes import inquiries
from fusedops._runtime import triton_launch, triton_support
from fusedops._runtime.device import Device
from fusedops.flash_attn.layers.rotary import apply_rotary_emb
from fusedops.fmha._lowering import lower
from fusedops.indexing._backends import triton as indexing


class AbsentDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def indexing_and_layers():
    for length in (28, 600, 8200):
        x, index = torch.zeros(length, 2, 1536, dtype=torch.bfloat16), torch.arange(length)
        scaling = x[0, 0] if length < 100 else None
        source, indices = None if scaling is None else x, [index, index.int()]
        indexing.plan_add(x, index, x, scaling, 1.0)(x, index, x, scaling, 1.0)
        indexing.plan_add_backward(x, index, source, scaling, 1.0, x.dtype)(x, index, source, scaling, 1.0, x.dtype)
        sources = [x[:, 0], x[:, 1].float()]
        out = indexing.plan_select(sources, indices)(sources, indices)
        indexing.plan_select_backward(out, indices, [length] * 2, [1536] * 2)(out, indices)
    fusedops.SwiGLU(8, 24)(torch.ones(3, 8)).sum().backward()
    mask = fusedops.fmha.attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([2], 2, [2], device="cpu")
    for adjacents, positions in ((True, "seqpos"), (False, "first_seqpos")):
        options = {"adjacents": adjacents, positions: torch.arange(1 + adjacents)}
        fusedops.rope_padded(*torch.ones(5, 1, 2, 4, 96).half(), mask, **options)


def rotary_and_appending(has_fp8):
    x, table, two = torch.zeros(2, 3, 4, 96).half(), torch.zeros(64, 24).half(), torch.tensor([0, 1]).int()
    starts = torch.tensor([0, 2, 6]).int()
    apply_rotary_emb(x, table, table, seqlen_offsets=two)
    apply_rotary_emb(x.flatten(0, 1), table, table, True, True, cu_seqlens=starts)
    step = CacheStep(x, x, x, None, None, 0, None, None, None, None, None, None, None, False, 3, (None, None))
    appending = step._replace(k=x, v=x, lengths=two)
    rotating = appending._replace(rotary=Rotary(table, table, True), slots=two, left_padding=two, queries_advance=True)
    packed = rotating._replace(q_start=starts, new_start=starts, page_table=two[:, None], slots=None, positions=two)
    codes, descale = x.to(torch.float8_e4m3fn), torch.ones(2, 4)
    quantizing = [rotating._replace(k_cache=codes, v_cache=codes, descales=(descale, descale))] * has_fp8
    for each in (step, appending, rotating, packed._replace(rotary=Rotary(table, table, False)), *quantizing):
        cache_triton.Append()(each, each.allocate())


def attention(dtype, dim, with_extras):
    q = torch.zeros(1, 64, 2, dim, dtype=dtype, requires_grad=True)
    bias, vector = torch.zeros(1, 2, 64, 64, dtype=dtype, requires_grad=True), torch.ones(2)
    options = (
        {"attn_bias": bias, "p": 0.1, "softcap": 9, "alibi_slopes": vector, "sinks": vector} if with_extras else {}
    )
    if fusedops.explain(q, q, q, **options).forward:
        fusedops.memory_efficient_attention(q, q, q, **options).sum().backward()


def paged_decoding():
    kind, table = fusedops.fmha.attn_bias.PagedBlockDiagonalPaddedKeysMask, torch.arange(64).int()[None]
    k = torch.zeros(1, 1024, 1, 128).half()
    fusedops.memory_efficient_attention(
        torch.zeros(1, 1, 4, 128).half(), k, k, kind.from_seqlens([1], [900], table, 16)
    )


def checking():
    kind, table = fusedops.fmha.attn_bias, torch.arange(4).int()[None]
    q = torch.zeros(1, 64, 1, 16)
    paged = kind.PagedBlockDiagonalPaddedKeysMask.from_seqlens([64], [64], table, 16)
    for mask in (paged, kind.BlockDiagonalMask.from_seqlens([9, 55])):
        call = lower(q, q, q, mask)
        helpers.plan_check(inquiries.problem_of(call, Options()))(call.mask.seqs)


def flexible():
    q, table = (
        torch.zeros(1, 2, 200, 128, dtype=torch.bfloat16, requires_grad=True),
        torch.zeros(2, 9, requires_grad=True),
    )
    with fusedops.backend("torch"):
        mask = fusedops.create_block_mask(lambda b, h, q, k: q >= k, None, None, 200, 200, "cpu")
    fusedops.flex_attention(q, q, q, lambda s, b, h, q, k: s.tanh() + table[h, (q - k) % 9], mask).sum().backward()


def latent_decoding():
    cache = torch.zeros(1, 1024, 1, 576).half()
    fusedops.memory_efficient_attention(torch.zeros(1, 2, 128, 576).half(), cache, cache[..., :512])


def listed_keys(has_fp8):
    q, k, rows = (
        torch.zeros(1, 2, 128, 576).bfloat16(),
        torch.zeros(1, 64, 1, 576).bfloat16(),
        torch.zeros(1, 2, 1, 256).int(),
    )
    v, d_out, by_head = k[..., :512], q[..., :512], torch.zeros(1, 2, 128)
    sums = KeySums(k.float(), None)
    d_scores = lists.add_gradients(sums, Call(q, k, v), d_out, by_head, lists.row_products(d_out, d_out), rows, 0.1)
    lists.sum_keys(q, lists.scores(q, k, rows), k, rows)
    lists.add_to_keys(k.float(), rows, d_scores, q)
    for queries, dtype in ((64, torch.bfloat16), (1, torch.float8_e4m3fn if has_fp8 else torch.float32)):
        q, bounds = torch.zeros(1, queries, 32, 128, dtype=dtype), torch.zeros(1, queries).int()
        lists.index_scores(torch.zeros(1, queries, 32), q, q[:, 0], torch.zeros(1, queries, 32), None, bounds, bounds)


def quantizing(dim):
    x = torch.empty(1, 8192, 16, dim, dtype=torch.bfloat16)
    helpers.quantize(x, torch.empty(dim, dim, dtype=x.dtype), True, 1e-12)


def main(backend, arch, *flags):
    target = GPUTarget(backend, int(arch) if arch.isdigit() else arch, 64 if backend == "hip" else 32)
    card = Device("absent", arch=target.arch if backend == "cuda" else 0, multiprocessors=100)

    def compile_only(kernel, grid, arguments, constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants)
        print(compiled.name, flush=True)
        assert compiled.metadata.shared <= card.shared_bytes, (compiled.metadata.shared, constants)
        assert (getattr(compiled.metadata, "tmem_size", 0) or 0) <= 512

    triton.runtime.driver.set_active(AbsentDriver(target))
    triton_launch._start = compile_only
    triton_support.objections = lambda *_: []
    planning.describe = lists.describe = lambda _: card
    object.__setattr__(planning.BACKENDS["triton"], "missing", lambda _: None)
    indexing._can_overlap = lambda _: card.arch >= 90
    with fusedops.backend("triton"):
        if "--all" in flags:
            for dtype in (torch.float16, torch.float32):
                for dim in (64, 128, 256, 512):
                    attention(dtype, dim, False), attention(dtype, dim, True)
        else:
            attention(torch.bfloat16, 128, True), paged_decoding()
        if "--all" in flags or card.arch == 86:  # it has the least shared memory
            flexible(), latent_decoding()
        if "--all" in flags or card.arch in (86, 90):
            listed_keys(card.arch >= 89)
        if card.arch >= 89:
            quantizing(tiles.largest_rotation(card))
        if "--indexing" in flags:
            indexing_and_layers()
            rotary_and_appending(card.arch >= 89)
            checking()


if __name__ == "__main__":
    main(*sys.argv[1:])
