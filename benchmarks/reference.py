"""The tables of the docs that follow from the code: what each backend takes, and the public names."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from fusedops._attention.backends import BACKENDS
from fusedops._attention.plans.capabilities import Backend, Capabilities, Feature

_SHORT = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float8_e4m3fn": "FP8", "int8": "INT8"}
_BACKWARD_ONLY = (Feature.BIAS_GRADIENT, Feature.DETERMINISM)


def _dtypes(capabilities: Capabilities) -> str:
    return ", ".join(_SHORT[str(dtype).removeprefix("torch.")] for dtype in capabilities.dtypes or ()) or "all"


def _passes(backend: Backend | None, feature: Feature) -> str:
    if backend is None:
        return ""
    forward = feature in backend.forward.features and feature not in _BACKWARD_ONLY
    return "F" * forward + "B" * (feature in backend.backward.features)


def support() -> Iterator[Sequence[str]]:
    """The header, then the rows."""
    backends = list(BACKENDS.values())
    yield ["", *(f"`{backend.name}`" for backend in backends)]
    yield ["forward dtypes", *(_dtypes(backend.forward) for backend in backends)]
    yield ["backward dtypes", *(_dtypes(backend.backward) for backend in backends)]
    yield ["largest head size", *(str(backend.forward.max_head_dim or "any") for backend in backends)]
    for feature in Feature:
        cells = ((_passes(backend, feature), _passes(backend.extension, feature)) for backend in backends)
        yield [feature.value, *(own or (extended and f"({extended})") for own, extended in cells)]


def _signature(thing: Any) -> str:
    if inspect.isclass(thing) and not {"__init__", "__new__"} & vars(thing).keys():
        return ""
    function = thing if not inspect.isclass(thing) else vars(thing).get("__new__") or thing.__init__
    parameters = list(inspect.signature(getattr(function, "__func__", function)).parameters.values())
    plain = [each.replace(annotation=each.empty) for each in parameters[inspect.isclass(thing) :]]
    return str(inspect.Signature(plain)).replace("'", '"')


def names(module_name: str) -> Iterator[Sequence[str]]:
    """The module's public functions and classes, but for those that `fusedops` itself lists."""
    module, top = importlib.import_module(module_name), importlib.import_module("fusedops")
    yield ["Name", "Summary"]
    for name in module.__all__:
        thing = getattr(module, name)
        if (inspect.isfunction(thing) or inspect.isclass(thing)) and (
            module is top or getattr(top, name, None) is not thing
        ):
            summary = (thing.__doc__ or "").split("\n\n")[0]
            yield [f"`{name}{_signature(thing)}`", "" if summary.startswith(f"{name}(") else " ".join(summary.split())]
