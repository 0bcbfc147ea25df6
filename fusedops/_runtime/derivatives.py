"""Derivatives of any order, in both modes and under `torch.func`, for a function that has a plain definition.

The definition is a sum of terms, each of which needs little memory. A derivative of the sum is the sum of the terms'
derivatives, and is again such a function. So only inputs are ever saved, and one term at a time is worked on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Tensors = tuple[Any, ...]
"""Each is a tensor or None."""
Term = Callable[[Tensors, Tensors], tuple[Tensor, ...]]
"""Of variables, in which it is differentiable, and of constants."""
Wanted = tuple[bool, ...]


@dataclass(frozen=True)
class Rule:
    terms: Sequence[Term]
    """Plain, differentiable functions that add up to the floating-point results."""
    fused: Term | None = None
    """Gives the results faster. Integer ones may follow the others."""
    fused_pullback: Callable[[Wanted], Term] | None = None
    """Makes a function from the variables and the results' gradients to the wanted variables' gradients.

    If there is one, it and `terms` find the results of `fused` after the constants.
    """
    results: int | None = None
    """How many results of `fused` the terms add up to, if floating-point ones follow those too."""

    def __call__(self, variables: Tensors, constants: Tensors) -> tuple[Tensor, ...]:
        return _Differentiable.apply(self, len(variables), *variables, *constants)

    def pullback(self, wanted: Wanted) -> Rule:
        fused = None if self.fused_pullback is None else self.fused_pullback(wanted)
        return Rule([functools.partial(_pull_back, term, wanted) for term in self.terms], fused)

    def pushforward(self) -> Rule:
        return Rule([functools.partial(_push_forward, term) for term in self.terms])

    def evaluate(self, variables: Tensors, constants: Tensors) -> tuple[Tensor, ...]:
        if self.fused is not None:
            return self.fused(variables, constants)
        totals = self.terms[0](variables, constants)
        for term in self.terms[1:]:
            totals = tuple(total + part for total, part in zip(totals, term(variables, constants), strict=True))
        return totals


def spread(values: Sequence[Any], wanted: Wanted) -> Tensors:
    """The values in the wanted places, and None in the others."""
    remaining = iter(values)
    return tuple(next(remaining) if want else None for want in wanted)


def _linearized(term: Term, wanted: Wanted, variables: Tensors, constants: Tensors) -> tuple[Any, ...]:
    """The term's results, and the function from their gradients to those of the wanted variables."""

    def of_wanted(*chosen: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(spread(chosen, wanted), variables, strict=True)
        return term(tuple(old if new is None else new for new, old in pairs), constants)

    return torch.func.vjp(of_wanted, *(x for x, want in zip(variables, wanted, strict=True) if want))


def _pull_back(term: Term, wanted: Wanted, arguments: Tensors, constants: Tensors) -> tuple[Tensor, ...]:
    variables, gradients = arguments[: len(wanted)], arguments[len(wanted) :]
    results, pull = _linearized(term, wanted, variables, constants)
    return pull(tuple(torch.zeros_like(x) if d is None else d for x, d in zip(results, gradients, strict=True)))


def _push_forward(term: Term, arguments: Tensors, constants: Tensors) -> tuple[Tensor, ...]:
    """Transposes the pullback, because `torch.func.jvp` cannot run inside a caller's `dual_level`."""
    count = len(arguments) // 2
    variables, tangents = arguments[:count], arguments[count:]
    results, pull = _linearized(term, tuple(x is not None for x in tangents), variables, constants)
    transposed = torch.func.vjp(pull, tuple(map(torch.zeros_like, results)))[1]
    return transposed(tuple(x for x in tangents if x is not None))[0]


def _batched(rule: Rule, variable_dims: Tensors, constant_dims: Tensors, info: Any) -> Rule:
    """The rule over a batch. Results, and so their gradients, have the batch in dimension 0."""

    def over_batch(function: Term) -> Term:
        def run(variables: Tensors, constants: Tensors) -> tuple[Tensor, ...]:
            more_variables = tuple(None if x is None else 0 for x in variables[len(variable_dims) :])
            more_constants = (0,) * (len(constants) - len(constant_dims))
            dims = (variable_dims + more_variables, constant_dims + more_constants)
            return torch.vmap(function, dims, randomness=info.randomness)(variables, constants)

        return run

    def batched_pullback(wanted: Wanted) -> Term:
        assert rule.fused_pullback is not None
        for_each = over_batch(rule.fused_pullback(wanted))
        dims = [dim for dim, want in zip(variable_dims, wanted, strict=True) if want]
        return lambda *arguments: tuple(
            x.sum(0) if dim is None else x.movedim(0, dim) for x, dim in zip(for_each(*arguments), dims, strict=True)
        )

    return Rule(
        [over_batch(term) for term in rule.terms],
        None if rule.fused is None else over_batch(rule.fused),
        None if rule.fused_pullback is None else batched_pullback,
        rule.results,
    )


class _Differentiable(torch.autograd.Function):
    """Takes a rule, the number of its variables, those, and then its constants."""

    @staticmethod
    def forward(rule: Rule, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        return rule.evaluate(tensors[:count], tensors[count:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.rule, ctx.count, *tensors = inputs
        ctx.inputs = len(tensors)
        others = output[len(output) if ctx.rule.results is None else ctx.rule.results :]
        ctx.real_results = tuple(x.is_floating_point() and not any(x is other for other in others) for x in output)
        ctx.mark_non_differentiable(*others)
        kept = () if ctx.rule.fused_pullback is None else output
        ctx.save_for_backward(*tensors, *kept)
        ctx.save_for_forward(*tensors, *kept)
        ctx.set_materialize_grads(False)

    @staticmethod
    def _saved(ctx: Any) -> tuple[Tensors, Tensors]:
        saved = ctx.saved_tensors
        return saved[: ctx.count], (*saved[ctx.count : ctx.inputs], *(x.detach() for x in saved[ctx.inputs :]))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Tensors:  # type: ignore[override]
        variables, constants = _Differentiable._saved(ctx)
        wanted = ctx.needs_input_grad[2 : 2 + ctx.count]
        gradients = gradients[: sum(ctx.real_results)]
        results = ctx.rule.pullback(wanted)(variables + gradients, constants) if any(wanted) else ()
        return None, None, *spread(results, wanted), *[None] * (ctx.inputs - ctx.count)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensors:
        # PyTorch runs this with forward mode off, so an outer `jvp` would miss any arithmetic done here.
        variables, constants = _Differentiable._saved(ctx)
        return spread(ctx.rule.pushforward()(variables + tangents[2 : 2 + ctx.count], constants), ctx.real_results)

    @staticmethod
    def vmap(info: Any, in_dims: Tensors, rule: Rule, count: int, *tensors: Any) -> tuple[Tensors, int]:  # type: ignore[override]
        dims = tuple(in_dims[2:])
        return _batched(rule, dims[:count], dims[count:], info)(tensors[:count], tensors[count:]), 0


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.message = message
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:  # type: ignore[override]
        raise NotImplementedError(ctx.message)


def without_derivative(message: str, result: Tensor, *sources: Tensor | None) -> Tensor:
    """`result`, which raises if it is differentiated, so that the gradients of `sources` are not silently left out.

    A compiler traces the backward pass at once, so compiled code raises here.
    """
    learned = [x for x in sources if x is not None and x.requires_grad]
    if not (learned and torch.is_grad_enabled()):
        return result
    if torch.compiler.is_compiling():
        raise NotImplementedError(f"{message}; compile it under torch.no_grad()")
    return _Final.apply(message, result, *learned)
