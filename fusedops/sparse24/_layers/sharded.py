"""Weights that FSDP2 has spread over several processes. `gather` and `reshard` must be called on all of them."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn


def is_sharded(weight: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(weight, module.DTensor)


def has_values(weight: Tensor) -> bool:
    """False on the meta device, and for subclasses such as fake tensors."""
    return not weight.is_meta and (type(weight) in (Tensor, nn.Parameter) or is_sharded(weight))


def gather(weight: Any) -> Tensor:
    """The whole weight, with no gradient."""
    return weight.detach().full_tensor() if is_sharded(weight) else weight.detach()


def spread_like(whole: Tensor, weight: Any) -> Tensor:
    if not is_sharded(weight):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)


def reshard(model: nn.Module) -> None:
    """After a forward pass a module may hold gathered copies in place of the parameters that the optimiser updates."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
