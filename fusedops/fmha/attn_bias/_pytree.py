"""Masks as pytrees, so that `torch.export` and `tree_map` see their tensors.

The lengths that a mask also keeps on the host are no part of its structure. An exported program therefore takes any
mask of the same class, number of sequences and total length, and while it is traced those lengths cannot be read.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._runtime.torch_private import pytree

_CHILDREN = ("q_seqinfo", "k_seqinfo", "block_tables", "_bias", "seqstart", "seqlen", "_sizes")
_ON_HOST = ("seqstart_py", "seqlen_py", "max_seqlen", "min_seqlen", "_bound", "_batch_sizes", "causal_diagonal")


@dataclass(frozen=True)
class _Context:
    children: tuple[str, ...]
    static: tuple[tuple[str, Any], ...]
    on_host: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def dump(self) -> str:
        return json.dumps([self.children, self.static])

    @classmethod
    def load(cls, text: str) -> _Context:
        children, static = json.loads(text)
        return cls(tuple(children), tuple(map(tuple, static)))


def _flatten(node: Any) -> tuple[list[Any], _Context]:
    fields = dict(vars(node))
    on_host = {name: fields.pop(name) for name in _ON_HOST if name in fields}
    if "k_seqinfo" in fields and node.k_seqinfo is node.q_seqinfo:
        del fields["k_seqinfo"]
    if "_sizes" in fields:
        if isinstance(node._sizes, Tensor) and node._sizes.ndim == 3:  # an empty tensor whose size counts the rows
            fields["_sizes"] = node._sizes[:, 0]
        # Decoding has its own kernel, so its queries stay known.
        fields.setdefault("_single_rows", "seqlen" not in fields and on_host.get("max_seqlen") == 1)
    names = tuple(name for name in _CHILDREN if name in fields)
    children = [fields.pop(name) for name in names]
    return children, _Context(names, tuple(sorted(fields.items())), on_host)


def _flatten_with_keys(node: Any) -> tuple[list[Any], _Context]:
    children, context = _flatten(node)
    return [(pytree.GetAttrKey(name), x) for name, x in zip(context.children, children, strict=True)], context


def _unflatten(kind: type, children: Iterable[Any], context: _Context) -> Any:
    node: Any = object.__new__(kind)
    fields = dict(zip(context.children, children, strict=True)) | dict(context.static)
    if "q_seqinfo" in fields:
        fields.setdefault("k_seqinfo", fields["q_seqinfo"])
    knows_lengths = False
    if context.on_host and not torch.compiler.is_exporting():
        fields |= {name: list(x) if isinstance(x, list) else x for name, x in context.on_host.items()}
        knows_lengths = "_sizes" in fields and all(isinstance(fields[x], Tensor) for x in context.children)
    if knows_lengths:
        del fields["_single_rows"]
    for name, value in fields.items():
        object.__setattr__(node, name, value)  # some masks are frozen
    if knows_lengths:
        node.__post_init__()
    return node


def register(kind: type) -> None:
    pytree.register_pytree_node(
        kind,
        _flatten,
        lambda children, context: _unflatten(kind, children, context),
        serialized_type_name=f"fusedops.fmha.attn_bias.{kind.__name__}",
        to_dumpable_context=_Context.dump,
        from_dumpable_context=_Context.load,
        flatten_with_keys_fn=_flatten_with_keys,
    )
