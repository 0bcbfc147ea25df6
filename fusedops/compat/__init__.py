"""Puts fusedops in the place of other attention libraries, for code that cannot be edited."""

from __future__ import annotations

from . import _aten, _flash_attn, _flex, _kernels, _sage, _workers, _xformers_shim
from ._flash_attn import FLASH_ATTN_VERSION
from ._stand_ins import refuse_if_imported
from ._xformers_shim import XFORMERS_VERSION

__all__ = ["FLASH_ATTN_VERSION", "XFORMERS_VERSION", "install"]

_SHIMS = {
    "xformers": (_xformers_shim.PACKAGES, _xformers_shim.install),
    "flash_attn_2": (_flash_attn.PACKAGES_2, _flash_attn.install_2),
    "flash_attn_3": (_flash_attn.PACKAGES_3, _flash_attn.install_3),
    "kernels": ((), _kernels.install),
    "sageattention": (_sage.PACKAGES, _sage.install),
    "sdpa": ((), _aten.install),
    "flex": ((), _flex.install),
}
"""Each name has the packages that it replaces, and the function that installs it."""
_GROUPS = {"flash_attn": ("flash_attn_2", "flash_attn_3")}
_installed: list[str] = []


def install(*names: str) -> None:
    """Call it before anything imports those packages or looks for them, as diffusers does when it is imported.

    Args:
        names: Any of "xformers", which is the default; "flash_attn_2", "flash_attn_3", or "flash_attn" for both;
            "kernels", for those two from the Hugging Face hub; "sageattention"; "sdpa", for PyTorch's
            `scaled_dot_product_attention` and `varlen_attn`; and "flex", for its FlexAttention. Calls add up.
    """
    for name in names:
        if not isinstance(name, str) or name not in _SHIMS | _GROUPS:
            raise ValueError(f"names: there is no shim {name!r}; the known ones are {', '.join(_SHIMS | _GROUPS)}")
    wanted = [each for name in names or ["xformers"] for each in _GROUPS.get(name, (name,))]
    new = [name for name in dict.fromkeys(wanted) if name not in _installed]
    for name in new:
        packages, _ = _SHIMS[name]
        refuse_if_imported(packages)
    for name in new:
        _, install_shim = _SHIMS[name]
        install_shim()
        _installed.append(name)
    if new:
        _workers.call_on_arrival(install, tuple(_installed))
