"""The `weight` of a frozen layer. Models read its dtype on every call, and a few compute with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import torch_private
from ..._runtime.torch_private import pytree

_REFUSAL = "a frozen layer's weight cannot be changed; call fusedops.sparse24.bake(model) first"


class ReadOnly(Tensor):
    """A tensor that is computed when an operator reads it. Writing to it, or to a view of it, raises."""

    _compute: Callable[[], Tensor]
    _is_hf_initialized = True
    """So transformers does not try to fill it with random numbers."""

    __torch_function__ = torch_private.no_torch_function

    @staticmethod
    def __new__(
        cls: type[ReadOnly], compute: Callable[[], Tensor], like: Tensor, shape: Sequence[int], strides: Sequence[int]
    ) -> ReadOnly:
        self = torch_private.make_wrapper_subclass(cls, shape, strides, dtype=like.dtype, device=like.device)
        self._compute = compute
        return self

    def __init__(self, *arguments: Any) -> None:
        super().__init__()

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(_REFUSAL)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._compute())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._compute().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        written = pytree.tree_leaves(kwargs.get("out", args[0])) if torch_private.writes_to_arguments(func) else []
        if any(isinstance(x, cls) for x in written):
            raise RuntimeError(_REFUSAL)
        plain_args, plain_kwargs = pytree.tree_map_only(cls, lambda x: x._compute(), (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if not func.is_view or not isinstance(args[0], cls):
            return result
        with torch.inference_mode(args[0].is_inference()):  # a view must be of its base's kind
            return pytree.tree_map_only(torch.Tensor, lambda x: cls(lambda: x, x, x.shape, x.stride()), result)
