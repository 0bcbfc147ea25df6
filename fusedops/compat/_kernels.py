"""Makes `kernels.get_kernel` give our interfaces for the hub's FlashAttention repositories, with no download."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import flash_attn_interface as version_3
from ..flash_attn import flash_attn_interface as version_2
from ._stand_ins import add_module, exported

_REPOSITORIES = {
    "kernels-community/flash-attn": version_2,
    "kernels-community/flash-attn2": version_2,
    "kernels-community/flash-attn3": version_3,
    "kernels-community/vllm-flash-attn3": version_3,
    "varunneal/flash-attention-3": version_3,
}


def _kernel(repo_id: str) -> ModuleType:
    """A repository has the functions at its top, and again in `flash_attn_interface`."""
    interface = _REPOSITORIES[repo_id]
    module = ModuleType(repo_id, "Served by fusedops.")
    vars(module).update(exported(interface), flash_attn_interface=interface)
    return module


def _answering(answer: Callable[[str], Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(repo_id: str, *arguments: Any, **options: Any) -> Any:
        return answer(repo_id) if repo_id in _REPOSITORIES else original(repo_id, *arguments, **options)

    return wrapper


def _get_without_package(repo_id: str, *arguments: Any, **options: Any) -> ModuleType:
    raise ModuleNotFoundError(f"repo_id: fusedops does not serve {repo_id!r}, and the kernels package is not installed")


def install() -> None:
    if importlib.util.find_spec("kernels") is None:
        add_module("kernels", {"get_kernel": _get_without_package, "has_kernel": lambda *_, **__: False})
    kernels: Any = importlib.import_module("kernels")
    kernels.get_kernel = _answering(_kernel, kernels.get_kernel)
    kernels.has_kernel = _answering(lambda _: True, kernels.has_kernel)
    # transformers imports the function by name.
    hub: Any = sys.modules.get("transformers.integrations.hub_kernels")
    if hasattr(hub, "get_kernel_hub"):
        hub.get_kernel_hub = kernels.get_kernel
