"""Makes `import flash_attn` and `import flash_attn_interface` resolve to fusedops."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch

from .. import flash_attn
from . import _aten
from ._stand_ins import Distribution, add_distribution, add_module, exported

FLASH_ATTN_VERSION = flash_attn.__version__
"""The release whose interface fusedops has."""

_VERSION_2 = Distribution("flash-attn", FLASH_ATTN_VERSION, ("flash_attn",))
_VERSION_3 = Distribution("flash-attn-3", "3.0.0", ("flash_attn_interface", "flash_attn_3"))
PACKAGES_2, PACKAGES_3 = _VERSION_2.modules, _VERSION_3.modules
_SUBPACKAGES = ("layers", "ops", "ops.triton")
_MODULES = ("bert_padding", "flash_attn_interface", "layers.rotary", "ops.triton.rotary")


def _real_folders(package: str) -> list[str]:
    """So that what we lack stays reachable where it is installed: `flash_attn.cute`, say, or `flash_attn_3._C`."""
    spec = importlib.util.find_spec(package)
    return list(spec.submodule_search_locations or ()) if spec else []


def _from_einops(name: str) -> Any:
    """The real `bert_padding` imports these, and projects such as verl take them from there."""
    if name not in ("rearrange", "repeat"):
        raise AttributeError(f"module 'flash_attn.bert_padding' has no attribute {name!r}")
    return getattr(importlib.import_module("einops"), name)


def _tell_transformers() -> None:
    """It lists the distributions once, and keeps its first answers."""
    if (checks := sys.modules.get("transformers.utils.import_utils")) is None:
        return
    if hasattr(checks, "PACKAGE_DISTRIBUTION_MAPPING"):  # later releases keep it in a cached function
        checks.PACKAGE_DISTRIBUTION_MAPPING.update(importlib.metadata.packages_distributions())
    for name, check in vars(checks).items():
        if name.startswith(("is_flash_attn", "_package_distribution")) and hasattr(check, "cache_clear"):
            check.cache_clear()


def install_2() -> None:
    folders = _real_folders("flash_attn")
    add_module("flash_attn", exported(flash_attn) | {"__version__": FLASH_ATTN_VERSION}, folders)
    for name in _SUBPACKAGES:
        add_module(f"flash_attn.{name}", {}, [str(Path(folder, *name.split("."))) for folder in folders])
    for name in _MODULES:
        add_module(f"flash_attn.{name}", exported(importlib.import_module(f"fusedops.flash_attn.{name}")))
    vars(sys.modules["flash_attn.bert_padding"])["__getattr__"] = _from_einops

    add_distribution(_VERSION_2)
    _tell_transformers()


def install_3() -> None:
    version_3 = exported(importlib.import_module("fusedops.flash_attn_interface"))
    add_module("flash_attn_interface", version_3)
    add_module("flash_attn_3", {"__version__": _VERSION_3.release}, _real_folders("flash_attn_3"))
    add_module("flash_attn_3.flash_attn_interface", version_3)
    add_distribution(_VERSION_3)
    # PyTorch's own "FA3" would look for the operators of the real package.
    torch.nn.attention.register_flash_attention_impl("FA3", register_fn=_aten.activate)
    _tell_transformers()
