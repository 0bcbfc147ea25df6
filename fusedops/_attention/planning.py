"""Turns a call into a plan: validated, with backends chosen and kernels ready. Plans hold no tensors."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import settings
from .._runtime.device import describe
from .._runtime.plan_cache import PlanCache, form
from .._runtime.selection import Selection
from .._runtime.tracing import share_storage
from . import validate
from .adapters.layout import Layout
from .backends import BACKENDS, empty
from .mask import Mask
from .preference import preference
from .problem import Backward, Bias, Forward, Grads, Operand, Outputs, Problem, Saved, Scale
from .quantized import Dequantize

NO_PASS, FORWARD, BACKWARD, BOTH_PASSES = range(4)


class Options(NamedTuple):
    """The arguments of a call other than its tensors and mask."""

    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    forward_op: str = ""
    """The backend that `op=` names, if any."""
    backward_op: str = ""
    scoped: str = ""
    """The names of the enclosing `fusedops.backend` block."""
    passes: int = FORWARD
    needs_lse: bool = False
    bias_gradient: bool = False
    traced: bool = False


def _allow_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


def describe_call(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> tuple[Problem, Layout]:
    validate.check_call(q, k, v, mask, options.p, options.scale, options.output_dtype)
    layout = Layout(q, k, v, mask)
    q, k, v = layout.operands(q, k, v)
    batch, q_len, heads, head_dim = q.shape
    band, packing = mask.band, None if mask.seqs is None else mask.seqs.packing
    if packing is None:
        band = band.simplified(q_len, k.shape[1])
    elif packing.same_lengths:
        band = band._replace(bottom_right=False)
    cached = k.dtype == torch.int32
    problem = Problem(
        describe(q.device), q.dtype, batch, q_len, k.shape[1], heads, k.shape[2], head_dim,
        head_dim if cached else v.shape[3],
        operands=tuple(Operand(x.stride(), x.data_ptr() % 16 == 0) for x in (q, k, v)),
        scale=max(head_dim, 1) ** -0.5 if options.scale is None else options.scale,
        band=band,
        packing=packing,
        sequences=0 if mask.seqs is None else mask.seqs.q_start.numel() - 1,
        bias=None if mask.bias is None else Bias.of(layout.fold_bias(mask.bias), options.bias_gradient),
        dropout=options.p,
        needs_lse=options.needs_lse or options.passes != FORWARD,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        traced=options.traced,
        gradient_per_head=layout.expanded,
        softcap=mask.softcap,
        alibi=mask.slopes is not None,
        slopes_per_sequence=mask.slopes is not None and mask.slopes.numel() > heads,
        sinks=mask.sinks is not None,
        table_width=0 if mask.seqs is None or mask.seqs.page_table is None else mask.seqs.page_table.shape[1],
        scales=None if cached or mask.scales is None else tuple(Scale(*x.shape) for x in mask.scales),
        cache_groups=0 if not cached else 1 if mask.scales else k.shape[3] - head_dim // 8,
        cache_is_fp8=cached and mask.scales is not None,
        forced=bool(options.forward_op or settings.resolve("fmha", options.scoped).forced),
        allow_tf32=q.dtype == torch.float32 and _allow_tf32(),
    )  # fmt: skip
    return problem, layout


def _as_seen_by(name: str, problem: Problem) -> Problem:
    """In the forward pass."""
    return problem if BACKENDS[name].takes_quantized(problem) else Dequantize(problem).inner or problem


def select(problem: Problem, options: Options, backward: bool) -> Selection:
    op = options.backward_op if backward else options.forward_op
    # Each backend draws its own dropout pattern, so one must then run both passes.
    both = problem.dropout > 0 and options.passes != FORWARD
    if both:
        if options.forward_op and options.backward_op and options.forward_op != options.backward_op:
            raise ValueError(
                f"op: dropout needs one backend for both passes, got {options.forward_op} and {options.backward_op}"
            )
        op = options.forward_op or options.backward_op

    def objections(name: str) -> list[str]:
        if name not in BACKENDS:
            return ["is not part of fusedops"]
        passes = (False, True) if both else (backward,)
        found = (BACKENDS[name].objections(problem if back else _as_seen_by(name, problem), back) for back in passes)
        return list(dict.fromkeys(reason for reasons in found for reason in reasons))

    override = settings.Override((op,), "op=") if op else settings.resolve("fmha", options.scoped)
    subject = f"the {'backward' if backward else 'forward'} pass of attention with {problem}"
    return Selection.among(subject, preference(problem, backward and not both), override, objections)


def _placement(*tensors: Tensor | None) -> list[object]:
    return [x is None or (x.stride(), x.data_ptr() % 16) for x in tensors]


class Plan:
    forward: Forward

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> None:
        self.problem, self._layout = describe_call(q, k, v, mask, options)
        self._options, self._placement = options, _placement(q, k, v, mask.bias)
        self._backwards: dict[tuple[bool, bool], Backward] = {}
        self._backward_selection = None
        if options.passes & BACKWARD:
            self._backward_selection = select(self.problem, options, backward=True)
            self._backward_selection.require()
        if options.passes & FORWARD:
            self.forward = select(self.problem, options, backward=False).build(self._plan_forward)

    def _plan_forward(self, name: str) -> Forward:
        problem, dtype = self.problem, self._options.output_dtype
        seen = _as_seen_by(name, problem)
        kernel = (empty if problem.is_empty else BACKENDS[name].serving(seen, False)).plan_forward(seen)
        if seen is not problem:
            kernel = Dequantize(problem).forward(kernel)
        if not self._layout.is_canonical:
            kernel = self._layout.forward(kernel)
        return kernel if dtype in (None, problem.out_dtype) else functools.partial(_cast_output, kernel, dtype)

    def _plan_backward(self, problem: Problem, name: str) -> Backward:
        kernel = (
            empty.plan_backward(problem)
            if problem.is_empty
            else BACKENDS[name].serving(problem, True).plan_backward(problem)
        )
        return kernel if self._layout.is_canonical else self._layout.backward(kernel)

    def backward(self, saved: Saved) -> Grads:
        """Planned at its first use, when it is known whether the LSE has a gradient."""
        if _placement(saved.q, saved.k, saved.v, saved.mask.bias) != self._placement:  # a hook offloaded them
            return plan_for(saved.q, saved.k, saved.v, saved.mask, self._options).backward(saved)
        problem = self.problem
        kind = (
            saved.d_lse is not None,
            not problem.traced and share_storage(saved.q, saved.k) and share_storage(saved.q, saved.v),
        )
        kernel = self._backwards.get(kind)
        if kernel is None:
            assert self._backward_selection is not None
            exact = problem._replace(lse_gradient=kind[0], shared_gradients=kind[1])
            kernel = self._backwards[kind] = self._backward_selection.build(
                functools.partial(self._plan_backward, exact)
            )
        dtype = problem.out_dtype
        if saved.out.dtype != dtype or saved.d_out.dtype != dtype:
            saved = saved._replace(out=saved.out.to(dtype), d_out=saved.d_out.to(dtype))
        return kernel(saved)


def _cast_output(kernel: Forward, dtype: torch.dtype | None, q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Outputs:
    out, lse, state = kernel(q, k, v, mask)
    return out.to(dtype), lse, state


PLANS: PlanCache[Plan] = PlanCache()
_environment = settings.environment_reader("fmha")
_deterministic = torch._C._get_deterministic_algorithms


def plan_for(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> Plan:
    """The key holds everything that validation and planning read."""
    band, seqs, bias, softcap, slopes, sinks, scales = mask
    try:
        key = (
            q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(),
            q.dtype, k.dtype, v.dtype, q.device, k.device, v.device,
            q.data_ptr() & 15, k.data_ptr() & 15, v.data_ptr() & 15,
            band, options, _environment(), _deterministic(), q.dtype is torch.float32 and _allow_tf32(),
            scales and tuple(map(form, scales)),
            softcap, None if slopes is None else form(slopes), None if sinks is None else form(sinks),
            None if bias is None else form(bias),
            None if seqs is None else (seqs.packing, *[None if x is None else x.shape for x in seqs[1:]]),
        )  # fmt: skip
    except RuntimeError:  # a sparse or nested tensor has no strides; the validator says which it is
        validate.check_call(q, k, v, mask, options.p, options.scale, options.output_dtype)
        raise
    return PLANS.get(key) or PLANS.add(key, Plan(q, k, v, mask, options))
