"""Flexible attention as registered operators, for `torch.compile`, export, fake tensors and dispatch modes.

A function crosses as the text of its trace. Its tensors and numbers are arguments, so they may change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention.call import BOTH_PASSES, FORWARD, Options
from .._attention.functions.records import Blocks, Functions, Sizes
from .._attention.functions.tracing import Trace
from .._attention.routes.operators import LIBRARY
from .._runtime import flops
from .._runtime.tracing import refuse_forward_mode
from . import _classify, _passes
from ._arguments import Request
from ._functions import compiled

_NO_FUNCTION = Trace("", (), (), ())


def _function_schema(name: str) -> str:
    return f"str {name}, Tensor[] {name}_tensors, SymInt[] {name}_integers, float[] {name}_reals"


_CALL = (
    f"Tensor query, Tensor key, Tensor value, {_function_schema('score')}, {_function_schema('mask')}, "
    "Tensor[] lists, SymInt[] block_size, bool[] learned, bool heads_first, bool trains, float? scale, str scoped"
)


class _Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    score: str
    score_tensors: Sequence[Tensor]
    score_integers: Sequence[int]
    score_reals: Sequence[float]
    mask: str
    mask_tensors: Sequence[Tensor]
    mask_integers: Sequence[int]
    mask_reals: Sequence[float]
    lists: Sequence[Tensor]
    """None, the partial lists, or those and the full ones."""
    block_size: Sequence[int]
    learned: Sequence[bool]
    heads_first: bool
    trains: bool
    scale: float | None
    scoped: str

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def options(self) -> Options:
        passes = BOTH_PASSES if self.trains else FORWARD
        return Options(scale=self.scale, scoped=self.scoped, passes=passes, needs_lse=True, traced=True)

    def functions(self) -> Functions:
        batch, heads, q_len, _ = self.query.shape
        sizes = (batch, heads, q_len, self.key.shape[2])
        score = _trace(self.score, self.score_tensors, self.score_integers, self.score_reals)
        mask = _trace(self.mask, self.mask_tensors, self.mask_integers, self.mask_reals)
        lists = [x.contiguous() for x in self.lists]
        blocks = Blocks.of(self.block_size, lists) if lists else None
        return Functions.of(
            compiled("score_mod", score, sizes, list(self.learned)) if self.score else None,
            compiled("mask_mod", mask, sizes, []) if self.mask else None,
            blocks,
            sizes,
            self.heads_first,
        )


def _trace(text: str, tensors: Sequence[Tensor], integers: Sequence[int], reals: Sequence[float]) -> Trace:
    return Trace(text, tuple(tensors), tuple(integers), tuple(reals))


def _as(like: Tensor, x: Tensor) -> Tensor:
    """Compiled code asserts every stride, even of a dimension of size 1."""
    same = all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), like.stride(), strict=True))
    return x.as_strided(like.shape, like.stride()) if same else like.copy_(x)


def _forward_shapes(*flat: Any) -> tuple[Tensor, ...]:
    arguments = _Arguments(*flat)
    return tuple(_passes.new_results(arguments.query, arguments.value, arguments.heads_first, bool(arguments.score)))


def _forward(*flat: Any) -> tuple[Tensor, ...]:
    refuse_forward_mode("flex_attention")
    arguments = _Arguments(*flat)
    results = _passes.forward(*arguments.operands, arguments.functions(), arguments.options)
    return tuple(map(_as, _forward_shapes(*flat), results))


def _backward_shapes(*flat: Any) -> list[Tensor]:
    arguments = _Arguments(*flat[5:])
    learned = [x for x, wanted in zip(arguments.score_tensors, arguments.learned, strict=True) if wanted]
    return [
        *(_passes.new_like(x, x.shape[3], False) for x in arguments.operands),
        *(x.new_empty(x.shape) for x in learned),
    ]


def _backward(out: Tensor, lse: Tensor, peaks: Tensor, d_out: Tensor, d_lse: Tensor | None, *flat: Any) -> list[Tensor]:
    arguments, results = _Arguments(*flat), _passes.Results(out, lse, peaks)
    functions = arguments.functions()
    grads = _passes.backward(arguments.operands, functions, arguments.options, results, d_out, d_lse)
    spread = zip(arguments.score_tensors, arguments.learned, functions.spread(grads[3:]), strict=False)
    learned = [torch.zeros_like(x) if grad is None else grad for x, wanted, grad in spread if wanted]
    return list(map(_as, _backward_shapes(out, lse, peaks, d_out, d_lse, *flat), [*grads[:3], *learned]))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    arguments = _Arguments(*inputs)
    ctx.save_for_backward(
        *output, *arguments.operands, *arguments.score_tensors, *arguments.mask_tensors, *arguments.lists
    )
    ctx.counts = len(arguments.score_tensors), len(arguments.mask_tensors)
    ctx.arguments = arguments._replace(query=None, key=None, value=None, score_tensors=(), mask_tensors=(), lists=())  # type: ignore[arg-type]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Any, ...]:
    out, lse, peaks, query, key, value, *tensors = ctx.saved_tensors
    of_score, of_mask = ctx.counts
    arguments = ctx.arguments._replace(
        query=query,
        key=key,
        value=value,
        score_tensors=tensors[:of_score],
        mask_tensors=tensors[of_score : of_score + of_mask],
        lists=tensors[of_score + of_mask :],
    )
    # An exported graph may be differentiated although it was traced without gradients.
    wanted = _Arguments(*ctx.needs_input_grad).score_tensors
    arguments = arguments._replace(learned=list(wanted), trains=True)
    d_out = torch.zeros_like(out) if d_out is None else d_out
    dq, dk, dv, *others = torch.ops.fusedops._flex_attention_backward(out, lse, peaks, d_out, d_lse, *arguments)
    learned = iter(others)
    captured: list[Any] = [next(learned) if x else None for x in wanted]
    nothing: list[Any] = [[None] * len(x) if isinstance(x, list) else None for x in ctx.needs_input_grad]
    return tuple(_Arguments(*nothing)._replace(query=dq, key=dk, value=dv, score_tensors=captured))


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError("flex_attention has no second derivative in a compiled or exported graph")


def _classify_shapes(*flat: Any) -> Tensor:
    *_, sizes, block_size, device, _ = flat
    return _classify.new_grid(sizes, Blocks(*block_size), device)


def _classify_blocks(*flat: Any) -> Tensor:
    *function, sizes, block_size, device, scoped = flat
    mask = compiled("mask_mod", _trace(*function), tuple(sizes), [])
    return _classify.classify(mask, tuple(sizes), Blocks(*block_size), device, scoped)


def _scores(arguments: _Arguments) -> int:
    """As PyTorch counts for its own: all of them, whatever the mask."""
    return arguments.query.shape[:3].numel() * arguments.key.shape[2]


def _forward_flops(*flat: Any) -> int:
    arguments = _Arguments(*flat)
    return 2 * _scores(arguments) * (arguments.query.shape[3] + arguments.value.shape[3])


def _backward_flops(*flat: Any) -> int:
    arguments = _Arguments(*flat[5:])
    return 2 * _scores(arguments) * (3 * arguments.query.shape[3] + 2 * arguments.value.shape[3])


for _name, _schema, _run, _shapes in (
    ("_flex_attention", f"({_CALL}) -> (Tensor, Tensor, Tensor)", _forward, _forward_shapes),
    (
        "_flex_attention_backward",
        f"(Tensor out, Tensor lse, Tensor peaks, Tensor d_out, Tensor? d_lse, {_CALL}) -> Tensor[]",
        _backward,
        _backward_shapes,
    ),
    (
        "_classify_blocks",
        f"({_function_schema('mask')}, SymInt[] sizes, SymInt[] block_size, Device device, str scoped) -> Tensor",
        _classify_blocks,
        _classify_shapes,
    ),
):
    LIBRARY.define(_name + _schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fusedops::{_name}", _shapes, lib=LIBRARY)
torch.library.register_autograd("fusedops::_flex_attention", _differentiate, setup_context=_save, lib=LIBRARY)
torch.library.register_autograd("fusedops::_flex_attention_backward", _refuse_second_derivative, lib=LIBRARY)
flops.register(torch.ops.fusedops._flex_attention, _forward_flops)
flops.register(torch.ops.fusedops._flex_attention_backward, _backward_flops)


def _flat(found: Trace | None) -> tuple[str, list[Tensor], list[int], list[float]]:
    text, tensors, integers, reals = found or _NO_FUNCTION
    return text, list(tensors), list(integers), [float(x) for x in reals]


def attend(
    request: Request, score: Trace | None, mask: Trace | None, learned: list[bool], trains: bool
) -> _passes.Results:
    blocks = request.blocks
    lists = [] if blocks is None else blocks.tensors()
    block_size = [] if blocks is None else [blocks.q_size, blocks.kv_size]
    settings = (learned, bool(_passes.heads_come_first(request.query)), trains, request.scale, request.scoped)
    operands = (request.query, request.key, request.value)
    flat = (*operands, *_flat(score), *_flat(mask), lists, block_size, *settings)
    return _passes.Results(*torch.ops.fusedops._flex_attention(*flat))


def classify(mask: Trace, sizes: Sizes, blocks: Blocks, device: torch.device, scoped: str) -> Tensor:
    text, tensors, integers, reals = _flat(mask)
    function = (text, [x.detach() for x in tensors], integers, reals)
    return torch.ops.fusedops._classify_blocks(*function, sizes, [blocks.q_size, blocks.kv_size], device, scoped)
