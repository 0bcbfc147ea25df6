"""Attention on `DTensor`s: each rank computes its own batch entries or heads. Importing this is slow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .. import validate
from ..call import Call, Options
from ..functions.records import Blocks, Functions
from ..modifiers import AXES

Local = Callable[[Call, Options], tuple[Tensor, Any, Any]]


def _shard_number(mesh: Any, cut: Sequence[bool]) -> int:
    """This rank's place along the axes of the mesh that `cut` marks. Ranks that hold copies of one shard share it."""
    number = 0
    for axis, is_cut in enumerate(cut):
        if is_cut:
            number = number * mesh.size(axis) + mesh.get_local_rank(axis)
    return number


def attend(call: Call, options: Options, local: Local) -> tuple[Tensor, Any, Any]:
    """The query's placements decide. Everything else is moved to match, and a plain tensor counts as replicated."""
    q, k, v = call.operands
    if not (isinstance(q, DTensor) and isinstance(k, DTensor) and isinstance(v, DTensor)):
        raise TypeError("if one of query, key and value is a DTensor, all must be")
    validate.check_call(call, options)
    mesh, cuts = q.device_mesh, dict.fromkeys((0, 2) if q.ndim > 3 else (0,), 1)
    dims = [each.dim % q.ndim if type(each) is Shard else None for each in q.placements]
    for axis, (placement, dim) in enumerate(zip(q.placements, dims, strict=True)):
        if dim is not None and dim in cuts:
            cuts[dim] *= mesh.size(axis)
        elif not placement.is_replicate():
            raise ValueError(
                f"query is placed as {placement}; shard it over the batch or the heads, or see fusedops.distributed"
            )
    for dim, count in cuts.items():
        if q.shape[dim] % count or k.shape[dim] % count:
            raise ValueError(
                f"dimension {dim} of query {list(q.shape)} and key {list(k.shape)} must divide among {count} ranks"
            )

    def own(x: Tensor | None, batch: int | None, heads: int | None) -> Any:
        """`batch` and `heads` are where `x` has those dimensions. A broadcast gets a partial gradient."""
        if x is None:
            return None
        where = [{0: batch, 2: heads, None: None}[dim] for dim in dims]
        placements = [Replicate() if dim is None or dim < 0 or x.shape[dim] == 1 else Shard(dim) for dim in where]
        gradients = [
            Partial() if dim is not None and each.is_replicate() else each
            for dim, each in zip(dims, placements, strict=True)
        ]
        whole = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        return whole.redistribute(mesh, placements).to_local(grad_placements=gradients)

    def own_modifier(name: str, x: Tensor | None) -> Any:
        if x is None:
            return None
        # `AXES` is for four-dimensional inputs, and a bias has a dimension for each of theirs.
        rank = x.ndim - (q.ndim - 4 if name == "bias" else 0)
        batch, heads = AXES[name]
        return own(x, None if batch is None else rank + batch, rank + heads)

    modifiers = call.modifiers.replacing(**{name: own_modifier(name, getattr(call.modifiers, name)) for name in AXES})
    local_q = own(q, 0, 2)
    if (functions := modifiers.functions) is not None:
        first_batch, first_head = (
            _shard_number(mesh, [dim == cut for dim in dims]) * local_q.shape[cut] for cut in (0, 2)
        )
        score, mask = (
            each
            and each._replace(tensors=tuple(own(x, None, None) for x in each.tensors)).shifted(first_batch, first_head)
            for each in (functions.score, functions.mask)
        )
        blocks = functions.blocks
        blocks = blocks and Blocks.of(blocks[:2], [own(x, 0, 1).contiguous() for x in blocks.tensors()])
        modifiers = modifiers.replacing(functions=Functions(score, mask, blocks))
    if options.p and any(dim is not None for dim in dims):
        options = options._replace(dropout_shard=1 + _shard_number(mesh, [dim is not None for dim in dims]))
    lists = call.mask.lists
    local_mask = call.mask._replace(lists=lists and lists._replace(indices=own(lists.indices, 0, 2)))
    out, lse, stats = local(Call(local_q, own(k, 0, 2), own(v, 0, 2), local_mask, modifiers), options)

    def whole(x: Tensor | None, batch: int) -> Any:
        """The heads of `x` follow its dimension `batch`."""
        placements = [Replicate() if dim is None else Shard(batch + dim // 2) for dim in dims]
        return None if x is None or x.ndim < 3 else DTensor.from_local(x, mesh, placements)

    return DTensor.from_local(out, mesh, q.placements), whole(lse, 0), whole(stats, 1)
