"""Finds optional packages, at their first use."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

import torch


@functools.cache
def optional(name: str) -> ModuleType | str:
    """The module, or why it cannot be had. A binary for another PyTorch fails in many ways."""
    try:
        found = importlib.import_module(name)
    except ModuleNotFoundError:
        return "is not installed"
    except Exception as error:
        return f"failed to load ({type(error).__name__}: {error})"
    return "is replaced by fusedops.compat" if getattr(found, "_served_by_fusedops", False) else found


def module(name: str) -> ModuleType:
    found = optional(name)
    assert not isinstance(found, str)
    return found


def operator_is_missing(namespace: str, operator: str, provider: str, package: str) -> str | None:
    """`provider` is the module that registers the operator, unless something else already has."""
    if not hasattr(getattr(torch.ops, namespace), operator):
        found = optional(provider)
        if not hasattr(getattr(torch.ops, namespace), operator):
            return f"needs {package}, which {found if isinstance(found, str) else f'lacks {namespace}.{operator}'}"
    return None
