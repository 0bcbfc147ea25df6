"""What a layer does that keeps only its packed weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._runtime.settings import scoped_names
from ..._runtime.torch_private import without_forward_gradients
from ..._runtime.tracing import is_transformed, needs_operator
from .. import _steps
from .._backends import cusparselt, pytorch
from .._format import meta_shape, values_shape
from .._pattern import rows_are_24
from . import frozen_format, frozen_product, operands
from .operands import oriented, oriented_shape
from .read_only import ReadOnly


@torch.inference_mode(False)  # a later backward pass may save them
def pack(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values and metadata of a matrix whose rows are 2:4."""
    masks = pytorch.encode_masks(matrix != 0)
    values, meta, *_ = _steps.pack(scoped_names(), matrix.detach(), masks, False, True, False, True)
    return values, meta


@torch.inference_mode(False)
def room_for(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Like the results of `pack`, for a load to fill."""
    return matrix.new_empty(values_shape(*matrix.shape)), matrix.new_empty(meta_shape(*matrix.shape), dtype=torch.uint8)


def _is_dense(entries: dict[str, Tensor], key: str) -> bool:
    """Whether a layer's entries of a state dict are a plain layer's weight."""
    return list(entries) == [key] and entries[key].dim() == 2


class FrozenLayer(nn.Module):
    """Comes before a plain linear layer among the bases of a class."""

    bias: Tensor | None

    _shape: tuple[int, int]
    """Outputs and inputs."""
    _values: Tensor
    _meta: Tensor

    def _set_up(self, shape: tuple[int, int], values: Tensor, meta: Tensor) -> None:
        self._shape = shape
        self.register_buffer("_values", values, persistent=False)
        self.register_buffer("_meta", meta, persistent=False)
        self._note_new_values()

    def _tear_down(self) -> None:
        del self._shape, self._values, self._meta

    def _note_new_values(self) -> None:
        if not needs_operator(self._values):
            cusparselt.keep_compressed(self._values)

    def _matrix(self) -> Tensor:
        """Dense, `[out, in]`."""
        if is_transformed():
            with without_forward_gradients():
                return _steps.unpack(scoped_names(), self._values, self._meta, *self._shape)
        return _steps.unpack(scoped_names(), self._values, self._meta, *self._shape)

    def _dense_weight(self) -> Tensor:
        return oriented(self, self._matrix()).contiguous()

    @property
    def weight(self) -> Tensor:
        """The plain layer's weight, unpacked whenever an operator reads it. It cannot be changed."""
        if needs_operator(self._values):
            return self._dense_weight()
        rows, columns = oriented_shape(self, self._shape)
        return ReadOnly(self._dense_weight, self._values, (rows, columns), (columns, 1))

    def forward(self, input: Tensor) -> Tensor:
        values = self._values
        x, bias = operands.checked(input, self.bias, values, self._shape)
        if is_transformed() or x.is_nested:
            return F.linear(x, self._matrix().to(x.dtype), bias)
        linear = frozen_product.linear
        if torch.compiler.is_dynamo_compiling():
            from .._traced import frozen_linear as linear
        return linear(x, values, self._meta, bias, self._shape[0], scoped_names())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._values = self._values.contiguous()  # `channels_last` takes any four dimensions for an image
        self._meta = self._meta.to(torch.uint8)  # `Module.type` converts integers too
        self._note_new_values()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, x in frozen_format.encode(self._matrix()).items():
            destination[prefix + name] = x
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _dense_objection(self, weight: Tensor, key: str) -> str | None:
        if weight.shape != self.weight.shape:
            return f"{key} must have shape {tuple(self.weight.shape)}, got {tuple(weight.shape)}"
        if not weight.is_meta and not rows_are_24(oriented(self, weight) != 0):
            return f"{key} is not 2:4, so a frozen layer cannot hold it; load it before pruning and freezing"
        return None

    def _objection(self, own: dict[str, Tensor], prefix: str, assign: bool) -> str | None:
        """Why this layer cannot load its entries of a state dict."""
        key = prefix + "weight"
        if _is_dense(own, key):
            objection = self._dense_objection(own[key], key)
        else:
            objection = frozen_format.objection(own, prefix, self._shape)
        if not objection and self._values.is_meta and not assign and not own[key].is_meta:
            return f"{key} would be lost in a layer on the meta device; pass assign=True"
        return objection

    def _stored_matrix(self, own: dict[str, Tensor], prefix: str, assign: bool) -> Tensor:
        """Dense, `[out, in]`, on the device where this layer will keep it."""
        key = prefix + "weight"
        device = own[key].device if assign else self._values.device
        if _is_dense(own, key):
            return oriented(self, own[key].detach().to(device))
        return frozen_format.decode(own, prefix, device)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes a frozen layer's entries, or a dense weight that is 2:4."""
        keys = [prefix + name for name in frozen_format.FIELDS]
        own = {key: state_dict.pop(key) for key in keys if key in state_dict}
        assign = local_metadata.get("assign_to_params_buffers", False)
        if not own:
            missing_keys.extend(keys)
        elif objection := self._objection(own, prefix, assign):
            error_msgs.append(objection)
            return
        else:
            self._load(self._stored_matrix(own, prefix, assign), assign)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, matrix: Tensor, assign: bool) -> None:
        if assign:
            self._values, self._meta = pack(matrix)
        else:  # in place, as a CUDA graph expects
            values, meta = pack(matrix.to(self._values.dtype))
            self._values.copy_(values)
            self._meta.copy_(meta)
        self._note_new_values()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_buffers"] = {name: x for name, x in state["_buffers"].items() if name not in ("_values", "_meta")}
        return state | {"stored": frozen_format.encode(self._matrix())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "stored"})
        stored = state["stored"]
        if objection := frozen_format.objection(stored, "", self._shape):
            raise RuntimeError(f"a frozen layer cannot be read: {objection}")
        self._set_up(self._shape, *pack(frozen_format.decode(stored, "", stored["weight"].device)))
