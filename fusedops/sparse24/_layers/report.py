"""Which weights of a model are 2:4, which can become so, and why not the others."""

from __future__ import annotations

import ast
import collections
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._format import DTYPES
from .._pattern import rows_are_24
from .._peft import is_peft_wrapper
from . import forms
from .frozen import FrozenLayer
from .operands import oriented
from .pruned import PrunedLayer
from .sharded import gather, has_values

_NOT_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.Conv1d, nn.ConvTranspose1d)
_ONLY_LOOKS = ("dtype", "device", "shape", "size")


class Entry(NamedTuple):
    name: str
    form: str
    """"pruned", "frozen" or "dense"."""
    reason: str
    """Why a dense one is not converted, or what to know of another. It may be empty."""
    elements: int


class Report(list[Entry]):
    """Printed, it has one line for all the entries that differ only in the numbers in their names."""

    def __str__(self) -> str:
        groups = collections.defaultdict(list)
        for entry in self:
            groups[entry.form, re.sub(r"\b\d+\b", "*", entry.name), entry.reason].append(entry)
        lines = []
        for (form, pattern, reason), entries in groups.items():
            name = f"{pattern} ({len(entries)})" if len(entries) > 1 else entries[0].name or "the model"
            lines.append(f"{form:<7}{name}" + (f": {reason}" if reason else ""))
        sparse = sum(entry.elements for entry in self if entry.form != "dense")
        total = sum(entry.elements for entry in self)
        return "\n".join([f"{sparse:,} of {total:,} weights of products are 2:4", *lines])


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def _place(weight: Tensor) -> object:
    """The result is equal for tied weights."""
    if weight.is_meta or type(weight) is not nn.Parameter or not weight.numel():
        return id(weight)
    return weight.device, weight.data_ptr()


def _children_read_in(method: Callable[..., Any]) -> Iterator[str]:
    """Yields each `name` for which the method's source computes with `name.weight`."""
    try:
        # An indented method parses as the body of an `if`, whatever its strings hold.
        source = inspect.getsource(method)
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):  # it has no source, or is a lambda within a longer statement
        return
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node, parent in parents.items():
        match node, parent:
            case _, ast.Attribute(attr=looked_at) if looked_at in _ONLY_LOOKS:
                pass
            case _, ast.Call(func=ast.Name(id="isinstance")):
                pass
            case ast.Attribute(attr="weight", value=ast.Attribute(attr=name) | ast.Name(id=name)), _:
                yield name


@functools.cache
def _children_read_directly(parent: type[nn.Module]) -> frozenset[str]:
    """Returns the children whose weight a forward method uses without calling them, as Mamba's does."""
    names: set[str] = set()
    for title, method in inspect.getmembers(parent, inspect.isfunction):
        # A pruned layer's hook makes the encoder layer call it.
        if "forward" in title and method is not nn.TransformerEncoderLayer.forward:
            names.update(_children_read_in(method))
    return frozenset(names)


class Survey:
    def __init__(self, model: nn.Module) -> None:
        check_model(model)
        self.modules: dict[str, Any] = dict(model.named_modules())
        self._owners = collections.defaultdict(list)
        for name, module in self.modules.items():
            for parameter in module.parameters(recurse=False):
                self._owners[_place(parameter)].append(name)

    def linear_layers(self) -> dict[str, Any]:
        return {name: module for name, module in self.modules.items() if forms.forms_of(module)}

    def sharers(self, name: str) -> list[str]:
        """The other modules that have the weight of this layer."""
        return [owner for owner in self._owners[_place(self.modules[name].weight)] if owner != name]

    def is_adapter(self, name: str) -> bool:
        parts = name.split(".")
        wrappers = (self.modules[".".join(parts[:place])] for place, part in enumerate(parts) if part != "base_layer")
        return bool(name) and any(map(is_peft_wrapper, wrappers))

    def obstacle(self, name: str) -> str | None:
        """Why a linear layer cannot be pruned."""
        layer = self.modules[name]
        if reason := forms.obstacle(layer):
            return reason
        if self.is_adapter(name):
            return "it is an adapter of peft's"
        if layer.weight.dtype not in DTYPES:
            return f"its weight is {layer.weight.dtype}"
        return None

    def risk(self, name: str) -> str | None:
        """Why a linear layer is pruned only on request."""
        layer = self.modules[name]
        for other in self.sharers(name):
            if not forms.forms_of(self.modules[other]):
                return f"its weight is tied to {other or 'a parameter of the model'}"
        parent_name, _, own_name = name.rpartition(".")
        parent: Any = type(self.modules.get(parent_name))
        is_right = isinstance(layer, PrunedLayer) and layer.algo is None  # the zeros are in its weight
        if name and not is_right and own_name in _children_read_directly(parent):
            return f"{parent.__name__} may use its dense weight without calling it"
        if has_values(layer.weight) and not isinstance(layer, PrunedLayer):
            present = oriented(layer, gather(layer.weight)) != 0
            if len(present) > 2 and rows_are_24(present.t()) and not rows_are_24(present):
                return "it is already 2:4 along its outputs, where a product needs it along its inputs"
        return None

    def entry(self, name: str) -> Entry:
        layer = self.modules[name]
        if isinstance(layer, FrozenLayer):
            return Entry(name, "frozen", "", layer.weight.numel())
        if isinstance(layer, PrunedLayer):
            return Entry(name, "pruned", self.risk(name) or "", layer.weight.numel())
        weight = getattr(layer, "weight", None)
        elements = weight.numel() if isinstance(weight, Tensor) and not nn.parameter.is_lazy(weight) else 0
        return Entry(name, "dense", self.obstacle(name) or self.risk(name) or "", elements)

    def other_matrices(self) -> Iterator[Entry]:
        """Those outside any linear layer, as the experts of a mixture often are."""
        for name, module in self.modules.items():
            if forms.forms_of(module) or isinstance(module, _NOT_PRODUCTS):
                continue
            for own_name, x in module.named_parameters(name, recurse=False):
                if not nn.parameter.is_lazy(x) and x.dim() in (2, 3) and min(x.shape) > 1:
                    yield Entry(
                        own_name, "dense", f"it belongs to {type(module).__name__}, not a linear layer", x.numel()
                    )

    def report(self, names: Iterable[str]) -> Report:
        return Report([*map(self.entry, names), *self.other_matrices()])


def report(model: nn.Module) -> Report:
    """Which weights of `model` are pruned, frozen or dense, and why: a list of named tuples that prints as a table."""
    survey = Survey(model)
    return survey.report(survey.linear_layers())
