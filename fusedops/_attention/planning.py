"""Turns a call into a plan: validated, with backends chosen and kernels ready. Plans hold no tensors.

There are two levels. A `Kind` holds what does not depend on the batch size, the lengths or the strides. A `Plan`
adds those, so a new length costs only its size checks, the chosen backend's rules, and its launch arguments.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from .._runtime.device import describe
from .._runtime.dispatch import Family, KernelUnavailable, Override, Selection, Served
from .._runtime.plan_cache import form
from .._runtime.torch_private import deterministic, tf32_is_allowed
from .._runtime.tracing import share_storage
from . import validate
from .adapters.dequantize import Dequantize
from .adapters.layout import Layout, shares_key_heads
from .backends import BACKENDS, empty
from .call import BACKWARD, FORWARD, Backward, Call, Forward, Grads, Options, Outputs, Saved
from .mask import Band
from .modifiers import NO_MODIFIERS
from .preference import preference
from .problem import Problem, Scale
from .strides import Operand

ATTENTION = Family("fmha")
PLANS = ATTENTION.plans
_environment = ATTENTION.environment

_failed_with_dropout: dict[tuple[str, Problem], str] = {}
"""Forward passes that fell back. Their backward must follow, even from another plan, to find the same pattern."""


def _band(call: Call) -> Band:
    """Without the bounds that hide nothing."""
    band, seqs = call.mask
    if seqs is None:
        return band.simplified(call.q.shape[1], call.k.shape[1])
    return band._replace(bottom_right=False) if seqs.packing.same_lengths else band


class Kind:
    """Calls that differ only in their batch size, lengths and strides."""

    def __init__(self, call: Call, options: Options) -> None:
        validate.check_kind(call, options)
        self.options = options
        self.layout = Layout(call)
        self.override = ATTENTION.override(options.scoped)
        self._declared: dict[tuple[Hashable, ...], list[str]] = {}
        q, k, v = self.layout.operands(call)
        head_dim = q.shape[3]
        cached = k.dtype == torch.int32
        self._template = Problem(
            device=describe(q.device),
            dtype=q.dtype,
            batch=0,
            q_len=0,
            kv_len=0,
            heads=q.shape[2],
            kv_heads=k.shape[2],
            head_dim=head_dim,
            value_dim=head_dim if cached else v.shape[3],
            operands=(),
            scale=max(head_dim, 1) ** -0.5 if options.scale is None else options.scale,
            dropout=options.p,
            needs_lse=options.needs_lse or options.passes != FORWARD,
            deterministic=options.deterministic or deterministic(),
            traced=options.traced,
            gradient_per_head=self.layout.expanded,
            cache_groups=0 if not cached else 1 if call.quantization else k.shape[3] - head_dim // 8,
            forced=bool(options.forward_op or self.override.forced),
            allow_tf32=q.dtype == torch.float32 and tf32_is_allowed(),
        )

    def problem(self, call: Call) -> Problem:
        validate.check_sizes(call)
        call = call if self.layout.is_canonical else self.layout.inputs(call)
        seqs, template = call.mask.seqs, self._template
        scales = None if template.cache_groups else call.quantization
        return template._replace(
            batch=call.q.shape[0],
            q_len=call.q.shape[1],
            kv_len=call.k.shape[1],
            operands=tuple(Operand(x.stride(), x.data_ptr() % 16 == 0) for x in call.operands),
            band=_band(call),
            packing=None if seqs is None else seqs.packing,
            sequences=0 if seqs is None else seqs.size,
            table_width=0 if seqs is None or seqs.page_table is None else seqs.page_table.shape[1],
            modifiers=call.modifiers.signature(template.heads, self.options.bias_gradient),
            scales=None if scales is None else tuple(Scale(*x.shape) for x in scales if x is not None),
        )

    def _objections(self, name: str, problem: Problem, backward: bool) -> list[str]:
        backend = BACKENDS[name]
        if problem.is_quantized:  # whether it is dequantised first depends on the lengths
            return backend.objections(problem if backward else _as_seen_by(name, problem), backward)
        # A band loses the bounds that hide nothing at these lengths, and with them the features that it needs.
        key = (name, backward, problem.band)
        if (declared := self._declared.get(key)) is None:
            absent = backend.unavailable(problem.device)
            own = [absent] if absent else backend.capabilities(backward).declared_objections(problem, backward)
            declared = self._declared[key] = own
        reasons = declared or backend.capabilities(backward).broken_rules(problem)
        return backend.objections(problem, backward) if reasons and backend.extension is not None else reasons

    def select(self, problem: Problem, backward: bool) -> Selection:
        options = self.options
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
            if not both:
                return self._objections(name, problem, backward)
            if failure := _failed_with_dropout.get((name, _either_pass(problem))):
                return [failure]
            return list(dict.fromkeys(self._objections(name, problem, False) + self._objections(name, problem, True)))

        return Selection(
            lambda: f"the {'backward' if backward else 'forward'} pass of attention with {problem}",
            preference(problem, backward and not both),
            Override((op,), "op=") if op else self.override,
            objections,
        )


def _as_seen_by(name: str, problem: Problem) -> Problem:
    """In the forward pass."""
    if not problem.is_quantized or BACKENDS[name].takes_quantized(problem):
        return problem
    return Dequantize(problem).inner or problem


def _either_pass(problem: Problem) -> Problem:
    """Without what may differ between the plan of a forward pass and that of its backward."""
    bias = problem.bias and problem.bias._replace(needs_gradient=False, strides=(), aligned=True)
    return problem._replace(operands=(), forced=False, modifiers=problem.modifiers._replace(bias=bias))


def _placement(call: Call) -> list[object]:
    return [x is None or (x.stride(), x.data_ptr() % 16) for x in (*call.operands, call.modifiers.bias)]


class Plan:
    forward: Served

    def __init__(self, kind: Kind, call: Call) -> None:
        self.kind = kind
        self.problem = kind.problem(call)
        self._backwards: dict[tuple[bool, bool], Served] = {}
        if kind.options.passes & BACKWARD:
            self._placement = _placement(call)
            kind.select(self.problem, backward=True).require()
        if kind.options.passes & FORWARD:
            selection = kind.select(self.problem, backward=False)
            self.forward = Served(selection, self._plan_forward, self._note_failure)

    def _note_failure(self, name: str, error: KernelUnavailable) -> None:
        if self.problem.dropout:
            _failed_with_dropout[name, _either_pass(self.problem)] = str(error)

    def _plan_forward(self, name: str) -> Forward:
        problem, layout, dtype = self.problem, self.kind.layout, self.kind.options.output_dtype
        seen = _as_seen_by(name, problem)
        kernel = (empty if problem.is_empty else BACKENDS[name].serving(seen, False)).plan_forward(seen)
        if seen is not problem:
            kernel = Dequantize(problem).forward(kernel)
        if not layout.is_canonical:
            kernel = layout.forward(kernel)
        return kernel if dtype in (None, problem.out_dtype) else functools.partial(_cast_output, kernel, dtype)

    def _plan_backward(self, problem: Problem, name: str) -> Backward:
        kernel = (empty if problem.is_empty else BACKENDS[name].serving(problem, True)).plan_backward(problem)
        return kernel if self.kind.layout.is_canonical else self.kind.layout.backward(kernel)

    def _serve_backward(self, lse_gradient: bool, shared_gradients: bool) -> Served:
        selection = self.kind.select(self.problem, backward=True)
        if self.problem.dropout:  # no other backend knows the pattern
            only = Override((selection.require(),), "the forward pass, which drew the dropout pattern,")
            selection = Selection(selection.subject, (), only, selection.objections)
        exact = self.problem._replace(lse_gradient=lse_gradient, shared_gradients=shared_gradients)
        return Served(selection, functools.partial(self._plan_backward, exact))

    def backward(self, saved: Saved) -> Grads:
        """Planned at its first use, when it is known whether the LSE has a gradient."""
        call, problem = saved.call, self.problem
        if _placement(call) != self._placement:  # a hook offloaded the tensors
            return plan_for(call, self.kind.options).backward(saved)
        shared = not problem.traced and share_storage(call.q, call.k) and share_storage(call.q, call.v)
        form = (saved.d_lse is not None, shared)
        if (served := self._backwards.get(form)) is None:
            served = self._backwards[form] = self._serve_backward(*form)
        dtype = problem.out_dtype
        if saved.out.dtype != dtype or saved.d_out.dtype != dtype:
            saved = saved._replace(out=saved.out.to(dtype), d_out=saved.d_out.to(dtype))
        return served.run(saved)


def _cast_output(kernel: Forward, dtype: torch.dtype | None, call: Call) -> Outputs:
    out, lse, state = kernel(call)
    return out.to(dtype), lse, state


def _settings(q: Tensor) -> Hashable:
    """What a plan depends on outside the call."""
    return (
        _environment(),
        deterministic(),
        q.dtype is torch.float32 and tf32_is_allowed(),
        current_flash_attention_impl(),
    )


def kind_of(call: Call, options: Options) -> Kind:
    """The key holds everything that a `Kind` reads."""
    q, k, v, mask, modifiers, quantization = call
    if any(x.layout != torch.strided or x.is_nested for x in call.operands):
        validate.check_kind(call, options)
    key = (
        *[(x.shape[2:], x.ndim, x.dtype, x.device) for x in (q, k, v)],
        shares_key_heads(q, k, v),
        mask.seqs and mask.seqs.packing.layout,
        tuple((x.ndim, x.dtype) if isinstance(x, Tensor) else x for x in modifiers),
        quantization is None,
        options,
        _settings(q),
    )
    return PLANS.get(key) or PLANS.add(key, Kind(call, options))


def plan_for(call: Call, options: Options) -> Plan:
    """The key holds everything that validation and planning read."""
    q, k, v, (band, seqs), modifiers, quantization = call
    try:
        key = (
            q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(),
            q.dtype, k.dtype, v.dtype, q.device, k.device, v.device,
            q.data_ptr() & 15, k.data_ptr() & 15, v.data_ptr() & 15,
            band, options, _settings(q),
            modifiers is NO_MODIFIERS or modifiers.key(),
            quantization and tuple(x is None or form(x) for x in quantization),
            seqs and (seqs.packing, *[x is None or x.shape for x in seqs.indices]),
        )  # fmt: skip
    except RuntimeError:  # a sparse or nested tensor has no strides; the validator says which it is
        validate.check_call(call, options)
        raise
    return PLANS.get(key) or PLANS.add(key, Plan(kind_of(call, options), call))
