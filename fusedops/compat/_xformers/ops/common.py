"""The registry of operator classes."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from fusedops import fmha

Class = TypeVar("Class", bound=type)

OPERATORS_REGISTRY: list[Any] = []
FUNC_TO_XFORMERS_OPERATOR: dict[Any, Any] = {}


def get_operator(library: str, name: str) -> Any:
    """`torch.ops.library.name`, or else a function that raises when it is called."""

    def no_such_operator(*arguments: Any, **options: Any) -> None:
        raise RuntimeError(f"there is no operator {library}::{name}; xformers is served by fusedops")

    return getattr(getattr(torch.ops, library), name, no_such_operator)


def get_xformers_operator(name: str) -> Any:
    return get_operator("xformers", name)


class BaseOperator:
    OPERATOR: Any
    NAME: str
    OPERATOR_CATEGORY: str

    @classmethod
    def is_available(cls) -> bool:
        return cls.OPERATOR is not None and getattr(cls.OPERATOR, "__name__", None) != "no_such_operator"


def register_operator(cls: Class) -> Class:
    OPERATORS_REGISTRY.append(cls)
    FUNC_TO_XFORMERS_OPERATOR[cls.OPERATOR] = cls  # type: ignore[attr-defined]
    return cls


for _op in (*fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS):
    register_operator(_op)
