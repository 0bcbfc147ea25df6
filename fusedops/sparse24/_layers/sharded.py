"""Weights that FSDP2 or tensor parallelism has spread over several processes.

`gather`, `reshard` and a product must be called on all of them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn


def is_sharded(weight: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(weight, module.DTensor)


def has_values(weight: Tensor) -> bool:
    """False on the meta device, and for subclasses such as fake tensors."""
    return not weight.is_meta and (type(weight) in (Tensor, nn.Parameter) or is_sharded(weight))


def local(x: Any) -> Tensor:
    """This process's part, which of a buffer is all of it."""
    return x.to_local() if is_sharded(x) else x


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


class Share(NamedTuple):
    """The part of an `[out, in]` matrix by which this process multiplies, under tensor parallelism."""

    mesh: Any
    dim: int | None
    """The processes have equal shares of this dimension. Without one, each multiplies by the whole matrix."""
    shape: tuple[int, int]
    """That of the share."""

    @classmethod
    def of(cls, weight: Any, shape: tuple[int, int], multiple: int) -> Share:
        """`weight` is sharded as a matrix of this shape. Its shards serve only if each has a `multiple` of lines."""
        mesh, (placement, *others) = weight.device_mesh, weight.placements
        if others or not placement.is_shard() or shape[placement.dim] % (multiple * mesh.size()):
            return cls(mesh, None, shape)
        rows, columns = (size // mesh.size() if dim == placement.dim else size for dim, size in enumerate(shape))
        return cls(mesh, placement.dim, (rows, columns))

    def of_weight(self, weight: Any) -> Tensor:
        return weight.full_tensor() if self.dim is None else weight.to_local()

    def of_buffer(self, whole: Tensor) -> Tensor:
        """Cuts a buffer that every process holds. Its lines follow the matrix's, with no padding."""
        if self.dim is None:
            return whole
        return whole.chunk(self.mesh.size(), self.dim)[self.mesh.get_local_rank()].contiguous()

    def product(self, x: Any, bias: Any, multiply: Callable[[Tensor, Tensor | None], Tensor]) -> Tensor:
        """`multiply` applies the share and its bias to plain tensors. `x` and the result are `DTensor`s."""
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        def placed(tensor: Any, *placement: Any) -> Any:
            return None if tensor is None else tensor.redistribute(placements=placement)

        last = Shard(x.ndim - 1)
        if self.dim == 0:
            out = multiply(placed(x, Replicate()).to_local(grad_placements=[Partial()]), local(placed(bias, Shard(0))))
            return DTensor.from_local(out, self.mesh, [last])
        if self.dim == 1:
            sums = DTensor.from_local(multiply(placed(x, last).to_local(), None), self.mesh, [Partial()])
            return sums if bias is None else sums + bias.to(sums.dtype)
        out = multiply(x.full_tensor(), None if bias is None else bias.full_tensor())
        return DTensor.from_local(out, self.mesh, [Replicate()] * self.mesh.ndim)
