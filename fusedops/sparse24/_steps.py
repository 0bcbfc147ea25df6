"""The steps on plain tensors that everything else is made of. None has a gradient.

Each is also a registered operator, for `torch.compile`, fake tensors and dispatch modes. Results are contiguous.

- `prune(x, algo)`: values, metadata, those of the transpose, and masks.
- `pack(x, masks, flipped, straight, transpose, with_meta)`: the first four, under a given mask.
  `flipped` says that the masks are those of the transpose of `x`.
- `unpack(values, meta, rows, columns)`: the dense matrix.
- `scale(x, masks, flipped, pruned, kept)`: `x` times one factor or the other.
- `product(values, meta, rows, dense, bias, transposed)`: `S @ dense`, or `dense @ S.t()` if `transposed`, plus `bias`.
- `masked_product(a, b, masks)`: `a.t() @ b` where kept.

For fused MLPs, where `kept` and `up` of a product are in strips:

- `kept_product(values, meta, rows, x, bias)`: `x @ S.t() + bias`, in strips.
- `activated_product(values, meta, rows, x, bias, activation, up, keep)`: the activation of that, times any `up`; and
  with `keep` the strips too.
- `differentiated_product(values, meta, rows, d_out, activation, kept, up)`: the gradients of `kept` and `up`, where
  `d_out @ S.t()` is that of the activated result.
- `prune_activated(x, activation, up, algo)`: `prune` of the activation of `x`, times any `up`.
- `pack_activated(x, activation, derivative, factor, second, masks, transpose)`: the values, and with `transpose` those
  of the transpose, for the activation of `x` or its derivative, times `factor` and any `second`.

For a matrix of FP8 codes:

- `fp8_product(dense, codes, meta, row_scales, column_scales)`: `S @ dense`, scaled, in bfloat16. `dense` is FP8.
- `fp8_linear(x, codes, meta, scales, bias)`: a linear layer on a 16-bit or wider `x`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime import flops
from .._runtime.settings import scoped_names
from .._runtime.tracing import needs_operator, refuse_forward_mode
from . import _plan
from ._format import ABSENT, ALGORITHMS, form_layouts, masks_shape, strips_shape

_library = torch.library.Library("fusedops", "FRAGMENT")


def _with_packed_strides(x: Tensor) -> Tensor:
    """Compiled code asserts the strides of dimensions of size 1 too."""
    return x.view(-1).view(x.shape) if 1 in x.shape else x


def _step(name: str, parameters: str, results: int, shapes: Callable[..., Any]) -> Callable[..., Any]:
    """The step as a function whose first argument names the backends of the enclosing `fusedops.backend`."""
    qualified = f"_sparse24_{name}"
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    _library.define(f"{qualified}(str scoped, {parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))

    def implementation(scoped: str, *arguments: Any) -> Any:
        refuse_forward_mode("a 2:4 operator")
        with torch.no_grad():
            out = _plan.run(name, scoped or scoped_names(), *arguments)
        return _with_packed_strides(out) if results == 1 else tuple(map(_with_packed_strides, out))

    _library.impl(qualified, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedops::{qualified}", lambda _, *arguments: shapes(*arguments), lib=_library)
    operator = getattr(torch.ops.fusedops, qualified).default

    def step(scoped: str, *arguments: Any) -> Any:
        if needs_operator(*[x for x in arguments if isinstance(x, Tensor)]):
            if not torch.compiler.is_dynamo_compiling():
                flops.hand_over()
            return operator(scoped, *arguments)
        return _plan.run(name, scoped, *arguments)

    return step


def _forms(x: Tensor, *wanted: bool) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(shape, dtype=dtype) for shape, dtype in form_layouts(x, *wanted))


def _pruned(x: Tensor, algo: str) -> tuple[Tensor, ...]:
    return *_forms(x, True, ALGORITHMS[algo].both_ways, True), x.new_empty(masks_shape(*x.shape), dtype=torch.uint8)


def _product(values: Tensor, meta: Tensor, rows: int, dense: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return dense.new_empty((dense.shape[0], rows) if transposed else (rows, dense.shape[1]))


prune = _step("prune", "Tensor x, str algo", 5, _pruned)
pack = _step(
    "pack",
    "Tensor x, Tensor masks, bool flipped, bool straight, bool transpose, bool with_meta",
    4,
    lambda x, masks, flipped, *wanted: _forms(x, *wanted),
)
unpack = _step(
    "unpack",
    "Tensor values, Tensor meta, SymInt rows, SymInt columns",
    1,
    lambda values, meta, *shape: values.new_empty(shape),
)
scale = _step(
    "scale", "Tensor x, Tensor masks, bool flipped, float pruned, float kept", 1, lambda x, *_: x.new_empty(x.shape)
)
product = _step(
    "product", "Tensor values, Tensor meta, SymInt rows, Tensor dense, Tensor? bias, bool transposed", 1, _product
)
masked_product = _step(
    "masked_product", "Tensor a, Tensor b, Tensor masks", 1, lambda a, b, masks: a.new_empty(a.shape[1], b.shape[1])
)


def _strips(values: Tensor, meta: Tensor, rows: int, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(strips_shape(x.shape[0], rows))


def _activated(values: Tensor, meta: Tensor, rows: int, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, keep = rest
    return x.new_empty(x.shape[0], rows), _strips(values, meta, rows, x) if keep else x.new_empty(ABSENT)


def _differentiated(values: Tensor, meta: Tensor, rows: int, d_out: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, up = rest
    shape = (d_out.shape[0], rows)
    return d_out.new_empty(shape), d_out.new_empty(ABSENT if up is None else shape)


_PACKED = "Tensor values, Tensor meta, SymInt rows"
kept_product = _step("kept_product", f"{_PACKED}, Tensor x, Tensor? bias", 1, _strips)
activated_product = _step(
    "activated_product", f"{_PACKED}, Tensor x, Tensor? bias, str activation, Tensor? up, bool keep", 2, _activated
)
differentiated_product = _step(
    "differentiated_product", f"{_PACKED}, Tensor d_out, str activation, Tensor kept, Tensor? up", 2, _differentiated
)
prune_activated = _step(
    "prune_activated", "Tensor x, str activation, Tensor? up, str algo", 5, lambda x, _, up, algo: _pruned(x, algo)
)
pack_activated = _step(
    "pack_activated",
    "Tensor x, str activation, bool derivative, Tensor factor, Tensor? second, Tensor masks, bool transpose",
    2,
    lambda x, *rest: _forms(x, True, rest[-1], False)[::2],
)
fp8_product = _step(
    "fp8_product",
    "Tensor dense, Tensor codes, Tensor meta, Tensor? row_scales, Tensor? column_scales",
    1,
    lambda dense, codes, *_: dense.new_empty(codes.shape[0], dense.shape[1], dtype=torch.bfloat16),
)
fp8_linear = _step(
    "fp8_linear",
    "Tensor x, Tensor codes, Tensor meta, Tensor scales, Tensor? bias",
    1,
    lambda x, codes, *_: x.new_empty(x.shape[0], codes.shape[0]),
)


FORWARD_PRODUCTS = tuple(
    getattr(torch.ops.fusedops, f"_sparse24_{name}").default
    for name in ("product", "kept_product", "activated_product", "fp8_product", "fp8_linear")
)


def _product_flops(scoped: str, values: Tensor, meta: Tensor, rows: int, dense: Tensor, *_: Any) -> int:
    """A multiplication and an addition for each kept element, which is every other one."""
    return rows * dense.numel()


def _masked_product_flops(scoped: str, a: Tensor, b: Tensor, masks: Tensor) -> int:
    """The whole product is computed."""
    return 2 * a.numel() * b.shape[1]


def _fp8_flops(scoped: str, dense: Tensor, codes: Tensor, *_: Any) -> int:
    return codes.shape[0] * dense.numel()


for _name in ("product", "kept_product", "activated_product", "differentiated_product"):
    flops.register(getattr(torch.ops.fusedops, f"_sparse24_{_name}"), _product_flops)
flops.register(torch.ops.fusedops._sparse24_fp8_product, _fp8_flops)
flops.register(torch.ops.fusedops._sparse24_fp8_linear, _fp8_flops)
flops.register(torch.ops.fusedops._sparse24_masked_product, _masked_product_flops)
