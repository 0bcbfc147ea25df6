"""What a layer does that trains a dense weight and multiplies by its 2:4 form.

Beside `weight` and `bias`, its state dict has two buffers. Every release reads them, and the older `fixed_mask`,
which was booleans of the weight's shape.

- "pruning_rule": int64 `[1]`: see `rule.py`.
- "mask_bits": the fixed mask of the `[out, in]` matrix as `_format.py` lays masks out, or zeros while the mask moves.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._runtime.settings import scoped_names
from ..._runtime.tracing import is_transformed
from .. import _dense, _peft, _validate
from .._api import GRADIENT_DENSE, GRADIENT_STE
from .._backends import pytorch
from .._format import ALGORITHMS, SQUARE, masks_shape
from .._pattern import rows_are_24
from .._tensor import Sparse24Tensor
from . import operands, pruned_product, rule, sharded
from .operands import oriented, oriented_shape, version_of
from .rule import FIXED, FIXED_BOTH_WAYS, FIXED_IN_ROWS, Ruled
from .sharded import Share, gather, has_values, is_sharded
from .switching import switch_class

BY_MAGNITUDE = "largest_abs_values_greedy"
BY_MAGNITUDE_IN_ROWS = "largest_abs_notranspose"
OWN_KEYS = (rule.KEY, "mask_bits")


def check_options(algo: str, gradient: str) -> None:
    _validate.algorithm("algo", algo)
    _validate.one_of("gradient", gradient, (GRADIENT_DENSE, GRADIENT_STE), ValueError)


def do_nothing(layer: nn.Module, inputs: Any) -> None:
    """`nn.TransformerEncoderLayer` reads the weights of its layers instead of calling them, unless one has a hook."""


class Held:
    """A pruned weight that is kept for several calls."""

    pruned: Sparse24Tensor | None = None
    """A sharded weight is pruned in its first call, while it is gathered."""
    is_stale = False
    """An optimiser or a load has changed the weight. Compiled code sees this, and no version."""

    def __init__(self, weight: Tensor) -> None:
        self.source = weight
        self._version = version_of(weight)
        self._address = None if is_sharded(weight) else weight.data_ptr()

    def _has_changed(self, weight: Tensor) -> bool:
        if self._address is None:
            return version_of(self.source) != self._version
        return weight.data_ptr() != self._address or version_of(weight) != self._version

    def check(self, weight: Tensor) -> None:
        """`weight` is what the layer has now, which for a sharded source is a gathered copy."""
        if self.is_stale or (not torch.compiler.is_dynamo_compiling() and self._has_changed(weight)):
            raise RuntimeError("the weight changed inside reuse_pruned_weights(); update it outside the block")


class PrunedLayer(Ruled):
    """Comes before a plain linear layer among the bases of a class."""

    weight: Tensor
    bias: Tensor | None
    mask_bits: Tensor
    gradient: str

    _held: Held | None = None
    _may_share_weight = False
    """Another module may see the weight, so no zeros are written to it."""

    @torch.inference_mode(False)  # a later backward pass saves the mask
    def _set_up(self, algo: str, gradient: str) -> None:
        device, shape = self.weight.device, masks_shape(*oriented_shape(self, self.weight.shape))
        self.gradient = gradient
        self._may_share_weight = False
        self._hook = self.register_forward_pre_hook(do_nothing)
        _peft.guard_later_wrappers()
        self._set_rule(algo, device)
        self.register_buffer("mask_bits", torch.zeros(shape, dtype=torch.uint8, device=device))

    def _tear_down(self) -> None:
        self._hook.remove()
        del self.gradient, self._hook, self.pruning_rule, self.mask_bits
        for name in ("_held", "_may_share_weight", "_known_rule", "_read_from"):
            vars(self).pop(name, None)

    @torch.no_grad()
    def _turn_plain(self, needs_own_weight: bool) -> None:
        """Writes the zeros into the weight, and leaves the plain layer."""
        whole = gather(self.weight)
        weight = sharded.spread_like(whole.where(self._kept(whole), 0), self.weight)
        if needs_own_weight:
            self.weight = nn.Parameter(weight, self.weight.requires_grad)
        else:
            self.weight.copy_(weight)
        switch_class(self, type(self).__bases__[-1])

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Tying a weight comes this way."""
        if name == "weight" and not is_sharded(param):
            self._may_share_weight = True
        super().register_parameter(name, param)

    @property
    def algo(self) -> str | None:
        """It is None once the mask is fixed."""
        return None if (own := self._rule) in FIXED else own

    @algo.setter
    def algo(self, algo: str) -> None:
        _validate.algorithm("algo", algo)
        self._set_rule(algo, self.pruning_rule.device)

    @property
    def _fixed(self) -> Tensor | None:
        """The fixed mask, as the kernels read it."""
        return operands.as_constant(sharded.local(self.mask_bits)) if self._rule in FIXED else None

    @property
    def fixed_mask(self) -> Tensor | None:
        """A copy of the fixed mask, as booleans of the weight's shape. None if every call chooses its own."""
        if (bits := self._fixed) is None:
            return None
        rows, columns = oriented_shape(self, self.weight.shape)
        return oriented(self, pytorch.decode_masks(bits, False, rows, columns)).contiguous()

    @torch.inference_mode(False)
    def _fix(self, mask: Tensor) -> None:
        keep = oriented(self, mask)
        both_ways = not keep.is_meta and rows_are_24(keep.t())
        self.mask_bits = sharded.spread_like(pytorch.encode_masks(keep), self.mask_bits)
        self._set_rule(FIXED_BOTH_WAYS if both_ways else FIXED_IN_ROWS, mask.device)
        self._write_zeros()

    def _write_zeros(self) -> None:
        """Under a fixed mask, the weight itself is what the layer multiplies by. That changes none of its results."""
        weight = self.weight
        if self._may_share_weight or not has_values(weight) or torch.compiler.is_compiling():
            return
        if not self.mask_bits.is_meta and (mask := self.fixed_mask) is not None:
            with torch.inference_mode(weight.is_inference()):
                pruned = sharded.local(sharded.spread_like(~mask, weight))
                sharded.local(weight.data).masked_fill_(pruned.to(weight.device), 0)

    def _kept(self, weight: Tensor) -> Tensor:
        """The mask that a call would use. `weight` is this layer's, whole and detached."""
        if (mask := self.fixed_mask) is not None:
            return mask
        return oriented(self, _dense.kept(oriented(self, weight), self._rule, scoped_names()))

    def _spare_sparse_rows(self) -> None:
        """If the weight's rows are already 2:4 and the layer would prune more, it changes so that it does not."""
        if not has_values(self.weight):
            return
        weight = gather(self.weight)
        present = weight != 0
        if not rows_are_24(oriented(self, present)) or not (present & ~self._kept(weight)).any():
            return
        if self._rule in FIXED:
            self._fix(oriented(self, _dense.kept(oriented(self, weight), BY_MAGNITUDE_IN_ROWS, scoped_names())))
        else:
            self.algo = BY_MAGNITUDE_IN_ROWS

    @property
    def _is_transposable(self) -> bool:
        """Whether the columns of its pruned weight are 2:4 too."""
        own = self._rule
        return own == FIXED_BOTH_WAYS if own in FIXED else ALGORITHMS[own].both_ways

    @property
    def _masks_gradient(self) -> bool:
        """A weight that a fixed mask prunes can never come back, so it needs no gradient."""
        return self.gradient == GRADIENT_DENSE or self._rule in FIXED

    def _prune_to_hold(self, matrix: Tensor, fixed: Tensor | None) -> Sparse24Tensor:
        _validate.matrix("weight", matrix)
        pruned = pruned_product.pack(matrix.detach(), self._rule, fixed, self._is_transposable, scoped_names())
        if dtype := operands.autocast_dtype(matrix):
            pruned = pruned.map(lambda values: values.to(dtype))
        return Sparse24Tensor._of(pruned)

    def _held_weight(self, matrix: Tensor, fixed: Tensor | None) -> Sparse24Tensor | None:
        """Every product starts here."""
        is_compiled = torch.compiler.is_dynamo_compiling()
        if is_compiled:
            self._check_compiled_rule()
        if self._held is None:
            return None
        self._held.check(self.weight)
        if self._held.pruned is None and not is_compiled:
            self._held.pruned = self._prune_to_hold(matrix, fixed)
        return self._held.pruned

    def _product(self, x: Tensor, matrix: Tensor, bias: Tensor | None, fixed: Tensor | None) -> Tensor:
        x, bias = operands.checked(x, bias, matrix, matrix.shape)
        if is_transformed() or x.is_nested:
            factors = _dense.factors_for(GRADIENT_DENSE if self._masks_gradient else GRADIENT_STE)
            pruned = _dense.masked(self.weight, self._kept(self.weight.detach()), factors)
            return F.linear(x, oriented(self, pruned).to(x.dtype), bias)
        linear = pruned_product.linear
        if torch.compiler.is_dynamo_compiling():
            from .._traced import linear
        held, both_ways = self._held_weight(matrix, fixed), self._is_transposable
        return linear(x, matrix, bias, held, self._rule, fixed, both_ways, self._masks_gradient, scoped_names())

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        _validate.matrix("weight", weight)
        matrix, fixed = oriented(self, weight), self._fixed
        if not (is_sharded(weight) and is_sharded(input)):
            return self._product(input, matrix, self.bias, fixed)
        # A share must hold whole tiles of a moving mask, and whole squares of a fixed one.
        share = Share.of(matrix, (matrix.shape[0], matrix.shape[1]), 4 if fixed is None else SQUARE)
        own_matrix, own_mask = share.of_weight(matrix), None if fixed is None else share.of_buffer(fixed)
        return share.product(input, self.bias, lambda x, bias: self._product(x, own_matrix, bias, own_mask))

    def _options(self) -> str:
        choice = "mask=fixed" if self.algo is None else f"algo={self.algo!r}"
        return f"{choice}, gradient={self.gradient!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.mask_bits = self.mask_bits.to(torch.uint8)  # `Module.type` converts integers too
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._write_zeros()  # an optimiser's momentum may have moved them
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _objection(self, state: dict[str, Any], prefix: str) -> str | None:
        """Why the layer cannot take the mask in these entries."""
        key, bits = prefix + "fixed_mask", state.get(prefix + "mask_bits")
        if (mask := state.get(key)) is not None and (mask.dtype != torch.bool or mask.shape != self.weight.shape):
            return f"{key} must be booleans of shape {tuple(self.weight.shape)}"
        if (stored := state.get(prefix + rule.KEY)) is not None and not stored.is_meta:
            if (own := rule.stored_rule(stored)) is None:
                return f"{prefix}{rule.KEY} is {stored.tolist()}, which this release does not know; upgrade fusedops"
            key = prefix + "mask_bits"
            if bits is None or (bits.dtype, bits.shape) != (torch.uint8, self.mask_bits.shape):
                return f"{key} must be torch.uint8 of shape {tuple(self.mask_bits.shape)}"
            keep = pytorch.decode_masks(sharded.local(bits), False, *oriented_shape(self, self.weight.shape))
            if own == FIXED_BOTH_WAYS and not rows_are_24(keep.t()):
                return f"{key} keeps more than two of four neighbouring outputs"
            mask = oriented(self, keep) if own in FIXED else None
        if mask is not None and not mask.is_meta and not rows_are_24(oriented(self, mask)):
            return f"{key} keeps more than two of four neighbouring inputs"
        return None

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
        """Also takes a plain layer's entries, with or without a `fixed_mask`."""
        if objection := self._objection(state_dict, prefix):
            error_msgs.append(objection)
            return
        older_mask = state_dict.pop(prefix + "fixed_mask", None)
        is_plain = prefix + "weight" in state_dict and prefix + rule.KEY not in state_dict
        known_rule, may_share_weight, missing = self._rule, self._may_share_weight, list[str]()
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs)
        missing_keys += [key for key in missing if not (is_plain and key.removeprefix(prefix) in OWN_KEYS)]
        self._may_share_weight, self._read_from = may_share_weight, None
        if self._held is not None and prefix + "weight" in state_dict:
            self._held.is_stale = True
        if is_plain and self.mask_bits.is_meta and not self.weight.is_meta:  # the weight was assigned
            self.mask_bits = torch.zeros_like(self.mask_bits, device=self.weight.device)
            self._set_rule(BY_MAGNITUDE_IN_ROWS if known_rule in FIXED else known_rule, self.weight.device)
        if older_mask is not None:
            self._fix(older_mask.to(self.weight.device))
        elif is_plain:
            self._spare_sparse_rows()
        self._known_rule = self._rule  # for compiled code

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no block that would release a held weight."""
        state = super().__getstate__()
        state.pop("_held", None)
        state["_forward_pre_hooks"] = state["_forward_pre_hooks"].copy()
        state["_forward_pre_hooks"].pop(state.pop("_hook").id, None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle has `algo` and `fixed_mask` in place of the buffers."""
        older = {name: state.pop(name, None) for name in ("algo", "fixed_mask", "_fixed_both_ways")}
        super().__setstate__(state)
        if older["algo"] is None:
            _peft.guard_later_wrappers()
            self._hook = self.register_forward_pre_hook(do_nothing)
            return
        self._set_up(older["algo"], self.gradient)
        self._may_share_weight = True
        if older["fixed_mask"] is not None:
            self._fix(older["fixed_mask"])
