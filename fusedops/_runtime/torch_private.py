"""Every name that we use and that PyTorch does not promise to keep.

Most are here for speed: the public function, named beside them, costs several times as much on a warm call.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

__all__ = ["TorchDispatchMode", "pytree"]

_C: Any = torch._C
_aten = torch.ops.aten

# Who is watching a call.
dispatch_modes = _C._len_torch_dispatch_stack
functorch_is_active = _C._are_functorch_transforms_active
jit_is_tracing = _C._is_tracing  # torch.jit.is_tracing
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
forward_gradients_enabled = _C._is_fwd_grad_enabled


def is_making_graph() -> bool:
    """Inside `make_fx`."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def active_flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each `FlopCounterMode` that is counting now."""
    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    return [counter.flop_registry for counter in counters if counter is not None and hasattr(counter, "flop_registry")]


def in_forward_mode() -> bool:
    """Inside `torch.func.jvp` or a `dual_level`."""
    return forward_ad._current_level >= 0


def without_forward_gradients() -> Any:
    return forward_ad._set_fwd_grad_enabled(False)


def in_backward_pass() -> bool:
    return _C._current_graph_task_id() != -1


def over_legacy_batch(function: Callable[..., Sequence[Tensor]], *tensors: Any) -> Sequence[Tensor]:
    """`is_grads_batched` and `vectorize` use an older vmap that takes no rules from us. This hands its batch on."""
    dims = tuple(0 if x is not None and is_legacy_batched(x) else None for x in tensors)
    if 0 not in dims:
        return function(*tensors)
    level = 1  # they never nest
    stacked = [
        x if dim is None else torch._remove_batch_dim(x, level, 0, 0) for x, dim in zip(tensors, dims, strict=True)
    ]
    return [torch._add_batch_dim(x, 0, level) for x in torch.vmap(function, dims)(*stacked)]


# Global settings.
any_autocast_enabled = _C._is_any_autocast_enabled
without_autocast = _C._DisableAutocast
deterministic = _C._get_deterministic_algorithms  # torch.are_deterministic_algorithms_enabled


def tf32_is_allowed() -> bool:
    return _C._get_fp32_precision_getter("cuda", "matmul") == "tf32"  # torch.backends.cuda.matmul.fp32_precision


# CUDA. A build for the CPU has none of these, and never calls them.
current_device = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    _C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
stream_is_capturing = getattr(_C, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
raw_allocate: Any = getattr(_C, "_cuda_cudaCachingAllocator_raw_alloc", None)  # torch.cuda.caching_allocator_alloc
raw_free = getattr(_C, "_cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete)

# Autograd.
below_autograd = _C._AutoDispatchBelowAutograd
increment_versions = _C._increment_version  # torch.autograd.graph.increment_version


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, without its first step, which unwraps each argument for functorch."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def version(x: Tensor) -> int:
    return x._version


def base(x: Tensor) -> Tensor:
    """The tensor of which `x` is a view, or else `x`."""
    return x if x._base is None else x._base


def hooks_of(module: torch.nn.Module) -> list[Any]:
    """Returns all the hooks that would run around a call of the module."""
    everywhere = torch.nn.modules.module
    tables = (
        *(module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks),
        *(everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks),
        *(everywhere._global_backward_pre_hooks, everywhere._global_backward_hooks),
    )
    return [hook for table in tables for hook in table.values()]


# Tensor subclasses and tracing.
no_torch_function = _C._disabled_torch_function_impl
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
assert_async = torch._assert_async


def mark_parameter(x: Tensor, is_parameter: bool) -> None:
    """How a tensor subclass passes for an `nn.Parameter`."""
    x._is_param = is_parameter  # type: ignore[attr-defined]


def mark_dynamic(x: Tensor, *dims: int) -> None:
    """What `torch._dynamo.maybe_mark_dynamic` does, without the seconds that importing it takes."""
    x._dynamo_weak_dynamic_indices = set(dims)  # type: ignore[attr-defined]


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def subgraph_operator(name: str, run: Callable[..., Any]) -> Any:
    """Given a function and its arguments, Dynamo traces that to a graph, and leaves a call of `run` in its own.

    `run` gets the graph, the arguments, and then whatever the function captures.
    """
    from torch._dynamo.variables import higher_order_ops
    from torch._higher_order_ops.base_hop import BaseHOP

    class Operator(BaseHOP):
        def __call__(self, *arguments: Any, **options: Any) -> Any:
            return run(*arguments, **options)

    class Variable(higher_order_ops.BaseHOPVariable):
        supports_aliasing = True

    higher_order_ops._hop_name_to_variable_class[name] = Variable
    return Operator(name)


def side_effects_allowance() -> Callable[..., Any]:
    """A function that calls another, which may then have side effects inside such a graph."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer


def decomposition(operator: Any) -> Callable[..., Any]:
    """An ATen operator in terms of simpler ones."""
    return lambda *arguments, **options: operator._op_dk(
        _C.DispatchKey.CompositeImplicitAutograd, *arguments, **options
    )


def writes_to_arguments(operator: Any) -> bool:
    return operator._schema.is_mutable


def jagged_parts(x: Any) -> tuple[int, int | None]:
    """The ragged dimension of a jagged nested tensor, and its longest length if the host knows that."""
    return x._ragged_idx, x._maybe_max_seqlen


# For the shims.
def pytorchs_flex_operator() -> Any:
    """What a checkpointing policy lists to keep the results of PyTorch's `flex_attention`."""
    from torch._higher_order_ops import flex_attention

    return flex_attention


def activation_wrapper() -> type[torch.nn.Module]:
    """The base of modules that checkpoint another, which FSDP and state dicts see through."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper

    return ActivationWrapper


record_memory_history = torch.cuda.memory._record_memory_history


def plot_memory_history() -> str:
    return torch.cuda._memory_viz.trace_plot(torch.cuda.memory._snapshot())


# The kernels that PyTorch ships.
_sdpa = _C._nn.scaled_dot_product_attention
unsafe_view = _aten._unsafe_view.default
to_copy = _aten._to_copy.default
cpu_attention = torch._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
flash_attention = _aten._flash_attention_forward.default
flash_attention_backward = _aten._flash_attention_backward.default
efficient_attention = _aten._efficient_attention_forward.default
efficient_attention_backward = _aten._efficient_attention_backward.default
cudnn_attention = torch._scaled_dot_product_cudnn_attention
cudnn_attention_backward = _aten._scaled_dot_product_cudnn_attention_backward.default
cusparselt_compress = torch._cslt_compress
cusparselt_multiply = torch._cslt_sparse_mm
cusparselt_operator = _aten._cslt_sparse_mm
cusparselt_search_operator = _aten._cslt_sparse_mm_search


def in_context_parallel() -> bool:
    """Inside `torch.distributed.tensor.experimental.context_parallel`, which wraps PyTorch's attention function."""
    function = torch.nn.functional.scaled_dot_product_attention
    return function is not _sdpa and "._context_parallel" in getattr(function, "__module__", "")


def raw_environment_reader(names: Sequence[str]) -> Callable[[], tuple[Any, ...]]:
    """Reads three variables. `os.environ.get` raises and catches a KeyError for each unset one, about 1 us apiece."""
    raw = getattr(os.environ, "_data", None)
    get = os.environ.get if raw is None else raw.get
    first, second, third = (name if raw is None else os.environ.encodekey(name) for name in names)
    return lambda: (get(first), get(second), get(third))


is_view = torch.Tensor._is_view


@contextlib.contextmanager
def ignoring_autocast() -> Iterator[None]:
    """`without_autocast`, in a form that can decorate a function."""
    with without_autocast():
        yield
