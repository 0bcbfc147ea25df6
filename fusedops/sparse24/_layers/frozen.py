"""What a layer does that keeps only its packed weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._runtime.settings import scoped_names
from ..._runtime.torch_private import without_forward_gradients
from ..._runtime.tracing import is_transformed, needs_operator
from .. import _codes, _steps
from .._backends import cusparselt, pytorch
from .._format import FP8, codes_shape, meta_shape, values_shape
from .._pattern import rows_are_24
from . import frozen_format, frozen_product, operands
from .operands import oriented, oriented_shape
from .read_only import ReadOnly


class Weight(NamedTuple):
    values: Tensor
    meta: Tensor
    largest: Tensor | None = None
    """If the values are FP8 codes: the largest magnitude of each row, in the layer's dtype."""


@torch.inference_mode(False)  # a later backward pass may save them
def pack(matrix: Tensor, largest: Tensor | None = None) -> Weight:
    """The rows of `matrix` are 2:4. With `largest`, it holds the values of FP8 codes."""
    if largest is not None:
        codes, meta = _codes.pack(matrix.detach())
        return Weight(codes.to(FP8).view(torch.uint8), meta, largest.detach().to(matrix.device, copy=True))
    masks = pytorch.encode_masks(matrix != 0)
    values, meta, *_ = _steps.pack(scoped_names(), matrix.detach(), masks, False, True, False, True)
    return Weight(values, meta)


def pack_as_fp8(matrix: Tensor) -> Weight:
    return pack(*_codes.quantize(matrix.detach()))


@torch.inference_mode(False)
def room_for(matrix: Tensor, fp8: bool) -> Weight:
    """Allocates a weight like the result of `pack`, for a load to fill."""
    meta = matrix.new_empty(meta_shape(*matrix.shape), dtype=torch.uint8)
    if fp8:
        return Weight(meta.new_empty(codes_shape(*matrix.shape)), meta, matrix.new_empty(len(matrix)))
    return Weight(matrix.new_empty(values_shape(*matrix.shape)), meta)


_BUFFERS = ("_values", "_meta", "_largest", "_scales")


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
    _largest: Tensor | None
    _scales: Tensor | None
    """Made from `_largest`, and float32 whatever the layer's dtype."""

    def _set_up(self, shape: tuple[int, int], weight: Weight) -> None:
        self._shape = shape
        for name, x in zip(_BUFFERS, (*weight, None), strict=True):
            self.register_buffer(name, x, persistent=False)
        self._note_new_values()

    def _tear_down(self) -> None:
        for name in ("_shape", *_BUFFERS):
            delattr(self, name)

    @torch.inference_mode(False)
    def _note_new_values(self) -> None:
        if self._largest is None:
            if not needs_operator(self._values):
                cusparselt.keep_compressed(self._values)
            return
        scales, old = _codes.scales_for(self._largest), self._scales
        in_place = old is not None and (old.dtype, old.device) == (scales.dtype, scales.device)  # as a graph expects
        self._scales = old.copy_(scales) if old is not None and in_place else scales

    @property
    def _is_fp8(self) -> bool:
        return self._largest is not None

    @property
    def _like(self) -> Tensor:
        """A tensor with the layer's dtype and device."""
        return self._values if self._largest is None else self._largest

    def _matrix(self) -> Tensor:
        """Dense, `[out, in]`."""
        arguments = (self._values, self._meta, self._scales, self._shape, self._like.dtype, scoped_names())
        if is_transformed():
            with without_forward_gradients():
                return frozen_product.matrix(*arguments)
        return frozen_product.matrix(*arguments)

    def _stored(self) -> dict[str, Tensor]:
        if self._largest is None:
            return frozen_format.encode(self._matrix(), None)
        codes = _codes.unpack(self._values, self._meta, self._shape[1], torch.bfloat16)
        return frozen_format.encode(codes, self._largest)

    def _dense_weight(self) -> Tensor:
        return oriented(self, self._matrix()).contiguous()

    @property
    def weight(self) -> Tensor:
        """The plain layer's weight, unpacked whenever an operator reads it. It cannot be changed."""
        if needs_operator(self._values):
            return self._dense_weight()
        rows, columns = oriented_shape(self, self._shape)
        return ReadOnly(self._dense_weight, self._like, (rows, columns), (columns, 1))

    def forward(self, input: Tensor) -> Tensor:
        values, scales = self._values, self._scales
        x, bias = operands.checked(input, self.bias, values if scales is None else self._like, self._shape)
        if is_transformed() or x.is_nested:
            return F.linear(x, self._matrix().to(x.dtype), bias)
        linear = frozen_product.linear
        if torch.compiler.is_dynamo_compiling():
            from .._traced import frozen_linear as linear
        return linear(x, values, self._meta, scales, bias, self._shape[0], scoped_names())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._values = self._values.contiguous()  # `channels_last` takes any four dimensions for an image
        self._meta = self._meta.to(torch.uint8)  # `Module.type` converts integers too
        if self._is_fp8:
            self._values = self._values.to(torch.uint8)
        self._note_new_values()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, x in self._stored().items():
            destination[prefix + name] = x
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _dense_objection(self, weight: Tensor, key: str) -> str | None:
        if weight.shape != self.weight.shape:
            return f"{key} must have shape {tuple(self.weight.shape)}, got {tuple(weight.shape)}"
        if not weight.is_meta and not rows_are_24(oriented(self, weight) != 0):
            return f"{key} is not 2:4, so a frozen layer cannot hold it; load it before pruning and freezing"
        return None

    def _kind_objection(self, state: Mapping[str, Tensor], prefix: str) -> str | None:
        if frozen_format.is_fp8(state, prefix) == self._is_fp8:
            return None
        stored, own = ("not FP8", "is") if self._is_fp8 else ("FP8", "is not")
        return f"{prefix}weight is {stored}, but the frozen layer {own}; use load_frozen on a new model"

    def _objection(self, own: dict[str, Tensor], prefix: str, assign: bool) -> str | None:
        """Why this layer cannot load its entries of a state dict."""
        key = prefix + "weight"
        if _is_dense(own, key):
            objection = self._dense_objection(own[key], key)
        else:
            objection = frozen_format.objection(own, prefix, self._shape) or self._kind_objection(own, prefix)
        if not objection and self._values.is_meta and not assign and not own[key].is_meta:
            return f"{key} would be lost in a layer on the meta device; pass assign=True"
        return objection

    def _stored_weight(self, own: dict[str, Tensor], prefix: str, assign: bool) -> Weight:
        """Returns the weight on the device and in the dtype in which this layer will keep it."""
        key = prefix + "weight"
        device = own[key].device if assign else self._values.device
        dtype = None if assign else self._like.dtype
        if _is_dense(own, key):
            matrix = oriented(self, own[key].detach().to(device, dtype))
            return pack_as_fp8(matrix) if self._is_fp8 else pack(matrix)
        matrix = frozen_format.decode(own, prefix, device)
        return pack(matrix, own[prefix + "largest"]) if self._is_fp8 else pack(matrix.to(dtype=dtype))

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
            missing_keys.extend(prefix + name for name in frozen_format.fields(self._is_fp8))
        elif objection := self._objection(own, prefix, assign):
            error_msgs.append(objection)
            return
        else:
            self._load(self._stored_weight(own, prefix, assign), assign)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, weight: Weight, assign: bool) -> None:
        if assign:
            self._values, self._meta, self._largest = weight
        else:  # in place, as a CUDA graph expects
            for own, new in zip((self._values, self._meta, self._largest), weight, strict=True):
                if own is not None and new is not None:
                    own.copy_(new)
        self._note_new_values()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_buffers"] = {name: x for name, x in state["_buffers"].items() if name not in _BUFFERS}
        stored = self._stored()
        if self._is_fp8:  # `pickle` cannot read FP8 tensors back
            stored["weight"] = stored["weight"].view(torch.uint8)
        return state | {"stored": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "stored"})
        stored = state["stored"]
        if "largest" in stored:
            stored = stored | {"weight": stored["weight"].view(FP8)}
        if objection := frozen_format.objection(stored, "", self._shape):
            raise RuntimeError(f"a frozen layer cannot be read: {objection}")
        self._set_up(
            self._shape, pack(frozen_format.decode(stored, "", stored["weight"].device), stored.get("largest"))
        )
