"""The 2:4 layers under DDP, FSDP2 and tensor parallelism, on two gloo ranks."""

import copy
import datetime
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from fusedops import sp24
from tests.support import sparse24_models as models
from tests.support.sparse24_models import FORMS, in_form


def build(form, hidden=20):
    return in_form(models.mlp(12, hidden, 8, dtype=torch.float64), form)


def gradients(model, x, calls=1):
    x = x.clone().requires_grad_()
    out = sum(model(x * (1 + call)) for call in range(calls))
    model.zero_grad()
    out.square().sum().backward()
    return out, x.grad, [getattr(p.grad, "full_tensor", p.grad.detach)() for p in model.parameters() if p.requires_grad]


def two_calls_under_ddp(form, x, **_):
    model = build(form)
    assert_close(gradients(nn.parallel.DistributedDataParallel(copy.deepcopy(model)), x, 2), gradients(model, x, 2))


def resuming_under_fsdp(form, x, mesh, folder):
    source = build(form)
    resumed_form = "moving" if form == "fixed" else form
    saved, resumed, broadcast = (
        fully_shard(model, mesh=mesh) for model in (copy.deepcopy(source), build(resumed_form), build(resumed_form))
    )
    dcp.save(get_model_state_dict(saved), checkpoint_id=folder / form)
    dcp.load(state := get_model_state_dict(resumed), checkpoint_id=folder / form)
    set_model_state_dict(resumed, state)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(broadcast, source.state_dict() if dist.get_rank() == 0 else {}, options=options)
    for model in (saved, resumed, broadcast):
        assert_close(gradients(model, x), gradients(source, x))
        assert repr(model[0]) == repr(source[0])


def tensor_parallelism(form, x, mesh, folder):
    for hidden in (512, 24, 22):  # the shards hold whole squares, whole tiles, and neither
        whole = build(form, hidden)
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        sharded, resumed = (
            parallelize_module(model, mesh, plan) for model in (copy.deepcopy(whole), build(form, hidden))
        )
        dcp.save(get_model_state_dict(sharded), checkpoint_id=folder / f"{form} {hidden}")
        dcp.load(state := get_model_state_dict(resumed), checkpoint_id=folder / f"{form} {hidden}")
        set_model_state_dict(resumed, state)
        for model in (sharded, resumed):
            assert_close(gradients(model, x), gradients(whole, x))
            with sp24.reuse_pruned_weights(model):
                assert_close(model(x), whole(x))
        if hidden == 512:
            for layer in (sharded[0], sharded[2]):
                own = layer.packed if hasattr(layer, "packed") else layer.weight
                assert 2 * own.to_local().numel() == own.numel()


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'store'}", datetime.timedelta(seconds=120), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    for check in (two_calls_under_ddp, resuming_under_fsdp, tensor_parallelism):
        for form in FORMS:
            torch.manual_seed(0)
            check(form, torch.randn(2, 3, 12, dtype=torch.float64), mesh=mesh, folder=folder)
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), 2)
