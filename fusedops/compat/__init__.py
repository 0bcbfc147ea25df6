"""Puts fusedops in the place of xFormers, flash-attn or PyTorch's attention, for code that cannot be edited."""

from __future__ import annotations

from . import _flash_attn, _flex, _sdpa, _workers, _xformers_shim
from ._flash_attn import FLASH_ATTN_VERSION
from ._stand_ins import refuse_if_imported
from ._xformers_shim import XFORMERS_VERSION

__all__ = ["FLASH_ATTN_VERSION", "XFORMERS_VERSION", "install"]

_SHIMS = {"xformers": _xformers_shim, "flash_attn": _flash_attn, "sdpa": _sdpa, "flex": _flex}

_installed: list[str] = []


def install(*names: str) -> None:
    """Call it before anything imports those packages or looks for them, as diffusers does when it is imported.

    Args:
        names: Any of "xformers", which is the default; "flash_attn", for versions 2 and 3; "sdpa", for
            `torch.nn.functional.scaled_dot_product_attention`; and "flex", for PyTorch's FlexAttention. Calls add up.
    """
    for name in names:
        if not isinstance(name, str) or name not in _SHIMS:
            raise ValueError(f"names: there is no shim {name!r}; the known ones are {', '.join(_SHIMS)}")
    new = [name for name in dict.fromkeys(names or ["xformers"]) if name not in _installed]
    for name in new:
        refuse_if_imported(_SHIMS[name].PACKAGES)
    for name in new:
        _SHIMS[name].install()
        _installed.append(name)
    if new:
        _workers.call_on_arrival(install, tuple(_installed))
