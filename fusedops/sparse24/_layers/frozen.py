"""What a layer does that keeps only its packed weight. `frozen_format.py` describes its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._runtime.settings import scoped_names
from ..._runtime.torch_private import without_forward_gradients
from ..._runtime.tracing import is_transformed, needs_operator
from .._format import FP8, SQUARE
from .._pattern import rows_are_24
from . import frozen_format, frozen_product, operands, sharded
from .frozen_format import Entries
from .operands import oriented, oriented_shape
from .read_only import ReadOnly
from .sharded import Share, is_sharded, local


class FrozenLayer(nn.Module):
    """Comes before a plain linear layer among the bases of a class."""

    bias: Tensor | None
    packed: Tensor
    packed_meta: Tensor
    scale_bits: Tensor
    dtype_marker: Tensor

    _shape: tuple[int, int]
    """Outputs and inputs."""
    _is_fp8: bool

    @torch.inference_mode(False)
    def _set_up(self, shape: tuple[int, int], entries: Entries) -> None:
        """The one floating-point entry is a parameter that never trains, so tools shard and offload it as a weight."""
        self._shape, self._is_fp8 = shape, frozen_format.is_fp8(entries, "")
        for name in frozen_format.OWN_FIELDS:
            if name in entries and entries[name].is_floating_point():
                self.register_parameter(name, nn.Parameter(entries[name], requires_grad=False))
            elif name in entries:
                self.register_buffer(name, entries[name])

    def _tear_down(self) -> None:
        for name in ("_shape", "_is_fp8", *frozen_format.OWN_FIELDS):
            if hasattr(self, name):
                delattr(self, name)

    @property
    def _like(self) -> Tensor:
        """A tensor with the layer's dtype and device."""
        return self.dtype_marker if self._is_fp8 else self.packed

    def _scales(self) -> Tensor | None:
        return local(self.scale_bits).view(torch.float32) if self._is_fp8 else None

    def _matrix(self) -> Tensor:
        """Dense, `[out, in]`."""
        tensors = (sharded.gather(self.packed), local(self.packed_meta), self._scales())
        if is_transformed():
            with without_forward_gradients():
                return frozen_product.matrix(*tensors, self._shape, self._like.dtype, scoped_names())
        return frozen_product.matrix(*tensors, self._shape, self._like.dtype, scoped_names())

    def _dense_weight(self) -> Tensor:
        return oriented(self, self._matrix()).contiguous()

    @property
    def weight(self) -> Tensor:
        """The plain layer's weight, unpacked whenever an operator reads it. It cannot be changed."""
        if needs_operator(local(self.packed)):
            return self._dense_weight()
        rows, columns = oriented_shape(self, self._shape)
        return ReadOnly(self._dense_weight, self._like, (rows, columns), (columns, 1))

    def register_parameter(self, name: str, param: Any) -> None:
        """Tensor parallelism comes this way: by rows with `weight`, and by columns with each parameter."""
        if name == "weight" and not is_sharded(param):
            raise RuntimeError("a frozen layer's weight cannot be replaced; call fusedops.sparse24.bake(model) first")
        if name in ("weight", "dtype_marker") and is_sharded(param) and not is_sharded(self.packed):
            shard = sharded.spread_like(self.packed.detach(), param)
            self.packed = shard if self._is_fp8 else nn.Parameter(shard, requires_grad=False)
        if name != "weight":
            super().register_parameter(name, param)

    def _product(
        self, x: Tensor, bias: Any, like: Any, weight: frozen_product.Weight, shape: tuple[int, int]
    ) -> Tensor:
        x, bias = operands.checked(x, bias, like, shape)
        if is_transformed() or x.is_nested:
            return F.linear(x, self._matrix().to(x.dtype), bias)
        linear = frozen_product.linear
        if torch.compiler.is_dynamo_compiling():
            from .._traced import frozen_linear as linear
        return linear(x, *weight, bias, shape[0], scoped_names())

    def _sharded_product(self, x: Tensor) -> Tensor:
        packed, meta, scales, like = self.packed, local(self.packed_meta), self._scales(), self._like
        if not is_sharded(x):
            return self._product(x, self.bias, like, (sharded.gather(packed), meta, scales), self._shape)
        share = Share.of(packed, self._shape, SQUARE)
        own_scales = share.of_buffer(scales) if scales is not None and share.dim == 0 else scales
        weight = (share.of_weight(packed), share.of_buffer(meta), own_scales)
        return share.product(x, self.bias, lambda own, bias: self._product(own, bias, like, weight, share.shape))

    def forward(self, input: Tensor) -> Tensor:
        # A module's attributes take a microsecond each, which shows in decoding.
        parameters: dict[str, Any] = self._parameters
        buffers: dict[str, Any] = self._buffers
        if self._is_fp8:
            packed, like, scales = buffers["packed"], parameters["dtype_marker"], self._scales()
        else:
            packed, like, scales = parameters["packed"], parameters["packed"], None
        if type(packed) is not nn.Parameter and is_sharded(packed):
            return self._sharded_product(input)
        return self._product(input, self.bias, like, (packed, buffers["packed_meta"], scales), self._shape)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`Module.type` would convert integers too, and `channels_last` takes any four dimensions for an image."""

        def apply(x: Tensor) -> Tensor:
            result = fn(x)
            return (
                x.to(result.device) if result.dtype != x.dtype and not x.is_floating_point() else result
            ).contiguous()

        return super()._apply(apply, recurse)

    def _dense_objection(self, weight: Tensor, key: str) -> str | None:
        if weight.shape != (shape := oriented_shape(self, self._shape)):
            return f"{key} must have shape {shape}, got {tuple(weight.shape)}"
        if not weight.is_meta and not rows_are_24(oriented(self, weight) != 0):
            return f"{key} is not 2:4, so a frozen layer cannot hold it; load it before pruning and freezing"
        return None

    def _kind_objection(self, state: Mapping[str, Tensor], prefix: str) -> str | None:
        if frozen_format.is_fp8(state, prefix) == self._is_fp8:
            return None
        stored, own = ("not FP8", "is") if self._is_fp8 else ("FP8", "is not")
        return f"{prefix}weight is {stored}, but the frozen layer {own}; use load_frozen on a new model"

    def _entries_from(self, given: Entries, prefix: str, assign: bool) -> Entries | str:
        """Returns the layer's own entries from any that it takes, or else the objection."""
        key = prefix + "weight"
        if self.packed.is_meta and not assign and not any(x.is_meta for x in given.values()):
            return f"{key} would be lost in a layer on the meta device; pass assign=True"
        if list(given) != [key] or given[key].dim() != 2:
            objection = frozen_format.objection(given, prefix, self._shape) or self._kind_objection(given, prefix)
            return objection or frozen_format.migrated(given, prefix)
        if objection := self._dense_objection(given[key], key):
            return objection
        matrix = oriented(self, given[key] if assign else given[key].to(self._like.device, self._like.dtype))
        return frozen_format.encode_as_fp8(matrix) if self._is_fp8 else frozen_format.encode(matrix)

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
        """Takes a frozen layer's entries of any version, or a dense weight that is 2:4."""
        keys = [prefix + name for name in frozen_format.FIELDS]
        if given := {key: state_dict.pop(key) for key in keys if key in state_dict}:
            entries = self._entries_from(given, prefix, local_metadata.get("assign_to_params_buffers", False))
            if isinstance(entries, str):
                error_msgs.append(entries)
                return
            state_dict.update({prefix + name: x for name, x in entries.items()})
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle has the entries of version 1 or 2 under "stored", with FP8 as bytes."""
        stored = state.pop("stored", None)
        super().__setstate__(state)
        if stored is None:
            return
        if "largest" in stored:
            stored = stored | {"weight": stored["weight"].view(FP8)}
        if objection := frozen_format.objection(stored, "", self._shape):
            raise RuntimeError(f"a frozen layer cannot be read: {objection}")
        self._set_up(self._shape, frozen_format.migrated(stored, ""))
