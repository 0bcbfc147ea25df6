"""Functions that Dynamo takes as single nodes, for the next stage to trace. Importing this imports Dynamo."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..call import Call, Options, Scalars
from ..quantization import scaled_tensor
from . import derivatives


@torch.compiler.allow_in_graph
def transformed_attention(tensors: list[Any], *flat: Any) -> Any:
    """`flat` has the fields of `Scalars`, and then those of `Options`."""
    scalars, options = Scalars(*flat[: len(Scalars._fields)]), Options(*flat[len(Scalars._fields) :])
    return derivatives.attend(Call.unflatten(tensors, scalars), options._replace(learned=tuple(options.learned)))


@torch.compiler.allow_in_graph
def with_scale(
    codes: Tensor, scale: Tensor, original_dtype: torch.dtype, shift: Tensor | None
) -> scaled_tensor.ScaledTensor:
    return scaled_tensor.pack_fp8_tensorwise_per_head(codes, scale, original_dtype, shift)
