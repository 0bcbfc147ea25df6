"""What a layer does that trains a dense weight and multiplies by its 2:4 form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._runtime.settings import scoped_names
from ..._runtime.tracing import is_transformed
from .. import _dense, _validate
from .._api import GRADIENT_DENSE, GRADIENT_STE
from .._backends import pytorch
from .._format import ALGORITHMS
from .._pattern import rows_are_24
from .._tensor import Sparse24Tensor
from . import operands, training_product
from .held import Held
from .operands import oriented, oriented_shape
from .sharded import gather, has_values

BY_MAGNITUDE = "largest_abs_values_greedy"
BY_MAGNITUDE_IN_ROWS = "largest_abs_notranspose"


def check_options(algo: str, gradient: str) -> None:
    _validate.algorithm("algo", algo)
    _validate.one_of("gradient", gradient, (GRADIENT_DENSE, GRADIENT_STE), ValueError)


def do_nothing(layer: nn.Module, inputs: Any) -> None:
    """`nn.TransformerEncoderLayer` reads the weights of its layers instead of calling them, unless one has a hook."""


class PrunedLayer(nn.Module):
    """Comes before a plain linear layer among the bases of a class."""

    weight: Tensor
    bias: Tensor | None
    algo: str
    gradient: str

    _held: Held | None = None
    _fixed: Tensor | None
    """The fixed mask of the `[out, in]` matrix, as the kernels read it."""
    _fixed_both_ways = False

    def _set_up(self, algo: str, gradient: str) -> None:
        self.algo = algo
        self.gradient = gradient
        self._hook = self.register_forward_pre_hook(do_nothing)
        self.register_buffer("_fixed", None, persistent=False)

    def _tear_down(self) -> None:
        self._hook.remove()
        del self.algo, self.gradient, self._hook, self._fixed
        vars(self).pop("_held", None)
        vars(self).pop("_fixed_both_ways", None)

    @property
    def fixed_mask(self) -> Tensor | None:
        """A copy of the fixed mask, as booleans of the weight's shape. None if every call chooses its own."""
        if self._fixed is None:
            return None
        rows, columns = oriented_shape(self, self.weight.shape)
        return oriented(self, pytorch.decode_masks(self._fixed, False, rows, columns)).contiguous()

    @torch.inference_mode(False)  # a later backward pass saves the mask
    def _fix(self, mask: Tensor) -> None:
        keep = oriented(self, mask)
        self._fixed = pytorch.encode_masks(keep)
        self._fixed_both_ways = not keep.is_meta and rows_are_24(keep.t())

    def _kept(self, weight: Tensor) -> Tensor:
        """The mask that a call would use. `weight` is this layer's, whole and detached."""
        if (mask := self.fixed_mask) is not None:
            return mask
        return oriented(self, _dense.kept(oriented(self, weight), self.algo, scoped_names()))

    def _spare_sparse_rows(self) -> None:
        """If the weight's rows are already 2:4 and `algo` would prune more, changes to one that does not."""
        if not has_values(self.weight) or self._fixed is not None:
            return
        weight = gather(self.weight)
        present = weight != 0
        if rows_are_24(oriented(self, present)) and (present & ~self._kept(weight)).any():
            self.algo = BY_MAGNITUDE_IN_ROWS

    def _prune_to_hold(self) -> Sparse24Tensor:
        matrix = oriented(self, self.weight.detach())
        _validate.matrix("weight", matrix)
        pruned = training_product.pack(matrix, self.algo, self._fixed, self._fixed_both_ways, scoped_names())
        if dtype := operands.autocast_dtype(matrix):
            pruned = pruned.map(lambda values: values.to(dtype))
        return Sparse24Tensor._of(pruned)

    def _held_weight(self) -> Sparse24Tensor | None:
        if self._held is None:
            return None
        if not torch.compiler.is_dynamo_compiling():
            self._held.check(self.weight)
            if self._held.pruned is None:
                self._held.pruned = self._prune_to_hold()
        return self._held.pruned

    @property
    def _is_transposable(self) -> bool:
        """Whether the columns of its pruned weight are 2:4 too."""
        return ALGORITHMS[self.algo].both_ways if self._fixed is None else self._fixed_both_ways

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        _validate.matrix("weight", weight)
        matrix = oriented(self, weight)
        x, bias = operands.checked(input, self.bias, weight, matrix.shape)
        if is_transformed() or x.is_nested:
            pruned = _dense.masked(weight, self._kept(weight.detach()), _dense.factors_for(self.gradient))
            return F.linear(x, oriented(self, pruned).to(x.dtype), bias)

        linear = training_product.linear
        if torch.compiler.is_dynamo_compiling():
            from .._traced import linear
        held = self._held_weight()
        masked = self.gradient == GRADIENT_DENSE
        return linear(x, matrix, bias, held, self.algo, self._fixed, self._fixed_both_ways, masked, scoped_names())

    def _options(self) -> str:
        choice = f"algo={self.algo!r}" if self._fixed is None else "mask=fixed"
        return f"{choice}, gradient={self.gradient!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self._fixed is not None:
            self._fixed = self._fixed.to(torch.uint8)  # `Module.type` converts integers too
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._fixed is not None:
            destination[prefix + "fixed_mask"] = self.fixed_mask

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
        key = prefix + "fixed_mask"
        mask = state_dict.pop(key, None)
        if mask is not None and (mask.dtype != torch.bool or mask.shape != self.weight.shape):
            error_msgs.append(f"{key} must be booleans of shape {tuple(self.weight.shape)}")
            return
        if mask is not None and not mask.is_meta and not rows_are_24(oriented(self, mask)):
            error_msgs.append(f"{key} keeps more than two of four neighbouring inputs")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if mask is not None:
            self._fix(mask.to(self.weight.device))
        elif self._fixed is not None:
            missing_keys.append(key)
        elif prefix + "weight" in state_dict:
            self._spare_sparse_rows()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has nothing in the kernels' layout, and is in no block that would release a held weight."""
        state = super().__getstate__()
        state.pop("_held", None)
        state["_forward_pre_hooks"] = state["_forward_pre_hooks"].copy()
        state["_forward_pre_hooks"].pop(state.pop("_hook").id, None)
        state["_buffers"] = {name: x for name, x in state["_buffers"].items() if name != "_fixed"}
        return state | {"fixed_mask": self.fixed_mask}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "fixed_mask"})
        self._set_up(self.algo, self.gradient)
        if state.get("fixed_mask") is not None:
            self._fix(state["fixed_mask"])
