"""The six steps on plain tensors that everything else is made of. None has a gradient.

Each is also a registered operator, for `torch.compile`, fake tensors and dispatch modes. Results are contiguous.

- `prune(x, algo)`: values, metadata, those of the transpose, and masks.
- `pack(x, masks, flipped, straight, transpose, with_meta)`: the first four, under a given mask.
  `flipped` says that the masks are those of the transpose of `x`.
- `unpack(values, meta, rows, columns)`: the dense matrix.
- `scale(x, masks, flipped, pruned, kept)`: `x` times one factor or the other.
- `product(values, meta, rows, dense, bias, transposed)`: `S @ dense`, or `dense @ S.t()` if `transposed`, plus `bias`.
- `masked_product(a, b, masks)`: `a.t() @ b` where kept.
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
from ._format import ALGORITHMS, form_layouts, masks_shape

_library = torch.library.Library("fusedops", "FRAGMENT")


def _step(name: str, parameters: str, results: int, shapes: Callable[..., Any]) -> Callable[..., Any]:
    """The step as a function whose first argument names the backends of the enclosing `fusedops.backend`."""
    qualified = f"_sparse24_{name}"
    returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    _library.define(f"{qualified}(str scoped, {parameters}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))

    def implementation(scoped: str, *arguments: Any) -> Any:
        refuse_forward_mode("a 2:4 operator")
        with torch.no_grad():
            out = _plan.run(name, scoped or scoped_names(), *arguments)
        # Compiled code asserts the strides of dimensions of size 1 too.
        return out.view(-1).view(out.shape) if results == 1 and 1 in out.shape else out

    _library.impl(qualified, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedops::{qualified}", lambda _, *arguments: shapes(*arguments), lib=_library)
    operator = getattr(torch.ops.fusedops, qualified).default

    def step(scoped: str, *arguments: Any) -> Any:
        if needs_operator(*[x for x in arguments if isinstance(x, Tensor)]):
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


def _product_flops(scoped: str, values: Tensor, meta: Tensor, rows: int, dense: Tensor, *_: Any) -> int:
    """A multiplication and an addition for each kept element, which is every other one."""
    return rows * dense.numel()


def _masked_product_flops(scoped: str, a: Tensor, b: Tensor, masks: Tensor) -> int:
    """The whole product is computed."""
    return 2 * a.numel() * b.shape[1]


flops.register(torch.ops.fusedops._sparse24_product, _product_flops)
flops.register(torch.ops.fusedops._sparse24_masked_product, _masked_product_flops)
