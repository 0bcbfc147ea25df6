"""From a checked call to the autograd node, the operators or plain operations, as the situation needs."""

from __future__ import annotations

from typing import Any

import torch

from .._attention.call import BOTH_PASSES, FORWARD, Options
from .._attention.functions import opaque
from .._attention.functions.records import Function, Functions
from .._attention.functions.symbols import Uncompilable
from .._attention.functions.tracing import Trace
from .._attention.plans.planning import ATTENTION, kind_of
from .._attention.plans.views import HEADS_FIRST
from .._runtime.dispatch import Explanation
from .._runtime.tracing import is_transformed, needs_operator
from . import _autograd, _functions, _operators, _passes
from ._arguments import Mod, Request
from ._functions import Traced


def _traced(request: Request) -> tuple[Traced, Traced]:
    device = request.query.device
    score = _functions.traced("score_mod", request.score_mod, request.score_dtype, device)
    return score, _functions.traced("mask_mod", request.mask_mod, torch.bool, device)


def _functions_of(request: Request, score: Traced, mask: Traced, watched: bool) -> Functions:
    """A call that is `watched` is run at once, in operations that autograd follows."""
    sizes = request.sizes

    def function(name: str, given: Mod | None, found: Traced, dtype: torch.dtype) -> Function | None:
        if given is None or found is None:
            return None
        if watched:
            return opaque.unrecorded(given, dtype)
        if isinstance(found, Trace):
            return _functions.compiled(name, found, sizes, _functions.learned_flags(found))
        return _functions.uncompiled(name, given, found, dtype, request.query.device)

    return Functions.of(
        function("score_mod", request.score_mod, score, request.score_dtype),
        function("mask_mod", request.mask_mod, mask, torch.bool),
        request.blocks,
        sizes,
        _passes.heads_come_first(request.query),
    )


def _trains(request: Request, learns: bool) -> bool:
    operands = request.query.requires_grad or request.key.requires_grad or request.value.requires_grad
    return torch.is_grad_enabled() and (operands or learns)


def _options(request: Request, functions: Functions) -> Options:
    passes = BOTH_PASSES if _trains(request, functions.signature.learns) else FORWARD
    return Options(scale=request.scale, scoped=request.scoped, passes=passes, needs_lse=True)


def report_uncompilable(name: str, found: Any, scoped: str) -> None:
    """Warns, unless backends are forced: it is then either what was asked for, or an error."""
    if not isinstance(found, Uncompilable):
        return
    override = ATTENTION.override(scoped)
    if not override.forced:
        _functions.warn_of(name, str(found))
    elif "torch" not in override.forced:
        raise ValueError(f"{name} uses {found}, which no backend chosen by {override.source} can compile")


def attend(request: Request) -> _passes.Results:
    request = _functions.in_whole_tiles(request)
    operands = request.query, request.key, request.value
    if is_transformed():
        functions = _functions_of(request, Uncompilable(), Uncompilable(), watched=True)
        return _passes.differentiable(*operands, functions, request.scale)

    score, mask = _traced(request)
    captured = [x for found in (score, mask) if isinstance(found, Trace) for x in found.tensors]
    watched = needs_operator(*operands, *captured) or request.query.is_meta
    if watched and not isinstance(score, Uncompilable) and not isinstance(mask, Uncompilable):
        learned = [] if score is None else _functions.learned_flags(score)
        return _operators.attend(request, score, mask, learned, _trains(request, any(learned)))

    functions = _functions_of(request, score, mask, watched)
    report_uncompilable("score_mod", score, request.scoped)
    report_uncompilable("mask_mod", mask, request.scoped)
    if watched:
        return _passes.differentiable(*operands, functions, request.scale)
    options = _options(request, functions)
    if options.passes == FORWARD:
        return _passes.forward(*operands, functions, options)
    return _passes.Results(*_autograd.apply(functions, options, *operands, *functions.tensors))


def explain(request: Request) -> Explanation:
    request = _functions.in_whole_tiles(request)
    functions = _functions_of(request, *_traced(request), watched=False)
    call = HEADS_FIRST.inputs(_passes.call_of(request.query, request.key, request.value, functions))
    kind = kind_of(call, _options(request, functions))
    problem = kind.problem(call)
    parts = {"forward": kind.select(problem, backward=False), "backward": kind.select(problem, backward=True)}
    return Explanation(f"attention with {problem}", parts)
