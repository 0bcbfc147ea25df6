"""Selective activation checkpointing, by PyTorch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.utils.checkpoint

from fusedops._runtime.torch_private import TorchDispatchMode, activation_wrapper

Policy = Callable[..., Any] | Collection[Any] | None
"""Which results to keep: `policy(context, operator, *args, **kwargs)`, a list of operators or of their names, or None
for attention and matrix products."""

_DEFAULT = ("fusedops._attention_forward.default", "aten.addmm.default", "aten.mm.default")
_NO_BUDGET = (
    "memory_budget: fusedops does not search for a policy; pass policy_fn, or compile the model and set "
    "PyTorch's activation_memory_budget"
)


def _operator(name: str) -> Any:
    """A name is looked up and not compared, since xFormers' names of attention stand for our operator."""
    namespace, _, rest = name.partition(".")
    operator, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), operator, None), overload or "default", None)


def selective_checkpoint_context_fn(policy_fn: Policy = None) -> tuple[Any, Any]:
    if not callable(policy_fn):
        listed = [_operator(x) if isinstance(x, str) else x for x in (_DEFAULT if policy_fn is None else policy_fn)]
        policy_fn = [x for x in listed if x is not None]
    return torch.utils.checkpoint.create_selective_checkpoint_contexts(policy_fn)


def checkpoint(
    function: Callable[..., Any], *args: Any, preserve_rng_state: bool = True, policy_fn: Policy = None, **kwargs: Any
) -> Any:
    """`function(*args, **kwargs)`. The backward pass recomputes all that `policy_fn` does not keep."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    contexts = functools.partial(selective_checkpoint_context_fn, policy_fn)
    return torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state, context_fn=contexts, **kwargs
    )


def list_operators(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    """The operators that a call runs, as a policy will see them."""
    operators = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
            operators.append(operator)
            return operator(*arguments, **(options or {}))

    with Recorder():
        function(*args, **kwargs)
    return operators


def get_optimal_checkpoint_policy(function: Callable[..., Any], *args: Any, memory_budget: float) -> Policy:
    raise NotImplementedError(_NO_BUDGET)


class SelectiveCheckpointWrapper(activation_wrapper()):  # type: ignore[misc]
    """Its state dict has the keys of the module that it wraps."""

    def __init__(self, mod: torch.nn.Module, memory_budget: float | None = None, policy_fn: Policy = None) -> None:
        if (memory_budget is None) == (policy_fn is None):
            raise ValueError("give exactly one of policy_fn and memory_budget")
        if memory_budget is not None:
            raise NotImplementedError(_NO_BUDGET)
        super().__init__(mod)
        self.policy_fn = policy_fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(self._checkpoint_wrapped_module, *args, policy_fn=self.policy_fn, **kwargs)


def selective_checkpoint_wrapper(
    module: torch.nn.Module, memory_budget: float | None = None, policy_fn: Policy = None
) -> SelectiveCheckpointWrapper:
    return SelectiveCheckpointWrapper(module, memory_budget, policy_fn)
