"""Makes `import xformers` resolve to fusedops. The modules that exist only for this are in `_xformers/`."""

from __future__ import annotations

import functools
import importlib
import sys
from pathlib import Path

import torch

import fusedops

from .._attention.routes import inquiries
from ._stand_ins import Distribution, add_distribution, add_module, exported

XFORMERS_VERSION = "0.0.35"
"""The release whose interface fusedops has."""

PACKAGES = ("xformers",)

_FOLDER = Path(__file__).parent / "_xformers"
_OPS_MODULES = {
    "fmha": "fusedops.fmha",
    "fmha.merge_training": "fusedops.fmha.merge_training",
    "indexing": "fusedops.indexing",
    "sp24": "fusedops.sp24",
    "rmsnorm": "fusedops.layers.rmsnorm",
    "swiglu_op": "fusedops.layers.swiglu_op",
    "rope_padded": "fusedops.layers._rope",
    "tree_attention": "fusedops.tree_attention",
    "unbind": "fusedops.layers._stacking",
}
_OPERATORS = {
    "xformers.efficient_attention_forward_cutlass": "_attention_forward",
    "xformers.efficient_attention_backward_cutlass": "_attention_backward",
    "xformers_flash.flash_fwd": "_attention_forward",
    "xformers_flash.flash_bwd": "_attention_backward",
    "xformers_flash3.flash_fwd": "_attention_forward",
    "xformers_flash3.flash_bwd": "_attention_backward",
}
"""Checkpointing policies list these to keep attention's results, so each is the very operator that they will see."""
_CHECKPOINTING = ("checkpoint", "get_optimal_checkpoint_policy", "list_operators", "selective_checkpoint_wrapper")


@functools.cache
def get_python_lib() -> torch.library.Library:
    """Returns the library for users' own operators, under `torch.ops.xformers_python`."""
    return torch.library.Library("xformers_python", "FRAGMENT")


def _is_triton_available() -> bool:
    return torch.cuda.is_available() and inquiries.is_available("triton", torch.device("cuda", 0))


def _add_ops() -> None:
    add_module("xformers.ops", exported(fusedops), [str(_FOLDER / "ops")])
    for short, real in _OPS_MODULES.items():
        vars(sys.modules["xformers.ops"]).setdefault(short.partition(".")[0], importlib.import_module(real))
        for name, module in list(sys.modules.items()):
            if name == real or name.startswith(f"{real}."):
                sys.modules[f"xformers.ops.{short}{name.removeprefix(real)}"] = module
    importlib.import_module("xformers.ops.common")
    for name, ours in _OPERATORS.items():
        namespace, operator = name.split(".")
        setattr(getattr(torch.ops, namespace), operator, getattr(torch.ops.fusedops, ours))


def install() -> None:
    facts = {"__version__": XFORMERS_VERSION, "_has_cpp_library": True, "_is_opensource": True}
    functions = {"get_python_lib": get_python_lib, "_is_triton_available": _is_triton_available}
    add_module("xformers", facts | functions, [str(_FOLDER)])
    add_module("xformers.version", {"__version__": XFORMERS_VERSION})
    add_module("xformers._cpp_lib", {"_register_extensions": lambda: None})
    _add_ops()
    checkpointing = importlib.import_module("xformers.checkpoint")
    vars(sys.modules["xformers"]).update({name: getattr(checkpointing, name) for name in _CHECKPOINTING})
    add_distribution(Distribution("xformers", XFORMERS_VERSION))
