"""Every backend under block masks, against float64."""

import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

import fusedops
from fusedops._attention.backends.hopper.forward import plan as forward
from tests.support.attention import FP16, FP32, FP64
from tests.support.flex import ON_GPU, Shape, check, every_target, on_own_kernels
from tests.support.flex_patterns import PATTERNS, causal, neighbours, small


@every_target
@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns(target, pattern):
    shape = small(target, Shape(q_len=333, kv_len=333))
    mask = shape.block_mask(target, PATTERNS[pattern](333, target.device))
    check(target, *shape.inputs(target), block_mask=mask)


@every_target
@pytest.mark.parametrize("lengths", [(1, 1), (1, 300), (63, 65), (128, 128), (129, 64), (400, 130)], ids=str)
def test_lengths_around_tile_edges(target, lengths):
    shape = small(target, Shape(1, 2, *lengths))
    shift = shape.kv_len - shape.q_len
    check(target, *shape.inputs(target), block_mask=shape.block_mask(target, lambda b, h, q, k: q + shift >= k))


@every_target
@pytest.mark.parametrize("size", [64, (128, 64), (64, 256), 16, 50, (1, 7)], ids=str)
def test_block_sizes(target, size):
    shape = small(target, Shape(1, 2, 300, 280))
    mask = shape.block_mask(target, PATTERNS["sinks and window"](), BLOCK_SIZE=size)
    check(target, *shape.inputs(target), block_mask=mask)


@on_own_kernels
@pytest.mark.parametrize(
    "dims",
    [(20, 20), (128, 128), (256, 256), *([(40, 40), (80, 80), (96, 96), (160, 160), (192, 128), (64, 128)] * ON_GPU)],
    ids=str,
)
def test_head_sizes(target, dims):
    shape = Shape(1, 2, 400, 400, dims[0], value_dim=dims[1])
    q, k, v = shape.inputs(target, FP16)
    hidden = [x.index_fill(2, torch.arange(250, 330, device=x.device), torch.nan) for x in (k, v)]
    mask = shape.block_mask(target, lambda b, h, q, k: (q + 100 >= k) & ((k < 250) | (k >= 330)), BLOCK_SIZE=64)
    check(target, q, *hidden, block_mask=mask, clean=(q, k, v))


@every_target
@pytest.mark.parametrize("dtype", [FP32, FP64], ids=str)
def test_wide_dtypes(target, dtype):
    if target.backend == "hopper" or (dtype, target.backend) == (FP64, "triton"):
        pytest.skip(f"{target.backend} does not take {dtype}")
    shape = small(target, Shape(1, 2))
    check(target, *shape.inputs(target, dtype), block_mask=shape.block_mask(target, neighbours))


@every_target
@pytest.mark.parametrize("pattern", ["causal", "by entry and head"])
def test_grouped_heads(target, pattern):
    shape = small(target, Shape(1, 4, kv_heads=2))
    check(target, *shape.inputs(target), block_mask=shape.block_mask(target, PATTERNS[pattern]()))


@every_target
def test_keys_that_no_query_sees_may_hold_nan(target):
    shape = Shape(3, 2, 5, 200)
    q, k, v = shape.inputs(target)
    lengths = torch.tensor([32, 128, 150], device=target.device)
    unused = (torch.arange(200, device=target.device) >= lengths[:, None])[:, None, :, None]
    mask = shape.block_mask(target, lambda b, h, q, k: k < lengths[b])
    check(
        target, q, k.masked_fill(unused, torch.nan), v.masked_fill(unused, torch.inf), block_mask=mask, clean=(q, k, v)
    )


@every_target
def test_a_visible_nan_is_not_hidden(target):
    shape = Shape(1, 1, 130, 130)
    q, k, v = shape.inputs(target)
    q[0, 0, 70] = torch.nan
    with fusedops.backend(target.backend):
        out = fusedops.flex_attention(q, k, v, block_mask=shape.block_mask(target, causal))
    assert out[0, 0].isnan().any(1).nonzero().flatten().tolist() == [70]


@on_own_kernels
def test_a_first_tile_that_is_hidden_or_far_below_the_rest(target):
    shape = Shape(1, 1, 128, 700)
    q, k, v = shape.inputs(target)
    q[..., 0] = 8
    k[:, :, :128, 0], k[:, :, 400:, 0] = -120, 90
    mask = shape.block_mask(target, lambda b, h, q, k: (k >= 200) | (q % 3 == 0) | (q >= 64))
    check(target, q, k, v, block_mask=mask)


@every_target
@pytest.mark.parametrize("size", [64, 128])
def test_lists_for_each_head(target, size):
    shape = small(target, Shape(1, 2, 500, 450))
    rows, columns = (-(-length // size) for length in shape[2:4])
    chosen = torch.rand(1, 2, rows, columns, device=target.device).topk(2).indices
    chosen[0, 0, 0] = -1
    mask = fusedops.flex.block_mask_from_lists(chosen, seq_lengths=shape[2:4], BLOCK_SIZE=size)
    check(target, *shape.inputs(target), block_mask=mask)


@every_target
def test_pytorchs_lists_hide_what_its_function_would_show_and_the_reverse(target):
    def lists(counts, columns):
        return [torch.tensor([[x]], dtype=torch.int32, device=target.device) for x in (counts, columns)]

    partial, full = lists([1, 1], [[0, 0], [1, 0]]), lists([1, 0], [[1, 0], [0, 0]])
    mask = pytorch.BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=64, mask_mod=causal, seq_lengths=(100, 120))
    check(target, *Shape(1, 2, 100, 120).inputs(target), block_mask=mask)


@every_target
def test_a_shared_mask_whose_function_reads_the_head(target):
    mask = pytorch.create_block_mask(lambda b, h, q, k: (q + k + h) % 3 > 0, None, None, 70, 90, target.device)
    check(target, *Shape(2, 2, 70, 90).inputs(target), block_mask=mask)


@every_target
def test_a_change_to_what_the_mask_captures_is_seen(target):
    shape, offset = Shape(1, 1, 60, 100), torch.tensor(0, device=target.device)
    mask = shape.block_mask(target, lambda b, h, q, k: q + offset >= k)
    inputs = shape.inputs(target)
    before = check(target, *inputs, block_mask=mask)[0]
    offset.data += 30  # which no version counter sees
    assert not torch.equal(check(target, *inputs, block_mask=mask)[0], before)


@every_target
def test_deterministic_mode(target, deterministic):
    shape = small(target, Shape(1, 4, 330, 330, kv_heads=2))._replace(dim=128 if ON_GPU else 64)
    inputs, mask = shape.inputs(target), shape.block_mask(target, PATTERNS["by entry and head"]())
    runs = []
    for _ in range(5 if ON_GPU else 1):
        torch.manual_seed(1)
        runs.append(check(target, *inputs, block_mask=mask))
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))


@on_own_kernels
def test_many_queries_on_few_keys(target):
    shape = Shape(1, 1, 2100, 100)
    check(
        target, *shape.inputs(target), block_mask=shape.block_mask(target, lambda b, h, q, k: (q // 200 + k) % 2 == 0)
    )


@on_own_kernels
@pytest.mark.parametrize("dim, length", [(128, 530), *[(128, 2500), (80, 1000), (96, 777)] * ON_GPU])
@pytest.mark.parametrize("by_pairs", [False, True] if ON_GPU else [False])
def test_only_scattered_blocks_keep_two_groups(target, monkeypatch, dim, length, by_pairs):
    chosen, choose = [], forward.forward_tiles
    monkeypatch.setattr(forward, "forward_tiles", lambda problem: chosen.append(choose(problem)) or chosen[-1])
    ids, shape = torch.arange(length, device=target.device) // 230, Shape(1, 1 + ON_GPU, length, length, dim)
    table = torch.rand(20, 20, device=target.device) < 0.5

    def mask_mod(b, h, q, k):
        return (table[q // 128, k // 128] if by_pairs else ids[q] == ids[k]) & (k % 97 != 5) & (q - k < 400)

    q, k, v = shape.inputs(target)
    hidden = [x.index_fill(2, torch.arange(5, length, 97, device=x.device), torch.nan) for x in (k, v)]
    check(target, q, *hidden, block_mask=shape.block_mask(target, mask_mod), clean=(q, k, v))
    assert {tiles.groups for tiles in chosen} == {2 if by_pairs else 3}
