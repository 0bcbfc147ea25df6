"""Several gloo ranks on loopback give what one process does."""

import copy
import datetime
import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import fusedops
from fusedops import memory_efficient_attention as attention
from fusedops._attention.mask import Band
from fusedops.distributed import all_to_all_attention, gather_sequence, ring_attention, shard_sequence
from fusedops.distributed._layout import Layout, blocks_between


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def context_parallelism():
    for how, causal, kv_heads in itertools.product(("ring", "balanced ring", "all to all"), (False, True), (4, 2, 1)):
        *whole, d_out = leaves((2, 24, 4, 8), (2, 24, kv_heads, 8), (2, 24, kv_heads, 6), (2, 24, 4, 6))
        mask, balanced = fusedops.LowerTriangularMask() if causal else None, how == "balanced ring"
        *own, own_d_out = (shard_sequence(x.detach(), balanced=balanced).requires_grad_() for x in (*whole, d_out))
        options = {"softcap": 3.0} | ({} if "ring" in how else {"sinks": torch.randn(4), "alibi_slopes": torch.rand(4)})
        out = (
            ring_attention(*own, causal=causal, balanced=balanced, **options)
            if "ring" in how
            else all_to_all_attention(*own, mask, **options)
        )
        expected = attention(*whole, mask, **options)
        got = [gather_sequence(x, balanced=balanced) for x in (out, *torch.autograd.grad(out, own, own_d_out))]
        assert_close(got, [expected, *torch.autograd.grad(expected, whole, d_out)])
    x = torch.ones(1, 3, 3, 8)
    with pytest.raises(ValueError, match="even length"):
        ring_attention(x, x, x, causal=True, balanced=True)
    with pytest.raises(ValueError, match="needs balanced=True or balanced=False"):
        ring_attention(x, x, x, causal=True)
    with pytest.raises(ValueError, match="3 heads"):
        all_to_all_attention(x, x, x)
    x = torch.ones(1, 4, 4, 16)
    for function in (ring_attention, all_to_all_attention):
        with pytest.raises(TypeError, match="ScaledTensors"):
            function(*fusedops.quantize_fp8(x, x, x))
        if dist.get_rank() == 0:  # alone, so anything sent would never be received
            with pytest.raises(ValueError, match="softcap"):
                function(x, x, x, softcap=-1)


def check_masked(lengths, balanced, causal, window):
    *whole, sinks, d_out = leaves((1, 48, 4, 8), (1, 48, 2, 8), (1, 48, 2, 6), (4,), (1, 48, 4, 6))
    ahead = torch.arange(48) - torch.arange(48)[:, None]
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    visible = (document == document[:, None]) & (ahead.abs() < (window or 48)) & (ahead <= (0 if causal else 48))
    expected = attention(*whole, visible, sinks=sinks)
    wanted = [expected, *torch.autograd.grad(expected, [*whole, sinks], d_out)]

    def check(attend, **layout):
        *own, own_d_out = (shard_sequence(x.detach(), **layout).requires_grad_() for x in (*whole, d_out))
        assert own[0].shape[1] == 48 // dist.get_world_size()
        out = attend(*own)
        *grads, d_sinks = torch.autograd.grad(out, [*own, sinks], own_d_out)
        dist.all_reduce(d_sinks)
        assert_close([*(gather_sequence(x, **layout) for x in (out, *grads)), d_sinks], wanted)

    layout = {"balanced": balanced, "documents": lengths}
    check(functools.partial(ring_attention, causal=causal, window=window, sinks=sinks, **layout), **layout)
    if causal and not balanced:
        mask = fusedops.fmha.BlockDiagonalMask.from_seqlens(lengths).make_local_attention(window or 48)
        check(functools.partial(all_to_all_attention, attn_bias=mask, sinks=sinks))


def documents_windows_and_sinks():
    for case in itertools.product(([48], [13, 1, 0, 2, 27, 5]), (False, True), (False, True), (None, 1, 5, 20)):
        check_masked(*case)
    with pytest.raises(ValueError, match="add up to all"):
        ring_attention(*[torch.ones(1, 4, 2, 8)] * 3, balanced=True, documents=[5])


def dtensors():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2))
    for placements in ([Shard(0), Shard(2)], [Shard(2), Replicate()], [Shard(0), Shard(0)]):
        *whole, bias, sinks = leaves((4, 5, 8, 8), (4, 7, 4, 8), (4, 7, 4, 8), (8, 5, 7), (8,))
        sharded = [distribute_tensor(x.detach(), mesh, placements).requires_grad_() for x in whole]
        options = {"sinks": sinks, "alibi_slopes": torch.rand(4, 8)}
        out, lse = fusedops.memory_efficient_attention_partial(*sharded, bias, **options)
        expected = fusedops.memory_efficient_attention_partial(*whole, bias, **options)
        assert list(out.placements) == placements
        assert_close((out.full_tensor(), lse.full_tensor()), expected)
        grads = torch.autograd.grad(out.full_tensor().square().sum(), [*sharded, bias, sinks])
        wanted = torch.autograd.grad(expected[0].square().sum(), [*whole, bias, sinks])
        assert_close([*(grad.full_tensor() for grad in grads[:3]), *grads[3:]], list(wanted))
        for indices in (torch.randint(-1, 7, (4, 5, 3)), torch.randint(-1, 7, (4, 5, 4, 3))):
            listed = fusedops.sparse_attention(*sharded, indices).full_tensor()
            assert_close(listed, fusedops.sparse_attention(*whole, indices))
    by_length = distribute_tensor(torch.ones(2, 4, 2, 8), mesh, [Shard(1), Replicate()])
    with pytest.raises(ValueError, match="batch or the heads"):
        attention(by_length, by_length, by_length)


def dropout_on_dtensors():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    ranks = dist.get_world_size()
    q, v = torch.zeros(ranks, 32, 1, 32), torch.eye(32)[None, :, None].repeat(ranks, 1, 1, 1)
    q, v = (distribute_tensor(x, init_device_mesh("cpu", (ranks,)), [Shard(0)]) for x in (q, v))
    patterns = attention(q, q, v, p=0.5).full_tensor() > 0
    assert all(0.4 < (a == b).float().mean() < 0.6 for a, b in itertools.combinations(patterns, 2))


def flex_on_dtensors():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def score_mod(s, b, h, q, k):
        return s + table[h] * (q - k) * (b + 1)

    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2))
    *whole, table = leaves((2, 4, 9, 8), (2, 4, 9, 8), (2, 4, 9, 8), (4,))
    mask = fusedops.create_block_mask(lambda b, h, q, k: q + h >= k - b, 2, 4, 9, 9, "cpu")
    expected = fusedops.flex_attention(*whole, score_mod, mask)
    wanted = torch.autograd.grad(expected.square().sum(), [*whole, table])
    for placements in ([Shard(1), Shard(1)], [Shard(0), Shard(1)]):
        sharded = [distribute_tensor(x.detach(), mesh, placements).requires_grad_() for x in whole]
        out = fusedops.flex_attention(*sharded, score_mod, mask).full_tensor()
        *grads, d_table = torch.autograd.grad(out.square().sum(), [*sharded, table])
        assert_close([out, *(grad.full_tensor() for grad in grads), d_table], [expected, *wanted])


def pytorchs_context_parallel():
    from torch.distributed.tensor import init_device_mesh
    from torch.distributed.tensor.experimental import context_parallel

    q = torch.randn(1, 2, 16, 8)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with context_parallel(mesh, buffers=[q], buffer_seq_dims=[2]), pytest.raises(NotImplementedError, match="fusedops"):
        fusedops.scaled_dot_product_attention(q, q, q)
    assert fusedops.scaled_dot_product_attention(q, q, q).shape == q.shape


class Block(nn.Module):
    """Attention, a 2:4 layer and both indexing operators."""

    def __init__(self):
        super().__init__()
        self.qkv, self.scale = fusedops.Sparse24Linear(16, 48), nn.Parameter(torch.rand(16))

    def forward(self, x):
        index = torch.arange(0, len(x), 2)
        kept = fusedops.index_select_cat([x.flatten(1)], [index]).view(-1, *x.shape[1:])
        update = attention(*fusedops.unbind(self.qkv(kept).unflatten(2, (3, 2, 8)), 2)).flatten(2)
        return fusedops.scaled_index_add(x.clone(), index, update, self.scale)


def data_parallelism():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    def trained(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        return [getattr(p, "full_tensor", p.detach)() for p in model.parameters()]

    model, x = nn.Sequential(Block(), Block()).double(), torch.randn(8, 5, 16, dtype=torch.float64)
    ddp, fsdp = nn.parallel.DistributedDataParallel(copy.deepcopy(model)), copy.deepcopy(model)
    for module in (*fsdp, fsdp):
        fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    expected = trained(model, x)
    for parallel in (ddp, fsdp):
        assert_close(trained(parallel, shard_sequence(x, dim=0)), expected)


def sharded_sparse_layers():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    def trained(model, x):
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        for step in range(3):
            with torch.no_grad():
                model(x)  # leaves the root's weights gathered
            with fusedops.reuse_pruned_weights(model):
                for part in x.chunk(2):
                    model(part).square().mean().backward()
            fusedops.sparse24.decay_pruned_weights(model, 0.5)
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                fusedops.sparse24.fix_masks(model)
        with fusedops.reuse_pruned_weights(model):
            model(x).sum().backward()
            optimizer.step()
            with pytest.raises(RuntimeError, match="weight changed"):
                model[2].forward(x)
        return [getattr(p, "full_tensor", p.detach)() for p in fusedops.sparse24.bake(model).parameters()]

    model = nn.Sequential(nn.Sequential(nn.Linear(12, 12)), nn.Tanh(), nn.Linear(12, 6)).double()
    fusedops.sparsify_linears(model, gradient="ste")
    sharded, x = copy.deepcopy(model), torch.randn(8, 12, dtype=torch.float64)
    for module in (sharded[0], sharded):
        fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    assert_close(trained(sharded, x), trained(model, x))


def worker(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), ranks, rank)
    on_dtensors = (dtensors, dropout_on_dtensors, flex_on_dtensors, pytorchs_context_parallel)
    for check in (
        context_parallelism,
        documents_windows_and_sinks,
        *on_dtensors,
        data_parallelism,
        sharded_sparse_layers,
    ):
        torch.manual_seed(0)
        check()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks(ranks, tmp_path):
    torch.multiprocessing.spawn(worker, (ranks, tmp_path / "store"), ranks)


def gpu_worker(rank, store):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", f"file://{store}", datetime.timedelta(seconds=60), 1, rank)
    *own, d_out = (torch.randn(2, 600, heads, 64, device="cuda").half().requires_grad_() for heads in (4, 2, 2, 4))
    mask = fusedops.LowerTriangularMask()
    results = [
        [out, *torch.autograd.grad(out, own, d_out)]
        for out in (
            attention(*own, mask),
            ring_attention(*own, causal=True, balanced=True),
            all_to_all_attention(*own, mask),
        )
    ]
    for got in results[1:]:
        assert_close(got, results[0], atol=4e-3, rtol=4e-3)
    dist.destroy_process_group()


@pytest.mark.gpu
def test_one_nccl_rank(tmp_path):
    """Nothing travels, but the GPU's kernels and NCCL's process group meet this code."""
    torch.multiprocessing.spawn(gpu_worker, (tmp_path / "store",))


def work_of_each_step_and_rank(balanced, window):
    layout = Layout((9001, 377, 5, 3000, 1213, 2788), 4, balanced)

    def pairs(step, rank):
        calls = blocks_between(layout, Band(window, 0), rank, (rank - step) % 4)
        return sum(
            band.pairs(len(q), len(k)) for band, queries, keys in calls for q, k in zip(queries, keys, strict=True)
        )

    return torch.tensor([[pairs(step, rank) for rank in range(4)] for step in range(4)]).double()


def test_a_balanced_ring_gives_each_rank_the_same_work():
    """Each step takes as long as its slowest rank. Under a window, the first tokens of a document have less to do."""
    balanced, plain = (work_of_each_step_and_rank(choice, None) for choice in (True, False))
    assert balanced.amax(1).sum() < 1.01 * balanced.sum() / 4 and plain.amax(1).sum() > 1.5 * plain.sum() / 4
    by_rank = work_of_each_step_and_rank(True, 700).sum(0)
    assert by_rank.max() < 1.1 * by_rank.mean()
